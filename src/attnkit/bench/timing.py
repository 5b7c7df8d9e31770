"""Times candidates in turns, so that they share the machine's power and heat."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import torch

GRAPH_SECONDS = 1e-3
"""A graph holds enough calls to last this long, which hides the cost of replaying it."""


@dataclass(frozen=True)
class Method:
    eager: bool = False
    """Time Python calls, host included. Otherwise a GPU replays them from a CUDA graph."""
    rounds: int = 5
    burst_ms: float = 100


def _seconds(call: Callable[[], object], times: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - start) / times


def _graphed(call: Callable[[], object], device: torch.device) -> tuple[Callable[[], object], int]:
    calls = max(1, min(int(GRAPH_SECONDS / _seconds(call, 2, device)), 32))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    graph.replay()
    return graph.replay, calls


def race(
    candidates: Mapping[str, Callable[[], object]],
    device: torch.device,
    method: Method,
    uncapturable: Container[str] = (),
    slowest: Callable[[float], float] = float,
) -> dict[str, float]:
    """Median microseconds a call, over shuffled bursts. Each candidate has run once already.

    Ranks that race together must make the same calls, so each takes its times from the `slowest`.
    """
    order = random.Random(0)
    graphed = device.type == "cuda" and not method.eager
    runs = {
        name: _graphed(call, device) if graphed and name not in uncapturable else (call, 1)
        for name, call in candidates.items()
    }
    repeats = {
        name: max(1, int(method.burst_ms / 1e3 / slowest(_seconds(run, 1, device)))) for name, (run, _) in runs.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(method.rounds):
        for name in order.sample(list(runs), len(runs)):
            run, calls = runs[name]
            # A GPU at its power limit keeps for a while the clock that the last candidate left it at.
            _seconds(run, max(1, repeats[name] // 2), device)
            samples[name].append(slowest(_seconds(run, repeats[name], device)) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
