"""Reads a call's offsets, lengths and key-padding mask on the GPU, checks them and writes `Batch`'s tables."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import ALIGNED_KEYS, TILE, Problem, Spec
from ..addressing import Vector, View, element, items_of, row_of, vector, view
from ..batch import FIELDS, Batch, Sequence, key_words, lane_keys
from ..chaining import follow
from ..launch import Launch, Number, Pointer
from ..sizes import ceil_div

CHUNK = tl.constexpr(1024)


class Metadata(NamedTuple):
    sequences: Any
    key_capacity: Any
    cu_q: Any
    cu_k: Any
    q_lens: Any
    kv_lens: Any
    q_offsets: Any
    q_offset: Any
    left: Any
    right: Any
    key_mask: Any
    paged: Any
    position_limit: Any
    row_limit: Any


class Planned(NamedTuple):
    """The part of a paged step's plan that says which requests a kernel takes."""

    kinds: Any
    q_lens: Any
    kind: Any
    """Theirs."""
    k_starts: Any
    blocks: Any
    """The address of the number of processors that it should use."""


class Survey(NamedTuple):
    batch: Batch
    launches: list[Launch]
    scratch: dict[str, Spec]


def metadata(problem: Problem) -> Metadata:
    def distance(keys: int) -> Number | int:
        """The default offset is within 2**30, so its sums fit 32 bits."""
        return (
            min(keys, (1 << 30) - 1) if problem.q_offset is None and "q_offset" not in problem.specs else Number(keys)
        )

    return Metadata(
        problem.sequences,
        problem.key_capacity,
        cu_q=vector(problem.specs, "cu_seqlens_q"),
        cu_k=vector(problem.specs, "cu_seqlens_k"),
        q_lens=vector(problem.specs, "q_lens"),
        kv_lens=vector(problem.specs, "kv_lens"),
        q_offsets=vector(problem.specs, "q_offset"),
        q_offset=None if problem.q_offset is None else Number(problem.q_offset),
        left=distance(problem.left),
        right=distance(problem.right),
        key_mask=view("mask", problem.specs["mask"]) if problem.pads_keys else None,
        paged=1 if problem.paged else None,
        position_limit=problem.position_limit,
        row_limit=problem.hooks.limits.get("row"),
    )


def survey(
    problem: Problem, target: Hardware, tile: tuple[int, int] | None = None, planned: Planned | None = None
) -> Survey:
    """A kernel whose (rows, keys) tiles stay within one sequence passes their size; any other gets `owners`."""
    size, q_size, k_size = problem.q.shape[0], problem.q.shape[1], problem.key_size
    offset = problem.offset(q_size, k_size) if problem.uniform and problem.hooks.placed else 0
    batch = Batch(size, q_size, k_size, *problem.band(q_size, k_size), offset)
    if problem.uniform:
        return Survey(batch, [], {})
    count = problem.sequences + ("cu_seqlens_q" in problem.specs or planned is not None)
    sizes = {"table": count * FIELDS.value}
    if tile:
        sizes["counter"] = 1
        if problem.packed:
            sizes["tiles"] = 1 + 2 * (q_size // tile[0] + count)
        if problem.pads_keys:
            sizes["key_bits"] = count * ceil_div(k_size, tile[1]) * 4
    elif problem.packed:
        sizes["owners"] = q_size
    used = 0
    for name, words in sizes.items():
        batch = batch._replace(**{name: Pointer("tables", torch.int32, offset=used)})
        used += words
    align = TILE if problem.whole_tiles else ALIGNED_KEYS if problem.pairwise_vectorized else 1
    arguments = (
        metadata(problem),
        batch,
        planned,
        *map(
            tl.constexpr,
            (*(tile or (0, 0)), align, target.chains),
        ),
    )
    launch = Launch(survey_kernel, count, arguments, target, chained=True, num_warps=4, debug=True)
    return Survey(batch, [launch], {"tables": Spec.new((used,), torch.int32, problem.q.device)})


@triton.jit
def survey_kernel(
    meta: Metadata,
    batch: Batch,
    planned: Planned,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    ALIGN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    index = tl.program_id(0)
    q_start, rows, q_len, k_start, first, end, low, high, holes, offset = measure(
        meta, index, batch.q_size, batch.k_size
    )
    if planned is not None:
        rows = planned_rows(planned, index, meta.sequences)
        k_start = element(planned.k_starts, tl.minimum(index, meta.sequences - 1))
        tl.device_assert((rows == 0) | (rows == q_len), "the plan is stale: refresh it after offsets change")
    elif meta.paged is not None:
        k_start = index * batch.k_size
    if meta.key_mask is not None:
        mask = row_of(meta.key_mask, index, index * 0, index * 0)
        first, end, holes = mask_extent(meta.key_mask, mask, end, ALIGN)
        if batch.key_bits is not None:
            pack_mask(meta.key_mask, mask, first, end * holes, key_words(batch, index, TILE_KEYS), TILE_KEYS)

    seq = Sequence(q_start, rows, q_len, k_start, first, end, low, high, holes, offset)
    for field in tl.static_range(FIELDS):
        tl.store(batch.table + index.to(tl.int64) * FIELDS + field, seq[field])
    if batch.owners is not None:
        for start in range(0, rows, CHUNK):
            token = start + tl.arange(0, CHUNK)
            tl.store(batch.owners + q_start + token, index, token < rows)
    if batch.tiles is not None and (rows > 0) | (index == meta.sequences):
        list_tiles(meta, batch, planned, index, rows, TILE_ROWS)
    if batch.counter is not None:
        tl.store(batch.counter, 0, index == 0)


@triton.jit
def measure(meta: Metadata, index: tl.tensor, q_size: tl.tensor, k_size: tl.tensor) -> Sequence:
    """A sequence, as its offsets and lengths give it. Only a kernel compiled with `debug` asserts."""
    zero, real = index * 0, index * (index < meta.sequences)
    if meta.cu_q is not None:
        q_start, q_len = packed_span(meta.cu_q, index, meta.sequences, q_size)
        rows = tl.where(index < meta.sequences, q_len, q_size - q_start)
    elif meta.paged is not None:
        q_start, q_len, rows = index, zero + 1, zero + 1
    else:
        q_start, q_len, rows = zero, padded_length(meta.q_lens, index, q_size), q_size
    if meta.cu_k is not None:
        k_start, kv_len = packed_span(meta.cu_k, index, meta.sequences, k_size)
    else:
        k_start, kv_len = zero, padded_length(meta.kv_lens, real, k_size)
    tl.device_assert(kv_len <= meta.key_capacity, "a sequence has more keys than the bias, mask, blocks or a table")
    if meta.row_limit is not None:
        tl.device_assert(q_len <= meta.row_limit, "a sequence has more queries than the blocks cover")
    kv_len = tl.minimum(kv_len, meta.key_capacity)

    offset = offset_of(meta, real, q_len, kv_len)
    if meta.position_limit is not None:
        within = (offset >= -meta.position_limit) & (offset <= meta.position_limit - q_len)
        tl.device_assert((q_len == 0) | within, "a query's position is outside the variant's table, or past 2**28")
    low = tl.minimum(tl.maximum(offset - meta.left, -q_len), kv_len).to(tl.int32)
    high = tl.minimum(tl.maximum(offset + meta.right + 1, -q_len), kv_len).to(tl.int32)
    return Sequence(q_start, rows, q_len, k_start, zero, kv_len, low, high, zero, offset.to(tl.int32))


@triton.jit
def offset_of(meta: Metadata, index: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    if meta.q_offsets is not None:
        return element(meta.q_offsets, index).to(tl.int64)
    elif meta.q_offset is not None:
        return meta.q_offset
    else:
        return kv_len - q_len


@triton.jit
def planned_rows(planned: Planned, index: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    at = tl.minimum(index, sequences - 1)
    return tl.where((index == at) & (element(planned.kinds, at) == planned.kind), element(planned.q_lens, at), 0)


@triton.jit
def packed_span(cu: Vector, index: tl.tensor, sequences: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(start, length). A bad span becomes an empty one, since other threads run on until the assertion lands."""
    start, stop = element(cu, index), element(cu, tl.minimum(index + 1, sequences))
    valid = (start >= 0) & (start <= stop) & (stop <= size) & ((index > 0) | (start == 0))
    tl.device_assert(valid, "cu_seqlens must start at 0, never fall, and end within the tokens")
    return tl.where(valid, start, size).to(tl.int32), tl.where(valid, stop - start, 0).to(tl.int32)


@triton.jit
def padded_length(lens: Vector, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    if lens is None:
        return size
    else:
        length = element(lens, index)
        valid = (length >= 0) & (length <= size)
        tl.device_assert(valid, "q_lens and kv_lens must lie from 0 to the room that there is")
        return tl.where(valid, length, 0).to(tl.int32)


@triton.jit
def mask_extent(
    mask: View, row: tl.tensor, kv_len: tl.tensor, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first visible key, rounded down, the end of the last, and whether any between them is hidden."""
    count = tl.zeros([CHUNK], tl.int32)
    firsts, ends = count + kv_len, count
    for start in range(0, kv_len, CHUNK):
        key = start + tl.arange(0, CHUNK)
        seen = tl.load(items_of(mask, row, key), key < kv_len, 0) != 0
        firsts = tl.where(seen, tl.minimum(firsts, key), firsts)
        ends = tl.where(seen, key + 1, ends)
        count += seen.to(tl.int32)
    end = tl.max(ends)
    first = tl.minimum(tl.min(firsts), end) // ALIGN * ALIGN
    return first, end, (tl.sum(count) < end - first).to(tl.int32)


@triton.jit
def pack_mask(
    mask: View, row: tl.tensor, first: tl.tensor, end: tl.tensor, words: tl.tensor, TILE_KEYS: tl.constexpr
) -> None:
    WORDS: tl.constexpr = 128
    bit = tl.arange(0, TILE_KEYS // 4)[None, :]
    for start in range(0, tl.cdiv(tl.maximum(end - first, 0), TILE_KEYS) * 4, WORDS):
        word = start + tl.arange(0, WORDS)
        tile_start = first + word // 4 * TILE_KEYS
        key = tile_start[:, None] + lane_keys(word[:, None] % 4, bit)
        seen = tl.load(items_of(mask, row, key), key < end, 0) != 0
        tl.store(words + word, tl.sum(seen.to(tl.int32) << bit, 1), tile_start < end)


@triton.jit
def list_tiles(
    meta: Metadata, batch: Batch, planned: Planned, index: tl.tensor, rows: tl.tensor, TILE_ROWS: tl.constexpr
) -> None:
    """Put this sequence's tiles after those of all longer ones, so that short tiles even out the finish."""
    tiles = tl.cdiv(rows, TILE_ROWS)
    is_tail = index == meta.sequences
    ahead = tl.zeros([CHUNK], tl.int32)
    for start in range(0, meta.sequences, CHUNK):
        other = start + tl.arange(0, CHUNK)
        if planned is not None:
            theirs = tl.cdiv(planned_rows(planned, other, meta.sequences), TILE_ROWS)
        else:
            begin = element(meta.cu_q, tl.minimum(other, meta.sequences))
            stop = element(meta.cu_q, tl.minimum(other + 1, meta.sequences))
            theirs = tl.cdiv((stop - begin).to(tl.int32), TILE_ROWS)
        ahead += tl.where(is_tail | (theirs > tiles) | ((theirs == tiles) & (other < index)), theirs, 0)
    first = tl.sum(ahead)
    room = batch.q_size // TILE_ROWS + meta.sequences + 1
    for start in range(0, tiles, CHUNK):
        tile = first + start + tl.arange(0, CHUNK)
        mine = (tile < first + tiles) & (tile >= 0) & (tile < room)
        tl.store(batch.tiles + 1 + 2 * tile, index, mine)
        tl.store(batch.tiles + 2 + 2 * tile, first, mine)
    tl.store(batch.tiles, first + tiles, is_tail)
