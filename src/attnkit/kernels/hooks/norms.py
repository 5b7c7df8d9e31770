"""Bounds each head's scores by its longest query and its longest key."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem
from ..addressing import View, tile_of, view
from ..chaining import follow
from ..launch import Launch, Pointer
from ..sizes import power_of_two

PARTS, TOKENS = tl.constexpr(32), tl.constexpr(64)


class Norms(NamedTuple):
    squares: Any
    """As [sequence, part, head], where k's heads follow q's."""
    heads: Any
    kv_heads: Any
    scale: Any
    measured: Any
    """0 if the call is too short to repay that."""


def measuring(problem: Problem, target: Hardware, room: Pointer, wanted: bool) -> tuple[Norms, list[Launch]]:
    """If the norms are wanted, `room` must have a word for each program."""
    (size, q_size, heads, dim), (_, k_size, kv_heads, _) = problem.q.shape, problem.k.shape
    # The excess covers all rounding.
    scale = 1.01 * abs(problem.scale)
    norms = Norms(room, heads, kv_heads, scale, int(wanted))
    views = view("q", problem.q, hinted=True), view("k", problem.k, hinted=True)
    constants = map(tl.constexpr, (dim, power_of_two(dim), target.chains))
    programs = size * PARTS.value * (heads + kv_heads)
    launch = Launch(norms_kernel, programs, (norms, *views, q_size, k_size, *constants), target, chained=True)
    return norms, [launch]


@triton.jit
def largest_product(norms: Norms, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """No scaled score is further from 0."""
    at = norms.squares + (sequence * PARTS + tl.arange(0, PARTS)) * (norms.heads + norms.kv_heads)
    q, k = tl.load(at + head), tl.load(at + norms.heads + head // (norms.heads // norms.kv_heads))
    return tl.sqrt(tl.max(q, 0)) * tl.sqrt(tl.max(k, 0)) * norms.scale


@triton.jit
def longest(
    x: View, place: tl.tuple, head: tl.tensor, size: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The greatest square of a length, in one part of a sequence. NaN counts as infinite."""
    tokens, items, found = tl.arange(0, TOKENS), tl.arange(0, WIDTH), tl.zeros([TOKENS], tl.float32)
    for first in range(place[1] * TOKENS, size, PARTS * TOKENS):
        real = (tokens < size - first)[:, None] & (items < DIM)[None, :]
        values = tl.load(tile_of(x, place[0], first, head, tokens, items), real, 0.0).to(tl.float32)
        squares = tl.sum(values * values, 1)
        # Squares that underflow add up to less than this.
        found = tl.maximum(found, tl.where(squares == squares, squares + 1e-30, float("inf")))
    return tl.max(found, 0)


@triton.jit
def norms_kernel(
    norms: Norms,
    q: View,
    k: View,
    q_size: tl.tensor,
    k_size: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    rest, head = tl.program_id(0) // (norms.heads + norms.kv_heads), tl.program_id(0) % (norms.heads + norms.kv_heads)
    if head < norms.heads:
        found = longest(q, (rest // PARTS, rest % PARTS), head, q_size, DIM, WIDTH)
    else:
        found = longest(k, (rest // PARTS, rest % PARTS), head - norms.heads, k_size, DIM, WIDTH)
    tl.store(norms.squares + tl.program_id(0), found)
