"""The consumer for FP8 weights. It streams through tiles as `consumer` does.

The FP8 tensor cores truncate as they add, so each tile is summed from zero, and joins the float32 sums with a gain for
each row. Gains are against a reference that only edge steps move. An uneven tile is an edge too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ..eight_bit.scales import FP8_MAX, V_SIZE, statistic
from ..softmax import finite, weight
from .arguments import Team
from .codes import FMA, as_fp8, encode, packed, start_product
from .epilogue import epilogue
from .inputs import in_band, key_ratios, query_scales, tile_header, unmasked
from .pipeline import pass_turn, release, slot, take_turn, wait_full
from .tiles import accumulator, any_row, as_float, hide, lane_sums, per_row, scale_rows, start_scores, zeros
from .work import Work, first_key, more_work, read


class Weights(NamedTuple):
    """The last step's. They have not met V yet."""

    words: Any
    gain: Any
    v_scale: Any
    live: Any
    """False if they are negligible in all rows."""


class State(NamedTuple):
    weights: Any
    reference: Any
    """Without the rows' shifts, which are added at the end."""
    total: Any
    sums: Any
    header: Any
    """The next step's scales of K and V."""
    n: Any


@gluon.jit
def added(state: State, team: Team, sums: gl.tensor, total: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The totals and sums with those of the last step's weights."""
    last = state.weights
    # Not pure, or LLVM would put it off until the next scores have needed the product's registers.
    operands = [as_float(sums), per_row(last.gain * last.v_scale, state.sums)[:, None], state.sums]
    sums = gl.inline_asm_elementwise(FMA, "=r,r,r,r", operands, gl.float32, False, 1)
    total = gl.convert_layout(lane_sums(as_float(total)), state.total.type.layout, True)
    total = state.total + scale_rows((total,), last.gain)[0]
    # So would ptxas, but for this use, which never runs.
    if team.call.group < 0:
        gl.inline_asm_elementwise("nanosleep.u32 $1;", "=r,r", [total], gl.int32, False, 1)
        gl.inline_asm_elementwise("nanosleep.u32 $1;", "=r,r", [sums], gl.int32, False, 1)
    return total, sums


@gluon.jit
def products(state: State, team: Team, tile: gl.tensor, config: gl.constexpr, LIVE: gl.constexpr) -> gl.tuple:
    """This step's scores, and the totals and sums so far. With overlap, Q·K runs while those are added up."""
    rings, n, total, sums = team.rings, state.n, state.total, state.sums
    q = (rings.q.parts[0].index(slot(rings.q, tile * config.warpgroups + team.group)),)
    wait_full(rings.v, n)
    if config.overlap:
        wait_full(rings.k, n)
        take_turn(team.group)
    if LIVE:
        sums = start_product(state.weights.words, as_fp8(rings.v.parts[0]).index(slot(rings.v, n)))
        total = start_product(state.weights.words, as_fp8(rings.eighths))
    if config.overlap:
        s = start_scores(q, rings.k, n)
        pass_turn(team.group, config.warpgroups)
    if LIVE:
        sums, total = warpgroup_mma_wait(1 if config.overlap else 0, deps=[sums, total])
    release(rings.v, n)
    if LIVE:
        total, sums = added(state, team, sums, total)
    if not config.overlap:
        wait_full(rings.k, n)
        s = start_scores(q, rings.k, n)
    return gl.convert_layout(warpgroup_mma_wait(0, deps=[s]), accumulator(config.keys), True), total, sums


@gluon.jit
def header_of(team: Team, work: Work, step: gl.tensor, config: gl.constexpr) -> gl.tuple:
    return tile_header(team, work, first_key(team.call, work, gl.minimum(step, work.steps - 1), config.keys))


@gluon.jit
def weights_of(
    words: gl.tensor, gain: gl.tensor, total: gl.tensor, state: State, team: Team, config: gl.constexpr
) -> Weights:
    """`gain` is the weight that each row's top code stands for."""
    live = True
    if config.skips:
        small = per_row(gain, total)[:, None] < team.call.negligible * gl.sum(total, 1)[:, None]
        live = any_row(~gl.broadcast(small, total)[0], team.rings.boards.index(team.group))
    return Weights(words, gain * (1 / FP8_MAX), state.header[1], live)


@gluon.jit
def inner_step(
    state: State, q_scale: gl.tensor, team: Team, work: Work, at: gl.tuple, config: gl.constexpr, LIVE: gl.constexpr
) -> State:
    """`at` is the tile and the step."""
    s, total, sums = products(state, team, at[0], config, LIVE)
    following = header_of(team, work, at[1] + 1, config)
    top, each, unit = gl.max(s, 1), q_scale * state.header[0], team.call.scoring.unit
    codes = encode(s, top, each * unit)
    gain = weight(top.to(gl.float32) * each, state.reference, unit)
    release(team.rings.k, state.n)
    weights = weights_of(packed(codes, config.v_parts[0]), gain, total, state, team, config)
    return State(weights, state.reference, total, sums, following, state.n + 1)


@gluon.jit
def edge_step(
    state: State, q_scale: gl.tensor, team: Team, tile: gl.tensor, step: gl.tensor, config: gl.constexpr
) -> State:
    """It looks at each key, in floats, and moves the reference."""
    s, total, sums = products(state, team, tile, config, True)
    release(team.rings.k, state.n)
    work, unit, k_scale = read(team.rings.queue, tile), team.call.scoring.unit, state.header[0]
    following = header_of(team, work, step + 1, config)
    key, s, each = first_key(team.call, work, step, config.keys), s.to(gl.float32), q_scale * gl.abs(k_scale)
    if k_scale < 0:
        s *= key_ratios(team, work, key, config)
    word = in_band(team, work, key, total) & unmasked(team, work, step, key, total, config, True)
    s = hide(s, word, config.code.hidden)
    top = gl.max(s, 1)
    words = packed(encode(s, finite(top), each * unit), config.v_parts[0])
    top = gl.where(top == float("-inf"), top, top * each)
    if step == 0:
        if tile > 0:
            finish_rows(state.reference, total, sums, team, tile - 1, config)
        reference, total, sums = top, gl.zeros_like(total), gl.zeros_like(sums)
    else:
        reference = gl.maximum(state.reference, top)
        total, sums = scale_rows((total, sums), weight(state.reference, finite(reference), unit))
    weights = weights_of(words, weight(top, finite(reference), unit), total, state, team, config)
    return State(weights, reference, total, sums, following, state.n + 1)


@gluon.jit
def finish_rows(
    reference: gl.tensor, total: gl.tensor, sums: gl.tensor, team: Team, tile: gl.tensor, config: gl.constexpr
) -> None:
    call, work = team.call, read(team.rings.queue, tile)
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    sums *= gl.load(statistic(call.scales, work.index, work.head // call.group, V_SIZE) + columns)[None, :]
    reference += query_scales(team, work, config)[1]
    epilogue(reference, total, (sums,), call, team.out, team.rings, tile, team.group, True)


@gluon.jit
def fp8_consumer(team: Team, config: gl.constexpr) -> None:
    WIDTH: gl.constexpr = config.v_parts[0]
    rings = team.rings
    if config.overlap and team.group == config.warpgroups - 1:
        pass_turn(team.group, config.warpgroups)
    blank = zeros(config.keys)
    rows = gl.zeros([64], gl.float32, gl.SliceLayout(1, blank.type.layout))
    weights = Weights(packed(blank.to(gl.int32), WIDTH), rows, 0.0, True)
    state, tile = State(weights, rows, lane_sums(blank), zeros(WIDTH), (0.0, 0.0), 0), 0
    while more_work(rings.queue, tile):
        work, item = read(rings.queue, tile), tile * config.warpgroups + team.group
        q_scale, header = query_scales(team, work, config)[0], header_of(team, work, 0, config)
        state, step = State(state.weights, state.reference, state.total, state.sums, header, state.n), 0
        wait_full(rings.q, item)
        while step < work.steps:
            state, step = edge_step(state, q_scale, team, tile, step, config), step + 1
            while (step >= gl.maximum(work.edges, work.masked)) & (step < work.steps) & (state.header[0] > 0):
                if config.skips and not state.weights.live:
                    state = inner_step(state, q_scale, team, work, (tile, step), config, False)
                else:
                    state = inner_step(state, q_scale, team, work, (tile, step), config, True)
                step += 1
        release(rings.q, item)
        tile += 1
    # The block must not end under a copy in flight.
    wait_full(rings.v, state.n)
    tma.store_wait(0)
