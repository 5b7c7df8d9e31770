"""Chooses a back end for each call, and keeps the plan for the next call like it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .backend import BACKENDS
from .backend.base import Run, checked
from .backend.torch import keyless
from .checks import OPTIONS, check_names, describe
from .hardware import default_device
from .problem import Problem, Spec, Tensors

_NAMES = frozenset(("q", "k", "v", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", *OPTIONS))


@dataclass(frozen=True)
class Explanation:
    backend: str | None
    """The back end that the call would run on. None if it names one that cannot run it."""
    rejected: dict[str, str]
    """Why each other one was not chosen."""

    def __str__(self) -> str:
        reasons = (f"  not {name}: {reason}" for name, reason in self.rejected.items())
        return "\n".join([f"backend: {self.backend}", *reasons])


def choose(problem: Problem) -> Explanation:
    asked = problem.backend
    if not isinstance(asked, str) or (asked != "auto" and asked not in BACKENDS):
        raise ValueError(f"backend must be one of {', '.join(map(repr, ['auto', *BACKENDS]))}; got {asked!r}")
    chosen, rejected = None, {}
    for name, backend in BACKENDS.items():
        reason = backend.rejects(problem)
        if reason is None and asked == "auto":
            reason = f"{chosen} ranks higher" if chosen else backend.defers(problem)
        elif reason is None and asked != name:
            reason = f"backend={asked!r} was asked for"
        if reason is None:
            chosen = name
        else:
            rejected[name] = reason
    return Explanation(chosen, rejected)


def signature(arguments: dict[str, Any]) -> tuple[tuple[Any, ...], Tensors]:
    """All that a plan depends on, and the tensors that it will be given. This runs on every call."""
    key: list[Any] = []
    tensors = {}
    for name, x in arguments.items():
        if x is None and name in _NAMES:
            continue
        if isinstance(x, Tensor):
            tensors[name] = x
            key.append((name, x.shape, x.stride(), x.dtype, x.device, not x.data_ptr() & 15))
        elif isinstance(x, (tuple, list)):
            key.append((name, tuple(x), tuple(map(type, x))))
        else:
            # True, 1 and 1.0 are equal as keys, but not all are valid.
            key.append((name, x, type(x)))
    return tuple(key), tensors


def problem_of(key: tuple[Any, ...]) -> Problem:
    arguments = {name: Spec(tuple(x), *rest) if len(rest) > 1 else x for name, x, *rest in key}
    check_names(arguments.keys() - _NAMES)
    return describe(arguments)


@functools.lru_cache(maxsize=1024)
def plan(key: tuple[Any, ...]) -> Run:
    problem = problem_of(key)
    choice = choose(problem)
    if choice.backend is None:
        able = [name for name, backend in BACKENDS.items() if backend.rejects(problem) is None]
        raise ValueError(
            f"backend={problem.backend!r} cannot run this call: {choice.rejected[problem.backend]}. "
            f"Use backend={' or '.join(map(repr, ['auto', *able]))}"
        )
    if problem.empty or problem.sequences == 0:
        return checked(problem, functools.partial(keyless, problem))
    return BACKENDS[choice.backend].plan(problem)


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
            "layouts": ("dense", "packed"),
            "options": OPTIONS,
        }
        for name, backend in BACKENDS.items()
    }
