"""Reads a call's offsets, lengths and key-padding mask on the GPU, checks them and writes `Batch`'s tables."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import ALIGNED_KEYS, Problem, Spec
from ..addressing import Vector, View, element, items_of, row_of, vector, view
from ..batch import FIELDS, Batch, Sequence, key_words, lane_keys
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


class Survey(NamedTuple):
    batch: Batch
    launches: list[Launch]
    scratch: dict[str, Spec]


def survey(problem: Problem, target: Hardware, tile: tuple[int, int] | None = None) -> Survey:
    """A kernel whose (rows, keys) tiles stay within one sequence passes their size; any other gets `owners`."""
    size, q_size, k_size = problem.q.shape[0], problem.q.shape[1], problem.k.shape[1]
    batch = Batch(size, q_size, k_size, *problem.band(q_size, k_size))
    if problem.uniform:
        return Survey(batch, [], {})
    count = problem.sequences + problem.packed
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
    metadata = Metadata(
        problem.sequences,
        problem.key_capacity,
        cu_q=vector(problem, "cu_seqlens_q"),
        cu_k=vector(problem, "cu_seqlens_k"),
        q_lens=vector(problem, "q_lens"),
        kv_lens=vector(problem, "kv_lens"),
        q_offsets=vector(problem, "q_offset"),
        q_offset=None if problem.q_offset is None else Number(problem.q_offset),
        left=Number(problem.left),
        right=Number(problem.right),
        key_mask=view("mask", problem.specs["mask"]) if problem.pads_keys else None,
    )
    arguments = (
        metadata,
        batch,
        *map(tl.constexpr, (*(tile or (0, 0)), ALIGNED_KEYS if problem.pairwise_aligned else 1)),
    )
    launch = Launch(survey_kernel, count, arguments, target, num_warps=4, debug=True)
    return Survey(batch, [launch], {"tables": Spec.new((used,), torch.int32, problem.q.device)})


@triton.jit
def survey_kernel(
    meta: Metadata, batch: Batch, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, ALIGN: tl.constexpr
) -> None:
    index = tl.program_id(0)
    if meta.cu_q is not None:
        q_start, q_len = packed_span(meta.cu_q, index, meta.sequences, batch.q_size)
        k_start, kv_len = packed_span(meta.cu_k, index, meta.sequences, batch.k_size)
        tl.device_assert(kv_len <= meta.key_capacity, "a sequence has more keys than the bias or mask")
        rows = tl.where(index < meta.sequences, q_len, batch.q_size - q_start)
    else:
        q_start, k_start, rows = 0, 0, batch.q_size
        q_len = padded_length(meta.q_lens, index, batch.q_size)
        kv_len = padded_length(meta.kv_lens, index, batch.k_size)

    if meta.q_offsets is not None:
        offset = element(meta.q_offsets, index * (index < meta.sequences)).to(tl.int64)
    elif meta.q_offset is not None:
        offset = meta.q_offset
    else:
        offset = kv_len - q_len
    low = tl.minimum(tl.maximum(offset.to(tl.int64) - meta.left, -q_len), kv_len)
    high = tl.minimum(tl.maximum(offset.to(tl.int64) + meta.right + 1, -q_len), kv_len)

    first, end, holes = 0, kv_len, 0
    if meta.key_mask is not None:
        mask = row_of(meta.key_mask, index, index * 0, index * 0)
        first, end, holes = mask_extent(meta.key_mask, mask, kv_len, ALIGN)
        if batch.key_bits is not None:
            pack_mask(meta.key_mask, mask, first, end * holes, key_words(batch, index, TILE_KEYS), TILE_KEYS)

    seq = Sequence(q_start, rows, q_len, k_start, first, end, low, high, holes)
    for field in tl.static_range(FIELDS):
        tl.store(batch.table + index.to(tl.int64) * FIELDS + field, seq[field])
    if batch.owners is not None:
        for start in range(0, rows, CHUNK):
            token = start + tl.arange(0, CHUNK)
            tl.store(batch.owners + q_start + token, index, token < rows)
    if batch.tiles is not None:
        list_tiles(meta, batch, index, rows, TILE_ROWS)
    if batch.counter is not None:
        tl.store(batch.counter, 0, index == 0)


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
        tl.device_assert(valid, "q_lens and kv_lens must lie from 0 to the padded length")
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
def list_tiles(meta: Metadata, batch: Batch, index: tl.tensor, rows: tl.tensor, TILE_ROWS: tl.constexpr) -> None:
    """Put this sequence's tiles after those of all longer ones, so that short tiles even out the finish."""
    tiles = tl.cdiv(rows, TILE_ROWS)
    is_tail = index == meta.sequences
    ahead = tl.zeros([CHUNK], tl.int32)
    for start in range(0, meta.sequences, CHUNK):
        other = start + tl.arange(0, CHUNK)
        begin = element(meta.cu_q, tl.minimum(other, meta.sequences))
        theirs = tl.cdiv((element(meta.cu_q, tl.minimum(other + 1, meta.sequences)) - begin).to(tl.int32), TILE_ROWS)
        ahead += tl.where(is_tail | (theirs > tiles) | ((theirs == tiles) & (other < index)), theirs, 0)
    first = tl.sum(ahead)
    room = batch.q_size // TILE_ROWS + meta.sequences + 1
    for start in range(0, tiles, CHUNK):
        tile = first + start + tl.arange(0, CHUNK)
        mine = (tile < first + tiles) & (tile >= 0) & (tile < room)
        tl.store(batch.tiles + 1 + 2 * tile, index, mine)
        tl.store(batch.tiles + 2 + 2 * tile, first, mine)
    tl.store(batch.tiles, first + tiles, is_tail)
