"""Tile sizes for the Hopper kernel. They depend on head dims and options, and some on whether rows are long."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...hooks.analysis import leans
from ...hooks.graph import walk
from ...problem import ALIGNED_KEYS, FAR, Problem, Spec
from ..eight_bit.levels import width
from ..sizes import ceil_div

SHARED_BYTES = 227 * 1024
MAX_DIM = 256
LEAST_ROWS = 128
PERMUTES_V = True
"""The keys of its FP8 copy are in the order in which registers hold their weights."""
LONG_ROWS = 800
"""Keys enough to repay what four warpgroups waste at a causal edge."""
MANY_KEYS = 10240
"""Enough to repay the slow edge steps of three FP8 warpgroups."""
LEAST_LISTS = 64 << 20
"""Bytes that a mask hook's lists may take, or q's if that is more."""


@dataclass(frozen=True)
class Config:
    """Gluon's shapes are powers of two, so a head dim is one or two parts: 96 is 64 and 32."""

    qk_parts: tuple[int, ...]
    v_parts: tuple[int, ...]
    warpgroups: int
    """Consumers, with 64 query rows each."""
    keys: int
    hold_q: bool
    """Q's first part stays in registers, which spares shared memory a read on every step."""
    overlap: bool
    """A consumer exponentiates while its own P·V runs. With four, the others keep the tensor cores busy."""
    staged_bytes: int = 0
    """Of bias and mask for each score, if TMA brings them. Otherwise consumers load them element by element."""
    page_size: int = 0
    """0 unless K and V are paged."""
    stages: int = 2
    q_stages: int = 1
    halve_out: bool = False
    """The output's first part leaves in two halves, through a buffer half the size."""
    window: bool = False
    """Rows have a left edge, whose steps need a mask but no maximum."""
    flat: bool = False
    """The score hook only adds a table of distances, which may be the same all over a tile."""
    fades: bool = False
    """It only adds one that may fall without bound, so that far keys count for nothing."""
    precision: str = "exact"
    whole_tiles: bool = False
    """As in `Problem`."""
    run: int = 1
    """The bits in a row of a lane's word that the mask hook cannot tell apart."""
    skips: bool = False
    """A step leaves out its P·V if all its weights are negligible."""
    code: Any = None
    """A variant's, which `kernel` fills in."""

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def coded(self) -> bool:
        return self.precision == "fp8"

    @property
    def item_bytes(self) -> tuple[int, int]:
        """Of Q and K, and of V."""
        return 2 if self.precision == "exact" else 1, 1 if self.coded else 2

    @property
    def lead(self) -> int:
        """Steps before a tile's end at which the next is claimed. The earlier that is, the further apart the tiles
        of one head start, and the K and V of wide heads then leave L2 before all have used them."""
        return 2 if sum(self.qk_parts) > 128 else 512 // self.keys

    @property
    def box(self) -> int:
        """The keys of one copy, which never crosses a page's end."""
        return math.gcd(self.page_size, self.keys)

    @property
    def tile_bytes(self) -> tuple[int, int]:
        """Of K and of V."""
        return 2 * self.keys * sum(self.qk_parts), 2 * self.keys * sum(self.v_parts)

    def box_widths(self, parts: tuple[int, ...]) -> tuple[int, ...]:
        """A copy of part of a tile's rows cannot be wider than the swizzle."""
        return tuple(min(width, 64) for width in parts) if self.page_size else parts

    @property
    def align(self) -> int:
        """Key tiles start on a multiple of this. TMA starts a row of a bias only on 16 bytes."""
        if self.whole_tiles:
            return self.keys
        return max(self.box if self.page_size else 1, ALIGNED_KEYS if self.staged_bytes else 1)

    @property
    def all_held(self) -> bool:
        return self.hold_q and len(self.qk_parts) == 1

    @property
    def out_parts(self) -> tuple[int, ...]:
        return (self.v_parts[0] // (1 + self.halve_out), *self.v_parts[1:])

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of a consumer, and of a producer."""
        if self.warpgroups == 2 and not self.hold_q and sum(self.v_parts) <= 128 and not self.coded:
            return 232, 40
        return {2: (240, 24), 3: (160, 32), 4: (112, 32)}[self.warpgroups]

    @property
    def shared_bytes(self) -> int:
        key, value = sum(self.qk_parts) * self.item_bytes[0], sum(self.v_parts) * self.item_bytes[1]
        tiles = self.rows * (self.q_stages * key + 2 * sum(self.out_parts)) + self.stages * self.keys * (key + value)
        barriers_and_queue = 1024 * (1 + self.warpgroups + self.coded)
        return tiles + self.stages * self.rows * self.keys * self.staged_bytes + barriers_and_queue


def plane_stride(spec: Spec) -> int:
    """The stride of the TMA axis that batch and head share."""
    return math.gcd(spec.strides[0], spec.strides[2]) or 16


def unreachable(spec: Spec) -> str | None:
    """What TMA would need of this tensor that it lacks."""
    if not spec.vectorized or spec.shape[3] % 8:
        return "each head to be contiguous, to start on 16 bytes and to have a dim that is a multiple of 8"
    return "smaller strides" if _too_far(spec) else None


def _too_far(spec: Spec) -> bool:
    last_plane = (spec.shape[0] - 1) * spec.strides[0] + (spec.shape[2] - 1) * spec.strides[2]
    return last_plane // plane_stride(spec) >= 1 << 30 or spec.strides[1] >= 1 << 34


def _parts(dim: int) -> tuple[int, ...]:
    """TMA fills what lies past the true dim with zeros."""
    return next(parts for parts in ((32,), (64,), (64, 32), (128,), (128, 64), (256,)) if sum(parts) >= dim)


def _reads_keys(problem: Problem) -> bool:
    """Whether the score hook needs registers for the keys' positions, beyond what a table of distances gives."""
    score, part = problem.hooks.score, problem.relative
    nodes = walk([score] if score else [], lambda node: node is not part)
    return any(node.op == "variable" and node.value in ("kv", "distance") for node in nodes)


def repays_norms(problem: Problem) -> bool:
    """Whether attention takes long enough beside one more reading of q and k, which tells how far keys count."""
    return problem.q.shape[1] >= 1024 and min(problem.key_size, max(problem.left, problem.right)) >= 4096


def list_counts(problem: Problem, config: Config) -> tuple[int, int, int, int]:
    """A mask hook's lists: how many sequences, tiles of rows and heads have their own, and the most tiles in one."""
    (size, q_size, heads, _), uses = problem.q.shape, problem.hooks.mask.uses if problem.hooks.mask else frozenset()
    tiles = q_size // config.rows + problem.sequences + 1 if problem.packed else ceil_div(q_size, config.rows)
    steps = ceil_div(min(problem.key_size, problem.left + problem.right + config.rows), config.keys) + 1
    return size if "b" in uses or not problem.uniform else 1, tiles, heads if "h" in uses else 1, steps


def lists_too_large(problem: Problem) -> bool:
    """They have a word for each pair of tiles, which outgrows q only with very long or very many sequences.

    An invariant call takes the memory, since another kernel would give other bits.
    """
    if problem.hooks.mask is None or problem.invariant:
        return False
    return 4 * math.prod(list_counts(problem, configure(problem))) > max(2 * math.prod(problem.q.shape), LEAST_LISTS)


def _coded(problem: Problem) -> Config:
    qk_parts, v_parts = (width(problem.q.shape[3]),), (width(problem.v.shape[3]),)
    # Taller tiles read less from L2, which saves power. But sparse blocks have 128 rows, and with a wide V a third
    # warpgroup has no registers to overlap its products, and spills at an edge.
    narrow = v_parts == (64,)
    tall = problem.hooks.mask is None and (narrow or (problem.left == FAR and problem.keys_seen >= MANY_KEYS))
    config = Config(qk_parts, v_parts, 2 + tall, 128, hold_q=False, overlap=narrow or not tall, stages=4)
    return replace(config, q_stages=1 + config.overlap, precision="fp8", skips=problem.negligible > 0)


def configure(problem: Problem) -> Config:
    config = _coded(problem) if problem.precision == "fp8" else _exponential(problem)
    config = replace(config, whole_tiles=problem.whole_tiles)
    if problem.block_size and problem.tiled_blocks:
        return replace(config, run=math.gcd(problem.block_size[1], config.keys) // 4)
    return config


def _exponential(problem: Problem) -> Config:
    integers = problem.precision == "int8"
    qk_parts, v_parts = (
        (width(problem.q.shape[3]),) if integers else _parts(problem.q.shape[3]),
        _parts(problem.v.shape[3]),
    )
    dim, v_dim = sum(qk_parts), sum(v_parts)
    # Narrow heads are bound by the softmax, which more warpgroups hide. But tall tiles waste more at an edge.
    each_pair, tabulated = bool(problem.pairwise) or _reads_keys(problem), problem.relative is not None
    masked = problem.hooks.mask is not None
    plain = not (problem.paged or problem.invariant or each_pair or masked)
    plain &= not (problem.banded and (problem.packed or "q_lens" in problem.specs))
    long = problem.left == FAR and problem.hooks.score is None and problem.keys_seen >= LONG_ROWS
    if plain and max(dim, v_dim) <= 64 and (long or not problem.banded):
        config = Config(qk_parts, v_parts, 4, 64, hold_q=False, overlap=False)
    elif plain and (max(dim, v_dim) == 96 or (integers and not (problem.banded or tabulated))):
        config = Config(qk_parts, v_parts, 3, 64, hold_q=False, overlap=True)
    else:
        # Two warpgroups are faster with one product 128 wide than with one of 64 and one of 32.
        v_parts = (128,) if v_dim == 96 else v_parts
        wide = v_dim > 128 or dim > 192
        crowded = wide or each_pair or tabulated or problem.pads_keys or (masked and problem.hooks.score is not None)
        config = Config(qk_parts, v_parts, 2, 64 if wide or each_pair else 128, hold_q=not crowded, overlap=True)
    config = replace(config, precision=problem.precision)
    specs = problem.pairwise.values()
    if problem.pairwise_vectorized and not any(_too_far(x) or x.dtype == torch.float64 for x in specs):
        staged = replace(config, staged_bytes=sum(x.dtype.itemsize for x in specs))
        longer = replace(staged, keys=128 if max(dim, v_dim) <= 64 else 64)
        config = _deepest(longer) or _deepest(staged) or config
    hooks = problem.hooks
    # Where a table is flat or has faded depends on its range, which the batch's longest sequence sets.
    profiled = hooks.softmax and not (problem.pairwise or problem.invariant)
    if profiled and hooks.added is not None and hooks.added is problem.relative:
        steep = leans(hooks.added)
        fades = steep and problem.uniform and not (masked or integers)
        config = replace(config, flat=not (steep or masked or problem.softcap) and problem.scale > 0, fades=fades)
    deepest = _deepest(replace(config, window=(problem.left < FAR or config.fades) and not (masked or config.flat)))
    assert deepest is not None, "two stages fit for every head dim"
    return (
        replace(deepest, page_size=problem.k.shape[1]) if problem.paged and "staged_k" not in problem.specs else deepest
    )


def _deepest(config: Config) -> Config | None:
    """With as many stages as fit."""
    depths = (6, 4, 3, 2) if config.keys == 64 and config.warpgroups != 3 else (4, 3, 2)
    choices = [replace(config, stages=n, q_stages=q) for n in depths for q in (2, 1)]
    choices.append(replace(config, stages=2, q_stages=1, halve_out=True))
    return next((choice for choice in choices if choice.shared_bytes <= SHARED_BYTES), None)
