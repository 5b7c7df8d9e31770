"""Graphs, streams, devices, host waits, compile counts and memory. Most of these need a GPU."""

import contextlib
import os
import subprocess
import sys
import types
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Runner, assert_right, assert_rows, captured

import attnkit
from attnkit.checks import describe
from attnkit.hardware import Hardware
from attnkit.problem import Spec


@pytest.mark.parametrize("shape", [{"batch": 1}, {"batch": 40, "heads": 8}], ids=str)
def test_a_graph_sees_new_values(gpu, shape):
    q, k, v = gpu.dense(300, 300, **shape)
    v.fill_(1)
    replay = captured(lambda: gpu(q, k, v, causal=True))
    for value in (2, 3):
        v.fill_(value)
        assert_rows(replay(), [value] * 300)


@pytest.mark.parametrize("first", [1, 0])
@pytest.mark.parametrize(("window", "means"), [(None, [9, 500.5, 0]), ((19, 0), [9, 990.5, 0])])
def test_a_graph_sees_new_lengths(gpu, window, means, first):
    q, k, v = gpu.ramp(1, 1024)
    lens = gpu.ints([first])
    replay = captured(lambda: gpu(q, k, v, kv_lens=lens, window=window))
    for length, mean in zip([17, 1000, 0], means, strict=True):
        lens.fill_(length)
        assert_rows(replay(), [mean])


def test_a_graph_sees_new_offsets_and_masks(gpu):
    q, k, v, offsets = gpu.packed([200, 200, 200], heads=2)
    mask = torch.ones(600, dtype=torch.bool, device="cuda")
    packed, dense = (
        captured(lambda: gpu(q, k, v, **offsets)),
        captured(lambda: gpu(q[None], k[None], v[None], mask=mask)),
    )
    for lengths in ([1, 0, 599], [30, 400, 9]):
        for cu in offsets.values():
            cu.copy_(gpu.offsets(lengths))
        mask.copy_(gpu.randn(600) > 0)
        assert_right(*packed(), q, k, v, **offsets)
        assert_right(*dense(), q[None], k[None], v[None], mask=mask)


@pytest.mark.parametrize("pairwise", [False, True])
@pytest.mark.parametrize("band", [{}, {"causal": True, "window": (300, 0)}, {"causal": True, "q_offset": 20}], ids=str)
@pytest.mark.parametrize("queries", [1, 3])
def test_a_cache_that_grows_reuses_its_program(gpu, pairwise, band, queries):
    """Earlier lengths come again, since their programs must not have changed."""
    q, k, v = gpu.dense(queries, 5000, batch=2, heads=4, kv_heads=2)
    for n in (1, 2, 15, 16, 17, 32, 500, 501, 512, 4999, 5000, 17, 500):
        options = {"bias": gpu.randn(1, 4, queries, n), "mask": gpu.randn(2, 1, queries, n) > -1} if pairwise else {}
        gpu.check(q, *(x[:, :n].transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)), **options, **band)


def test_inputs_filled_late_on_a_side_stream(gpu):
    q, k, v = gpu.dense(200, 200)
    gpu(q, k, v.fill_(1))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = gpu(q, k, v.fill_(2))
    torch.cuda.synchronize()
    assert_rows(result, [2] * 200)


def test_one_plan_on_several_threads_and_streams(kernel):
    calls = [kernel.packed(lengths, heads=8) for lengths in ([900, 100], [1, 999], [500, 500], [0, 1000])]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [kernel(*call[:3], **call[3], causal=True) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for call, outs in zip(calls, results, strict=True):
        assert_right(*outs[0], *call[:3], **call[3], causal=True)
        assert all(torch.equal(out, outs[0][0]) for out, _ in outs)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(gpu):
    q, k, v = gpu.dense(150, 700, batch=2)
    lens, mask = gpu.ints([100, 7]), gpu.randn(2, 1, 1, 700) > 0
    *packed, offsets = gpu.packed([5, 300])
    torch.cuda.set_sync_debug_mode("error")
    try:
        dense = gpu(q, k, v, q_lens=lens, kv_lens=lens, q_offset=lens, mask=mask, causal=True)
        merged = attnkit.merge([gpu(*packed, **offsets)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(*dense, q, k, v, q_lens=lens, kv_lens=lens, q_offset=lens, mask=mask, causal=True)
    assert_right(*merged, *packed, **offsets)


def test_compile_with_cuda_graphs(kernel):
    torch.compiler.reset()
    call = torch.compile(attnkit.attention, fullgraph=True, mode="reduce-overhead")
    for length in (5, 200, 17, 90):
        q, k, v = kernel.dense(200, 200)
        options = {"kv_lens": kernel.ints([length]), "return_lse": True, "backend": kernel.backend}
        assert_right(*call(q, k, v, **options), q, k, v, **options)


def test_mixed_devices_are_refused(kernel):
    q, k, v = kernel.dense(4, 4)
    with pytest.raises(ValueError, match="kv_lens is on cpu but q is on cuda"):
        kernel(q, k, v, kv_lens=torch.tensor([1]))
    with pytest.raises(TypeError, match="float64 runs only on the CPU"):
        kernel(q.double(), k.double(), v.double())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(gpu):
    other = Runner(gpu.backend, "cuda:1", gpu.name)
    q, k, v = other.dense(200, 200)
    assert_rows(other(q, k, v.fill_(1)), [1] * 200)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("fails", [False, True])
def test_launches_use_the_tensors_device_and_restore_the_current_one(monkeypatch, fails):
    """A mock of two GPUs, for machines that lack them."""
    pytest.importorskip("triton")
    from attnkit.kernels import driver, starting

    current, seen, stream = [0], [], types.SimpleNamespace()

    def exchange(device):
        current.append(device)
        return current[-2]

    def launch():
        seen.append((current[-1], stream.value))
        if fails:
            raise RuntimeError("launch failed")

    for name in ("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, name, exchange, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: f"stream of {device}", raising=False)
    monkeypatch.setattr(starting, "_start", lambda *_: (launch, stream))
    start = starting.starter([driver.Kernel(0, 1, 32, 0, False, array("Q"), (), ())], ["q"], {}, (), 1, False)
    with pytest.raises(RuntimeError) if fails else contextlib.nullcontext():
        start(0)
    assert seen == [(1, "stream of 1")] and current[-1] == 0


@pytest.mark.parametrize(
    "call",
    [
        "attnkit.varlen_attention(x, x, x, ints(0, 9), ints(0, 8), backend=backend)",
        "attnkit.varlen_attention(x, x, x, ints(0, 2, 4, 8), ints(0, 6, 4, 8), backend=backend)",
        "attnkit.attention(x[None], x[None], x[None], kv_lens=ints(2**32 + 1), backend=backend)",
    ],
    ids=["past the end", "falling", "length"],
)
@pytest.mark.parametrize("backend", ["hopper", "triton", "torch", "fa"])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_bad_metadata_asserts_on_the_device(backend, call):
    code = (
        f"import torch, attnkit; backend = {backend!r}; x = torch.ones(8, 1, 64).half().cuda()\n"
        f"ints = lambda *values: torch.tensor(values).cuda()\n{call}; torch.cuda.synchronize()"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode != 0 and "device-side assert" in done.stderr


def test_a_sequence_does_not_depend_on_its_batch_mates(gpu):
    q, k, v = gpu.dense(1, 4097, batch=64, dtype=torch.bfloat16)
    lens = torch.randint(0, 4098, (64,), device="cuda")
    for others in (0, 1, 7, 63):
        lens[others] = 4097
        gpu.check(q[: others + 1], k[: others + 1], v[: others + 1], kv_lens=lens[: others + 1])


@pytest.mark.parametrize(("q_len", "kv_len", "batch"), [(8192, 8192, 2), (1, 65536, 2), (256, 65536, 1)])
def test_extra_memory(kernel, q_len, kv_len, batch):
    q, k, v = (torch.randn(batch, n, 8, 128, device="cuda", dtype=torch.bfloat16) for n in (q_len, kv_len, kv_len))
    mask, out = torch.ones(batch, 1, 1, kv_len, dtype=torch.bool, device="cuda"), torch.empty_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attnkit.attention(q, k, v, mask=mask, causal=True, out=out, backend=kernel.backend)
    assert torch.cuda.max_memory_allocated() - before <= (64 << 20 if q_len < kv_len else 1 << 20)


@pytest.mark.parametrize("kib", [64, 99])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [256, 512])
def test_a_card_with_little_shared_memory(monkeypatch, dim, dtype, kib):
    pytest.importorskip("triton")
    device = attnkit.hardware.default_device()
    small = attnkit.hardware.usable(device)._replace(shared_bytes=kib << 10)
    monkeypatch.setattr("attnkit.backend.triton.usable", lambda device: small)
    attnkit.selection.forget_plans()
    run = Runner("triton", str(device), "triton")
    run.check(*run.dense(70, 90, dim=dim, dtype=dtype), causal=True)
    attnkit.selection.forget_plans()


@pytest.mark.parametrize(("family", "decode", "prefill"), [("hopper", 1, 1), ("portable", 2, 5)])
def test_new_lengths_compile_nothing(monkeypatch, family, decode, prefill):
    """The portable kernel has three classes of tile, by the number of queries, and one merge for two of them."""
    pytest.importorskip("triton")
    from attnkit.kernels.launch import Launch

    if family == "hopper" and not torch.cuda.is_available():
        pytest.skip("Gluon does not import under the interpreter's flag")
    monkeypatch.setattr(Launch, "fits", lambda self: True)
    program = pytest.importorskip(f"attnkit.kernels.{family}.kernel").program

    def kernels(lengths):
        found = []
        for q_len, kv_len in lengths:
            q, k = (Spec.new((1, n, 8, 128), torch.bfloat16, torch.device("cpu")) for n in (q_len, kv_len))
            problem = describe({"q": q, "k": k, "v": k, "causal": True, "return_lse": True})
            built = program(problem, Hardware("cuda", 90, 132, 227 << 10))
            found.append({launch.identity for launch in built.launches + built.spares})
        return found

    steps = kernels((1, n) for n in range(1, 2001))
    assert len(steps[0]) == decode and all(step == steps[0] for step in steps)
    assert len(set().union(*kernels((n, n) for n in range(1, 4001, 20)))) == prefill


def test_a_call_may_be_a_new_threads_first_use_of_the_gpu(kernel):
    (q, k, v), out = kernel.dense(200, 200), kernel.randn(2, 1, 200, 1, 64)
    want = attnkit.attention(q, k, v, out=out[0], backend=kernel.backend)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(attnkit.attention, q, k, v, out=out[1], backend=kernel.backend).result()
    assert torch.equal(out[1], want)
