"""A problem in FlashAttention's terms, which all the libraries more or less share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...hooks.analysis import slopes_table
from ...problem import Problem, Result, Spec, Tensors

Attend = Callable[[Tensor, Tensor, Tensor, Tensors], Result]
"""A library's call. It takes q, k, v and what else `Adapter` has prepared, and gives the LSE in our base and shape."""


class Call(NamedTuple):
    problem: Problem
    rows: range
    """With `keys`, the tokens that a library is given. Without lengths, those that see or are seen by nothing are
    cut off. So it meets no empty row, and any band can be told from the bottom right corner."""
    keys: range
    left: int
    """With `right`, distances from that corner's diagonal. -1 is unbounded."""
    right: int
    aligned: bool
    """Whether the diagonal is where the queries' positions are."""

    @classmethod
    def of(cls, problem: Problem) -> Call:
        q_size, k_size = problem.q.shape[1], problem.key_size
        if problem.ragged:
            most = 1 if problem.paged and "cu_seqlens_q" not in problem.specs else q_size
            left = problem.left if problem.left < k_size else -1
            # A lone query is the last, so causal changes nothing. But some libraries have only causal windows.
            right = problem.right if problem.right < most - 1 else 0 if most == 1 and left >= 0 else -1
            default = problem.q_offset is None and "q_offset" not in problem.specs
            return cls(problem, range(q_size), range(k_size), left, right, default)
        low, high = problem.band(q_size, k_size)
        rows = range(max(1 - high, 0), min(k_size - low, q_size))
        keys = range(max(rows.start + low, 0), min(rows.stop - 1 + high, k_size))
        corner = keys.stop - rows.stop
        left = corner - low if rows.stop - 1 + low > keys.start else -1
        right = high - 1 - corner if rows.start + high < keys.stop else -1
        return cls(problem, rows, keys, left, right, corner == problem.offset(q_size, k_size))

    @property
    def ragged(self) -> bool:
        """Then the library gets a packed or paged batch."""
        return self.problem.ragged

    @property
    def decodes(self) -> bool:
        return self.problem.paged and "cu_seqlens_q" not in self.problem.specs

    @property
    def causal(self) -> bool:
        return self.right == 0

    @property
    def windowed(self) -> bool:
        return self.left >= 0 or self.right > 0

    @property
    def window(self) -> tuple[int, int]:
        """To go with `causal`."""
        return (self.left, self.right) if self.windowed else (-1, -1)

    @property
    def scaled(self) -> bool:
        """Whether the scale is not the default. A keyword costs a torch operator about a microsecond."""
        return self.problem.scale != self.problem.q.shape[3] ** -0.5

    @property
    def square(self) -> bool:
        return len(self.rows) == len(self.keys)

    @property
    def pairwise(self) -> bool:
        """Then the library gets one tensor, `additive`."""
        return "bias" in self.problem.specs or "mask" in self.problem.specs

    @property
    def slopes(self) -> str | None:
        """The name of ALiBi's tensor, if that is all that the variant does to scores."""
        hooks = self.problem.hooks
        return slopes_table(hooks.added) if hooks.added and hooks.softmax and hooks.mask is None else None

    @property
    def mended(self) -> bool:
        """Whether a kernel of ours goes over the library's result."""
        return self.ragged or self.pairwise or "sinks" in self.problem.specs

    @property
    def lse(self) -> bool:
        """Whether the library must give one. Under a bias it is what shows that a row came out empty."""
        return self.pairwise or bool(self.problem.specs.keys() & {"lse", "sinks"})

    @property
    def in_place(self) -> bool:
        """Whether a library that takes an output may be given the caller's `out`."""
        out = self.problem.specs["out"]
        whole = len(self.rows) == out.shape[1] and out == Spec.new(out.shape, out.dtype, out.device).as_tokens()
        return whole and "out" not in self.problem.outputs

    @property
    def longest(self) -> tuple[int, int]:
        """`max_seqlen_q` and `max_seqlen_k`. With 1 for the first, FlashAttention takes each sequence to have exactly
        one query. It also drops a window that is as wide as the second."""
        rows = len(self.rows)
        return max(min(self.problem.longest or rows, rows), 2), max(rows, len(self.keys))

    @property
    def needs(self) -> list[str]:
        """The layout and options that a library must have."""
        problem = self.problem
        wanted = {
            "paged": problem.paged,
            "packed": problem.packed and not problem.paged,
            "padded": self.ragged and not problem.packed,
            "causal": self.causal,
            "window": self.windowed,
            "softcap": problem.softcap is not None,
            "alibi": self.slopes is not None,
            "return_lse": "lse" in problem.specs,
        }
        given = [name for name in ("sinks", "bias", "mask") if name in problem.specs]
        return [name for name, needed in wanted.items() if needed] + given

    @property
    def placed(self) -> bool:
        """Whether the queries' positions matter."""
        return self.problem.banded or self.slopes is not None
