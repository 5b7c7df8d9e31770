"""The result of some queries, as its parts come in."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..partial import FUSED_PARTS, merge_into

HELD = FUSED_PARTS - 2
"""Parts that wait for one launch, beside the sum so far and the sinks. One at a time moves four times the bytes."""


class RunningResult:
    """A part is rounded once, by its kernel. Sums of parts stay in float32 until the end."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._merged = 0
        self._sum: Tensor | None = None
        """Without a softmax."""

    def add(self, out: Tensor, lse: Tensor | None) -> None:
        wide = torch.promote_types(out.dtype, torch.float32)
        if lse is None:
            self._sum = out.to(wide, copy=True) if self._sum is None else self._sum.add_(out)
            return
        if len(self._parts) == HELD + self._merged:
            room = out.new_empty(out.shape, dtype=wide), lse.new_empty(lse.shape, dtype=wide)
            self._parts, self._merged = [merge_into(*room, self._parts)], 1
        self._parts.append((out, lse))

    def finish(self, out: Tensor, sinks: Tensor | None) -> Tensor:
        """Fills `out`, and returns the LSE."""
        *size, tokens, heads, dim = out.shape
        lse = out.new_empty(*size, heads, tokens, dtype=torch.promote_types(out.dtype, torch.float32))
        if self._sum is not None:
            out.copy_(self._sum)
            return lse
        if sinks is not None or not self._parts:
            # A sink is one more key, whose value is 0.
            logits = lse.new_full((1,), -math.inf) if sinks is None else sinks.to(lse.dtype)
            self._parts.append((out.new_zeros(dim).expand(out.shape), logits[:, None].expand(lse.shape)))
        return merge_into(out, lse, self._parts)[1]
