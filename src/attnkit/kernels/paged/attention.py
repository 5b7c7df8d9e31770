"""The portable paged kernel. A program takes one share of a line of jobs, for one KV head."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import View, items_of, row_of
from ..chaining import enter, leave
from ..scores import Scoring, key_scale
from ..softmax import online
from .config import PROBES
from .jobs import NARROW, WIDE, Segment, Step, cdiv, segment, tally
from .pages import columns, key_rows, load_part, pages_of, prefetch
from .rows import Rows, Tensors, emit, hidden, real_keys, rows_of, scored, seen_by_all

PROBED = tl.constexpr(PROBES)
SLICE = tl.constexpr(64)


class Grid(NamedTuple):
    lanes: Any
    beside: Any
    """1 if the launch before it is another of this step's attention kernels, which it need not wait for."""
    early: Any
    """1 if it is the call's first launch, so that its metadata is likely to be there before it has waited."""


@triton.jit
def lane_of(grid: Grid, sizes: tl.constexpr, tile: tl.constexpr, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's KV head, its first row of a tile and its first column of V."""
    V_PARTS: tl.constexpr = (tile.v_dim + tile.v_width - 1) // tile.v_width
    ROW_PARTS: tl.constexpr = 1 if KIND == WIDE else sizes.narrow_rows // tile.rows
    lane = tl.program_id(0) % grid.lanes
    return lane // V_PARTS // ROW_PARTS, lane // V_PARTS % ROW_PARTS * tile.rows, lane % V_PARTS * tile.v_width


@triton.jit
def warm(x: Tensors, step: Step, grid: Grid, kv_head: tl.tensor, sizes: tl.constexpr, tile: tl.constexpr) -> None:
    """While the kernel before this one ends, bring the metadata and the first keys into L2.

    That kernel may still be writing them, so this is a guess, and it is safe whatever they hold.
    """
    probes = tl.arange(0, PROBED)
    tallied = tally(step, probes, sizes, NARROW)
    position = tl.program_id(0) // grid.lanes * tallied[2]
    seg, _ = segment(step, probes, tallied, position, sizes, NARROW)
    key, stop = seg.start + tl.arange(0, 2 * tile.keys), tl.minimum(seg.stop, step.key_size)
    real = (position < tallied[1]) & (key >= seg.first) & (key < stop)
    page = pages_of(step.table, seg.index, key, stop, sizes.page_size)
    prefetch(x.k, key_rows(x.k, step.table, page, key, kv_head, sizes.page_size), real, tile.dim)
    if not tile.latent:
        prefetch(x.v, key_rows(x.v, step.table, page, key, kv_head, sizes.page_size), real, tile.v_dim)


@triton.jit
def paged_attention(
    x: Tensors, step: Step, how: Scoring, grid: Grid, sizes: tl.constexpr, tile: tl.constexpr, KIND: tl.constexpr
) -> None:
    kv_head, first_row, first_column = lane_of(grid, sizes, tile, KIND)
    probes = tl.arange(0, PROBED)
    if sizes.chained and KIND != WIDE and grid.early != 0:
        warm(x, step, grid, kv_head, sizes, tile)
    enter(grid.beside, grid.early, sizes.chained)
    tallied = tally(step, probes, sizes, KIND)
    position = tl.program_id(0) // grid.lanes * tallied[2]
    while position < tallied[1]:
        seg, position = segment(step, probes, tallied, position, sizes, KIND)
        if seg.real:
            rows = rows_of(step, seg, kv_head, first_row + tl.arange(0, tile.rows), sizes, KIND)
            attend(x, step, how, seg, rows, kv_head, first_column, sizes, tile, KIND)
    leave(grid.beside, sizes.chained)


@triton.jit
def load_queries(q: View, rows: Rows, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    address = items_of(q, row_of(q, 0, rows.token, rows.head)[:, None], dims[None, :])
    return tl.load(address, (dims < DIM)[None, :], 0.0)


@triton.jit
def range_of(q: View, rows: Rows, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A power of two that brings each row of q well within float16, in which it meets FP8 keys, and its inverse."""
    WIDTH: tl.constexpr = SLICE if DIM > 256 else 256 if DIM > 128 else 128
    top = tl.zeros([rows.token.shape[0], WIDTH], tl.float32)
    for first in range(0, DIM, WIDTH):
        top = tl.maximum(top, tl.abs(load_queries(q, rows, first + tl.arange(0, WIDTH), DIM).to(tl.float32)))
    exponent = tl.minimum(tl.maximum(tl.max(top, 1).to(tl.int32, bitcast=True) >> 23, 15), 254)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def operands(q: View, rows: Rows, shrink: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, tile: tl.constexpr) -> Any:
    """q's pieces, to match those of `load_part`."""
    pieces = [load_queries(q, rows, dims, tile.dim) for dims in columns(first, WIDTH, tile)]
    if shrink is not None:
        pieces = [(piece.to(tl.float32) * shrink[:, None]).to(tl.float16) for piece in pieces]
    return pieces


@triton.jit
def keep_branch(WANTED: tl.constexpr) -> None:
    """Stops the compiler from masking every tile and selecting afterwards."""
    if WANTED:
        tl.inline_asm_elementwise("// rare $0", "=r", [], tl.int32, False, 1)


@triton.jit
def product(q: tl.tuple, k: tl.tuple, s: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(len(k)):
        s = tl.dot(q[i], k[i].T, s, input_precision=PRECISION)
    return s


@triton.jit
def attend(
    x: Tensors,
    step: Step,
    how: Scoring,
    seg: Segment,
    rows: Rows,
    kv_head: tl.tensor,
    first_column: tl.tensor,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = tile.rows
    KEYS: tl.constexpr = tile.keys
    PAGE: tl.constexpr = sizes.page_size
    PARTS: tl.constexpr = len(tile.parts)
    PRECISION: tl.constexpr = tile.precision
    keys = tl.arange(0, KEYS)
    # Page ids are read a step ahead, so that the copies of K and V wait for nothing.
    page = pages_of(step.table, seg.index, seg.start + keys, seg.stop, PAGE)
    shrink, gain = None, None
    if tile.fp8 is not None and x.q.data.dtype.element_ty == tl.bfloat16:
        shrink, gain = range_of(x.q, rows, tile.dim)
    if PARTS > 0:
        q = operands(x.q, rows, shrink, 0, tile.parts[0], tile)
    if PARTS > 1:
        q += operands(x.q, rows, shrink, tile.parts[0], tile.parts[1], tile)
    if how.k_scale is not None:
        gain = key_scale(how, kv_head) * (tl.full([ROWS], 1.0, tl.float32) if gain is None else gain)
    all_from, all_to = seen_by_all(step, seg, sizes, KIND)

    v_columns = columns(first_column, tile.v_width, tile)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = [tl.zeros([ROWS, piece.shape[0]], tl.float32) for piece in v_columns]
    for block in range(seg.start // KEYS, cdiv(tl.maximum(seg.stop, 0), KEYS)):
        start = block * KEYS
        key = start + keys
        real = real_keys(seg, key)
        # Loads return in order, so after the copies this one would hold the next copies back until they had landed.
        following = pages_of(step.table, seg.index, key + KEYS, seg.stop, PAGE)
        at = key_rows(x.k, step.table, page, key, kv_head, PAGE)
        s = tl.zeros([ROWS, KEYS], tl.float32)
        if PARTS == 0:
            for first in range(0, tile.dim, SLICE):
                pieces = load_part(x.k, at, real, first, SLICE, tile.dim, tile)
                s = product(operands(x.q, rows, shrink, first, SLICE, tile), pieces, s, PRECISION)
        else:
            k = load_part(x.k, at, real, 0, tile.parts[0], tile.dim, tile)
            if PARTS > 1:
                s = product(q, k + load_part(x.k, at, real, tile.parts[0], tile.parts[1], tile.dim, tile), s, PRECISION)
            else:
                s = product(q, k, s, PRECISION)
        if tile.latent:
            v = k
        else:
            at = key_rows(x.v, step.table, page, key, kv_head, PAGE)
            v = load_part(x.v, at, real, first_column, tile.v_width, tile.v_dim, tile)
        page = following

        if gain is not None:
            s *= gain[:, None]
        s = scored(s, how, seg, rows, key)
        if KIND != WIDE or (start < all_from) | (start + KEYS > all_to):
            keep_branch(KIND == WIDE and sizes.chained)
            s = hidden(s, x, step, seg, rows, key)
        e, top, fade = online(s, top, how.unit)
        total = total * fade + tl.sum(e, 1)
        weights, added = e.to(v[0].dtype), ()  # type: Any, Any
        for i in tl.static_range(len(v)):
            added += (tl.dot(weights, v[i], sums[i] * fade[:, None], input_precision=PRECISION),)
        sums = added
    for i in tl.static_range(len(sums)):
        emit(x, how, seg, rows, (top, total, sums[i]), v_columns[i], tile.v_dim)
