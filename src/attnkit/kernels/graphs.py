"""Starts several kernels as one CUDA graph, whose arguments each call sets anew.

That costs the host 2 µs and 0.7 for each kernel, where each launch costs 4. But the graph cannot overlap with the
kernels around it. A graph holds 100 KiB on the card, so plans with the same kernels share one for each stream.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import torch

from .driver import Kernel, checked, library, mend

Bound = list[tuple[Kernel, c_void_p]]
"""Kernels, each with where the addresses of its arguments are."""

QUICK_FROM = 12060
"""The drivers that start a line of kernels in constant time."""
_EDGES = {False: (c_ubyte * 8)(), True: (c_ubyte * 8)(1, 0, 1)}
"""By whether the later kernel may start once the earlier has released it."""


class _Node(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class _Graph(NamedTuple):
    handle: c_void_p
    nodes: list[c_void_p]
    lock: threading.Lock


_graphs: dict[tuple[int, ...], _Graph] = {}
"""By stream and kernels. A graph's launches wait for one another, so streams cannot share it."""


@functools.cache
def quick() -> bool:
    version = ctypes.c_int()
    return not torch.version.hip and not library().cuDriverGetVersion(byref(version)) and version.value >= QUICK_FROM


def _build(kernels: list[Kernel], described: list[_Node]) -> _Graph:
    driver, graph, handle, nodes = library(), c_void_p(), c_void_p(), [c_void_p() for _ in kernels]
    checked(driver.cuGraphCreate, byref(graph), 0)
    for node, each in zip(nodes, described, strict=True):
        checked(driver.cuGraphAddKernelNode_v2, byref(node), graph, None, c_size_t(0), byref(each))
    for before, node, kernel in zip(nodes, nodes[1:], kernels[1:], strict=False):
        checked(
            driver.cuGraphAddDependencies_v2, graph, byref(before), byref(node), _EDGES[kernel.chained], c_size_t(1)
        )
    checked(driver.cuGraphInstantiateWithFlags, byref(handle), graph, c_uint64(0))
    return _Graph(handle, nodes, threading.Lock())


class Bundle:
    """One thread at a time may start it."""

    def __init__(self, bound: Bound) -> None:
        self._kernels = [kernel for kernel, _ in bound]
        self._nodes = [_Node(x.handle, (x.programs, 1, 1), (x.threads, 1, 1), x.shared_bytes, at) for x, at in bound]
        self._steps: dict[int, tuple[threading.Lock, list[Callable[[], int]]]] = {}

    def start(self, stream: int) -> None:
        lock, steps = self._steps.get(stream) or self._steps.setdefault(stream, self._bind(stream))
        with lock:
            for step in steps:
                if status := step():
                    mend(status, step)

    def _bind(self, stream: int) -> tuple[threading.Lock, list[Callable[[], int]]]:
        key, driver = (stream, *(kernel.handle for kernel in self._kernels)), library()
        graph = _graphs.get(key) or _graphs.setdefault(key, _build(self._kernels, self._nodes))
        steps: list[Callable[[], int]] = [
            functools.partial(driver.cuGraphExecKernelNodeSetParams_v2, graph.handle, node, byref(described))
            for node, described in zip(graph.nodes, self._nodes, strict=True)
        ]
        return graph.lock, [*steps, functools.partial(driver.cuGraphLaunch, graph.handle, c_void_p(stream))]
