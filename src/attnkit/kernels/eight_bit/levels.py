"""Whether a call gains from 8 bits, as a pure function of its shapes."""

from __future__ import annotations

import math

import torch

from ...problem import Problem

MAX_DIM = 128
SAVED = {"int8": 0.12e-15, "fp8": 0.33e-15}
"""Seconds for each FLOP, on an H100. Slower cards save more beside their memory's speed."""
BYTE, LAUNCHES = 0.5e-12, 15e-6
"""Seconds that the pre-pass takes, with a margin."""
KEPT = 0.25
"""A guess at the share of sparse blocks, which only the device knows."""


def obstacle(problem: Problem) -> str | None:
    """Why no kernel takes it in 8 bits."""
    if problem.paged:
        return "a paged call has no 8-bit path"
    if problem.invariant:
        return "the choice of precision depends on the batch, so it does not go with batch_invariant"
    if problem.q.dtype == torch.float32:
        return "only 16-bit inputs have an 8-bit path"
    if not all(32 < x.shape[3] <= MAX_DIM for x in (problem.q, problem.v)):
        return f"only head dims from 33 to {MAX_DIM} have an 8-bit path"
    return None


def repays(problem: Problem, precision: str) -> bool:
    copied = (problem.q, problem.k, problem.v)[: 2 + (precision == "fp8")]
    flops = problem.flops * (1 if problem.block_size is None else KEPT)
    return SAVED[precision] * flops > LAUNCHES + BYTE * 3 * sum(math.prod(x.shape) for x in copied)


def width(dim: int) -> int:
    """Of a copy."""
    return 64 if dim <= 64 else 128
