"""Joins attention over disjoint sets of keys: the splits of one call, or a caller's (out, lse) pairs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..hardware import Hardware
from ..problem import Spec
from .addressing import Vector, View, items_of, row_of, view
from .chaining import follow
from .launch import Launch, Number
from .program import Program
from .sizes import ceil_div, power_of_two
from .softmax import finish, normalized, online


class Partial(NamedTuple):
    """Each row's output is sums / total, and its LSE is reference + ln(total). No `total` means 1.

    Splits keep the two apart, because an LSE as large as finfo.min would swallow ln(total).
    """

    sums: Any
    reference: Any
    total: Any


class Shape(NamedTuple):
    rows: Any
    size: Any
    tokens: Any
    heads: Any
    copies: Any
    """Each part holds this many, one after another along the batch axis."""


def slots(name: str, shape: tuple[int, ...], device: torch.device) -> tuple[Partial, dict[str, Spec]]:
    """Partial results of `shape`, [batch, token, head, dim], and the one buffer that holds them."""
    rows, dim = math.prod(shape[:3]), shape[3]
    each_row = Spec.new((*shape[:3], 1), torch.float32, device)
    part = Partial(
        view(name, Spec.new(shape, torch.float32, device), hinted=True),
        view(name, each_row, offset=rows * dim),
        view(name, each_row, offset=rows * (dim + 1)),
    )
    return part, {name: Spec.new((rows * (dim + 2),), torch.float32, device)}


def merging(
    parts: tuple[Partial, ...],
    copies: int,
    block: int,
    out: Spec,
    lse: Spec | None,
    sinks: Vector | None,
    softmax: bool,
    target: Hardware,
) -> Launch:
    """A launch that writes the tensors `out` and `lse`, reading `block` copies at a time."""
    size, tokens, heads, dim = out.shape
    width = min(power_of_two(dim), 128)
    rows = max(1, 2048 // (block * width))
    shape = Shape(Number(size * tokens * heads), size, tokens, heads, copies)
    outputs = view("out", out, hinted=True), view("lse", lse)
    arguments = (
        parts,
        *outputs,
        sinks,
        shape,
        *map(tl.constexpr, (len(parts), rows, block, width, dim, softmax, target.chains)),
    )
    return Launch(
        merge_kernel, ceil_div(size * tokens * heads, rows) * ceil_div(dim, width), arguments, target, chained=True
    )


def merging_pairs(specs: tuple[Spec, ...], target: Hardware) -> Program:
    """`specs` are those of the tensors out, lse, out0, lse0, out1, lse1 and so on."""
    (out, lse), *pairs = ((x.as_tokens(), rows.as_rows()) for x, rows in zip(specs[::2], specs[1::2], strict=True))
    parts = tuple(
        Partial(view(f"out{i}", x, hinted=True), view(f"lse{i}", rows), None) for i, (x, rows) in enumerate(pairs)
    )
    return Program(out.device, [merging(parts, 1, 1, out, lse, None, True, target)], {})


@triton.jit
def absorb(state: tl.tuple, reference: tl.tensor, total: tl.tensor, sums: tl.tensor) -> Any:
    """Add parts, as [row, part] and [row, part, column], to each row's (maximum, total, sums)."""
    e, top, fade = online(reference, state[0], 1.0)
    return top, state[1] * fade + tl.sum(e * total, 1), state[2] * fade[:, None] + tl.sum(e[:, :, None] * sums, 1)


@triton.jit
def merge_kernel(
    parts: tl.tuple,
    out: View,
    lse: View,
    sinks: Vector,
    shape: Shape,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SOFTMAX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    SLICES: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // SLICES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % SLICES * WIDTH + tl.arange(0, WIDTH)
    exists = row < shape.rows
    head, token, batch = row % shape.heads, row // shape.heads % shape.tokens, row // shape.heads // shape.tokens

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for i in tl.static_range(PARTS):
        for first in range(0, shape.copies, BLOCK):
            copy = first + tl.arange(0, BLOCK)[None, :]
            at = (copy * shape.size + batch[:, None], token[:, None], head[:, None])
            real = exists[:, None] & (copy < shape.copies)
            reference = tl.load(row_of(parts[i].reference, *at), real, float("-inf"))
            address = items_of(parts[i].sums, row_of(parts[i].sums, *at)[:, :, None], columns[None, None, :])
            x = tl.load(address, real[:, :, None] & (columns < DIM)[None, None, :], 0.0)
            own = 1.0 if parts[i].total is None else tl.load(row_of(parts[i].total, *at), real, 0.0)
            # An empty part is the identity, whatever its output holds.
            x = tl.where(reference[:, :, None] == float("-inf"), 0.0, x.to(tl.float32))
            top, total, sums = absorb((top, total, sums), reference, own, x)

    factor, merged = finish(top, total, sinks, head, SOFTMAX)
    address = items_of(out, row_of(out, batch, token, head)[:, None], columns[None, :])
    tl.store(address, normalized(sums, factor), exists[:, None] & (columns < DIM)[None, :])
    if lse is not None:
        tl.store(row_of(lse, batch, token, head), merged, exists)
