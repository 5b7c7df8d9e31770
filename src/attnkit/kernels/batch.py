"""Where each sequence's tokens are, and which keys each of its queries sees."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..problem import ALIGNED_KEYS


class Sequence(NamedTuple):
    """One sequence. Queries and keys are counted from its own start."""

    q_start: Any
    """Its first token in q; 0 unless packed."""
    rows: Any
    """Output rows that belong to it, padding included."""
    q_len: Any
    k_start: Any
    """Likewise in k. If that is paged, its row of the page table, or with no plan the keys that earlier rows hold."""
    first: Any
    """Keys outside [first, end) are hidden from every query, and may hold anything."""
    end: Any
    low: Any
    """Query i sees keys [i + low, i + high). Causal masks, windows and offsets all come down to this."""
    high: Any
    holes: Any
    """Whether a key-padding mask hides a key inside [first, end)."""
    offset: Any
    """The position of query 0, if hooks see positions."""


ALIGNED = tl.constexpr(ALIGNED_KEYS)
FIELDS = tl.constexpr(len(Sequence._fields))


class Batch(NamedTuple):
    """All sequences of a call. The tables are written by `survey`; those not needed are None."""

    size: Any
    """Dense sequences; 1 when packed."""
    q_size: Any
    k_size: Any
    low: Any
    """With `high` and `offset`, every sequence's when there is no table."""
    high: Any
    offset: Any
    table: Any = None
    """A `Sequence` for each. Packed tokens past the last offset are one more, with no query and no key."""
    owners: Any = None
    """Packed: the sequence of each token."""
    tiles: Any = None
    """Packed or padded: the count of row tiles, then (sequence, its first tile) for each, longest sequence first."""
    key_bits: Any = None
    """A key-padding mask as four words for each key tile from `first`, in the order of `lane_keys`."""
    counter: Any = None
    """Starts at 0, for a kernel that hands out its tiles as it goes."""
    unsurveyed: Any = None
    """1 if there are no tables, and programs read `meta`. `owners` then only says that it is packed."""
    meta: Any = None


@triton.jit
def sequence(batch: Batch, index: tl.tensor) -> Sequence:
    """`index` is one sequence, or one for each row of a tile."""
    if batch.table is None:
        zero = index * 0
        q_size = batch.q_size
        return Sequence(zero, q_size, q_size, zero, zero, batch.k_size, batch.low, batch.high, zero, batch.offset)
    else:
        at = batch.table + index.to(tl.int64) * FIELDS
        return Sequence(
            tl.load(at),
            tl.load(at + 1),
            tl.load(at + 2),
            tl.load(at + 3),
            tl.load(at + 4),
            tl.load(at + 5),
            tl.load(at + 6),
            tl.load(at + 7),
            tl.load(at + 8),
            tl.load(at + 9),
        )


@triton.jit
def visible_keys(seq: Sequence, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys [lo, hi) that a query sees; none if hi <= lo. Neither bound falls as the query rises."""
    return tl.maximum(query + seq.low, seq.first), tl.minimum(query + seq.high, seq.end)


@triton.jit
def lane_keys(lane: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Four lanes share a row of tensor-core scores. This is the key of a lane's `bit`th score."""
    return bit // 2 * 8 + lane * 2 + bit % 2


@triton.jit
def bits_from(column: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """A bit for each of the lane's scores at `column` or right of it. PTX defines shifts past 31 as 0."""
    ahead = tl.maximum(column - 2 * lane, 0)
    skipped = (ahead >> 3) * 2 + tl.minimum(ahead & 7, 2)
    return tl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [skipped], tl.int32, True, 1)


@triton.jit
def key_words(batch: Batch, index: tl.tensor, TILE_KEYS: tl.constexpr) -> tl.tensor:
    """The address of a sequence's `key_bits`."""
    return batch.key_bits + index.to(tl.int64) * ((batch.k_size + TILE_KEYS - 1) // TILE_KEYS * 4)
