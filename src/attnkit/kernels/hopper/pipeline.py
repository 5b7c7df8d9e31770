"""How the warps pass data: rings of shared-memory slots, and turns at the tensor cores."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from .replicate import FIRST_GROUP_BARRIER

# Triton 3.8 renamed these, and 3.9 keeps the old names only to raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
gather_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

FIRST_TURN_BARRIER = gl.constexpr(FIRST_GROUP_BARRIER.value + 4)


class Ring(NamedTuple):
    """Item n of a stream uses slot n % slots of each of the `parts`."""

    parts: Any
    full: Any
    free: Any


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr, group: gl.tensor = 0) -> Any:
    """Where several warpgroups run this code, each says which it is."""
    bars = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    if group == 0:
        for i in gl.static_range(SLOTS):
            mbarrier.init(bars.index(i), count=ARRIVALS)
    return bars


@gluon.jit
def slot(ring: Ring, n: gl.tensor) -> gl.tensor:
    # Unsigned, so that division by a power of two is a shift.
    return (n.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def lap(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_full(ring: Ring, n: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot(ring, n)), lap(ring, n))


@gluon.jit
def wait_free(ring: Ring, n: gl.tensor) -> None:
    """Until the item that was in n's slot is released."""
    mbarrier.wait(ring.free.index(slot(ring, n)), lap(ring, n) ^ 1)


@gluon.jit
def release(ring: Ring, n: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(slot(ring, n)))


@gluon.jit
def instruction(TEXT: gl.constexpr, operand: gl.tensor = 0) -> None:
    """PTX that Gluon has no name for."""
    gl.inline_asm_elementwise(TEXT, "=r,r", [gl.to_tensor(operand)], gl.int32, False, 1)


@gluon.jit
def take_turn(group: gl.tensor) -> None:
    """Consumers start their products in turn, so that one has the tensor cores while another exponentiates."""
    instruction("bar.sync $1, 256;", FIRST_TURN_BARRIER + group)


@gluon.jit
def pass_turn(group: gl.tensor, GROUPS: gl.constexpr) -> None:
    instruction("bar.arrive $1, 256;", FIRST_TURN_BARRIER + (group + 1) % GROUPS)
