"""A wrong argument is named, with what came and what would work."""

import numpy as np
import pytest
import torch

import attnkit

Q, K = torch.zeros(2, 3, 4, 8), torch.zeros(2, 5, 2, 8)
LENS = torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"is_causal": True}, TypeError, "unknown option 'is_causal'. Did you mean 'causal'.*scale, causal"),
        ({"dropout_p": None}, TypeError, "unknown option 'dropout_p'"),
        ({"cu_seqlens_q": LENS}, TypeError, "call varlen_attention"),
        ({"q": None}, TypeError, "q must be a torch.Tensor; got NoneType"),
        ({"q": np.zeros((2, 3, 4, 8))}, TypeError, "q must be a torch.Tensor; got ndarray"),
        ({"q": Q[0]}, ValueError, r"q must be \[batch, seq, heads, dim\]; got shape \[3, 4, 8\].*varlen_attention"),
        ({"q": Q.int()}, TypeError, "q must have dtype torch.bfloat16 or .*got torch.int32"),
        ({"k": K.half()}, TypeError, "k must have dtype torch.float32; got torch.float16"),
        ({"v": K.to("meta")}, ValueError, "v is on meta but q is on cpu"),
        ({"v": K[:, :4]}, ValueError, r"k and v must agree.*v \[2, 4, 2, 8\]"),
        ({"q": Q[:1]}, ValueError, "same batch size"),
        ({"q": Q[..., :4]}, ValueError, "same head dim"),
        ({"q": Q[:, :, :3]}, ValueError, r"multiple of k's.*transpose\(1, 2\)"),
        ({"v": torch.zeros(2, 5, 2, 577)}, ValueError, "v's head dim must be from 1 to 576"),
        ({"q_lens": [1, 2]}, TypeError, "q_lens must be a torch.Tensor; got tuple"),
        ({"kv_lens": LENS.float()}, TypeError, "kv_lens must have dtype torch.int32 or torch.int64"),
        ({"kv_lens": LENS[:1]}, ValueError, r"kv_lens must have shape \[2\].*got \[1\]"),
        ({"kv_lens": LENS, "causal": True}, ValueError, "ambiguous: pass q_lens=.*or q_offset="),
        ({"kv_lens": LENS, "window": (3, None)}, ValueError, "ambiguous"),
        ({"q_offset": 1.0}, TypeError, "q_offset must be an int.*got float 1.0"),
        ({"q_offset": 2**62}, ValueError, "q_offset must lie within"),
        ({"causal": 1}, TypeError, "causal must be True or False; got int 1"),
        ({"return_lse": "yes"}, TypeError, "return_lse must be True or False"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a Python number; got a tensor"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"softcap": 1e39}, ValueError, "softcap must be finite, and within"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"window": 4}, TypeError, r"window must be \(left, right\).*got int 4"),
        ({"window": (1.0, 0)}, TypeError, "window must be"),
        ({"window": {"left": 1}}, TypeError, "window must be"),
        ({"window": LENS}, TypeError, "window must be"),
        ({"window": (-2, 0)}, ValueError, "0 or more, or -1 or None"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks must have shape \[4\], one value for each query head"),
        ({"mask": torch.zeros(3, 5)}, TypeError, "additive mask goes in bias="),
        ({"bias": torch.zeros(3, 5).bool()}, TypeError, "boolean mask goes in mask="),
        ({"mask": torch.zeros(2, 5).bool()}, ValueError, r"= \[2, 4, 3, 5\]; got \[2, 5\].*mask\[:, None, None, :\]"),
        ({"out": torch.zeros(2, 3, 4, 9)}, ValueError, r"out must have shape \[2, 3, 4, 8\]"),
        ({"out": Q.half()}, TypeError, "out must have dtype torch.float32"),
        ({"out": torch.zeros(8).expand(2, 3, 4, 8)}, ValueError, "must not overlap"),
        ({"backend": "flash"}, ValueError, "one of 'auto', 'hopper', .*'triton', 'torch', .*; got 'flash'"),
        ({"backend": "hopper"}, ValueError, "cannot run this call: needs a Hopper GPU.*Use backend='auto' or"),
    ],
)
def test_dense(change, error, message):
    attnkit.attention(Q, K, K, causal=True, q_offset=1, window=(1, 0))  # A plan for equal but valid values is cached.
    with pytest.raises(error, match=message):
        attnkit.attention(**{"q": Q, "k": K, "v": K, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q}, ValueError, r"q must be \[tokens, heads, dim\].*go to attention"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a torch.Tensor"),
        ({"cu_seqlens_k": torch.tensor([0, 1, 5])}, ValueError, "equally long; got 2 and 3"),
        ({"cu_seqlens_k": LENS[:0]}, ValueError, r"\[sequences \+ 1\] offsets"),
        ({"kv_lens": LENS}, TypeError, "for dense batches"),
        ({"max_seqlen_q": "3"}, TypeError, "max_seqlen_q must be an int or None"),
        ({"bias": torch.zeros(4, 3, 5)}, ValueError, r"\[tokens, heads, max_kv\] = \[3, 4, max_kv\]"),
    ],
)
def test_packed(change, error, message):
    good = {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": torch.tensor([0, 3]), "cu_seqlens_k": torch.tensor([0, 5])}
    with pytest.raises(error, match=message):
        attnkit.varlen_attention(**good | change)


@pytest.fixture
def cpu(run):
    if run.device != "cpu":
        pytest.skip("on a GPU this is a device assertion, which test_gpu_manners checks")
    return run


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [[0, 9], [0, 6, 4, 8], [1, 8], [0, -1]], ids=str)
def test_bad_offsets_leave_out_untouched(cpu, name, offsets):
    q, k, v, good = cpu.packed([8] + [0] * (len(offsets) - 2))
    out = torch.ones_like(q)
    with pytest.raises(ValueError, match=f"{name} must start at 0, never fall, and end within .* 8 tokens; got"):
        cpu(q, k, v, out=out, **good | {name: cpu.ints(offsets)})
    assert (out == 1).all()


@pytest.mark.parametrize("name", ["q_lens", "kv_lens"])
@pytest.mark.parametrize("length", [33, -1, 2**32 + 1])
def test_bad_lengths(cpu, name, length):
    with pytest.raises(ValueError, match=rf"{name} must lie from 0 to .* 32; got \[{length}\]"):
        cpu(*cpu.dense(32, 32), **{name: cpu.ints([length], torch.int64)})


def test_a_packed_bias_that_is_too_narrow(cpu):
    q, k, v, offsets = cpu.packed([3, 5])
    with pytest.raises(ValueError, match="more keys than the bias, mask, blocks or a variant covers, 4"):
        cpu(q, k, v, **offsets, bias=torch.zeros(8, 1, 4))
