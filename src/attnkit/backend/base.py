"""What a back end is."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from ..checks import OPTIONS
from ..kernels.eager.pooling import pool
from ..metadata import check_metadata
from ..problem import Problem, Result, Tensors
from .passes import Pass, Passes, eager_passes
from .prediction import pools

Run = Callable[[Tensors], Result]

LAYOUTS = ("dense", "padded", "packed", "paged")


class Schedule(NamedTuple):
    """The planning of a paged step. By default there is none."""

    words: int = 0
    run: Pass = lambda tensors: None
    """Fills the int32 tensor `plan` from the call's metadata."""


class Backend(ABC):
    name: str
    summary: str
    dtypes: tuple[torch.dtype, ...]
    max_dim: int
    """Of dense and packed calls. Paged ones may have any dim."""
    outside = False
    """Whether another library does the work."""
    ran_on = "H100"
    """Where its tests have run with the real kernels."""

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS

    @property
    def options(self) -> tuple[str, ...]:
        return OPTIONS

    def unwanted(self, problem: Problem) -> str | None:
        """Why `auto` does not even look at it, and so imports nothing."""
        return None

    def absent(self) -> str | None:
        """Why the library that it needs is of no use on any device."""
        return None

    @abstractmethod
    def missing(self, device: torch.device) -> str | None:
        """Why it can run nothing on this device."""

    def rejects(self, problem: Problem) -> str | None:
        """Why it cannot run this problem. Whatever it does not reject, it computes to the contract."""
        if reason := self.missing(problem.q.device):
            return reason
        if problem.q.dtype not in self.dtypes:
            return f"takes {' or '.join(map(str, self.dtypes))}, and q is {problem.q.dtype}"
        if (dim := max(problem.q.shape[3], problem.v.shape[3])) > self.max_dim and not problem.paged:
            return f"takes head dims up to {self.max_dim}, and this one is {dim}"
        return None

    def defers(self, problem: Problem) -> str | None:
        """Why `auto` does better with a later back end, although this one could run the problem."""
        return None

    @abstractmethod
    def plan(self, problem: Problem) -> Run:
        """Do all that needs no data. The problem is not empty, was not rejected, and needs no pass."""

    def passes(self, problem: Problem) -> Passes:
        """Those of a variant."""
        return eager_passes(problem)

    def precision(self, problem: Problem) -> tuple[str, str | None]:
        """The one that it uses, and why not the lowest that is allowed."""
        return "exact", f"{self.name} has no 8-bit path"

    def skips(self, problem: Problem) -> bool:
        """Whether it leaves out the P·V of negligible weights, at the problem's precision."""
        return False

    def pooling(self, problem: Problem) -> Pass:
        """Adds the `pools` of a sparse prediction."""
        return functools.partial(pool, problem, pools(problem))

    def schedule(self, problem: Problem) -> Schedule:
        """What `attnkit.plan` can do ahead of a paged call."""
        return Schedule()

    def division(self, problem: Problem) -> object:
        """What else a call must agree on to use that schedule."""
        return None


current: ContextVar[str | Backend] = ContextVar("attnkit.backend", default="auto")
"""What a call's "auto" stands for."""


@contextmanager
def using(backend: str | Backend) -> Iterator[None]:
    token = current.set(backend)
    try:
        yield
    finally:
        current.reset(token)


def too_long(problem: Problem) -> str | None:
    """The kernels address in 64 bits, but count tokens and tiles in 32."""
    size, q_size, heads, _ = problem.q.shape
    most_tiles = 3 * heads * (size * (q_size // 16) + problem.sequences)
    if problem.paged:
        most_tiles += (q_size * problem.group // 32 + 2 * problem.sequences) * (problem.key_size // 32 + 32) // 2
    if max(q_size * problem.group, problem.key_size, problem.k.shape[0], most_tiles) >= 1 << 30:
        return "counts tokens, pages and tiles up to 2**30, and this call has more: split its batch or its queries"
    return None


def checked(problem: Problem, run: Run) -> Run:
    """`run`, after the check of offsets and lengths that the GPU kernels make for themselves."""

    def check_and_run(tensors: Tensors) -> Result:
        check_metadata(problem, tensors)
        return run(tensors)

    return check_and_run if problem.has_lengths else run
