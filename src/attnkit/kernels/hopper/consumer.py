"""A warpgroup that takes 64 query rows through their key tiles.

Each step starts one tile's scores together with the last tile's P·V, and exponentiates while that
runs. The stream does not pause between tiles of rows: the first step of one ends the one before.

Edge steps run the online softmax. Inner steps keep the reference that the edges found, since softmax
needs one near the row's maximum, not equal to it: that leaves no maximum, shuffle or rescale in the
loop. If a sum overflows, the epilogue reports it and the scheduler issues the tile again as all edges.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ..batch import key_words, visible_keys
from ..scores import pairwise, rescaled, score
from ..softmax import LOG2E, finite, weight
from .arguments import Call, Rings, Team
from .epilogue import epilogue
from .pipeline import Ring, keep_branch, pass_turn, release, slot, take_turn, wait_full
from .tiles import (
    accumulator,
    any_row,
    hide,
    lane_sums,
    operand,
    pack,
    scale_rows,
    start_scores,
    start_sums,
    wait_sums,
    zeros,
)
from .work import Work, first_key, more_work, read

FP16_LIMIT = gl.constexpr(2.0**12)
"""When a lane's weights in one tile sum past this, fp16 moves its reference up to the maximum."""


class State(NamedTuple):
    weights: Any
    """The last step's, packed. They have not met V yet."""
    reference: Any
    total: Any
    """Split over the four lanes of a row."""
    sums: Any
    stale: Any
    """Whether `sums` still holds the last tile of rows, which the next product overwrites."""
    n: Any
    """Steps taken so far: the next item of the K and V rings."""


@gluon.jit
def start_products(
    state: State, q: gl.tuple, rings: Rings, group: gl.tensor, config: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """Return this step's scores, with the last step's sums still running."""
    wait_full(rings.k, state.n)
    wait_full(rings.v, state.n)
    take_turn(group)
    s = start_scores(q, rings.k, state.n)
    sums = start_sums(state.weights, rings.v, state.n, state.sums, state.stale)
    pass_turn(group, config.warpgroups)
    if config.overlap:
        s = warpgroup_mma_wait(len(sums), deps=[s])
        release(rings.k, state.n)
    else:
        done = warpgroup_mma_wait(0, deps=(s,) + sums)
        s, sums = done[0], done[1:]
        release(rings.k, state.n)
    return s, sums


@gluon.jit
def end_products(sums: gl.tuple, v: Ring, n: gl.tensor, config: gl.constexpr) -> gl.tuple:
    if config.overlap:
        # Already true, but it ends the basic block: otherwise ptxas lifts the next wait above the exponentials.
        wait_full(v, n)
        sums = wait_sums(sums)
        release(v, n)
    return sums


@gluon.jit
def visible(s: gl.tensor, call: Call, work: Work, rows: gl.tensor, key: gl.tensor) -> gl.tensor:
    # Rows past the length act as the last one, so that they too have a reference.
    lo, hi = visible_keys(work.seq, gl.minimum(rows, work.seq.q_len - 1))
    if call.batch.key_bits is None:
        return hide(s, lo - key, hi - key, None, False)
    else:
        words = key_words(call.batch, work.batch, s.shape[1]) + (key - work.seq.first) // s.shape[1] * 4
        return hide(s, lo - key, hi - key, words, (work.seq.holes != 0) & (key < work.seq.end))


@gluon.jit
def edge_step(state: State, q: gl.tuple, team: Team, tile: gl.tensor, step: gl.tensor, config: gl.constexpr) -> State:
    how = team.call.scoring
    KEYS: gl.constexpr = state.weights.shape[1]
    work = read(team.rings.queue, tile)
    key, row = first_key(work, step, KEYS), work.row + 64 * team.group
    rows = row + gl.arange(0, 64, state.reference.type.layout)
    keys = key + gl.arange(0, KEYS, gl.SliceLayout(0, accumulator(KEYS)))[None, :]
    real = (rows[:, None] < work.seq.q_len) & (keys < work.seq.end)
    bias = pairwise(how.bias, work.batch, work.seq.q_start + rows[:, None], work.head, keys, real)
    mask = pairwise(how.mask, work.batch, work.seq.q_start + rows[:, None], work.head, keys, real)

    s, sums = start_products(state, q, team.rings, team.group, config)
    s = score(s, how, bias, mask)
    if (
        (visible_keys(work.seq, row + 63)[0] > key)
        | (visible_keys(work.seq, row)[1] < key + KEYS)
        | (work.seq.holes != 0)
    ):
        s = visible(s, team.call, work, rows, key)
    last = gl.where(step == 0, float("-inf"), state.reference)
    reference = gl.maximum(last, gl.max(s, 1))
    base = finite(reference)
    fade = weight(last, base, how.unit)
    if how.bias is not None or work.careful != 0:
        # One multiply-add rounds reference * unit first, which only extreme scores notice.
        keep_branch()
        s, base = s - base[:, None], gl.zeros_like(base)
    e = quick_weights(s, base, how.unit)
    total = lane_sums(e)
    sums = end_products(sums, team.rings.v, state.n, config)
    weights = pack(e, team.rings.v.parts[0].dtype)
    if step == 0:
        if tile > 0:
            sums = epilogue(state.reference, state.total, sums, team.call, team.out, team.rings, tile - 1, team.group)
    else:
        total += scale_rows((state.total,), fade)[0]
        sums = scale_rows(sums, fade)
    return State(weights, reference, total, sums, step == 0, state.n + 1)


@gluon.jit
def quick_weights(s: gl.tensor, reference: gl.tensor, unit: gl.tensor) -> gl.tensor:
    return gl.exp2(s * (unit * LOG2E) - (reference * (unit * LOG2E))[:, None])


@gluon.jit
def inner_step(state: State, q: gl.tuple, team: Team, config: gl.constexpr) -> State:
    how = team.call.scoring
    s, sums = start_products(state, q, team.rings, team.group, config)
    e = quick_weights(rescaled(s, how), state.reference, how.unit)
    added = lane_sums(e)
    reference, total = state.reference, state.total + added
    NARROW: gl.constexpr = team.rings.v.parts[0].dtype == gl.float16
    if NARROW:
        high = any_row(added > FP16_LIMIT, team.rings.boards.index(team.group))
    sums = end_products(sums, team.rings.v, state.n, config)
    if NARROW and high:
        # The weights are still float32, so nothing is lost by moving the reference only now.
        reference += gl.log2(gl.maximum(gl.max(e, 1), 1.0)) / (how.unit * LOG2E)
        fade = weight(state.reference, reference, how.unit)
        e, total = scale_rows((e, total), fade)
        sums = scale_rows(sums, fade)
    return State(pack(e, team.rings.v.parts[0].dtype), reference, total, sums, False, state.n + 1)


@gluon.jit
def consumer(team: Team, config: gl.constexpr) -> None:
    rings = team.rings
    q_ring = rings.q
    KEYS: gl.constexpr = config.keys
    ALL_HELD: gl.constexpr = config.hold_q and len(q_ring.parts) == 1
    PAIRWISE: gl.constexpr = team.call.scoring.bias is not None or team.call.scoring.mask is not None
    if team.group == config.warpgroups - 1:
        pass_turn(team.group, config.warpgroups)
    blank = zeros(KEYS)
    sums = [zeros(part.shape[2]) for part in rings.v.parts]
    reference = gl.zeros([64], gl.float32, gl.SliceLayout(1, blank.type.layout))
    state = State(blank.to(gl.int32), reference, lane_sums(blank), sums, True, 0)
    tile = 0
    while more_work(rings.queue, tile):
        work = read(rings.queue, tile)
        item = tile * config.warpgroups + team.group
        wait_full(q_ring, item)
        q = [buffer.index(slot(q_ring, item)) for buffer in q_ring.parts]
        if config.hold_q:
            q = (q[0].load(operand(KEYS)),) + q[1:]
        if ALL_HELD:
            release(q_ring, item)
        for step in range(work.steps if PAIRWISE else work.edges):
            state = edge_step(state, q, team, tile, step, config)
        if not PAIRWISE:
            for _step in range(work.edges, work.steps):
                state = inner_step(state, q, team, config)
        if not ALL_HELD:
            release(q_ring, item)
        tile += 1
    wait_full(rings.v, state.n)
    tma.store_wait(0)
