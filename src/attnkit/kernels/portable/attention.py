"""The portable attention kernel. A program takes a tile of rows through one split of their keys.

In a packed batch the tile runs across sequence borders, so short sequences leave no tile half empty.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import View, items_of, row_of
from ..batch import Batch, sequence, visible_keys
from ..scores import Scoring, pairwise, score
from ..softmax import finish, normalized, online
from .merge import Part

NOWHERE = tl.constexpr(1 << 30)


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
    """A program's rows. Keys are counted as k stores them."""

    batch: Any
    kv_head: Any
    split: Any
    columns: Any
    """The part of V's dim that it computes."""
    token: Any
    head: Any
    k_start: Any
    lo: Any
    hi: Any
    """Each row sees keys [lo, hi). A row that sees none has (NOWHERE, 0)."""


@triton.jit
def portable_attention(x: Tensors, batch: Batch, how: Scoring, grid: Grid, config: tl.constexpr) -> None:
    ROWS: tl.constexpr = config.rows
    V_WIDTH: tl.constexpr = config.v_width
    V_PARTS: tl.constexpr = (config.v_dim + V_WIDTH - 1) // V_WIDTH
    rest = tl.program_id(0)
    rest, columns = rest // V_PARTS, rest % V_PARTS * V_WIDTH + tl.arange(0, V_WIDTH)
    rest, kv_head = rest // grid.kv_heads, rest % grid.kv_heads
    rest, split = rest // grid.splits, rest % grid.splits
    # Last rows first: when causal they take longest.
    index, row = rest // grid.tiles, (grid.tiles - 1 - rest % grid.tiles) * ROWS + tl.arange(0, ROWS)
    exists = row // config.group < batch.q_size
    token, head = tl.minimum(row // config.group, batch.q_size - 1), kv_head * config.group + row % config.group

    owner = index if batch.owners is None else tl.load(batch.owners + token)
    seq = sequence(batch, owner)
    lo, hi = visible_keys(seq, token - seq.q_start)
    sees = (token - seq.q_start < seq.q_len) & (lo < hi)
    lo, hi = tl.where(sees, seq.k_start + lo, NOWHERE), tl.where(sees, seq.k_start + hi, 0)
    tile = Tile(index, kv_head, split, columns, token, head, seq.k_start + token * 0, lo, hi)

    spoiled = attend(x, batch, how, grid, tile, exists, config, False)
    if batch.owners is not None and spoiled:
        # A weight of 0 does not stop a NaN in a neighbour's V, so go again, one sequence at a time.
        current = tl.min(owner)
        while current < NOWHERE:
            tl.debug_barrier()
            attend(x, batch, how, grid, tile, exists & (owner == current), config, True)
            current = tl.min(tl.where(owner > current, owner, NOWHERE))


@triton.jit
def load_rows(
    x: View, tile: Tile, token: tl.tensor, head: tl.tensor, real: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    address = items_of(x, row_of(x, tile.batch, token, head)[:, None], columns[None, :])
    return tl.load(address, real[:, None] & (columns < DIM)[None, :], 0.0)


@triton.jit
def attend(
    x: Tensors,
    batch: Batch,
    how: Scoring,
    grid: Grid,
    tile: Tile,
    wanted: tl.tensor,
    config: tl.constexpr,
    ISOLATED: tl.constexpr,
) -> tl.tensor:
    """Compute and store the `wanted` rows, and say whether a sum was not finite. ISOLATED reads only their keys."""
    KEYS: tl.constexpr = config.keys
    DIM: tl.constexpr = config.dim
    WIDTH: tl.constexpr = config.width
    V_DIM: tl.constexpr = config.v_dim
    PRECISION: tl.constexpr = config.precision
    stop = tl.max(tile.hi)
    first = tl.minimum(tl.min(tile.lo), stop)
    share = tl.cdiv(tl.cdiv(stop - first, KEYS), grid.splits) * KEYS
    first += tile.split * share
    stop = tl.minimum(stop, first + share)
    all_from, all_to = tl.max(tile.lo), tl.min(tile.hi)
    if ISOLATED:
        own_from, own_to = tl.min(tl.where(wanted, tile.lo, NOWHERE)), tl.max(tl.where(wanted, tile.hi, 0))

    dims = tl.arange(0, WIDTH)
    if DIM <= WIDTH:
        q = load_rows(x.q, tile, tile.token, tile.head, wanted, dims, DIM)
    top = tl.full(tile.lo.shape, float("-inf"), tl.float32)
    total = tl.zeros(tile.lo.shape, tl.float32)
    sums = tl.zeros([tile.lo.shape[0], tile.columns.shape[0]], tl.float32)
    for start in tl.range(first, stop, KEYS, num_stages=1 if ISOLATED else None):
        key = start + tl.arange(0, KEYS)
        real = key < stop
        if ISOLATED:
            real &= (key >= own_from) & (key < own_to)
        if x.key_mask is not None:
            real &= pairwise(x.key_mask, tile.batch, tile.batch * 0, tile.batch * 0, key, real) != 0
        if DIM <= WIDTH:
            s = tl.dot(q, load_rows(x.k, tile, key, tile.kv_head, real, dims, DIM).T, input_precision=PRECISION)
        else:
            s = tl.zeros([tile.lo.shape[0], KEYS], tl.float32)
            for d in range(0, DIM, WIDTH):
                q_slice = load_rows(x.q, tile, tile.token, tile.head, wanted, d + dims, DIM)
                k_slice = load_rows(x.k, tile, key, tile.kv_head, real, d + dims, DIM)
                s = tl.dot(q_slice, k_slice.T, s, input_precision=PRECISION)
        v = load_rows(x.v, tile, key, tile.kv_head, real, tile.columns, V_DIM)

        seen = (key[None, :] >= tile.lo[:, None]) & (key[None, :] < tile.hi[:, None])
        within = key[None, :] - tile.k_start[:, None]
        bias = pairwise(how.bias, tile.batch, tile.token[:, None], tile.head[:, None], within, seen)
        mask = pairwise(how.mask, tile.batch, tile.token[:, None], tile.head[:, None], within, seen)
        s = score(s, how, bias, mask)
        if x.key_mask is not None:
            s = tl.where(real[None, :], s, float("-inf"))
        if (start < all_from) | (start + KEYS > all_to):
            s = tl.where(seen, s, float("-inf"))
        e, top, fade = online(s, top, how.unit)
        total = total * fade + tl.sum(e, 1)
        sums = tl.dot(e.to(v.dtype), v, sums * fade[:, None], input_precision=PRECISION)

    if grid.splits > 1:
        store(x.parts, tile, tile.split * batch.size + tile.batch, wanted, sums, top * how.unit, total, V_DIM)
    else:
        factor, lse = finish(top * how.unit, total, how.sinks, tile.head)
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
