"""Which keys a row sees, with values that can be worked out by hand."""

import math

import pytest
import torch
from harness import assert_rows

from attnkit.backend import BACKENDS

pytestmark = pytest.mark.outside

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def both(run, q_len, kv_len, values, counts, dtype=None, **options):
    """A ramp tests only the mask, so random q and k follow."""
    rounding = 0.05 if run.lossy else None
    assert_rows(run(*run.ramp(q_len, kv_len, dtype=dtype), **options), values, counts, rounding)
    run.check(*run.dense(q_len, kv_len, dtype=dtype), **options)


def test_a_row_with_no_key(run):
    both(run, 2, 4, [2.5, 0], [4, 0], mask=torch.tensor([[True] * 4, [False] * 4], device=run.device))


@DTYPES
@pytest.mark.parametrize("kv_len", [4, 601])
def test_a_bias_of_finfo_min_is_finite_and_minus_inf_hides(run, kv_len, dtype):
    bias = torch.tensor([[torch.finfo(torch.float32).min], [-math.inf], [0]], device=run.device).repeat(1, kv_len)
    out, lse = run(*run.ramp(3, kv_len, dtype=dtype), bias=bias)
    assert_rows((out, lse), [(kv_len + 1) / 2, 0, (kv_len + 1) / 2])
    want = [torch.finfo(torch.float32).min, -math.inf, math.log(kv_len)]
    assert lse.flatten().tolist() == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("q_len", [1, 2], ids=["key-padding", "full-mask"])
@pytest.mark.parametrize(("hidden", "mean"), [((0, 256), 384.5), ((128, 384), 256.5), ((256, 512), 128.5)])
def test_hidden_tiles(run, hidden, mean, q_len):
    mask = torch.ones(q_len, 512, dtype=torch.bool, device=run.device)
    mask[:, slice(*hidden)] = False
    both(run, q_len, 512, [mean] * q_len, [256] * q_len, mask=mask)


def test_causal_with_more_queries_than_keys(run):
    both(run, 4, 2, [0, 0, 1, 1.5], [0, 0, 1, 2], causal=True)


def test_causal_alignment(run):
    both(run, 1, 4, [2.5], [4], causal=True)
    both(run, 2, 4, [2, 2.5], [3, 4], causal=True)
    both(run, 1, 4, [1], [1], causal=True, q_offset=0)
    both(run, 2, 4, [1, 1.5], [1, 2], causal=True, q_offset=0)


def test_window_edges(run):
    both(run, 8, 8, [1, 1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5], [1, 2, 3, 4, 4, 4, 4, 4], causal=True, window=(3, 0))
    both(run, 8, 8, [1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5, 7], [2, 3, 4, 4, 4, 4, 4, 3], window=(2, 1))


def test_no_option_is_dropped(run):
    """Each leaves only key 0, or moves the result in its own way, where dropping it gives 2.5."""
    q, k, v = run.ramp(1, 4)
    first = torch.tensor([True, False, False, False], device=run.device)
    for options in (
        {"mask": first},
        {"bias": first.float().log()},
        {"causal": True, "q_offset": 0},
        {"window": (0, 0), "q_offset": 0},
        {"kv_lens": run.ints([1])},
    ):
        assert_rows(run(q, k, v, **options), [1], [1])
    assert_rows(run(q, k, v, sinks=torch.zeros(1, device=run.device)), [2], [5])
    assert_rows(run(q, k, v, q_lens=run.ints([0])), [0], [0])
    q[..., 0], k[..., 0] = 1, first[:, None]
    assert_rows(run(q, k, v, scale=100.0), [1])
    assert_rows(run(q, k, v, scale=100.0, softcap=math.log(3)), [2], [6])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("causal", [False, True])
def test_zero_lengths(run, causal):
    assert_rows(run(*run.ramp(3, 0), causal=causal), [0] * 3, [0] * 3)
    run.check(*run.dense(3, 0, heads=2), causal=causal, sinks=run.randn(2))
    run.check(*run.dense(0, 5), causal=causal)
    run.check(*run.dense(3, 5, batch=0), causal=causal)
    for q_lens, kv_lens, tail in (([4, 3, 4], [4, 0, 4], 0), ([], [], 0), ([], [], 3), ([0, 0], [2, 1], 0)):
        q, k, v, offsets = run.packed(q_lens, kv_lens, tail, dim=256)
        run.check(q, k, v, **offsets, causal=causal)


@pytest.mark.parametrize("hint", [None, 1, 10**6])
def test_max_seqlen_is_only_a_hint(run, hint):
    q, k, v, offsets = run.packed([150, 3])
    out, _ = run.check(q, k, v, **offsets)
    hinted, _ = run.check(q, k, v, **offsets, max_seqlen_q=hint, max_seqlen_k=hint)
    # Our kernel takes over the sequences that another library's grid is too small for, and rounds in its own way.
    assert torch.equal(hinted, out) or (hint == 1 and BACKENDS[run.backend].outside)


@pytest.mark.parametrize("length", [4, 5, 16, 33])
def test_lse_layout(run, length):
    assert run.check(*run.dense(length, 9, heads=4), return_lse=True)[1].shape == (1, 4, length)
    q, k, v, offsets = run.packed([length - 1, 1], heads=4)
    assert run.check(q, k, v, **offsets, return_lse=True)[1].shape == (4, length)


def test_decoding_one_token_at_a_time_equals_one_causal_pass(run):
    q, k, v = run.dense(40, 40, heads=2)
    bias = run.randn(2, 40, 40)
    whole, _ = run.check(q, k, v, bias=bias, causal=True, scale=1.0)
    for t in (0, 1, 17, 39):
        step, _ = run(q[:, t : t + 1], k[:, : t + 1], v[:, : t + 1], bias=bias[:, t : t + 1, : t + 1], scale=1.0)
        torch.testing.assert_close(step[:, 0], whole[:, t], rtol=0, atol=4e-3)
