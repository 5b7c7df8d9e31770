"""Stores new keys and values in their pages, in one launch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Spec
from ..addressing import Vector, View, element, items_of, row_of, sequence_at, vector, view
from ..chaining import follow
from ..launch import Launch, Number
from ..program import Program
from ..sizes import ceil_div, power_of_two

FORMATS = {torch.float8_e4m3fn: (3, 7, 448.0), torch.float8_e5m2: (2, 15, 57344.0)}
"""Bits of mantissa, exponent bias and largest value."""


class Side(NamedTuple):
    new: Any
    pages: Any
    scale: Any


class Shape(NamedTuple):
    rows: Any
    heads: Any
    page_size: Any
    slots: Any


class Ends(NamedTuple):
    """In place of slots: the tokens are each request's last."""

    table: Any
    kv_lens: Any
    offsets: Any
    each: Any
    """The tokens of each request, if there are no offsets."""
    requests: Any
    room: Any
    """The keys that a row of the table holds."""


def _ends(specs: dict[str, Spec]) -> Ends:
    requests, width = specs["page_table"].shape
    table = view("page_table", specs["page_table"].arranged(0, 1, None, None))
    lens, offsets = vector(specs, "kv_lens"), vector(specs, "cu_seqlens")
    return Ends(table, lens, offsets, specs["k"].shape[0] // requests, requests, Number(width * specs["key"].shape[1]))


def program(specs: dict[str, Spec], latent: bool, target: Hardware) -> Program:
    def side(name: str, store: str) -> Side:
        new, pages = (
            view(name, specs[name].as_tokens(), hinted=True),
            view(store, specs[store].as_tokens(), hinted=True),
        )
        return Side(new, pages, vector(specs, f"{name}_scale"))

    key, v_dim = specs["key"], specs["v"].shape[2] if "v" in specs else 0
    pages, page_size, heads, dim = key.shape
    width = min(power_of_two(max(dim, v_dim)), 256)
    rows, height = specs["k"].shape[0] * heads, 1024 // max(width, 16)
    sides = side("k", "key"), side("v", "value") if v_dim else None
    shape = Shape(Number(rows), heads, page_size, Number(pages * page_size))
    # Where the two are the same memory, v is what stays.
    constants = (height, width, v_dim * latent, dim, v_dim, *FORMATS.get(key.dtype, (0, 0, 0.0)), target.chains)
    # Triton 3.6 cannot compare a tuple that holds None with None, so `slots` says which of the two is given.
    places = vector(specs, "slots"), None if "slots" in specs else _ends(specs)
    arguments = (*sides, *places, shape, *map(tl.constexpr, constants))
    return Program(
        key.device, [Launch(write_kernel, ceil_div(rows, height), arguments, target, chained=True, debug=True)], {}
    )


@triton.jit
def narrowed(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """The bits of the nearest FP8 value, ties to even. Not every card has an instruction for it."""
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    # Adding a float whose last bit is worth one FP8 step rounds to those steps, and leaves their count in its bits.
    coarse = (exponent + 23 - MANTISSA) << 23
    steps = (size + coarse.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - coarse
    code = tl.where(x == x, ((exponent - 128 + BIAS) << MANTISSA) + steps, 0x7F)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def copy(side: Side, at: tl.tuple, kept: tl.tensor, columns: tl.tensor, wanted: tl.tensor, FORMAT: tl.tuple) -> None:
    token, page, offset, head = at
    real = kept[:, None] & wanted[None, :]
    x = tl.load(items_of(side.new, row_of(side.new, 0, token, head)[:, None], columns[None, :]), real, 0.0)
    if FORMAT[0]:
        x = x.to(tl.float32)
        if side.scale is not None:
            x = tl.div_rn(x, element(side.scale, head)[:, None])
        x = narrowed(x, *FORMAT)
    pages: View = side.pages
    tl.store(items_of(pages, row_of(pages, page, offset, head)[:, None], columns[None, :]), x, real)


@triton.jit
def last_slots(ends: Ends, token: tl.tensor, shape: Shape) -> tl.tensor:
    """-1 for padding, and -2 if the metadata is wrong."""
    if ends.offsets is None:
        request = token // ends.each
        start, stop = request * ends.each, (request + 1) * ends.each
        ordered, padding = True, False
    else:
        request = sequence_at(ends.offsets, ends.requests - 1, token)
        start, stop = element(ends.offsets, request), element(ends.offsets, request + 1)
        ordered, padding = (start <= token) & (stop <= shape.rows // shape.heads), token >= stop
    length = element(ends.kv_lens, request)
    position = length - (stop - token)
    valid = ordered & (length >= stop - start) & (length <= ends.room) & (token < stop)
    page = tl.load(row_of(ends.table, request, position // shape.page_size, 0), valid, -1).to(tl.int64)
    slot = tl.where(page >= 0, page * shape.page_size + position % shape.page_size, -2)
    return tl.where((length == 0) | padding, -1, slot)


@triton.jit
def write_kernel(
    k: Side,
    v: Side,
    slots: Vector,
    ends: Ends,
    shape: Shape,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    K_FROM: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = tl.minimum(row, shape.rows - 1) // shape.heads, row % shape.heads
    slot = last_slots(ends, token, shape) if slots is None else element(slots, token)
    kept = (row < shape.rows) & (slot >= 0) & (slot < shape.slots)
    at = token, slot // shape.page_size, slot % shape.page_size, head
    for first in tl.static_range(0, max(DIM, V_DIM), WIDTH):
        columns = first + tl.arange(0, WIDTH)
        copy(k, at, kept, columns, (columns >= K_FROM) & (columns < DIM), (MANTISSA, BIAS, LARGEST))
        if V_DIM > 0:
            copy(v, at, kept, columns, columns < V_DIM, (MANTISSA, BIAS, LARGEST))
    valid = (slot >= -1) & (slot < shape.slots)
    if slots is None:
        tl.device_assert(valid, "kv_lens must count the new tokens, and page_table must name their pages")
    else:
        tl.device_assert(valid, "slots must be -1, or lie within the cache")
