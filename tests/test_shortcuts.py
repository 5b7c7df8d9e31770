"""A second call through a layer or a drop-in function skips its checks and views, and must give what the first did."""

import paging
import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from harness import Runner, pair

import attnkit
from attnkit import shortcuts
from attnkit.integrations import flash_attn
from attnkit.integrations.sdpa import scaled_dot_product_attention as sdpa

RUN = Runner("triton", "cuda" if GPU else "cpu", "triton")


@pytest.fixture(autouse=True)
def long_ways(monkeypatch):
    pytest.importorskip("triton")
    taken, long_way = [], shortcuts._first_time
    monkeypatch.setattr(shortcuts, "_first_time", lambda *given: taken.append(given) or long_way(*given))
    attnkit.selection.forget_plans()
    with attnkit.use_backend("triton"):
        yield taken


@pytest.mark.parametrize(
    ("inputs", "short"),
    [
        (lambda: [RUN.randn(2, 4, 9, 16) for _ in range(3)], True),
        (lambda: [RUN.randn(2, 9, 4, 16).transpose(1, 2) for _ in range(3)], True),
        (lambda: [RUN.randn(9, 16) for _ in range(3)], True),
        (lambda: [RUN.randn(2, 3, 4, 9, 16), *RUN.randn(2, 1, 1, 1, 7, 16), RUN.randn(9, 7) > -9], True),
        (lambda: [RUN.randn(2, 3, 4, 9, 16), *RUN.randn(2, 2, 1, 4, 7, 16)], False),
    ],
    ids=["heads first", "tokens first", "no batch", "broadcast", "copied"],
)
def test_sdpa(long_ways, inputs, short):
    results = []
    for given in (inputs(), inputs()):
        results.append(sdpa(*given))
        torch.testing.assert_close(results[-1], F.scaled_dot_product_attention(*given), rtol=0, atol=4e-3)
    assert results[0].stride() == results[1].stride() and len(long_ways) == 2 - short


def test_one_tensor_at_first_and_three_later(long_ways):
    q, k, v = RUN.randn(3, 1, 2, 9, 16)
    sdpa(q, q, q)
    torch.testing.assert_close(sdpa(q, k, v), F.scaled_dot_product_attention(q, k, v), rtol=0, atol=4e-3)
    assert len(long_ways) == 1


def test_what_changes_between_calls_is_noticed():
    q, k, v = RUN.randn(3, 1, 2, 9, 16, dtype=torch.float32)
    assert sdpa(q, k, v).dtype == torch.float32
    with torch.autocast(RUN.device, torch.float16):
        assert sdpa(q, k, v).dtype == torch.float16
    with pytest.raises(RuntimeError, match="forward only"):
        sdpa(q.requires_grad_(), k, v).sum().backward()


def test_layers_of_other_sizes_and_out(long_ways):
    q, k, v, out = RUN.randn(4, 1, 9, 64)
    for heads in (2, 4, 2, 4):
        layer, want = attnkit.nn.EncoderAttention(heads, 64 // heads), (x.view(1, 9, heads, -1) for x in (q, k, v))
        result, lse = layer(q, k, v, out=out.zero_(), return_lse=True)
        want, want_lse = attnkit.attention(*want, return_lse=True)
        assert result.data_ptr() == out.data_ptr() and torch.equal(result, want.flatten(2)) and lse.equal(want_lse)
    with pytest.raises(ValueError, match="out shares memory with q"):
        layer(q, k, v, out=q, return_lse=True)
    assert len(long_ways) == 2


@pytest.mark.parametrize("return_lse", [False, True])
def test_hooks_on_vectors_join_the_program(long_ways, return_lse):
    gate = attnkit.Variant(output=lambda o, b, h, i, lse: o * torch.sigmoid(lse))
    variant = attnkit.variants.rope(torch.linspace(1, 0.01, 16, device=RUN.device)) & gate
    layer = attnkit.nn.EncoderAttention(2, 32, variant=variant, return_lse=return_lse)
    for _ in range(2):
        inputs = RUN.dense(9, 9, heads=2, dim=32)
        out, lse = pair(layer(*(x.flatten(2) for x in inputs)))
        RUN.assert_right(out.view_as(inputs[0]), lse, *inputs, variant=variant, return_lse=return_lse)
        assert (lse is not None) == return_lse
    assert len(long_ways) == 2 - GPU


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("way", ["layer", "flash"])
def test_each_step_stores_its_own_tokens(long_ways, way):
    layer = attnkit.nn.DecoderAttention(4, 64, 1)
    for _ in range(3):
        s = paging.step(RUN, [40, 7])
        q, (k, v), version = s.q[:, None], RUN.randn(2, 2, 1, 1, 64), s.cache.key._version
        if way == "layer":
            out = layer(q.flatten(2), k.flatten(2), v.flatten(2), *s.arguments[1:])
        else:
            places = {"cache_seqlens": s.lens - 1, "block_table": s.table}
            out = flash_attn.flash_attn_with_kvcache(q, s.cache.key, s.cache.value, k, v, **places)
        assert all(stored[[39, 46]].equal(new[:, 0].double()) for stored, new in zip(s.packed(), (k, v), strict=True))
        s.assert_right(out.view_as(s.q), None, return_lse=False)
        assert out.shape[:2] == (2, 1) and s.cache.key._version > version
    assert len(long_ways) == 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_step_has_its_own_key_offsets(long_ways, dtype):
    repeats = 50 if GPU else 1
    for lens in ([40] + [7, 0, 33] * repeats, [35] + [0, 2, 40] * repeats):
        s = paging.step(RUN, lens, [2] + [1] * (len(lens) - 1))
        s.cache.key, s.cache.value = (F.pad(x, (0,) * 7 + (300 - len(x),)) for x in (s.cache.key, s.cache.value))
        batch = s.ragged["cu_seqlens_q"], RUN.offsets(lens, dtype), 2, 40
        out = flash_attn.flash_attn_varlen_func(s.q, s.cache.key, s.cache.value, *batch, block_table=s.table)
        s.assert_right(out, None, return_lse=False)
    assert len(long_ways) == 2 - GPU
