"""The kernels of one call, in order, with the memory that they write."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from ..problem import Addressed, Spec, Tensors
from . import graphs
from .driver import Kernel
from .launch import Launch
from .starting import starter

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
            self._bind([launch.kernel for launch in self.launches])
        return self

    def _bind(self, kernels: list[Kernel]) -> Program:
        assert self._device is not None
        names = dict.fromkeys(name for kernel in kernels for name in kernel.names)
        self._kernels, self.reads = kernels, tuple(name for name in names if name not in self.buffers)
        bundles = sum(kernel.programs > 0 for kernel in kernels) > 1 and graphs.quick()
        self.at = starter(kernels, self.reads, self.buffers, self._zeroed, self._device, bundles)
        return self

    def with_launches(self, launches: list[Launch]) -> Program:
        twin = copy.copy(self)
        twin.launches = launches
        return twin._bind([launch.kernel for launch in launches])

    def after(self, other: Addressed) -> Program:
        assert isinstance(other, Program)
        twin = copy.copy(self)
        twin.buffers, twin._zeroed = other.buffers | self.buffers, other._zeroed + self._zeroed
        return twin._bind(other._kernels + self._kernels)

    def renamed(self, names: dict[str, str]) -> Program:
        twin = copy.copy(self)
        twin.buffers = {names.get(name, name): spec for name, spec in self.buffers.items()}
        twin._zeroed = tuple(names.get(name, name) for name in self._zeroed)
        return twin._bind([kernel.renamed(names) for kernel in self._kernels])

    def returning(self, out: Spec) -> Program:
        twin = copy.copy(self)
        twin.buffers = self.buffers | {"out": out}
        return twin if self._device is None else twin._bind(self._kernels)

    def __call__(self, tensors: Tensors) -> Any:
        """Adds its buffers to the tensors. Returns `out` and `lse`, if there are those."""
        if self.at is None:
            self._interpret(tensors)
        else:
            tensors.update(self.at(*[tensors[name].data_ptr() for name in self.reads]))
        return tensors.get("out"), tensors.get("lse")

    def _interpret(self, tensors: Tensors) -> None:
        for name, spec in self.buffers.items():
            tensors[name] = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype)
        for launch in self.launches:
            launch.interpret(tensors)
