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

from ..batch import visible_keys
from ..branching import keep_branch
from ..scores import Scoring, key_scale, row_values, score, unit_of
from ..softmax import LOG2E, finite, weight
from .arguments import Team
from .epilogue import epilogue
from .inputs import (
    bias_and_mask,
    flat_value,
    hook_inputs,
    in_band,
    key_ratios,
    lean,
    needs_word,
    own_rows,
    place_of,
    query_scales,
    tile_header,
    unmasked,
    varying_steps,
)
from .pipeline import Ring, pass_turn, release, slot, take_turn, wait_full
from .tiles import (
    accumulator,
    any_row,
    as_float,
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
from .work import CAREFUL, Work, first_key, more_work, read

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


class Query(NamedTuple):
    parts: Any
    """In shared memory, or the first of them in registers."""
    item: Any
    """In the Q ring."""
    last: Any
    """The `State.n` of the last step that reads it."""
    per_row: Any
    """What the score hook has worked out for its rows."""
    scales: Any
    """In INT8, each row's scale and shift."""


@gluon.jit
def start_products(state: State, q: Query, team: Team, config: gl.constexpr) -> tuple[gl.tensor, gl.tuple]:
    """Return this step's scores, and the last step's sums for `end_products`."""
    rings = team.rings
    wait_full(rings.k, state.n)
    wait_full(rings.v, state.n)
    take_turn(team.group)
    s = start_scores(q.parts, rings.k, state.n)
    sums = start_sums(state.weights, rings.v, state.n, state.sums, state.stale)
    pass_turn(team.group, config.warpgroups)
    if config.overlap:
        s = warpgroup_mma_wait(len(sums), deps=[s])
    else:
        done = warpgroup_mma_wait(0, deps=(s,) + sums)
        s, sums = done[0], done[1:]
    release(rings.k, state.n)
    if not config.all_held and state.n == q.last:
        release(rings.q, q.item)
    return as_float(s), sums


@gluon.jit
def evened(
    s: gl.tensor, q: Query, team: Team, tile: gl.tensor, key: gl.tensor, header: gl.tensor, config: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """INT8 scores that all keys share a scale for, and that scale for each row."""
    if header < 0:
        s *= key_ratios(team, read(team.rings.queue, tile), key, config)
    return s, q.scales[0] * gl.abs(header)


@gluon.jit
def end_products(sums: gl.tuple, v: Ring, n: gl.tensor, config: gl.constexpr) -> gl.tuple:
    """Without overlap they have ended, and V's slot came free with K's."""
    if config.overlap:
        # Already true, but it ends the basic block: otherwise ptxas lifts the next wait above the exponentials.
        wait_full(v, n)
        sums = wait_sums(sums)
        release(v, n)
    return sums


@gluon.jit
def quick_weights(s: gl.tensor, reference: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """`weight` in one multiply-add. That rounds reference * unit first, which only extreme scores notice."""
    return gl.exp2(s * (unit * LOG2E) - (reference * (unit * LOG2E))[:, None])


@gluon.jit
def edge_weights(s: gl.tensor, reference: gl.tensor, unit: gl.tensor, how: Scoring, work: Work) -> gl.tensor:
    base = finite(reference)
    if how.bias is not None or work.attempt == CAREFUL:
        keep_branch()
        s, base = s - base[:, None], gl.zeros_like(base)
    return quick_weights(s, base, unit)


@gluon.jit
def edge_step(state: State, q: Query, team: Team, tile: gl.tensor, step: gl.tensor, config: gl.constexpr) -> State:
    KEYS: gl.constexpr = config.keys
    SOFTMAX: gl.constexpr = config.code.softmax
    work = read(team.rings.queue, tile)
    how = team.call.scoring
    k_scale = key_scale(how, work.head // team.call.group)
    unit = unit_of(how, k_scale)
    key, row = first_key(team.call, work, step, KEYS), work.row + 64 * team.group
    rows = row + gl.arange(0, 64, state.reference.type.layout)
    bias, mask = bias_and_mask(team, work, rows, key, state.n, config)
    word = unmasked(team, work, step, key, state.total, config, True)
    if team.call.scales is not None:
        header = tile_header(team, work, key)[0]
    if config.overlap:
        hook = hook_inputs(team, work, q.per_row, key, config)
    s, sums = start_products(state, q, team, config)
    if not config.overlap:
        # There are no registers for these until the last weights are spent.
        hook = hook_inputs(team, work, q.per_row, key, config)

    lo_first, hi_first = visible_keys(work.seq, row)
    lo_last, hi_last = visible_keys(work.seq, row + 63)
    sees = (row < work.seq.q_len) & (lo_first < key + KEYS) & (hi_last > key)
    last = gl.where(step == 0, gl.where(row < work.seq.q_len, config.code.hidden, 0.0), state.reference)
    reference, total = last, gl.zeros_like(state.total)
    if sees:
        if team.call.scales is not None:
            s, each = evened(s, q, team, tile, key, header, config)
            s = s * each[:, None] + q.scales[1][:, None]
        s = score(s, how, bias, mask, hook, config.code, k_scale)
        if (lo_last > key) | (hi_first < key + KEYS) | needs_word(team, work, step):
            s = hide(s, in_band(team, work, key, state.total) & word, config.code.hidden)
        if SOFTMAX:
            reference = gl.maximum(last, gl.max(s, 1))
        if config.code.lean is not None and (step == 0) & (work.edges < work.steps):
            reference += lean(team, work, key, unit, config)
    sums = end_products(sums, team.rings.v, state.n, config)
    fade = weight(last, finite(reference), unit)
    if sees:
        if SOFTMAX:
            s = edge_weights(s, reference, unit, how, work)
            total = lane_sums(s)
        weights = pack(s, team.rings.v.parts[0].dtype)
    else:
        weights = gl.zeros_like(state.weights)
    if not SOFTMAX:
        total = gl.zeros_like(total) + 1

    if step == 0:
        if tile > 0:
            sums = epilogue(
                state.reference, state.total, sums, team.call, team.out, team.rings, tile - 1, team.group, SOFTMAX
            )
    elif SOFTMAX:
        total += scale_rows((state.total,), fade)[0]
        sums = scale_rows(sums, fade)
    return State(weights, reference, total, sums, step == 0, state.n + 1)


@gluon.jit
def inner_step(
    state: State,
    q: Query,
    team: Team,
    work: Work,
    tile: gl.tensor,
    step: gl.tensor,
    config: gl.constexpr,
    flat: gl.tensor = None,
) -> State:
    """`flat` is the value that the score hook adds, if that is the same all over the tile."""
    FLAT: gl.constexpr = flat is not None
    SOFTMAX: gl.constexpr = config.code.softmax
    how = team.call.scoring
    k_scale = key_scale(how, work.head // team.call.group)
    unit = unit_of(how, k_scale)
    key = first_key(team.call, work, step, config.keys, not config.window)
    # With nothing between q·k and the softmax, INT8's scale and shift join the multiply-add that is there anyway.
    FOLDED: gl.constexpr = team.call.scales is not None and how.cap_gain is None and how.gain is None
    if team.call.scales is not None:
        header = tile_header(team, work, key)[0]
    word = unmasked(team, work, step, key, state.total, config, False)
    if not FLAT:
        hook = hook_inputs(team, work, q.per_row, key, config)
    s, sums = start_products(state, q, team, config)
    if team.call.scales is not None:
        s, each = evened(s, q, team, tile, key, header, config)
        if not FOLDED:
            s = s * each[:, None] + q.scales[1][:, None]
    if not FLAT:
        s = score(s, how, 0, 0, hook, config.code, k_scale)
    if config.window and step < work.masked:
        again = read(team.rings.queue, tile)
        s = hide(
            s, in_band(team, again, first_key(team.call, again, step, config.keys), state.total), config.code.hidden
        )
    if (team.call.batch.key_bits is not None or config.code.mask is not None) and needs_word(team, work, step):
        s = hide(s, word, config.code.hidden)
    e, reference, total = s, state.reference, state.total
    if SOFTMAX:
        if FLAT:
            e = gl.exp2(s * (how.gain * k_scale * LOG2E) + ((flat - reference) * LOG2E)[:, None])
        elif FOLDED:
            # The least factor keeps -inf from meeting 0.
            factor, rest = each * (unit * LOG2E) + 1e-30, (q.scales[1] - reference) * (unit * LOG2E)
            e = gl.exp2(s * factor[:, None] + rest[:, None])
        else:
            e = quick_weights(s, reference, unit)
        added = lane_sums(e)
        total += added
    NARROW: gl.constexpr = SOFTMAX and team.rings.v.parts[0].dtype == gl.float16
    if NARROW:
        high = any_row(added > FP16_LIMIT, team.rings.boards.index(team.group))
    sums = end_products(sums, team.rings.v, state.n, config)
    if NARROW and high:
        # The weights are still float32, so nothing is lost by moving the reference only now.
        reference += gl.log2(gl.maximum(gl.max(e, 1), 1.0)) / (unit * LOG2E)
        fade = weight(state.reference, reference, unit)
        e, total = scale_rows((e, total), fade)
        sums = scale_rows(sums, fade)
    return State(pack(e, team.rings.v.parts[0].dtype), reference, total, sums, False, state.n + 1)


@gluon.jit
def take_query(team: Team, work: Work, item: gl.tensor, last: gl.tensor, config: gl.constexpr) -> Query:
    ring, place = team.rings.q, place_of(work, own_rows(team, work, accumulator(config.keys)))
    values = row_values(team.call.scoring, place, config.code)
    scales = 0 if team.call.scales is None else query_scales(team, work, config)
    wait_full(ring, item)
    parts = [buffer.index(slot(ring, item)) for buffer in ring.parts]
    if config.hold_q:
        parts = [parts[0].load(operand(config.keys, parts[0].dtype.primitive_bitwidth))] + parts[1:]
    if config.all_held:
        release(ring, item)
    return Query(parts, item, last, values, scales)


@gluon.jit
def consumer(team: Team, config: gl.constexpr) -> None:
    rings = team.rings
    PAIRWISE: gl.constexpr = team.call.scoring.bias is not None or team.call.scoring.mask is not None
    if team.group == config.warpgroups - 1:
        pass_turn(team.group, config.warpgroups)
    blank = zeros(config.keys)
    sums = [zeros(part.shape[2]) for part in rings.v.parts]
    reference = gl.zeros([64], gl.float32, gl.SliceLayout(1, blank.type.layout))
    state = State(blank.to(gl.int32), reference, lane_sums(blank), sums, True, 0)
    tile = 0
    while more_work(rings.queue, tile):
        work = read(rings.queue, tile)
        q = take_query(team, work, tile * config.warpgroups + team.group, state.n + work.steps - 1, config)
        for step in range(work.steps if PAIRWISE else work.edges):
            state = edge_step(state, q, team, tile, step, config)
        if config.flat:
            first, stop = varying_steps(team, work, config)
            # Right of the steps that vary, then left of them, in one copy of the code.
            for side in range(2):
                flat = flat_value(team, work, side == 0)
                for inner in range(gl.where(side == 0, work.edges, stop), gl.where(side == 0, first, work.steps)):
                    state = inner_step(state, q, team, work, tile, inner, config, flat)
                for inner in range(first, gl.where(side == 0, stop, first)):
                    state = inner_step(state, q, team, work, tile, inner, config)
        elif not PAIRWISE:
            for inner in range(work.edges, work.steps):
                state = inner_step(state, q, team, work, tile, inner, config)
        tile += 1
    # The block must not end under a copy in flight.
    wait_full(rings.v, state.n)
    tma.store_wait(0)
