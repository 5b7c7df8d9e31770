"""What the back ends with kernels of our own have in common: how they take a paged call, and a variant's passes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..hardware import usable
from ..problem import Problem
from .base import Backend, Run, Schedule
from .passes import Passes

if TYPE_CHECKING:
    from ..kernels.paged.kernel import Binding, Engines


class Compiled(Backend):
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
        return Passes(*(program.load().run if program else None for program in programs))

    def schedule(self, problem: Problem) -> Schedule:
        bound = self._bound(problem)
        return Schedule(bound.layout.words, bound.planning().load().run)

    def division(self, problem: Problem) -> object:
        return self._bound(problem).division
