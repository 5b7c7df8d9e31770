"""A change to what attention computes, written as Python functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .hooks.guards import Check, hold, watch
from .hooks.recording import Recorder, Watching
from .hooks.tape import Tape

Hook = Callable[..., Any]

PARAMETERS = {
    "query": ("x", "b", "h", "q"),
    "key": ("x", "b", "kv_h", "kv"),
    "score": ("s", "b", "h", "q", "kv"),
    "mask": ("b", "h", "q", "kv"),
    "state": ("m", "d", "b", "h", "q"),
    "output": ("o", "b", "h", "q", "lse"),
}
NAMES = tuple(dict.fromkeys(name for names in PARAMETERS.values() for name in names))


@dataclass(frozen=True, eq=False)
class Variant:
    """Hooks are functions of torch operations, and may index tensors that they capture. `a & b` runs a's, then b's.

    `b` is the sequence and `h` the query head, except in `key`, where it is the KV head.

    Args:
        query: `(x, b, h, q_pos) -> x`, for one head vector, before the product.
        key: `(x, b, h, kv_pos) -> x`.
        score: `(s, b, h, q_pos, kv_pos) -> s`, as FlexAttention's `score_mod`. It follows scale, softcap and bias.
        mask: `(b, h, q_pos, kv_pos) -> bool`, as FlexAttention's `mask_mod`. True is visible.
        state: `(m, d, b, h, q_pos) -> (m, d)`, once after all keys. The LSE is `m + ln d`; m need not be the maximum.
        output: `(o, b, h, q_pos, lse) -> o`, once at the end.
        softmax: If False, the scores are the weights, and there is no LSE.
    """

    query: Hook | None = None
    key: Hook | None = None
    score: Hook | None = None
    mask: Hook | None = None
    state: Hook | None = None
    output: Hook | None = None
    softmax: bool = True

    def __post_init__(self) -> None:
        for name, hook in self.hooks().items():
            if not callable(hook):
                raise TypeError(f"{name} must be a function or None; got {type(hook).__name__}")
        if not isinstance(self.softmax, bool):
            raise TypeError(f"softmax must be True or False; got {type(self.softmax).__name__}")
        if self.state is not None and not self.softmax:
            raise ValueError("a state hook changes the softmax, so it does not go with softmax=False")

    def hooks(self) -> dict[str, Hook]:
        """Those that it has, by name."""
        return {name: getattr(self, name) for name in PARAMETERS if getattr(self, name) is not None}

    def __and__(self, other: Variant) -> Variant:
        if not isinstance(other, Variant):
            return NotImplemented
        ours, theirs = self.hooks(), other.hooks()
        both = {name: _joined(name, ours[name], theirs[name]) for name in ours if name in theirs}
        return Variant(**{**ours, **theirs, **both}, softmax=self.softmax and other.softmax)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves the recordings behind, since their checks watch this one's hooks."""
        return Variant, (*(getattr(self, name) for name in PARAMETERS), self.softmax)

    @functools.cached_property
    def _recordings(self) -> dict[Any, tuple[list[Check], Tape, list[Tensor]]]:
        return {}


def _joined(name: str, first: Hook, second: Hook) -> Hook:
    if name == "mask":
        return lambda *where: first(*where) & second(*where)
    if name == "state":
        return lambda m, d, *where: second(*first(m, d, *where), *where)
    return lambda x, *where: second(first(x, *where), *where)


def stand_ins(recorder: Recorder, dim: int, v_dim: int) -> dict[str, Any]:
    """A symbol for each parameter."""
    return {name: recorder.argument(name, {"x": dim, "o": v_dim}.get(name)) for name in NAMES}


def results(variant: Variant, arguments: dict[str, Any]) -> dict[str, Any]:
    found = {name: hook(*[arguments[x] for x in PARAMETERS[name]]) for name, hook in variant.hooks().items()}
    return {**found, "softmax": variant.softmax}


def recorded(variant: Variant, q: Tensor, v: Tensor, dims: tuple[int, int] | None = None) -> tuple[Tape, list[Tensor]]:
    """What its hooks do, and the tensors that they read. This runs on every call."""
    (dim, v_dim), device = dims or (int(q.shape[-1]), int(v.shape[-1])), q.device
    kept = variant._recordings.get((dim, v_dim, device))
    if kept is not None and hold(kept[0]):
        return kept[1:]
    recorder = Recorder(device)
    with Watching(recorder):
        found = results(variant, stand_ins(recorder, dim, v_dim))
    tape = recorder.finish(found)
    checks = watch(variant.hooks().values(), recorder.tables) if recorder.lasting else None
    if checks is None:
        variant._recordings.pop((dim, v_dim, device), None)
    else:
        variant._recordings[dim, v_dim, device] = checks, tape, recorder.tables
    return tape, recorder.tables
