"""What the back ends with kernels of our own have in common: how they take a paged call, and a variant's passes."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from ..arguments import PRECISIONS
from ..hardware import usable
from ..kernels.eight_bit.levels import obstacle, repays
from ..problem import Problem
from .base import Backend, Run, Schedule
from .passes import Pass, Passes
from .prediction import pools

if TYPE_CHECKING:
    from ..kernels.paged.kernel import Binding, Engines


class Compiled(Backend):
    permutes = False
    """Whether its FP8 copy of V has its keys out of order."""

    def engines(self, problem: Problem) -> Engines:
        """The kernels that it puts beside the portable ones."""
        from ..kernels.paged.kernel import Engines

        return Engines()

    def _bound(self, problem: Problem) -> Binding:
        from ..kernels.paged.kernel import Binding

        return Binding(problem, usable(problem.q.device), self.engines(problem))

    def plan_paged(self, problem: Problem) -> Run:
        return self._bound(problem).program().load()

    def passes(self, problem: Problem) -> Passes:
        from ..kernels.hooks.vectors import after, before

        programs = (make(problem, usable(problem.q.device)) for make in (before, after))
        return Passes(*(program.load() if program else None for program in programs))

    @abstractmethod
    def lacks(self, problem: Problem, precision: str) -> str | None:
        """Why it does not run this problem at that precision."""

    def gains_nothing(self, problem: Problem, precision: str) -> str | None:
        """Why it would be no faster."""
        return None if repays(problem, precision) else "the call is too small to repay making 8-bit copies"

    def precision(self, problem: Problem) -> tuple[str, str | None]:
        if "k8" in problem.specs:
            return problem.allowed, None
        first = None
        for precision in PRECISIONS[PRECISIONS.index(problem.allowed) : 0 : -1]:
            reason = obstacle(problem) or self.lacks(problem, precision) or self.gains_nothing(problem, precision)
            if reason is None:
                return precision, first
            first = first or reason
        return "exact", first

    def copying_keys(self, problem: Problem) -> Pass:
        """Fills the 8-bit copies of k and v, which its calls may then bring."""
        from ..kernels.eight_bit.prepass import copying_keys

        return copying_keys(problem, usable(problem.q.device), self.permutes).load()

    def pooling(self, problem: Problem) -> Pass:
        from ..kernels.portable.pooling import pooling

        return pooling(problem, pools(problem), usable(problem.q.device)).load()

    def schedule(self, problem: Problem) -> Schedule:
        bound = self._bound(problem)
        return Schedule(bound.layout.words, bound.planning().load())

    def division(self, problem: Problem) -> object:
        return self._bound(problem).division
