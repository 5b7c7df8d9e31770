"""Chooses a back end for each call, and keeps the plan for the next call like it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from .backend import BACKENDS
from .backend.base import Backend, Run, Schedule, current
from .backend.outside.libraries import Unavailable
from .backend.passes import between, with_passes
from .backend.prediction import block_size, settled, with_prediction
from .backend.torch import plan_empty
from .checks import describe
from .hardware import default_device
from .hooks.tape import table_name
from .kernels.sizes import power_of_two
from .partial import merge
from .problem import FAR, Problem, Result, Spec, Tensors
from .registry import everything, find
from .sparsity import Blocks, Predicted
from .variant import Variant, recorded

T = TypeVar("T")
_PLAIN = {bool, int, float, str, tuple}
"""Asking whether one of these is a tensor is slow."""
CACHES: list[Any] = []
"""All that hold plans."""
planned_keys: ContextVar[list[Any] | None] = ContextVar("attnkit.planned_keys", default=None)
"""Gathers the key of each new plan, for `precompile`."""


@dataclass(frozen=True)
class Explanation:
    backend: str | None
    """The back end that the call would run on. None if it names one that cannot run it."""
    rejected: dict[str, str]
    """Why each other one was not chosen."""
    precision: str = "exact"
    notes: tuple[str, ...] = ()
    """Why the call runs at a higher precision, or more densely, than it allows."""

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for name, reason in self.rejected.items():
            names.setdefault(reason, []).append(name)
        reasons = (f"  not {', '.join(alike)}: {reason}" for reason, alike in names.items())
        return "\n".join([f"backend: {self.backend}", *reasons, f"precision: {self.precision}", *self.notes])


def _ranked(problem: Problem) -> tuple[Backend | None, dict[str, str]]:
    """The back end, and why not each other one. An outside one is not imported unless it might be chosen."""
    asked, rejected = find(problem.backend), {}
    chosen: Backend | None = None
    for name, backend in (BACKENDS | ({asked.name: asked} if asked else {})).items():
        if asked and backend is not asked:
            passed: str | None = f"backend={asked.name!r} was asked for"
        else:
            passed = None if asked else backend.unwanted(problem) or (f"{chosen.name} ranks higher" if chosen else None)
        reason = passed if passed and backend.outside else backend.rejects(problem) or passed
        if reason := reason or (None if asked else backend.defers(problem)):
            rejected[name] = reason
        else:
            chosen = backend
    return chosen, rejected


def choose(problem: Problem) -> Explanation:
    chosen, rejected = _ranked(problem)
    if chosen is None:
        return Explanation(None, rejected, notes=problem.notes)
    precision, reason = chosen.precision(problem)
    notes = [f"not {problem.allowed}: {reason}"] * bool(reason and problem.allowed != "exact")
    if problem.negligible and not chosen.skips(replace(problem, precision=precision)):
        notes.append(f"no P·V is skipped: {chosen.name} has no such check here, so negligible does nothing")
    return Explanation(chosen.name, rejected, precision, (*notes, *problem.notes))


def signature(arguments: dict[str, Any]) -> tuple[tuple[Any, ...], Tensors]:
    """All that a plan depends on, and the tensors that it will be given."""
    key: list[Any] = []
    tensors = {}
    arguments = expanded(arguments)
    if (backend := current.get()) != "auto" and arguments.get("backend") in (None, "auto"):
        arguments = {**arguments, "backend": backend}
    for name, x in arguments.items():
        if x is None:
            continue
        if (kind := type(x)) is Tensor or (kind not in _PLAIN and isinstance(x, Tensor)):
            tensors[name] = x
            key.append((name, x.shape, x.stride(), x.dtype, x.device, not x.data_ptr() & 15))
        elif kind is tuple or (kind not in _PLAIN and isinstance(x, (tuple, list))):
            key.append((name, tuple(x), tuple(map(type, x))))
        elif name != "longest":
            # True, 1 and 1.0 are equal as keys, but not all are valid.
            key.append((name, x, kind))
        elif x > 0:
            key.append((name, power_of_two(x), kind))  # Each value would be a plan of its own.
    if "page_table" in tensors and "v" in tensors:
        key.append(("aliased", tensors["k"].data_ptr() == tensors["v"].data_ptr(), bool))
    return tuple(key), tensors


def expanded(arguments: dict[str, Any], dims: tuple[int, int] | None = None) -> dict[str, Any]:
    """With a variant's tape and tensors in its place, and likewise a sparsity's. This runs on every call.

    `dims` are those of q's and v's heads, if their shapes do not show them.
    """
    if "variant" in arguments and isinstance(arguments["variant"], Variant):
        arguments = _with_tape(arguments, dims)
    if "sparsity" in arguments and isinstance(arguments["sparsity"], (Blocks, Predicted)):
        arguments = {**arguments, "sparsity": None, **arguments["sparsity"].arguments}
    return arguments


def _with_tape(arguments: dict[str, Any], dims: tuple[int, int] | None) -> dict[str, Any]:
    q, v = arguments["q"], arguments["v"]
    if not (isinstance(q, Tensor) and isinstance(v, Tensor) and (dims or (q.ndim > 2 and v.ndim > 2))):
        return arguments  # The checks have the message for that.
    tape, tables = recorded(arguments["variant"], q, v, dims)
    arguments = {**arguments, "variant": tape}
    for number, table in enumerate(tables):
        arguments[table_name(number)] = table
    return arguments


def problem_of(key: tuple[Any, ...]) -> Problem:
    return settled(describe({name: Spec(tuple(x), *rest) if len(rest) > 1 else x for name, x, *rest in key}))


def look_up(cached: Callable[[tuple[Any, ...]], T], arguments: dict[str, Any]) -> tuple[T, Tensors]:
    """The `plan` or `schedule` for a call, and its tensors."""
    key, tensors = signature(arguments)
    try:
        return cached(key), tensors
    except TypeError:
        problem_of(key)  # An unhashable argument is a wrong one: let the checks name it.
        raise


def backend_of(problem: Problem) -> Backend:
    chosen, rejected = _ranked(problem)
    if chosen is None:
        asked = find(problem.backend)
        if asked is None:
            own = (f"{name} {reason}" for name, reason in rejected.items() if not BACKENDS[name].outside)
            raise ValueError("\n  ".join(["no back end can run this call:", *own]))
        able = [name for name, backend in BACKENDS.items() if not (backend.outside or backend.rejects(problem))]
        raise (Unavailable if asked.absent() else ValueError)(
            f"backend={asked.name!r} cannot run this call: {rejected[asked.name]}. "
            f"Use backend={' or '.join(map(repr, ['auto', *able]))}"
        )
    return chosen


@functools.lru_cache(maxsize=1024)
def plan(key: tuple[Any, ...]) -> Run:
    if (seen := planned_keys.get()) is not None:
        seen.append(key)
    problem = problem_of(key)
    backend = backend_of(problem)
    for name, theirs, *_ in key:
        if name == "plan_terms":
            _check_terms(json.loads(theirs), _terms(problem, backend))
    if problem.empty or problem.sequences == 0:
        return plan_empty(problem)
    if problem.allowed != "exact":
        problem = replace(problem, precision=backend.precision(problem)[0])
    attend = functools.partial(with_prediction, plan=backend.plan, pooling=backend.pooling, stand_in=_stand_in)
    return with_passes(problem, attend, backend.passes)


def _stand_in(problem: Problem, tensors: Tensors, skipped: Tensor, result: Result) -> Result:
    (out, lse), rest = result, stand_in(problem, tensors, skipped)
    assert lse is not None
    merged, lse = merge([(out, lse.float()), rest])
    return merged if "out" in problem.outputs else out.copy_(merged), lse if "lse" in problem.specs else None


def stand_in(problem: Problem, tensors: Tensors, skipped: Tensor) -> tuple[Tensor, Tensor]:
    """Attention to the mean key and value of each block that a prediction has skipped."""
    (rows, keys), q = block_size(problem), tensors["q"]
    arguments: dict[str, Any] = {x: tensors[f"pooled_{x}"][..., :-2].to(q.dtype).transpose(1, 2) for x in "kv"}
    arguments |= {"q": q, "q_lens": tensors.get("q_lens"), "scale": problem.scale, "softcap": problem.softcap}
    arguments |= {"sparsity": Blocks(skipped, (rows, 1)), "return_lse": True, "backend": problem.backend}
    run, own = look_up(plan, arguments)
    out, lse = run(own)
    assert lse is not None
    return out, lse + math.log(keys)


@functools.lru_cache(maxsize=1024)
def schedule(key: tuple[Any, ...]) -> tuple[Schedule, str]:
    """How to plan a paged step, and the terms on which a call may use that plan."""
    problem = problem_of(key)
    backend = backend_of(problem)
    idle = problem.empty or problem.sequences == 0
    return Schedule() if idle else backend.schedule(between(problem)), json.dumps(_terms(problem, backend))


CACHES += plan, schedule


def forget_plans() -> None:
    for cache in CACHES:
        cache.cache_clear()


def _terms(problem: Problem, backend: Backend) -> dict[str, str]:
    terms = {
        "q": (*problem.q.shape[1:], problem.q.dtype),
        "cache": (*problem.k.shape[1:], problem.v.shape[3], problem.k.dtype, *["latent"] * problem.latent),
        "page_table": problem.specs["page_table"].shape,
        "draft_mask's width": problem.drafts,
        "causal and window": tuple(None if side == FAR else side for side in (problem.left, problem.right)),
        "q_offset": problem.q_offset,
        "tensors": sorted(problem.specs.keys() & {"cu_seqlens_q", "q_offset", "bias", "mask"}),
        "batch_invariant": problem.invariant,
        "backend": backend.name,
        "alignment": [problem.specs[name].vectorized for name in ("q", "k", "v", "out")],
    }
    if not problem.empty and problem.sequences:
        terms["division of work"] = backend.division(between(problem))
    return {name: str(value) for name, value in terms.items()}


def _check_terms(planned: dict[str, str], called: dict[str, str]) -> None:
    for name, value in called.items():
        if planned.get(name) != value:
            raise ValueError(
                f"plan was made for another call: {name} was {planned.get(name)} and is now {value}. "
                "Give attnkit.plan this call's arguments"
            )


def backends() -> dict[str, dict[str, Any]]:
    """Each back end: whether it can run on this machine (and if not, why), and what it takes."""
    device = default_device()
    return {
        name: {
            "available": backend.missing(device) is None,
            "reason": backend.missing(device),
            "summary": backend.summary,
            "dtypes": backend.dtypes,
            "max_dim": backend.max_dim,
            "layouts": backend.layouts,
            "options": backend.options,
            "ran_on": backend.ran_on,
        }
        for name, backend in everything().items()
    }
