"""MLA over a paged cache: the portable kernel's jobs, on tiles that fill a processor.

A tile's sums, 64 x 512 in float32, are half of all registers, so two warpgroups keep half of V's columns each.
The scorer also makes the weights, and passes them through shared memory to the copier, which fetches the pages.
K is copied once, and serves as V.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..addressing import row_of
from ..chaining import enter, leave
from ..paged.attention import PROBED, Grid, lane_of
from ..paged.jobs import Segment, Step, cdiv, segment, tally
from ..paged.pages import key_rows, pages_of
from ..paged.rows import Rows, Tensors, emit, hidden, real_keys, rows_of, scored, seen_by_all
from ..scores import Scoring
from ..softmax import LOG2E, finite, weight
from .pipeline import Ring, gather_load, keep_branch, release, slot, wait_free, wait_full
from .tiles import accumulator, lane_sums, operand, scale_rows, zeros

ROWS, KEYS, LATENT, REST = map(gl.constexpr, (64, 64, 512, 64))
HALF = gl.constexpr(LATENT.value // 2)
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
HEADROOM = gl.constexpr(6.0)
"""References stay where they are until a weight would pass 2 to this power, so that few steps rescale the sums."""
QUERIES = gl.constexpr(2)
"""The slot after K's two."""
REGISTERS = gl.constexpr(248)


class Team(NamedTuple):
    x: Any
    step: Any
    how: Any
    grid: Any
    k: Any
    """Its parts are the two halves of the latent, and the rest."""
    mail: Any
    """One slot, from the scorer: weights and their rows' fade, or at the end each row's maximum and total."""


@gluon.jit
def copy(k: Ring, index: gl.tensor, rows: gl.tensor, real: gl.tensor, DIM: gl.constexpr) -> None:
    """Start copying the rows at these addresses. What is not real becomes 0."""
    for i in gl.static_range(3):
        columns = i * HALF + gl.arange(0, k.parts[i].shape[2], gl.SliceLayout(0, COPIES))[None, :]
        gather_load(k.parts[i].index(index), rows[:, None] + columns, real[:, None] & (columns < DIM))


@gluon.jit
def fetch(team: Team, seg: Segment, kv_head: gl.tensor, start: gl.tensor, page: gl.tensor, n: gl.tensor, sizes: gl.constexpr, DIM: gl.constexpr) -> gl.tensor:
    """Copy a tile of keys as item n, and return the next one's pages."""
    key = start + gl.arange(0, KEYS, gl.SliceLayout(1, COPIES))
    following = pages_of(team.step.table, seg.index, key + KEYS, seg.stop, sizes.page_size)
    wait_free(team.k, n)
    copy(team.k, slot(team.k, n), key_rows(team.x.k, team.step.table, page, key, kv_head, sizes.page_size), real_keys(seg, key), DIM)
    async_copy.mbarrier_arrive(team.k.full.index(slot(team.k, n)), increment_count=False)
    return following


@gluon.jit
def own_rows(team: Team, seg: Segment, lane: gl.tuple, LAYOUT: gl.constexpr, sizes: gl.constexpr, KIND: gl.constexpr) -> Rows:
    return rows_of(team.step, seg, lane[0], lane[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), sizes, KIND)


@gluon.jit
def emit_half(team: Team, seg: Segment, lane: gl.tuple, state: gl.tuple, FIRST: gl.constexpr, sizes: gl.constexpr, KIND: gl.constexpr) -> None:
    rows = own_rows(team, seg, lane, accumulator(HALF), sizes, KIND)
    columns = FIRST + gl.arange(0, HALF, gl.SliceLayout(0, accumulator(HALF)))
    emit(team.x, team.how, seg, rows, lane[0], state, columns, LATENT)


@gluon.jit
def copier(team: Team, seg: Segment, lane: gl.tuple, n: gl.tensor, letter: gl.tensor, sizes: gl.constexpr, DIM: gl.constexpr, KIND: gl.constexpr) -> None:
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(HALF))
    weights, numbers = team.mail.parts
    key = seg.start + gl.arange(0, KEYS, gl.SliceLayout(1, COPIES))
    page = pages_of(team.step.table, seg.index, key, seg.stop, sizes.page_size)
    if seg.start < seg.stop:
        queries = own_rows(team, seg, lane, COPIES, sizes, KIND)
        copy(team.k, QUERIES, row_of(team.x.q, 0, queries.token, queries.head), queries.exists, DIM)
    steps, sums = tile_count(seg), zeros(HALF)
    for i in range(-2, steps):
        if i >= 0:
            wait_full(team.mail, letter + i)
            fence_async_shared()
            if gl.max(gl.where(numbers.index(0).load(EVERY_WARP) == 1, 0, 1), 0) != 0:
                sums *= numbers.index(0).load(EACH_ROW)[:, None]
            sums = warpgroup_mma(weights, team.k.parts[1].index(slot(team.k, n + i)), sums)
            release(team.mail, letter + i)
        if i + 2 < steps:
            page = fetch(team, seg, lane[0], seg.start + (i + 2) * KEYS, page, n + i + 2, sizes, DIM)
    wait_full(team.mail, letter + steps)
    state = numbers.index(0).load(EACH_ROW), numbers.index(1).load(EACH_ROW), sums
    release(team.mail, letter + steps)
    emit_half(team, seg, lane, state, HALF, sizes, KIND)


@gluon.jit
def scorer(team: Team, seg: Segment, lane: gl.tuple, n: gl.tensor, letter: gl.tensor, sizes: gl.constexpr, KIND: gl.constexpr) -> None:
    SCORES: gl.constexpr = accumulator(KEYS)
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(HALF))
    k, unit = team.k, team.how.unit
    weights, numbers = team.mail.parts
    rows = own_rows(team, seg, lane, SCORES, sizes, KIND)
    all_from, all_to = seen_by_all(team.step, seg, sizes, KIND)
    top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    steps, totals, sums = tile_count(seg), lane_sums(zeros(KEYS)), zeros(HALF)
    for i in range(steps):
        start, at, s = seg.start + i * KEYS, slot(k, n + i), zeros(KEYS)
        wait_full(k, n + i)
        fence_async_shared()
        for j in gl.static_range(3):
            s = warpgroup_mma(k.parts[j].index(QUERIES), k.parts[j].index(at).permute((1, 0)), s, use_acc=j > 0, is_async=True)
        key = start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
        s = scored(warpgroup_mma_wait(0, deps=[s]), team.how, seg, rows, key)
        if (start < all_from) | (start + KEYS > all_to):
            keep_branch()
            s = hidden(s, team.x, team.step, seg, rows, key)
        peak, fade = gl.max(s, 1), gl.full_like(top, 1.0)
        if gl.max(gl.where((peak - top) * (unit * LOG2E) > HEADROOM, 1, 0), 0) != 0:
            peak = gl.maximum(top, peak)
            top, fade = peak, weight(top, finite(peak), unit)
            totals, sums = scale_rows((totals, sums), fade)
        e = weight(s, finite(top)[:, None], unit)
        rounded = e.to(weights.dtype)
        wait_free(team.mail, letter + i)
        weights.store(rounded)
        numbers.index(0).store(fade)
        fence_async_shared()
        mbarrier.arrive(team.mail.full.index(0))
        totals += lane_sums(e)
        sums = warpgroup_mma(gl.convert_layout(rounded, operand(HALF), assert_trivial=True), k.parts[0].index(at), sums)
        release(k, n + i)
    state = gl.convert_layout(top, EACH_ROW, True), gl.convert_layout(gl.sum(totals, 1), EACH_ROW, True), sums
    wait_free(team.mail, letter + steps)
    numbers.index(0).store(state[0])
    numbers.index(1).store(state[1])
    mbarrier.arrive(team.mail.full.index(0))
    emit_half(team, seg, lane, state, 0, sizes, KIND)


@gluon.jit
def tile_count(seg: Segment) -> gl.tensor:
    return cdiv(gl.maximum(seg.stop - seg.start, 0), KEYS)


@gluon.jit
def warpgroup(team: Team, sizes: gl.constexpr, tile: gl.constexpr, KIND: gl.constexpr, SCORER: gl.constexpr) -> None:
    """Both walk the same segments, so they agree on the count of K's tiles and of letters."""
    probes = gl.arange(0, PROBED, gl.BlockedLayout([1], [32], [4], [0]))
    tallied, lane = tally(team.step, probes, sizes, KIND), lane_of(team.grid, sizes, tile, KIND)
    position, n, letter = gl.program_id(0) // team.grid.lanes * tallied[2], 0, 0
    while position < tallied[1]:
        seg, position = segment(team.step, probes, tallied, position, sizes, KIND)
        if seg.real:
            if SCORER:
                scorer(team, seg, lane, n, letter, sizes, KIND)
            else:
                copier(team, seg, lane, n, letter, sizes, tile.dim, KIND)
            n, letter = n + tile_count(seg), letter + tile_count(seg) + 1


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    bars = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SLOTS):
        mbarrier.init(bars.index(i), count=ARRIVALS)
    return bars


@gluon.jit
def latent_attention(
    x: Tensors, step: Step, how: Scoring, grid: Grid, sizes: gl.constexpr, tile: gl.constexpr, KIND: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = x.q.data.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    parts = [gl.allocate_shared_memory(DTYPE, [3, KEYS, width], LAYOUT) for width in (HALF, HALF, REST)]
    weights = gl.allocate_shared_memory(DTYPE, [ROWS, KEYS], LAYOUT)
    numbers = gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    k, mail = Ring(parts, barriers(2, 128), barriers(2, 1)), Ring((weights, numbers), barriers(1, 1), barriers(1, 1))
    team = Team(x, step, how, grid, k, mail)
    enter(grid.beside, sizes.chained)
    gl.warp_specialize(
        [(warpgroup, (team, sizes, tile, KIND, gl.constexpr(True))), (warpgroup, (team, sizes, tile, KIND, gl.constexpr(False)))],
        [4],
        [REGISTERS],
    )
    leave(grid.beside, sizes.chained)
