"""MLA over a paged cache: the portable kernel's jobs, on tiles that fill a processor.

A tile's sums, 64 x 512 in float32, are half of all registers, so two warpgroups take half of V's columns each. They
also score half of the keys each, and meet through the weights in shared memory. K is copied once and serves as V.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..addressing import row_of
from ..chaining import enter, leave
from ..paged.attention import PROBED, Grid, lane_of
from ..paged.jobs import Segment, Step, segment, tally
from ..paged.pages import key_rows, pages_of
from ..paged.rows import Tensors, emit, hidden, rows_of, scored, seen_by_all
from ..scores import Scoring
from ..softmax import online
from .pipeline import barrier, gather_load

ROWS, KEYS, LATENT, REST = map(gl.constexpr, (64, 64, 512, 64))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))


class Buffers(NamedTuple):
    latent: Any
    """Two tiles of keys, then q."""
    rest: Any
    weights: Any


@gluon.jit
def copy(buffers: Buffers, slot: gl.tensor, rows: gl.tensor, real: gl.tensor, DIM: gl.constexpr) -> None:
    """Start copying the rows at these addresses. What is not real becomes 0."""
    latent = gl.arange(0, LATENT, gl.SliceLayout(0, COPIES))[None, :]
    rest = LATENT + gl.arange(0, REST, gl.SliceLayout(0, COPIES))[None, :]
    gather_load(buffers.latent.index(slot), rows[:, None] + latent, real[:, None])
    gather_load(buffers.rest.index(slot), rows[:, None] + rest, real[:, None] & (rest < DIM))
    async_copy.commit_group()


@gluon.jit
def attend(
    x: Tensors,
    step: Step,
    how: Scoring,
    seg: Segment,
    lane: gl.tuple,
    buffers: Buffers,
    sizes: gl.constexpr,
    DIM: gl.constexpr,
    KIND: gl.constexpr,
) -> None:
    PAGE: gl.constexpr = sizes.page_size
    kv_head, first_row, _ = lane
    copied = gl.arange(0, KEYS, gl.SliceLayout(1, COPIES))
    key = seg.start + copied
    page = pages_of(step.table, seg.index, key, seg.stop, PAGE)
    queries = rows_of(step, seg, kv_head, first_row + copied, sizes, KIND)
    barrier()
    copy(buffers, 2, row_of(x.q, 0, queries.token, queries.head), queries.exists, DIM)
    copy(buffers, 0, key_rows(x.k, step.table, page, key, kv_head, PAGE), key < seg.stop, DIM)
    page = pages_of(step.table, seg.index, key + KEYS, seg.stop, PAGE)

    rows = rows_of(step, seg, kv_head, first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), sizes, KIND)
    all_from, all_to = seen_by_all(step, seg, sizes, KIND)
    top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    totals, sums = gl.zeros([ROWS, KEYS], gl.float32, SCORES), gl.zeros([ROWS, LATENT], gl.float32, SUMS)
    slot = 0
    for start in range(seg.start, seg.stop, KEYS):
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        k = buffers.latent.index(slot)
        s = warpgroup_mma(buffers.latent.index(2), k.permute((1, 0)), gl.zeros_like(totals), use_acc=False, is_async=True)
        s = warpgroup_mma(buffers.rest.index(2), buffers.rest.index(slot).permute((1, 0)), s, is_async=True)
        key = start + KEYS + copied
        copy(buffers, 1 - slot, key_rows(x.k, step.table, page, key, kv_head, PAGE), key < seg.stop, DIM)
        page = pages_of(step.table, seg.index, key + KEYS, seg.stop, PAGE)

        scored_keys = start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
        s = scored(warpgroup_mma_wait(0, deps=[s]), how, seg, rows, scored_keys)
        if (start < all_from) | (start + KEYS > all_to):
            s = hidden(s, x, step, seg, rows, scored_keys)
        e, top, fade = online(s, top, how.unit)
        buffers.weights.store(e.to(k.dtype))
        fence_async_shared()
        totals = totals * fade[:, None] + e
        sums *= gl.convert_layout(fade, gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]
        barrier()
        sums = warpgroup_mma(buffers.weights, k, sums)
        slot = 1 - slot
    async_copy.wait_group(0)

    WIDE_ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    state = gl.convert_layout(top, WIDE_ROWS), gl.convert_layout(gl.sum(totals, 1), WIDE_ROWS), sums
    results = rows_of(step, seg, kv_head, first_row + gl.arange(0, ROWS, WIDE_ROWS), sizes, KIND)
    emit(x, how, seg, results, kv_head, state, gl.arange(0, LATENT, gl.SliceLayout(0, SUMS)), LATENT)


@gluon.jit
def latent_attention(
    x: Tensors, step: Step, how: Scoring, grid: Grid, sizes: gl.constexpr, tile: gl.constexpr, KIND: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = x.q.data.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    buffers = Buffers(
        gl.allocate_shared_memory(DTYPE, [3, KEYS, LATENT], LAYOUT),
        gl.allocate_shared_memory(DTYPE, [3, KEYS, REST], LAYOUT),
        gl.allocate_shared_memory(DTYPE, [ROWS, KEYS], LAYOUT),
    )
    enter(grid.beside, sizes.chained)
    probes = gl.arange(0, PROBED, gl.BlockedLayout([1], [32], [8], [0]))
    tallied = tally(step, probes, sizes, KIND)
    position = gl.program_id(0) // grid.lanes * tallied[2]
    while position < tallied[1]:
        seg, position = segment(step, probes, tallied, position, sizes, KIND)
        if seg.real:
            attend(x, step, how, seg, lane_of(grid, sizes, tile, KIND), buffers, sizes, tile.dim, KIND)
    leave(grid.beside, sizes.chained)
