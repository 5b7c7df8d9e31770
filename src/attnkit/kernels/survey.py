"""Reads a call's offsets, lengths and key-padding mask on the GPU, checks them and writes `Batch`'s tables."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..hardware import Hardware
from ..problem import ALIGNED_KEYS, TILE, Problem, Spec
from .addressing import View, element, items_of, row_of
from .batch import FIELDS, Batch, Sequence, key_words, lane_keys
from .chaining import follow
from .launch import Launch, Pointer
from .lengths import Metadata, measure, metadata, padded_length
from .sizes import ceil_div

CHUNK = tl.constexpr(1024)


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


def unsurveyed(problem: Problem) -> Survey:
    """For a kernel whose programs read the lengths themselves, which saves a launch."""
    batch = Batch(problem.q.shape[0], problem.q.shape[1], problem.key_size, 0, 0, 0)
    return Survey(batch._replace(owners=1 if problem.packed else None, unsurveyed=1, meta=metadata(problem)), [], {})


def lists_real_tiles(problem: Problem) -> bool:
    """Whether a padded batch gets `Batch.tiles` too. A mask hook's lists go by the padded length."""
    return "q_lens" in problem.specs and problem.hooks.mask is None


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
        if problem.packed or lists_real_tiles(problem):
            sizes["tiles"] = 1 + 2 * (size * (q_size // tile[0]) + count)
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
    if batch.tiles is not None and (rows > 0) | (index == tl.num_programs(0) - 1):
        list_tiles(meta, batch, planned, index, rows if meta.q_lens is None else q_len, TILE_ROWS)
    if batch.counter is not None:
        tl.store(batch.counter, 0, index == 0)


@triton.jit
def planned_rows(planned: Planned, index: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    at = tl.minimum(index, sequences - 1)
    return tl.where((index == at) & (element(planned.kinds, at) == planned.kind), element(planned.q_lens, at), 0)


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
    every = ahead
    for start in range(0, meta.sequences, CHUNK):
        other = start + tl.arange(0, CHUNK)
        if planned is not None:
            theirs = tl.cdiv(planned_rows(planned, other, meta.sequences), TILE_ROWS)
        elif meta.q_lens is not None:
            length = padded_length(meta.q_lens, tl.minimum(other, meta.sequences - 1), batch.q_size, False)
            theirs = tl.where(other < meta.sequences, tl.cdiv(length, TILE_ROWS), 0)
        else:
            begin = element(meta.cu_q, tl.minimum(other, meta.sequences))
            stop = element(meta.cu_q, tl.minimum(other + 1, meta.sequences))
            theirs = tl.cdiv((stop - begin).to(tl.int32), TILE_ROWS)
        ahead += tl.where(is_tail | (theirs > tiles) | ((theirs == tiles) & (other < index)), theirs, 0)
        every += theirs
    first = tl.sum(ahead)
    room = batch.size * (batch.q_size // TILE_ROWS) + tl.num_programs(0)
    for start in range(0, tiles, CHUNK):
        tile = first + start + tl.arange(0, CHUNK)
        mine = (tile < first + tiles) & (tile >= 0) & (tile < room)
        tl.store(batch.tiles + 1 + 2 * tile, index, mine)
        tl.store(batch.tiles + 2 + 2 * tile, first, mine)
    if index == tl.num_programs(0) - 1:
        tl.store(batch.tiles, tl.sum(every) + tl.where(is_tail, tiles, 0))
