"""A decoder whose cache is a growing tensor has new shapes on every step, and so needs a new program.

Binding one takes as long as a small model's layer. The last one serves again, once it has the new length and strides.
"""

from __future__ import annotations

import functools
from typing import Any

from ...hardware import Hardware
from ...hooks.lowering import NO_HOOKS
from ...problem import Problem
from ..addressing import view
from ..program import Program
from ..scores import pairwise_views
from ..survey import survey
from .config import FEW_ROWS, configs, splits
from .kernel import program

GROWING = ("k", "v", "bias", "mask")


def loaded(problem: Problem, target: Hardware) -> Program:
    best = configs(problem, target)[0]
    plain = problem.uniform and problem.hooks is NO_HOOKS and problem.precision == "exact"
    if not plain or best.rows > FEW_ROWS or target.vendor == "interpreter":
        return program(problem, target).load()
    specs = tuple((name, None if name in GROWING else spec) for name, spec in problem.specs.items())
    rest = {**vars(problem), "specs": specs, "outputs": tuple(problem.outputs), "hooks": None, "q_offset": None}
    last = _last(target, best, splits(problem, best, target), *rest.values())
    if last and (grown := _grown(last[0], problem, target)):
        return grown
    made = program(problem, target).load()
    last[:] = [made]
    return made


@functools.lru_cache(maxsize=256)
def _last(*family: Any) -> list[Program]:
    """Room for the last program that was bound to problems that differ only in their keys."""
    return []


def _grown(last: Program, problem: Problem, target: Hardware) -> Program | None:
    """None if it would be another kernel, as with other alignment."""
    changes: dict[tuple[str, ...], Any] = {("x", name): view(name, problem.specs[name], hinted=True) for name in "kv"}
    changes |= {("how", name): x for name, x in pairwise_views(problem).items()}
    launch = last.launches[0].changed(changes | {("batch",): survey(problem, target).batch})
    return None if launch is None else last.with_launches([launch, *last.launches[1:]])
