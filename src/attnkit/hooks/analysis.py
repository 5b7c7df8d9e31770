"""Finds the structure in a score or a mask that kernels can use."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter

from .graph import (
    BATCH,
    COMPARISONS,
    DISTANCE,
    FALSE,
    HEAD,
    KEY,
    QUERY,
    SCORE,
    TRUE,
    Node,
    apply,
    constant,
    frontier,
    rewrite,
    substitute,
    variable,
    walk,
)

_ONE = constant(1)


def _terms(node: Node, weight: int, terms: Counter[Node]) -> Counter[Node]:
    """Adds an integer's terms, with their factors."""
    if node.constant:
        terms[_ONE] += weight * node.value
    elif node.op in ("add", "sub", *COMPARISONS):
        _terms(node.args[0], weight, terms)
        _terms(node.args[1], weight if node.op == "add" else -weight, terms)
    elif node.op == "mul" and node.args[1].constant:
        _terms(node.args[0], weight * node.args[1].value, terms)
    else:
        terms[node] += weight
    return terms


def slopes_table(added: Node) -> str | None:
    """The name of the tensor, if this is -slopes[h] * |distance|, or the same of slopes[b, h]."""
    for node in walk([added]):
        if node.op == "widen" and (table := node.args[0]).op == "fetch" and table.args in ((HEAD,), (BATCH, HEAD)):
            return table.value if added is -(node * abs(DISTANCE)) else None
    return None


def by_distance(root: Node) -> Node:
    """The same value, with each sum or comparison in which the two positions cancel put in terms of DISTANCE."""

    def change(node: Node) -> Node:
        linear = node.op in ("add", "sub", *COMPARISONS) and node.args[0].kind is int
        # Moving terms across a comparison is exact only while nothing overflows.
        if not (linear and {"q", "kv"} <= node.uses and max(max(-x.low, x.high) for x in node.args) < 1 << 61):
            return node
        terms = _terms(node, 1, Counter())
        if terms[KEY] == 0 or terms[KEY] != -terms[QUERY]:
            return node
        terms[DISTANCE] += terms.pop(KEY)
        del terms[QUERY]
        total = sum((term * weight for term, weight in terms.items()), constant(0))
        return apply(node.op, total, 0) if node.op in COMPARISONS else total

    return rewrite(root, change)


def within(root: Node, bounded: Node, low: int, high: int) -> Node:
    """A simpler expression, which has the same value while that variable lies from low to high."""
    narrow = variable(bounded.value, low, high)
    return substitute(substitute(root, {bounded: narrow}), {narrow: bounded})


@functools.lru_cache(maxsize=256)
def band(mask: Node) -> tuple[int | None, int | None, Node]:
    """How far to the left and right of a query it can show a key, and what is left of it within those."""

    def reach(sign: int) -> int | None:
        def hidden_past(n: int) -> bool:
            return within(mask, DISTANCE, *sorted((sign * (n + 1), sign * DISTANCE.high))) is FALSE

        if not hidden_past(DISTANCE.high // 2):
            return None
        return 0 if hidden_past(0) else bisect.bisect(range(DISTANCE.high // 2), False, key=hidden_past)

    left, right = reach(-1), reach(1)
    ends = DISTANCE.low if left is None else -left, DISTANCE.high if right is None else right
    return left, right, within(mask, DISTANCE, *ends)


def as_sum(root: Node) -> Node:
    """With all that is added to the score, or taken from it, gathered into one term after it."""

    def change(node: Node) -> Node:
        if node.op not in ("add", "sub") or ["s" in x.uses for x in node.args].count(True) != 1:
            return node
        a, b = node.args[0], node.args[1] if node.op == "add" else -node.args[1]
        a, b = (a, b) if "s" in a.uses else (b, a)
        # Terms stay apart where only one of them could go into a table of distances.
        joins = a.op == "add" and a.args[0] is SCORE and (a.args[1].uses | b.uses) <= {"b", "h", "distance"}
        return SCORE + (a.args[1] + b) if joins else a + b

    return rewrite(root, change)


def masking(score: Node) -> tuple[Node, Node]:
    """A score, and the mask that it applied by choosing -inf."""
    if score.op == "where" and "s" not in score.args[0].uses:
        condition, *choices = score.args
        for kept, seen in ((0, condition), (1, ~condition)):
            if choices[1 - kept].value == -math.inf:
                rest, mask = masking(choices[kept])
                return rest, mask & seen
    return score, TRUE


def _factor(node: Node) -> float | None:
    by = node.args[1].value if node.op == "mul" and node.args[1].constant else 0
    return by if 1e-6 < by < 1e6 else None


def last_factor(score: Node) -> tuple[Node, float]:
    """Splits off a positive one, which the softmax applies for free."""
    return (score.args[0], by) if (by := _factor(score)) else (score, 1.0)


def first_factor(score: Node) -> tuple[Node, float]:
    """Splits off one that the score meets before all else, which can join the scale."""
    users = [node for node in walk([score]) if SCORE in node.args]
    if len(users) == 1 and (by := _factor(users[0])):
        return substitute(score, {users[0]: SCORE}), by
    return score, 1.0


@functools.lru_cache(maxsize=256)
def relative_part(score: Node) -> Node | None:
    """The costliest float in it that is the same all along a diagonal."""

    def relative(node: Node) -> bool:
        return node.kind is float and "distance" in node.uses and node.uses <= {"b", "h", "distance"}

    return max(frontier([score], relative), key=lambda node: len(walk([node])), default=None)


def leans(score: Node) -> bool:
    """Whether the key's position enters by arithmetic, so that a row's scores may lie in very different ranges."""
    reached = walk([score], lambda node: node.op != "fetch" and node.kind is not bool)
    return KEY in reached or DISTANCE in reached
