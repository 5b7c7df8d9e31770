"""Makes the 8-bit copies, reading each tensor once.

Any vector may be taken from all keys, and any factor moved between a channel of q and the same one of k. So those come
from a sample of tokens. Only the scales of rows and tiles must cover every value.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import View, items_of, row_of, tile_of, view
from ..batch import Batch, Sequence, sequence
from ..chaining import follow
from ..launch import Launch, Pointer
from ..program import Program
from ..scores import pairwise
from ..sizes import ceil_div
from ..survey import survey
from .levels import width
from .scales import (
    FP8_MAX,
    K_MEAN,
    K_SIZE,
    Q_SIZE,
    STATISTICS,
    TILE,
    V_SIZE,
    Scales,
    header_address,
    ratios_address,
    row_address,
    statistic,
    tile_number,
)

WARPS, REGISTERS = 8, 128
TINY = tl.constexpr(1e-30)
UNEVEN = tl.constexpr(2.5)
"""If a tile's largest key is this many times its typical one, each key gets a scale of its own."""


class Copy(NamedTuple):
    source: Any
    target: Any
    """q's is [batch, token, head, item], k's [tile, key, head, item], and v's [tile, item, head, key]."""


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    key_mask: Any


class Grid(NamedTuple):
    sequences: Any
    q_tiles: Any
    q_spacing: Any


class Quantised(NamedTuple):
    scales: Scales | None
    launches: list[Launch]
    scratch: dict[str, Spec]
    copies: dict[str, tuple[str, Spec]]
    """The name and layout of what a kernel reads for q, k and v."""


def _tiles(problem: Problem, tokens: int) -> tuple[int, int]:
    """Their spacing, as in `Scales`, and their number."""
    spacing = 1 if problem.packed else ceil_div(tokens, TILE.value)
    return spacing, problem.sequences * spacing + problem.packed * (tokens // TILE.value)


def _scale_starts(problem: Problem) -> list[int]:
    """In `key_scales`: of the headers, of the ratios, and its end."""
    kv_heads, (_, tiles) = problem.k.shape[2], _tiles(problem, problem.k.shape[1])
    # A packed batch's tail counts as a sequence, whose statistics are read and never used.
    words = (problem.sequences + 1) * STATISTICS.value * TILE.value, 2 * tiles, tiles * TILE.value
    return list(itertools.accumulate(ceil_div(kv_heads * n, 32) * 32 for n in words))


def key_copies(problem: Problem) -> dict[str, Spec]:
    """All that a kernel reads in place of k, and for FP8 of v."""
    (_, k_size, kv_heads, dim), device = problem.k.shape, problem.k.device
    tiles = _tiles(problem, k_size)[1]
    copies = {"k8": Spec.new((kv_heads, tiles, TILE.value, width(dim)), torch.int8, device)}
    if problem.precision == "fp8":
        copies["v8"] = Spec.new((kv_heads, tiles, width(problem.v.shape[3]), TILE.value), torch.float8_e4m3fn, device)
    return copies | {"key_scales": Spec.new((_scale_starts(problem)[2],), torch.float32, device)}


def quantise(
    problem: Problem, target: Hardware, batch: Batch, permuted: bool = False, queries: bool = True
) -> Quantised:
    """If `permuted`, V's keys are stored in the order in which Hopper's registers hold their weights.

    A call may bring its `key_copies`. One without `queries` makes them, and only samples q.
    """
    copies = {name: (name, problem.specs[name]) for name in "qkv"}
    if problem.precision == "exact":
        return Quantised(None, [], {}, copies)
    (size, q_size, heads, dim), (_, k_size, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    device, count, of_keys = problem.q.device, problem.sequences, key_copies(problem)
    (q_spacing, q_tiles), (spacing, tiles) = _tiles(problem, q_size * queries), _tiles(problem, k_size)
    scratch = {
        "q8": Spec.new((size, q_size * queries, heads, width(dim)), torch.int8, device),
        "row_scales": Spec.new((2 * size * heads * q_size * queries,), torch.float32, device),
    }
    copies["q"] = "q8", scratch["q8"].as_tokens()
    copies |= {name[0]: (name, of_keys[name].arranged(1, 2, 0, 3)) for name in ("k8", "v8") if name in of_keys}
    q, k, v = (
        None if copy[0] == name else Copy(view(name, problem.specs[name], hinted=True), view(*copy, hinted=True))
        for name, copy in copies.items()
    )
    starts = 0, *_scale_starts(problem)[:2]
    channels, headers, ratios = (Pointer("key_scales", torch.float32, True, start) for start in starts)
    rows = Pointer("row_scales", torch.float32, True)
    scales = Scales(channels, rows, headers, ratios, heads, kv_heads, q_size, tiles, spacing)

    x = Tensors(q, k, v, view("mask", problem.specs["mask"]) if problem.pads_keys else None)
    constants = [*map(tl.constexpr, (dim, width(dim), v_dim, width(v_dim), target.chains))]
    options: dict[str, Any] = {"chained": True, "num_warps": WARPS}
    kinds = 0 if "k8" in problem.specs else 1 + (v is not None)
    sampling = Launch(sample_kernel, count * kv_heads * (1 + kinds), (x, batch, scales, *constants), target, **options)
    arguments = (x, batch, scales, Grid(count, q_tiles * queries, q_spacing), *constants, tl.constexpr(permuted))
    options |= {"maxnreg": REGISTERS} if target.vendor == "cuda" else {}
    copying = Launch(
        quantise_kernel, q_tiles * queries * heads + tiles * kv_heads * kinds, arguments, target, **options
    )
    if not kinds:
        return Quantised(scales, [copying], scratch, copies)
    return Quantised(scales, [sampling, copying], scratch | (of_keys if queries else {}), copies)


def copying_keys(problem: Problem, target: Hardware, permuted: bool) -> Program:
    """Fills the tensors of `key_copies`, for other calls to bring."""
    batch, launches, scratch = survey(problem, target)
    eight = quantise(problem, target, batch, permuted, queries=False)
    return Program(problem.q.device, launches + eight.launches, scratch | eight.scratch)


@triton.jit
def real_keys(x: Tensors, seq: Sequence, index: tl.tensor, key: tl.tensor) -> tl.tensor:
    real = key < seq.end
    if x.key_mask is not None:
        real &= pairwise(x.key_mask, index, 0, 0, key, real) != 0
    return real


@triton.jit
def largest(values: tl.tensor) -> tl.tensor:
    """Each token's largest size. As integers, NaN and infinity come out on top."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def typical(sizes: tl.tensor) -> tl.tensor:
    """The geometric mean of those that are finite and not 0."""
    counts = (sizes > 0) & (sizes < float("inf"))
    logs = tl.sum(tl.log2(tl.where(counts, sizes, 1.0)), 0)
    return tl.exp2(logs / tl.maximum(tl.sum(counts.to(tl.float32), 0), 1.0))


@triton.jit
def describe_sample(
    x: View,
    rows: tl.tensor,
    real: tl.tensor,
    at: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WHICH: tl.constexpr,
) -> None:
    """Stores each channel's size beside the largest one's, and for K its mean. Outlying tokens are left out."""
    items = tl.arange(0, WIDTH)
    values = tl.load(items_of(x, rows[:, None], items[None, :]), real[:, None] & (items < DIM)[None, :], 0.0)
    sizes = largest(values.to(tl.float32))
    real &= sizes * 0.25 <= typical(sizes)
    share = 1 / tl.maximum(tl.sum(real.to(tl.float32), 0), 1.0)
    values = tl.where(real[:, None], values.to(tl.float32), 0.0)
    if WHICH == K_SIZE:
        mean = tl.sum(values * share, 0)
        tl.store(at + (K_MEAN - K_SIZE) * TILE + items, mean)
        values = tl.where(real[:, None], values - mean[None, :], 0.0)
    size = tl.sum(tl.abs(values) * share, 0) + TINY
    # The floor bounds the harm of a channel that is small only in the sample.
    tl.store(at + items, tl.maximum(size / tl.max(size, 0), 1 / 256 if WHICH == V_SIZE else 1 / 64))


@triton.jit
def spread(count: tl.tensor) -> tl.tensor:
    """TILE of so many tokens. The golden ratio falls in step with no period, such as an image's width."""
    return ((tl.arange(0, TILE) * 40503 % 65536).to(tl.int64) * count >> 16).to(tl.int32)


@triton.jit
def sample_kernel(
    x: Tensors,
    batch: Batch,
    scales: Scales,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    KINDS: tl.constexpr = 2 if x.v is None else 3
    rest, kind = tl.program_id(0) // KINDS, tl.program_id(0) % KINDS
    index, kv_head = rest // scales.kv_heads, rest % scales.kv_heads
    seq, dense = sequence(batch, index), index % batch.size
    key = seq.first + spread(seq.end - seq.first)
    real = real_keys(x, seq, index, key)
    if kind == 0:
        group, row = scales.heads // scales.kv_heads, spread(seq.q_len)
        rows = row_of(x.q.source, dense, seq.q_start + row, kv_head * group + tl.arange(0, TILE) % group)
        describe_sample(
            x.q.source, rows, row < seq.q_len, statistic(scales, index, kv_head, Q_SIZE), DIM, WIDTH, Q_SIZE
        )
    elif kind == 1:
        rows = row_of(x.k.source, dense, seq.k_start + key, kv_head)
        describe_sample(x.k.source, rows, real, statistic(scales, index, kv_head, K_SIZE), DIM, WIDTH, K_SIZE)
    elif x.v is not None:
        rows = row_of(x.v.source, dense, seq.k_start + key, kv_head)
        describe_sample(x.v.source, rows, real, statistic(scales, index, kv_head, V_SIZE), V_DIM, V_WIDTH, V_SIZE)


@triton.jit
def owner(batch: Batch, grid: Grid, spacing: tl.tensor, tile: tl.tensor, KEYS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's sequence, and its first token within that."""
    index, span = tl.where(batch.size > 1, tile // spacing, 0), tl.where(batch.size > 1, 1, grid.sequences)
    while span > 1:
        half = span // 2
        later = sequence(batch, index + half)
        first = tile_number(later.k_start if KEYS else later.q_start, index + half, spacing, 0)
        index, span = tl.where(first <= tile, index + half, index), span - half
    seq = sequence(batch, index)
    return index, (tile - tile_number(seq.k_start if KEYS else seq.q_start, index, spacing, 0)) * TILE


@triton.jit
def balance(scales: Scales, index: tl.tensor, kv_head: tl.tensor, items: tl.tensor) -> tl.tensor:
    """k is multiplied by this and q divided, so that a channel which is large in one is shared between them."""
    q_size = tl.load(statistic(scales, index, kv_head, Q_SIZE) + items)
    return tl.sqrt(q_size / tl.load(statistic(scales, index, kv_head, K_SIZE) + items))


@triton.jit
def integers(values: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to the nearest, at four times the speed of a conversion."""
    return (values * (127 / sizes)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_tile(
    x: View, place: tl.tuple, tokens: tl.tensor, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    items = tl.arange(0, WIDTH)
    return tl.load(tile_of(x, *place, tokens, items), real[:, None] & (items < DIM)[None, :], 0.0).to(tl.float32)


@triton.jit
def copy_queries(
    x: Copy, batch: Batch, scales: Scales, grid: Grid, job: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    head = job % scales.heads
    index, first = owner(batch, grid, grid.q_spacing, job // scales.heads, False)
    seq, kv_head = sequence(batch, index), head // (scales.heads // scales.kv_heads)
    tokens, items, place = tl.arange(0, TILE), tl.arange(0, WIDTH), (index % batch.size, seq.q_start + first, head)
    real = tokens < seq.q_len - first
    q = load_tile(x.source, place, tokens, real, DIM, WIDTH)
    shift = tl.sum(q * tl.load(statistic(scales, index, kv_head, K_MEAN) + items)[None, :], 1)
    q *= (1 / balance(scales, index, kv_head, items))[None, :]
    sizes = largest(q) + TINY
    tl.store(tile_of(x.target, *place, tokens, items), integers(q, sizes), real[:, None])
    at = row_address(scales, place[0], head, place[1] + tokens)
    tl.store(at, sizes / 127, real)
    tl.store(at + 1, shift, real)


@triton.jit
def copy_keys(
    x: Copy, scales: Scales, where: tl.tuple, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    index, tile, place = where
    tokens, items, kv_head = tl.arange(0, TILE), tl.arange(0, WIDTH), place[2]
    k = load_tile(x.source, place, tokens, real, DIM, WIDTH)
    k -= tl.load(statistic(scales, index, kv_head, K_MEAN) + items)[None, :]
    k *= balance(scales, index, kv_head, items)[None, :]
    sizes = tl.where(real, largest(k), 0.0)
    top = tl.max(sizes.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True) + TINY
    # A key that is hidden needs the step that looks at each key too.
    uneven = (top / UNEVEN > typical(sizes)) | (tl.min(real.to(tl.int32), 0) == 0)
    sizes = tl.where(uneven, sizes + TINY, top)
    tl.store(tile_of(x.target, tile, 0, kv_head, tokens, items), integers(k, sizes))
    tl.store(ratios_address(scales, kv_head, tile) + tokens, sizes / top)
    scale = tl.where(top < float("inf"), top / 127, float("nan"))
    tl.store(header_address(scales, kv_head, tile), tl.where(uneven, -scale, scale))


@triton.jit
def copy_values(
    x: Copy, scales: Scales, where: tl.tuple, order: tl.tensor, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    index, tile, place = where
    items, kv_head = tl.arange(0, WIDTH), place[2]
    v = load_tile(x.source, place, order, real, DIM, WIDTH)
    # 2^-8 is the floor of a channel's size, so this cannot overflow.
    v *= (2.0**-8 / tl.load(statistic(scales, index, kv_head, V_SIZE) + items))[None, :]
    sizes = largest(v)
    sound = sizes < float("inf")
    top = tl.max(tl.where(sound, sizes, 0.0), 0) + TINY
    # The conversion would clip an infinity.
    v *= tl.where(sound, FP8_MAX / top, float("nan"))[:, None]
    stored = v.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(tile_of(x.target, tile, 0, kv_head, items, tl.arange(0, TILE)), stored.T)
    tl.store(header_address(scales, kv_head, tile) + 1, top * (2.0**8 / FP8_MAX))


@triton.jit
def quantise_kernel(
    x: Tensors,
    batch: Batch,
    scales: Scales,
    grid: Grid,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    V_DIM: tl.constexpr,
    V_WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
    PERMUTED: tl.constexpr,
) -> None:
    follow(CHAINED)
    job, each = tl.program_id(0) - grid.q_tiles * scales.heads, scales.tiles * scales.kv_heads
    if job < 0:
        copy_queries(x.q, batch, scales, grid, tl.program_id(0), DIM, WIDTH)
    else:
        tile, key = job % each // scales.kv_heads, tl.arange(0, TILE)
        index, first = owner(batch, grid, scales.spacing, tile, True)
        seq = sequence(batch, index)
        where = index, tile, (index % batch.size, seq.k_start + first, job % scales.kv_heads)
        if job < each:
            copy_keys(x.k, scales, where, real_keys(x, seq, index, first + key), DIM, WIDTH)
        elif x.v is not None:
            order = key // 16 * 16 + key % 16 // 4 * 2 + key // 2 % 2 * 8 + key % 2 if PERMUTED else key
            copy_values(x.v, scales, where, order, real_keys(x, seq, index, first + order), V_DIM, V_WIDTH)
