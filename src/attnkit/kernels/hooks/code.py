"""The functions through which a kernel runs a variant's hooks.

Scores and masks are cut into stages, so that a kernel can do each where it costs least: what depends on the row alone
once for a tile, then the reads of tables ahead of the scores, then the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ...hardware import Hardware
from ...hooks.analysis import leans
from ...hooks.graph import (
    BATCH,
    DISTANCE,
    HEAD,
    KEY,
    LSE,
    QUERY,
    REDUCTIONS,
    ROW,
    SCORE,
    VECTOR,
    Node,
    apply,
    constant,
    frontier,
    lane_of,
    make,
    rewrite,
    substitute,
    variable,
)
from ...hooks.intervals import bounds
from ...problem import Problem
from .writer import Function, Writer

RELATIVE = variable("relative")
"""A part of the score that the kernel brings from a table of distances, as the last of what is gathered."""
_PLACE = {BATCH: "place[0]", HEAD: "place[1]", QUERY: "place[2]", ROW: "place[3]"}


class Stages(NamedTuple):
    """Each one's function, or each one's arguments. A `place` is (sequence, head, query's position, its index)."""

    score_rows: Any = ()
    """(place) -> rows"""
    gather: Any = ()
    """(rows, key) -> gathered"""
    score: Any = ()
    """(rows, gathered, key, s) -> s"""
    lean: Any = ()
    """(place, key) -> the score where q·k is 0"""
    mask_rows: Any = ()
    """(place) -> rows"""
    mask: Any = ()
    """(rows, key) -> seen"""
    spans: Any = ()
    """(place) -> spans"""
    bounds: Any = ()
    """(spans, key) -> (whether any row may see it, whether all surely do)"""
    key: Any = ()
    """As `vector` makes it."""


@dataclass(frozen=True)
class Code:
    """What a kernel is compiled for: the functions of `Stages`, with None for those that it lacks."""

    score_rows: Any = None
    gather: Any = None
    score: Any = None
    lean: Any = None
    mask_rows: Any = None
    mask: Any = None
    spans: Any = None
    bounds: Any = None
    key: Any = None
    loose: bool = False
    """As in `Bounds`."""
    softmax: bool = True

    @property
    def placed(self) -> bool:
        return self.score is not None or self.mask is not None

    @property
    def hidden(self) -> float:
        """The score that counts for nothing."""
        return float("-inf") if self.softmax else 0.0

    def __repr__(self) -> str:
        values = (getattr(self, field.name) for field in fields(self))
        return "_".join(value.fn.__name__ if callable(value) else str(value) for value in values)


def _staged(problem: Problem, target: Hardware, roots: list[Node]) -> tuple[Function, dict[Node, str]]:
    """The first stage, and where the later ones find its results."""

    def of_rows(node: Node) -> bool:
        return not node.constant and node.uses <= {"b", "h", "q"}

    rows = frontier([QUERY, *roots], of_rows)
    given = {node: f"rows[{i}]" for i, node in enumerate(rows)}
    return Writer(problem, target, _PLACE).function("place", rows, "({},)"), given | {KEY: "key"}


def _positions(root: Node) -> Node:
    return substitute(root, {DISTANCE: KEY - QUERY})


def score_stages(problem: Problem, target: Hardware, score: Node | None) -> dict[str, Function]:
    if score is None:
        return {}

    def early(node: Node) -> bool:
        return node.op == "fetch" and "kv" in node.uses and node.uses <= {"b", "h", "q", "kv"}

    score = _positions(score)
    rows, given = _staged(problem, target, [score])
    stages, fetches = {"score_rows": rows}, frontier([score], early)
    if fetches:
        stages["gather"] = Writer(problem, target, given).function("rows, key", fetches, "({},)")
    given |= {node: f"gathered[{i}]" for i, node in enumerate(fetches)}
    given |= {SCORE: "s", RELATIVE: f"gathered[{max(len(fetches), 1)}]"}
    stages["score"] = Writer(problem, target, given).function(
        "rows, gathered, key, s", [score], "tl.broadcast({}, s)[0]"
    )
    return stages


def lean_stage(problem: Problem, target: Hardware) -> dict[str, Function]:
    score = problem.hooks.score
    if score is None or not (problem.hooks.softmax and leans(score)):
        return {}
    at_zero = _positions(substitute(score, {SCORE: constant(0.0)}))
    writer = Writer(problem, target, _PLACE | {KEY: "key"})
    return {"lean": writer.function("place, key", [at_zero], "tl.broadcast({}, key)[0]")}


def mask_stages(problem: Problem, target: Hardware, shared: frozenset[str] | None) -> dict[str, Function]:
    """A kernel that judges tiles names the variables that all their rows have in common."""
    if problem.hooks.mask is None:
        return {}
    mask = _positions(problem.hooks.mask)
    rows, given = _staged(problem, target, [mask])
    stages = {"mask_rows": rows, "mask": Writer(problem, target, given).function("rows, key", [mask])}
    if shared is not None:
        ends = list(bounds(problem.hooks.mask, shared)[:2])
        stages["spans"], given = _staged(problem, target, ends)
        stages["bounds"] = Writer(problem, target, given).function("rows, key", ends)
    return stages


def vector(problem: Problem, target: Hardware, dim: int, *roots: Node, lanes: int | None = None) -> Function:
    """(place, lse, lane, source, tile) -> the roots. The place's position is that of the query, or of the key."""
    given = _PLACE | {KEY: "place[2]", LSE: "lse", VECTOR: "source", lane_of(lanes or dim): "lane"}
    return Writer(problem, target, given, dim).function("place, lse, lane, source, tile: tl.constexpr", roots, "({},)")


def key_stage(problem: Problem, target: Hardware, halves: bool = False) -> dict[str, Function]:
    """In `halves` it gives an item of each half at once, and they share their loads and their arithmetic."""
    key, dim = problem.hooks.key, problem.q.shape[3]
    if key is None:
        return {}
    width = dim // (1 + halves)

    def pieces(root: Node, index: Node) -> list[Node]:
        return [substitute(root, {index: variable(index.value, 0, width - 1) + at}) for at in range(0, dim, width)]

    def halved(node: Node) -> Node:
        if not (halves and node.op in REDUCTIONS and node.args[0].high == dim - 1):
            return node
        index, term = node.args
        return make(
            node.op, (variable(index.value, 0, width - 1), apply(REDUCTIONS[node.op], *pieces(term, index))), node.kind
        )

    roots = pieces(rewrite(key, halved), lane_of(dim))
    return {"key": vector(problem, target, dim, *roots, lanes=width)}


def bind(problem: Problem, stages: dict[str, Function], shared: frozenset[str] | None = None) -> tuple[Code, Stages]:
    mask = problem.hooks.mask
    loose = mask is not None and shared is not None and bounds(mask, shared).loose
    code = Code(**{name: x.jitted for name, x in stages.items()}, loose=loose, softmax=problem.hooks.softmax)
    return code, Stages(**{name: x.arguments for name, x in stages.items()})


def in_loop(
    problem: Problem, target: Hardware, score: Node | None, shared: frozenset[str], halves: bool = False
) -> tuple[Code, Stages]:
    """For a kernel that does it all as it walks the keys."""
    stages = (
        score_stages(problem, target, score) | mask_stages(problem, target, shared) | key_stage(problem, target, halves)
    )
    return bind(problem, stages, shared)
