"""Lists, for each tile of rows, the tiles of keys that a mask hook leaves, for a kernel that must know them ahead.

A tile that the mask cuts also gets its bits, while there is room. Heads and sequences that the mask cannot tell
apart share one list, so the main kernel's speed hardly depends on how much the hook computes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..batch import Batch, Sequence, bits_from, lane_keys, sequence, visible_keys
from ..chaining import follow
from ..launch import Launch, Pointer
from ..sizes import ceil_div
from .code import bind, mask_stages
from .skipping import TILES, classify, count, sight, verdicts

STEPS, EDGES, MASKED, HEADER = map(tl.constexpr, range(4))
"""A list starts with its length, how many tiles it takes for each row to have seen a key, and how many need a mask.
Those come first. The others are stored from the list's end."""
WARPS, RESIDENT = 8, 2
LEAST_BITS = 8 << 20
"""Bytes that bits may take, or half of q's if that is more."""


class Walks(NamedTuple):
    lists: Any
    room: Any
    """The words of a list."""
    bits: Any
    """For each tile, row and lane, a word in the order of `lane_keys`."""
    quota: Any
    """The tiles of a list that have bits."""
    spared: Any
    """With more masked tiles than this, all of those are edges. Since edges round differently, and the quota depends
    on the batch, it is 0 if the batch must not matter."""
    sequence: Any
    """With `head` and `tile`, the lists from one to the next. 0 if they share."""
    head: Any
    tile: Any


class Listing(NamedTuple):
    walks: Walks | None
    launches: list[Launch]
    scratch: dict[str, Spec]


def laid_out(problem: Problem, counts: tuple[int, ...], words: int) -> tuple[Walks, int, dict[str, Spec]]:
    """The lists, their number and their memory, whose first word is free for `Batch.counter`.

    `counts` are the sequences, tiles of rows and heads that have lists of their own, and the most tiles in one.
    `words` are those of a tile's bits.
    """
    sequences, tiles, heads, most = counts
    lists = sequences * tiles * heads
    quota = words and min(most, max(LEAST_BITS, math.prod(problem.q.shape)) // (4 * lists * words))
    first_bits = ceil_div(1 + lists * (most + HEADER.value), 32) * 32
    walks = Walks(
        Pointer("walks", torch.int32, offset=1),
        most + HEADER.value,
        Pointer("walks", torch.int32, True, first_bits),
        quota,
        0 if problem.invariant else quota,
        tiles * heads * (sequences > 1),
        int(heads > 1),
        heads,
    )
    return walks, lists, {"walks": Spec.new((first_bits + lists * quota * words,), torch.int32, problem.q.device)}


def listing(
    problem: Problem, target: Hardware, batch: Batch, counts: tuple[int, ...], rows: int, keys: int, align: int
) -> Listing:
    if problem.hooks.mask is None:
        return Listing(None, [], {})
    walks, lists, scratch = laid_out(problem, counts, rows * 4)
    shared = frozenset("bh")
    code, stages = bind(problem, mask_stages(problem, target, shared), shared)
    # Programs that share a list each make all of it, and a part of its bits.
    parts = 1 if code.loose else max(min(RESIDENT * target.processors // lists, walks.quota), 1)
    constants = map(tl.constexpr, (rows, keys, align, code, target.chains))
    arguments = (walks, batch, stages, counts[1], parts, *constants)
    options: dict[str, Any] = {"num_warps": WARPS, "maxnreg": 65536 // (32 * WARPS * RESIDENT)}
    return Listing(walks, [Launch(walks_kernel, lists * parts, arguments, target, chained=True, **options)], scratch)


@triton.jit
def list_of(walks: Walks, number: tl.tensor) -> tl.tensor:
    return walks.lists + number.to(tl.int64) * walks.room


@triton.jit
def listed_key(walks: Walks, number: tl.tensor, masked: tl.tensor, step: tl.tensor, other: tl.tensor) -> tl.tensor:
    """List -1 gives `other`."""
    at = tl.where(step < masked, HEADER + step, walks.room - 1 + masked - step)
    return tl.load(list_of(walks, number) + at, number >= 0, other)


@triton.jit
def bits_of(walks: Walks, number: tl.tensor, step: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return walks.bits + (number.to(tl.int64) * walks.quota + step) * (ROWS * 4)


@triton.jit
def mask_bit(
    x: tl.tuple, rows: tl.tuple, first: tl.tensor, lane: tl.tensor, bit: tl.tensor, code: tl.constexpr
) -> tl.tensor:
    """In its place in a lane's word."""
    return code.mask(x.mask, rows, first + lane_keys(lane, bit)).to(tl.int32) << bit


@triton.jit
def row_tile(batch: Batch, index: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its sequence and its first row, and whether there is such a tile."""
    if batch.tiles is None:
        return index, tile * ROWS, True
    else:
        exists = tile < tl.load(batch.tiles)
        entry = batch.tiles + 1 + 2 * tile
        return tl.load(entry, exists, 0), (tile - tl.load(entry + 1, exists, 0)) * ROWS, exists


@triton.jit
def walks_kernel(
    walks: Walks,
    batch: Batch,
    x: tl.tuple,
    tiles: tl.tensor,
    parts: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALIGN: tl.constexpr,
    code: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    if tl.program_id(0) == 0:
        tl.store(batch.counter, 0)
    index, row, exists = row_tile(batch, number // walks.tile // tiles, number // walks.tile % tiles, ROWS)
    if exists:
        place = index, number % walks.tile
        make_list(walks, number, (part, parts), sequence(batch, index), place, row, x, ROWS, KEYS, ALIGN, code)


@triton.jit
def make_list(
    walks: Walks,
    number: tl.tensor,
    share: tl.tuple,
    seq: Sequence,
    place: tl.tuple,
    row: tl.tensor,
    x: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALIGN: tl.constexpr,
    code: tl.constexpr,
) -> None:
    # Rows past the length act as the last one.
    rows = tl.minimum(row + tl.arange(0, ROWS), seq.q_len - 1)[:, None]
    lo, hi = visible_keys(seq, rows)
    first, all_to = visible_keys(seq, row)
    all_from, stop = visible_keys(seq, tl.minimum(row + ROWS, seq.q_len) - 1)
    stop = tl.where(row < seq.q_len, stop, first)
    view = sight(x, (place[0], place[1], rows + seq.offset, rows), lo, hi, all_from, all_to, code)

    # Tiles start at the first key that is seen. One with a key that all rows see goes first, to give them a reference.
    keys = tl.arange(0, TILES * KEYS // 2)[None, :]
    firsts, lasts, sures = keys * 0 + stop, keys * 0 - 1, keys * 0 - 1
    for start in range(first, stop, TILES * KEYS // 2):
        maybe, surely = verdicts(x, view, start + keys, stop, code)
        firsts = tl.where(maybe, tl.minimum(firsts, start + keys), firsts)
        lasts, sures = tl.where(maybe, start + keys, lasts), tl.where(surely, start + keys, sures)
    anchor, end, sure = tl.min(firsts), tl.max(lasts) + 1, tl.max(sures)
    anchor -= (anchor - seq.first) % tl.where(seq.holes != 0, KEYS, ALIGN)
    # Failing that, the tiles of the diagonal do, if each row sees its own position.
    own = rows + seq.offset
    diagonal = tl.min((code.mask(x.mask, view.rows, own) & (own >= lo) & (own < hi)).to(tl.int32)) != 0
    seed, last_seed = tl.where(sure < 0, row + seq.offset, sure), tl.where(sure < 0, tl.max(own), sure)
    seed -= (seed - anchor) % KEYS
    seeds = tl.where((sure >= 0) | (diagonal & (first < stop)), (last_seed - seed) // KEYS + 1, 0)

    at, tile = list_of(walks, number), tl.arange(0, TILES)
    tl.store(at + HEADER + tile, seed + tile * KEYS, tile < seeds)
    masked, whole = seeds, 0
    for start in range(anchor, end, TILES * KEYS):
        shown, partial = classify(x, view, start, stop, KEYS, code)
        key, earlier = start + tile * KEYS, (1 << tile) - 1
        others = tl.sum(((key < seed) | (key >= seed + seeds * KEYS)).to(tl.int32) << tile, 0)
        partial, clear = partial & others, shown & ~partial & others
        tl.store(at + HEADER + masked + count(partial & earlier), key, partial >> tile & 1 != 0)
        tl.store(at + walks.room - 1 - whole - count(clear & earlier), key, clear >> tile & 1 != 0)
        masked, whole = masked + count(partial), whole + count(clear)
    steps = masked + whole
    tl.store(at + STEPS, steps)
    tl.store(
        at + EDGES, tl.minimum(tl.where((seeds > 0) & (masked <= walks.spared), seeds, masked + (seeds == 0)), steps)
    )
    tl.store(at + MASKED, masked)
    tl.debug_barrier()

    lane = tl.arange(0, 4)[None, :]
    for step in range(share[0], tl.minimum(masked, walks.quota), share[1]):
        key, word = tl.load(at + HEADER + step), tl.zeros([ROWS, 4], tl.int32)
        for bit in tl.range(KEYS // 4, loop_unroll_factor=8):
            word |= mask_bit(x, view.rows, key, lane, bit, code)
        word &= bits_from(lo - key, lane) & ~bits_from(hi - key, lane)
        tl.store(bits_of(walks, number, step, ROWS) + tl.arange(0, ROWS)[:, None] * 4 + lane, word)
