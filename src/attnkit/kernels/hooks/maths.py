"""What generated code calls where Triton's own operation differs from torch's."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import items_of
from ..pages import widened


class Source(NamedTuple):
    """The vectors that a hook reads."""

    view: Any
    rows: Any
    """Their addresses. With `real`, as [row, 1]."""
    real: Any
    scale: Any


@triton.jit
def read(source: Source, index: tl.tensor, DIM: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """`tile` is that of a paged kernel, or None."""
    x = tl.load(items_of(source.view, source.rows, index), source.real & (index >= 0) & (index < DIM), 0)
    if x.dtype == tl.uint8:
        return widened(x.to(tl.uint16), False, tile).to(tl.float32) * source.scale
    else:
        return x.to(tl.float32)


@triton.jit
def load(address: tl.tensor, inside: tl.tensor, OTHER: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Triton's own load picks a layout of its own, from which a tile would reach the scores through shared memory."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, " + OTHER + "; @p ld.global." + TYPE
    operands = tl.broadcast(address.to(tl.int64), inside.to(tl.int32))
    return tl.inline_asm_elementwise(TEXT + " $0, [$1]; }", "=r,l,r", operands, tl.int32, True, 1)


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a // b - ((a % b != 0) & ((a ^ b) < 0)).to(a.dtype)


@triton.jit
def mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In float64, since the logarithm's error grows with the exponent."""
    return tl.exp2(b.to(tl.float64) * tl.log2(a.to(tl.float64))).to(tl.float32)


@triton.jit
def tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        return instruction(x, "tanh.approx.f32 $0, $1;")
    else:
        # The closed form cancels near 0, where a large cap puts every score.
        y = x * x
        series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
        return tl.where(y < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def instruction(x: tl.tensor, TEXT: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def within_turn(x: tl.tensor) -> tl.tensor:
    """The hardware's sine is good to 2^-20, but only from -pi to pi. 2 pi comes in two parts, to lose no bits."""
    turns = tl.fma(x, 0.15915494309189535, 12582912.0) - 12582912.0  # 1.5 * 2^23 rounds it.
    return tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, x))


@triton.jit
def extreme(x: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """Over all rows."""
    if len(x.shape) == 0:
        return x
    elif x.dtype == tl.int1:
        return (tl.max(x.to(tl.int32)) if MOST else tl.min(x.to(tl.int32))) != 0
    else:
        return tl.max(x) if MOST else tl.min(x)
