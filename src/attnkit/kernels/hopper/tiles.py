"""Arithmetic on one warpgroup's 64 rows, in the tensor cores' register layout."""

from __future__ import annotations

import math
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .pipeline import Ring, slot


@gluon.constexpr_function
def accumulator(width: int, depth: int = 16) -> Any:
    """An instruction on 8-bit operands is 32 deep. Its result lies in the same registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, depth])


@gluon.constexpr_function
def operand(width: int, bits: int = 16) -> Any:
    """The left operand of a product `width` wide."""
    return gl.DotOperandLayout(0, accumulator(width, 256 // bits), 32 // bits)


@gluon.jit
def zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, WIDTH], gl.float32, accumulator(WIDTH))


@gluon.jit
def start_scores(q: gl.tuple, k: Ring, n: gl.tensor) -> Any:
    KEYS: gl.constexpr = k.parts[0].shape[1]
    s = gl.zeros([64, KEYS], gl.int32, accumulator(KEYS, 32)) if k.parts[0].dtype == gl.int8 else zeros(KEYS)
    for i in gl.static_range(len(q)):
        s = warpgroup_mma(q[i], k.parts[i].index(slot(k, n)).permute((1, 0)), s, use_acc=i > 0, is_async=True)
    return s


@gluon.jit
def as_float(x: gl.tensor) -> gl.tensor:
    """The result of any product, as that of a 16-bit one."""
    return gl.convert_layout(x.to(gl.float32), accumulator(x.shape[1]), assert_trivial=True)


@gluon.jit
def pack(e: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, a pair in every other word. A 16-bit tensor would be repacked on every lap of a loop,
    and a float32 one rounded only after the next product has started, which costs 64 registers."""
    TEXT: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2;" if DTYPE == gl.float16 else "cvt.rn.bf16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(TEXT + " mov.b32 $1, 0;", "=r,=r,r,r", [e], gl.int32, False, 2)


@gluon.jit
def unpack(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], DTYPE.value, True, 2)


@gluon.jit
def start_sums(weights: gl.tensor, v: Ring, n: gl.tensor, sums: gl.tuple, stale: gl.tensor) -> Any:
    """sums + weights·V, for each part of V."""
    p = unpack(weights, v.parts[0].dtype)
    started = ()  # type: Any
    for i in gl.static_range(len(sums)):
        left = gl.convert_layout(p, operand(sums[i].shape[1]), assert_trivial=True)
        started += (warpgroup_mma(left, v.parts[i].index(slot(v, n)), sums[i], use_acc=~stale, is_async=True),)
    return started


@gluon.jit
def wait_sums(started: gl.tuple) -> Any:
    if len(started) == 1:
        return (warpgroup_mma_wait(0, deps=started),)
    else:
        return warpgroup_mma_wait(0, deps=started)


@gluon.jit
def by_lane(x: gl.tensor) -> gl.tensor:
    """[row, 8 columns, lane, column of a pair]: four lanes share a row."""
    return x.reshape([64, x.shape[1] // 8, 4, 2])


@gluon.jit
def lane_sums(x: gl.tensor) -> gl.tensor:
    """Row sums left split over the four lanes, so that the loop needs no shuffle."""
    return gl.sum(gl.sum(by_lane(x), 3), 1)


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each row, laid out to broadcast over `like`. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def scale_rows(parts: gl.tuple, factor: gl.tensor) -> Any:
    return [part * per_row(factor, part)[:, None] for part in parts]


@gluon.constexpr_function
def hide_text(count: int, hidden: float) -> str:
    """PTX for a lane's scores in both its rows: outputs, scores, then words. Tested in bit order, seven bits
    become predicates in one instruction."""
    text = "{ .reg .pred p; .reg .b32 t;"
    for row in range(2):
        for bit in range(count // 2):
            i = bit // 2 * 4 + row * 2 + bit % 2
            text += f" and.b32 t, ${2 * count + row * 2}, {1 << bit}; setp.ne.b32 p, t, 0;"
            text += f" selp.b32 ${i}, ${count + i}, {'0xff800000' if hidden == -math.inf else int(hidden)}, p;"
    return text + " }"


@gluon.constexpr_function
def operands(count: int, inputs: str) -> str:
    return ",".join(["=r"] * count + [kind for kind in inputs for _ in range(count)])


@gluon.jit
def lane_index(like: gl.tensor) -> gl.tensor:
    """0 to 3, laid out to broadcast over the result of `lane_sums`."""
    return gl.arange(0, 4, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def hide(s: gl.tensor, word: gl.tensor, HIDDEN: gl.constexpr) -> gl.tensor:
    """Each score whose bit is 0 becomes HIDDEN. Testing a bit is cheaper than two comparisons and a mask."""
    lanes = by_lane(s)
    spread, _ = gl.broadcast(gl.expand_dims(gl.expand_dims(word, 1), 3), lanes)
    spread = gl.convert_layout(spread.reshape(s.shape), s.type.layout, assert_trivial=True)
    COUNT: gl.constexpr = s.shape[1] // 2
    TEXT: gl.constexpr = hide_text(COUNT, HIDDEN)
    return gl.inline_asm_elementwise(TEXT, operands(COUNT, "rr"), [s, spread], s.dtype, True, COUNT)


@gluon.constexpr_function
def diagonals_text(count: int) -> str:
    """PTX for a lane's scores in both its rows: outputs, then addresses. Its second row is 8 below its first, and so
    meets the same distances 8 columns further on. Only the address of the second row's first score is used."""
    text = "{ .reg .b32 t<" + str(count // 2 + 2) + ">;"
    for group in range(count // 4 + 1):
        text += f" ld.global.v2.b32 {{t{2 * group}, t{2 * group + 1}}}, [${count + 2} + {64 * group}];"
    for i in range(count):
        text += f" mov.b32 ${i}, t{2 * (i // 4 + 1 - i // 2 % 2) + i % 2};"
    return text + " }"


@gluon.jit
def along_diagonals(addresses: gl.tensor) -> gl.tensor:
    """Loads a tile from a table of `Distances`, in about a quarter as many loads as it has scores."""
    COUNT: gl.constexpr = addresses.shape[1] // 2
    words = addresses.to(gl.int64)
    return gl.inline_asm_elementwise(diagonals_text(COUNT), operands(COUNT, "l"), [words], gl.float32, False, COUNT)


@gluon.jit
def any_row(flag: gl.tensor, board: gl.shared_memory_descriptor) -> gl.tensor:
    """Whether any lane's `flag` is set, as a scalar. `board` is the warpgroup's own: see `replicate`."""
    board.store(flag.to(gl.int8).reshape([256]))
    EVERY_WARP: gl.constexpr = gl.DistributedLinearLayout(
        [[1], [2], [4]], [[8], [16], [32], [64], [128]], [[0], [0]], [], [256]
    )
    return gl.reduce_or(board.load(EVERY_WARP).to(gl.int32), 0) != 0


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and right columns. No data moves."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = x.reshape([64, 2, HALF]).permute((0, 2, 1)).split()
    return gl.convert_layout(left, accumulator(HALF), True), gl.convert_layout(right, accumulator(HALF), True)
