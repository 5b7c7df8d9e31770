"""What lies past a length, under a key-padding mask or in another sequence never reaches a result."""

import math

import pytest
import torch
from harness import assert_rows, same

pytestmark = pytest.mark.parametrize("garbage", [math.nan, math.inf, 1e4])
DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def assert_unmoved(run, clean, dirty, **options):
    want, got = run.check(*clean, **options), run(*dirty, **options)
    assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])


def test_past_a_length_by_hand(run, garbage):
    q, k, v = run.ramp(1, 32)
    k[:, 17:], v[:, 17:] = garbage, garbage
    assert_rows(run(q, k, v, kv_lens=run.ints([17])), [9], [17])


def test_under_a_mask_by_hand(run, garbage):
    q, k, v = run.ramp(1, 2)
    k[:, 1], v[:, 1] = garbage, garbage
    assert_rows(run(q, k, v, mask=torch.tensor([True, False], device=run.device)), [1], [1])


@DTYPES
@pytest.mark.parametrize("causal", [False, True])
def test_past_lengths(run, garbage, causal, dtype):
    clean = run.dense(140, 400, batch=3, dtype=dtype)
    q_lens, kv_lens = run.ints([140, 65, 3]), run.ints([17, 389, 0])
    dirty = [
        x.masked_fill((torch.arange(x.shape[1], device=run.device) >= lens[:, None])[..., None, None], garbage)
        for x, lens in zip(clean, (q_lens, kv_lens, kv_lens), strict=True)
    ]
    assert_unmoved(run, clean, dirty, q_lens=q_lens, kv_lens=kv_lens, causal=causal)


@DTYPES
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (96, True), (128, False), (256, True)])
def test_under_a_key_padding_mask(run, garbage, dim, causal, dtype):
    q, k, v = run.dense(70, 420, batch=5, dim=dim, dtype=dtype)
    key = torch.arange(420, device=run.device)
    holes = (run.randn(420) > 0) & (key > 10) & ((key < 140) | (key > 300))
    mask = torch.stack([key >= 133, key < 261, holes, key < 0, key != 77])
    dirty = [x.masked_fill(~mask[..., None, None], garbage) for x in (k, v)]
    assert_unmoved(run, (q, k, v), (q, *dirty), mask=mask[:, None, None], causal=causal)
    assert_unmoved(run, (q, k, v), (q, *dirty), mask=mask[:, None, None], kv_lens=run.ints([400, 420, 420, 9, 100]))


def test_left_padding_beside_a_bias(run, garbage):
    q, k, v = run.dense(70, 160, batch=2)
    mask = torch.arange(160, device=run.device) >= run.ints([[21], [32]])
    bias = run.randn(2, 1, 70, 160)
    dirty = [x.masked_fill(~mask[..., None, None], garbage) for x in (k, v)]
    assert_unmoved(run, (q, k, v), (q, *dirty), mask=mask[:, None, None], bias=bias)


def test_past_the_last_offset(run, garbage):
    *clean, offsets = run.packed([14, 130], tail=48)
    dirty = [torch.cat([x[:144], torch.full_like(x[144:], garbage)]) for x in clean]
    assert_unmoved(run, clean, dirty, **offsets)
    assert not run(*dirty, **offsets)[0][144:].any()


@DTYPES
@pytest.mark.parametrize("q_lens", [[5, 9, 200, 2, 11], [1] * 5], ids=["prefill", "decode"])
def test_in_another_sequence(run, garbage, q_lens, dtype):
    q, k, v, offsets = run.packed(q_lens, [5, 9, 1300, 2, 11], heads=2, kv_heads=1, dtype=dtype)
    want, want_lse = run.check(q, k, v, **offsets)
    cu_q, cu_k = (x.tolist() for x in offsets.values())
    others = torch.ones(len(q), dtype=torch.bool, device=run.device)
    for spoiled in (1, 3):
        v[cu_k[spoiled] : cu_k[spoiled + 1]] = garbage
        others[cu_q[spoiled] : cu_q[spoiled + 1]] = False
    k[cu_k[3] : cu_k[4]] = garbage
    out, lse = run(q, k, v, **offsets)
    assert torch.equal(out[others], want[others]) and torch.equal(lse[:, others], want_lse[:, others])
    assert math.isfinite(garbage) or not out[~others].isfinite().any(), "a sequence's own NaN must show"


def test_from_an_earlier_call(run, garbage):
    for q_len, kv_len in ((1, 7), (9, 9), (257, 65)):
        inputs = run.dense(q_len, kv_len, dim=128)
        want, _ = run.check(*inputs)
        run(*(torch.full_like(x, garbage) for x in run.dense(300, 300, dim=128)))
        assert same(run(*inputs)[0], want)
