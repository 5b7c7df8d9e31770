"""What an outside library's back end adds to the table of cases: each option, its faults, and its manners."""

import contextlib
import math
import sys

import pytest
import torch
from harness import Runner, assert_near, assert_right, captured, pair
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paging import JUNK_PAGE, step
from test_layouts import LAYOUTS

import attnkit
from attnkit import sparse, variants
from attnkit.backend import BACKENDS
from attnkit.backend.outside.call import Call
from attnkit.checks import describe
from attnkit.problem import Spec

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = {"batch": 2, "heads": 4, "kv_heads": 2}
SIZE = 40


def option_cases(run):
    lens, slopes = run.ints([SIZE, 9]), variants.alibi_slopes(4, run.device)
    return {
        "scale": {"scale": 0.2},
        "causal": {"causal": True},
        "q_offset": {"causal": True, "q_offset": -3},
        "window": {"window": (7, 0)},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": run.randn(4) + 3},
        "bias": {"bias": run.randn(4, SIZE, SIZE)},
        "mask": {"mask": run.randn(SIZE, SIZE) > 0},
        "padded": {"q_lens": lens, "kv_lens": lens, "causal": True},
        "alibi": {"variant": variants.alibi(slopes), "causal": True},
        "two-sided alibi": {"variant": variants.alibi(torch.stack([slopes, 2 * slopes]).half())},
        "band hook": {"variant": attnkit.Variant(mask=lambda b, h, i, j: j <= i)},
        "vector hooks": {"variant": attnkit.Variant(key=lambda x, *_: x * 0.5, output=lambda o, *at: o * at[-1])},
        "score hook": {"variant": attnkit.Variant(score=lambda s, b, h, i, j: s - slopes[h] * (j - i))},
        "offsets": {"causal": True, "q_offset": run.ints([3, -2])},
        "blocks": {"sparsity": sparse.Blocks(run.randn(3, 3) > 0, 16)},
        "invariant": {"batch_invariant": True},
        "precision": {"precision": "fp8"},
    }


def test_each_option_gives_the_right_result_or_a_refusal(library):
    inputs, ran = library.dense(SIZE, SIZE, **SHAPE), set()
    for name, options in option_cases(library).items():
        if attnkit.explain(*inputs, backend=library.backend, **options).backend:
            library.check(*inputs, **options)
            ran.add(name)
        else:
            with pytest.raises(ValueError, match=f"backend='{library.backend}' cannot run this call: .*Use backend="):
                attnkit.attention(*inputs, backend=library.backend, **options)
    facts = BACKENDS[library.backend]
    declared = {*facts.options, *facts.layouts} & option_cases(library).keys()
    # Some builds, and AITER's dense call, have less than their libraries do.
    lacking = {"fa": {"softcap", "alibi"}, "fa3": {"window", "softcap"}, "aiter stand-in": {"softcap"}}
    left_out = lacking.get(library.name, set())
    assert declared - left_out <= ran and "band hook" in ran
    assert not ran & {"score hook", "offsets", "blocks", "invariant"}


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    window=st.tuples(st.integers(-1, 9), st.integers(-1, 9)),
    offset=st.integers(-9, 9),
)
def test_any_band_comes_to_a_window_from_the_corner_with_no_empty_row(sizes, window, offset):
    q, k = (Spec.new((1, size, 1, 8), torch.float16, torch.device("cpu")) for size in sizes)
    call = Call.of(describe({"q": q, "k": k, "v": k, "window": window, "q_offset": offset}))

    def seen(rows, keys, offset, left, right):
        within = lambda ahead: (left < 0 or ahead >= -left) and (right < 0 or ahead <= right)  # noqa: E731
        return {(i, j) for i in rows for j in keys if within(j - i - offset)}

    want = seen(range(sizes[0]), range(sizes[1]), offset, *window)
    assert seen(call.rows, call.keys, call.keys.stop - call.rows.stop, call.left, call.right) == want
    assert not want or {i for i, _ in want} == set(call.rows)


@settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(st.integers(1, 60), st.integers(2, 60)),
    window=st.tuples(st.integers(-1, 60), st.sampled_from([-1, 0, 0, 5, 50])),
    offset=st.one_of(st.none(), st.integers(-20, 20)),
)
def test_random_bands(library, sizes, window, offset):
    inputs, options = library.dense(*sizes, heads=2), {"window": window, "q_offset": offset}
    if attnkit.explain(*inputs, backend=library.backend, **options).backend:
        library.check(*inputs, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(library, layout):
    q, k, v = map(LAYOUTS[layout], library.dense(SIZE, SIZE, **SHAPE))
    out, lse = library(q, k, v, causal=True)
    assert out.is_contiguous() and (lse is None or lse.is_contiguous())
    library.assert_right(out, lse, q, k, v, causal=True)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
def test_expanded_inputs(library, axis):
    q, k, v = (x.narrow(axis, 0, 1).expand_as(x) for x in library.dense(150, 150, **SHAPE))
    library.check(q, k, v, causal=True)
    library.check(q.clone(), k, library.randn(*v.shape))


@pytest.mark.parametrize("garbage", [math.nan, 1e4])
@pytest.mark.parametrize("hidden", ["lengths", "neighbours", "mask"])
def test_hidden_memory(library, hidden, garbage):
    if hidden == "neighbours":
        q, k, v, options = library.packed([5, 21, 3], tail=9, heads=2)
        dirty = torch.arange(38, device=library.device) >= 29
    else:
        q, k, v = library.dense(21, 21, batch=2, heads=2)
        lens = library.ints([19, 3])
        dirty = torch.arange(21, device=library.device) >= lens[:, None]
        options = {"mask": ~dirty[:, None, None]} if hidden == "mask" else {"q_lens": lens, "kv_lens": lens}
    spoiled = [x.masked_fill(dirty[..., None, None], garbage) for x in (k, v)]
    if library.lossy and math.isfinite(garbage):
        assert torch.equal(library(q, *spoiled, **options)[0], library(q, k, v, **options)[0])
    library.assert_right(*library(q, *spoiled, **options), q, k, v, **options)


@needs_gpu
def test_an_earlier_call_leaves_nothing_behind(library):
    garbage = [x.fill_(math.nan) for x in library.dense(256, 256, batch=33, heads=8)]
    for q_len, kv_len in ((1, 7), (9, 9), (257, 65)):
        inputs = library.dense(q_len, kv_len)
        library(*inputs)
        library(*garbage)
        library.check(*inputs)


def test_a_sequences_own_nan_shows_and_spoils_no_other(library):
    q, k, v, offsets = library.packed([5, 9, 3])
    want = library.check(q, k, v, **offsets)[0]
    v[5:14] = math.nan
    out = library(q, k, v, **offsets)[0]
    assert out[5:14].isnan().all()
    torch.testing.assert_close(out[:5], want[:5], rtol=0, atol=0.05)
    torch.testing.assert_close(out[14:], want[14:], rtol=0, atol=0.05)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (270, 0)}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("fill", [0.0, math.nan])
@pytest.mark.parametrize("q_lens", [None, [3, 0, 9, 4]], ids=["decode", "mixed"])
def test_pages(library, q_lens, fill, options):
    s = step(library, [600, 0, 17, 2], q_lens, tail=2, page_size=256, kv_heads=2, fill=fill)
    if "window" in options:
        s.cache.value[s.table[0, 0]] = fill
        s.table[0, 0] = JUNK_PAGE
    s.check(**options)
    s.check(**options, plan=s.plan(**options))


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_small_pages_and_wide_metadata(library, page_size):
    s = step(library, [70, 1, 33], page_size=page_size, fill=0.0)
    s.table, s.lens = s.table.long().T.contiguous().T, s.lens.long().repeat_interleave(2)[::2]
    s.check(causal=True)


@pytest.mark.parametrize("layout", ["dense", "padded", "packed", "paged", "sinks"])
def test_the_result_is_the_librarys_own(stand_in, monkeypatch, layout):
    """Our kernel could compute every tile again, and all other tests would still pass."""
    run, rows = stand_in("fa3"), sys.modules["stand_ins.kernel"].rows
    if layout == "paged":
        call = step(run, [70, 0, 33], [2, 1, 5], tail=1, fill=0.0)
    else:
        q, k, v, options = run.packed([5, 0, 9], [9, 2, 4], tail=2)
        lens = {"q_lens": run.ints([9]), "kv_lens": run.ints([7])}
        options = {"packed": options, "padded": lens, "dense": {}, "sinks": {"sinks": run.randn(1)}}[layout]
        inputs = (q, k, v) if layout == "packed" else (q[None], k[None], v[None])
        call = lambda **more: run(*inputs, **options, **more)  # noqa: E731
    want = call(causal=True)[0]
    monkeypatch.setattr("stand_ins.kernel.rows", lambda q, k, v, **rules: rows(q, k, -v, **rules))
    assert want.any() and torch.equal(call(causal=True)[0], -want)


def test_bad_metadata_raises_before_the_library_runs(stand_in, monkeypatch):
    run = stand_in("fa3")
    if run.device != "cpu":
        pytest.skip("a GPU asserts")
    monkeypatch.setattr("stand_ins.kernel.rows", None)
    q, k, v, _ = run.packed([8])
    with pytest.raises(ValueError, match="cu_seqlens_k must start at 0"):
        run(q, k, v, cu_seqlens_q=run.ints([0, 8]), cu_seqlens_k=run.ints([0, 9]))
    s = step(run, [20])
    s.table[0, 1] = JUNK_PAGE
    with pytest.raises(ValueError, match="page_table must name pages"):
        s()


def test_inputs_reach_the_library_uncopied(stand_in, monkeypatch):
    run, given = stand_in("fa3"), []
    rows = sys.modules["stand_ins.kernel"].rows
    monkeypatch.setattr("stand_ins.kernel.rows", lambda *x, **rules: given.append(x) or rows(*x, **rules))
    inputs = run.randn(1, 3, 2, SIZE, 64).transpose(2, 3).unbind(1)
    run(*inputs, causal=True, q_offset=-5)
    assert {x.untyped_storage().data_ptr() for x in given[0]} == {inputs[0].untyped_storage().data_ptr()}


def test_fa3_reads_what_its_build_left_out(stand_in):
    run = stand_in("fa3-fwd")
    q, k, v = run.dense(SIZE, SIZE, dtype=torch.bfloat16)
    run.check(q, k, v, causal=True, window=(SIZE, 0), softcap=3.0)
    for arguments, options, flag in (
        ((q.half(), k.half(), v.half()), {}, "FP16"),
        ((q, k, v), {"window": (3, 0)}, "LOCAL"),
        (step(run, [9], dtype=torch.bfloat16).arguments, {}, "PAGEDKV"),
    ):
        reason = attnkit.explain(*arguments, backend="fa3", **options).rejected["fa3"]
        assert reason == f"this build of fa3_fwd_interface leaves out {flag}"


def test_the_first_sage_changes_no_key_and_gives_no_lse(stand_in):
    run = stand_in("sage 1")
    q, k, v = run.dense(SIZE, SIZE)
    assert run.check(q, k + 5, v, causal=True)[1] is None
    with pytest.raises(ValueError, match="SageAttention 1 gives no LSE"):
        attnkit.select_backend("sage_auto")(q, k, v)
    assert "came with SageAttention 2" in attnkit.backends()["sage_fp8"]["reason"]


@pytest.mark.parametrize("keys", [9, 63, 64])
def test_sages_float16_kernel_is_kept_from_short_rows(stand_in, keys):
    run = Runner("sage_fp16", stand_in("sage").device, "sage_fp16")
    run.check(*run.dense(5, keys))


def test_a_lossy_back_end_says_so_and_keeps_to_a_stated_precision(stand_in):
    inputs = stand_in("sage").dense(SIZE, SIZE)
    assert attnkit.explain(*inputs, backend="sage_auto").precision == "fp8"
    assert attnkit.explain(*inputs, precision="fp8").backend != "sage_auto"
    for precision in ("exact", "int8"):
        with pytest.raises(ValueError, match=f"runs at fp8, and the call allows {precision}"):
            attnkit.attention(*inputs, backend="sage_auto", precision=precision)


def test_flashinfer_plans_once_for_each_refresh(stand_in):
    if torch.cuda.is_available():
        pytest.skip("this stand-in is for the CPU")
    s = step(stand_in("flashinfer"), [30, 9], fill=0.0)
    wrapper, plan = sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper, s.plan()
    for refreshes in (1, 2):
        s.check(plan=plan)
        s.check(plan=plan)
        assert wrapper.plans == refreshes
        s.lens -= 4
        with pytest.raises(ValueError, match="plan is stale"):
            s(plan=plan)
        plan.refresh()


@pytest.mark.parametrize("side", ["left", "right", "holes"])
def test_gaudi_takes_valid_lengths_for_padding_on_either_side(stand_in, monkeypatch, side):
    run, calls = stand_in("hpu"), []
    fused = sys.modules["stand_ins.gaudi"].FusedSDPA
    monkeypatch.setattr(fused, "apply", lambda *x, apply=fused.apply: calls.append(x) or apply(*x))
    q, k, v = run.dense(SIZE, SIZE, **SHAPE)
    lens, key = run.ints([31, 0]), torch.arange(SIZE, device=run.device)
    keep = {"left": key >= SIZE - lens[:, None], "right": key < lens[:, None], "holes": (key % 3 > 0).repeat(2, 1)}[
        side
    ]
    options = {"q_lens": lens, "kv_lens": lens} if side == "right" else {"mask": keep[:, None, None]}
    dirty = (x.masked_fill(~keep[..., None, None], math.nan) for x in (k, v))
    options |= {"causal": True, "return_lse": False}
    assert_right(*run(q, *dirty, **options), q, k, v, **options)
    mask, *_, valid, padded = calls[0][3:]
    assert (valid is None) if side == "holes" else (mask, valid.tolist(), padded) == (None, [31, 0], side)


def test_gaudi_keeps_one_requests_nan_from_the_others(stand_in):
    s = step(stand_in("hpu"), [20, 40])
    want = s.check()[0]
    s.cache.value[s.table[1, 0]] = math.nan
    out = s()[0]
    assert torch.equal(out[0], want[0]) and out[1].isnan().all()


def test_compile_and_inputs_that_require_grad(library):
    q, k, v = library.dense(SIZE, SIZE, **SHAPE)
    options = library.settled(q, k, v, causal=True)
    torch.compiler.reset()
    out, lse = pair(
        torch.compile(attnkit.attention, fullgraph=True, backend="aot_eager")(q.requires_grad_(), k, v, **options)
    )
    library.assert_right(out.detach(), lse, q.detach(), k, v, causal=True)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


@needs_gpu
def test_inputs_filled_late_on_a_side_stream(library):
    q, k, v = library.dense(200, 200)
    library(q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = library(q, k, v.fill_(2))[0].clone()
    torch.cuda.synchronize()
    assert (out - 2).abs().max() < 0.1


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode", "ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_graph_sees_new_inputs_or_is_refused(library, packed):
    if "stand-in" in library.name:
        pytest.skip("a stand-in reads lengths on the host")
    q, k, v, offsets = library.packed([200, 200], heads=2)
    inputs, options = ((q, k, v), offsets | {"max_seqlen_q": 200}) if packed else ((q[None], k[None], v[None]), {})
    on_default_stream = library.lossy and library.backend != "sage_fp16_triton"
    refused = on_default_stream or (packed and library.backend in ("flashinfer", "cudnn", "sage_fp16_triton"))
    with pytest.raises(ValueError, match="a CUDA graph cannot hold") if refused else contextlib.nullcontext():
        replay = captured(lambda: library(*inputs, **options))
        v.normal_()
        for cu in offsets.values():
            cu.copy_(library.offsets([370, 9]))
        library.assert_right(*replay(), *inputs, **options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            library(*inputs, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_sparge_with_a_tuned_processor():
    processor = pytest.importorskip("spas_sage_attn.autotune").SparseAttentionMeansim()
    processor.init_hyperparams(4, "cuda")
    processor.cdfthreshd.fill_(1)
    processor.simthreshd1.fill_(1)
    processor.pvthreshd.fill_(50)
    q, k, v = Runner("sparse_sage", "cuda", "").dense(1000, 1000, dim=128, dtype=torch.bfloat16, **SHAPE)
    attend = attnkit.select_backend("sparse_sage", processor)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out, lse = attend(q, k, v.neg_(), softmax_scale=0.07)
        assert lse is None
        assert_near(out, None, q, k, v, "fp8", 1.5, scale=0.07, return_lse=False)
    with pytest.raises(ValueError, match="has no causal"):
        attend(q, k, v, causal=True)
