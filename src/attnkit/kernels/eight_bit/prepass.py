"""Makes the 8-bit copies, reading each tensor once.

Any vector may be taken from all keys, and any factor moved between a channel of q and the same one of k. So those come
from a sample of tokens. Only the scales of rows and tiles must cover every value.
"""

from __future__ import annotations

import math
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
from ..scores import pairwise
from ..sizes import ceil_div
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


def quantise(problem: Problem, target: Hardware, batch: Batch, permuted: bool = False) -> Quantised:
    """If `permuted`, V's keys are stored in the order in which Hopper's registers hold their weights."""
    copies = {name: (name, problem.specs[name]) for name in "qkv"}
    if problem.precision == "exact":
        return Quantised(None, [], {}, copies)
    (size, q_size, heads, dim), (_, k_size, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    device, count, keys = problem.q.device, problem.sequences, TILE.value
    q_spacing, spacing = (1 if problem.packed else ceil_div(n, keys) for n in (q_size, k_size))
    q_tiles, tiles = (count * n + problem.packed * (all // keys) for n, all in ((q_spacing, q_size), (spacing, k_size)))
    scratch = {
        "q8": Spec.new((size, q_size, heads, width(dim)), torch.int8, device),
        "k8": Spec.new((kv_heads, tiles, keys, width(dim)), torch.int8, device),
    }
    if problem.precision == "fp8":
        scratch["v8"] = Spec.new((kv_heads, tiles, width(v_dim), keys), torch.float8_e4m3fn, device)
    copies |= {
        name[0]: (name, x.as_tokens() if name == "q8" else x.arranged(1, 2, 0, 3)) for name, x in scratch.items()
    }
    pairs = [Copy(view(x[0], problem.specs[x[0]], hinted=True), view(*copies[x[0]], hinted=True)) for x in scratch]

    # A packed batch's tail counts as a sequence, whose statistics are read and never used.
    words = [(count + 1) * kv_heads * STATISTICS.value * keys, 2 * size * heads * q_size, 2 * kv_heads * tiles]
    starts = [sum(ceil_div(n, 32) * 32 for n in words[:i]) for i in range(4)]
    scratch["scales"] = Spec.new((starts[3] + kv_heads * tiles * keys,), torch.float32, device)
    channels, rows, headers, ratios = (Pointer("scales", torch.float32, True, start) for start in starts)
    scales = Scales(channels, rows, headers, ratios, heads, kv_heads, q_size, tiles, spacing)

    key_mask = view("mask", problem.specs["mask"]) if problem.pads_keys else None
    x = Tensors(pairs[0], pairs[1], pairs[2] if pairs[2:] else None, key_mask)
    constants = [*map(tl.constexpr, (dim, width(dim), v_dim, width(v_dim), target.chains))]
    options: dict[str, Any] = {"chained": True, "num_warps": WARPS}
    programs = math.prod((count, kv_heads, len(pairs)))
    sampling = Launch(sample_kernel, programs, (x, batch, scales, *constants), target, **options)
    arguments = (x, batch, scales, Grid(count, q_tiles, q_spacing), *constants, tl.constexpr(permuted))
    options |= {"maxnreg": REGISTERS} if target.vendor == "cuda" else {}
    programs = q_tiles * heads + tiles * kv_heads * (len(pairs) - 1)
    return Quantised(
        scales, [sampling, Launch(quantise_kernel, programs, arguments, target, **options)], scratch, copies
    )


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
