"""A step's bias, masks and hook inputs, in the layout of its scores. Consumers read them before they wait for those."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..batch import bits_from, visible_keys
from ..eight_bit.scales import TILE, header_address, ratios_address, row_scales, tile_number
from ..hooks.distances import plane_of
from ..hooks.walks import bits_of, mask_bit
from ..scores import gather, pairwise
from .arguments import Team
from .pipeline import slot, wait_full
from .tiles import accumulator, along_diagonals, lane_index
from .work import Work, first_key, tile_words

LEAN_MARGIN = gl.constexpr(10.0)
"""A reference stays this far below where the bias alone would put it, since q·k may be lower there."""


@gluon.jit
def bias_and_mask(
    team: Team, work: Work, rows: gl.tensor, key: gl.tensor, n: gl.tensor, config: gl.constexpr
) -> gl.tuple:
    """Where there is none, something that `score` does not look at."""
    SCORES: gl.constexpr = accumulator(config.keys)
    if config.staged_bytes:
        ring = team.rings.staged
        wait_full(ring, n)
        tiles = [part.index(slot(ring, n) * config.warpgroups + team.group).load(SCORES) for part in ring.parts]
        return tiles[0], tiles[len(tiles) - 1]
    else:
        how, tokens = team.call.scoring, work.seq.q_start + rows[:, None]
        keys = key + gl.arange(0, config.keys, gl.SliceLayout(0, SCORES))[None, :]
        real = (rows[:, None] < work.seq.q_len) & (keys < work.seq.end)
        bias = pairwise(how.bias, work.batch, tokens, work.head, keys, real)
        return bias, pairwise(how.mask, work.batch, tokens, work.head, keys, real)


@gluon.jit
def unpadded(team: Team, work: Work, key: gl.tensor, like: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """For each lane, a word with a bit for each key that the key-padding mask leaves."""
    if team.call.batch.key_bits is None:
        return -1
    else:
        word = gl.load(tile_words(team.call, work, key, KEYS) + lane_index(like), work.seq.holes != 0, -1)
        return gl.broadcast(word, like)[0]


@gluon.jit
def own_rows(team: Team, work: Work, LAYOUT: gl.constexpr) -> gl.tensor:
    """As [row, 1]. Those past the length act as the last one."""
    rows = work.row + 64 * team.group + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(rows, work.seq.q_len - 1)[:, None]


@gluon.jit
def in_band(team: Team, work: Work, key: gl.tensor, like: gl.tensor) -> gl.tensor:
    """For each row and lane, a word with a bit for each key that position leaves."""
    LANES: gl.constexpr = like.type.layout
    lo, hi = visible_keys(work.seq, own_rows(team, work, LANES))
    return bits_from(lo - key, lane_index(like)) & ~bits_from(hi - key, lane_index(like))


@gluon.jit
def place_of(work: Work, rows: gl.tensor) -> gl.tuple:
    return work.index, work.head, rows + work.seq.offset, rows


@gluon.jit
def unmasked(
    team: Team, work: Work, step: gl.tensor, key: gl.tensor, like: gl.tensor, config: gl.constexpr, EDGE: gl.constexpr
) -> gl.tensor:
    """As `unpadded`, for the mask hook too. Tiles whose bits found no room are all edges, and work them out here."""
    LANES: gl.constexpr = like.type.layout
    RUN: gl.constexpr = -1 if config.run == 32 else (1 << config.run) - 1
    word, walks = unpadded(team, work, key, like, config.keys), team.call.walks
    if config.code.mask is not None:
        row, lane = 64 * team.group + gl.arange(0, 64, gl.SliceLayout(1, LANES)), lane_index(like)
        stored = step < (gl.minimum(work.masked, walks.quota) if EDGE else work.masked)
        bits = gl.load(bits_of(walks, work.anchor, step, config.rows) + (row[:, None] * 4 + lane), stored, -1)
        if EDGE and (step >= walks.quota) & (step < work.masked):
            stages = team.call.scoring.stages
            rows = config.code.mask_rows(stages.mask_rows, place_of(work, own_rows(team, work, LANES)))
            bits = gl.zeros_like(bits)
            for bit in range(0, config.keys // 4, config.run):
                bits |= mask_bit(stages, rows, key, lane, bit, config.code) * RUN
        word = bits if team.call.batch.key_bits is None else bits & word
    return word


@gluon.jit
def needs_word(team: Team, work: Work, step: gl.tensor) -> gl.tensor:
    holes = team.call.batch.key_bits is not None and work.seq.holes != 0
    return holes if team.call.walks is None else (step < work.masked) | holes


@gluon.jit
def query_scales(team: Team, work: Work, config: gl.constexpr) -> gl.tuple:
    """Each row's scale and shift."""
    rows = work.row + 64 * team.group + gl.arange(0, 64, gl.SliceLayout(1, accumulator(config.keys)))
    return row_scales(team.call.scales, work.batch, work.head, work.seq.q_start + rows, rows < work.seq.q_len)


@gluon.jit
def tile_header(team: Team, work: Work, key: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """K's and V's scales. An idle step's key is past the end."""
    scales = team.call.scales
    tile = tile_number(work.seq.k_start, work.index, scales.spacing, key)
    at = header_address(scales, work.head // team.call.group, tile)
    return gl.load(at, key < work.seq.end, 1.0), gl.load(at + 1, key < work.seq.end, 0.0)


@gluon.jit
def key_ratios(team: Team, work: Work, key: gl.tensor, config: gl.constexpr) -> gl.tensor:
    scales, columns = team.call.scales, gl.arange(0, config.keys, gl.SliceLayout(0, accumulator(config.keys)))
    tile = tile_number(work.seq.k_start, work.index, scales.spacing, key)
    first = gl.multiple_of(key % TILE, 64)
    return gl.load(ratios_address(scales, work.head // team.call.group, tile) + first + columns)[None, :]


@gluon.jit
def corner_of(team: Team, work: Work, key: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """The entry of the table of distances for the first row and key. Only rows past the length can be outside it."""
    corner = key - (work.row + 64 * team.group + work.seq.offset) + team.call.distances.shift
    return gl.minimum(gl.maximum(corner, 64), team.call.distances.size - 1 - config.keys)


@gluon.jit
def varying_steps(team: Team, work: Work, config: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The inner steps before which, and from which, the table of distances has one value for all scores."""
    KEYS: gl.constexpr = config.keys
    corner = corner_of(team, work, first_key(team.call, work, work.edges, KEYS, True), config)
    before = (gl.maximum(corner - 63 - work.varies_to, 0) + KEYS - 1) // KEYS
    until = (gl.maximum(corner + KEYS - work.varies_from, 0) + KEYS - 1) // KEYS
    return gl.minimum(work.edges + before, work.steps), gl.minimum(work.edges + gl.maximum(until, before), work.steps)


@gluon.jit
def flat_value(team: Team, work: Work, right: gl.tensor) -> gl.tensor:
    table = team.call.distances
    return gl.load(plane_of(table, work.index, work.head) + gl.where(right, 2 * (table.size - 1), 0))


@gluon.jit
def hook_inputs(team: Team, work: Work, values: gl.tuple, key: gl.tensor, config: gl.constexpr) -> gl.tuple:
    """What `score` takes."""
    SCORES: gl.constexpr = accumulator(config.keys)
    columns = gl.arange(0, config.keys, gl.SliceLayout(0, SCORES))[None, :]
    gathered, table = gather(team.call.scoring, values, key + columns, config.code), team.call.distances
    if table is not None:
        entry = corner_of(team, work, key, config) + columns - gl.arange(0, 64, gl.SliceLayout(1, SCORES))[:, None]
        gathered = gathered + (along_diagonals(plane_of(table, work.index, work.head) + 2 * entry),)
    return values, gathered, key + columns


@gluon.jit
def lean(team: Team, work: Work, key: gl.tensor, unit: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """How far to raise a reference that comes from this tile, if the score hook favours keys near the query."""
    rows, stages = own_rows(team, work, accumulator(config.keys)), team.call.scoring.stages
    place = place_of(work, rows)
    lo, hi = visible_keys(work.seq, rows)
    near = gl.minimum(gl.maximum(place[2], lo), hi - 1)
    here = gl.minimum(gl.maximum(near, key), key + config.keys - 1)
    gap = config.code.lean(stages.lean, place, near) - config.code.lean(stages.lean, place, here) - LEAN_MARGIN / unit
    return gl.max(gl.where((gap > 0) & (gap < float("inf")), gap, 0.0), 1)
