"""The hooks that see whole vectors run as passes before and after plain attention, whichever back end does that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels.eager.hooks import finish, transformed
from ..problem import Problem, Result, Spec, Tensors, joinable

Pass = Callable[[Tensors], object]


class Passes(NamedTuple):
    before: Pass | None
    """Adds the tensors `new_q` and `new_k`, or the one that has a hook."""
    after: Pass | None
    """Applies the state and output hooks to `out` and `lse`, in place."""


def eager_passes(problem: Problem) -> Passes:
    def before(tensors: Tensors) -> None:
        for name, spec in problem.transformed.items():
            tensors[f"new_{name}"] = transformed(problem, tensors, name).view(spec.shape)

    return Passes(before, None if problem.hooks.output is None else functools.partial(finish, problem))


def with_lse(problem: Problem, wanted: bool = False) -> Problem:
    """With an LSE, if that is wanted or the pass after it needs one."""
    if (problem.hooks.output is None and not wanted) or not problem.hooks.softmax:
        return problem
    size, tokens, heads, _ = problem.q.shape
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    lse = Spec.new((*[size] * (not problem.packed), heads, tokens), dtype, problem.q.device)
    return replace(problem, specs=problem.specs | {"lse": lse.as_rows()}, outputs=problem.outputs | {"lse": lse})


def between(problem: Problem) -> Problem:
    """What is left between the passes."""
    if not problem.transformed and problem.hooks.output is None:
        return problem
    problem = with_lse(problem)
    hooks = replace(problem.hooks, query=None, key=problem.hooks.key if problem.paged else None, output=None, lse=None)
    new = {name: spec.as_tokens() for name, spec in problem.transformed.items()}
    return replace(problem, specs=problem.specs | new, hooks=hooks)


def with_passes(
    problem: Problem, plan: Callable[[Problem], Callable[[Tensors], Result]], passes: Callable[[Problem], Passes]
) -> Callable[[Tensors], Result]:
    inner = between(problem)
    attend = plan(inner)
    if inner is problem:
        return attend
    (before, after), wants_lse = passes(with_lse(problem)), "lse" in problem.specs
    renamed = [(name, f"new_{name}") for name in problem.transformed]
    if joinable(attend) and all(joinable(step) for step in (before, after) if step):
        whole = attend.renamed(dict(renamed))
        whole = whole.after(before) if joinable(before) else whole
        whole = after.after(whole) if joinable(after) else whole
        return whole if wants_lse else whole.renamed({"lse": "unwanted lse"})

    def run(tensors: Tensors) -> Result:
        if before:
            before(tensors)
            for name, new in renamed:
                tensors[name] = tensors[new]
        out, lse = attend(tensors)
        if after:
            tensors.update({"out": out} if lse is None else {"out": out, "lse": lse})
            after(tensors)
        return out, lse.float() if wants_lse and lse is not None else None

    return run
