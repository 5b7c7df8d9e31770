"""Where the scales of the 8-bit copies are.

q·k = row's scale x tile's scale x key's ratio x the integers' product + row's shift, and
v = channel's scale x tile's scale x the FP8 value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import problem

TILE = tl.constexpr(problem.TILE)
Q_SIZE, K_SIZE, K_MEAN, V_SIZE, STATISTICS = map(tl.constexpr, range(5))
FP8_MAX = tl.constexpr(448.0)


class Scales(NamedTuple):
    channels: Any
    """[sequence, KV head, statistic, TILE]."""
    rows: Any
    """[batch, head, token, (scale, shift)]."""
    headers: Any
    """[KV head, tile, (K's scale, V's scale)]. K's is negative if the tile is uneven: only then is any ratio not 1."""
    ratios: Any
    """[KV head, tile, key]."""
    heads: Any
    kv_heads: Any
    q_size: Any
    tiles: Any
    spacing: Any
    """The tiles that each sequence adds to the number of the next one's first, beyond what its start does."""


@triton.jit
def tile_number(start: tl.tensor, index: tl.tensor, spacing: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Each sequence starts a tile of its own."""
    return start // TILE + index * spacing + token // TILE


@triton.jit
def statistic(x: Scales, index: tl.tensor, kv_head: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return x.channels + ((index.to(tl.int64) * x.kv_heads + kv_head) * STATISTICS + WHICH) * TILE


@triton.jit
def row_address(x: Scales, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return x.rows + 2 * ((batch.to(tl.int64) * x.heads + head) * x.q_size + token)


@triton.jit
def row_scales(x: Scales, batch: tl.tensor, head: tl.tensor, token: tl.tensor, real: tl.tensor) -> tl.tuple:
    at = row_address(x, batch, head, token)
    return tl.load(at, real, 1.0), tl.load(at + 1, real, 0.0)


@triton.jit
def header_address(x: Scales, kv_head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return x.headers + 2 * (kv_head * x.tiles + tile).to(tl.int64)


@triton.jit
def ratios_address(x: Scales, kv_head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return x.ratios + (kv_head * x.tiles + tile).to(tl.int64) * TILE
