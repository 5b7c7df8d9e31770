"""TMA descriptors that stop at a sequence's end, wherever in the tensor that is.

A descriptor has fixed bounds, but lengths live on the GPU. So the token axis appears twice, as `end`
and as `row`, both with the token stride, and the base address lies `size` tokens before the tensor.
Row `size - length + i` at `end = start + length` is then token `start + i`, and it is out of bounds
just when i >= length. The hardware reads zeros there and writes nothing.
"""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...problem import Spec
from ..launch import TYPES, TensorMap

_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


@functools.cache
def _type(dtype: torch.dtype, rows: int, width: int) -> str:
    layout = gl.NVMMASharedLayout(min(128, 2 * width), 16, rank=5)
    return f"tensordesc<{TYPES[dtype]}[1,1,1,{rows},{width}],{layout!r}>"


def tensor_maps(name: str, spec: Spec, rows: int, widths: tuple[int, ...]) -> tuple[TensorMap, ...]:
    """One map for each part of the head dim."""
    (batch, size, heads, dim), (batch_stride, token_stride, head_stride, _) = spec.shape, spec.strides
    shape, strides = [batch, heads, size + 1, size, dim], [batch_stride, head_stride, token_stride, token_stride, 1]

    def encode(metadata: dict[str, Any], address: int) -> Any:
        base = SimpleNamespace(data_ptr=lambda: address - size * token_stride * spec.dtype.itemsize)
        described = SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)
        return make_tensordesc_arg(described, metadata, *_UNUSED)[0]

    return tuple(TensorMap(name, _type(spec.dtype, rows, width), shape, strides, encode) for width in widths)


@gluon.jit
def corner(
    size: gl.tensor, batch: gl.tensor, head: gl.tensor, start: gl.tensor, length: gl.tensor, i: gl.tensor
) -> tuple[gl.tensor, ...]:
    """The coordinates, all but the column, of token i of the sequence at [start, start + length)."""
    return batch, head, start + length, size - length + i


@gluon.jit
def buffers(maps: gl.tuple, SLOTS: gl.constexpr) -> Any:
    """Shared memory for SLOTS boxes of each map."""
    return [buffer(map, SLOTS) for map in maps]


@gluon.jit
def buffer(map: tma.tensor_descriptor, SLOTS: gl.constexpr) -> Any:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(map.layout.swizzle_byte_width, 16, rank=2)
    return gl.allocate_shared_memory(map.dtype, [SLOTS, map.block_shape[3], map.block_shape[4]], LAYOUT)


@gluon.jit
def as_box(tile: gl.shared_memory_descriptor, map: tma.tensor_descriptor) -> Any:
    return tile.reshape(map.block_shape)
