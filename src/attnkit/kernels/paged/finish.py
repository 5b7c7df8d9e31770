"""The last kernel of a paged call. While attention runs it checks the metadata, and then it joins the segments."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import Vector, element, items_of, row_of
from ..chaining import follow
from ..portable.merge import absorb
from ..softmax import finish, normalized
from .attention import PROBED
from .jobs import IDLE, LONG, NARROW, WIDE, Job, Line, Request, Step, job, place_of, prefix_blocks, request, search, slot_of, tally, unplanned
from .pages import entries
from .rows import Tensors

CHUNK = tl.constexpr(512)


class Grid(NamedTuple):
    heads: Any
    each_token: Any
    """Programs for each token, which share out its heads and columns."""


class Cut(NamedTuple):
    """Where a job's segments lie."""

    job: Any
    line: Any
    start: Any
    share: Any
    row: Any
    """The token's first row in the job."""
    height: Any
    """Of a tile."""


@triton.jit
def check(step: Step, sizes: tl.constexpr) -> None:
    """All programs share out the page table. Entries past a length or behind the window may hold anything."""
    PAGE: tl.constexpr = sizes.page_size
    count = step.meta.sequences
    for unit in range(tl.program_id(0), count * tl.cdiv(step.key_size // PAGE, CHUNK), tl.num_programs(0)):
        index, column = unit % count, unit // count * CHUNK + tl.arange(0, CHUNK)
        now, r = unplanned(step, index, sizes), request(step, index, sizes)
        used = (now.q_len > 0) & (column * PAGE < now.kv_len) & (tl.minimum((column + 1) * PAGE, now.kv_len) > now.low)
        page = entries(step.table, index, column, used)
        tl.device_assert((page >= 0) & (page < step.table.pages), "page_table must name pages of the cache")
        common = column < r.shared // PAGE
        fresh = ~common | (entries(step.table, r.head, column, common) == page)
        for i in tl.static_range(1, 6):
            fresh &= now[i] == r[i]
        tl.device_assert(fresh, "the plan is stale: refresh it after lengths, offsets or pages change")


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
    height = sizes.wide_rows if KIND == WIDE else sizes.narrow_rows
    return Cut(job(step, r, False, sizes, KIND), line, start, share, query * sizes.group, height)


@triton.jit
def segments(cut: Cut, head: tl.tensor, sizes: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each head: the first program of its tile, how many left it a slot, the tile's first row, and its own."""
    work: Job = cut.job
    row = cut.row + head % sizes.group
    tile = row // cut.height
    position = cut.start + place_of(tile, work.tiles) * work.span
    program = position // cut.share
    count = (position + work.blocks - 1) // cut.share - program + 1
    count = tl.where((work.tiles == 0) | ((count == 1) & (work.home < 0)), 0, count)
    return program, count, tile * cut.height, row


@triton.jit
def gather(
    x: Tensors, cut: Cut, found: tl.tuple, head: tl.tensor, columns: tl.tensor, state: tl.tuple, sizes: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    line: Line = cut.line
    program, count, first_row, row = [each[:, None] for each in found]
    for first in range(0, tl.max(found[1], 0), BLOCK):
        part = first + tl.arange(0, BLOCK)[None, :]
        slot = slot_of(line, cut.job, first_row, program + part, part == 0, sizes) + row - first_row
        state = absorb(state, x.parts, (0, slot, head[:, None] // sizes.group), part < count, columns, DIM)
    return state


@triton.jit
def finish_kernel(
    x: Tensors,
    step: Step,
    sinks: Vector,
    grid: Grid,
    sizes: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    check(step, sizes)
    token, count = tl.program_id(0) // grid.each_token, step.meta.sequences
    index = token
    if step.meta.cu_q is not None:
        probes = tl.arange(0, PROBED)
        offsets = element(step.meta.cu_q, tl.minimum(probes * step.stride, count))
        index = tl.minimum(search(step.meta.cu_q.data, step.meta.cu_q.stride, step, probes, offsets, token)[0], count - 1)
    r = request(step, index, sizes)
    query = token - r.q_start
    padding = (query >= r.q_len) | (query < 0)
    r = Request(tl.where(padding, IDLE, r.kind), *r[1:6], tl.where(padding, 0, r.shared), *r[7:])
    if r.kind == WIDE:
        own = cut_of(step, index, r, query, sizes, WIDE)
    else:
        own = cut_of(step, index, r, query, sizes, NARROW)
    prefix = Cut(Job(own.job.rows, 0, *own.job[2:]), *own[1:])
    if r.shared > 0:
        first = request(step, r.head, sizes)
        row = (r.member - first.member + query) * sizes.group
        start, share = tl.load(step.wide.starts + r.head), tl.load(step.wide.starts + count + 1)
        prefix = Cut(job(step, first, True, sizes, WIDE), step.wide, start, share, row, sizes.wide_rows)

    pieces = tl.where(r.kind == LONG, 0, tl.cdiv(grid.heads, HEADS) * SLICES)
    for piece in range(tl.program_id(0) % grid.each_token, pieces, grid.each_token):
        head, columns = piece // SLICES * HEADS + tl.arange(0, HEADS), piece % SLICES * WIDTH + tl.arange(0, WIDTH)
        exists, head = head < grid.heads, tl.minimum(head, grid.heads - 1)
        mine, common = segments(own, head, sizes), segments(prefix, head, sizes)
        if padding | (tl.max(mine[1], 0) > 0):
            follow(sizes.chained)
            top = tl.full([HEADS], float("-inf"), tl.float32)
            state = top, tl.zeros([HEADS], tl.float32), tl.zeros([HEADS, WIDTH], tl.float32)
            state = gather(x, own, mine, head, columns, state, sizes, BLOCK, DIM)
            top, total, sums = gather(x, prefix, common, head, columns, state, sizes, BLOCK, DIM)
            factor, lse = finish(top, total, sinks, head)
            wanted = exists & (padding | (mine[1] > 0))
            address = items_of(x.out, row_of(x.out, 0, token, head)[:, None], columns[None, :])
            tl.store(address, normalized(sums, factor), wanted[:, None] & (columns < DIM)[None, :])
            if x.lse is not None:
                tl.store(row_of(x.lse, 0, token, head), lse, wanted)
    # Programs with nothing to join make room for others at once, but the kernel must outlast the attention.
    if tl.program_id(0) == 0:
        follow(sizes.chained)
