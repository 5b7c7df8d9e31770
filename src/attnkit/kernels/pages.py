"""Reads keys and values through the page table, and widens FP8."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..problem import Problem
from .addressing import View, items_of, view
from .launch import Number, Pointer


class Table(NamedTuple):
    data: Any
    row: Any
    item: Any
    """As in `View`."""
    pages: Any
    """In the cache."""


def pages(name: str, problem: Problem) -> View:
    """K or V, for `key_rows`."""
    spec = problem.specs[name]
    x, stride = view(name, spec, hinted=True), spec.strides[0] * spec.dtype.itemsize
    assert x is not None
    return x._replace(batch=Number(stride, 16 if spec.vectorized else 1, "u32" if stride < 1 << 32 else "i64"))


def table(problem: Problem) -> Table:
    spec = problem.specs["page_table"]
    return Table(
        Pointer("page_table", spec.dtype),
        Number(spec.strides[0]),
        () if spec.strides[1] == 1 or spec.shape[1] == 1 else (Number(spec.strides[1]),),
        problem.k.shape[0],
    )


@triton.jit
def entries(table: Table, request: tl.tensor, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(items_of(table, table.data + request.to(tl.int64) * table.row, column), real, 0)


@triton.jit
def pages_of(table: Table, request: tl.tensor, key: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Keys from `stop` on get the last one's page, which is cheaper than a mask."""
    column = tl.minimum(key.to(tl.uint32) // PAGE, tl.maximum(stop - 1, 0).to(tl.uint32) // PAGE)
    return tl.load(items_of(table, table.data + request.to(tl.int64) * table.row, column.to(tl.int32)))


@triton.jit
def bounded(table: Table, page: tl.tensor) -> tl.tensor:
    """A bad page id must stay within the cache, since `finish` asserts only afterwards."""
    return tl.minimum(page.to(tl.uint32), (table.pages - 1).to(tl.uint32))


@triton.jit
def key_rows(x: View, table: Table, page: tl.tensor, key: tl.tensor, head: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Each key's address. Here `x.batch` counts bytes, so that a page costs one multiply-add."""
    within = x.data + head.to(tl.int64) * x.head + (key.to(tl.uint32) % PAGE).to(tl.int64) * x.token
    address = within.to(tl.pointer_type(tl.uint8)) + bounded(table, page).to(tl.uint64) * x.batch.to(tl.uint64)
    return address.to(within.dtype)


@triton.jit
def prefetch(x: View, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr) -> None:
    """Into L2, in lines of 128 bytes."""
    LINE: tl.constexpr = 1024 // x.data.dtype.element_ty.primitive_bitwidth
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0"
    if len(x.item) == 0:
        for column in tl.static_range(0, DIM, LINE):
            tl.inline_asm_elementwise(
                TEXT, "=r,l,r", [(rows + column).to(tl.int64), real.to(tl.int32)], tl.int32, False, 1
            )


@triton.jit
def widened(words: tl.tensor, HIGH: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """The low or the high byte of each 16-bit word as float16, which holds every FP8 value."""
    if tile.converts:
        PICK: tl.constexpr = "{ .reg .b16 lo, hi; .reg .b32 t; prmt.b32 t, $1, 0, 0x3120; mov.b32 {lo, hi}, t;"
        TEXT: tl.constexpr = PICK + " cvt.rn.f16x2." + tile.fp8 + ("x2 $0, hi; }" if HIGH else "x2 $0, lo; }")
        return tl.inline_asm_elementwise(TEXT, "=r,r", [words], tl.float16, True, 2)
    else:
        bits = (words & 0xFF00 if HIGH else words << 8).to(tl.uint16)
        if tile.fp8 == "e5m2":
            return bits.to(tl.float16, bitcast=True)
        else:
            size = tl.where(bits & 0x7F00 == 0x7F00, 0x7E00, (bits & 0x7F00) >> 1)
            return (size | bits & 0x8000).to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def columns(first: tl.tensor, WIDTH: tl.constexpr, tile: tl.constexpr) -> tl.tuple:
    """The columns of each piece that `load_part` returns."""
    if tile.paired:
        even = first + 2 * tl.arange(0, WIDTH // 2)
        return even, even + 1
    else:
        return (first + tl.arange(0, WIDTH),)


@triton.jit
def load_part(
    x: View,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """WIDTH columns from `first` on, as one piece, or as the even and the odd ones."""
    if tile.paired:
        pair = first // 2 + tl.arange(0, WIDTH // 2)
        address = rows.to(tl.pointer_type(tl.uint16))[:, None] + pair[None, :]
        words = tl.load(address, real[:, None] & (pair < DIM // 2)[None, :], 0)
        return widened(words, False, tile), widened(words, True, tile)
    else:
        column = first + tl.arange(0, WIDTH)
        found = tl.load(items_of(x, rows[:, None], column[None, :]), real[:, None] & (column < DIM)[None, :], 0)
        return (found if tile.fp8 is None else widened(found.to(tl.uint16), False, tile),)
