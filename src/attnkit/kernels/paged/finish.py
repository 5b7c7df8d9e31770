"""The last kernel of a paged call. Some programs check the metadata, and the others join the segments of a row.

All that needs no result of the attention kernels is done while they run. A program is one warp, so it fits beside them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import Vector, items_of, row_of
from ..chaining import enter, wait
from ..merge import absorb
from ..pages import entries
from ..softmax import finish, normalized
from .config import PROBES
from .jobs import (
    LONG,
    NARROW,
    WIDE,
    Job,
    Line,
    Request,
    Step,
    job,
    place_of,
    prefix_blocks,
    request,
    search,
    slot_of,
    tally,
    unplanned,
)
from .rows import Tensors

PROBED = tl.constexpr(PROBES)
CHECKED = tl.constexpr(256)
"""Entries of the page table that a program checks at a time."""


class Grid(NamedTuple):
    heads: Any
    checkers: Any
    """The first so many programs."""


class Cut(NamedTuple):
    """Where a job's segments lie."""

    job: Any
    line: Any
    start: Any
    share: Any
    row: Any
    """The token's first row in the job."""


@triton.jit
def check(step: Step, programs: tl.tensor, sizes: tl.constexpr) -> None:
    """Entries past a length or behind the window may hold anything."""
    PAGE: tl.constexpr = sizes.page_size
    count = step.meta.sequences
    for unit in range(tl.program_id(0), count * tl.cdiv(step.key_size // PAGE, CHECKED), programs):
        index, column = unit % count, unit // count * CHECKED + tl.arange(0, CHECKED)
        now, r = unplanned(step, index, sizes), request(step, index, sizes)
        used = (
            (now.q_len > 0)
            & (now.low < now.kv_len)
            & (column >= now.low // PAGE)
            & (column < tl.cdiv(now.kv_len, PAGE))
        )
        page, common = entries(step.table, index, column, used), column < r.shared // PAGE
        valid = (page >= 0) & (page < step.table.pages)
        tl.device_assert(tl.min(valid.to(tl.int32), 0) != 0, "page_table must name pages of the cache")
        fresh = tl.min((~common | (entries(step.table, r.head, column, common) == page)).to(tl.int32), 0) != 0
        for i in tl.static_range(1, 6):
            fresh &= now[i] == r[i]
        tl.device_assert(fresh, "the plan is stale: refresh it after lengths, offsets or pages change")


@triton.jit
def owner(step: Step, number: tl.tensor, sizes: tl.constexpr) -> tuple[tl.tensor, Request, tl.tensor]:
    """The request of a token, which is numbered as in `Step.joined`, and the token's place in it."""
    probes, count = tl.arange(0, PROBED), step.meta.sequences
    index, start = number, number
    if step.meta.cu_q is not None:
        if step.direct != 0:
            before = tl.where(probes < count, unplanned(step, probes, sizes).q_start, step.tokens)
        else:
            before = tl.load(step.joined + tl.minimum(probes * step.stride, count))
        index, start = search(step.joined, step, probes, before, number)
    r = request(step, index, sizes)
    return index, r, number - start + tl.where(r.kind == LONG, r.q_len, 0)


@triton.jit
def cut_of(step: Step, index: tl.tensor, r: Request, query: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr) -> Cut:
    line, probes = step.wide if KIND == WIDE else step.narrow, tl.arange(0, PROBED)
    before, _, share = tally(step, probes, sizes, KIND)
    if step.direct != 0:
        start = tl.sum(tl.where(probes == index, before, 0), 0)
    else:
        start = tl.load(line.starts + index)
    if KIND == WIDE:
        start += prefix_blocks(step, r, sizes)
    return Cut(job(step, r, False, sizes, KIND), line, start, share, query * sizes.group)


@triton.jit
def parts_of(cut: Cut, head: tl.tensor, kv_heads: tl.tensor, sizes: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many parts a head has, the row of the first, that of the second, and the step to each next."""
    work: Job = cut.job
    line: Line = cut.line
    row = cut.row + head % sizes.group
    tile = tl.where(work.tiles > 1, row // sizes.wide_rows, 0)
    position, first_row = cut.start + place_of(tile, work.tiles) * work.span, tile * sizes.wide_rows
    program = position // cut.share
    count = (position + work.blocks - 1) // cut.share - program + 1
    count = tl.where((work.tiles == 0) | ((count == 1) & (work.home < 0)), 0, count)
    first = slot_of(line, work, first_row, program, True, sizes) + row - first_row
    second = slot_of(line, work, first_row, program + 1, False, sizes) + row - first_row
    kv_head, spacing = head // sizes.group, line.slot_rows * (1 if sizes.invariant else 2)
    return count, first * kv_heads + kv_head, second * kv_heads + kv_head, spacing * kv_heads


@triton.jit
def nth_row(parts: tl.tuple, n: tl.tensor) -> tl.tensor:
    return tl.where(n == 0, parts[1], parts[2] + (n - 1) * parts[3])


@triton.jit
def finish_kernel(
    x: Tensors,
    step: Step,
    sinks: Vector,
    grid: Grid,
    sizes: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    enter(1, 0, sizes.chained)
    if tl.program_id(0) < grid.checkers:
        check(step, grid.checkers, sizes)
    else:
        programs, tokens = tl.num_programs(0) - grid.checkers, step.tokens
        if step.meta.cu_q is not None and step.direct == 0:
            tokens = tl.load(step.joined + step.meta.sequences)
        each = tl.minimum(tl.maximum(programs // tl.maximum(tokens, 1), 1), grid.heads * SLICES)
        for unit in range(tl.program_id(0) - grid.checkers, tokens * each, programs):
            pieces = unit % each, grid.heads * SLICES, each
            join(x, step, sinks, unit // each, pieces, sizes, BLOCK, WIDTH, DIM, SOFTMAX)
    # Programs with nothing to join make room for others at once, but the kernel must outlast the attention.
    if tl.program_id(0) == 0:
        wait(sizes.chained)


@triton.jit
def join(
    x: Tensors,
    step: Step,
    sinks: Vector,
    number: tl.tensor,
    pieces: tl.tuple,
    sizes: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:
    """A range of one token's pieces, each of which is some columns of a head. Padding has no segments, so it gets 0."""
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    kv_heads = pieces[1] // SLICES // sizes.group
    index, r, query = owner(step, number, sizes)
    padding, token = query >= r.q_len, tl.minimum(r.q_start + query, step.tokens - 1)
    if step.meta.cu_q is not None and r.kind == WIDE:
        own = cut_of(step, index, r, query, sizes, WIDE)
    else:
        own = cut_of(step, index, r, query, sizes, NARROW)
    prefix = own
    if r.shared > 0:
        first = request(step, r.head, sizes)
        start, share = tl.load(step.wide.starts + r.head), tl.load(step.wide.starts + step.meta.sequences + 1)
        row = (r.member - first.member + query) * sizes.group
        prefix = Cut(job(step, first, True, sizes, WIDE), step.wide, start, share, row)

    # All heads of a job with one tile fare alike.
    whole = (own.job.tiles == 1) & (parts_of(own, 0, kv_heads, sizes)[0] == 0) & ~padding
    for piece in range(pieces[0], tl.where(whole, 0, pieces[1]), pieces[2]):
        head, columns = piece // SLICES, piece % SLICES * WIDTH + tl.arange(0, WIDTH)
        mine = parts_of(own, head, kv_heads, sizes)
        common, count = mine, mine[0]
        if r.shared > 0:
            common = parts_of(prefix, head, kv_heads, sizes)
            count += common[0]
        if padding | (count > 0):
            count = tl.where(padding, 0, count)
            state = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32), tl.zeros([1, WIDTH], tl.float32)
            wait(sizes.chained)
            for done in range(0, count, BLOCK):
                # Parts past the last repeat it and get no weight, since masked loads would wait for one another.
                part = done + tl.arange(0, BLOCK)[None, :]
                n = tl.minimum(part, count - 1)
                row = tl.where(n < mine[0], nth_row(mine, n), nth_row(common, n - mine[0]))
                address = x.parts.sums.data + row.to(tl.int64)[:, :, None] * DIM + columns[None, None, :]
                sums = tl.load(address) if DIM % WIDTH == 0 else tl.load(address, (columns < DIM)[None, None, :])
                reference, total = tl.load(x.parts.reference.data + row), tl.load(x.parts.total.data + row)
                state = absorb(state, tl.where(part < count, reference, float("-inf")), total, sums)
            factor, lse = finish(state[0], state[1], sinks, head, SOFTMAX)
            address = items_of(x.out, row_of(x.out, 0, token, head), columns[None, :])
            tl.store(address, normalized(state[2], factor), (columns < DIM)[None, :])
            if x.lse is not None:
                tl.store(row_of(x.lse, 0, token, head) + tl.zeros([1], tl.int32), lse)
