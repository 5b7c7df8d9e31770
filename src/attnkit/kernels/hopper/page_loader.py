"""The warps that copy K and V out of their pages. A tile takes many small copies, so each has a warp of its own."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..pages import bounded, pages_of
from .arguments import Call, Maps, Rings
from .loader import fill_staged
from .maps import Tiled, as_box, corner
from .pipeline import Ring, reinterpret, release, slot, tma_load, wait_free
from .work import first_key, more_work, read


@gluon.jit
def copy_box(x: Tiled, ring: Ring, n: gl.tensor, box: gl.tensor, at: gl.tuple, config: gl.constexpr) -> None:
    """A tile is stored as columns one swizzle wide, and a box is some rows of one column."""
    BOXES: gl.constexpr = config.keys // config.box
    for i in gl.static_range(len(x.maps)):
        copy_columns(
            x.maps[i],
            ring.parts[i],
            slot(ring, n),
            box,
            at,
            ring.full.index(slot(ring, n)),
            i * ring.parts[0].shape[2],
            BOXES,
        )


@gluon.jit
def copy_columns(
    map: gl.tensor,
    part: gl.shared_memory_descriptor,
    slot: gl.tensor,
    box: gl.tensor,
    at: gl.tuple,
    landed: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    BOXES: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = map.block_shape[4]
    COLUMNS: gl.constexpr = part.shape[2] // WIDTH
    boxes = reinterpret(part, part.dtype, [part.shape[0] * COLUMNS * BOXES, map.block_shape[3], WIDTH], part.layout)
    for column in gl.static_range(COLUMNS):
        target = as_box(boxes.index((slot * COLUMNS + column) * BOXES + box), map)
        tma_load(map, [at[0], at[1], at[2], at[3], FIRST + column * WIDTH], landed, target)


@gluon.jit
def page_loader(maps: Maps, rings: Rings, call: Call, config: gl.constexpr, VALUES: gl.constexpr) -> None:
    PAGE: gl.constexpr = config.page_size
    BOX: gl.constexpr = config.box
    x, ring = maps.v if VALUES else maps.k, rings.v if VALUES else rings.k
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    tile, n = 0, 0
    if VALUES:
        # V runs one item behind K, as in `key_loader`.
        mbarrier.arrive(ring.full.index(0))
        n = 1
    while more_work(rings.queue, tile):
        work = read(rings.queue, tile)
        for step in range(work.steps):
            if VALUES:
                mbarrier.arrive(rings.hungry.index(0), pred=step == gl.maximum(work.steps - config.lead, 0))
            first = first_key(call, work, step, config.keys)
            key = first + lane % (config.keys // BOX) * BOX
            pages = bounded(maps.table, pages_of(maps.table, work.seq.k_start, key, work.seq.end, PAGE)).to(gl.int32)
            wait_free(ring, n)
            mbarrier.expect(ring.full.index(slot(ring, n)), config.tile_bytes[VALUES])
            for box in range(config.keys // BOX):
                start = first + box * BOX
                offset = (start.to(gl.uint32) % PAGE).to(gl.int32)
                # TMA fills with zeros what lies past this length.
                length = gl.maximum(gl.minimum(work.seq.end - start, BOX), 0)
                page = gl.max(gl.where(lane == box, pages, 0), 0)
                copy_box(x, ring, n, box, corner(x, page, work.head // call.group, offset, length, 0), config)
            if not VALUES:
                fill_staged(maps, rings, n, work, first, config)
            n += 1
        release(rings.queue, tile)
        tile += 1
