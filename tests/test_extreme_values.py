"""Scores and values that a reference frozen at the first tile cannot take, so that the safety net must catch them."""

import pytest
import torch
from harness import assert_rows

# With the libraries that `auto` chooses on other cards.
pytestmark = [
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
    pytest.mark.outside("fa", "fa3"),
]
KEYS = 640


def lifted(run, lift, dtype, dim=64, q_len=200, batch=1):
    """Random inputs, with `lift[j]` added to every score of key j."""
    q, k, v = run.dense(q_len, KEYS, batch=batch, heads=2, dim=dim, dtype=dtype)
    q[..., 0], k[..., 0] = dim**0.5, lift.to(run.device)[:, None]
    return q, k, v


def step(start, stop, height):
    lift = torch.zeros(KEYS)
    lift[start:stop] = height
    return lift


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("height", [8, 40, 75, 300, -300])
@pytest.mark.parametrize("where", [(0, 128), (300, 301), (384, 512), (512, 640)], ids=str)
def test_one_tile_stands_out(run, where, height, causal, dtype):
    run.check(*lifted(run, step(*where, height), dtype, q_len=70), causal=causal)


@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize("slope", [0.03, 0.5, -0.5])
def test_scores_that_keep_rising(run, slope, dim, dtype):
    run.check(*lifted(run, torch.arange(KEYS) * slope, dtype, dim))


@pytest.mark.parametrize("hidden", [(0, 128), (512, 640), (1, 639)], ids=str)
def test_a_hidden_first_tile_under_low_scores(run, hidden, dtype):
    mask = step(*hidden, 1).to(run.device) == 0
    q, k, v = lifted(run, torch.full((KEYS,), -200.0), dtype)
    run.check(q, k, v, mask=mask)
    run.check(q, k, v, mask=mask, causal=True)
    run.check(q, k, v, mask=mask.repeat(200, 1))


@pytest.mark.parametrize("height", [0, 30, -30])
@pytest.mark.parametrize("huge", [True, False])
def test_huge_and_tiny_values(run, huge, height, dtype):
    q, k, v = lifted(run, step(0, 256, height), dtype)
    size = {torch.bfloat16: (1e-30, 1e33), torch.float16: (1e-3, 1e4)}[dtype][huge]
    run.check(q, k, v * size)


def test_huge_scores(run, dtype):
    q, k, v = run.dense(70, KEYS, dtype=dtype)
    out, lse = run(q * 8192, k * 8192, v)
    best = torch.einsum("bqhd,bkhd->bqhk", q.double(), k.double()).argmax(-1)
    # FlashAttention's largest weight is not exactly 1 here, so it is rounded.
    rounding = 2 * torch.finfo(dtype).eps * run.backend.startswith("fa")
    torch.testing.assert_close(out[0, :, 0], v[0, best.flatten(), 0], rtol=rounding, atol=0)
    assert lse.isfinite().all()


def test_second_attempts_among_many_tiles(kernel, dtype):
    """Some rows of some heads overflow, while each block has many other tiles in flight."""
    q, k, v = lifted(kernel, step(130, 140, 300), dtype, dim=128, q_len=700, batch=80)
    q[..., 0] *= kernel.randn(80, 700, 2) > 2.5
    for causal in (False, True):
        kernel.check(q, k, v, causal=causal)


@pytest.mark.parametrize("kv_len", [4096, 262144])
def test_constant_values_come_back_from_long_rows(kernel, kv_len, dtype):
    q, k, v = kernel.dense(128, kv_len, dim=128, dtype=dtype)
    assert_rows(kernel(q, k, v.fill_(1)), [1] * 128)
