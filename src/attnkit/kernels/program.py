"""The kernels of one call, in order, with the scratch memory between them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from ..problem import Problem, Result, Tensors
from .launch import Launch


@dataclass
class Program:
    """Scratch memory comes from torch's allocator on every call, which makes it safe across streams and graphs."""

    problem: Problem
    launches: list[Launch]
    scratch: dict[str, tuple[int, torch.dtype]] = field(default_factory=dict)
    counters: tuple[str, ...] = ()
    """Names of single int32 values that start at 0."""
    spares: list[Launch] = field(default_factory=list)
    """Kernels to compile now, which other lengths will need."""

    def load(self) -> Program:
        for launch in self.launches + self.spares:
            launch.load(self.problem.q.device)
        return self

    def __call__(self, tensors: Tensors) -> Result:
        result = self.problem.allocate(tensors)
        for name, (size, dtype) in self.scratch.items():
            tensors[name] = tensors["q"].new_empty(size, dtype=dtype)
        for name in self.counters:
            tensors[name] = tensors["q"].new_zeros(1, dtype=torch.int32)
        for launch in self.launches:
            launch(tensors)
        return result
