"""Tile sizes and key splits for the portable kernel, as pure functions of the problem and the card."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...hardware import Hardware
from ...problem import ALIGNED_KEYS, FAR, TILE, Problem
from ..eight_bit.levels import width as copy_width
from ..sizes import ceil_div, power_of_two

FEW_ROWS = 16
FEW_SEQUENCES = 64
"""So many packed ones a program searches for itself."""
SHORT_ROWS = 512
KEYS_TO_SKIP = 512
WIDEST = 256
"""Wider q and k are multiplied in slices, and a wider V is shared out among programs."""
MIN_KEYS_TO_SPLIT = (512, 1024)
"""For few rows, and for more. Below this the second launch costs more than it saves."""
MIN_KEYS_IN_SPLIT = (64, 128)
LONG_SPLIT = 512
"""Keys past which two programs on each processor gain more than their parts cost to merge."""
WORKSPACE_BYTES = 48 << 20
SHRINK: tuple[tuple[str, Any], ...] = (
    ("stages", 2),
    ("keys", 32),
    ("rows", 64),
    ("stages", 1),
    ("rows", 32),
    ("keys", 16),
    ("rows", 16),
)
"""What to give up, in order, until a tile fits."""


@dataclass(frozen=True)
class Config:
    rows: int
    """A row is one query of one head. The heads of a group sit side by side, so they share each K/V load."""
    keys: int
    stages: int
    warps: int
    group: int
    dim: int
    v_dim: int
    width: int
    """The padded head dim, or a slice of it."""
    v_width: int
    align: int
    """Key tiles start on a multiple of this, so that a bias or mask loads in whole vectors."""
    precision: str
    registers: int | None
    apart: bool
    """A packed tile takes its sequences one at a time: if the batch must not matter, hooks see positions, or
    its tokens are 8-bit copies."""
    fp8: bool
    coarse: bool
    """Sparse blocks are looked up before the walk, and masked. In a small call, skipping them takes longer."""
    chained: bool

    def tile_bytes(self, item: int) -> int:
        """Roughly what Q and the stages of K and V take."""
        return item * (self.rows * self.width + self.stages * self.keys * (self.width + self.v_width))


def padded(dim: int) -> int:
    return max(16, power_of_two(dim))


def precision(problem: Problem, target: Hardware) -> str:
    """Six bfloat16 products keep all 24 bits of a float32 one, at four times the speed of NVIDIA's scalar units."""
    return "bf16x6" if problem.q.dtype == torch.float32 and target.vendor == "cuda" else "ieee"


def configs(problem: Problem, target: Hardware) -> tuple[Config, ...]:
    """The best tile first, then ever smaller ones for cards with less shared memory."""
    dim, v_dim, item = problem.q.shape[3], problem.v.shape[3], problem.q.dtype.itemsize
    eight, fp8 = problem.precision != "exact", problem.precision == "fp8"
    # A copy's padding is zeros, so all of its width is read.
    dim = copy_width(dim) if eight else dim
    width, v_width = padded(dim) if dim <= WIDEST else 64, min(padded(v_dim), WIDEST)
    widest, rows = max(width, v_width), problem.mean_lengths[0] * problem.group
    single, registers = problem.q.dtype == torch.float32, None
    gathers = problem.hooks.gathers or (problem.pairwise and (problem.packed or not problem.pairwise_aligned))
    small = math.prod(problem.q.shape[:3]) <= 128 * target.processors
    if problem.invariant:
        tile = (64 if widest <= 128 else 32, 32, 2 if single else 3, 4)
    elif rows <= FEW_ROWS:
        # Where programs share a processor, narrow heads gain more from fewer barriers than from more warps.
        tuned, crowded = target.arch == 90 and not single, problem.sequences * problem.k.shape[2] > target.processors
        warps = 2 if tuned and crowded and widest <= 64 and not problem.packed else 4
        tile = (16, 32 if single else 64, 4 if tuned and widest == 128 else 3, warps)
    elif single:
        tile = (64 if widest <= 128 else 32, 32, 2, 4)
    elif widest > 128 or dim > WIDEST or gathers:
        tile = (64, 32, 3, 4)
    elif fp8:
        tile = (64, 128, 2, 4)
    elif small:
        tile = (64, 64, 3, 4)
    elif rows <= SHORT_ROWS:
        tile = (64, 32, 3, 4)
        # Short sequences are bound by memory latency, so blocks in flight count for more than registers.
        if target.arch == 90 and not (problem.pairwise or eight):
            registers = 96 if widest <= 64 else 168
    else:
        tile = (128, 64, 3, 4 if widest <= 64 else 8)
    align = ALIGNED_KEYS if problem.pairwise_aligned and not problem.packed else 1
    wide = problem.tiled_blocks and (problem.block_size or (1, 1))[1] % TILE == 0 and problem.left == FAR
    coarse = (
        wide
        and small
        and not problem.packed
        and rows > FEW_ROWS
        and problem.key_size <= KEYS_TO_SKIP
        and not problem.invariant
    )
    config = Config(
        *tile,
        problem.group,
        dim,
        v_dim,
        width,
        v_width,
        align,
        precision(problem, target),
        registers,
        problem.invariant or eight or bool(problem.hooks.scoring_uses - {"s", "h"}) or problem.hooks.mask is not None,
        fp8,
        coarse,
        target.chains,
    )
    if target.vendor == "hip":
        config = replace(config, stages=2)
    return _fitting(config, item, target.shared_bytes)


@functools.cache
def _fitting(best: Config, item: int, shared_bytes: int) -> tuple[Config, ...]:
    return tuple(config for config in _shrinking(best) if config.tile_bytes(item) <= shared_bytes)


def _shrinking(config: Config) -> Iterator[Config]:
    yield config
    for name, limit in SHRINK:
        if getattr(config, name) > limit:
            config = replace(config, **{name: limit})
            yield config


def needs_survey(problem: Problem) -> bool:
    """Whether its lengths repay a table. Each batch of an invariant call has the same kernel."""
    many = problem.packed and problem.sequences > FEW_SEQUENCES
    return not problem.has_lengths or many or problem.pads_keys or problem.invariant or problem.precision != "exact"


def programs(problem: Problem, config: Config) -> tuple[int, int]:
    """Row tiles for each KV head and dense sequence, and programs for each split."""
    size, q_size = problem.q.shape[:2]
    tiles = ceil_div(q_size * config.group, config.rows)
    return tiles, size * tiles * problem.k.shape[2] * ceil_div(config.v_dim, config.v_width)


def splits(problem: Problem, config: Config, target: Hardware) -> int:
    """Into how many parts each tile's keys go, so that few queries still fill the card."""
    q_len, kv_len = problem.mean_lengths
    keys = min(kv_len, problem.left + problem.right + config.rows)
    if problem.packed:
        keys = min(keys * max(1, config.rows / (q_len * config.group)), problem.k.shape[1])
    if problem.invariant or keys < MIN_KEYS_TO_SPLIT[config.rows > FEW_ROWS]:
        return 1
    part_bytes = 4 * math.prod(problem.q.shape[:3]) * (config.v_dim + 2)
    each = programs(problem, config)[1]
    wanted = (1 + (keys * each > LONG_SPLIT * target.processors)) * target.processors // each
    return max(1, min(wanted, int(keys) // MIN_KEYS_IN_SPLIT[config.rows > FEW_ROWS], WORKSPACE_BYTES // part_bytes))
