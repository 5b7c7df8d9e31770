"""The consumer for FP8 weights, which needs no exponential.

An FP8 bit pattern is a logarithm in eighths, so one multiply-add turns an integer score into its weight beside the
largest in its row of the tile. The tensor cores sum the same rounded weights for the totals. They truncate as they
add, so each tile is summed from zero, and joins the rows' float32 sums with a gain for each row.

As in `consumer`, the gains are against a reference that only edge steps move. An uneven tile is an edge too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..eight_bit.scales import FP8_MAX, V_SIZE, statistic
from ..softmax import LOG2E, finite, weight
from .arguments import Team
from .epilogue import epilogue
from .inputs import in_band, key_ratios, query_scales, tile_header, unmasked
from .pipeline import pass_turn, reinterpret, release, slot, take_turn, wait_full
from .tiles import accumulator, any_row, as_float, hide, lane_sums, per_row, scale_rows, start_scores, zeros
from .work import Work, first_key, more_work, read

FMA = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")
TOP_CODE = gl.constexpr(126)
"""448. A mantissa is linear, so a code is worth up to 6% more than its logarithm says: this one, just the average."""


class Weights(NamedTuple):
    """The last step's. They have not met V yet."""

    codes: Any
    """Four in every fourth word."""
    gain: Any
    v_scale: Any
    live: Any
    """False if they are negligible in all rows."""


class State(NamedTuple):
    weights: Any
    reference: Any
    """Without the rows' shifts, which the epilogue adds."""
    total: Any
    sums: Any
    header: Any
    """The next step's scales of K and V."""
    n: Any


class Step(NamedTuple):
    """One whose products have ended."""

    s: Any
    total: Any
    sums: Any
    following: Any
    """The header of the one after it."""


@gluon.jit
def eighths(KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    """V's stand-in for the totals. A row's eight columns add up to 1. Triton 3.6 miscompiles an FP8 constant."""
    bits = gl.full([8, KEYS], 0x20, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    tile = gl.allocate_shared_memory(gl.uint8, [8, KEYS], gl.NVMMASharedLayout(128, 8), bits.to(gl.uint8))
    fence_async_shared()
    return tile


@gluon.jit
def encode(below: gl.tensor, step: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """TOP_CODE + below * step, where that product is in units of 2^-149: the bits of a subnormal float are an integer.

    Columns are renamed, not moved, to suit an 8-bit operand. V's keys are stored in that order.
    """
    top = gl.to_tensor(TOP_CODE)
    return packed(gl.inline_asm_elementwise(FMA, "=r,r,r,r", [below, step, top], gl.int32, True, 1), WIDTH)


@gluon.jit
def packed(codes: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    codes = codes.reshape([64, codes.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(codes.shape)
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, accumulator(WIDTH, 32), 4), True)
    PACK: gl.constexpr = (
        "{ .reg .b32 t; cvt.pack.sat.u8.s32.b32 t, $7, $6, 0; cvt.pack.sat.u8.s32.b32 $0, $5, $4, t;"
        " mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }"
    )
    return gl.inline_asm_elementwise(PACK, "=r,=r,=r,=r,r,r,r,r", [codes], gl.int32, False, 4)


@gluon.jit
def start_product(codes: gl.tensor, tile: gl.shared_memory_descriptor) -> Any:
    WIDTH: gl.constexpr = tile.shape[0]
    LAYOUT: gl.constexpr = accumulator(WIDTH, 32)
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [codes], gl.uint8, True, 4)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, LAYOUT, 4), True).to(gl.float8e4nv, bitcast=True)
    blank = gl.zeros([64, WIDTH], gl.float32, LAYOUT)
    return warpgroup_mma(p, tile.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def as_fp8(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(tile, gl.float8e4nv, tile.shape, tile.layout)


@gluon.jit
def added(sums: gl.tensor, product: gl.tensor, last: Weights) -> gl.tensor:
    """Not pure, or LLVM would put it off until after Q·K, whose scores need the product's registers."""
    operands = [as_float(product), per_row(last.gain * last.v_scale, sums)[:, None], sums]
    return gl.inline_asm_elementwise(FMA, "=r,r,r,r", operands, gl.float32, False, 1)


@gluon.jit
def products(
    state: State, team: Team, work: Work, item: gl.tensor, step: gl.tensor, config: gl.constexpr, LIVE: gl.constexpr
) -> Step:
    """Takes the last step's weights through V, and makes this step's scores. With overlap, Q·K runs as the sums add."""
    WIDTH: gl.constexpr = config.v_parts[0]
    HALVES: gl.constexpr = len(config.v_parts) > 1
    rings, n, last, total, sums = team.rings, state.n, state.weights, state.total, state.sums
    q, v = (rings.q.parts[0].index(slot(rings.q, item)),), as_fp8(rings.v.parts[0]).index(slot(rings.v, n))
    wait_full(rings.v, n)
    if config.overlap:
        wait_full(rings.k, n)
    if config.turns:
        take_turn(team.group)
    if LIVE and HALVES:
        first = added(sums[0], warpgroup_mma_wait(0, deps=[start_product(last.codes, v.slice(0, WIDTH))]), last)
    if LIVE:
        new_sums = start_product(last.codes, v.slice(WIDTH, WIDTH) if HALVES else v)
        new_total = start_product(last.codes, as_fp8(rings.eighths))
    if config.overlap:
        s = start_scores(q, rings.k, n)
    if config.turns:
        pass_turn(team.group, config.warpgroups)
    if LIVE:
        new_sums, new_total = warpgroup_mma_wait(1 if config.overlap else 0, deps=[new_sums, new_total])
    release(rings.v, n)
    if LIVE:
        sums = (first, added(sums[1], new_sums, last)) if HALVES else (added(sums[0], new_sums, last),)
        new_total = gl.convert_layout(lane_sums(as_float(new_total)), total.type.layout, True)
        total += scale_rows((new_total,), last.gain)[0]
    # With overlap this is already true, but it ends the basic block: ptxas would lift the next wait above the sums.
    wait_full(rings.k, n)
    if not config.overlap:
        s = start_scores(q, rings.k, n)
    following = tile_header(team, work, first_key(team.call, work, gl.minimum(step + 1, work.steps - 1), config.keys))
    s = warpgroup_mma_wait(0, deps=[s])
    release(rings.k, n)
    return Step(gl.convert_layout(s, accumulator(config.keys), True), total, sums, following)


@gluon.jit
def start_step(state: State, team: Team, work: Work, tile: gl.tensor, step: gl.tensor, config: gl.constexpr) -> Step:
    item = tile * config.warpgroups + team.group
    if config.skips and not state.weights.live:
        started = products(state, team, work, item, step, config, False)
    else:
        started = products(state, team, work, item, step, config, True)
    return started


@gluon.jit
def end_step(
    state: State,
    started: Step,
    codes: gl.tensor,
    top: gl.tensor,
    reference: gl.tensor,
    team: Team,
    config: gl.constexpr,
) -> State:
    """`top` is the score that each row's top code stands for."""
    gain, live, total = weight(top, reference, team.call.scoring.unit) / FP8_MAX, True, started.total
    if config.skips:
        small = per_row(gain, total)[:, None] * FP8_MAX < team.call.negligible * gl.sum(total, 1)[:, None]
        live = any_row(~gl.broadcast(small, total)[0], team.rings.boards.index(team.group))
    weights = Weights(codes, gain, state.header[1], live)
    return State(weights, reference, total, started.sums, started.following, state.n + 1)


@gluon.jit
def inner_step(
    state: State, q_scale: gl.tensor, team: Team, work: Work, tile: gl.tensor, step: gl.tensor, config: gl.constexpr
) -> State:
    started, each = start_step(state, team, work, tile, step, config), q_scale * state.header[0]
    most = gl.max(started.s, 1)
    steep = each * (-8 * LOG2E * team.call.scoring.unit)
    if config.hi:
        factor = gl.minimum(steep * -(2.0**32), 2.0**30).to(gl.int32)
        rest = ((2 * TOP_CODE + 1) << 31) - most.to(gl.int64) * factor
        TEXT: gl.constexpr = "{ .reg .b32 l, h; mov.b64 {l, h}, $3; mad.lo.cc.s32 l, $1, $2, l; madc.hi.s32 $0, $1, $2, h; }"
        codes = gl.inline_asm_elementwise(
            TEXT, "=r,r,r,l", [started.s, factor[:, None], rest[:, None]], gl.int32, True, 1
        )
        codes = packed(codes, config.v_parts[0])
    else:
        codes = encode(most[:, None] - started.s, steep[:, None], config.v_parts[0])
    return end_step(state, started, codes, most.to(gl.float32) * each, state.reference, team, config)


@gluon.jit
def edge_step(
    state: State, q_scale: gl.tensor, team: Team, tile: gl.tensor, step: gl.tensor, config: gl.constexpr
) -> State:
    """It looks at each key, in floats, and moves the reference."""
    s, total, sums, following = start_step(state, team, read(team.rings.queue, tile), tile, step, config)
    work, unit, k_scale = read(team.rings.queue, tile), team.call.scoring.unit, state.header[0]
    key, x, each = first_key(team.call, work, step, config.keys), s.to(gl.float32), q_scale * gl.abs(k_scale)
    if k_scale < 0:
        x *= key_ratios(team, work, key, config)
    x = hide(x, in_band(team, work, key, total) & unmasked(team, work, step, key, total, config, True), True)
    top = gl.max(x, 1)
    # The least factor keeps -inf from meeting 0.
    below = (x - finite(top)[:, None]) * (each * (8 * LOG2E * unit) + 1e-30)[:, None]
    codes = encode(below, gl.to_tensor(1), config.v_parts[0])
    top = gl.where(top == float("-inf"), top, top * each)
    if step == 0:
        if tile > 0:
            finish_rows(state.reference, total, sums, team, tile - 1, config)
        reference, total, sums = top, gl.zeros_like(total), [gl.zeros_like(part) for part in sums]
    else:
        reference = gl.maximum(state.reference, top)
        fade = weight(state.reference, finite(reference), unit)
        total, sums = scale_rows((total,), fade)[0], scale_rows(sums, fade)
    ended = end_step(state, Step(s, total, sums, following), codes, top, finite(reference), team, config)
    return State(ended.weights, reference, total, sums, following, ended.n)


@gluon.jit
def finish_rows(
    reference: gl.tensor, total: gl.tensor, sums: gl.tuple, team: Team, tile: gl.tensor, config: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = config.v_parts[0]
    call, work = team.call, read(team.rings.queue, tile)
    sizes = statistic(call.scales, work.index, work.head // call.group, V_SIZE)
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, accumulator(WIDTH)))
    scaled = ()  # type: Any
    for i in gl.static_range(len(sums)):
        scaled += (sums[i] * gl.load(sizes + i * WIDTH + columns)[None, :],)
    reference += query_scales(team, work, config)[1]
    epilogue(reference, total, scaled, call, team.out, team.rings, tile, team.group, True)


@gluon.jit
def coded_consumer(team: Team, config: gl.constexpr) -> None:
    WIDTH: gl.constexpr = config.v_parts[0]
    rings = team.rings
    if config.turns and team.group == config.warpgroups - 1:
        pass_turn(team.group, config.warpgroups)
    blank = zeros(config.keys)
    reference = gl.zeros([64], gl.float32, gl.SliceLayout(1, blank.type.layout))
    sums = (zeros(WIDTH), zeros(WIDTH)) if len(config.v_parts) > 1 else (zeros(WIDTH),)
    state = State(
        Weights(encode(blank, blank, WIDTH), reference, 0.0, True), reference, lane_sums(blank), sums, (0.0, 0.0), 0
    )
    tile = 0
    while more_work(rings.queue, tile):
        work, item = read(rings.queue, tile), tile * config.warpgroups + team.group
        q_scale = query_scales(team, work, config)[0]
        header = tile_header(team, work, first_key(team.call, work, 0, config.keys))
        state, step = State(state.weights, state.reference, state.total, state.sums, header, state.n), 0
        wait_full(rings.q, item)
        while step < work.steps:
            state, step = edge_step(state, q_scale, team, tile, step, config), step + 1
            while (step >= gl.maximum(work.edges, work.masked)) & (step < work.steps) & (state.header[0] > 0):
                state, step = inner_step(state, q_scale, team, work, tile, step, config), step + 1
        release(rings.q, item)
        tile += 1
    # The block must not end under a copy in flight.
    wait_full(rings.v, state.n)
    tma.store_wait(0)
