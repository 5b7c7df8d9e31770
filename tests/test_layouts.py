"""Strides, alignment, sizes past the limits of 32 bits and of a launch, and `out=`."""

import math

import pytest
import torch
from harness import assert_right, assert_rows

import attnkit

LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "half of a buffer": lambda x: torch.cat([x * math.nan, x], -1)[..., x.shape[-1] :],
    "every other token": lambda x: torch.stack([x, x * math.nan], 2).flatten(1, 2)[:, ::2],
    "strided dim": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "dim first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("options", [{}, {"window": (20, 0)}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(run, layout, options):
    q, k, v = map(LAYOUTS[layout], run.dense(70, 90, batch=2, heads=4, kv_heads=2))
    out, lse = run(q, k, v, **options)
    assert out.is_contiguous()
    assert_right(out, lse, q, k, v, **options)
    given = LAYOUTS[layout](torch.zeros_like(out))
    assert run(q, k, v, out=given, **options)[0] is given and torch.equal(given, out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("q_len", [1, 33])
def test_keys_expanded_from_one_head(run, q_len, dtype):
    for kv_len in (32, 33, 34, 65):
        q, k, v = run.dense(q_len, kv_len, heads=8, kv_heads=1, dtype=dtype)
        mask = torch.ones(q_len, kv_len, dtype=torch.bool, device=run.device)
        run.check(q, k.expand(-1, -1, 8, -1), v.expand(-1, -1, 8, -1), mask=mask)


def test_expanded_batch_and_tokens(run):
    q, k, v = run.dense(40, 50, batch=3)
    run.check(q, k[:1].expand_as(k), v[:1].expand_as(v))
    run.check(q[:, :1].expand_as(q), k[:, :1].expand_as(k), v)


def test_one_tensor_as_q_k_and_v(run):
    x = run.dense(70, 70)[0] + 1
    run.check(x, x, x, causal=True)


def test_packed_views_of_one_projection(run):
    q, k, v = run.randn(90, 3, 2, 64).unbind(1)
    cu = run.ints([0, -1, 20, -1, 90], torch.int64)[::2]
    run.check(q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu)


def test_bias_views(run):
    q, k, v = run.dense(13, 13, heads=4)
    for bias in (
        run.randn(1, 4, 13, 13),
        run.randn(1, 4, 13, 13).mT,
        run.randn(1, 1, 1, 13).expand(1, 4, 13, 13),
        run.randn(1, 4, 13, 14)[..., 1:],
        run.randn(13, 13, 4, dtype=torch.float32).permute(2, 0, 1),
    ):
        run.check(q, k, v, bias=bias)


@pytest.mark.parametrize("keys", [13, 203])
def test_aligned_rows_of_a_bias_and_mask_that_end_anywhere(run, keys):
    q, k, v = run.dense(70, keys, batch=2, heads=2)
    bias, mask = run.randn(2, 2, 70, 208), run.randn(2, 1, 70, 208) > -1
    bias[..., keys:], mask[..., keys:] = float("nan"), True
    run.check(q, k, v, bias=bias[..., :keys], mask=mask[..., :keys])
    run.check(q, k, v, bias=bias[..., :keys], kv_lens=run.ints([keys - 9, keys]), q_offset=5, window=(60, 200))


def test_out_inside_a_buffer_leaves_the_rest_alone(run):
    q, k, v = run.dense(70, 90, batch=2, heads=2, dim=72)
    buffer = torch.full((2, 200, 2, 128), 7.0, dtype=q.dtype, device=run.device)
    out = buffer[:, 3:73, :, 8:80]
    assert_right(*run(q, k, v, out=out), q, k, v)
    out.fill_(7)
    assert (buffer == 7).all()


def test_out_may_share_a_buffer_with_the_inputs_but_not_their_bytes(run):
    q, k, v, out = run.randn(1, 30, 4, 2, 64).unbind(2)
    assert_right(*run(q, k, v, out=out), q, k, v)
    before = q.clone()
    for alias in (q, v, q.as_strided(q.shape, q.stride(), 8)):
        with pytest.raises(ValueError, match="out shares memory with"):
            attnkit.attention(q, k, v, out=alias, backend=run.backend)
    assert torch.equal(q, before)


@pytest.mark.parametrize(("batch", "heads"), [(65535, 1), (65536, 1), (70000, 1), (1, 65536), (4096, 32)])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_more_sequences_and_heads_than_a_grid_axis_holds(run, batch, heads, packed):
    if run.name in ("triton-interpreter", "torch-device-path") or (packed and batch > 4096 and run.backend == "torch"):
        pytest.skip("has no grid, and takes minutes at this size")
    q, k, v = run.ramp(2, 2, batch=batch, heads=heads, dim=16)
    if packed:
        cu = run.offsets([2] * batch)
        out, _ = run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=cu, cu_seqlens_k=cu)
    else:
        out, _ = run(q, k, v)
    assert (out == 1.5).all()


def test_packed_offsets_past_32_bits(kernel):
    q = torch.randn(1025 * 128, 128, 128, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 1025 * 128, 1, 128, dtype=torch.float16, device="cuda")
    cu = kernel.offsets([128] * 1025)
    out, lse = kernel(q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu)
    assert_right(out[None, -128:], lse[None, :, -128:].contiguous(), q[None, -128:], k[None, -128:], v[None, -128:])
    merged, _ = attnkit.merge([(out, lse)])
    assert torch.equal(merged[-128:], out[-128:])
    del q, out, merged
    torch.cuda.empty_cache()


def test_token_strides_past_32_bits(gpu):
    storage = torch.empty(2100, 2**20, dtype=torch.float16, device="cuda")
    q, k, v, out = (storage[None, :, None, at : at + 64].normal_() for at in range(0, 256, 64))
    bias = storage[:, 256:2356].normal_()
    mask = storage.view(torch.bool)[:, 8192].copy_(gpu.randn(2100) > 0)
    for rows, options in ((2100, {}), (2100, {"bias": bias, "mask": mask}), (1, {})):
        got = gpu(q[:, -rows:], k, v, out=out[:, -rows:], **options)
        assert_right(*got, q[:, -rows:], k, v, **options)
    del storage, q, k, v, out, bias, mask, got, options
    torch.cuda.empty_cache()


def test_a_ramp_on_a_view_of_a_longer_cache(run):
    q, k, v = run.ramp(1, 1024)
    assert_rows(run(q, k[:, :17], v[:, :17]), [9], [17])
