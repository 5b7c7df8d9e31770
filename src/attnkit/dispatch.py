"""Runs a call: directly when eager, and as a custom operator when a compiler or autograd is watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .backend.base import Run
from .claiming import claim_out
from .forward_only import needs_grad, recording
from .operators import through_operator
from .problem import Result, Tensors
from .recalling import recall, remember
from .selection import expanded, look_up, plan


def dispatch(arguments: dict[str, Any], first: Callable[[], None] | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """`first` runs once the arguments have passed their checks, so that a refused call writes nothing to a cache."""
    if recording():
        out, lse = through_operator(arguments, first)
    else:
        flat = expanded(arguments)
        out, lse = recall(flat, first) or _first_time(arguments, flat, first)
    return out if lse is None else (out, lse)


def _first_time(arguments: dict[str, Any], flat: dict[str, Any], first: Callable[[], None] | None) -> Result:
    run, tensors = planned(flat)
    if first is not None:
        first()
    if needs_grad(tensors.values()):
        return through_operator(arguments)
    remember(flat, run)
    return run(tensors)


def planned(arguments: dict[str, Any]) -> tuple[Run, Tensors]:
    run, tensors = look_up(plan, arguments)
    if "out" in tensors:
        claim_out(tensors)
    return run, tensors
