"""FP8 weights without an exponential.

An FP8 bit pattern is a logarithm in eighths, so one multiply-add turns a score into the code of its weight beside the
largest in its row of the tile. The tensor cores sum the same rounded weights for the totals.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ..softmax import LOG2E
from .pipeline import reinterpret
from .tiles import accumulator

FMA = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")
TOP_CODE = gl.constexpr(126)
"""448. A mantissa is linear, so a code is worth up to 6% more than its logarithm says: this one, just the average."""


@gluon.jit
def encode(s: gl.tensor, top: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """The codes of scores whose true values are `unit` times theirs. `top` is each row's greatest, and finite.

    An integer below 2^24 has the bits of a float that is 2^-149 times as large. The multiply-add works on such floats,
    and any negative result reads as a negative integer.
    """
    if s.dtype == gl.int32:
        a, b = top[:, None] - s, (unit * (-8 * LOG2E))[:, None]
    else:
        # The least factor keeps -inf from meeting 0.
        a, b = (s - top[:, None]) * (unit * (8 * LOG2E) + 1e-30)[:, None], gl.to_tensor(1)
    return gl.inline_asm_elementwise(FMA, "=r,r,r,r", [a, b, gl.to_tensor(TOP_CODE)], gl.int32, False, 1)


@gluon.jit
def packed(codes: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Clamped to bytes, four in every fourth word, for the reasons that `pack` gives. Columns are renamed, not moved,
    to suit an 8-bit operand, and V's keys are stored in that order."""
    codes = codes.reshape([64, codes.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(codes.shape)
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, accumulator(WIDTH, 32), 4), True)
    TEXT: gl.constexpr = (
        "{ .reg .b32 t; cvt.pack.sat.u8.s32.b32 t, $7, $6, 0; cvt.pack.sat.u8.s32.b32 $0, $5, $4, t;"
        " mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r,r,r,r", [codes], gl.int32, False, 4)


@gluon.jit
def eighths(KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    """V's stand-in for the totals. A row's eight columns add up to 1. Triton 3.6 miscompiles an FP8 constant."""
    bits = gl.full([8, KEYS], 0x20, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    tile = gl.allocate_shared_memory(gl.uint8, [8, KEYS], gl.NVMMASharedLayout(128, 8), bits)
    fence_async_shared()
    return tile


@gluon.jit
def as_fp8(tiles: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(tiles, gl.float8e4nv, tiles.shape, tiles.layout)


@gluon.jit
def start_product(words: gl.tensor, tile: gl.shared_memory_descriptor) -> Any:
    """Of packed codes and a tile that is stored as [item, key]."""
    WIDTH: gl.constexpr = tile.shape[0]
    LAYOUT: gl.constexpr = accumulator(WIDTH, 32)
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.uint8, True, 4)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, LAYOUT, 4), True).to(gl.float8e4nv, bitcast=True)
    blank = gl.zeros([64, WIDTH], gl.float32, LAYOUT)
    return warpgroup_mma(p, tile.permute((1, 0)), blank, use_acc=False, is_async=True)
