"""The running softmax, on whole tensors."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Running(NamedTuple):
    """Each row's output is sums / total, and its LSE is reference + ln(total). Those two end in an axis of size 1."""

    sums: Tensor
    reference: Tensor
    total: Tensor

    @classmethod
    def finished(cls, out: Tensor, lse: Tensor) -> Running:
        """An empty row counts for nothing, whatever its output holds."""
        empty = lse == -math.inf
        return cls(out.to(torch.promote_types(out.dtype, lse.dtype)).masked_fill(empty, 0), lse, (~empty).to(lse.dtype))

    def join(self, other: Running) -> Running:
        top = torch.maximum(self.reference, other.reference)
        mine, theirs = ((part.reference - finite(top)).exp() for part in (self, other))
        return Running(self.sums * mine + other.sums * theirs, top, self.total * mine + other.total * theirs)

    def with_sinks(self, sinks: Tensor) -> Running:
        """A sink is one more key, whose value is 0."""
        return self.join(Running.finished(self.total.new_zeros(()), sinks.to(self.total.dtype)))

    def finish(self, softmax: bool = True) -> tuple[Tensor, Tensor]:
        """Without a softmax all references are 0, and a total says only whether its row saw a key."""
        out = self.sums / (self.total if softmax else 1)
        return out.masked_fill_(self.total == 0, 0), self.reference + self.total.log()


def finite(reference: Tensor) -> Tensor:
    """A row that has seen no key subtracts 0, since -inf minus -inf is NaN."""
    return reference.masked_fill(reference == -math.inf, 0)
