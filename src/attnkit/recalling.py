"""Recognises a call that is like a recent one, and runs that one's plan.

Making a plan's key takes as long as a launch. Here torch's guards compare the tensors, and a program is handed their
addresses. Two calls are alike only if their keys would be equal.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .backend.base import Run, current
from .claiming import claim_out
from .problem import Result, joinable
from .selection import CACHES, signature
from .unrolling import unrolled

First = Callable[[], None] | None
Known = Callable[[dict[str, Any], First], Result | None]
"""Runs a call whose arguments have the same names as its own, or returns None if they differ in another way."""

MOST_ALIKE = 8
"""Calls that are kept for one shape of their tokens."""
_guard: Any = functools.partial(TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def remember(
    arguments: dict[str, Any],
    run: Run,
    kind: Hashable = None,
    tokens: str = "q",
    cache: tuple[str, str] = ("k", "v"),
    writes: bool = False,
) -> None:
    """Keep the plan of a call that has passed its checks, and whose arguments are `expanded`. No tensor is kept.

    Args:
        kind: What else the plan depends on.
        tokens: The argument whose shape best tells calls apart.
        cache: The keys and the values. If they are pages, the plan depends on whether their addresses are the same.
        writes: Whether it changes them.
    """
    kept = _alike(kind, current.get(), arguments[tokens].shape, *arguments)
    paged = writes or arguments.get("page_table") is not None
    kept[:] = [_known(arguments, run, cache * paged, writes), *kept[: MOST_ALIKE - 1]]


def recall(arguments: dict[str, Any], first: First = None, kind: Hashable = None, tokens: str = "q") -> Result | None:
    """Run `first` and then the call, if one like it was remembered and autograd need not see it."""
    try:
        kept = _alike(kind, current.get(), arguments[tokens].shape, *arguments)
    except Exception:
        return None  # The checks have the message for a wrong argument.
    for known in kept:
        if result := known(arguments, first):
            return result
    return None


@functools.lru_cache(maxsize=256)
def _alike(*call: Hashable) -> list[Known]:
    """Room for those that have these names and this shape, the newest first."""
    return []


CACHES.append(_alike)


def _known(arguments: dict[str, Any], run: Run, cache: tuple[str, ...], writes: bool) -> Known:
    """Argument i is `xi`, and its address `ai`."""
    place = {name: i for i, name in enumerate(arguments)}
    tensors = {place[name]: x for name, x in arguments.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in arguments.items() if place[name] not in tensors}
    values: dict[str, Any] = {"torch": torch, "run": run, "claim_out": claim_out, "equal": _equal_to(options)}
    # One guard for all would refuse a tensor that is given twice.
    values |= {f"fits{i}": _guard(x).check for i, x in tensors.items()}
    # A list may be changed in place, so its identity says nothing.
    values |= {f"was{place[name]}": object() if isinstance(x, list) else x for name, x in options.items()}

    same = " and ".join(f"x{place[name]} is was{place[name]}" for name in options) or "True"
    wanted = [f"fits{i}(x{i})" for i in tensors]
    wanted += [f"(a{i} := x{i}.data_ptr()) & 15 == {x.data_ptr() & 15}" for i, x in tensors.items()]
    wanted.append(f"({same} or equal(arguments))")
    if any(x.requires_grad for x in tensors.values()):
        wanted.append("not torch.is_grad_enabled()")
    if cache:
        key, value = map(place.__getitem__, cache)
        wanted.append(f"(a{key} == a{value}) is {tensors[key].data_ptr() == tensors[value].data_ptr()}")
    lines = [f"{', '.join(f'x{i}' for i in place.values())} = arguments.values()"]
    lines.append(f"if not ({' and '.join(wanted)}): return None")

    named = f"{{{', '.join(f'{name!r}: x{i}' for name, i in place.items() if i in tensors)}}}"
    given_out = place.get("out") in tensors
    lines += [f"claim_out({named})"] * given_out + ["if first is not None: first()"]
    if joinable(run):
        values["run"], out = run.at, f"x{place['out']}" if given_out else "made.get('out')"
        lines.append(f"made = run({', '.join(f'a{place[name]}' for name in run.reads)})")
        lines.append(f"result = {out}, made.get('lse')")
    else:
        lines.append(f"result = run({named})")
    if writes:
        lines.append(f"torch._C._increment_version((x{key}, x{value}))")
    return unrolled(["arguments", "first"], [*lines, "return result"], values)


def _equal_to(options: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
    """For options that are made anew on each call, as a scale often is."""
    described = signature(options)[0]

    def equal(arguments: dict[str, Any]) -> bool:
        with contextlib.suppress(Exception):
            return signature({name: arguments[name] for name in options})[0] == described
        return False

    return equal
