"""Runs a call: directly when eager, and as a custom operator when a compiler or autograd is watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backend.base import Run
from .forward_only import needs_grad, recording
from .operators import through_operator
from .problem import Tensors
from .selection import look_up, plan


def dispatch(arguments: dict[str, Any], first: Callable[[], None] | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """`first` runs once the arguments have passed their checks, so that a refused call writes nothing to a cache."""
    if recording():
        out, lse = through_operator(arguments, first)
    else:
        run, tensors = planned(arguments)
        if first is not None:
            first()
        out, lse = through_operator(arguments) if needs_grad(tensors.values()) else run(tensors)
    return out if lse is None else (out, lse)


def planned(arguments: dict[str, Any]) -> tuple[Run, Tensors]:
    run, tensors = look_up(plan, arguments)
    if "out" in tensors:
        claim_out(tensors)
    return run, tensors


def claim_out(tensors: Tensors) -> None:
    """Before it is written."""
    out = tensors["out"]
    storage = out.untyped_storage().data_ptr()
    for name, x in tensors.items():
        if name != "out" and x.untyped_storage().data_ptr() == storage and _overlap(x, out):
            shown = name.removeprefix("new_")
            raise ValueError(f"out shares memory with {shown}, and inputs are never changed: give it its own tensor")
    # Autograd cannot see a kernel write, and may have saved the old values.
    torch.autograd.graph.increment_version(out)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views of one buffer are apart if their bytes are, either outright or within every period of some stride."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    steps = [[(stride * x.itemsize, size) for stride, size in zip(x.stride(), x.shape, strict=True)] for x in (a, b)]
    for period in {1 << 62, *(stride for stride, _ in steps[0] if stride)}:
        a_reach, b_reach = (
            x.itemsize + sum(stride % period * (size - 1) for stride, size in axes)
            for x, axes in zip((a, b), steps, strict=True)
        )
        if a_reach <= (b.data_ptr() - a.data_ptr()) % period <= period - b_reach:
            return False
    return True
