"""Lists the tiles that sparse blocks keep, if the two line up.

That takes one look for each block, where a mask hook takes one for each key. The lists have no bits: a tile that the
band cuts, or that holds blocks of both kinds, is an edge.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem
from ..addressing import View, view
from ..batch import Batch, sequence, visible_keys
from ..chaining import follow
from ..hooks.walks import EDGES, HEADER, MASKED, STEPS, Listing, Walks, laid_out, list_of, row_tile
from ..launch import Launch
from ..scores import pairwise
from ..sizes import ceil_div

CHUNK = tl.constexpr(128)


def parts(problem: Problem, rows: int, keys: int) -> tuple[int, int]:
    """The blocks along each side of a tile."""
    assert problem.block_size is not None
    return ceil_div(rows, problem.block_size[0]), ceil_div(keys, problem.block_size[1])


def block_listing(
    problem: Problem, target: Hardware, batch: Batch, counts: tuple[int, ...], rows: int, keys: int
) -> Listing:
    walks, lists, scratch = laid_out(problem, counts, 0)
    blocks = view("blocks", problem.specs["blocks"].arranged(0, 2, 1, 3))
    arguments = (
        walks,
        batch,
        blocks,
        problem.block_size,
        counts[1],
        *map(tl.constexpr, (rows, keys, *parts(problem, rows, keys), target.chains)),
    )
    return Listing(walks, [Launch(blocks_kernel, lists, arguments, target, chained=True, num_warps=1)], scratch)


@triton.jit
def blocks_kernel(
    walks: Walks,
    batch: Batch,
    blocks: View,
    size: tl.tuple,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    number = tl.program_id(0)
    tl.store(batch.counter, 0, number == 0)
    index, row, exists = row_tile(batch, number // walks.tile // tiles, number // walks.tile % tiles, ROWS)
    seq, at = sequence(batch, index), list_of(walks, number)
    first, all_to = visible_keys(seq, row)
    all_from, stop = visible_keys(seq, tl.minimum(row + ROWS, seq.q_len) - 1)
    stop = tl.where((row < seq.q_len) & (first < stop) & exists, stop, 0)
    masked, whole = 0, 0
    for start in range(first // KEYS * KEYS, stop, CHUNK * KEYS):
        key = start + tl.arange(0, CHUNK) * KEYS
        count = tl.zeros_like(key)
        for part in range(DOWN * ACROSS):
            down, across = row + part // ACROSS * size[0], key + part % ACROSS * size[1]
            real = (down < seq.q_len) & (across < stop)
            count += (pairwise(blocks, index, down // size[0], number % walks.tile, across // size[1], real) != 0).to(
                tl.int32
            )
        kept = count > 0
        cut = kept & ((count < DOWN * ACROSS) | (key < all_from) | (key + KEYS > all_to))
        # Both counts in one scan.
        each = tl.where(cut, 1 << 16, kept.to(tl.int32))
        earlier, total = tl.cumsum(each, 0) - each, tl.sum(each, 0)
        place = tl.where(cut, HEADER + masked + (earlier >> 16), walks.room - 1 - whole - (earlier & 0xFFFF))
        tl.store(at + place, key, kept)
        masked, whole = masked + (total >> 16), whole + (total & 0xFFFF)
    tl.store(at + STEPS, masked + whole)
    tl.store(at + EDGES, masked + tl.minimum(whole, 1))
    tl.store(at + MASKED, masked)
