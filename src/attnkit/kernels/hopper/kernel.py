"""Lays out shared memory, starts the warps, and binds the kernel to a problem."""

from __future__ import annotations

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...hardware import Hardware
from ...problem import Problem
from ..addressing import view
from ..launch import Launch, Pointer
from ..portable.survey import survey
from ..program import Program
from ..scores import scoring
from .arguments import Call, Maps, Rings, Team
from .config import configure
from .consumer import consumer
from .loader import loader
from .maps import buffers, tensor_maps
from .pipeline import Ring, barriers
from .scheduler import Order, order, scheduler
from .work import QUEUE_SLOTS, WORDS


def program(problem: Problem, target: Hardware) -> Program:
    config = configure(problem)
    batch, launches, scratch = survey(problem, target, (config.rows, config.keys))
    tile_order = order(problem, config, target.processors)
    counters = ("counter",) if problem.uniform and tile_order.claims else ()
    if problem.uniform:
        # Without claims the counter is never touched, and any address serves.
        batch = batch._replace(counter=Pointer("counter" if counters else "out", torch.int32))
    maps = Maps(
        tensor_maps("q", problem.q, 64, config.qk_parts),
        tensor_maps("k", problem.k, config.keys, config.qk_parts),
        tensor_maps("v", problem.v, config.keys, config.v_parts),
        tensor_maps("out", problem.specs["out"], 64, config.out_parts),
    )
    call = Call(batch, scoring(problem, target), view("lse", problem.specs.get("lse")))
    size, q_size, heads, _ = problem.q.shape
    most_tiles = heads * (size * triton.cdiv(q_size, config.rows) + problem.sequences * problem.packed)
    launch = Launch(
        hopper_attention,
        min(most_tiles, target.processors),
        (maps, call, tile_order, gl.constexpr(config)),
        target,
        num_warps=4,
        maxnreg=512 // (config.warpgroups + 1) // 8 * 8,
    )
    return Program(problem, [*launches, launch], scratch, counters)


@gluon.jit
def ring(parts: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(parts, barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def hopper_attention(maps: Maps, call: Call, order: Order, config: gl.constexpr) -> None:
    GROUPS: gl.constexpr = config.warpgroups
    records = gl.allocate_shared_memory(gl.int32, [QUEUE_SLOTS * WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    flags = gl.allocate_shared_memory(gl.int8, [QUEUE_SLOTS * GROUPS, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    rings = Rings(
        ring((records, flags), QUEUE_SLOTS, GROUPS + 1),
        [ring(buffers(maps.q, config.q_stages), config.q_stages, 1) for _ in (0,) * GROUPS],
        ring(buffers(maps.k, config.stages), config.stages, GROUPS),
        ring(buffers(maps.v, config.stages), config.stages, GROUPS),
        buffers(maps.out, GROUPS),
        barriers(1, 1),
    )
    fence_async_shared()
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (consumer, (Team(call, maps.out, rings, gl.to_tensor(0)), rings.q[0], config)),
                (consumer, (Team(call, maps.out, rings, gl.to_tensor(1)), rings.q[1], config)),
                (loader, (maps, rings, call.batch, order.group, config)),
                (scheduler, (rings.queue, call.batch, order, config)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (Team(call, maps.out, rings, gl.to_tensor(0)), rings.q[0], config)),
                (consumer, (Team(call, maps.out, rings, gl.to_tensor(1)), rings.q[1], config)),
                (consumer, (Team(call, maps.out, rings, gl.to_tensor(2)), rings.q[2], config)),
                (loader, (maps, rings, call.batch, order.group, config)),
                (scheduler, (rings.queue, call.batch, order, config)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )


hopper_attention.source_type = GluonASTSource
