"""Mixed calls over changing shapes, on two threads that each take turns on two streams: python soak.py CALLS

Each result must have the bits that its problem first gave. Memory and the number of kernels must stay as they are.
"""

import contextlib
import functools
import gc
import json
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import Runner

import attnkit
from attnkit.integrations.sdpa import scaled_dot_product_attention

GPU = torch.cuda.is_available()
synchronize = (torch.cuda if GPU else torch.cpu).synchronize
TOKENS, SEQUENCES, PAGE = (2048, 40, 16) if GPU else (64, 4, 16)
PROBLEMS, AT_ONCE, LAPS = 1500 if GPU else 40, 100 if GPU else 10, 4
"""More problems than the plans that are kept. Those in use are a window that goes round them all in each lap."""


def kinds(run):
    """Each makes a call from a number of sequences, queries and keys."""
    q, k, v = (run.randn(SEQUENCES, TOKENS, heads, 64) for heads in (4, 2, 2))
    cache = attnkit.PagedKVCache(k.view(-1, PAGE, 2, 64), v.view(-1, PAGE, 2, 64))
    table = torch.randperm(cache.pages, device=run.device).view(SEQUENCES, -1)
    t5, layer = attnkit.variants.t5_bias(run.randn(32, 4)), attnkit.nn.EncoderAttention(4, 64, 2, window=(90, 90))

    def lengths(count, most):
        return [most - most * i // (2 * count) for i in range(count)]

    def dense(count, queries, keys):
        return q[:count, :queries], k[:count, :keys], v[:count, :keys]

    def packed(count, queries, keys):
        each = lengths(count, queries), lengths(count, keys), lengths(count, keys)
        tokens = (x.flatten(0, 1)[: sum(lens)] for x, lens in zip((q, k, v), each, strict=True))
        return functools.partial(attnkit.varlen_attention, *tokens, *map(run.offsets, each[:2]), causal=True)

    def paged(count, queries, keys, mixed):
        new = [queries if mixed else 1] + [1] * (count - 1)
        step = q.flatten(0, 1)[: sum(new)], cache, table[:count, : -(-keys // PAGE)], run.ints(lengths(count, keys))
        options = {"cu_seqlens_q": run.offsets(new), "causal": True} if mixed else {"plan": attnkit.plan(*step)}
        return functools.partial(attnkit.paged_attention, *step, **options)

    def padded(count, queries, keys):
        tokens = (x.flatten(2) for x in dense(count, keys, keys))
        return functools.partial(layer, *tokens, kv_lens=run.ints(lengths(count, keys)))

    def drop_in(*sizes):
        return functools.partial(
            scaled_dot_product_attention, *(x.transpose(1, 2) for x in dense(*sizes)), enable_gqa=True
        )

    return [
        lambda *sizes: functools.partial(attnkit.attention, *dense(*sizes), causal=True),
        lambda *sizes: functools.partial(attnkit.attention, *dense(*sizes), variant=t5),
        packed,
        functools.partial(paged, mixed=False),
        functools.partial(paged, mixed=True),
        padded,
        drop_in,
    ]


def checksum(out):
    return out.view(torch.int16).sum()


def kernels():
    return sys.modules["attnkit.kernels.launch"]._compile.cache_info().currsize if GPU else 0


def soak(total):
    makers, rng = kinds(Runner("auto", "cuda" if GPU else "cpu", "auto", torch.bfloat16)), random.Random(0)
    attnkit.precompile(lambda: [make(2, 5, 9)() for make in makers], max_tokens=TOKENS, max_sequences=SEQUENCES)
    ready, calls = kernels(), []
    for number in range(PROBLEMS):
        count, *lengths = (round(most ** rng.random()) for most in (SEQUENCES, TOKENS, TOKENS))
        calls.append(makers[number % len(makers)](count, *sorted(lengths)))
    firsts = [checksum(call()) for call in calls]
    streams = [torch.cuda.Stream() for _ in range(2 * GPU)]
    synchronize()

    def lap(seed):
        rng, steps = random.Random(seed), total // LAPS // 2
        drifted = [torch.zeros_like(firsts[0]) for _ in range(2)]
        synchronize()
        for step in range(steps):
            number, turn = (step * PROBLEMS // steps + rng.randrange(AT_ONCE)) % PROBLEMS, rng.randrange(2)
            with torch.cuda.stream(streams[turn]) if GPU else contextlib.nullcontext():
                drifted[turn] += checksum(calls[number]()) != firsts[number]
        synchronize()
        return int(sum(drifted))

    report = {
        "calls": total // LAPS // 2 * 2 * LAPS,
        "kernels": ready,
        "drifted": 0,
        "device_bytes": [],
        "host_mib": [],
    }
    with ThreadPoolExecutor(2) as pool:
        for number in range(LAPS):
            report["drifted"] += sum(pool.map(lap, (2 * number, 2 * number + 1)))
            gc.collect()
            report["device_bytes"].append(torch.cuda.memory_allocated() if GPU else 0)
            report["host_mib"].append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    return report | {"new_kernels": kernels() - ready}


def assert_steady(report):
    assert report["drifted"] == report["new_kernels"] == 0, report
    assert len(set(report["device_bytes"])) == 1 and report["host_mib"][-1] - report["host_mib"][1] < 32, report


if __name__ == "__main__":
    print(json.dumps(report := soak(int(sys.argv[1]))))
    assert_steady(report)
