"""precision="int8" and "fp8": near the float64 oracle on every layout, and on inputs that trouble quantisation."""

import math

import paging
import pytest
import torch
from conftest import GPU
from harness import assert_near, assert_right, captured, same

import attnkit
from attnkit import Variant, variants
from attnkit.sparse import Blocks

N = 1100 if GPU else 300
ROWS = 500 if GPU else 40
DTYPE = torch.bfloat16 if GPU else torch.float16
SHAPE = {"heads": 4 if GPU else 2, "kv_heads": 2 if GPU else 1, "dim": 128, "dtype": DTYPE}
both = pytest.mark.parametrize("precision", ["int8", "fp8"])


def check(run, q, k, v, precision, slack=1, given=None, **options):
    """The kernel gets `given` for k and v, if that has them spoiled where they are hidden."""
    assert attnkit.explain(q, k, v, precision=precision, backend=run.backend, **options).precision != "exact"
    inputs = q, *(given or (k, v))
    before = [x.clone() for x in inputs]
    out = q.new_full((*q.shape[:-1], v.shape[-1]), math.nan)
    result = run(*inputs, precision=precision, out=out, **options)
    assert all(map(same, inputs, before)), "an input changed"
    assert_near(*result, q, k, v, precision, slack, **options)
    return result


@both
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "q_offset": -9}, {"window": (N // 2, 7)}], ids=str
)
def test_dense(eight, precision, options):
    check(eight, *eight.dense(ROWS, N, batch=2, **SHAPE), precision, **options)


@pytest.mark.parametrize(
    ("precision", "dim", "v_dim"), [("fp8", 64, 64), ("fp8", 72, 40), ("fp8", 64, 128), ("int8", 96, 96)]
)
def test_dims_and_float16(eight, precision, dim, v_dim):
    q, k, v = (
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in eight.dense(ROWS, N, heads=2, dim=dim, v_dim=v_dim)
    )
    check(eight, q, k, v, precision, causal=True)


@both
def test_packed_sequences_stay_apart(eight, precision):
    q, k, v, offsets = eight.packed([3, 0, ROWS, 5, 9, 2], [130, 4, N, 0, 9, 128], tail=3, **SHAPE)
    check(eight, q, k, v, precision, **offsets)
    dirty = [x.clone() for x in (k, v)]
    for x in dirty:
        x[130:134] = x[-3:] = math.nan
    check(eight, q, k, v, precision, given=dirty, causal=True, **offsets)


@both
def test_padding_may_hold_nan(eight, precision):
    q, k, v = eight.dense(ROWS, N, batch=4, **SHAPE)
    key = torch.arange(N, device=eight.device)
    kept = torch.stack([key >= 140, (key % 7 != 0) | (key > 200), key < 0, key >= 0])
    lens = {"q_lens": eight.ints([ROWS, 9, ROWS, 0]), "kv_lens": eight.ints([N, N - 45, N, 5])}
    hidden = ~kept | (key >= lens["kv_lens"][:, None])
    dirty = [x.masked_fill(hidden[..., None, None], math.nan) for x in (k, v)]
    q[1, 9:] = math.nan
    check(eight, q, k, v, precision, given=dirty, mask=kept[:, None, None], **lens)


@both
def test_parts_merge_and_sinks_see_true_scores(eight, precision):
    """Keys far from 0 shift each row's scores, which smoothing takes out and the LSE must have back."""
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    k[:, : N // 2] += 3 * eight.randn(128, dtype=DTYPE)
    sinks, halves = eight.randn(q.shape[2]) + 5, (slice(N // 2), slice(N // 2, N))
    parts = [check(eight, q, k[:, x], v[:, x], precision, sinks=None if x.start else sinks) for x in halves]
    assert_near(*attnkit.merge(parts), q, k, v, precision, sinks=sinks)


@both
@pytest.mark.parametrize("name", ["softcap", "bias", "t5", "documents", "sigmoid", "rope"])
def test_options_see_true_scores(eight, precision, name):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    options = {
        "softcap": {"softcap": 3.0, "scale": -0.08},
        "bias": {"bias": eight.randn(ROWS, N), "mask": eight.randn(ROWS, N) > -1},
        "t5": {"variant": variants.t5_bias(eight.randn(32, q.shape[2]))},
        "documents": {"variant": variants.documents(torch.arange(N, device=eight.device) // (N // 2 + 9))},
        "sigmoid": {"variant": variants.sigmoid(-4.0)},
        "rope": {"variant": variants.rope(torch.rand(8, device=eight.device)) & Variant(output=lambda o, *_: -o)},
    }[name]
    check(eight, q, k + 2, v, precision, **options)


@both
@pytest.mark.parametrize("size", [128, 64, (64, 48)])
def test_sparse_blocks(eight, precision, size):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    counts = (-(-n // side) for n, side in zip((ROWS, N), torch.tensor(size).expand(2).tolist(), strict=True))
    blocks = Blocks(torch.rand(q.shape[2], *counts, device=eight.device) < 0.6, size)
    check(eight, q, k, v, precision, sparsity=blocks, causal=True)


@both
@pytest.mark.parametrize("trouble", ["k's mean", "k's channel", "q's channel", "k's token", "q's token", "far peak"])
def test_outliers_in_q_and_k(eight, precision, trouble):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    if trouble == "k's mean":
        k[..., :4] += 60
    elif trouble in ("k's channel", "q's channel"):
        large, small = (k, q) if trouble == "k's channel" else (q, k)
        large[..., 5], small[..., 5] = 50 * large[..., 5], small[..., 5] / 50
    elif trouble == "k's token":
        # No query wants them, so the other keys of their tiles decide the result.
        q[..., 0], k[:, ::100, :, 0] = 1, -1e9 if GPU else -6e4
    elif trouble == "q's token":
        q[:, 3] = k[:, 9].repeat_interleave(2, 1) * 1000
    else:
        q[..., 0], k[:, : N // 3, :, 0], k[:, N // 3 :, :, 0] = 2, 300, -300
        out, _ = eight(q, k, v.fill_(1), precision=precision)
        return torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=0.008)
    check(eight, q, k, v, precision, slack=1.5)


@pytest.mark.parametrize("trouble", ["huge", "tiny", "channel", "token"])
def test_outliers_in_v(eight, trouble):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    factor = torch.ones(128, device=eight.device, dtype=DTYPE)
    if trouble == "token":
        q[..., 0], k[:, 200, :, 0], v[:, 200] = 1, -3000, 5000
    else:
        huge = 2.0 ** (100 if GPU else 12)
        factor[: 1 if trouble == "channel" else None] = {
            "huge": huge,
            "tiny": 2**-70 if GPU else 2**-6,
            "channel": 2**13,
        }[trouble]
    out, lse = eight(q, k, v * factor, precision="fp8")
    assert_near(out / factor, lse, q, k, v, "fp8", slack=1.5)


@both
@pytest.mark.parametrize("zero", ["q", "k", "v", "qkv"])
def test_zeros(eight, precision, zero):
    inputs = [x * (name not in zero) for name, x in zip("qkv", eight.dense(ROWS, N, **SHAPE), strict=True)]
    check(eight, *inputs, precision, causal=True)


@both
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_a_visible_nan_or_infinity_shows(eight, precision, name, value):
    inputs = dict(zip("qkv", eight.dense(ROWS, N, batch=2, **SHAPE), strict=True))
    inputs[name][0, 7, :, 3] = value
    out, lse = eight(*inputs.values(), precision=precision)
    assert not out[0, 7, :, 3].isfinite().any()
    assert_near(out[1:], lse[1:], *(x[1:] for x in inputs.values()), precision)


@both
@pytest.mark.parametrize("peak", [0, 1])
def test_v_of_one_gives_one_over_many_keys(eight, precision, peak):
    """With a peak, each other key is far too light for FP8 beside it, and together they still outweigh it."""
    keys = 1 << 18 if GPU else 2048
    q, k, v = eight.dense(ROWS // 2, keys, **SHAPE)
    q[..., 0], k[:, -1] = 5, 0
    k[:, -1, :, 0] = peak * (26 if GPU else 15)
    out, _ = eight(q, k, v.fill_(1), precision=precision)
    torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=2**-8)
    v[:, -1] = 0
    check(eight, q, k, v, precision, slack=2)


@both
@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_many_tiles_in_a_graph_on_a_side_stream(eight, precision):
    q, k, v = eight.dense(4500, 9000, batch=2, **SHAPE | {"heads": 8})
    lens = eight.ints([9000, 9000])
    options = {"kv_lens": lens, "q_offset": 4500, "causal": True}
    assert attnkit.explain(q, k, v, precision=precision, backend=eight.backend, **options).precision == precision
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        replay = captured(lambda: eight(q, k, v, precision=precision, **options))
        for x in (q, k, v):
            x.copy_(torch.randn_like(x))
        lens[1] = 6001
        assert_near(*replay(), q, k, v, precision, **options)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@both
def test_long_rows_with_holes_and_uneven_tiles(eight, precision):
    q, k, v = eight.dense(700, 12345, batch=2, **SHAPE)
    q[..., 0], k[:, ::1000, :, 0] = 1, -300
    kept = torch.rand(2, 1, 1, 12345, device="cuda") < 0.999
    dirty = [x.masked_fill(~kept.view(2, -1, 1, 1), math.nan) for x in (k, v)]
    check(eight, q, k, v, precision, given=dirty, mask=kept)
    check(eight, q, k, v, precision, causal=True)


def test_only_a_call_that_gains_runs_in_8_bits(kernel):
    def precision(length, dim=128, **options):
        q = torch.empty(4, length, 8, dim, dtype=DTYPE, device="cuda")
        return attnkit.explain(q, q, q, backend=kernel.backend, **{"precision": "fp8", **options}).precision

    assert precision(1000) == precision(30000, 256) == precision(30000, batch_invariant=True) == "exact"
    if kernel.backend == "hopper":
        assert [precision(30000), precision(30000, softcap=9.0), precision(30000, precision="int8")] == [
            "fp8",
            "int8",
            "int8",
        ]


def test_compile(eight):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    torch.compiler.reset()
    fast = torch.compile(attnkit.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(fast(q, k, v, precision="fp8", backend=eight.backend), eight(q, k, v, precision="fp8")[0])


@both
def test_what_cannot_gain_runs_exact_and_says_so(run, precision):
    q, k, v = run.dense(70, 90, dim=128)
    explanation = attnkit.explain(q, k, v, precision=precision, backend=run.backend)
    why = "has no 8-bit path" if run.backend == "torch" else "too small"
    assert explanation.precision == "exact" and why in explanation.notes[0] and why in str(explanation)
    assert torch.equal(run(q, k, v, precision=precision)[0], run(q, k, v)[0])
    assert_right(*run(q, k, v, precision=precision), q, k, v)
    paging.step(run, [40]).check(precision=precision)


@pytest.mark.parametrize("precision", ["fp4", "INT8", 8, torch.int8])
def test_an_unknown_precision(precision):
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(ValueError, match="precision must be 'exact' or 'int8' or 'fp8'"):
        attnkit.attention(q, q, q, precision=precision)


@both
def test_small_calls_owe_nothing_to_an_earlier_one(eight, precision):
    for q_len, kv_len in ((1, 7), (9, 9), (257, 65)):
        inputs = eight.dense(q_len, kv_len, **SHAPE)
        want, _ = check(eight, *inputs, precision)
        eight(*(x.fill_(math.nan) for x in eight.dense(300, 300, **SHAPE)), precision=precision)
        assert torch.equal(eight(*inputs, precision=precision)[0], want)


@both
def test_a_large_constant_v_comes_back_beside_outliers(eight, precision):
    q, k, v = eight.dense(ROWS, N, **SHAPE)
    k[..., 7] += 500
    check(eight, q, k, v, precision, slack=1.5)
    k[:, 40] *= 1000 if GPU else 100
    out, _ = eight(q, k, v.fill_(1e5 if GPU else 6e4), precision=precision)
    torch.testing.assert_close(out, v[:, :1, :1].expand_as(out), rtol=2**-7, atol=0)


@both
def test_one_tensor_with_a_mean_as_q_k_and_v(eight, precision):
    x = eight.randn(1, 140, 2, 128, dtype=DTYPE) / 2 + 5
    check(eight, x, x, x, precision, slack=1.5)


@both
@pytest.mark.parametrize("keys", [4096, 131072, 262144][: 3 if GPU else 1])
def test_one_dominant_key_gives_its_value(eight, precision, keys):
    q, k, v = eight.dense(ROWS // 4, keys, **SHAPE)
    q[..., 0], k[:, keys // 3, :, 0] = 5, 80
    v.fill_(1)[:, keys // 3] = 7
    out, _ = eight(q, k, v, precision=precision)
    torch.testing.assert_close(out, torch.full_like(out, 7), rtol=2**-7, atol=0)


@both
def test_rows_past_the_last_offset_change_no_bit(eight, precision):
    *inputs, offsets = eight.packed([14, 130], tail=48, **SHAPE)
    outs = []
    for filling in (0, 1e4, math.nan):
        for x in inputs:
            x[144:] = filling
        outs.append(eight(*inputs, precision=precision, **offsets)[0])
    assert outs[0][:144].all(2).any() and all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_the_kernels_before_attention_take_token_strides_past_32_bits(eight):
    storage = torch.empty(2100, 2**20, dtype=DTYPE, device="cuda")
    views = [storage[None, :, None, at : at + 128].normal_() for at in (0, 128, 256)]
    for options in (
        {"precision": "fp8", "sparsity": attnkit.sparse.Predicted(always=True)},
        {"variant": variants.qk_norm()},
    ):
        assert torch.equal(eight(*views, **options)[0], eight(*(x.contiguous() for x in views), **options)[0])
    del storage, views
    torch.cuda.empty_cache()
