"""Makes `kv_lens` from what FlashAttention's callers bring. A torch operation would cost the host half of the call."""

from __future__ import annotations

import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Spec
from ..addressing import Vector, element, vector
from ..chaining import follow
from ..launch import Launch, Pointer
from ..program import Program
from ..sizes import ceil_div

BLOCK = tl.constexpr(128)


def program(name: str, source: Spec, added: int | None, target: Hardware) -> Program:
    """The tensor of that name plus `added`, or if that is None, its differences."""
    count = source.shape[0] - (added is None)
    arguments = vector({name: source}, name), Pointer("kv_lens", source.dtype), count, added
    launch = Launch(
        deriving_kernel, ceil_div(count, BLOCK.value), (*arguments, tl.constexpr(target.chains)), target, chained=True
    )
    return Program(source.device, [launch], {"kv_lens": Spec.new((count,), source.dtype, source.device)})


@triton.jit
def deriving_kernel(source: Vector, lens: tl.tensor, count: tl.tensor, added: tl.tensor, CHAINED: tl.constexpr) -> None:
    follow(CHAINED)
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    own = element(source, index)
    tl.store(lens + index, element(source, index + 1) - own if added is None else own + added)
