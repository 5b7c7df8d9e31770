"""The calls that one rank's queries make on one rank's keys. Those that would see nothing are left out."""

from __future__ import annotations

from typing import NamedTuple

from ..problem import FAR
from .shares import Share, moved
from .whole import Whole


class Block(NamedTuple):
    queries: range
    """With `keys`, its place in the whole. Blocks that were joined do not depend on theirs."""
    keys: range
    rows: range
    """With `columns`, its place in the two ranks' tensors."""
    columns: range
    inside: bool
    """Whether the band shows all of it."""


def blocks(whole: Whole, q: Share, k: Share, divisible: bool) -> list[Block]:
    """Unless its keys are `divisible`, each block has exactly one of their spans."""
    if not q.heads or whole.problem.empty or not whole.problem.sequences:
        return []
    problem, everything = whole.problem, range(q.tokens)
    causal = (problem.left, problem.right, whole.offset) == (FAR, 0, 0)
    if whole.anywhere and divisible and causal and q.spans and q.spans == k.spans:
        return [Block(everything, everything, everything, everything, False)]
    found, grain = [], problem.block_size[1] if problem.block_size else 1
    for queries, rows in q.placed():
        for span, columns in k.placed():
            if seen := whole.seen(queries, span):
                keys = range(seen.start - (seen.start - span.start) % grain, seen.stop) if divisible else span
                found.append(
                    Block(queries, keys, rows, moved(keys, columns.start - span.start), whole.inside(queries, keys))
                )
    if not whole.anywhere:
        return found
    return _joined(_joined(found, "columns", "rows") if divisible else found, "rows", "columns")


def _joined(given: list[Block], along: str, across: str) -> list[Block]:
    """Fewer and larger calls fill the GPU better, and leave less to merge."""
    found: list[Block] = []
    for block in given:
        for i, other in enumerate(found):
            first, second = getattr(other, along), getattr(block, along)
            if (
                other.inside
                and block.inside
                and first.stop == second.start
                and getattr(other, across) == getattr(block, across)
            ):
                found[i] = other._replace(**{along: range(first.start, second.stop)})  # type: ignore[arg-type]
                break
        else:
            found.append(block)
    return found
