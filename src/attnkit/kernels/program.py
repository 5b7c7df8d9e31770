"""The kernels of one call, in order, with the memory that they write."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from ..problem import Addressed, Spec, Tensors
from .driver import Starter
from .launch import Launch

T = TypeVar("T")
_done: set[int] = set()


def _each(step: Callable[[Launch], T], launches: list[Launch]) -> list[T]:
    """Side by side the first time, since the compilers release the GIL. After that, threads would only cost time."""
    keys = {hash((step, launch.identity)) for launch in launches}
    if keys <= _done:
        return list(map(step, launches))
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(step, launches))
    _done.update(keys)
    return results


class Program(Addressed):
    """Scratch memory comes from torch's allocator on every call, which makes it safe across streams and graphs.

    Args:
        buffers: The outputs and scratch tensors to allocate, by name.
        zeroed: Those of them that must start at 0.
        spares: Kernels to compile now, which other lengths will need.
    """

    def __init__(
        self,
        device: torch.device,
        launches: list[Launch],
        buffers: dict[str, Spec],
        zeroed: Iterable[str] = (),
        spares: Iterable[Launch] = (),
    ) -> None:
        self.launches, self.buffers, self.spares = launches, buffers, list(spares)
        self._device, self._zeroed = device.index, tuple(zeroed)
        self._buffers = {name: (x.shape, x.strides, x.dtype) for name, x in buffers.items()}

    def misfits(self) -> list[Launch]:
        """The kernels that need more shared memory than the card has, which only the compiler knows."""
        launches = self.launches + self.spares
        return [launch for launch, fits in zip(launches, _each(Launch.fits, launches), strict=True) if not fits]

    def load(self) -> Program:
        if self._device is not None:
            _each(Launch.fits, self.launches + self.spares)
            with torch.cuda.device(self._device):
                for launch in self.launches + self.spares:
                    launch.load(self._device)
            self._start = Starter([launch.kernel for launch in self.launches])
        return self

    def with_launches(self, launches: list[Launch]) -> Program:
        twin = copy.copy(self)
        twin.launches, twin._start = launches, Starter([launch.kernel for launch in launches])
        return twin

    def returning(self, out: Spec) -> Program:
        twin = copy.copy(self)
        twin._buffers = self._buffers | {"out": (out.shape, out.strides, out.dtype)}
        return twin

    def __call__(self, tensors: Tensors) -> Any:
        """Returns the tensors `out` and `lse`, if it has them."""
        # These are the calls that torch's compiled code makes. Their public forms take three times as long.
        device = self._device
        if device is None:
            self._interpret(tensors)
            return tensors.get("out"), tensors.get("lse")
        previous = torch._C._cuda_exchangeDevice(device)
        try:
            for name, layout in self._buffers.items():
                tensors[name] = _empty_strided_cuda(*layout)
            for name in self._zeroed:
                tensors[name].zero_()
            self._start(tensors, torch._C._cuda_getCurrentRawStream(device))
        finally:
            if previous != device:
                torch._C._cuda_maybeExchangeDevice(previous)
        return tensors.get("out"), tensors.get("lse")

    def _interpret(self, tensors: Tensors) -> None:
        for name, (shape, strides, dtype) in self._buffers.items():
            tensors[name] = torch.empty_strided(shape, strides, dtype=dtype)
        for launch in self.launches:
            launch.interpret(tensors)
