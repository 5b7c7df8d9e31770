"""A call may be one part of a larger one. Its hooks then see the positions and heads of the whole."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .graph import BATCH, DISTANCE, FALSE, HEAD, KEY, POSITIONS, QUERY, Node, make, substitute, variable
from .lowering import NO_HOOKS, Hooks

STAGES = ("query", "key", "loop", "output")


@dataclass(frozen=True)
class Part:
    """Where its key 0 and its heads lie in the whole. Its queries' positions count from that key, too."""

    stages: tuple[str, ...] = STAGES
    """Those of the variant that it runs."""
    key: int = 0
    head: int = 0
    kv_head: int = 0
    negligible: float = 0.0
    """From the prediction that made its blocks."""
    shares_gpu: bool = False
    """Whether a transfer may hold some of the processors while it runs."""


def entry_of(name: str) -> Node:
    """The sequence's, in that int32 tensor."""
    span = 0, POSITIONS
    return make("widen", (make("fetch", (BATCH,), int, name, span),), int, span=span)


@functools.lru_cache(maxsize=256)
def placed(hooks: Hooks, part: Part, ragged: bool) -> Hooks:
    """The band and the limits are the whole's to apply. If `ragged`, the tensor `first_keys` has each one's key 0."""
    first = entry_of("first_keys") if ragged else part.key

    def moved(root: Node | None, stage: str) -> Node | None:
        if root is None or stage not in part.stages:
            return None
        shifts = {QUERY: first, KEY: first, HEAD: part.kv_head if stage == "key" else part.head}
        # In one step, `kv - 5` could fold to `kv`, and be moved again.
        old = {x: variable(f"old {x.value}", x.low, x.high) for x in shifts}
        return substitute(substitute(root, old), {old[x]: x + by for x, by in shifts.items()})

    query, key = moved(hooks.query, "query"), moved(hooks.key, "key")
    score, mask = moved(hooks.score, "loop"), moved(hooks.mask, "loop")
    output, lse = moved(hooks.output, "output"), moved(hooks.lse, "output")
    roots = [x for x in (query, key, score, mask, output, lse) if x is not None]
    if hooks.softmax and not roots:
        return NO_HOOKS
    gain, unit = (1.0, 1.0) if score is None else (hooks.gain, hooks.unit)
    sees_queries = any(x.uses & {"q", "distance"} for x in roots)
    return Hooks(
        query, key, score, gain, unit, mask, output=output, lse=lse, softmax=hooks.softmax, placed=sees_queries
    )


def hides(mask: Node, queries: range, keys: range) -> bool:
    """Whether the positions alone prove that it shows none of these keys to any of these queries."""
    ends = {QUERY: (queries[0], queries[-1]), KEY: (keys[0], keys[-1])}
    ends[DISTANCE] = keys[0] - queries[-1], keys[-1] - queries[0]
    return substitute(mask, {x: variable(x.value, *span) for x, span in ends.items()}) is FALSE
