"""The portable paged kernel. A program takes one share of a line of jobs, for one KV head."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import View, items_of, row_of, touch
from ..branching import keep_branch
from ..chaining import enter, leave
from ..hooks.skipping import TILES, classify, count, lowest, sight
from ..pages import columns, key_rows, load_part, pages_of, prefetch
from ..scores import Scoring, gather, key_scale, row_values
from ..softmax import weigh
from .config import PROBES
from .jobs import NARROW, WIDE, Segment, Step, cdiv, segment, tally
from .keys import Keys, hooked_keys
from .rows import Rows, Tensors, band_of, emit, place_of, real_keys, rows_of, scored, seen_by_all, visible

PROBED = tl.constexpr(PROBES)
SLICE = tl.constexpr(64)


class Grid(NamedTuple):
    lanes: Any
    beside: Any
    """1 if the launch before it is another of this step's attention kernels, which it need not wait for."""
    early: Any
    """1 if it is the call's first launch, so that its metadata is likely to be there before it has waited."""


class Held(NamedTuple):
    """What all of a segment's tiles of keys need."""

    rows: Any
    q: Any
    shrink: Any
    """With `gain`, a factor for each row of q and one for its scores. Each is a tuple, which may be empty."""
    gain: Any
    first_column: Any
    per_row: Any
    """With `sight`, what the score hook and the mask hook have worked out."""
    sight: Any


class State(NamedTuple):
    top: Any
    total: Any
    sums: Any
    ahead: Any
    """From `look_ahead`."""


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
    x: Tensors,
    step: Step,
    how: Scoring,
    grid: Grid,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
    KIND: tl.constexpr,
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
            attend(x, step, how, seg, rows, first_column, sizes, tile, code, KIND)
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
    if len(shrink) > 0:
        pieces = [(piece.to(tl.float32) * shrink[0][:, None]).to(tl.float16) for piece in pieces]
    return pieces


@triton.jit
def product(q: tl.tuple, k: tl.tuple, s: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(len(k)):
        s = tl.dot(q[i], k[i].T, s, input_precision=PRECISION)
    return s


@triton.jit
def key_part(
    x: Tensors,
    how: Scoring,
    seg: Segment,
    keys: Keys,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
) -> tl.tuple:
    if code.key is None:
        return load_part(x.k, keys.rows, keys.real, first, WIDTH, tile.dim, tile)
    else:
        k = hooked_keys(x.k, x.k_scale, how.stages, seg.index, keys, first + tl.arange(0, WIDTH), tile, code)
        return [piece.to(x.q.data.dtype.element_ty) for piece in k]


@triton.jit
def take_tile(
    x: Tensors,
    step: Step,
    how: Scoring,
    seg: Segment,
    held: Held,
    state: State,
    starts: tl.tuple,
    masked: tl.tensor,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
    KIND: tl.constexpr,
) -> State:
    """`starts` has the first key of this tile, and that of the next."""
    ROWS: tl.constexpr = tile.rows
    KEYS: tl.constexpr = tile.keys
    PAGE: tl.constexpr = sizes.page_size
    PARTS: tl.constexpr = len(tile.parts)
    PRECISION: tl.constexpr = tile.precision
    rows, key = held.rows, starts[0] + tl.arange(0, KEYS)
    real = real_keys(seg, key)
    # Loads return in order, so after the copies these would hold the next copies back until they had landed.
    ahead = look_ahead(step, how, seg, held.per_row, starts[1], sizes, tile, code)
    keys = Keys(key, key_rows(x.k, step.table, state.ahead[0], key, rows.kv_head, PAGE), real, rows.kv_head)
    s = tl.zeros([ROWS, KEYS], tl.float32)
    if PARTS == 0:
        for first in range(0, tile.dim, SLICE):
            pieces = key_part(x, how, seg, keys, first, SLICE, tile, code)
            s = product(operands(x.q, rows, held.shrink, first, SLICE, tile), pieces, s, PRECISION)
    else:
        k = key_part(x, how, seg, keys, 0, tile.parts[0], tile, code)
        if PARTS > 1 and not tile.halves:
            s = product(held.q, k + key_part(x, how, seg, keys, tile.parts[0], tile.parts[1], tile, code), s, PRECISION)
        else:
            s = product(held.q, k, s, PRECISION)
    if tile.latent:
        v = k
    else:
        at = key_rows(x.v, step.table, state.ahead[0], key, rows.kv_head, PAGE)
        v = load_part(x.v, at, real, held.first_column, tile.v_width, tile.v_dim, tile)

    if len(held.gain) > 0:
        s *= held.gain[0][:, None]
    s = scored(s, how, seg, rows, key, (held.per_row, state.ahead[1], key[None, :]), code)
    if (KIND != WIDE and code.mask is None) or masked:
        keep_branch((KIND == WIDE or code.mask is not None) and sizes.chained)
        seen = visible(x, step, seg, rows, key)
        if code.mask is not None:
            seen &= code.mask(how.stages.mask, held.sight.rows, key[None, :])
        s = tl.where(seen, s, code.hidden)
    e, top, fade, total = weigh(s, state.top, state.total, how.unit, code.softmax)
    weights, sums = e.to(v[0].dtype), ()  # type: Any, Any
    for i in tl.static_range(len(v)):
        sums += (tl.dot(weights, v[i], state.sums[i] * fade[:, None], input_precision=PRECISION),)
    return State(top, total, sums, ahead)


@triton.jit
def look_ahead(
    step: Step,
    how: Scoring,
    seg: Segment,
    values: tl.tuple,
    start: tl.tensor,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
) -> tl.tuple:
    """A tile's page ids, and what the score hook reads for it. They come a step early, so that no copy waits."""
    KEYS: tl.constexpr = tile.keys
    key = start + tl.arange(0, KEYS)
    return pages_of(step.table, seg.index, key, seg.stop, sizes.page_size), gather(how, values, key[None, :], code)


@triton.jit
def attend(
    x: Tensors,
    step: Step,
    how: Scoring,
    seg: Segment,
    rows: Rows,
    first_column: tl.tensor,
    sizes: tl.constexpr,
    tile: tl.constexpr,
    code: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = tile.rows
    KEYS: tl.constexpr = tile.keys
    PARTS: tl.constexpr = len(tile.parts)
    place = place_of(step, seg, rows, sizes, KIND) if code.placed else 0
    values = row_values(how, place, code)
    ahead = look_ahead(step, how, seg, values, seg.start, sizes, tile, code)
    q, shrink, gain = (), (), ()  # type: Any, Any, Any
    if tile.fp8 is not None and code.key is None and x.q.data.dtype.element_ty == tl.bfloat16:
        found = range_of(x.q, rows, tile.dim)
        shrink, gain = (found[0],), (found[1],)
    if PARTS > 0:
        q = operands(x.q, rows, shrink, 0, tile.parts[0], tile)
    if PARTS > 1:
        q += operands(x.q, rows, shrink, tile.parts[0], tile.parts[1], tile)
    if how.k_scale is not None:
        gain = (key_scale(how, rows.kv_head) * (gain[0] if len(gain) > 0 else tl.full([ROWS], 1.0, tl.float32)),)
    if how.sinks is not None and sizes.chained:
        touch(how.sinks.data + rows.head * how.sinks.stride)
    all_from, all_to = seen_by_all(step, seg, sizes, KIND)
    view = 0
    if code.mask is not None:
        lo, hi = band_of(seg, rows)
        view = sight(how.stages, place, lo, hi, all_from, all_to, code)
    held = Held(rows, q, shrink, gain, first_column, values, view)

    v_columns = columns(first_column, tile.v_width, tile)
    sums = [tl.zeros([ROWS, piece.shape[0]], tl.float32) for piece in v_columns]
    state = State(tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32), sums, ahead)
    if code.mask is None:
        shift = seg.start % KEYS if sizes.floating and KIND != WIDE else 0
        for block in range(seg.start // KEYS, cdiv(tl.maximum(seg.stop - shift, 0), KEYS)):
            start = block * KEYS + shift
            masked = (start < all_from) | (start + KEYS > all_to)
            state = take_tile(x, step, how, seg, held, state, (start, start + KEYS), masked, sizes, tile, code, KIND)
    else:
        for chunk in range(seg.start // KEYS, cdiv(tl.maximum(seg.stop, 0), KEYS), TILES):
            shown, partial = classify(how.stages, view, chunk * KEYS, seg.stop, KEYS, code)
            ahead = look_ahead(step, how, seg, values, (chunk + lowest(shown)) * KEYS, sizes, tile, code)
            state = State(state.top, state.total, state.sums, ahead)
            for _ in range(count(shown)):
                masked, rest = shown & -shown & partial != 0, shown & shown - 1
                starts = (chunk + lowest(shown)) * KEYS, (chunk + lowest(rest)) * KEYS
                state = take_tile(x, step, how, seg, held, state, starts, masked, sizes, tile, code, KIND)
                shown = rest
    for i in tl.static_range(len(v_columns)):
        emit(x, how, seg, rows, (state.top, state.total, state.sums[i]), v_columns[i], tile.v_dim, code.softmax)
