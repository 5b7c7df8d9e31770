"""MLA over a paged cache: the portable kernel's jobs, on tiles that fill a processor.

A tile's sums, 64 x 512 in float32, are half of all registers, so two warpgroups keep half of V's columns each.
The scorer also makes the weights, and passes them through shared memory to the helper. A third warpgroup
copies K from its pages, once, and it serves as V too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..addressing import row_of
from ..branching import keep_branch
from ..chaining import enter, leave
from ..hooks.code import Code
from ..paged.attention import PROBED, Grid, lane_of
from ..paged.jobs import Segment, Step, cdiv, segment, tally
from ..paged.rows import Rows, Tensors, emit, real_keys, rows_of, scored, seen_by_all, visible
from ..pages import key_rows, pages_of
from ..scores import Scoring
from ..softmax import finite, weight
from .pipeline import Ring, barriers, gather_load, release, slot, wait_free, wait_full
from .tiles import accumulator, lane_sums, operand, scale_rows, zeros

ROWS, KEYS, LATENT, REST = map(gl.constexpr, (64, 64, 512, 64))
HALF = gl.constexpr(LATENT.value // 2)
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
STORES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128]],
        [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 256],
    )
)
"""The sums after one shuffle, which gives a lane four columns in a row, and so halves the stores."""
QUERIES = gl.constexpr(2)
"""The slot after K's two."""
PLAIN = gl.constexpr(Code())
"""It takes no call that has hooks."""
SCORER, HELPER, COPIER = map(gl.constexpr, range(3))


class Team(NamedTuple):
    x: Any
    step: Any
    how: Any
    grid: Any
    k: Any
    """Its parts are the two halves of the latent, and the rest."""
    mail: Any
    """One slot, from the scorer: each row's fade and then its weights, or at the end its maximum and total."""
    weighed: Any
    """The barrier that says that the weights are there too."""


@gluon.jit
def copy(k: Ring, index: gl.tensor, rows: gl.tensor, real: gl.tensor, DIM: gl.constexpr) -> None:
    """Start copying the rows at these addresses. What is not real becomes 0."""
    for i in gl.static_range(3):
        columns = i * HALF + gl.arange(0, k.parts[i].shape[2], gl.SliceLayout(0, COPIES))[None, :]
        gather_load(k.parts[i].index(index), rows[:, None] + columns, real[:, None] & (columns < DIM))


@gluon.jit
def own_rows(
    team: Team, seg: Segment, lane: gl.tuple, LAYOUT: gl.constexpr, sizes: gl.constexpr, KIND: gl.constexpr
) -> Rows:
    return rows_of(team.step, seg, lane[0], lane[1] + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), sizes, KIND)


@gluon.jit
def emit_half(
    team: Team,
    seg: Segment,
    lane: gl.tuple,
    state: gl.tuple,
    FIRST: gl.constexpr,
    sizes: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, STORES)
    top, total = gl.convert_layout(state[0], EACH_ROW, True), gl.convert_layout(state[1], EACH_ROW, True)
    rows, columns = own_rows(team, seg, lane, STORES, sizes, KIND), gl.arange(0, HALF, gl.SliceLayout(0, STORES))
    emit(team.x, team.how, seg, rows, (top, total, gl.convert_layout(state[2], STORES)), FIRST + columns, LATENT, True)


@gluon.jit
def copier(
    team: Team, seg: Segment, lane: gl.tuple, n: gl.tensor, sizes: gl.constexpr, DIM: gl.constexpr, KIND: gl.constexpr
) -> None:
    PAGE: gl.constexpr = sizes.page_size
    k, table = team.k, team.step.table
    key = seg.start + gl.arange(0, KEYS, gl.SliceLayout(1, COPIES))
    page, queries = pages_of(table, seg.index, key, seg.stop, PAGE), own_rows(team, seg, lane, COPIES, sizes, KIND)
    q_rows = row_of(team.x.q, 0, queries.token, queries.head)
    if (n == 0) & (tile_count(seg) > 0):
        copy(k, QUERIES, q_rows, queries.exists, DIM)  # It need not wait for the page ids.
    for i in range(n, n + tile_count(seg)):
        following = pages_of(table, seg.index, key + KEYS, seg.stop, PAGE)
        wait_free(k, i)
        copy(k, slot(k, i), key_rows(team.x.k, table, page, key, lane[0], PAGE), real_keys(seg, key), DIM)
        if (i == n) & (n > 0):
            # The last segment's q is in use until its last tile is released.
            wait_free(k, i + 1)
            copy(k, QUERIES, q_rows, queries.exists, DIM)
        async_copy.mbarrier_arrive(k.full.index(slot(k, i)), increment_count=False)
        page, key = following, key + KEYS


@gluon.jit
def helper(
    team: Team, seg: Segment, lane: gl.tuple, n: gl.tensor, letter: gl.tensor, sizes: gl.constexpr, KIND: gl.constexpr
) -> None:
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(HALF))
    weights, numbers = team.mail.parts
    steps, sums = tile_count(seg), zeros(HALF)
    for i in range(steps):
        wait_full(team.mail, letter + i)
        sums *= numbers.index(0).load(EACH_ROW)[:, None]
        mbarrier.wait(team.weighed, (n + i) & 1)
        fence_async_shared()
        sums = warpgroup_mma(weights, team.k.parts[1].index(slot(team.k, n + i)), sums)
        release(team.k, n + i)
        release(team.mail, letter + i)
    wait_full(team.mail, letter + steps)
    state = numbers.index(0).load(EACH_ROW), numbers.index(1).load(EACH_ROW), sums
    release(team.mail, letter + steps)
    emit_half(team, seg, lane, state, HALF, sizes, KIND)


@gluon.jit
def scorer(
    team: Team, seg: Segment, lane: gl.tuple, n: gl.tensor, letter: gl.tensor, sizes: gl.constexpr, KIND: gl.constexpr
) -> None:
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
        # Were this a constant to the compiler, it would keep each product's descriptor of q in two registers.
        q = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [QUERIES + at * 0], gl.int32, False, 1)
        for j in gl.static_range(3):
            s = warpgroup_mma(
                k.parts[j].index(q), k.parts[j].index(at).permute((1, 0)), s, use_acc=j > 0, is_async=True
            )
        key = start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
        s = scored(warpgroup_mma_wait(0, deps=[s]), team.how, seg, rows, key, (), PLAIN)
        if (start < all_from) | (start + KEYS > all_to):
            keep_branch()
            s = gl.where(visible(team.x, team.step, seg, rows, key), s, float("-inf"))
        # The helper rescales while the weights are made, and has the tensor cores while the scorer rescales.
        last, top = top, gl.maximum(top, gl.max(s, 1))
        fade = weight(last, finite(top), unit)
        wait_free(team.mail, letter + i)
        numbers.index(0).store(fade)
        mbarrier.arrive(team.mail.full.index(0))
        e = weight(s, finite(top)[:, None], unit)
        rounded = e.to(weights.dtype)
        weights.store(rounded)
        fence_async_shared()
        mbarrier.arrive(team.weighed)
        totals, sums = scale_rows((totals, sums), numbers.index(0).load(EACH_ROW))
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
def warpgroup(team: Team, sizes: gl.constexpr, tile: gl.constexpr, KIND: gl.constexpr, ROLE: gl.constexpr) -> None:
    """All walk the same segments, so they agree on the count of K's tiles and of letters."""
    probes = gl.arange(0, PROBED, gl.BlockedLayout([1], [32], [4], [0]))
    tallied, lane = tally(team.step, probes, sizes, KIND), lane_of(team.grid, sizes, tile, KIND)
    position, n, letter = gl.program_id(0) // team.grid.lanes * tallied[2], 0, 0
    while position < tallied[1]:
        seg, position = segment(team.step, probes, tallied, position, sizes, KIND)
        if seg.real:
            if ROLE == SCORER:
                scorer(team, seg, lane, n, letter, sizes, KIND)
            elif ROLE == HELPER:
                helper(team, seg, lane, n, letter, sizes, KIND)
            else:
                copier(team, seg, lane, n, sizes, tile.dim, KIND)
            n, letter = n + tile_count(seg), letter + tile_count(seg) + 1


@gluon.jit
def latent_attention(
    x: Tensors,
    step: Step,
    how: Scoring,
    grid: Grid,
    sizes: gl.constexpr,
    tile: gl.constexpr,
    code: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x.q.data.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    parts = [gl.allocate_shared_memory(DTYPE, [3, KEYS, width], LAYOUT) for width in (HALF, HALF, REST)]
    weights = gl.allocate_shared_memory(DTYPE, [ROWS, KEYS], LAYOUT)
    numbers = gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    k, mail = Ring(parts, barriers(2, 128), barriers(2, 2)), Ring((weights, numbers), barriers(1, 1), barriers(1, 1))
    team = Team(x, step, how, grid, k, mail, barriers(1, 1).index(0))
    enter(grid.beside, 0, sizes.chained)
    gl.warp_specialize(
        [
            (warpgroup, (team, sizes, tile, KIND, SCORER)),
            (warpgroup, (team, sizes, tile, KIND, HELPER)),
            (warpgroup, (team, sizes, tile, KIND, COPIER)),
        ],
        [4, 4],
        [176, 80],
    )
    leave(grid.beside, sizes.chained)
