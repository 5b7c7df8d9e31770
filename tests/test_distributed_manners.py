"""Faults, long rings, diffusers' context parallelism, and programs under torchrun."""

import contextlib
import datetime
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import Runner, assert_right, captured
from oracle import reference
from ranks import DEVICE, Ranks, mesh
from sharding import CALLS, GPU, check, group_of, members, runner, traffic

import attnkit
from attnkit import distributed
from attnkit.backend import BACKENDS
from attnkit.bench.spread import Spread
from attnkit.bench.workloads import Workload

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
FAULTS = {
    "an unknown option": (lambda q: {"casual": True}, TypeError, "unknown option 'casual'"),
    "no tensor": (lambda q: {"v": None}, TypeError, "v must be a torch.Tensor"),
    "another dim": (lambda q: {"q": q[..., :8]}, ValueError, "same head dim"),
    "another dtype": (lambda q: dict.fromkeys("qkv", q.bfloat16()), ValueError, "dtype must be the same on all ranks"),
    "another option": (lambda q: {"causal": True}, ValueError, "causal must be the same .* True on rank 2"),
    "another variant": (lambda q: {"variant": attnkit.variants.chunked(3)}, ValueError, "variant must be the same"),
    "another layout": (lambda q: {"layout": "zigzag"}, ValueError, "layout must be the same"),
    "no layout": (lambda q: {"layout": "stripes"}, ValueError, "layout must be 'contiguous' or 'zigzag'"),
    "wrong shard_lens": (lambda q: {"shard_lens": [5, 5, 4, 5]}, ValueError, "shard_lens gives this rank"),
    "a wrong out": (lambda q: {"out": q[:, :2].clone()}, ValueError, "out must be a tensor of shape"),
    "an input as out": (lambda q: {"out": q}, ValueError, "out shares memory"),
    "a wrong joint": (lambda q: {"joint": (q, q, q[:, :2])}, ValueError, "joint's v must be"),
}


def one_rank_is_wrong(kind, name, tell):
    (fault, error, message), (q, k, v) = FAULTS[name], runner().dense(5, 5, heads=2, dim=16)
    arguments = {"q": q, "k": k, "v": v, "shard_lens": [5] * 4 if tell else None}
    wrong = arguments | (fault(q) if dist.get_rank() == 2 else {})
    with traffic() as events, pytest.raises(error, match=message):
        CALLS[kind](wrong.pop("q"), wrong.pop("k"), wrong.pop("v"), group_of(kind, 4), **wrong)
    assert not events
    check(kind, 4, q, k, v)


@pytest.mark.parametrize(("kind", "tell"), [("ring", False), ("ulysses", True), ("mesh", False)])
@pytest.mark.parametrize("name", FAULTS)
def test_a_call_that_is_wrong_on_one_rank_raises_on_all_and_the_next_works(ranks, kind, name, tell):
    ranks(one_rank_is_wrong, kind, name, tell)


def other_faults():
    q, rank = torch.ones(1, 5, 2, 16), dist.get_rank()
    offsets, cache = torch.tensor([0, 20]), attnkit.PagedKVCache(q, q)
    table, lens = torch.tensor([[int(rank == 1)]]), torch.tensor([3])
    for call, message in (
        (lambda: distributed.ring_attention(q, q, q, kv_lens=torch.tensor([21])), "kv_lens must lie from 0 to .* 20"),
        (lambda: distributed.ring_attention(q, q, q, kv_lens=torch.tensor([rank])), "kv_lens must be the same"),
        (lambda: distributed.ring_attention(q, q, q, mask=q[0, :, 0, 0] > 0), r"must broadcast to .*\[1, 2, 20, 20\]"),
        (lambda: distributed.ring_attention(*[q[0]] * 3, cu_seqlens_q=offsets, bias=torch.ones(20)), "use a variant"),
        (lambda: distributed.ring_attention(q, q, q, batch_invariant=True), "use ulysses_attention"),
        (lambda: distributed.ring_attention(q, q, q, check=False), "needs shard_lens"),
        (lambda: CALLS["ring" if rank else "ulysses"](q, q, q), "the function and its mesh must be the same"),
        (lambda: distributed.gather(q[..., : rank + 1]), "the other axes"),
        (lambda: distributed.paged_attention(q[0, :1], cache, table, lens), "page_table must name pages"),
        (lambda: distributed.paged_attention(q[0, :1], cache, table, lens, window=(99, 0)), "page_table must name"),
        (lambda: distributed.paged_attention(q[0, :1], cache, table, lens, mask=lens > 0), "takes no mask"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_other_faults(ranks):
    ranks(other_faults)


def without_an_lse():
    def plain(q, k, v, **_):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    with mock.patch.dict(BACKENDS):
        attnkit.register_backend("plain", attnkit.External(plain, lse=False, dtypes=(torch.float32,)))
        q, k, v = Runner("plain", "cpu", "plain", torch.float32).dense(9, 9, heads=4)
        with traffic() as events, pytest.raises(ValueError, match="gives no LSE"):
            distributed.ring_attention(q, k, v, backend="plain")
        assert not events
        check("ulysses", 4, q, k, v, backend="plain", return_lse=False)


def test_a_back_end_without_an_lse_is_refused_for_a_ring_only(ranks):
    ranks(without_an_lse)


def on_a_library(name):
    if reason := BACKENDS[name].missing(torch.device("cuda", 0)):
        return reason
    r = Runner(name, "cuda", name, torch.bfloat16)
    for layout in ("contiguous", "zigzag"):
        check("mesh", 4, *r.dense(999, 999, 2, 4), causal=True, sinks=r.randn(4), backend=name, layout=layout)
    if "packed" in BACKENDS[name].layouts:
        q, k, v, offsets = r.packed([300, 0, 511, 70], heads=4)
        check("ring", 4, q, k, v, cu_seqlens_q=offsets["cu_seqlens_q"], causal=True, backend=name)


@needs_gpu
@pytest.mark.parametrize("name", ["fa", "fa3", "cudnn"])
def test_other_libraries_in_a_ring(ranks, name):
    if reason := ranks(on_a_library, name)[0]:
        pytest.skip(reason)


TIMEOUT = 3


def one_rank_dies(when):
    group, q = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT)), torch.ones(1, 4, 2, 8)
    distributed.ring_attention(q, q, q, group)
    if dist.get_rank() == 1:
        if when == "before":
            os._exit(1)
        mock.patch.object(dist, "all_to_all_single", lambda *_, **__: os._exit(1)).start()
    with pytest.raises(RuntimeError):
        start = time.monotonic()
        distributed.ring_attention(q, q, q, group)
    return time.monotonic() - start


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_rank_that_dies_makes_the_others_raise(when):
    pool = Ranks(3)
    try:
        first, dead, last = pool(one_rank_dies, when, doomed=1)
    finally:
        pool.stop()
    # Any other timeout is minutes long.
    assert dead == "died" and max(first, last) < 10 * TIMEOUT


def replayed_error(ranks, causal):
    workload = Spread(Workload(1, 1024, 2, 64, causal), ranks)
    x = workload.base.inputs(torch.device(DEVICE))
    want = workload.shard(reference(*x[:3], causal=causal)[0], 1)
    return float((workload.replayed(x, 1)() - want).norm() / want.norm())


@pytest.mark.parametrize("causal", [False, True])
def test_the_error_does_not_grow_in_a_long_ring(causal):
    assert replayed_error(32, causal) < 1.1 * replayed_error(4, causal) < 4e-3


@needs_gpu
def test_a_ranks_memory_follows_its_shard_alone():
    def peak(ranks, shard):
        workload = Spread(Workload(1, ranks * shard, 8, 128), ranks)
        call = workload.replayed(workload.base.inputs(torch.device(DEVICE)), 1)
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / (shard * 8 * 128 * 2)

    # A short shard's keys are split, whose float32 parts take about four shards more.
    assert peak(20, 1024) == peak(40, 1024) < 21 and peak(20, 4096) < 17


def with_nccl():
    group, r = dist.new_group(backend="nccl"), runner()
    (q, k, v), lens = r.dense(300, 300, 2, 4), r.ints([300, 70])
    options = {"q_lens": lens, "kv_lens": lens, "causal": True, "return_lse": True}
    cache, table = attnkit.PagedKVCache(k, v), r.ints([[0], [1]])

    def calls():
        dense = [CALLS[kind](q, k, v, group, **options) for kind in ("ring", "ulysses")]
        return dense, distributed.paged_attention(q[:, 0], cache, table, lens, group, window=(99, 0))

    calls()
    torch.cuda.set_sync_debug_mode("error")
    calls()
    torch.cuda.set_sync_debug_mode("default")
    replay = captured(calls)
    lens.copy_(r.ints([17, 256]))
    dense, decoded = replay()
    for result in dense:
        assert_right(*result, q, k, v, **options)
    assert_right(decoded[:, None], None, q[:, :1], k, v, kv_lens=lens, window=(99, 0), return_lse=False)


@needs_gpu
def test_nccl_with_one_rank_never_waits_and_is_captured():
    pool = Ranks(1)
    try:
        pool(with_nccl)
    finally:
        pool.stop()


def gather_on_the_host(x, dim, group):
    parts = [x.cpu() for _ in range(group.size())]
    dist.all_gather(parts, x.cpu().contiguous(), group)
    return torch.cat(parts, dim).to(x.device)


def context_parallel(name, ring, ulysses):
    import diffusion
    from diffusers import ContextParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    model, inputs, count = getattr(diffusion, name)()
    model, inputs = model.to(DEVICE), {name: x.to(DEVICE) for name, x in inputs.items()}
    with torch.no_grad():
        model.set_attention_backend("native")
        want = model(**inputs).sample
        model.set_attention_backend(backend := attnkit.integrations.diffusers.register())
        config = ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses, mesh=mesh((ring, ulysses)))
        with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it, even on the CPU.
            model.enable_parallelism(config=config)
        # Its own gathering of the output crashes gloo if the tensors are on a GPU.
        gathering = mock.patch("diffusers.hooks.context_parallel.funcol.all_gather_tensor", gather_on_the_host)
        with traffic() as events, gathering if GPU else contextlib.nullcontext():
            torch.testing.assert_close(model(**inputs, return_dict=False)[0], want, rtol=1e-4, atol=1e-4)
    assert sum(what == "send" for what, _ in events) >= count
    (q, k, v), keep = runner().dense(9, 9, 2, 4), torch.rand(2, 9).to(DEVICE) > 0.3
    for mask in (keep, distributed.shard(keep)):
        own = map(distributed.shard, (q, k, v))
        out = dispatch_attention_fn(*own, mask, backend=backend, parallel_config=model._parallel_config)
        assert_right(distributed.gather(out), None, q, k, v, mask=keep[:, None, None], return_lse=False)


@pytest.mark.parametrize(("name", "ring", "ulysses"), [("wan", 4, 1), ("wan", 2, 2), ("flux", 1, 4), ("flux", 2, 2)])
def test_diffusers_context_parallelism(ranks, name, ring, ulysses):
    ranks(context_parallel, name, ring, ulysses, **members(4))


def torchrun(*arguments):
    """With a process for each GPU, or three on the CPU."""
    processes = str(torch.cuda.device_count() or 3)
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", processes
    command, env = [sys.executable, *launcher, *map(str, arguments)], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_example():
    printed = torchrun(Path(__file__).parent.parent / "examples" / "sequence_parallel.py")
    differences = dict(re.findall(r"(\w+) on \d+ ranks differs from one device by (.*)", printed))
    assert list(differences) == ["ring", "ulysses", "mesh"]
    assert max(map(float, differences.values())) < (5e-3 if GPU else 1e-6)


def test_the_benchmark(tmp_path):
    shape = "--seq", 96, "--heads", 4, "--dim", 64, "--causal", "--rounds", 1, "--burst-ms", 1
    printed = torchrun("-m", "attnkit", "bench", "--distributed", *shape, "--output", tmp_path)
    (row,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert {"attnkit", "attnkit ulysses"} < row["microseconds"].keys() and printed.count("Wrote bench.json") == 1
