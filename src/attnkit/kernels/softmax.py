"""The running softmax. A row's state is a reference score and the total of exp(score - reference)."""

from __future__ import annotations

import triton
import triton.language as tl

from .addressing import Vector, element

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def finite(reference: tl.tensor) -> tl.tensor:
    """A row that has seen no key subtracts 0, since -inf minus -inf is NaN."""
    return tl.where(reference == float("-inf"), 0.0, reference)


@triton.jit
def weight(s: tl.tensor, reference: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Subtracting first keeps extreme scores, such as a bias of finfo.min, finite and exact."""
    return tl.exp2((s - reference) * (unit * LOG2E))


@triton.jit
def online(s: tl.tensor, top: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, each row's new maximum, and the factor for what was summed before."""
    new_top = tl.maximum(top, tl.max(s, 1))
    reference = finite(new_top)
    return weight(s, reference[:, None], unit), new_top, weight(top, reference, unit)


@triton.jit
def weigh(
    s: tl.tensor, top: tl.tensor, total: tl.tensor, unit: tl.tensor, SOFTMAX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """As `online`, and the new totals. Without a softmax all references are 0, so that parts merge by their sum."""
    if SOFTMAX:
        e, top, fade = online(s, top, unit)
        return e, top, fade, total * fade + tl.sum(e, 1)
    else:
        return s, tl.zeros_like(top), tl.zeros_like(top) + 1, total + 1


@triton.jit
def finish(
    reference: tl.tensor, total: tl.tensor, sinks: Vector, head: tl.tensor, SOFTMAX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns a row's sum into its output, and its LSE. `reference` is a true score."""
    share = 1.0
    if sinks is not None:
        sink = element(sinks, head).to(tl.float32)
        # The reference need not be the maximum, so the total may be too large to scale by exp(-gap).
        spread = tl.log(tl.maximum(total, 1.0))
        top = finite(tl.maximum(reference + spread, sink))
        share = tl.where(total == 0, 0.0, tl.exp(reference - top))
        total = total * share + tl.exp(sink - top)
        reference = top
    return tl.where(total == 0, 0.0, share / total if SOFTMAX else 1.0), reference + tl.log(total)


@triton.jit
def normalized(sums: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A keyless row is 0 even if a neighbour's key left NaN in its sum."""
    return tl.where(factor[:, None] == 0, 0.0, sums * factor[:, None])
