"""Lays out shared memory, starts the warps, and binds the kernel to a problem."""

from __future__ import annotations

from dataclasses import replace

import torch
import triton
from torch.torch_version import TorchVersion
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import view
from ..chaining import follow
from ..eight_bit.prepass import quantise
from ..hooks.code import bind, lean_stage, mask_stages, score_stages
from ..hooks.distances import tabulate
from ..hooks.walks import listing
from ..launch import Launch, Pointer
from ..pages import table
from ..program import Program
from ..scores import scoring
from ..sizes import ceil_div
from ..survey import Planned, survey
from .arguments import Call, Maps, Rings, Team
from .block_lists import block_listing, parts
from .codes import eighths
from .config import PERMUTES_V, configure, list_counts, repays_norms
from .consumer import consumer
from .fp8_consumer import fp8_consumer
from .loader import key_loader, query_loader
from .maps import buffer, buffers, tiled
from .padder import padded, padder
from .page_loader import page_loader
from .pipeline import Ring, barriers
from .replicate import Replicating, consumer_index
from .scheduler import Order, order, scheduler
from .work import QUEUE_SLOTS, WORDS

_COPIES_OPERANDS = TorchVersion(triton.__version__) >= "3.9"
"""From this release a product's register operand is copied first, so a Q held in registers would spill, and
so would a third warpgroup of FP8 weights."""


def program(problem: Problem, target: Hardware, planned: Planned | None = None) -> Program:
    """A paged call takes the requests that `planned` gives it, from their pages or from staged copies."""
    config, device = configure(problem), problem.q.device
    if _COPIES_OPERANDS:
        config = replace(config, hold_q=False)
        if config.coded and not config.overlap:
            config = replace(config, warpgroups=2, overlap=True, q_stages=2)
    batch, launches, scratch = survey(problem, target, (config.rows, config.keys), planned)
    size, q_size, heads, _ = problem.q.shape
    most_tiles = heads * (size * ceil_div(q_size, config.rows) + problem.sequences * problem.packed)
    tile_order = order(problem, config.fades and repays_norms(problem), most_tiles, target.processors)
    counter = "walks" if problem.hooks.mask is not None else "counter" if tile_order.claims else "out"
    counters = {"counter": Spec.new((1,), torch.int32, device)} if problem.uniform and counter == "counter" else {}
    if problem.uniform:
        # Without claims the counter is never touched, and any address serves.
        batch = batch._replace(counter=Pointer(counter, torch.int32))
    eight = quantise(problem, target, batch, PERMUTES_V)
    staged = {x: (f"staged_{x}", problem.specs[f"staged_{x}"]) for x in "kv" if "staged_k" in problem.specs}
    q, k, v = (eight.copies | staged).values()
    maps = Maps(
        tiled(*q, 64, config.qk_parts),
        tiled(*k, config.box, config.box_widths(config.qk_parts)),
        tiled(*v, config.v_parts[0], (config.keys,))
        if config.coded
        else tiled(*v, config.box, config.box_widths(config.v_parts)),
        tiled("out", problem.specs["out"], 64, config.out_parts),
        tuple(tiled(name, x, 64, (config.keys,)) for name, x in problem.pairwise.items() if config.staged_bytes),
        table(problem) if config.page_size else None,
    )
    tiling = batch, list_counts(problem, config), config.rows, config.keys
    lists = (
        block_listing(problem, target, *tiling)
        if problem.tiled_blocks
        else listing(problem, target, *tiling, config.align)
    )
    distances = tabulate(problem, target, problem.relative, repays_norms(problem) if config.fades else None)
    stages = score_stages(problem, target, distances.score) | lean_stage(problem, target)
    if not (problem.tiled_blocks and parts(problem, config.rows, config.keys) == (1, 1)):
        stages |= mask_stages(problem, target, None)
    code, arguments = bind(problem, stages)
    call = Call(
        batch,
        scoring(problem, target, arguments),
        problem.group,
        view("lse", problem.specs.get("lse")),
        planned and planned.blocks,
        lists.walks,
        distances.table,
        eight.scales,
        problem.negligible,
        padded(problem),
    )
    launch = Launch(
        hopper_attention,
        min(most_tiles, target.processors),
        (maps, call, tile_order, gl.constexpr(replace(config, code=gl.constexpr(code)))),
        target,
        Replicating(config),
        chained=True,
    )
    buffers = problem.outputs | scratch | counters | lists.scratch | distances.scratch | eight.scratch
    launches = [*launches, *eight.launches, *distances.launches, *lists.launches, launch]
    return Program(device, launches, buffers, zeroed=counters, spares=distances.spares)


@gluon.jit
def ring(parts: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(parts, barriers(SLOTS, 1, consumer_index()), barriers(SLOTS, READERS, consumer_index()))


@gluon.jit
def hopper_attention(maps: Maps, call: Call, order: Order, config: gl.constexpr) -> None:
    GROUPS: gl.constexpr = config.warpgroups
    PAGED: gl.constexpr = config.page_size > 0
    QK: gl.constexpr = config.qk_parts
    V: gl.constexpr = config.v_parts
    OUT: gl.constexpr = config.out_parts
    records = gl.allocate_shared_memory(gl.int32, [QUEUE_SLOTS * WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    flags = gl.allocate_shared_memory(gl.int8, [QUEUE_SLOTS * GROUPS, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    k = ring(buffers(maps.k, config.stages, config.keys, QK), config.stages, GROUPS)
    v_free = barriers(config.stages, GROUPS, consumer_index()) if config.overlap or config.coded else k.free
    if config.coded:
        v = (buffer(maps.v.maps[0], config.stages, V[0], config.keys),)
    else:
        v = buffers(maps.v, config.stages, config.keys, V)
    rings = Rings(
        ring((records, flags), QUEUE_SLOTS, GROUPS + 2 + PAGED),
        ring(buffers(maps.q, GROUPS * config.q_stages, 64, QK), GROUPS * config.q_stages, 1),
        k,
        Ring(v, barriers(config.stages, 1, consumer_index()), v_free),
        Ring(
            [buffer(x.maps[0], config.stages * GROUPS, 64, config.keys) for x in maps.staged],
            barriers(config.stages, 1, consumer_index()),
            k.free,
        ),
        buffers(maps.out, GROUPS, 64, OUT),
        gl.allocate_shared_memory(gl.int8, [GROUPS, 256], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        eighths(config.keys) if config.coded else 0,
        barriers(1, 1, consumer_index()),
        barriers(1, 1, consumer_index()),
    )
    fence_async_shared()
    follow(True)
    team, hungry = Team(call, maps.out, rings, consumer_index()), rings.hungry.index(0)
    if PAGED:
        gl.warp_specialize(
            [
                (consumer, (team, config)),
                (page_loader, (maps, rings, call, config, gl.constexpr(0))),
                (page_loader, (maps, rings, call, config, gl.constexpr(1))),
                (query_loader, (maps, rings, config)),
                (scheduler, (rings.queue, hungry, call, order, config)),
            ],
            [1, 1, 1, 1],
            [24, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (fp8_consumer if config.coded else consumer, (team, config)),
                (key_loader, (maps, rings, call, config)),
                (query_loader, (maps, rings, config)),
                (scheduler, (rings.queue, hungry, call, order, config)),
                (padder, (call, config)),
            ],
            [1, 1, 1, 1],
            [24, 24, 24, 24],
        )
    # Not every call uses these two. Triton would hand their memory to a tile, and at the next context
    # switch the hardware would write the barrier's state over that tile.
    rings.staged.full._keep_alive()
    rings.unscrubbed._keep_alive()
