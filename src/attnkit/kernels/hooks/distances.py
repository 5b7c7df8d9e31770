"""Tabulates the part of a score that depends only on distance, such as a relative bias. The table is linear in size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...hooks.graph import BATCH, DISTANCE, HEAD, Node, make, substitute
from ...problem import Problem, Spec
from ..chaining import follow
from ..launch import Launch, Number, Pointer
from ..sizes import ceil_div
from .code import RELATIVE
from .writer import Writer

MARGIN = 512
"""More than a tile's rows and keys together. It repeats the first or the last distance, so tiles need no bounds."""
BLOCK = tl.constexpr(512)


class Distances(NamedTuple):
    """Entry `distance + shift` is a pair, for that distance and the next, so that any two neighbours are one load."""

    data: Any
    batch: Any
    head: Any
    shift: Any
    size: Any


class Tabulated(NamedTuple):
    score: Node | None
    """With RELATIVE for that part, if there is a table."""
    table: Distances | None
    launches: list[Launch]
    scratch: dict[str, Spec]

    def fetching(self, problem: Problem) -> tuple[Problem, Node | None]:
        """For a kernel that reads the table as it does any other."""
        if self.table is None or self.score is None:
            return problem, self.score
        sequences, heads, _, _ = self.scratch["distances"].shape
        index = BATCH * int(sequences > 1), HEAD * int(heads > 1), DISTANCE + self.table.shift, HEAD * 0
        value = make("widen", (make("fetch", index, float, "distances"),), float)
        return replace(problem, specs=problem.specs | self.scratch), substitute(self.score, {RELATIVE: value})


def tabulate(problem: Problem, target: Hardware, part: Node | None) -> Tabulated:
    """`part` is from `tabulable`."""
    score, q_size, k_size = problem.hooks.score, problem.q.shape[1], problem.key_size
    if score is None or part is None:
        return Tabulated(score, None, [], {})
    if problem.q_offset is None:
        first, last = 1 - k_size, q_size - 1
    else:
        first, last = 1 - q_size - problem.q_offset, k_size - 1 - problem.q_offset
    size = last + 1 - first + 2 * MARGIN
    sequences, heads = (
        n if name in part.uses else 1 for name, n in (("b", problem.sequences), ("h", problem.q.shape[2]))
    )
    spec = Spec.new((sequences, heads, size, 2), torch.float32, problem.q.device)
    strides = (Number(stride * (n > 1), 2) for stride, n in zip(spec.strides[:2], spec.shape, strict=False))
    table = Distances(Pointer("distances", torch.float32, True), *strides, MARGIN - first, size)
    given = {BATCH: "b", HEAD: "h", DISTANCE: "distance"}
    function = Writer(problem, target, given).function("b, h, distance", [part])
    arguments = (
        table,
        function.arguments,
        heads,
        first,
        last,
        tl.constexpr(function.jitted),
        tl.constexpr(target.chains),
    )
    launch = Launch(distances_kernel, sequences * heads * ceil_div(size, BLOCK.value), arguments, target, chained=True)
    return Tabulated(substitute(score, {part: RELATIVE}), table, [launch], {"distances": spec})


@triton.jit
def distances_kernel(
    table: Distances,
    x: tl.tuple,
    heads: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    function: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    blocks = tl.cdiv(table.size, BLOCK)
    plane, entry = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    batch, head = plane // heads, plane % heads
    value = function(x, batch, head, tl.minimum(tl.maximum(entry - table.shift, first), last))
    at = table.data + batch.to(tl.int64) * table.batch + head.to(tl.int64) * table.head + 2 * entry
    tl.store(at, value, entry < table.size)
    tl.store(at - 1, value, (entry > 0) & (entry < table.size))
