"""The warp that picks a block's next tile, and hands out again any tile whose fast attempt overflowed."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...problem import Problem
from ..batch import Batch, sequence
from ..hooks.distances import MOST_PARTS, profile
from .arguments import Call
from .pipeline import Ring, slot, wait_free
from .work import CAREFUL, FAST, QUEUE_SLOTS, Work, faded, listed_walk, read, walk, write, write_word

TAIL_ROUNDS = 2
CLAIM_ROUNDS = 4
"""In rounds of one tile for each block: the length of `Order.tail`, and the run past which tiles are claimed."""
IN_FLIGHT = gl.constexpr(3)
"""The tile being finished, the one being computed and the one being loaded."""


class Order(NamedTuple):
    """Tiles go head by head, so that the blocks at work share their K and V in L2."""

    heads: Any
    tail: Any
    """About this many tiles at the end go by rows instead, last (if causal, longest) first, to even out the finish."""
    claims: Any
    """1 if blocks claim all tiles but their first from `Batch.counter`, 0 if they take them in fixed rounds."""


def order(problem: Problem, fades: bool, tiles: int, processors: int) -> Order:
    q_size, k_size = problem.q.shape[1], problem.key_size
    surveyed = not problem.uniform or problem.hooks.mask is not None
    even = not (surveyed or fades) and problem.band(q_size, k_size) == (-q_size, k_size)
    # A survey, or a mask's listing, zeroes the counter in passing. Otherwise that takes a launch, which a short
    # run does not repay. Equal tiles in fixed rounds stay in step, and so share more of their K and V in L2.
    # A block that starts late, behind a transfer's kernel, must not keep a whole share of the tiles.
    late = problem.part is not None and problem.part.shares_gpu
    claims = surveyed or ((late or not even) and tiles > CLAIM_ROUNDS * processors)
    tail = 0 if even else TAIL_ROUNDS * processors if claims else tiles
    return Order(problem.q.shape[2], tail, int(claims))


@gluon.jit
def tile_count(batch: Batch, order: Order, config: gl.constexpr) -> gl.tensor:
    if batch.tiles is None:
        return batch.size * order.heads * ((batch.q_size + config.rows - 1) // config.rows)
    else:
        return gl.load(batch.tiles) * order.heads


@gluon.jit
def place(number: gl.tensor, lanes: gl.tensor, blocks: gl.tensor, tail: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The (head, row block) of a tile among `lanes` heads, whose last `tail` tiles go by rows."""
    last_lanes = gl.minimum((gl.maximum(tail, 0) + blocks - 1) // blocks, lanes)
    lane = number // blocks
    first = gl.minimum(lane, lanes - last_lanes)
    width = gl.where(lane < lanes - last_lanes, 1, last_lanes)
    within = number - first * blocks
    return first + within % width, blocks - 1 - within // width


@gluon.jit
def describe(
    number: gl.tensor, tiles: gl.tensor, attempt: gl.tensor, call: Call, order: Order, config: gl.constexpr
) -> Work:
    """Tile -1 has no rows."""
    batch, rowless = call.batch, number < 0
    number, attempt = gl.maximum(number, 0), gl.where(rowless, CAREFUL, attempt)
    if batch.tiles is None:
        blocks = (batch.q_size + config.rows - 1) // config.rows
        lane, block = place(number, batch.size * order.heads, blocks, order.tail)
        index, head = lane // order.heads, lane % order.heads
        seq, dense, listed = sequence(batch, index), index, block
    else:
        entry = batch.tiles + 1 + number // order.heads * 2
        index = gl.load(entry)
        seq = sequence(batch, index)
        blocks = ((seq.rows if call.padded is None else seq.q_len) + config.rows - 1) // config.rows
        first = gl.load(entry + 1) * order.heads
        later = tiles - first - blocks * order.heads
        head, block = place(number - first, order.heads, blocks, order.tail - later)
        dense, listed = number * 0 if call.padded is None else index, gl.load(entry + 1) + block
    row = gl.where(rowless, seq.rows, block * config.rows)
    varies = number, number
    if config.flat or config.fades:
        found = profile(call.distances, index, head, gl.arange(0, MOST_PARTS, gl.BlockedLayout([1], [32], [1], [0])))
        varies = found.varies_from, found.varies_to
        if config.fades:
            seq = faded(seq, row, found, config.rows)
    if call.walks is None:
        steps, edges, masked, right, anchor = walk(seq, row, attempt, config)
    else:
        listed = dense * call.walks.sequence + listed * call.walks.tile + head * call.walks.head
        steps, edges, masked, right, anchor = listed_walk(call.walks, listed, rowless, attempt)
    return Work(
        steps, edges, masked, right, anchor, dense, index, head, row, attempt, number, varies[0], varies[1], seq
    )


@gluon.jit
def next_tile(taken: gl.tensor, size: gl.tensor, batch: Batch, order: Order) -> gl.tensor:
    """Fixed rounds run back and forth, so that the block with the longest tile gets the shortest next."""
    me = gl.program_id(0)
    number = taken * size + gl.where(taken % 2 == 0, me, size - 1 - me)
    if (order.claims != 0) & (taken > 0):
        number = size + gl.atomic_add(batch.counter, 1, sem="relaxed")
    return number


@gluon.jit
def overflowed(queue: Ring, n: gl.tensor, config: gl.constexpr) -> gl.tensor:
    GROUPS: gl.constexpr = config.warpgroups
    flags = gl.zeros([64], gl.int8, gl.BlockedLayout([2], [32], [1], [0]))
    for w in gl.static_range(GROUPS):
        flags |= queue.parts[1].index(slot(queue, n) * GROUPS + w).load(flags.type.layout)
    return gl.max(flags.to(gl.int32), 0) != 0


@gluon.jit
def scheduler(queue: Ring, hungry: gl.shared_memory_descriptor, call: Call, order: Order, config: gl.constexpr) -> None:
    """Consumers finish a tile in the first step of the next, so the last is followed by one that has no rows."""
    batch = call.batch
    size = gl.num_programs(0) if call.blocks is None else gl.minimum(gl.load(call.blocks), gl.num_programs(0))
    tiles = tile_count(batch, order, config)
    issued, retired, taken = 0, 0, 0
    more, unflushed = gl.program_id(0) < gl.minimum(tiles, size), False
    while more | unflushed | (retired < issued - 1):
        number, attempt = tiles, FAST
        if (issued - retired == IN_FLIGHT) | ((more | unflushed) == 0):
            wait_free(queue, retired + QUEUE_SLOTS)
            done = read(queue, retired)
            if overflowed(queue, retired, config) & (done.attempt != CAREFUL):
                number, attempt = done.number, gl.where(done.seq.holes != 0, done.attempt + 1, CAREFUL)
            retired += 1
        # A tile claimed early would wait here while another block stands idle.
        mbarrier.wait(hungry, (issued & 1) ^ 1)
        if more & (attempt == FAST):
            number = next_tile(taken, size, batch, order)
            taken += 1
            more = number < tiles
        if (number < tiles) | unflushed:
            unflushed = number < tiles
            write(queue, issued, describe(gl.where(unflushed, number, -1), tiles, attempt, call, order, config))
            mbarrier.arrive(queue.full.index(slot(queue, issued)))
            issued += 1
    write_word(queue, issued, 0, 0)
    mbarrier.arrive(queue.full.index(slot(queue, issued)))
