"""TMA descriptors that stop at a sequence's end, wherever in the tensor that is.

A descriptor has fixed bounds, but lengths live on the GPU. So the token axis appears twice, as `end`
and as `row`, and a third axis, whose offset wraps round 2^64, steps back SPAN tokens. Row
`SPAN - length + i` at `end = start + length` is then token `start + i`, and it is out of bounds just
when i >= length. The hardware reads zeros there and writes nothing. (Moving the base address back
instead faults when that address is not mapped.) Batch and head share the one axis that is left.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...problem import Spec
from ..launch import TYPES, TensorMap
from .config import plane_stride

SPAN = gl.constexpr(1 << 30)
_UNBOUNDED = (1 << 31) - 1


class Tiled(NamedTuple):
    """A tensor as TMA reaches it."""

    maps: Any
    """One for each part of the head dim."""
    batch_step: Any
    head_step: Any


@functools.cache
def _type(dtype: torch.dtype, rows: int, width: int) -> str:
    layout = gl.NVMMASharedLayout(min(128, width * dtype.itemsize), 8 * dtype.itemsize, rank=5)
    return f"tensordesc<{TYPES[dtype]}[1,1,1,{rows},{width}],{layout!r}>"


def tiled(name: str, spec: Spec, rows: int, widths: tuple[int, ...]) -> Tiled:
    (batch, token, head, _), plane = spec.strides, plane_stride(spec)
    shape = [_UNBOUNDED, _UNBOUNDED, _UNBOUNDED, SPAN.value, spec.shape[3]]
    strides = [(1 << 64) // SPAN.value - token, plane, token, token, 1]
    maps = tuple(TensorMap(name, _type(spec.dtype, rows, width), shape, strides) for width in widths)
    return Tiled(maps, batch // plane, head // plane)


@gluon.jit
def corner(x: Tiled, batch: gl.tensor, head: gl.tensor, start: gl.tensor, length: gl.tensor, i: gl.tensor) -> gl.tuple:
    """The coordinates, all but the column, of token i of the sequence at [start, start + length)."""
    return SPAN, batch * x.batch_step + head * x.head_step, start + length, SPAN - length + i


@gluon.jit
def buffers(x: Tiled, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTHS: gl.constexpr) -> gl.tuple:
    """Shared memory for SLOTS tiles of each map."""
    first = buffer(x.maps[0], SLOTS, ROWS, WIDTHS[0])
    return (first, buffer(x.maps[1], SLOTS, ROWS, WIDTHS[1])) if len(x.maps) > 1 else (first,)


@gluon.jit
def buffer(
    map: tma.tensor_descriptor, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(map.layout.swizzle_byte_width, map.layout.element_bitwidth, rank=2)
    return gl.allocate_shared_memory(map.dtype, [SLOTS, ROWS, WIDTH], LAYOUT)


@gluon.jit
def as_box(tile: gl.shared_memory_descriptor, map: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape(map.block_shape)
