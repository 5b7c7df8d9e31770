"""The portable attention kernel. A program takes a tile of rows through one split of their keys.

In a packed batch the tile runs across sequence borders, so short sequences leave no tile half empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import View, items_of, row_of, tile_of
from ..batch import Batch, sequence, visible_keys
from ..branching import keep_branch
from ..hooks.skipping import TILES, classify, count, lowest, sight
from ..scores import Scoring, gather, pairwise, row_values, score
from ..softmax import finish, normalized, weigh
from .merge import Part


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    key_mask: Any
    out: Any
    lse: Any
    parts: Any
    """Where split s of dense sequence b goes, as batch s * size + b, when there are several splits."""


class Grid(NamedTuple):
    kv_heads: Any
    splits: Any
    tiles: Any


class Tile(NamedTuple):
    """A program's part of the work."""

    batch: Any
    kv_head: Any
    split: Any
    columns: Any
    """The part of V's dim that it computes."""
    first_token: Any
    last_token: Any
    token: Any
    head: Any
    exists: Any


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


@triton.jit
def portable_attention(
    x: Tensors, batch: Batch, how: Scoring, grid: Grid, config: tl.constexpr, code: tl.constexpr
) -> None:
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
            token = sequence(batch, only).q_start + sequence(batch, only).rows


@triton.jit
def locate(program: tl.tensor, batch: Batch, grid: Grid, config: tl.constexpr) -> Tile:
    ROWS: tl.constexpr = config.rows
    GROUP: tl.constexpr = config.group
    V_WIDTH: tl.constexpr = config.v_width
    V_PARTS: tl.constexpr = (config.v_dim + V_WIDTH - 1) // V_WIDTH
    rest, columns = program // V_PARTS, program % V_PARTS * V_WIDTH + tl.arange(0, V_WIDTH)
    rest, kv_head = rest // grid.kv_heads, rest % grid.kv_heads
    rest, split = rest // grid.splits, rest % grid.splits
    # Last rows first: when causal they take longest.
    index, first = rest // grid.tiles, (grid.tiles - 1 - rest % grid.tiles) * ROWS
    row = first + tl.arange(0, ROWS)
    last_token = tl.minimum((first + ROWS - 1) // GROUP, batch.q_size - 1)
    token, head = tl.minimum(row // GROUP, last_token), kv_head * GROUP + row % GROUP
    return Tile(index, kv_head, split, columns, first // GROUP, last_token, token, head, row // GROUP <= last_token)


@triton.jit
def owner_of(batch: Batch, tile: Tile, token: tl.tensor) -> tl.tensor:
    return tile.batch if batch.owners is None else tl.load(batch.owners + token)


@triton.jit
def stored_keys(batch: Batch, tile: Tile, token: tl.tensor) -> tuple[tl.tensor, ...]:
    """The keys [lo, hi) of a token, counted as k stores them, so that neither bound falls from token to token."""
    seq = sequence(batch, owner_of(batch, tile, token))
    lo, hi = visible_keys(seq, token - seq.q_start)
    return seq.k_start + tl.minimum(lo, seq.end), seq.k_start + tl.maximum(hi, 0)


@triton.jit
def load_queries(q: View, tile: Tile, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    address = items_of(q, row_of(q, tile.batch, tile.token, tile.head)[:, None], dims[None, :])
    return tl.load(address, (dims < DIM)[None, :], 0.0)


@triton.jit
def load_keys(x: View, tile: Tile, start: tl.tensor, real: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    address = tile_of(x, tile.batch, start, tile.kv_head, tl.arange(0, real.shape[0]), dims)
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
    position = key[None, :] + (start - own.k_start)
    hook = rows.per_row, gather(how, rows.per_row, position, code), position
    if DIM <= WIDTH:
        s = tl.dot(rows.q, load_keys(x.k, tile, start, real, dims, DIM).T, input_precision=PRECISION)
    else:
        s = tl.zeros([ROWS, KEYS], tl.float32)
        for d in range(0, DIM, WIDTH):
            k = load_keys(x.k, tile, start, real, d + dims, DIM)
            s = tl.dot(load_queries(x.q, tile, d + dims, DIM), k.T, s, input_precision=PRECISION)
    v = load_keys(x.v, tile, start, real, tile.columns, config.v_dim)

    seen = (key[None, :] >= (rows.lo - start)[:, None]) & (key[None, :] < (rows.hi - start)[:, None])
    if batch.owners is None:
        # Rows are clamped to ones that exist, so keys alone need a bound, and a tile of them loads as one.
        within = start + key[None, :]
        exists = tl.max_constancy(start + key < batch.k_size, ALIGN)[None, :]
    else:
        within, exists = key[None, :] + (start - rows.k_start)[:, None], seen
    bias = pairwise(how.bias, tile.batch, tile.token[:, None], tile.head[:, None], within, exists)
    mask = pairwise(how.mask, tile.batch, tile.token[:, None], tile.head[:, None], within, exists)
    s = score(s, how, bias, mask, hook, code)
    if x.key_mask is not None:
        s = tl.where(real[None, :], s, code.hidden)
    if masked:
        if code.mask is not None:
            keep_branch(how.approximate is not None)
            seen &= code.mask(how.stages.mask, rows.sight.rows, position)
        s = tl.where(seen, s, code.hidden)
    e, top, fade, total = weigh(s, state[0], state[1], how.unit, code.softmax)
    return top, total, tl.dot(e.to(v.dtype), v, state[2] * fade[:, None], input_precision=PRECISION)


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
    seq, own = sequence(batch, owner), sequence(batch, index)
    padding = tile.token - seq.q_start >= seq.q_len
    first = first // ALIGN * ALIGN
    if config.apart and ONLY:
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
    place = index, tile.kv_head if config.group == 1 else tile.head[:, None], query + own.offset
    view = 0
    if code.mask is not None:
        band = visible_keys(own, query)
        view = sight(how.stages, place, band[0], band[1], all_from - own.k_start, all_to - own.k_start, code)
    rows = Rows(q, lo, hi, seq.k_start, stop, own, row_values(how, place, code), view)
    state = (
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, tile.columns.shape[0]], tl.float32),
    )
    if code.mask is None:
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
    top, total, sums = state

    wanted = tile.exists if only is None else tile.exists & (owner == only)
    reference, total = tl.where(padding, float("-inf"), top * how.unit), tl.where(padding, 0.0, total)
    if grid.splits > 1:
        store(x.parts, tile, tile.split * batch.size + tile.batch, wanted, sums, reference, total, V_DIM)
    else:
        factor, lse = finish(reference, total, how.sinks, tile.head, code.softmax)
        store(Part(x.out, x.lse, None), tile, tile.batch, wanted, normalized(sums, factor), lse, total, V_DIM)
    return tl.max(tl.where(tl.abs(tl.sum(sums, 1)) < float("inf"), 0, 1)) != 0


@triton.jit
def store(
    part: Part,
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
