"""Strided tensors as kernel arguments. Offsets that can be large are computed in 64 bits."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..problem import Spec
from .launch import Number, Pointer


class View(NamedTuple):
    """A [batch, token, head, item] tensor: its address and strides."""

    data: Any
    batch: Any
    token: Any
    head: Any
    item: Any
    """A tuple, which is empty if the stride is 1. Triton 3.6 cannot compare a tuple that holds None with None."""


class Vector(NamedTuple):
    data: Any
    stride: Any


def view(name: str, spec: Spec | None, *, hinted: bool = False, offset: int = 0) -> View | None:
    """`hinted` lets the compiler use the alignment. That of an LSE would change with the lengths."""
    if spec is None:
        return None
    aligned = hinted and spec.vectorized
    batch, token, head = (Number(stride, 16 // spec.dtype.itemsize if aligned else 1) for stride in spec.strides[:3])
    if hinted and spec.strides[1] < 1 << 22:
        token.type = "i32"  # Offsets within a tile then fit 32 bits, which halves their registers.
    item = () if spec.strides[3] == 1 else (Number(spec.strides[3]),)
    return View(Pointer(name, spec.dtype, aligned, offset), batch, token, head, item)


def vector(specs: dict[str, Spec], name: str) -> Vector | None:
    spec = specs.get(name)
    return None if spec is None else Vector(Pointer(name, spec.dtype), Number(spec.strides[0]))


@triton.jit
def row_of(x: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of item 0."""
    return x.data + (
        tl.cast(batch, tl.int64) * x.batch + tl.cast(head, tl.int64) * x.head + tl.cast(token, tl.int64) * x.token
    )


@triton.jit
def items_of(x: View, row: tl.tensor, item: tl.tensor) -> tl.tensor:
    return row + (item if len(x.item) == 0 else item.to(tl.int64) * x.item[0])


@triton.jit
def tile_of(
    x: View, batch: tl.tensor, first: tl.tensor, head: tl.tensor, tokens: tl.tensor, items: tl.tensor
) -> tl.tensor:
    """The addresses of `tokens`, up to 256, counted from token `first`."""
    return row_of(x, batch, first, head) + items_of(x, tokens[:, None] * x.token, items[None, :])


@triton.jit
def element(x: Vector, index: tl.tensor) -> tl.tensor:
    return tl.load(x.data + tl.cast(index, tl.int64) * x.stride)


@triton.jit
def sequence_at(offsets: Vector, sequences: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before a token. Those past the last offset get `sequences`."""
    found, span = token * 0, sequences + 1
    while span > 1:
        half = span // 2
        found = tl.where(element(offsets, found + half) <= token, found + half, found)
        span -= half
    return found


@triton.jit
def touch(address: tl.tensor) -> None:
    """On NVIDIA's cards, brings it into L1 for a later load."""
    tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [address.to(tl.int64)], tl.int32, False, 1)
