"""The means of blocks of tokens, for a sparse prediction."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import Vector, View, tile_of, vector, view
from ..launch import Launch, Pointer
from ..lengths import padded_length
from ..program import Program
from ..scores import pairwise
from ..sizes import power_of_two

ITEMS = 16384
"""That a program loads at a time."""


def pooling(problem: Problem, pools: dict[str, Spec], target: Hardware) -> Program:
    assert problem.block_size is not None
    launches = []
    for name, spec in pools.items():
        x, keys = problem.specs[name], name != "q"
        lens = vector(problem.specs, "kv_lens" if keys else "q_lens")
        mask = view("mask", problem.specs["mask"]) if keys and problem.pads_keys else None
        shape, width = (*x.shape[1:3], spec.shape[2], problem.block_size[keys]), power_of_two(x.shape[3])
        constants = map(tl.constexpr, (x.shape[3], width, min(ITEMS // width, 128)))
        arguments = (
            view(name, x, hinted=True),
            lens,
            mask,
            Pointer(f"pooled_{name}", torch.float32),
            shape,
            *constants,
        )
        launches.append(Launch(pooling_kernel, math.prod(spec.shape[:3]), arguments, target, num_warps=8))
    return Program(problem.q.device, launches, {f"pooled_{name}": spec for name, spec in pools.items()})


@triton.jit
def pooling_kernel(
    x: View,
    lens: Vector,
    mask: View,
    pooled: tl.tensor,
    shape: tl.tuple,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    size, heads, blocks, block_size = shape
    rest, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, block = rest // blocks, rest % blocks
    tokens, items = tl.arange(0, TOKENS), tl.arange(0, WIDTH)
    stop = tl.minimum((block + 1) * block_size, padded_length(lens, batch, size, True))
    sums, squares, count = tl.zeros([WIDTH], tl.float32), tl.zeros([TOKENS], tl.float32), tokens * 0
    for first in range(block * block_size, stop, TOKENS):
        real = tokens < stop - first
        if mask is not None:
            real &= pairwise(mask, batch, 0, 0, first + tokens, real) != 0
        values = tl.load(tile_of(x, batch, first, head, tokens, items), real[:, None] & (items < DIM)[None, :], 0.0)
        values = values.to(tl.float32)
        sums, squares, count = sums + tl.sum(values, 0), squares + tl.sum(values * values, 1), count + real.to(tl.int32)
    total = tl.sum(count, 0).to(tl.float32)
    at = pooled + ((batch * heads + head).to(tl.int64) * blocks + block) * (DIM + 2)
    tl.store(at + items, sums / tl.maximum(total, 1.0), items < DIM)
    tl.store(at + DIM, tl.sum(squares, 0) / tl.maximum(total, 1.0))
    tl.store(at + DIM + 1, total)
