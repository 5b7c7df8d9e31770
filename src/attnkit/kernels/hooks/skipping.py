"""Sorts tiles of keys into those that a mask hook hides, those that it shows whole, and the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILES = tl.constexpr(32)
"""Judged at a time. Each is a bit of a word."""
LOOKED = tl.constexpr(16)
"""Keys that all rows are tried on at a time. A whole tile's addresses would spill."""


class Sight(NamedTuple):
    """What a tile of rows sees."""

    rows: Any
    """With `spans`, from the mask's stages."""
    spans: Any
    lo: Any
    """With `hi`, each row's band, as [row, 1]."""
    hi: Any
    all_from: Any
    """With `all_to`, the keys that neither a row's band nor a draft's tree hides."""
    all_to: Any


@triton.jit
def sight(
    x: tl.tuple,
    place: tl.tuple,
    lo: tl.tensor,
    hi: tl.tensor,
    all_from: tl.tensor,
    all_to: tl.tensor,
    code: tl.constexpr,
) -> Sight:
    return Sight(code.mask_rows(x.mask_rows, place), code.spans(x.spans, place), lo, hi, all_from, all_to)


@triton.jit
def verdicts(x: tl.tuple, view: Sight, key: tl.tensor, stop: tl.tensor, code: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each key, whether any row may see it and whether all surely do."""
    maybe, surely = code.bounds(x.bounds, view.spans, key)
    return maybe & (key < stop), surely & (key >= view.all_from) & (key < tl.minimum(view.all_to, stop))


@triton.jit
def lowest(word: tl.tensor) -> tl.tensor:
    """The place of its lowest bit, from that bit's exponent as a float. With none it is 0."""
    return tl.maximum(((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127, 0)


@triton.jit
def count(word: tl.tensor) -> tl.tensor:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def classify(
    x: tl.tuple, view: Sight, first: tl.tensor, stop: tl.tensor, KEYS: tl.constexpr, code: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the TILES tiles from key `first`: those with anything to see before `stop`, and those that need a mask."""
    tile, keys = tl.arange(0, TILES), tl.arange(0, KEYS)[None, :]
    maybe, surely = verdicts(x, view, first + tile[:, None] * KEYS + keys, stop, code)
    shown = tl.sum(tl.max(maybe.to(tl.int32), 1) << tile, 0)
    partial = shown & ~tl.sum(tl.min(surely.to(tl.int32), 1) << tile, 0)
    if code.loose:
        undecided = partial
        while undecided != 0:
            start, bit = first + lowest(undecided) * KEYS, undecided & -undecided
            found = tl.zeros([view.lo.shape[0], LOOKED], tl.int32)
            for part in range(0, KEYS, LOOKED):
                key = start + part + tl.arange(0, LOOKED)[None, :]
                seen = code.mask(x.mask, view.rows, key) & (key >= view.lo) & (key < tl.minimum(view.hi, stop))
                # Past `all_to`, a draft's tree may hide what the hook shows.
                found |= tl.where(seen, tl.where(key < view.all_to, 1, 3), 2)
            both = tl.reduce_or(tl.reduce_or(found, 1), 0)
            shown, partial = tl.where(both == 2, shown ^ bit, shown), tl.where(both == 3, partial, partial ^ bit)
            undecided ^= bit
    return shown, partial
