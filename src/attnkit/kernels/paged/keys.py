"""Takes cached keys through a variant's key hook as they are read."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import Vector, View, element
from ..hooks.maths import Source


class Keys(NamedTuple):
    position: Any
    rows: Any
    """Their addresses."""
    real: Any
    head: Any


@triton.jit
def hooked_keys(
    k: View,
    scale: Vector,
    stages: tl.tuple,
    request: tl.tensor,
    keys: Keys,
    columns: tl.tensor,
    tile: tl.constexpr,
    code: tl.constexpr,
) -> tl.tuple:
    """Those columns in float32, or those of each half."""
    real, lane = keys.real[:, None], columns[None, :]
    source = Source(k, keys.rows[:, None], real, 1.0 if scale is None else element(scale, keys.head))
    found = code.key(stages.key, (request, keys.head, keys.position[:, None]), 0.0, lane, source, tile)
    return [tl.where(real & (lane < tile.dim), piece, 0.0) for piece in found]
