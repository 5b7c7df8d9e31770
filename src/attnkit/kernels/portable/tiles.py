"""A program's tile of rows: which they are, whose they are, and the keys that they see."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import element
from ..batch import Batch, Sequence, sequence, visible_keys
from ..lengths import measure
from .config import FEW_SEQUENCES

FEW = tl.constexpr(FEW_SEQUENCES)


class Grid(NamedTuple):
    kv_heads: Any
    splits: Any
    tiles: Any
    brief: Any
    """1 if the next kernel may start at once. Otherwise its programs would crowd on the processors with room."""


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
    if batch.owners is None:
        return tile.batch
    elif batch.unsurveyed is None:
        return tl.load(batch.owners + token)
    else:
        meta, after = batch.meta, tl.arange(1, FEW + 1)
        ends = tl.where(after <= meta.sequences, element(meta.cu_q, tl.minimum(after, meta.sequences)), batch.q_size)
        if len(token.shape) == 0:
            return tl.sum((ends <= token).to(tl.int32), 0)
        else:
            return tl.sum((ends[None, :] <= token[:, None]).to(tl.int32), 1)


@triton.jit
def sequence_of(batch: Batch, index: tl.tensor) -> Sequence:
    if batch.unsurveyed is None:
        return sequence(batch, index)
    else:
        return measure(batch.meta, index, batch.q_size, batch.k_size, False)


@triton.jit
def check_lengths(batch: Batch, tile: Tile) -> None:
    """What the survey would assert."""
    meta = batch.meta
    if batch.owners is None:
        measure(meta, tile.batch, batch.q_size, batch.k_size)
    elif tl.program_id(0) == 0:
        measure(meta, tl.minimum(tl.arange(0, FEW), meta.sequences - 1), batch.q_size, batch.k_size)


@triton.jit
def stored_keys(batch: Batch, tile: Tile, token: tl.tensor) -> tuple[tl.tensor, ...]:
    """The keys [lo, hi) of a token, counted as k stores them, so that neither bound falls from token to token."""
    seq = sequence_of(batch, owner_of(batch, tile, token))
    lo, hi = visible_keys(seq, token - seq.q_start)
    return seq.k_start + tl.minimum(lo, seq.end), seq.k_start + tl.maximum(hi, 0)
