"""The warp that picks a block's next tile, and hands out again any tile whose fast attempt overflowed."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...problem import Problem
from ..batch import Batch, sequence
from .config import Config
from .pipeline import Ring, slot, wait_free
from .work import QUEUE_SLOTS, Work, read, walk, write, write_word

L2_SHARE = 16 << 20
"""Bytes of K and V that stay in L2 while Q and the output stream through it."""
LONG_RUN = 100
"""Steps for each block past which uneven tiles repay the launch that zeroes a counter."""
IN_FLIGHT = gl.constexpr(3)
"""The tile being finished, the one being computed and the one being loaded."""


class Order(NamedTuple):
    """Heads go in sections whose K and V fit L2. Within a section, the last (when causal, longest) rows go first."""

    heads: Any
    group: Any
    section: Any
    claims: Any
    """1 if blocks claim tiles from `Batch.counter`, 0 if they take every so-manyth."""


def order(problem: Problem, config: Config, processors: int) -> Order:
    heads = problem.q.shape[2]
    q_len, kv_len = (max(int(length), 1) for length in problem.mean_lengths)
    blocks = triton.cdiv(q_len, config.rows)
    if problem.uniform and problem.band(q_len, kv_len) == (-q_len, kv_len):
        return Order(heads, problem.group, 1, 0)
    in_l2 = L2_SHARE // (2 * kv_len * (problem.k.shape[3] + problem.v.shape[3])) * problem.group
    # The last section needs enough short tiles to even out its long ones.
    section = max(in_l2, triton.cdiv(3 * processors, blocks))
    steps = problem.sequences * heads * blocks * triton.cdiv(kv_len, config.keys) // 2
    return Order(heads, problem.group, section, int(not problem.uniform or steps > LONG_RUN * processors))


@gluon.jit
def tile_count(batch: Batch, order: Order, config: gl.constexpr) -> gl.tensor:
    if batch.tiles is None:
        return batch.size * order.heads * ((batch.q_size + config.rows - 1) // config.rows)
    else:
        return gl.load(batch.tiles) * order.heads


@gluon.jit
def place(number: gl.tensor, lanes: gl.tensor, blocks: gl.tensor, section: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The (head, row block) of a tile among `lanes` heads. The one short section comes first."""
    section = gl.minimum(section, lanes)
    short = lanes % section
    lane = number // blocks
    first = gl.where(lane < short, 0, lane - (lane - short) % section)
    width = gl.where(lane < short, short, section)
    within = number - first * blocks
    return first + within % width, blocks - 1 - within // width


@gluon.jit
def describe(number: gl.tensor, careful: gl.tensor, batch: Batch, order: Order, config: gl.constexpr) -> Work:
    """Tile -1 has no rows."""
    rowless = number < 0
    number, careful = gl.maximum(number, 0), careful | rowless
    if batch.tiles is None:
        blocks = (batch.q_size + config.rows - 1) // config.rows
        lane, block = place(number, batch.size * order.heads, blocks, order.section)
        index, head = lane // order.heads, lane % order.heads
        seq = sequence(batch, index)
    else:
        entry = batch.tiles + 1 + number // order.heads * 2
        seq = sequence(batch, gl.load(entry))
        blocks = (seq.rows + config.rows - 1) // config.rows
        head, block = place(number - gl.load(entry + 1) * order.heads, order.heads, blocks, order.section)
        index = number * 0
    row = gl.where(rowless, seq.rows, block * config.rows)
    steps, edges, start, anchor = walk(seq, row, careful, config)
    return Work(steps, edges, start, anchor, index, head, row, careful, number, seq)


@gluon.jit
def next_tile(taken: gl.tensor, batch: Batch, order: Order) -> gl.tensor:
    """Fixed rounds run back and forth, so that the block with the longest tile gets the shortest next."""
    size, me = gl.num_programs(0), gl.program_id(0)
    number = taken * size + gl.where(taken % 2 == 0, me, size - 1 - me)
    if (order.claims != 0) & (taken >= 2):
        number = 2 * size + gl.atomic_add(batch.counter, 1, sem="relaxed")
    return number


@gluon.jit
def overflowed(queue: Ring, n: gl.tensor, config: gl.constexpr) -> gl.tensor:
    GROUPS: gl.constexpr = config.warpgroups
    flags = gl.zeros([64], gl.int8, gl.BlockedLayout([2], [32], [1], [0]))
    for w in gl.static_range(GROUPS):
        flags |= queue.parts[1].index(slot(queue, n) * GROUPS + w).load(flags.type.layout)
    return gl.max(flags.to(gl.int32), 0) != 0


@gluon.jit
def scheduler(queue: Ring, batch: Batch, order: Order, config: gl.constexpr) -> None:
    """Consumers finish a tile in the first step of the next, so the last is followed by one that has no rows."""
    tiles = tile_count(batch, order, config)
    issued, retired, taken = 0, 0, 0
    more, unflushed = gl.program_id(0) < tiles, False
    while more | unflushed | (retired < issued - 1):
        number, careful = tiles, 0
        if (issued - retired == IN_FLIGHT) | ((more | unflushed) == 0):
            wait_free(queue, retired + QUEUE_SLOTS)
            done = read(queue, retired)
            if overflowed(queue, retired, config) & (done.careful == 0):
                number, careful = done.number, 1
            retired += 1
        if more & (careful == 0):
            number = next_tile(taken, batch, order)
            taken += 1
            more = number < tiles
        if (number < tiles) | unflushed:
            unflushed = number < tiles
            write(queue, issued, describe(gl.where(unflushed, number, -1), careful, batch, order, config))
            mbarrier.arrive(queue.full.index(slot(queue, issued)))
            issued += 1
    write_word(queue, issued, 0, 0)
    mbarrier.arrive(queue.full.index(slot(queue, issued)))
