"""Each hook on each back end and layout, against the float64 oracle, which calls the hooks through torch.vmap."""

import functools
import math
import operator

import paging
import pytest
import torch
from conftest import GPU
from harness import assert_right, assert_rows, same
from hooked import HEADS, KV_HEADS, NAMES, variants

import attnkit
from attnkit import Variant

LONG = 700 if GPU else 130
SHAPE = {"heads": HEADS, "kv_heads": KV_HEADS}
MIXES = ["leaning & sink tokens & vectors & ending", "tables & documents & band", "relative & blocks & no softmax"]


def named(run, names, sequences, longest, **shape):
    every = variants(run.device, sequences, longest, **shape)
    return functools.reduce(operator.and_, (every[name] for name in names.split(" & ")))


def narrow(run):
    """bfloat16 keeps its reference frozen, and the interpreter lacks it."""
    return torch.bfloat16 if run.device == "cuda" else torch.float16


@pytest.mark.parametrize("name", NAMES)
def test_dense(run, name):
    q, k, v = run.dense(LONG if GPU else 40, LONG, batch=2, dtype=narrow(run), **SHAPE)
    run.check(q, k, v, variant=named(run, name, 2, LONG))


@pytest.mark.parametrize("names", NAMES if GPU else MIXES)
def test_packed(run, names):
    q, k, v, offsets = run.packed([3, 0, LONG // 3, 5, 9], [7, 4, LONG, 0, 9], tail=3, **SHAPE)
    run.check(q, k, v, variant=named(run, names, 5, LONG), **offsets)


@pytest.mark.parametrize("names", NAMES if GPU else MIXES)
def test_paged(run, names):
    step = paging.step(run, [LONG, 1, 77, LONG - 9, 0], [1, 1, 3, paging.LONG, 0], 2, dtype=narrow(run), **SHAPE)
    step.check(variant=named(run, names, 5, LONG), causal=True)


@pytest.mark.parametrize("names", MIXES)
def test_with_the_other_options(run, names):
    q, k, v = run.dense(LONG // 4, LONG, batch=2, dim=128 if GPU else 32, **SHAPE)
    kept = torch.rand(2, 1, 1, LONG, device=run.device) < 0.9
    options = {"q_lens": run.ints([LONG // 4, 9]), "kv_lens": run.ints([LONG - 3, 66]), "softcap": 9.0, "scale": 0.1}
    options["variant"] = variant = named(run, names, 2, LONG, dim=q.shape[3])
    if variant.softmax:
        options["sinks"] = run.randn(HEADS)
    clean = run.check(q, k, v, mask=kept, **options)
    hidden = ~kept[:, 0, 0] | (torch.arange(LONG, device=run.device) >= options["kv_lens"][:, None])
    spoiled = run(q, *(x.masked_fill(hidden[..., None, None], math.nan) for x in (k, v)), mask=kept, **options)
    torch.testing.assert_close(spoiled[0], clean[0])
    run.check(q, k, v, bias=run.randn(LONG // 4, LONG), window=(90, 5), q_offset=run.ints([5, -2]), **options)


@pytest.mark.parametrize("names", MIXES)
def test_split_keys_get_the_last_hooks_once(run, names):
    keys = 5000 if GPU else 520
    variant = named(run, names, 1, keys)
    run.check(*run.dense(1, keys, **SHAPE), variant=variant)
    paging.step(run, [keys], **SHAPE).check(variant=variant)


@pytest.mark.parametrize("names", MIXES)
def test_rows_of_a_shared_prefix_keep_their_own_places(run, names, eager_to_share):
    step = paging.step(run, [530, 520, 40, 545], [1, 2, 1, 1], spare_columns=3, **SHAPE).share([0, 1, 3], 512)
    # A key hook that depends on the request would turn the sharing off.
    variant = named(run, names.replace(" & vectors", ""), 4, 545) & Variant(key=lambda x, b, h, j: x * (j % 3 - h))
    step.check(variant=variant, causal=True, plan=step.plan(variant=variant, causal=True))


@pytest.mark.parametrize(
    "cache", [{"cache_dtype": torch.float8_e4m3fn}, {"layout": "latent", "dim": 96, "v_dim": 64}], ids=["fp8", "latent"]
)
def test_hooks_see_true_keys_and_leave_values_alone(run, cache):
    scales = {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": torch.tensor([4.0, 0.25])} if "dim" not in cache else {}
    scales = {name: x.to(run.device) for name, x in scales.items()}
    step = paging.step(run, [90, paging.LONG + 7], [1, paging.LONG], dtype=narrow(run), **SHAPE, **cache, **scales)
    step.check(variant=Variant(key=lambda x, b, h, j: x.clamp(max=0.7).flip(0) + j % 2), causal=True)
    step.check(variant=named(run, "score & leaning", 2, 1), causal=True)


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 3), (40, 72), (96, 96), (256, 256), (320, 16)])
def test_odd_dims(run, dim, v_dim):
    q, k, v = run.dense(LONG // 3, LONG // 2, dim=dim, v_dim=v_dim, **SHAPE)
    run.check(q, k, v, variant=named(run, MIXES[0], 1, LONG // 2, dim=dim))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_types_stay_exact(run, dtype):
    if dtype == torch.float64 and run.device != "cpu":
        pytest.skip("float64 runs only on the CPU")
    variant = Variant(
        key=lambda x, b, h, j: x * torch.cos(j.to(x.dtype)),
        score=lambda s, b, h, i, j: 9 * torch.tanh(s / 9) + torch.sigmoid(s) / (1 + (i - j).abs()),
        state=lambda m, d, b, h, i: (m, d + torch.exp(-m)),
    )
    run.check(*run.dense(20, 70, dtype=dtype, **SHAPE), variant=variant)


def test_tables_of_exactly_the_length_are_not_read_past_it(run):
    store = torch.full((3, 130 + 256), math.nan, device=run.device)
    table, shown = store[1, 128:-128].normal_(), torch.rand(130, device=run.device) < 0.7
    variant = Variant(score=lambda s, b, h, i, j: s + table[j] * table[i], mask=lambda b, h, i, j: shown[j] | shown[i])
    run.check(*run.dense(130, 130), variant=variant)


def test_an_index_outside_a_table_spoils_only_what_is_visible(run):
    table = run.randn(8, dtype=torch.float32)
    variant = Variant(score=lambda s, b, h, i, j: s + table[i - j])
    q, k, v = run.dense(40, 40)
    distance = torch.arange(40)[:, None] - torch.arange(40)
    assert_right(*run(q, k, v, variant=variant, window=(7, 0)), q, k, v, bias=table[distance % 8], window=(7, 0))
    assert run(q, k, v, variant=variant, causal=True)[0][0, :, 0, 0].isnan().tolist() == [False] * 8 + [True] * 32


def test_keyless_rows(run):
    nothing = Variant(mask=lambda b, h, i, j: (i % 2 == 0) & (j < 4))
    assert_rows(run(*run.ramp(4, 300), variant=nothing), [2.5, 0, 2.5, 0], [4, 0, 4, 0])
    assert_rows(run(*run.ramp(2, 9), variant=Variant(mask=lambda b, h, i, j: False)), [0, 0], [0, 0])
    sink = Variant(state=lambda m, d, b, h, i: (m, d + torch.exp(-m)), output=lambda o, b, h, i, lse: o + 1)
    assert_rows(run(*run.ramp(2, 4), variant=nothing & sink, q_offset=0), [3, 1], [5, 1])
    assert_rows(run(*run.ramp(2, 0), variant=sink), [1, 1], [1, 1])
    assert_rows(run(*run.ramp(2, 4), variant=sink, q_lens=run.ints([1])), [3, 0], [5, 0])
    assert run(*run.dense(0, 4), variant=sink)[0].shape == (1, 0, 1, 64)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_very_low_score_is_not_a_mask(run, low):
    variant = Variant(score=lambda s, b, h, i, j: torch.where((i == 0) | (j >= 256), low, s))
    out, _ = run(*run.ramp(2, 512, dtype=narrow(run)), variant=variant, q_offset=0)
    torch.testing.assert_close(out[0, :, 0, 0].float().cpu(), torch.tensor([256.5, 128.5]), rtol=2**-7, atol=0)


def test_tiles_that_a_mask_hides_are_not_read(run):
    if run.name in ("torch", "torch-device-path"):
        pytest.skip("off the host, torch would have to wait to know which tiles")
    ids = torch.arange(1536, device=run.device) // 512
    q, k, v = run.dense(1536 if GPU else 64, 1536, dtype=narrow(run))
    for mask in (lambda b, h, i, j: ids[i] == ids[j], lambda b, h, i, j: ids[(i ^ j) & 1535] == 0):
        want, _ = run(q, k, v, variant=Variant(mask=mask), q_offset=0)
        spoiled = v.index_fill(1, torch.arange(1024, 1536, device=run.device), math.nan)
        assert same(run(q, k, spoiled, variant=Variant(mask=mask), q_offset=0)[0][:, :512], want[:, :512])


def test_parts_merge(run):
    q, k, v = run.dense(20, 60, **SHAPE)
    halves = [(q, k[:, at : at + 30], v[:, at : at + 30]) for at in (0, 30)]
    variant = named(run, "leaning", 1, 60)
    parts = [run(*half, variant=variant, q_offset=offset) for half, offset in zip(halves, (40, 10), strict=True)]
    assert_right(*attnkit.merge(parts), q, k, v, variant=variant)
    variant = attnkit.variants.sigmoid(-4.0)
    assert_right(sum(run(*half, variant=variant)[0] for half in halves), None, q, k, v, variant=variant)


@pytest.mark.parametrize("names", MIXES[:2])
def test_batch_invariance(run, names):
    q, k, v, offsets = run.packed([LONG // 3, 5, 20], [LONG, 5, 20], **SHAPE)
    options = {"variant": named(run, names, 3, LONG), "batch_invariant": True}
    alone = {name: x[:2] for name, x in offsets.items()}
    want, _ = run(q[: LONG // 3], k[:LONG], v[:LONG], **alone, **options)
    assert same(run(q, k, v, **offsets, **options)[0][: LONG // 3], want)


@pytest.mark.parametrize("names", [*MIXES, "leaning", "relative"])
def test_batch_invariance_of_long_sequences(kernel, names):
    options = {"variant": named(kernel, names, 40, 6000), "batch_invariant": True, "causal": True}
    q, k, v = kernel.dense(6000, 6000, batch=3, dtype=torch.bfloat16, **SHAPE)
    lens = kernel.ints([4500, 6000, 70])
    together, _ = kernel(q, k, v, q_lens=lens, kv_lens=lens, **options)
    assert same(kernel(*(x[:1, :4500] for x in (q, k, v)), **options)[0], together[:1, :4500])
    for first, keys in ((1, 3001), (9, 2000), (300, 1000), (300, 5000)):
        step = paging.step(kernel, [keys, 6000, *[99] * 38], [first, 500, *[1] * 38], dtype=torch.bfloat16, **SHAPE)
        alone, _ = step.picked([0], first > 1)
        assert same(alone(**options)[0], step(**options)[0][:first])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["leaning", "relative", "documents", "sink tokens", "blocks", "minus infinity"])
def test_long_sequences(kernel, name, dtype):
    q, k, v = kernel.dense(4500, 4700, dim=128, dtype=dtype, **SHAPE)
    kernel.check(q, k, v, variant=named(kernel, name, 1, 4700))


@pytest.mark.parametrize("names", ["documents", "minus infinity & blocks"])
def test_tiles_whose_bits_find_no_room(kernel, names, monkeypatch):
    monkeypatch.setattr("attnkit.kernels.hooks.walks.LEAST_BITS", 0)
    q, k, v = kernel.dense(1100, 1300, dim=8, dtype=torch.bfloat16, **SHAPE)
    kernel.check(q, k, v, variant=named(kernel, names, 1, 1300))


def test_a_tree_hides_keys_in_a_tile_that_the_mask_shows_whole(run):
    s = paging.step(run, [129, 257], [2, 2], heads=2, kv_heads=2)
    tree, shown = torch.eye(2, dtype=torch.bool, device=run.device).repeat(2, 1), run.randn(257, 257) > -99
    s.check(draft_mask=tree, variant=Variant(mask=lambda b, h, i, j: shown[i, j]), causal=True)
    s.check(draft_mask=tree, sparsity=attnkit.sparse.Blocks(shown[:2, :5], 64))
