"""The portable attention kernel. A program takes a tile of rows through one split of their keys.

In a packed batch the tile runs across sequence borders, so short sequences leave no tile half empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import View, items_of, row_of, tile_of
from ..batch import Batch, visible_keys
from ..branching import keep_branch
from ..chaining import release, wait
from ..eight_bit.scales import FP8_MAX, TILE, V_SIZE, header_address, ratios_address, row_scales, statistic, tile_number
from ..hooks.skipping import TILES, classify, count, lowest, sight
from ..merge import Partial
from ..pages import bounded, entries
from ..scores import Scoring, gather, pairwise, row_values, score
from ..softmax import LOG2E, finish, finite, normalized, weigh, weight
from .config import KEYS_TO_SKIP
from .tiles import Grid, Tile, check_lengths, locate, owner_of, sequence_of, stored_keys

COARSE_BLOCKS = tl.constexpr(KEYS_TO_SKIP // TILE.value)


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    key_mask: Any
    scales: Any
    """Of 8-bit copies, which then stand for q and k, and perhaps v. Otherwise None."""
    negligible: Any
    out: Any
    lse: Any
    parts: Any
    """Where split s of dense sequence b goes, as batch s * size + b, when there are several splits."""
    paging: Any
    """The page table and the page size, or None. Only `mending` brings a paged call here."""


class Rows(NamedTuple):
    """What all steps over a tile's keys need. Keys are counted as k stores them."""

    q: Any
    lo: Any
    """With `hi`, the keys that each row sees."""
    hi: Any
    k_start: Any
    """Of each row's sequence."""
    stop: Any
    """The end of this program's keys."""
    own: Any
    """The one sequence that it takes, if it takes only one."""
    per_row: Any
    """With `sight`, what the score hook and the mask hook have worked out."""
    sight: Any
    """If `Config.coarse`, a word for each row instead, with a bit for each block that it keeps."""
    scales: Any
    """In 8 bits: each row's scale and shift, and the index of `own`."""


@triton.jit
def portable_attention(
    x: Tensors, batch: Batch, how: Scoring, grid: Grid, config: tl.constexpr, code: tl.constexpr
) -> None:
    wait(config.chained)
    if grid.brief != 0:
        release(config.chained)
    if batch.unsurveyed is not None:
        check_lengths(batch, locate(tl.program_id(0), batch, grid, config))
    if config.apart and batch.owners is not None:
        spoiled = True
    else:
        spoiled = attend(x, batch, how, grid, locate(tl.program_id(0), batch, grid, config), None, config, code)
    if batch.owners is not None and spoiled:
        # A weight of 0 does not stop a NaN in a neighbour's V, so go again, one sequence at a time.
        tile = locate(tl.program_id(0), batch, grid, config)
        token = tile.first_token
        while token <= tile.last_token:
            tl.debug_barrier()
            only = owner_of(batch, tile, token)
            # The minimum is 0, but the compiler cannot tell, so the first attempt keeps no register for this one.
            again = locate(tl.program_id(0) + tl.minimum(only, 0), batch, grid, config)
            attend(x, batch, how, grid, again, only, config, code)
            token = sequence_of(batch, only).q_start + sequence_of(batch, only).rows


@triton.jit
def load_queries(q: View, tile: Tile, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    address = items_of(q, row_of(q, tile.batch, tile.token, tile.head)[:, None], dims[None, :])
    return tl.load(address, (dims < DIM)[None, :], 0.0)


@triton.jit
def load_keys(x: View, tile: Tile, at: tl.tuple, real: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """`at` is the first key, or each key's page and its place there."""
    if len(at) == 1:
        address = tile_of(x, tile.batch, at[0], tile.kv_head, tl.arange(0, real.shape[0]), dims)
    else:
        address = items_of(x, row_of(x, at[0], at[1], tile.kv_head)[:, None], dims[None, :])
    return tl.load(address, real[:, None] & (dims < DIM)[None, :], 0.0)


@triton.jit
def step(
    x: Tensors,
    batch: Batch,
    how: Scoring,
    tile: Tile,
    rows: Rows,
    state: tl.tuple,
    start: tl.tensor,
    masked: tl.tensor,
    ONLY: tl.constexpr,
    config: tl.constexpr,
    code: tl.constexpr,
) -> tl.tuple:
    """Add the tile of keys from `start` to each row's (maximum, total, sums)."""
    ROWS: tl.constexpr = config.rows
    KEYS: tl.constexpr = config.keys
    DIM: tl.constexpr = config.dim
    WIDTH: tl.constexpr = config.width
    ALIGN: tl.constexpr = config.align
    PRECISION: tl.constexpr = config.precision
    dims, key, own = tl.arange(0, WIDTH), tl.arange(0, KEYS), rows.own
    real = key < rows.stop - start
    if ONLY:
        real &= (key >= own.k_start - start) & (key < own.k_start + own.end - start)
    if x.key_mask is not None:
        real &= pairwise(x.key_mask, tile.batch, 0, 0, start + key, real) != 0
    at = (start,)  # type: Any
    if x.paging is not None:
        held = key + (start - own.k_start)
        real &= (held >= own.low) & (own.q_len > 0)
        page = entries(x.paging[0], own.k_start // batch.k_size, held // x.paging[1], real)
        at = bounded(x.paging[0], page), held % x.paging[1]
    position = key[None, :] + (start - own.k_start)
    hook = rows.per_row, gather(how, rows.per_row, position, code), position
    if x.scales is not None:
        number, within = (
            tile_number(own.k_start, rows.scales[2], x.scales.spacing, start - own.k_start),
            (start - own.k_start) % TILE,
        )
        within = tl.multiple_of(within, KEYS)
        header = header_address(x.scales, tile.kv_head, number)
        s = tl.dot(rows.q, tl.load(tile_of(x.k, number, within, tile.kv_head, key, dims)).T).to(tl.float32)
        s *= tl.load(ratios_address(x.scales, tile.kv_head, number) + within + key)[None, :]
        s = s * (rows.scales[0] * tl.abs(tl.load(header)))[:, None] + rows.scales[1][:, None]
    elif DIM <= WIDTH:
        s = tl.dot(rows.q, load_keys(x.k, tile, at, real, dims, DIM).T, input_precision=PRECISION)
    else:
        s = tl.zeros([ROWS, KEYS], tl.float32)
        for d in range(0, DIM, WIDTH):
            k = load_keys(x.k, tile, at, real, d + dims, DIM)
            s = tl.dot(load_queries(x.q, tile, d + dims, DIM), k.T, s, input_precision=PRECISION)
    if config.fp8:
        v = tl.load(
            tile_of(x.v, number, 0, tile.kv_head, tile.columns, within + key).to(tl.pointer_type(tl.float8e4nv))
        ).T
    else:
        v = load_keys(x.v, tile, at, real, tile.columns, config.v_dim)

    seen = (key[None, :] >= (rows.lo - start)[:, None]) & (key[None, :] < (rows.hi - start)[:, None])
    if batch.owners is None:
        # Rows are clamped to ones that exist, so keys alone need a bound, and a tile of them loads as one.
        column = start + key[None, :]
        exists = tl.max_constancy(start + key < batch.k_size, ALIGN)[None, :]
    else:
        column, exists = key[None, :] + (start - rows.k_start)[:, None], seen
    bias = pairwise(how.bias, tile.batch, tile.token[:, None], tile.head[:, None], column, exists)
    mask = pairwise(how.mask, tile.batch, tile.token[:, None], tile.head[:, None], column, exists)
    s = score(s, how, bias, mask, hook, code)
    if x.key_mask is not None:
        s = tl.where(real[None, :], s, code.hidden)
    if config.coarse:
        s = tl.where(rows.sight[:, None] >> (start - own.k_start) // TILE & 1 != 0, s, code.hidden)
    if masked:
        if code.mask is not None and not config.coarse:
            keep_branch(how.approximate is not None)
            seen &= code.mask(how.stages.mask, rows.sight.rows, position)
        s = tl.where(seen, s, code.hidden)
    if x.negligible is None or counts(s, state, how.unit, x.negligible):
        if config.fp8:
            state = add_fp8(s, v, tl.load(header + 1), state, how.unit)
        else:
            e, top, fade, total = weigh(s, state[0], state[1], how.unit, code.softmax)
            state = top, total, tl.dot(e.to(v.dtype), v, state[2] * fade[:, None], input_precision=PRECISION)
    return state


@triton.jit
def counts(s: tl.tensor, state: tl.tuple, unit: tl.tensor, negligible: tl.tensor) -> tl.tensor:
    """Whether any weight is at least that share of its row's total so far."""
    return tl.min((weight(tl.max(s, 1), finite(state[0]), unit) < negligible * state[1]).to(tl.int32), 0) == 0


@triton.jit
def add_fp8(s: tl.tensor, v: tl.tensor, v_scale: tl.tensor, state: tl.tuple, unit: tl.tensor) -> tl.tuple:
    """Each row's largest weight in the tile takes the top of FP8's range. The tile is summed from zero, since some
    tensor cores truncate as they add."""
    own_top = tl.max(s, 1)
    top = tl.maximum(state[0], own_top)
    # Cutting to FP8's three bits loses 4.5% on average, so the top is set that much higher: log2(448 * 1.047).
    e = tl.exp2((s - finite(own_top)[:, None]) * (unit * LOG2E) + 8.8736)
    e = (e.to(tl.int32, bitcast=True) & -(1 << 20)).to(tl.float32, bitcast=True)
    fade, gain = weight(state[0], finite(top), unit), weight(own_top, finite(top), unit) / FP8_MAX
    total = state[1] * fade + tl.sum(e, 1) * gain
    return top, total, state[2] * fade[:, None] + tl.dot(e.to(tl.float8e4nv), v) * (gain * v_scale)[:, None]


@triton.jit
def attend(
    x: Tensors,
    batch: Batch,
    how: Scoring,
    grid: Grid,
    tile: Tile,
    only: tl.tensor,
    config: tl.constexpr,
    code: tl.constexpr,
) -> tl.tensor:
    """Compute and store a tile, or `only` one sequence's rows of it. Say whether a sum was not finite."""
    ROWS: tl.constexpr = config.rows
    KEYS: tl.constexpr = config.keys
    WIDTH: tl.constexpr = config.width
    V_DIM: tl.constexpr = config.v_dim
    ALIGN: tl.constexpr = config.align
    ONLY: tl.constexpr = only is not None
    q = load_queries(x.q, tile, tl.arange(0, WIDTH), config.dim) if config.dim <= WIDTH else 0
    first, all_to = stored_keys(batch, tile, tile.first_token)
    all_from, stop = stored_keys(batch, tile, tile.last_token)
    lo, hi = stored_keys(batch, tile, tile.token)
    owner = owner_of(batch, tile, tile.token)
    index = only if ONLY else tile.batch
    seq, own = sequence_of(batch, owner), sequence_of(batch, index)
    padding = tile.token - seq.q_start >= seq.q_len
    first = first // ALIGN * ALIGN
    if (config.apart and ONLY) or x.scales is not None:
        # Key tiles count from the sequence's start, wherever in the batch that is.
        first = own.k_start + tl.maximum(first - own.k_start, 0) // KEYS * KEYS
        stop = tl.minimum(stop, own.k_start + own.end)
    if batch.owners is None:
        stop = tl.where(tile.first_token < seq.q_len, stop, first)
    share = tl.cdiv(tl.cdiv(tl.maximum(stop - first, 0), KEYS), grid.splits) * KEYS
    first += tile.split * share
    stop = tl.minimum(stop, first + share)

    # Rows of other sequences, and those past the length, act as the nearest one that is not.
    query = tl.minimum(tl.maximum(tile.token - own.q_start, 0), own.q_len - 1)[:, None]
    place = index, tile.kv_head if config.group == 1 else tile.head[:, None], query + own.offset, query
    view = 0  # type: Any
    if code.mask is not None:
        band = visible_keys(own, query)
        view = sight(how.stages, place, band[0], band[1], all_from - own.k_start, all_to - own.k_start, code)
    if config.coarse:
        block = tl.arange(0, COARSE_BLOCKS)[None, :]
        view = tl.sum(code.mask(how.stages.mask, view.rows, block * TILE).to(tl.int32) << block, 1)
    scales = 0  # type: Any
    if x.scales is not None:
        scales = row_scales(x.scales, tile.batch, tile.head, tile.token, ~padding) + (index,)
    rows = Rows(q, lo, hi, seq.k_start, stop, own, row_values(how, place, code), view, scales)
    state = (
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, tile.columns.shape[0]], tl.float32),
    )
    if code.mask is None or config.coarse:
        for start in range(first, stop, KEYS):
            masked = (start < all_from) | (start + KEYS > all_to)
            state = step(x, batch, how, tile, rows, state, start, masked, ONLY, config, code)
    else:
        for chunk in range(first, stop, TILES * KEYS):
            shown, partial = classify(how.stages, view, chunk - own.k_start, stop - own.k_start, KEYS, code)
            for _ in range(count(shown)):
                masked = shown & -shown & partial != 0
                state = step(x, batch, how, tile, rows, state, chunk + lowest(shown) * KEYS, masked, ONLY, config, code)
                shown &= shown - 1
    release(config.chained)
    top, total, sums = state
    if config.fp8:
        sums *= tl.load(statistic(x.scales, index, tile.kv_head, V_SIZE) + tile.columns)[None, :]

    wanted = tile.exists if only is None else tile.exists & (owner == only)
    reference, total = tl.where(padding, float("-inf"), top * how.unit), tl.where(padding, 0.0, total)
    if grid.splits > 1:
        store(x.parts, tile, tile.split * batch.size + tile.batch, wanted, sums, reference, total, V_DIM)
    else:
        factor, lse = finish(reference, total, how.sinks, tile.head, code.softmax)
        store(Partial(x.out, x.lse, None), tile, tile.batch, wanted, normalized(sums, factor), lse, total, V_DIM)
    return tl.max(tl.where(tl.abs(tl.sum(sums, 1)) < float("inf"), 0, 1)) != 0


@triton.jit
def store(
    part: Partial,
    tile: Tile,
    batch: tl.tensor,
    wanted: tl.tensor,
    sums: tl.tensor,
    reference: tl.tensor,
    total: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    address = items_of(part.sums, row_of(part.sums, batch, tile.token, tile.head)[:, None], tile.columns[None, :])
    tl.store(address, sums, wanted[:, None] & (tile.columns < V_DIM)[None, :])
    if part.reference is not None:
        tl.store(row_of(part.reference, batch, tile.token, tile.head), reference, wanted)
    if part.total is not None:
        tl.store(row_of(part.total, batch, tile.token, tile.head), total, wanted)
