"""Keeps a rare branch a branch."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def keep_branch(PTX: tl.constexpr = True) -> None:
    """Stops NVIDIA's compiler from computing both sides and selecting."""
    if PTX:
        tl.inline_asm_elementwise("// rare $0", "=r", [], tl.int32, False, 1)
