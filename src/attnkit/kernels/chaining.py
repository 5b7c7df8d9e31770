"""Lets a call's kernels overlap, on cards that have programmatic dependent launch.

A chained kernel may start once all programs of the one before have called `release`. It then waits for that one's
results, or runs beside it. Only a kernel that has waited, or that follows one, releases the next: so whatever came
before the call is complete, and nothing still uses memory that the allocator has handed out again.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def release(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    wait(CHAINED)
    release(CHAINED)


@triton.jit
def enter(beside: tl.tensor, peeked: tl.tensor, CHAINED: tl.constexpr) -> None:
    """A kernel that does not wait, or has `peeked` at its inputs before it did, first drops what L1 holds."""
    if beside == 0:
        wait(CHAINED)
    if CHAINED and (beside != 0) | (peeked != 0):
        tl.inline_asm_elementwise("fence.acquire.gpu; // $0", "=r", [], tl.int32, False, 1)
    release(CHAINED)


@triton.jit
def leave(beside: tl.tensor, CHAINED: tl.constexpr) -> None:
    """One program outlasts the kernel that it ran beside, so that whoever waits for this kernel waits for both."""
    if (beside != 0) & (tl.program_id(0) == tl.num_programs(0) - 1):
        wait(CHAINED)
