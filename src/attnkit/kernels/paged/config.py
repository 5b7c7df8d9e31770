"""Tile sizes, and the layout of a step's plan and workspace, as pure functions of the problem and the card."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...hardware import Hardware
from ...problem import FP8, Problem
from ..portable.config import WIDEST, padded, precision
from ..sizes import ceil_div, power_of_two

PROBES = 32
"""Requests that a program looks at together. Up to this many it can plan for itself."""
NEIGHBOURS = 256
"""Prefixes are sought within each run of this many requests."""
SHARING_TOKENS = 8
"""A request with more new tokens reads its own prefix."""
SHARING_BYTES = 96 << 20
"""If the table reaches less of the cache than this, the search for prefixes costs more than it can save."""
RECORD_WORDS = 10
STAGED_KEYS = 32
STAGED_BYTES = 256 << 20
"""Long prefill whose keys must be copied first, and do not fit this or the size of q, goes to the wide line."""


@dataclass(frozen=True)
class Tile:
    """How one launch walks its keys. A row is one query of one head."""

    rows: int
    keys: int
    stages: int
    warps: int
    resident: int
    """Programs for each processor."""
    registers: int
    dim: int
    v_dim: int
    parts: tuple[int, ...]
    """The widths in which q and K are held. Empty if they are multiplied in slices."""
    v_width: int
    """V's padded dim, or a program's share of it."""
    latent: bool
    """V is K's first part, and is loaded once."""
    fp8: str | None
    """"e4m3" or "e5m2"."""
    paired: bool
    """FP8 is loaded two values to a word, because only 16-bit words can be transposed on the way to a product."""
    converts: bool
    """The card has an instruction that widens FP8."""
    precision: str
    halves: bool
    """Its parts are K's halves, which go through the key hook together: RoPE, for one, mixes them."""


@dataclass(frozen=True)
class Sizes:
    """What all kernels of a step are compiled for."""

    group: int
    page_size: int
    narrow_rows: int
    """The most rows of a narrow job. A group taller than a tile is shared out among programs."""
    wide_rows: int
    blocks: tuple[int, int]
    """The keys in a block of the narrow line, and of the wide one. Blocks start on a multiple of this."""
    floating: bool
    """Narrow blocks start at the window's edge instead. Decoding in a short window is spared one of its few."""
    invariant: bool
    chained: bool


@dataclass(frozen=True)
class Queue:
    """One launch's work is a line of blocks of keys, which its programs cut into equal shares."""

    lanes: int
    """Programs that take the same share: one for each KV head, part of a tall group and part of a wide V."""
    programs: int
    """Shares."""
    overhead: int
    """Blocks that take as long as starting and finishing a tile. No share is smaller."""
    slot_rows: int
    """Rows of workspace for each part of a tile that is cut."""
    slots: int

    @property
    def uncut(self) -> int:
        """A tile of up to so many blocks stays whole, since joining its parts would take longer."""
        return self.overhead and max(self.overhead, 2)


@dataclass(frozen=True)
class Layout:
    sizes: Sizes
    narrow: Queue
    wide: Queue
    requests: int
    members: int
    """The most tokens that may share a prefix."""
    has_narrow: bool
    has_wide: bool
    has_long: bool
    wide_first: bool
    """Wide jobs are likely to be the work, which the other kernel would hold up."""
    grain: float
    """When the batch must not matter, a request of n blocks is cut every sqrt(n * grain) of them."""
    most_parts: int
    """But into no more parts than fill the card."""

    @property
    def words(self) -> int:
        return sum(self.tables.values())

    @property
    def tables(self) -> dict[str, int]:
        """The plan's, in order."""
        n = self.requests
        return {
            "narrow": n + 2,
            "wide": n + 2,
            "records": n * RECORD_WORDS,
            "joined": n + 1,
            "staged": n + 1,
            "members": 2 * self.members,
            "choices": n,
            "blocks": 1,
        }

    @property
    def direct(self) -> bool:
        """Whether programs can plan for themselves, which saves a launch."""
        return self.requests <= PROBES and not (self.members or self.has_long)


def _narrow_height(problem: Problem, tallest: int) -> int:
    """Enough rows for a draft, or for the mean request, unless that is prefill or the batch must not matter."""
    drafted = (problem.drafts or ceil_div(problem.q.shape[1], problem.sequences)) * problem.group
    return min(padded(problem.group if problem.invariant or drafted > tallest else drafted), tallest)


def _parts(dim: int, latent: int | None, fp8: bool) -> tuple[int, ...]:
    """Shapes are powers of two, so 96 is held as 64 and 32."""
    if latent:
        return (latent, padded(dim - latent)) if dim > latent else (latent,)
    if dim > WIDEST:
        return ()
    half = padded(dim) // 2
    return (half, dim - half) if dim - half == padded(dim - half) < half and not fp8 else (padded(dim),)


def _short_window(problem: Problem, keys: int) -> bool:
    return problem.left < 2 * keys


def tiles(problem: Problem, target: Hardware) -> tuple[Tile, Tile]:
    """For narrow jobs, such as decoding, and for wide ones."""
    dim, v_dim, single = problem.q.shape[3], problem.v.shape[3], problem.q.dtype == torch.float32
    fp8 = dict(zip(FP8, ("e4m3", "e5m2"), strict=True)).get(problem.k.dtype)
    hooked = problem.hooks.key is not None
    latent = problem.latent and v_dim == padded(v_dim) and not (single or hooked)
    halves = hooked and dim == padded(dim) and 32 <= dim <= WIDEST
    parts = (dim // 2,) * 2 if halves else _parts(dim, v_dim if latent else None, bool(fp8))
    v_width = v_dim if latent else min(padded(v_dim), WIDEST)
    whole = problem.k.vectorized and problem.v.vectorized and dim % 16 == v_dim % 16 == 0
    paired = bool(fp8 and parts) and not hooked and whole and min(*parts, v_width) >= 32
    converts = isinstance(target.arch, int) and target.arch >= 89
    rest = (dim, v_dim, parts, v_width, latent, fp8, paired, converts, precision(problem, target), halves)

    key_bytes = (sum(parts or (64,)) + v_width * (not latent)) * problem.k.dtype.itemsize
    keys = min(max(power_of_two((32 << 10) // key_bytes + 1) // 2, 32), 64 if problem.pairwise else 128)
    tallest = 16 if v_width > WIDEST else 32 if single else 64
    rows = _narrow_height(problem, tallest)
    # The stages fill each program's part of shared memory. If one more program fitted, some processors would get
    # more than others, and since each has an equal part of the bandwidth, the rest would wait for those.
    resident = 2 if target.shared_bytes >= 5 * keys * key_bytes and keys * key_bytes <= 32 << 10 else 1
    spare = target.shared_bytes // resident - 2 * rows * (sum(parts) + keys) - 2 * keys * sum(parts) * hooked - 4096
    stages = min(max(spare // (keys * key_bytes), 1), 6) + (rows < 64)
    stages = min(stages, 2) if _short_window(problem, keys) else stages
    # A quarter of the registers are left to `finish`, which prepares while attention runs.
    roomy = resident == 1 or rows > 32 or single or bool(problem.pairwise)
    narrow = Tile(rows, keys, stages, 4, resident, 255 if roomy else 192, *rest)
    if max(sum(parts), v_width) <= 128 and not (single or problem.pairwise or problem.hooks.gathers):
        # Without split keys, a draft's few rows have a tile to themselves.
        wide = Tile(64, 64, 4, 4, 2, 255, *rest) if problem.invariant else Tile(128, 64, 3, 8, 1, 255, *rest)
    else:
        wide = Tile(max(tallest, 32), 32, 3, 8 if v_width > WIDEST else 4, 1 if v_width > 128 else 2, 255, *rest)
    # Taller tiles reach the product through shared memory anyway, and pairs would scatter their loads of q.
    return replace(narrow, paired=paired and narrow.rows < 64), replace(wide, paired=paired and wide.rows < 64)


def shrinking(tile: Tile) -> Iterator[Tile]:
    """The tile, then ever smaller ones for cards with less shared memory. Their rows stay, and so does the plan."""
    yield tile
    for name, limit in (("stages", 3), ("stages", 2), ("keys", 32), ("stages", 1), ("keys", 16)):
        if getattr(tile, name) > limit:
            tile = replace(tile, **{name: limit})  # type: ignore[arg-type]
            yield tile
    yield replace(tile, parts=(), latent=False, paired=False, halves=False)


def staged_reach(problem: Problem) -> int:
    """When the batch must not matter, a request is staged if it has at most so many keys for each of its tokens.
    All such copies fit in four times q's memory."""
    return min(2 * problem.group, 8)


def staged_blocks(problem: Problem, least: int) -> int:
    """The room for `staging`, if a long prefill has at `least` so many tokens."""
    (_, tokens, _, dim), (pages, page_size, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    allowed = min(max(STAGED_BYTES // (2 * kv_heads * (dim + v_dim)), tokens), pages * page_size)
    allowed = staged_reach(problem) * tokens if problem.invariant else allowed
    long = min(problem.sequences, tokens // least)
    return min(allowed, long * problem.key_size) // STAGED_KEYS + long


def layout(problem: Problem, target: Hardware, narrow: Tile, wide: Tile, has_long: bool) -> Layout:
    (_, tokens, _, dim), (_, page_size, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    requests, group, invariant = problem.sequences, problem.group, problem.invariant
    ragged = "cu_seqlens_q" in problem.specs
    narrow_rows = ceil_div(group, narrow.rows) * narrow.rows
    floating = _short_window(problem, narrow.keys) and problem.hooks.mask is None and not (ragged or invariant)
    sizes = Sizes(
        group, page_size, narrow_rows, wide.rows, (narrow.keys, wide.keys), floating, invariant, target.chains
    )
    key_bytes = (dim + v_dim * (not narrow.latent)) * problem.k.dtype.itemsize
    worth = (requests - 1) * min(problem.key_size, problem.left + 1) * kv_heads * key_bytes >= SHARING_BYTES
    own_keys = problem.hooks.key is not None and "b" in problem.hooks.key.uses
    shares = worth and 2 * group <= wide.rows and not (invariant or own_keys)
    members = min(tokens, SHARING_TOKENS * requests, 2 * requests + NEIGHBOURS) if shares else 0

    def queue(tile: Tile, lanes: int, rows: int, most_tiles: int, waves: int) -> Queue:
        lanes *= kv_heads * ceil_div(v_dim, tile.v_width)
        overhead = 1 + 8 * min(rows, tile.rows) * v_dim // (tile.keys * key_bytes)
        most_blocks = ceil_div(problem.key_size, tile.keys)
        room = max(waves * tile.resident * target.processors // lanes, 1)
        # On a card that stays partly idle, the parts' traffic holds up nothing else.
        overhead = min(overhead, 2) if most_tiles * most_blocks <= room // waves else overhead
        programs = min(room, most_tiles * (most_blocks + overhead))
        return Queue(lanes, programs, overhead, rows, 2 * programs * (programs > 1))

    rows = min(narrow_rows, (tokens if ragged else 1) * group)
    # Beside a long prefill only some processors are free, and finer shares follow them as the rest come free.
    few = queue(narrow, narrow_rows // narrow.rows, rows, requests, 16 if invariant else 3 if has_long else 1)
    many = queue(wide, 1, min(wide.rows, tokens * group), (tokens + members) * group // wide.rows + 2 * requests, 1)
    grain, most_parts = 0.0, min(max(narrow.resident * target.processors // few.lanes, 1), 64)
    if invariant:
        part = 8 * min(group, narrow.rows) * v_dim / (narrow.keys * key_bytes)
        grain = max(few.lanes / 16, 2 * part + part * part)
        parts = min(most_parts, int(math.sqrt(ceil_div(problem.key_size, narrow.keys) / grain)) + 2)
        slots = min(requests, tokens) * parts
        few = replace(few, programs=min(few.programs, slots), overhead=0, slots=slots)
        many = replace(many, programs=ceil_div(tokens * group, wide.rows), overhead=0, slots=0)
    has_wide = bool(members) or (ragged and tokens * group > narrow_rows)
    many = many if has_wide else replace(many, slots=0)
    wide_first = not has_long and tokens * group > requests * narrow_rows
    # If the two kernels have the same tile, one of them can take all jobs.
    has_narrow = not wide_first or narrow != wide or invariant
    few = few if has_narrow else replace(few, slots=0)
    return Layout(sizes, few, many, requests, members, has_narrow, has_wide, has_long, wide_first, grain, most_parts)
