"""Blocks are exact within what they keep. A prediction keeps what it promises, and is then just such blocks."""

import math

import paging
import pytest
import torch
from conftest import GPU
from harness import assert_near, assert_right, assert_rows, captured, same
from oracle import reference

import attnkit
from attnkit import sparse, variants
from attnkit.sparse import Blocks, Predicted

N = 1100 if GPU else 300
ROWS = 600 if GPU else 140
SIZE = 128 if GPU else 16
"""Of predicted blocks."""
DTYPE = torch.bfloat16 if GPU else torch.float16


def random_blocks(run, planes, q_len, kv_len, size):
    counts = (-(-n // side) for n, side in zip((q_len, kv_len), torch.tensor(size).expand(2).tolist(), strict=True))
    return Blocks(torch.rand(*planes, *counts, device=run.device) < 0.5, size)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 30), "q_offset": -20}], ids=str)
@pytest.mark.parametrize("size", [128, (256, 128), (64, 32), (24, 50)], ids=str)
def test_dense(run, size, options):
    q, k, v = run.dense(ROWS, N, batch=2 if GPU else 1, heads=2, kv_heads=1, dim=128, dtype=DTYPE)
    run.check(q, k, v, sparsity=random_blocks(run, (len(q), 2), ROWS, N, size), **options)


@pytest.mark.parametrize("size", [128, 40])
def test_packed_and_paged(run, size):
    blocks = random_blocks(run, (4, 2), ROWS, N, size)
    q, k, v, offsets = run.packed([3, 0, ROWS, 5], [N, 4, 270, 0], tail=3, heads=2)
    run.check(q, k, v, sparsity=blocks, **offsets)
    paging.step(run, [N, 0, 290, 77], [1, 0, paging.LONG, 3], heads=2).check(sparsity=blocks, causal=True)


def test_with_padding_and_hooks(run):
    q, k, v = run.dense(ROWS, N, batch=2, dim=256 if GPU else 16)
    kept = torch.rand(2, 1, 1, N, device=run.device) < 0.9
    options = {"q_lens": run.ints([ROWS, 9]), "kv_lens": run.ints([N - 3, 266]), "sinks": run.randn(1)}
    options |= {
        "mask": kept & (torch.arange(N, device=run.device) > 130),
        "sparsity": random_blocks(run, (), ROWS, N, 128),
    }
    dirty = (x.masked_fill(~options["mask"].view(2, N, 1, 1), math.nan) for x in (k, v))
    assert_right(*run(q, *dirty, **options), q, k, v, **options)
    run.check(q, k, v, variant=variants.chunked(200) & variants.alibi(run.randn(1) / 99), **options)


def test_axes_broadcast_and_rows_may_be_empty(run):
    by_key, by_row = (torch.tensor(x, device=run.device) for x in ([False, True], [[False], [True]]))
    assert_rows(run(*run.ramp(2, 200), sparsity=Blocks(by_key, 128)), [164.5] * 2, [72] * 2)
    assert_rows(run(*run.ramp(130, 5), sparsity=Blocks(by_row, 128)), [0] * 128 + [3] * 2, [0] * 128 + [5] * 2)
    assert_rows(run(*run.ramp(2, 0), sparsity=Blocks(by_key[:0], 128)), [0, 0], [0, 0])


@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_a_small_call_masks_its_blocks(run, options):
    q, k, v = run.dense(140, 300, batch=1 + GPU, heads=2, kv_heads=1, dtype=DTYPE)
    kept = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 1], [1, 1, 0]]], device=run.device) > 0
    run.check(q, k, v, sparsity=Blocks(kept), mask=torch.arange(300, device=run.device) > 20, **options)


def test_blocks_that_are_left_out_are_not_read(kernel):
    q, k, v = kernel.dense(1024, 4096, heads=2, dim=128, dtype=DTYPE)
    kept = torch.rand(2, 1, 32, device="cuda") < 0.5
    dirty = v.masked_fill(~kept[:, 0].T.repeat_interleave(128, 0)[..., None], math.nan)
    assert same(kernel(q, k, dirty, sparsity=Blocks(kept))[0], kernel.check(q, k, v, sparsity=Blocks(kept))[0])


def clustered(run, blocks=12, batch=1, heads=2, kv_heads=1, dim=32):
    """Each block of queries wants the block of keys that lies five further on."""
    q, k, v = run.dense(blocks * SIZE, blocks * SIZE, batch, heads, kv_heads, dim, dtype=DTYPE)
    centres = torch.eye(dim, device=run.device)[:blocks].repeat_interleave(SIZE, 0)[:, None] * (8 * dim**0.5) ** 0.5
    return (q / 2 + centres.roll(-5 * SIZE, 0)).to(DTYPE), (k / 2 + centres).to(DTYPE), v


def predicted(*args, **settings):
    return Predicted(*args, block_size=SIZE, always=True, **settings)


@pytest.mark.parametrize("settings", [{"share": 0.41}, {"mass": 0.9}], ids=str)
def test_a_prediction_finds_the_heavy_blocks(run, settings):
    (q, k, v), block = clustered(run), torch.arange(12, device=run.device)
    blocks = sparse.predict(q, k, predicted(**settings), backend=run.backend)
    assert blocks.mask[:, :, block, (block + 5) % 12].all() and blocks.mask[..., 0].all()
    share = sparse.kept(q, k, predicted(**settings), backend=run.backend)
    assert (
        share.shape == (1, 2)
        and (share <= 5 / 12 + 1e-6).all()
        and torch.allclose(share, blocks.mask.float().mean((2, 3)))
    )
    out, lse = run(q, k, v, sparsity=predicted(**settings))
    assert_right(out, lse, q, k, v, sparsity=blocks)
    want, _ = reference(q, k, v)
    assert (out - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("settings", [{"share": 1}, {"mass": 1}, {"share": 0, "similarity": 1}], ids=str)
def test_settings_that_keep_everything(run, settings):
    q, k, _ = clustered(run)
    assert (sparse.kept(q * 9, k, predicted(**settings), causal=True, backend=run.backend) == 1).all()


def test_what_is_always_kept(run):
    q, k, _ = clustered(run, heads=2)
    k[:, 3 * SIZE : 4 * SIZE] = run.randn(SIZE, 1, 32) + k.mean(1, True)
    block = torch.arange(12, device=run.device)
    sure = ((block - block[:, None]).abs() <= 1) | (block == 0)
    settings = predicted(torch.tensor([0.0, 1.0], device=run.device), keep=(9 * SIZE + 1, 10 * SIZE), similarity=0.2)
    mask = sparse.predict(q, k, settings, backend=run.backend).mask[0]
    assert torch.equal(mask[0], sure | (block == 9) | (block[:, None] == 9) | (block == 3)) and mask[1].all()


@pytest.mark.parametrize("stand_in", [False, True])
def test_a_prediction_hides_padding_and_the_future(run, stand_in):
    q, k, v = clustered(run, batch=2)
    key, lens = torch.arange(12 * SIZE, device=run.device), run.ints([12 * SIZE, 9 * SIZE + 3])
    options = {"q_lens": lens, "kv_lens": lens, "causal": True, "mask": key > SIZE + 2, "sinks": run.randn(2)}
    hidden = ((key >= lens[:, None]) | ~options["mask"])[..., None, None]
    sparsity = predicted(0.5, stand_in=stand_in)
    out, lse = run(q, k, v, sparsity=sparsity, **options)
    assert same(run(q, *(x.masked_fill(hidden, math.nan) for x in (k, v)), sparsity=sparsity, **options)[0], out)
    cut = 7 * SIZE + 5
    later = run(q, k, v.index_fill(1, key[cut:], 99), sparsity=sparsity, **options)[0]
    assert same(later[:, :cut], out[:, :cut]) and not out[1, 9 * SIZE + 3 :].any()
    if not stand_in:
        assert_right(
            out, lse, q, k, v, sparsity=sparse.predict(q, k, sparsity, backend=run.backend, **options), **options
        )


def test_a_stand_in_is_exact_for_blocks_of_equal_keys(run):
    q, k, v = run.dense(10 * SIZE, 10 * SIZE + 3, heads=2, kv_heads=1, dtype=DTYPE)
    k = k[:, ::SIZE].repeat_interleave(SIZE, 1)[:, : v.shape[1]]
    given = torch.empty_like(q)
    out, lse = run(q, k, v + 1, sparsity=predicted(0, stand_in=True), out=given, softcap=5.0)
    assert out is given
    assert_right(out, lse, q, k, v + 1, softcap=5.0)


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_negligible_tiles_are_skipped(eight, precision):
    """Values that would show however little they weighed stand for the work that is saved."""
    # More keys would be split, and a part that starts among the negligible ones has nothing to judge them by.
    q, k, v = eight.dense(256 if GPU else 32, 896, dim=128, dtype=DTYPE)
    q[..., 0], k[:, 384:640, :, 0] = 4, -90
    options = {"precision": precision, "sparsity": Predicted(1, negligible=1e-4, always=True)}
    for backend in (eight.backend, "torch"):
        # Hopper's exact loop has no maximum to judge a tile by.
        skips = backend == "triton" or (backend, precision) == ("hopper", "fp8")
        assert skips != ("negligible does nothing" in str(attnkit.explain(q, k, v, backend=backend, **options)))
    if eight.backend == "hopper" and precision == "exact":
        return
    out, lse = eight(q, k, v.index_fill(1, torch.arange(384, 640, device=eight.device), math.nan), **options)
    assert_near(out, lse, q, k, v, "fp8", slack=1.5)


@pytest.mark.parametrize("like", [{"share": 0.5}, {"mass": 0.5}], ids=str)
def test_calibration_meets_its_error_with_each_heads_own_setting(like):
    torch.manual_seed(1)
    run = paging.Runner("auto", "cuda" if GPU else "cpu", "auto")
    q, k, v = clustered(run, 16, batch=2)
    q[:, :, 1] = run.randn(2, 16 * SIZE, 32)
    settings = sparse.calibrate(q, k, v, 0.05, predicted(**like))
    (want, _), share = reference(q, k, v), sparse.kept(q, k, settings)
    assert ((run(q, k, v, sparsity=settings)[0] - want).norm(dim=(1, 3)) <= 0.052 * want.norm(dim=(1, 3))).all()
    assert share[:, 0].max() < 0.4 and share[:, 1].min() > 0.9


def test_a_prediction_is_read_whatever_dim_the_output_hook_needs(run):
    (q, k, _), gain = clustered(run), run.randn(5)
    variant = attnkit.Variant(output=lambda o, *_: o * gain)
    want = sparse.predict(q, k, predicted(), backend=run.backend)
    assert torch.equal(sparse.predict(q, k, predicted(), variant=variant, backend=run.backend).mask, want.mask)


def test_what_cannot_be_predicted_runs_dense_and_says_so(run):
    q, k, v, offsets = run.packed([20, 30])
    for inputs, options, why in (
        ((q, k, v), offsets, "only a dense batch"),
        ((q[None], k[None], v[None]), {}, "too small"),
        ((q[None], k[None], v[None]), {"bias": run.randn(50, 50)}, "cannot see a bias"),
    ):
        assert why in str(attnkit.explain(*inputs, sparsity=Predicted(0.1), **options))
        assert torch.equal(run(*inputs, sparsity=Predicted(0.1), **options)[0], run(*inputs, **options)[0])
    with pytest.raises(ValueError, match=r"not predicted.*cannot see a bias"):
        sparse.kept(q[None], k[None], Predicted(), bias=run.randn(50, 50))


def test_compile(run):
    def layer(q, k, v, mask, shares):
        kinds = Blocks(mask, SIZE), predicted(shares, keep=(0, 5))
        return [attnkit.attention(q, k, v, sparsity=x, variant=variants.qk_norm(), backend=run.backend) for x in kinds]

    torch.compiler.reset()
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = *clustered(run, 6), torch.rand(6, 6, device=run.device) < 0.5, torch.rand(2, device=run.device)
    assert all(map(torch.equal, fast(*inputs), layer(*inputs)))


@pytest.mark.parametrize("settings", [{"share": 0.4}, {"mass": 0.9, "stand_in": True, "similarity": 0.1}], ids=str)
def test_a_graph_predicts_anew_and_never_waits(kernel, settings):
    q, k, v = clustered(kernel, dim=128)
    replay = captured(lambda: kernel(q, k, v, sparsity=predicted(**settings)))
    q.copy_(q.roll(3 * SIZE, 1))
    assert torch.equal(replay()[0], kernel(q, k, v, sparsity=predicted(**settings))[0])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, 2, dtype=torch.bool), TypeError, "sparsity must be an attnkit.sparse.Blocks or"),
        (lambda: Blocks(torch.ones(2, 2), 4), TypeError, "torch.bool"),
        (lambda: Blocks(torch.ones(2, 3).bool(), 4), ValueError, r"= \[1, 2, 2, 2\]; got \[2, 3\]"),
        (lambda: Blocks(torch.ones(2, 2).bool(), 0), ValueError, "block_size must lie from 1"),
        (lambda: Blocks(torch.ones(2, 2).bool(), (4, 4, 4)), TypeError, "an int, or a pair"),
        (lambda: Blocks(torch.ones(2, 2, device="meta").bool(), 4), ValueError, "is on meta"),
        (lambda: Predicted(50), ValueError, "share must lie from 0 to 1"),
        (lambda: Predicted(0.5, mass=0.5), ValueError, "not both"),
        (lambda: Predicted(keep=5), TypeError, r"\(start, stop\)"),
        (lambda: Predicted(torch.ones(3)), ValueError, "one value for each query head"),
    ],
)
def test_bad_arguments(make, error, message):
    q = torch.randn(1, 8, 2, 8)
    with pytest.raises(error, match=message):
        attnkit.attention(q, q, q, sparsity=make())


@pytest.mark.parametrize(("shape", "what"), [((2, 3), "queries"), ((3, 2), "keys")])
def test_blocks_must_cover_each_packed_sequence(shape, what):
    q, offsets = torch.randn(12, 1, 8), torch.tensor([0, 3, 12])
    with pytest.raises(ValueError, match=f"no sequence more {what}"):
        attnkit.varlen_attention(q, q, q, offsets, offsets, sparsity=Blocks(torch.ones(shape).bool(), 4))


@pytest.mark.parametrize("length", [129, 1000])
def test_tokens_of_zeros_from_the_densest_setting_to_the_sparsest(run, length):
    q, k, v = run.dense(length, length, dim=128)
    for x in (q, k):
        x[:, 5], x[:, 128:256] = 0, 0
    densest = sparse.Predicted(1, similarity=0.1, always=True)
    assert_right(*run(q, k, v, sparsity=densest), q, k, v)
    for setting in ({"share": 0}, {"mass": 0}):
        out, lse = run(q, k, v, sparsity=sparse.Predicted(**setting, always=True), causal=True)
        assert out.isfinite().all() and lse.isfinite().all()
