"""Turns a tape into `Hooks`: what is left for kernels to do, once the options have taken what they can."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .analysis import as_sum, band, by_distance, first_factor, last_factor, masking, within
from .arrays import Array, reshape, scalar
from .elementwise import equal, exp, log
from .graph import (
    BATCH,
    HEAD,
    KEY,
    LSE,
    QUERY,
    ROW,
    SCORE,
    TRUE,
    Node,
    cast,
    constant,
    lane_of,
    make,
    read,
    rewrite,
    substitute,
    walk,
    where,
)
from .tape import KV_HEAD, REFERENCE, TOTAL, Layout, Tape, replay


@dataclass(frozen=True, eq=False)
class Hooks:
    """Steps that a call does not need are None. A vector's expression gives its item `lane`, and `read`s any."""

    query: Node | None = None
    key: Node | None = None
    score: Node | None = None
    gain: float = 1.0
    """It multiplies the score before that hook, and `unit` after it."""
    unit: float = 1.0
    mask: Node | None = None
    blocks: Node | None = None
    """The part of it that reads sparse blocks."""
    left: int | None = None
    """With `right`, the band that the mask hook comes to. `mask` is right only within it."""
    right: int | None = None
    output: Node | None = None
    """With `lse`, the work of both the state hook and the output hook."""
    lse: Node | None = None
    softmax: bool = True
    placed: bool = False
    """Whether any hook looks at the query's position."""
    limits: dict[str, int] = field(default_factory=dict)
    """For each variable that is an index by itself, the size that it must stay within."""

    @property
    def scoring(self) -> bool:
        """Whether the loop over keys has anything to do."""
        return self.score is not None or self.mask is not None or not self.softmax

    @property
    def added(self) -> Node | None:
        """What the score hook adds, if that is all that it does."""
        adds = self.score is not None and self.score.op == "add" and self.gain == self.unit == 1
        first, rest = self.score.args if self.score and adds else (None, SCORE)
        return rest if first is SCORE and "s" not in rest.uses else None

    @property
    def gathers(self) -> bool:
        """Whether the score hook reads a table at each key."""
        return any(x.op == "fetch" and x.uses & {"kv", "distance"} for x in walk([self.score] if self.score else []))

    @property
    def scoring_uses(self) -> frozenset[str]:
        return frozenset().union(*(x.uses for x in (self.score, self.mask) if x is not None))


NO_HOOKS = Hooks()


def with_blocks(hooks: Hooks, shape: tuple[int, ...], size: tuple[int, int], first: Sequence[Node] = ()) -> Hooks:
    """With a mask from the tensor `blocks`, whose axes of size 1 broadcast.

    If the call starts within its blocks, at the `first` row and key, they are a mask hook like any other.
    """
    row, key = (ROW + first[0], KEY + first[1]) if first else (ROW, KEY)
    along = BATCH, HEAD, row // size[0], key // size[1]
    index = tuple(constant(0) if count == 1 else at for at, count in zip(along, shape, strict=True))
    kept, limits = make("widen", (make("fetch", index, bool, "blocks"),), bool), dict(hooks.limits)
    hooks = replace(hooks, mask=kept if hooks.mask is None else hooks.mask & kept)
    if first:
        return hooks
    for name, count, each in zip(("row", "kv"), shape[2:], size, strict=True):
        if count != 1:
            limits[name] = min(count * each, limits.get(name, count * each))
    return replace(hooks, blocks=kept, limits=limits)


def _value(name: str, result: Any, what: str = "a tensor or a number") -> Array:
    if not isinstance(result, (Array, int, float)):
        raise TypeError(f"the {name} hook must return {what}; got {type(result).__name__}")
    return scalar(result)


def _one(name: str, result: Any) -> Node:
    value = _value(name, result)
    if math.prod(value.shape) != 1:
        raise ValueError(f"the {name} hook must return one value; got shape {list(value.shape)}")
    return reshape(value, []).first


def _vector(name: str, result: Any, dim: int) -> Node:
    value = _value(name, result, "a vector")
    if value.shape != (dim,):
        raise ValueError(f"the {name} hook must return the shape that it got, [{dim}]; got {list(value.shape)}")
    return substitute(cast(value.at((lane_of(dim),)), float), {KV_HEAD: HEAD})


def _ending(results: dict[str, Any], dim: int) -> tuple[Node | None, Node | None]:
    """The output and the LSE, from those of plain attention."""
    if not results.keys() & {"state", "output"}:
        return None, None
    lse, factor = LSE, constant(1.0)
    if "state" in results:
        if not isinstance(results["state"], list) or len(results["state"]) != 2:
            raise TypeError("the state hook must return a pair (m, d)")
        # Any pair with the same LSE will do. That of a keyless row is kept finite, so that hooks need no case for it.
        keyless = equal(LSE, -math.inf)
        given = {REFERENCE: where(keyless, 0.0, LSE), TOTAL: cast(~keyless, float)}
        reference, total = (substitute(_one("state", x), given) for x in results["state"])
        lse = reference + log(total)
        factor = where(keyless | equal(lse, -math.inf), 0.0, exp(LSE - reference) / total)

    def change(node: Node) -> Node:
        return node * factor if node.op == "read" else lse if node is LSE else node

    return rewrite(_vector("output", results.get("output", Array([dim], read)), dim), change), lse


@functools.lru_cache(maxsize=256)
def lower(tape: Tape, tables: tuple[Layout, ...], dim: int, v_dim: int, biased: bool, signed: bool) -> Hooks:
    """`signed` says that a query may lie before position 0."""
    values, results = replay(tape, tables)
    softmax = results["softmax"]
    query, key = (_vector(name, results[name], dim) if name in results else None for name in ("query", "key"))
    score = by_distance(cast(_one("score", results["score"]), float)) if "score" in results else SCORE
    mask = by_distance(_one("mask", results.get("mask", True)))
    if mask.kind is not bool:
        raise TypeError(f"the mask hook must return a boolean; got {mask.kind.__name__} (a bias goes in score=)")
    output, lse = _ending(results, v_dim)
    if not softmax and output is not None and "lse" in output.uses:
        raise ValueError("the output hook uses lse, but with softmax=False there is none")
    placed = any(x is not None and x.uses & {"q", "distance"} for x in (query, score, mask, output, lse))

    score, gain, unit = as_sum(score), 1.0, 1.0
    if softmax:
        score, also = masking(score)
        (score, unit), mask = last_factor(score), mask & also
    if not biased:
        score, gain = first_factor(score)
    left, right, mask = band(mask if signed else within(mask, QUERY, 0, QUERY.high))
    limits: dict[str, int] = {}
    for index, size in (each for value in values if value for each in value.bare):
        limits[index.value] = min(size, limits.get(index.value, size))
    plain = score is SCORE and unit == gain == 1
    return Hooks(
        *(query, key, None if plain else score, gain, unit, None if mask is TRUE else mask, None, left, right),
        *(output, lse, softmax, placed, limits),
    )
