"""Paged calls against the oracle. All memory that a step does not use holds NaN."""

import math

import pytest
import torch
from harness import assert_rows
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paging import FP8, JUNK_PAGE, LONG, bits, step

import attnkit

MIXED = {"kv_lens": [300, 0, 411, 77, 5, 64, 2], "q_lens": [1, 0, LONG, 3, 0, 5, 3], "tail": 1}
"""Decoding, empty requests, a prefill chunk, drafts, more queries than keys, and padding."""
KINDS = {"decode": {"kv_lens": [300, 0, 1, 77, 64]}, "mixed": MIXED}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@kinds
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 48, 256])
def test_page_sizes(run, kind, page_size):
    step(run, **kind, page_size=page_size).check(causal=True)


@kinds
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": -0.3}, {"window": (40, 0)}, {"window": (7, 9), "q_offset": 3}, {"softcap": 1.5, "causal": True}],
    ids=str,
)
def test_options(run, kind, options):
    step(run, **kind).check(**options)


@kinds
def test_tensor_options(run, kind):
    s = step(run, **kind)
    s.check(causal=True, sinks=run.randn(4) + 2, q_offset=run.ints(range(-2, 30 * len(s.lens) - 2, 30)))


@kinds
@pytest.mark.parametrize("width", [416, 413])
def test_bias_and_mask(run, kind, width):
    s = step(run, **kind)
    s.check(bias=run.randn(len(s.q), 4, width), mask=run.randn(len(s.q), 1, width) > -0.5, causal=True)


@pytest.mark.parametrize(
    "layout",
    ["heads first", "heads outside", "joined", "joined in pages", "joined in heads", "tokens last", "unaligned"],
)
def test_the_callers_own_storage(run, layout):
    step(run, [70, 250], [1, LONG // 2 + 1], kv_heads=2, layout=layout).check(causal=True)


@kinds
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 3, "kv_heads": 3, "dim": 128, "dtype": torch.bfloat16},
        {"heads": 14, "kv_heads": 2, "dim": 96},
        {"heads": 5, "dim": 40, "dtype": torch.float32},
        {"heads": 71, "dim": 8},
        {"dim": 1},
        {"dim": 192, "v_dim": 128, "dtype": torch.bfloat16},
        {"dim": 256},
        {"dim": 576, "v_dim": 512},
    ],
    ids=str,
)
def test_heads_dims_and_types(run, kind, shape):
    if run.device == "cpu" and "q_lens" in kind:
        kind = {"kv_lens": [130, 70], "q_lens": [1, 6]}
    step(run, **kind, **shape).check(causal=True)


def test_strided_metadata_and_queries(run):
    s = step(run, **MIXED)
    s.table, s.lens = s.table.long().T.contiguous().T, s.lens.long().repeat_interleave(2)[::2]
    s.ragged = {"cu_seqlens_q": s.ragged["cu_seqlens_q"].long().repeat_interleave(3)[::3]}
    s.q = s.q.transpose(0, 1).contiguous().transpose(0, 1)
    s.check(causal=True)


@pytest.mark.parametrize(
    ("heads", "q_lens"), [(16, None), (128, None), (16, [2, 0, 9]), (96, [1, 1, 2]), (16, [1, 0, 19]), (128, [5, 0, 1])]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mla(run, heads, q_lens, dtype):
    s = step(run, [200, 0, 65], q_lens, heads=heads, dim=576, v_dim=512, layout="latent", dtype=dtype)
    s.check(causal=True, scale=192**-0.5)


@pytest.mark.parametrize("shape", [{"dim": 80, "v_dim": 64}, {"dim": 64}, {"dim": 72, "v_dim": 40}], ids=str)
def test_values_that_are_the_start_of_the_keys(run, shape):
    step(run, [70, 250], [1, LONG // 2 + 1], layout="latent", **shape).check(causal=True)


@kinds
@pytest.mark.parametrize("cache_dtype", FP8, ids=str)
@pytest.mark.parametrize(
    "shape", [{"dim": 128, "dtype": torch.bfloat16}, {}, {"layout": "unaligned", "dim": 24}], ids=str
)
def test_fp8_scales_apply_on_every_path(run, kind, cache_dtype, shape):
    scales = {"k_scale": torch.tensor([0.125, 0.7], device=run.device), "v_scale": 4.0}
    step(run, **kind, kv_heads=2, cache_dtype=cache_dtype, **shape, **scales).check(causal=True, softcap=5.0)


def test_fp8_mla(run):
    shape = {"heads": 16, "dim": 576, "v_dim": 512, "layout": "latent"}
    step(run, [200, 65], cache_dtype=FP8[0], k_scale=0.5, v_scale=0.5, **shape).check()


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("q_lens", [None, [LONG]], ids=["decode", "prefill"])
def test_bfloat16_queries_keep_their_range_over_an_fp8_cache(run, size, q_lens):
    s = step(run, [300], q_lens, dtype=torch.bfloat16, cache_dtype=FP8[0], k_scale=1 / size)
    s.q *= size
    s.check()


@pytest.mark.parametrize("cache_dtype", FP8, ids=str)
def test_every_fp8_value_is_read_exactly(run, cache_dtype):
    s = step(run, [1] * 4, cache_dtype=cache_dtype)
    codes = torch.arange(256, dtype=torch.uint8, device=run.device).view(4, 1, 64)
    codes = codes.masked_fill(codes.view(cache_dtype).half().isinf(), 0)
    bits(s.cache.value)[s.table[:, 0].long(), 0] = codes
    torch.testing.assert_close(s()[0], codes.view(cache_dtype).half().expand(4, 4, 64), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("q_len", [1, LONG // 2 + 1])
@pytest.mark.parametrize("cache_dtype", [torch.float16, FP8[0]], ids=str)
def test_unused_memory_changes_no_bit(run, q_len, cache_dtype):
    results = []
    for fill in (0.0, math.nan, math.inf):
        torch.manual_seed(0)
        s = step(run, [17], [q_len], fill=fill, cache_dtype=cache_dtype)
        results.append((s()[0], s.ramp()()[0]))
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))
    if cache_dtype == torch.float16:
        assert_rows(s(), [9] * q_len, [17] * q_len)


@pytest.mark.parametrize(("page_size", "bias"), [(8, True), (16, True), (32, False), (5, False)])
def test_pages_behind_the_window_may_be_given_back(run, page_size, bias):
    s = step(run, [500, 333, 480], [1, LONG, 6], page_size=page_size)
    for request, first in enumerate([500 - 1 - 51, 333 - LONG - 51, 480 - 6 - 51]):
        for x in (s.cache.key, s.cache.value):
            x[s.table[request, : first // page_size].long()] = math.nan
        s.table[request, : first // page_size] = -1 if request else JUNK_PAGE
    s.check(window=(51, 0), bias=run.randn(LONG + 7, 1, 512) if bias else None)


@pytest.mark.parametrize(("left", "page_size"), [(0, 16), (127, 16), (128, 5), (200, 16)])
@pytest.mark.parametrize("more", [{}, {"batch_invariant": True}, {"variant": "t5"}], ids=str)
def test_decoding_in_a_short_window(run, left, page_size, more):
    """Its blocks start at the window's edge, wherever in a page that is."""
    s = step(run, lens := [500, 333, 128, 129, 3, 0], page_size=page_size)
    for request, length in enumerate(lens):
        behind = s.table[request, : max(length - 1 - left, 0) // page_size]
        s.cache.key[behind.long()] = s.cache.value[behind.long()] = math.nan
        behind.fill_(JUNK_PAGE)
    more = {"variant": attnkit.variants.t5_bias(run.randn(32, 4))} if "variant" in more else more
    s.check(window=(left, 0), sinks=run.randn(4, dtype=torch.float32), **more)


def test_nan_in_one_request_stays_there(run):
    s = step(run, **MIXED)
    want = s(causal=True)[0]
    s.cache.value[s.table[0, 3]] = math.nan
    out = s(causal=True)[0]
    assert out[0].isnan().all() and torch.equal(out[1:], want[1:])


def test_causal_rows_before_the_first_key(run):
    assert_rows(step(run, [2], [4]).ramp()(causal=True), [0, 0, 1, 1.5], [0, 0, 1, 2])


def test_a_sink_counts_once_however_the_keys_are_split(run):
    s = step(run, [1023, 0]).ramp()
    assert_rows(s(sinks=torch.zeros(4, device=run.device)), [511.5, 0], [1024, 1])


def test_a_bias_of_the_lowest_float_averages_split_keys(run):
    s = step(run, [1000], dtype=torch.float32).ramp()
    assert_rows((s(bias=torch.full((1,), torch.finfo(torch.float32).min, device=run.device))[0], None), [500.5])


@pytest.mark.parametrize("shape", [(0, 0, 4), (0, 2, 4), (2, 2, 0), (3, 0, 4)], ids=str)
def test_nothing_to_attend_to(run, shape):
    tokens, requests, columns = shape
    s = step(run, [0, 0])
    s.q, s.table, s.lens = run.randn(tokens, 4, 64), s.table.new_zeros(requests, columns), s.lens[:requests]
    s.ragged = {"cu_seqlens_q": run.ints([0] * (requests + 1))}
    for out, lse in (s(), s(plan=s.plan())):
        assert out.shape == (tokens, 4, 64) and not out.any() and (lse == -math.inf).all() and lse.shape == (4, tokens)


def test_one_long_request_among_many_short_ones(run):
    step(run, [9] * 20 + [3000] + [70] * 19).check()


@pytest.mark.parametrize("ragged", [False, True])
def test_more_requests_than_one_search_covers(run, ragged):
    lens = torch.randint(0, 20, (1100,)).tolist()
    q_lens = [int(i % 157 == 156) * (1 + i % 7) for i in range(1100)]
    step(run, lens if ragged else lens[:40], q_lens if ragged else None, dim=16).check(causal=True)


@pytest.mark.parametrize(("causal", "heads"), [(False, 2), (True, 16)])
def test_tree_masks(run, causal, heads):
    s = step(run, [300, 129, 70, 3, 250, 66], [7, 1, 10, 5, LONG // 2 + 1, 4], heads=heads)
    s.check(draft_mask=run.randn(len(s.q), 10) > 0, causal=causal)


def test_a_tree_equals_its_branches(run):
    """Tokens 1 and 2 are rival children of token 0, and token 3 follows token 2."""
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=run.device).bool()
    s = step(run, [6], [4]).ramp()
    assert_rows(s(draft_mask=tree), [2, 2.5, 11 / 4, 17 / 5], [3, 4, 4, 5])


@settings(
    max_examples=40 if torch.cuda.is_available() else 8,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    requests=st.lists(st.tuples(st.sampled_from([0, 1, 1, 3, 9, LONG]), st.integers(0, 600)), min_size=1, max_size=6),
    window=st.sampled_from([None, (None, 0), (100, 0), (3, 200)]),
    q_offset=st.sampled_from([None, None, 0, 250]),
    seed=st.integers(0, 99),
)
def test_any_mix(run, requests, window, q_offset, seed):
    torch.manual_seed(seed)
    q_lens, kv_lens = map(list, zip(*requests, strict=True))
    s = step(run, kv_lens, q_lens, tail=1)
    options = {"window": window, "q_offset": q_offset}
    s.check(**options, plan=s.plan(**options) if seed % 2 else None)


def test_paged_parts_merge(run):
    s = step(run, [96, 80])
    want = s()
    parts = []
    for table, lens in ((s.table[:, :2], s.lens * 0 + 32), (s.table[:, 2:], s.lens - 32)):
        parts.append(attnkit.paged_attention(s.q, s.cache, table, lens, return_lse=True, backend=run.backend))
    torch.testing.assert_close(attnkit.merge(parts), want, rtol=0, atol=1e-3)
