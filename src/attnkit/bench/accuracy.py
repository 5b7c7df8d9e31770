"""Errors against float64, on a sample of rows that is cheap at any size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..variant import Variant
from .serving import Served
from .workloads import Inputs

SEQUENCES, HEADS, ROWS = 4, 2, 256


def _spread(size: int, most: int) -> list[int]:
    return torch.linspace(0, size - 1, min(size, most), dtype=torch.float64).round().long().tolist()


def _attend(q: Tensor, k: Tensor, v: Tensor, x: Inputs, i: Tensor, head: int, kv_head: int) -> Tensor:
    """One head. The workloads' hooks do not look at the sequence, and their scores and masks broadcast."""
    hooks, j = x.variant or Variant(), torch.arange(len(k), device=k.device)
    b, h, kv_h = i.new_tensor([0, head, kv_head])
    q = torch.vmap(hooks.query, (0, None, None, 0))(q, b, h, i) if hooks.query else q
    k = torch.vmap(hooks.key, (0, None, None, 0))(k, b, kv_h, j) if hooks.key else k
    s = q @ k.T * q.shape[1] ** -0.5
    s = (s / x.rules.softcap).tanh() * x.rules.softcap if x.rules.softcap else s
    s = hooks.score(s, b, h, i[:, None], j) if hooks.score else s
    seen = ((j <= i[:, None]) | (not x.causal)) & (hooks.mask(b, h, i[:, None], j) if hooks.mask else True)
    if x.rules.window:
        seen = seen & (j >= i[:, None] - x.rules.window[0]) & (j <= i[:, None] + x.rules.window[1])
    if not hooks.softmax:
        return s.where(seen, 0) @ v
    s = s.where(seen, -math.inf)
    lse = s.logsumexp(1) if x.rules.sinks is None else s.logsumexp(1).logaddexp(x.rules.sinks[head])
    if hooks.state:
        m, d = hooks.state(lse, torch.ones_like(lse), b, h, i)
        lse = m + d.log()
    out = (s - lse[:, None]).exp().nan_to_num() @ v
    return torch.vmap(hooks.output, (0, None, None, 0, 0))(out, b, h, i, lse) if hooks.output else out


class Sample:
    """Rows from all along the first, the last and some other sequences, for the first and last head."""

    def __init__(self, x: Inputs, shard: Tensor | None = None) -> None:
        """Results may hold only the rows in `shard`."""
        self._x = x
        exact = []
        for q, k, v in zip(*map(self._sequences, x[:3]), strict=True):
            rows = torch.arange(len(q), device=q.device) if shard is None else shard
            rows, each = rows[_spread(len(rows), ROWS)], []
            for head in _spread(q.shape[1], HEADS):
                kv_head = head * k.shape[1] // q.shape[1]
                own = q[rows, head].double(), k[:, kv_head].double(), v[:, kv_head].double()
                each.append(_attend(*own, x, rows + len(k) - len(q), head, kv_head))
            exact.append(torch.stack(each, 1))
        self._exact = torch.cat(exact)

    def _sequences(self, tensor: Tensor) -> Iterator[Tensor]:
        lengths = self._x.lengths
        if lengths is None:
            return (tensor[i] for i in _spread(len(tensor), SEQUENCES))
        if self._x.offsets is None:
            return (tensor[i, : lengths[i]] for i in _spread(len(tensor), SEQUENCES))
        starts = [0, *itertools.accumulate(lengths)]
        return (tensor[starts[i] : starts[i + 1]] for i in _spread(len(lengths), SEQUENCES))

    def error(self, out: Tensor, row_error: float | None = None) -> float:
        """‖out - exact‖ / ‖exact‖. Raises if any one row is wrong, which that figure could hide."""
        rows = [o[_spread(len(o), ROWS)][:, _spread(o.shape[1], HEADS)] for o in self._sequences(out)]
        difference = torch.cat(rows).double() - self._exact
        sizes = self._exact.norm(dim=2)
        worst = float((difference.norm(dim=2) / torch.maximum(sizes, sizes.median()).clamp(min=1e-30)).max())
        if not worst < (row_error or max(8 * torch.finfo(out.dtype).eps, 1e-4)) or not out.isfinite().all():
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
