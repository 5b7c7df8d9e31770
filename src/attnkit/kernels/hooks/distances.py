"""Tabulates the part of a score that depends only on distance, such as a relative bias. The table is linear in size.

If that part is just added, the table also tells where it is flat, and where it has fallen so low that no key counts.
"""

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
from .norms import Norms, largest_product, measuring
from .writer import Writer

MARGIN = 512
"""More than a tile's rows and keys together. It repeats the first or the last distance, so tiles need no bounds."""
BLOCK, MOST_PARTS, FINDINGS = map(tl.constexpr, (512, 32, 4))
UNDERFLOW = tl.constexpr(88.0)
"""A score this far below its row's greatest has a weight under 2^-126, which the kernels round to 0 anyway."""


class Distances(NamedTuple):
    """Entry `distance + shift` is a pair, for that distance and the next, so that any two neighbours are one load."""

    data: Any
    batch: Any
    head: Any
    shift: Any
    size: Any
    findings: Any
    """Those of each part of each plane, as in `Profile` but with the second and fourth negated."""
    parts: Any
    planes: Any
    """The planes of findings from one sequence to the next, and from one head to the next."""


class Profile(NamedTuple):
    varies_from: Any
    """With `varies_to`, the first entry that differs from entry 0, and the last that differs from the final one."""
    varies_to: Any
    counts_from: Any
    """With `counts_to`, the least and greatest distance at which a key can count, if its row sees distance 0."""
    counts_to: Any


class Tabulated(NamedTuple):
    score: Node | None
    """With RELATIVE for that part, if there is a table."""
    table: Distances | None
    launches: list[Launch]
    scratch: dict[str, Spec]
    spares: list[Launch]

    def fetching(self, problem: Problem) -> tuple[Problem, Node | None]:
        """For a kernel that reads the table as it does any other."""
        if self.table is None or self.score is None:
            return problem, self.score
        (batch, head), size = (self.table.batch.value, self.table.head.value), self.table.size
        spec = self.scratch["distances"]._replace(
            shape=(problem.sequences, problem.q.shape[2], size), strides=(batch, head, 2)
        )
        value = make("widen", (make("fetch", (BATCH, HEAD, DISTANCE + self.table.shift), float, "distances"),), float)
        return replace(problem, specs=problem.specs | {"distances": spec}), substitute(self.score, {RELATIVE: value})


def tabulate(problem: Problem, target: Hardware, part: Node | None, fades: bool | None = None) -> Tabulated:
    """`part` is `Problem.relative`, or None. `fades` asks how far keys count, and is None if no length would."""
    score, (_, q_size, all_heads, _), k_size = problem.hooks.score, problem.q.shape, problem.key_size
    if score is None or part is None:
        return Tabulated(score, None, [], {}, [])
    if problem.q_offset is None:
        first, last = 1 - k_size, q_size - 1
    else:
        first, last = 1 - q_size - problem.q_offset, k_size - 1 - problem.q_offset
    size = last + 1 - first + 2 * MARGIN
    sequences, heads = (n if name in part.uses else 1 for name, n in (("b", problem.sequences), ("h", all_heads)))
    strides = Number(2 * size * heads * (sequences > 1), 2), Number(2 * size * (heads > 1), 2)
    entries = 2 * size * heads * sequences
    # How far keys count depends on q and k. Planes that share a table then each write the same to it.
    sequences, heads = (problem.sequences, all_heads) if fades else (sequences, heads)
    parts = min(ceil_div(size, BLOCK.value), MOST_PARTS.value)
    table = Distances(
        Pointer("distances", torch.float32, True),
        *strides,
        MARGIN - first,
        size,
        Pointer("distances", torch.int32, offset=entries),
        parts,
        (heads * (sequences > 1), int(heads > 1)),
    )
    end = entries + sequences * heads * parts * FINDINGS.value
    norms, measure = (
        (None, [])
        if fades is None
        else measuring(problem, target, Pointer("distances", torch.float32, offset=end), fades)
    )
    words = Spec.new((end + (measure[0].programs if fades else 0),), torch.float32, problem.q.device)
    function = Writer(problem, target, {BATCH: "b", HEAD: "h", DISTANCE: "distance"}).function("b, h, distance", [part])
    arguments = (
        table,
        norms,
        function.arguments,
        heads,
        first,
        last,
        *map(tl.constexpr, (function.jitted, target.chains)),
    )
    launch = Launch(distances_kernel, sequences * heads * parts, arguments, target, chained=True)
    launches, spares = ([*measure, launch], []) if fades else ([launch], measure)
    return Tabulated(substitute(score, {part: RELATIVE}), table, launches, {"distances": words}, spares)


@triton.jit
def plane_of(table: Distances, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return table.data + (sequence.to(tl.int64) * table.batch + head.to(tl.int64) * table.head)


@triton.jit
def profile(table: Distances, sequence: tl.tensor, head: tl.tensor, lanes: tl.tensor) -> Profile:
    """`lanes` counts to MOST_PARTS."""
    plane = sequence.to(tl.int64) * table.planes[0] + head * table.planes[1]
    at = table.findings + (plane * table.parts + tl.minimum(lanes, table.parts - 1)) * FINDINGS
    found = [tl.min(tl.load(at + i), 0) for i in (0, 1, 2, 3)]
    return Profile(found[0], -found[1], found[2], -found[3])


@triton.jit
def distances_kernel(
    table: Distances,
    norms: Norms,
    x: tl.tuple,
    heads: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    function: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    plane, part = tl.program_id(0) // table.parts, tl.program_id(0) % table.parts
    sequence, head = plane // heads, plane % heads
    at_first, at_last, floor = function(x, sequence, head, first), function(x, sequence, head, last), float("-inf")
    if norms is not None and norms.measured != 0:
        floor = function(x, sequence, head, part * 0) - 2 * largest_product(norms, sequence, head) - UNDERFLOW
    finding = tl.arange(0, FINDINGS)[:, None]
    found = tl.full([FINDINGS, BLOCK], 1 << 30, tl.int32)
    for start in range(part * BLOCK, table.size, table.parts * BLOCK):
        entry = start + tl.arange(0, BLOCK)[None, :]
        distance = tl.minimum(tl.maximum(entry - table.shift, first), last)
        value, at = function(x, sequence, head, distance), plane_of(table, sequence, head) + 2 * entry
        tl.store(at, value, entry < table.size)
        tl.store(at - 1, value, (entry > 0) & (entry < table.size))
        met = tl.where(finding < 2, value != tl.where(finding == 0, at_first, at_last), ~(value < floor))
        place = tl.where(finding < 2, entry, distance) * (1 - finding % 2 * 2)
        found = tl.where(met, tl.minimum(found, place), found)
    tl.store(table.findings + tl.program_id(0).to(tl.int64) * FINDINGS + tl.arange(0, FINDINGS), tl.min(found, 1))
