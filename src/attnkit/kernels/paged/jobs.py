"""How a step is cut into work. The planner, the attention kernels and `finish` all reckon with these functions.

A request's own keys are one job, and a prefix that several share is another. A job is narrow (one short tile of
rows) or wide (tall tiles). The jobs of one kind lie in a line, counted in blocks of keys, and each program takes an
equal share of that line. A segment is the part of one tile in one share. A tile that is cut, or that has a shared
prefix, leaves its segments' sums in slots, for `finish` to join.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..lengths import measure
from .config import RECORD_WORDS

IDLE, NARROW, WIDE, LONG = map(tl.constexpr, range(4))
"""A request's kind. Long prefill goes to another kernel, if the back end has one."""
WORDS = tl.constexpr(RECORD_WORDS)
LEAST_PART = tl.constexpr(3)
"""Blocks. When the batch must not matter even a crowd of short requests is cut, and smaller parts cost it too much."""


class Request(NamedTuple):
    kind: Any
    q_start: Any
    q_len: Any
    kv_len: Any
    low: Any
    """With `high`, as in `Sequence`."""
    high: Any
    shared: Any
    """Keys of a prefix that its group reads together."""
    head: Any
    """The first request of that group."""
    member: Any
    """Its first token's place in `Step.members`. For long prefill, its `Sequence.k_start`."""
    size: Any
    """The group's tokens if it is the head, and otherwise 0."""


class Line(NamedTuple):
    """A `config.Queue` on the device."""

    starts: Any
    """The blocks before each request, then their total, then the blocks in a share."""
    overhead: Any
    uncut: Any
    programs: Any
    first_slot: Any
    slot_rows: Any


class Step(NamedTuple):
    meta: Any
    tokens: Any
    key_size: Any
    table: Any
    drafts: Any
    narrow_rows: Any
    """As in `Sizes`, or 0 if all jobs are wide."""
    direct: Any
    """1 if there is no plan, and programs work it out for themselves."""
    stride: Any
    """Requests between the first probes of a search."""
    records: Any
    joined: Any
    """The tokens before each request, and then all tokens, if those of long prefill are not counted."""
    staged: Any
    """Likewise the blocks of long prefill that `staging` copies."""
    members: Any
    """The tokens that share prefixes, group by group. Their requests follow, after `room` words."""
    room: Any
    """For members. Their slots come first: those of their own jobs, then those of their prefixes."""
    grain: Any
    most_parts: Any
    narrow: Any
    wide: Any


class Job(NamedTuple):
    rows: Any
    tiles: Any
    block: Any
    blocks: Any
    """Of keys, for each tile. A short job has one, which holds them all."""
    span: Any
    """The length of each tile in the line, with its overhead."""
    home: Any
    """Where each tile's first segment goes if the job is about a shared prefix, and otherwise -1."""


class Segment(NamedTuple):
    index: Any
    request: Any
    common: Any
    """Whether the job is the prefix of the group that `request` heads."""
    first_row: Any
    rows: Any
    """Of the job."""
    start: Any
    """The first key of its first block."""
    first: Any
    """Its keys are [first, stop)."""
    stop: Any
    slot: Any
    """The slot of `first_row`, or -1 if the segment is its tile's whole result."""
    real: Any
    """False if it is all overhead."""


@triton.jit
def cdiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Unsigned, which takes half the instructions."""
    return ((a + b - 1).to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def unplanned(step: Step, index: tl.tensor, sizes: tl.constexpr) -> Request:
    """As the metadata gives it, for one index or several. Those past the last are idle."""
    at = tl.minimum(index, step.meta.sequences - 1)
    seq = measure(step.meta, at, step.tokens, step.key_size)
    q_len, zero = tl.where(index == at, seq.q_len, 0), index * 0
    kind = tl.where(q_len == 0, IDLE, tl.where(q_len * sizes.group <= step.narrow_rows, NARROW, WIDE))
    return Request(kind, seq.q_start, q_len, seq.end, seq.low, seq.high, zero, zero, zero, zero)


@triton.jit
def request(step: Step, index: tl.tensor, sizes: tl.constexpr) -> Request:
    if step.direct != 0:
        found = unplanned(step, index, sizes)
    else:
        words = ()  # type: Any
        for i in tl.static_range(WORDS):
            words += (tl.load(step.records + index.to(tl.int64) * WORDS + i),)
        found = Request(*words)
    return found


@triton.jit
def block_start(key: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Where the blocks of a walk from that key begin."""
    return key if sizes.floating and KIND != WIDE else key & -sizes.blocks[KIND - NARROW]


@triton.jit
def job(step: Step, r: Request, common: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr) -> Job:
    line = step.wide if KIND == WIDE else step.narrow
    rows = tl.where(common, r.size, tl.where(r.kind == KIND, r.q_len, 0)) * sizes.group
    BLOCK: tl.constexpr = sizes.blocks[KIND - NARROW]
    first = block_start(tl.maximum(r.low, r.shared), sizes, KIND)
    keys = tl.maximum(tl.minimum(r.q_len - 1 + r.high, r.kv_len) - first, 1)
    if KIND == WIDE:
        tiles = cdiv(rows, sizes.wide_rows)
        keys = tl.where(common, tl.maximum(r.shared, 1), tl.minimum(keys, r.high - r.low + sizes.wide_rows + BLOCK))
        block = cdiv(keys, BLOCK) * BLOCK if sizes.invariant else BLOCK
    else:
        tiles, block = tl.minimum(rows, 1), BLOCK
        if sizes.invariant:
            count = cdiv(keys, block)
            most = tl.maximum(tl.ceil(tl.sqrt(count.to(tl.float32) * step.grain)).to(tl.int32), LEAST_PART)
            block *= cdiv(count, tl.minimum(cdiv(count, most), step.most_parts))
    blocks = cdiv(keys, block)
    span, short = blocks + line.overhead, blocks <= line.uncut
    home = tl.where(r.shared > 0, (r.member + tl.where(common, step.room, 0)) * sizes.group, -1)
    return Job(rows, tiles, tl.where(short, blocks, 1) * block, tl.where(short, 1, blocks), span, home)


@triton.jit
def prefix_blocks(step: Step, r: Request, sizes: tl.constexpr) -> tl.tensor:
    """A head's prefix lies in the wide line just before its own job."""
    common = job(step, r, True, sizes, WIDE)
    return common.tiles * common.span


@triton.jit
def length(step: Step, r: Request, sizes: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The blocks that a request adds to a line."""
    own = job(step, r, False, sizes, KIND)
    return own.tiles * own.span + (prefix_blocks(step, r, sizes) if KIND == WIDE else 0)


@triton.jit
def share_of(total: tl.tensor, programs: tl.tensor, line: Line, sizes: tl.constexpr) -> tl.tensor:
    """When the batch must not matter, each block is a segment."""
    return total * 0 + 1 if sizes.invariant else tl.maximum(cdiv(total, programs), line.overhead)


@triton.jit
def tally(step: Step, probes: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The blocks before each request `probes * step.stride`, all blocks, and those in a share."""
    line, count = step.wide if KIND == WIDE else step.narrow, step.meta.sequences
    if step.direct != 0:
        lengths = length(step, unplanned(step, probes, sizes), sizes, KIND)
        before, total = tl.cumsum(lengths, 0) - lengths, tl.sum(lengths, 0)
        share = share_of(total, line.programs, line, sizes)
    else:
        before = tl.load(line.starts + tl.minimum(probes * step.stride, count))
        total, share = tl.load(line.starts + count), tl.load(line.starts + count + 1)
    return before, total, share


@triton.jit
def search(
    starts: tl.tensor, step: Step, probes: tl.tensor, before: tl.tensor, position: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The last request that starts at or before `position`, and its start. `before` holds the first probes."""
    stride = step.stride
    index = tl.max(tl.where(before <= position, probes, 0), 0) * stride
    while stride > 1:
        stride //= probes.shape[0]
        at = tl.minimum(index + probes * stride, step.meta.sequences)
        before = tl.load(starts + at)
        index += tl.max(tl.where(before <= position, probes, 0), 0) * stride
    return tl.minimum(index, step.meta.sequences - 1), tl.max(tl.where(before <= position, before, 0), 0)


@triton.jit
def tile_at(place: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Last and first tiles alternate in the line, so that causal shares come out even."""
    return tl.where(place % 2 == 0, tiles - 1 - place // 2, place // 2)


@triton.jit
def place_of(tile: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.where(tile < tiles // 2, 2 * tile + 1, 2 * (tiles - 1 - tile))


@triton.jit
def slot_of(
    line: Line, work: Job, first_row: tl.tensor, program: tl.tensor, opens: tl.tensor, sizes: tl.constexpr
) -> tl.tensor:
    """A share can cut only its first tile and its last, so two slots serve it. `opens` says it starts the tile."""
    own = line.first_slot + (program if sizes.invariant else 2 * program + tl.where(opens, 1, 0)) * line.slot_rows
    return tl.where(opens & (work.home >= 0), work.home + first_row, own)


@triton.jit
def segment(
    step: Step, probes: tl.tensor, tallied: tl.tuple, position: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr
) -> tuple[Segment, tl.tensor]:
    """The segment at a position in the line, and the position of this program's next."""
    line = step.wide if KIND == WIDE else step.narrow
    before, _, share = tallied
    index, start = search(line.starts, step, probes, before, position)
    r = request(step, index, sizes)
    if KIND == WIDE:
        ahead = prefix_blocks(step, r, sizes)
        common = position - start < ahead
        work = job(step, r, common, sizes, KIND)
        within = position - start - tl.where(common, 0, ahead)
        first_row, block = tile_at(within // work.span, work.tiles) * sizes.wide_rows, within % work.span
        last_row = tl.minimum(first_row + sizes.wide_rows, work.rows) - 1
    else:
        common, work = False, job(step, r, False, sizes, KIND)
        first_row, last_row, block = 0, work.rows - 1, position - start
    program = position // share
    left = (program + 1) * share - position
    taken = tl.minimum(work.span - block, left)
    lo = tl.where(common, 0, tl.maximum(first_row // sizes.group + r.low, r.shared))
    hi = tl.where(common, r.shared, tl.minimum(last_row // sizes.group + r.high, r.kv_len))
    base = block_start(lo, sizes, KIND)
    start, stop = base + block * work.block, tl.minimum(base + tl.minimum(block + taken, work.blocks) * work.block, hi)
    stop = tl.where(lo < hi, stop, start)
    whole = (block == 0) & (taken >= work.blocks) & (work.home < 0)
    slot = tl.where(whole, -1, slot_of(line, work, first_row, program, block == 0, sizes))
    found = Segment(
        index, r, common, first_row, work.rows, start, tl.maximum(start, lo), stop, slot, block < work.blocks
    )
    return found, position + taken + tl.where(taken == left, (line.programs - 1) * share, 0)
