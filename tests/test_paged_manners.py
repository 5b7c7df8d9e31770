"""Paged calls with bad arguments, in graphs, on streams, under torch.compile and at great sizes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Runner, assert_rows, captured
from paging import FP8, Step, step

import attnkit
from attnkit.checks import describe
from attnkit.hardware import Hardware
from attnkit.problem import Spec

HERE = Runner("auto", str(attnkit.hardware.default_device()), "auto")
CPU = Runner("auto", "cpu", "auto")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"kv_lens": CPU.ints([33, 5])},
            ValueError,
            "kv_lens must lie from 0 to the keys that a row of page_table.*32",
        ),
        ({"kv_lens": CPU.ints([-1, 5])}, ValueError, "kv_lens must lie from 0"),
        (
            {"page_table": CPU.ints([[1, 2], [5, 0]])},
            ValueError,
            "must name pages from 0 to 4; got .5, 0. around index 1, 0",
        ),
        ({"page_table": CPU.ints([[1, -1], [2, 0]])}, ValueError, "page_table must name pages"),
        ({"cu_seqlens_q": CPU.ints([0, 2, 1])}, ValueError, "cu_seqlens_q must start at 0, never fall"),
        ({"bias": torch.zeros(2, 4, 19)}, ValueError, "more keys than the bias, mask, blocks or a variant covers, 19"),
        ({"cu_seqlens_q": CPU.ints([0, 2])}, ValueError, r"cu_seqlens_q must have shape \[3\]"),
        ({"kv_lens": CPU.ints([5])}, ValueError, r"kv_lens must have shape \[2\]"),
        ({"kv_lens": None}, TypeError, "kv_lens must be a torch.Tensor"),
        ({"page_table": [[1], [2]]}, TypeError, "page_table must be a torch.Tensor"),
        ({"page_table": CPU.ints([1, 2])}, ValueError, r"page_table must be \[requests, max_pages\]"),
        ({"q": CPU.randn(3, 4, 64)}, ValueError, "3 tokens but page_table has 2 requests"),
        ({"q": CPU.randn(2, 1, 4, 64)}, ValueError, r"q must be \[tokens, heads, 64\]"),
        ({"q": CPU.randn(2, 4, 64).float()}, TypeError, "q is torch.float32 but cache holds torch.float16"),
        ({"cache": (torch.zeros(1),) * 2}, TypeError, "cache must be an attnkit.PagedKVCache"),
        ({"draft_mask": torch.ones(2, 2)}, TypeError, "draft_mask must have dtype torch.bool"),
        ({"draft_mask": torch.ones(3, 2).bool()}, ValueError, r"draft_mask must be \[tokens, max_draft\]"),
        ({"plan": True}, TypeError, "plan must come from attnkit.plan"),
        ({"k_scale": 2.0}, TypeError, "unknown option 'k_scale'"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant must be True or False"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    s = step(CPU, [20, 5], spare_columns=0)
    with pytest.raises(error, match=message):
        attnkit.paged_attention(**{"q": s.q, "cache": s.cache, "page_table": s.table, "kv_lens": s.lens, **change})


def test_paged_arguments_are_not_options_of_other_calls():
    q, k, v = CPU.dense(2, 2)
    for name in ("page_table", "draft_mask", "plan", "k_scale"):
        with pytest.raises(TypeError, match=f"unknown option '{name}'"):
            attnkit.attention(q, k, v, **{name: q})


def test_a_latent_fp8_cache_needs_both_scales():
    with pytest.raises(ValueError, match="both k_scale and v_scale"):
        step(CPU, [5], layout="latent", cache_dtype=FP8[0], k_scale=2.0)()


def test_out_may_not_be_part_of_the_cache():
    s = step(CPU, [5], heads=1)
    with pytest.raises(ValueError, match="out shares memory with v"):
        s(out=s.cache.value[0, :1])


@pytest.mark.parametrize("ragged", [False, True])
def test_the_torch_back_end_has_static_shapes_and_no_loop_over_requests(ragged):
    """A meta tensor has no values, so nothing can depend on them."""

    def operations(requests):
        def empty(*shape, dtype=torch.int32):
            return torch.empty(shape, dtype=dtype, device="meta")

        cache = attnkit.PagedKVCache.allocate(9, 16, 2, 8, device="meta")
        q, offsets = empty(requests, 4, 8, dtype=torch.bfloat16), empty(requests + 1) if ragged else None
        with torch.profiler.profile() as profile:
            cache.write(q[:, :2], q[:, :2], empty(requests))
            out = attnkit.paged_attention(q, cache, empty(requests, 20), empty(requests), cu_seqlens_q=offsets)
        assert out.shape == q.shape
        return sum(event.cpu_parent is None for event in profile.events())

    operations(2)
    assert operations(3) == operations(40)


@pytest.mark.parametrize("layout", ["plain", "joined", "latent"])
@pytest.mark.parametrize("planned", [False, True])
def test_a_step_compiles_whole(layout, planned):
    torch.compiler.reset()
    s = step(HERE, [40, 17], layout=layout)
    plan = s.plan(causal=True) if planned else None
    k = HERE.randn(2, 1, 64)
    page, offset = s.places(1)

    @torch.compile(fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")
    def layer(q, k, cache, slots):
        cache.write(k, None if layout == "latent" else k, slots)
        return attnkit.paged_attention(q, cache, s.table, s.lens, plan=plan, causal=True, return_lse=True)

    result = layer(s.q, k, s.cache, HERE.ints([-1, int(page[-1] * 16 + offset[-1])]))
    assert torch.equal(s.cache.value[page[-1], offset[-1]], k[1])
    s.assert_right(*result, causal=True)


def test_backward_raises():
    s = step(HERE, [40])
    s.q.requires_grad_()
    with pytest.raises(RuntimeError, match="forward only"):
        s()[0].sum().backward()


@pytest.mark.parametrize("first", [1, 0])
@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("window", "means"), [(None, [9, 500.5, 0]), ((19, 0), [9, 990.5, 0])])
def test_a_graph_sees_new_lengths_and_pages(gpu, window, means, planned, first):
    source = step(gpu, [17, 1000, 0, 1024]).ramp()
    s = Step(gpu, source.q[:1], source.cache, source.table[3:].clone(), gpu.ints([first]))
    plan = s.plan(window=window) if planned else None
    replay = captured(lambda: (plan and plan.refresh()) or s(window=window, plan=plan))
    for request, mean in enumerate(means):
        s.table[0], s.lens[0] = source.table[request], source.lens[request]
        assert_rows(replay(), [mean])


@pytest.mark.parametrize("invariant", [False, True])
def test_a_graph_sees_a_new_mix_of_requests(gpu, invariant):
    s = step(gpu, [5000] * 8, [50] * 8, heads=16, kv_heads=8, dim=128, dtype=torch.bfloat16)
    options = {"causal": True, "batch_invariant": invariant}
    replay = captured(lambda: s(**options))
    for q_lens, lens in ([[1] * 8, [4999] * 8], [[1, 390, 0, 4, 1, 1, 1, 1], [9, 400, 0, 5000, 1, 0, 3000, 77]]):
        s.ragged["cu_seqlens_q"].copy_(gpu.offsets(q_lens))
        s.lens.copy_(gpu.ints(lens))
        s.share([0, 3, 6], 2048).assert_right(*replay(), **options)


def test_streams_share_a_plan(kernel):
    s = step(kernel, [6000, 900, 2000, 4000], [1, 300, 7, 1], heads=32, kv_heads=8, dim=128).share([0, 2, 3], 1600)
    plan, queries = s.plan(causal=True), [torch.randn_like(s.q) for _ in range(4)]
    torch.cuda.synchronize()

    def work(q):
        own = Step(kernel, q, s.cache, s.table, s.lens, s.ragged)
        with torch.cuda.stream(torch.cuda.Stream()):
            return own, [own(causal=True, plan=plan if i % 2 else None) for i in range(30)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, queries))
    torch.cuda.synchronize()
    for own, outs in results:
        own.assert_right(*outs[0], causal=True)
        assert all(torch.equal(out, outs[0][0]) for out, _ in outs)


@pytest.mark.parametrize("q_lens", [None, [1, 500, 7]], ids=["decode", "mixed"])
def test_each_call_sees_what_the_last_one_wrote(kernel, q_lens):
    """The kernels of a call overlap, and so do those of two calls. A graph leaves no gap between them."""
    s = step(kernel, [3000, 900, 2000], q_lens, heads=8, kv_heads=8, dim=128)
    slots = torch.cat([page * 16 + offset for page, offset in map(s.places, range(3))])[-len(s.q) :]
    first, saved = s.q, (s.cache.key.clone(), s.cache.value.clone())
    plan = s.plan(causal=True)

    def chain(pause):
        s.q = first
        s.cache.key.copy_(saved[0])
        s.cache.value.copy_(saved[1])
        for i in range(12):
            if i % 4 == 1:
                s.lens[:2] += {1: -300, 5: 100, 9: 200}[i]
                plan.refresh()
                pause()
            s.q = s(causal=True, scale=3.0, plan=plan if i % 2 else None)[0]
            pause()
            if i % 3 == 0:
                s.cache.write(s.q, first, slots)
                pause()
        return s.q

    want = chain(torch.cuda.synchronize)
    replay = captured(lambda: chain(lambda: None))
    assert want.isfinite().all() and all(torch.equal(replay(), want) for _ in range(5))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(gpu):
    s = step(gpu, [700, 300], [1, 150])
    k, slots = gpu.randn(1, 1, 64), gpu.ints([-1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        s.cache.write(k, k, slots)
        result = s(causal=True, plan=s.plan(causal=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    s.assert_right(*result, causal=True)


@pytest.mark.parametrize(
    "mistake",
    [
        "s.lens[0] = 33; s()",
        "s.table[0, 1] = 99; s()",
        "plan = s.plan(); s.lens[0] = 19; s(plan=plan)",
        "s.cache.write(s.q[:, :1], s.q[:, :1], s.lens * 99)",
    ],
    ids=["length", "page", "stale plan", "slot"],
)
def test_bad_metadata_asserts_on_the_device(mistake):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    code = (
        "import torch, paging; s = paging.step(paging.Runner('auto', 'cuda', ''), [20, 5], spare_columns=0)\n"
        f"{mistake}; torch.cuda.synchronize()"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode != 0 and "device-side assert" in done.stderr


@pytest.mark.parametrize("q_len", [1, 130])
def test_a_cache_past_2_to_the_31_elements(gpu, q_len):
    if gpu.backend == "auto":
        pytest.skip("is one of the others")
    storage = torch.zeros(131080, 16, 8, 256, dtype=torch.float16, device="cuda")
    cache = attnkit.PagedKVCache(*storage.view(2, 131080, 16, 8, 128))
    q, (k, v) = gpu.randn(q_len, 8, 128), gpu.randn(2, 48, 8, 128)
    outs = []
    for pages in ([131071, 131072, 131079], [0, 1, 2]):
        table = gpu.ints([pages])
        cache.write(k, v, (table.T * 16 + gpu.ints(range(16))).flatten())
        outs.append(Step(gpu, q, cache, table, gpu.ints([48]), {"cu_seqlens_q": gpu.offsets([q_len])})()[0])
    assert torch.equal(*outs) and outs[0].any()
    for side in (cache.key, cache.value):
        written = side.view(torch.int64).flatten(1).any(1).nonzero().flatten()
        assert written.tolist() == [0, 1, 2, 131071, 131072, 131079]


@pytest.mark.parametrize(("requests", "heads"), [(65535, 1), (65536, 1), (70000, 1), (1, 65536), (4096, 32)])
def test_huge_batches_and_many_heads(kernel, requests, heads):
    s = step(kernel, [2], heads=heads, kv_heads=min(heads, 16), dim=16).ramp()
    s.q, s.table, s.lens = (x.expand(requests, *x.shape[1:]) for x in (s.q, s.table, s.lens))
    assert_rows(s(), [1.5] * requests, [2] * requests)


@pytest.mark.parametrize("requests", [1, 8, 100])
def test_a_growing_table_compiles_nothing(monkeypatch, requests):
    kernel = pytest.importorskip("attnkit.kernels.paged.kernel")
    monkeypatch.setattr(kernel.Launch, "fits", lambda self: True)

    def kernels(columns):
        def spec(*shape, dtype=torch.int32):
            return Spec.new(shape, dtype, torch.device("cpu"))

        q, pages = spec(requests, 32, 128, dtype=torch.bfloat16), spec(9999, 16, 8, 128, dtype=torch.bfloat16)
        tables = {"page_table": spec(requests, columns), "kv_lens": spec(requests)}
        problem = describe({"q": q, "k": pages, "v": pages, "aliased": False, **tables})
        built = kernel.Binding(problem, Hardware("cuda", 90, 132, 227 << 10), kernel.Engines()).program()
        assert 4 * built.buffers["parts"].shape[0] < 32 << 20
        return {launch.identity for launch in built.launches + built.spares}

    assert all(kernels(columns) == kernels(1) for columns in (2, 3, 16, 17, 500, 8192))
