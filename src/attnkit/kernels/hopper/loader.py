"""The warps that copy Q, K and V tiles into shared memory, as far ahead as the rings allow."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..addressing import touch
from ..batch import lane_keys
from ..eight_bit.scales import TILE, header_address, tile_number
from ..hooks.distances import plane_of
from .arguments import Call, Maps, Rings
from .maps import Tiled, as_box, corner
from .pipeline import Ring, reinterpret, release, slot, tma_load, wait_free
from .work import FAST, Work, first_key, more_work, read, tile_words


@gluon.jit
def copy(x: Tiled, ring: Ring, n: gl.tensor, at: gl.tuple, landed: gl.shared_memory_descriptor) -> None:
    """Start filling n's slot once it is free. `landed` is the barrier that counts the bytes."""
    maps = x.maps
    SECOND: gl.constexpr = maps[len(maps) - 1].block_type.nbytes * (len(maps) - 1)
    wait_free(ring, n)
    mbarrier.expect(landed, maps[0].block_type.nbytes + SECOND)
    for i in gl.static_range(len(maps)):
        box = as_box(ring.parts[i].index(slot(ring, n)), maps[i])
        tma_load(maps[i], [at[0], at[1], at[2], at[3], i * maps[0].block_shape[4]], landed, box)


@gluon.jit
def fill(x: Tiled, ring: Ring, n: gl.tensor, at: gl.tuple) -> None:
    copy(x, ring, n, at, ring.full.index(slot(ring, n)))


@gluon.jit
def scrub(ring: Ring, n: gl.tensor, words: gl.tensor, KEYS: gl.constexpr) -> None:
    """Zero the rows of V that the key-padding mask hides: a weight of 0 does not stop a NaN."""
    for lane in range(4):
        word = gl.load(words + lane)
        for bit in range(KEYS // 4):
            if (word >> bit) & 1 == 0:
                for i in gl.static_range(len(ring.parts)):
                    zero_row(ring.parts[i], slot(ring, n), lane_keys(lane, bit))
    fence_async_shared()


@gluon.jit
def zero_row(part: gl.shared_memory_descriptor, slot: gl.tensor, row: gl.tensor) -> None:
    """A tile is stored as columns one swizzle wide, and the swizzle keeps each row's bytes within the row."""
    KEYS: gl.constexpr = part.shape[1]
    WIDTH: gl.constexpr = part.layout.swizzle_byte_width // 2
    COLUMNS: gl.constexpr = part.shape[2] // WIDTH
    lines = reinterpret(
        part, part.dtype, [part.shape[0] * COLUMNS * KEYS, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    zeros = gl.zeros([WIDTH], part.dtype, gl.BlockedLayout([WIDTH // 32], [32], [1], [0]))
    for column in gl.static_range(COLUMNS):
        lines.index((slot * COLUMNS + column) * KEYS + row).store(zeros)


@gluon.jit
def keys_at(x: Tiled, call: Call, work: Work, kv_head: gl.tensor, key: gl.tensor) -> gl.tuple:
    if x.maps[0].dtype.primitive_bitwidth == 8:
        # An idle step's key is past the end, and may have no tile.
        tile = tile_number(work.seq.k_start, work.index, call.scales.spacing, key)
        return corner(x, tile, kv_head, 0, gl.where(key < work.seq.end, TILE, 0), key % TILE * (key < work.seq.end))
    else:
        return corner(x, work.batch, kv_head, work.seq.k_start, work.seq.end, key)


@gluon.jit
def fill_scores(
    maps: Maps, rings: Rings, call: Call, n: gl.tensor, work: Work, key: gl.tensor, config: gl.constexpr
) -> None:
    """What a step's scores are made of: K, and any staged bias and mask."""
    warm(call, work, key, config)
    fill(maps.k, rings.k, n, keys_at(maps.k, call, work, work.head // call.group, key))
    fill_staged(maps, rings, n, work, key, config)


@gluon.jit
def fill_staged(maps: Maps, rings: Rings, n: gl.tensor, work: Work, key: gl.tensor, config: gl.constexpr) -> None:
    """Call once K's slot is free."""
    if config.staged_bytes:
        landed = rings.staged.full.index(slot(rings.staged, n))
        mbarrier.expect(landed, config.rows * config.keys * config.staged_bytes)
        for i in gl.static_range(len(maps.staged)):
            for w in range(config.warpgroups):
                x = maps.staged[i]
                at = corner(x, work.batch, work.head, work.seq.q_start, work.seq.q_len, work.row + 64 * w)
                box = as_box(rings.staged.parts[i].index(slot(rings.staged, n) * config.warpgroups + w), x.maps[0])
                tma_load(x.maps[0], [at[0], at[1], at[2], at[3], key], landed, box)


@gluon.jit
def warm(call: Call, work: Work, key: gl.tensor, config: gl.constexpr) -> None:
    """Brings what consumers load for a step into L1. A miss of theirs would queue behind whole tiles of K and V."""
    if call.distances is not None:
        table, sector = call.distances, gl.arange(0, 64, gl.BlockedLayout([1], [32], [1], [0]))
        entry = key - work.row - work.seq.offset + table.shift - config.rows + 1 + 4 * sector
        touch(plane_of(table, work.index, work.head) + 2 * gl.minimum(gl.maximum(entry, 0), table.size - 1))
    if call.scales is not None and key < work.seq.end:
        tile = tile_number(work.seq.k_start, work.index, call.scales.spacing, key)
        touch(header_address(call.scales, work.head // call.group, tile))


@gluon.jit
def key_loader(maps: Maps, rings: Rings, call: Call, config: gl.constexpr) -> None:
    KEYS: gl.constexpr = config.keys
    unscrubbed = rings.unscrubbed.index(0)
    # V runs one item behind K. The first P·V belongs to no tile: it reads whatever is there, and is thrown away.
    mbarrier.arrive(rings.v.full.index(0))
    tile, n, scrubs = 0, 0, 0
    while more_work(rings.queue, tile):
        work = read(rings.queue, tile)
        kv_head = work.head // call.group
        following = first_key(call, work, 0, KEYS)
        suspect = (work.attempt != FAST) & (work.seq.holes != 0) & (following < work.seq.end)
        fill_scores(maps, rings, call, n, work, following, config)
        for step in range(work.steps):
            n, key = n + 1, following
            mbarrier.arrive(rings.hungry.index(0), pred=step == gl.maximum(work.steps - config.lead, 0))
            # A consumer needs the next K with this V, and K's slot comes free first.
            if step + 1 < work.steps:
                following = first_key(call, work, step + 1, KEYS)
                fill_scores(maps, rings, call, n, work, following, config)
            at = keys_at(maps.v, call, work, kv_head, key)
            if (call.batch.key_bits is not None and not config.coded) and suspect:
                copy(maps.v, rings.v, n, at, unscrubbed)
                mbarrier.wait(unscrubbed, scrubs & 1)
                scrub(rings.v, n, tile_words(call, work, key, KEYS), KEYS)
                mbarrier.arrive(rings.v.full.index(slot(rings.v, n)))
                scrubs += 1
            else:
                fill(maps.v, rings.v, n, at)
        release(rings.queue, tile)
        tile += 1


@gluon.jit
def query_loader(maps: Maps, rings: Rings, config: gl.constexpr) -> None:
    """A warp of its own, so that Q waits for no K or V slot: it alone comes from DRAM for every tile."""
    tile = 0
    while more_work(rings.queue, tile):
        work = read(rings.queue, tile)
        for w in range(config.warpgroups):
            rows = corner(maps.q, work.batch, work.head, work.seq.q_start, work.seq.q_len, work.row + 64 * w)
            fill(maps.q, rings.q, tile * config.warpgroups + w, rows)
        release(rings.queue, tile)
        tile += 1
