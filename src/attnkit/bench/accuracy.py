"""Errors against float64, on a sample of rows that is cheap at any size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .serving import Served
from .workloads import Inputs

SEQUENCES, HEADS, ROWS = 4, 2, 256


def _spread(size: int, most: int) -> list[int]:
    return torch.linspace(0, size - 1, min(size, most), dtype=torch.float64).round().long().tolist()


class Sample:
    """Rows from all along the first, the last and some other sequences, for the first and last head."""

    def __init__(self, x: Inputs) -> None:
        self._x = x
        exact = []
        for q, k, v in zip(*map(self._sequences, x[:3]), strict=True):
            rows, heads = torch.tensor(_spread(len(q), ROWS), device=q.device), _spread(q.shape[1], HEADS)
            kv_heads = [head * k.shape[1] // q.shape[1] for head in heads]
            s = torch.einsum("qhd,khd->hqk", q[rows][:, heads].double(), k[:, kv_heads].double()) * q.shape[2] ** -0.5
            if x.causal:
                s.masked_fill_(torch.arange(len(k), device=q.device) > rows[:, None] + len(k) - len(q), -math.inf)
            exact.append(torch.einsum("hqk,khd->qhd", s.softmax(2).nan_to_num(), v[:, kv_heads].double()))
        self._exact = torch.cat(exact)

    def _sequences(self, tensor: Tensor) -> Iterator[Tensor]:
        lengths = self._x.lengths
        if lengths is None:
            return (tensor[i] for i in _spread(len(tensor), SEQUENCES))
        starts = [0, *itertools.accumulate(lengths)]
        return (tensor[starts[i] : starts[i + 1]] for i in _spread(len(lengths), SEQUENCES))

    def error(self, out: Tensor) -> float:
        """‖out - exact‖ / ‖exact‖. Raises if any one row is wrong, which that figure could hide."""
        rows = [o[_spread(len(o), ROWS)][:, _spread(o.shape[1], HEADS)] for o in self._sequences(out)]
        difference = torch.cat(rows).double() - self._exact
        sizes = self._exact.norm(dim=2)
        worst = float((difference.norm(dim=2) / torch.maximum(sizes, sizes.median()).clamp(min=1e-30)).max())
        if not worst < max(8 * torch.finfo(out.dtype).eps, 1e-4) or not out.isfinite().all():
            raise ArithmeticError(f"wrong result: a row is off by {worst:.2g} of its size, or is not finite")
        return float(difference.norm() / self._exact.norm())


class StepSample:
    """A `Sample` of the first, the last and some other requests of a step."""

    def __init__(self, x: Served) -> None:
        self._q_lens = x.step.lengths()[0]
        self._samples = {i: Sample(x.dense(i)) for i in _spread(len(self._q_lens), SEQUENCES)}

    def error(self, out: Tensor) -> float:
        outs = out.split(self._q_lens)
        return max(sample.error(outs[i][None]) for i, sample in self._samples.items())
