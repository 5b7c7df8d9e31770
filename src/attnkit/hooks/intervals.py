"""Bounds a mask over a tile's rows, so that a key is judged once for all of them.

What depends on the row alone is computed for each, and its least and greatest values are taken. Those are carried
through the rest as intervals. An operation with no rule has a value only while its arguments have just one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .graph import DISTANCE, FALSE, KEY, QUERY, TRUE, Node, apply, cast, make, rebuilt, substitute, walk, where


class Interval(NamedTuple):
    low: Node
    high: Node
    known: Node
    """False if it may be anything. A boolean is then [False, True] instead."""


class Bounds(NamedTuple):
    maybe: Node
    """False if no row sees the key."""
    surely: Node
    """True only if all do."""
    loose: bool
    """Whether an operation had no rule, so that looking at each row may well settle more."""


def _all(*conditions: Node) -> Node:
    return functools.reduce(Node.__and__, conditions)


def _over_rows(node: Node) -> Interval:
    def extreme(op: str, x: Node) -> Node:
        return make(op, (x,), x.kind, span=(x.low, x.high))

    known = extreme("least", apply("eq", node, node)) if node.kind is float else TRUE
    return Interval(extreme("least", node), extreme("most", node), known)


def _corners(op: str, a: Interval, b: Interval) -> tuple[Node, Node]:
    values = list(dict.fromkeys(apply(op, x, y) for x in a[:2] for y in b[:2]))
    low, high = (functools.reduce(functools.partial(apply, pick), values) for pick in ("min", "max"))
    return low, high


def _rule(node: Node, args: list[Interval]) -> tuple[Node, Node] | None:
    """Comparisons are written so that a NaN leaves them open."""
    op, a, b = node.op, args[0], args[-1]
    if node.kind is int and node.high - node.low >= (1 << 64) - 1 and op in ("add", "sub", "mul", "shl", "abs"):
        return _unless_wrapping(node, args)
    if op in ("add", "min", "max") or (op in ("and", "or") and node.kind is bool):
        return apply(op, a.low, b.low), apply(op, a.high, b.high)
    if op == "sub":
        return a.low - b.high, a.high - b.low
    if op == "abs":
        return apply("max", apply("max", a.low, -a.high), 0), apply("max", -a.low, a.high)
    if op == "lt":
        return a.high < b.low, ~(b.high <= a.low)
    if op == "le":
        return a.high <= b.low, ~(b.high < a.low)
    if op == "eq":
        return (a.high <= b.low) & (b.high <= a.low), ~((a.high < b.low) | (b.high < a.low))
    if op == "xor" and node.kind is bool:
        return a.low & ~b.high | ~a.high & b.low, ~(a.low & b.low | ~a.high & ~b.high)
    if op == "cast" and node.args[0].kind is not float:
        return cast(a.low, node.kind), cast(a.high, node.kind)
    if op == "where":
        pick: Callable[[str, Node, Node], Node] = lambda op, x, y: where(a.low, x, where(a.high, apply(op, x, y), y))  # noqa: E731
        return pick("min", args[1].low, b.low), pick("max", args[1].high, b.high)
    divisor = node.args[-1]
    if node.kind is int and (
        op == "mul" or (op in ("floordiv", "shl", "shr") and divisor.constant and divisor.value > 0)
    ):
        return _corners(op, a, b)
    return None


def _unless_wrapping(node: Node, args: list[Interval]) -> tuple[Node, Node] | None:
    """An int64 table may hold anything, so the rule counts only while its arguments are in fact small."""
    if node.op == "shl":
        return None
    small = _all(*((-(1 << 31) <= x.low) & (x.high <= 1 << 31) for x in args))
    ends = _rule(make(node.op, node.args, int, span=(0, 1)), args)
    return ends and (where(small, ends[0], node.low), where(small, ends[1], node.high))


@functools.lru_cache(maxsize=256)
def bounds(mask: Node, shared: frozenset[str]) -> Bounds:
    """`shared` names the variables that all rows agree on."""
    mask = substitute(mask, {DISTANCE: KEY - QUERY})
    found: dict[Node, Interval] = {}
    loose = False

    def two_sided(node: Node) -> bool:
        return "kv" in node.uses and not node.uses <= shared | {"kv"}

    for node in walk([mask], lambda node: two_sided(node) and node.op not in ("sum", "amax", "amin")):
        if not two_sided(node):
            exact = node.uses <= shared | {"kv"}
            found[node] = Interval(node, node, TRUE) if exact else _over_rows(node)
            continue
        if node.op in ("sum", "amax", "amin"):
            value = cast(0, node.kind)
            found[node], loose = Interval(value, value, FALSE), True
            continue
        args = [found[arg] for arg in node.args]
        known, ends = _all(*(x.known for x in args)), _rule(node, args)
        if ends is None:
            value, loose = rebuilt(node, tuple(x.low for x in args)), True
            ends, known = (
                (value, value),
                _all(known, *(apply("eq", x.low, x.high) for x in args if x.low is not x.high)),
            )
        low, high = ends
        stored = node.kind is bool and node.op != "fetch"
        found[node] = Interval(low & known, high | ~known, TRUE) if stored else Interval(low, high, known)
    return Bounds(found[mask].high, found[mask].low, loose)
