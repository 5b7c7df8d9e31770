"""Writes a warpgroup's finished rows, and tells the scheduler whether they can be trusted."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import element, row_of
from ..scores import key_scale, unit_of
from ..softmax import finish, normalized
from .arguments import Call, Rings
from .maps import Tiled, as_box, corner
from .pipeline import instruction, release, slot, tma_store
from .tiles import halves, per_row
from .work import read

TOTAL_LIMIT = gl.constexpr(2.0**100)
"""Past this, a total's reciprocal comes too near underflow."""
REFERENCE_LIMIT = gl.constexpr(2.0**20)
"""Past this, a bias swallows q·k, which steps that add it in different ways would then disagree on."""


@gluon.jit
def store_part(
    x: gl.tensor, map: tma.tensor_descriptor, buffer: gl.shared_memory_descriptor, at: gl.tuple, COLUMN: gl.constexpr
) -> None:
    tma.store_wait(0)
    buffer.store(x.to(buffer.dtype))
    fence_async_shared()
    tma_store(map, [at[0], at[1], at[2], at[3], COLUMN], as_box(buffer, map))


@gluon.jit
def epilogue(
    reference: gl.tensor,
    lane_totals: gl.tensor,
    sums: gl.tuple,
    call: Call,
    target: Tiled,
    rings: Rings,
    tile: gl.tensor,
    group: gl.tensor,
    SOFTMAX: gl.constexpr,
) -> gl.tuple:
    """Returns the outputs, which take over the sums' registers."""
    work = read(rings.queue, tile)
    how, kv_head = call.scoring, work.head // call.group
    row = work.row + 64 * group
    rows = row + gl.arange(0, 64, reference.type.layout)
    keyless = (rows >= work.seq.q_len) | (reference == float("-inf"))
    total = gl.convert_layout(gl.sum(lane_totals, 1), reference.type.layout, assert_trivial=True)
    total = gl.where(rows < work.seq.q_len, total, 0.0)
    true_reference = gl.where(keyless, float("-inf"), reference * unit_of(how, key_scale(how, kv_head)))
    factor, lse = finish(true_reference, total, how.sinks, work.head, SOFTMAX)
    if how.v_scale is not None:
        factor *= element(how.v_scale, kv_head)
    if call.lse is not None:
        gl.store(row_of(call.lse, work.batch, work.seq.q_start + rows, work.head), lse, rows < work.seq.rows)

    # The safety net. A sum is finite only if all its terms are, and a row's largest weight is about 1 or more.
    sound = (total < TOTAL_LIMIT) & (keyless | (total > 0.5))
    if call.distances is not None:
        sound &= keyless | (gl.abs(true_reference) < REFERENCE_LIMIT)
    for i in gl.static_range(len(sums)):
        sound &= gl.abs(gl.convert_layout(gl.sum(sums[i], 1), rows.type.layout, assert_trivial=True)) < float("inf")
    flags = rings.queue.parts[1].index(slot(rings.queue, tile) * rings.out[0].shape[0] + group)
    flags.store(gl.where(sound, 0, 1).to(gl.int8))

    at = corner(target, work.batch, work.head, work.seq.q_start, work.seq.rows, row)
    # A second attempt's stores must land after the first's.
    instruction("cp.async.bulk.wait_group 0;")
    outs = [normalized(part, per_row(factor, part)) for part in sums]
    for i in gl.static_range(len(outs)):
        out = outs[i]
        if out.shape[1] > rings.out[i].shape[2]:
            left, right = halves(out)
            store_part(left, target.maps[i], rings.out[i].index(group), at, 0)
            store_part(right, target.maps[i], rings.out[i].index(group), at, left.shape[1])
        else:
            store_part(out, target.maps[i], rings.out[i].index(group), at, i * sums[0].shape[1])
    release(rings.queue, tile)
    return outs
