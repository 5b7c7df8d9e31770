"""Cuts a batch into spans: stretches of queries and keys that one rule of visibility covers.

On the CPU the lengths are at hand, so a span is one sequence, cut to size. Reading them from another
device would make the host wait, so there the whole batch is one span and the lengths become masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem, Tensors
from .hooks import Scorer, places, scorer

WORTH_GATHERING = 1 << 16
"""The most elements of q and k in a sequence that is copied."""
WORTH_CUTTING = 1 << 20
"""Scores in a sequence from which skipping its padded keys repays a call for each sequence."""


def at_most_causal(low: int, high: int, q_len: int, kv_len: int) -> bool:
    """Whether a band hides nothing, or just what a top-left causal mask does."""
    return low <= 1 - q_len and (high == 1 or high >= kv_len)


@dataclass
class Span:
    """Tensors are [batch, head, token, item]. Row i sees keys [i + low, i + high)."""

    place: tuple[slice, slice]
    """Its (batch, token) part of the output."""
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: Tensor | None
    low: int
    high: int
    holes: bool
    """Whether the mask pads keys, which may then hold anything."""
    scorer: Scorer | None = field(default=None, kw_only=True)

    shares_keys = False
    """Whether it holds keys that some rows must be shielded from, even if they are NaN."""

    @property
    def triangular(self) -> bool:
        """Whether row i sees keys up to i."""
        return self.high == 1

    @property
    def plain(self) -> bool:
        """Whether it needs no mask tensor."""
        simple = at_most_causal(self.low, self.high, self.q.shape[2], self.k.shape[2])
        return simple and self.bias is None and self.mask is None and self.scorer is None

    def banded(self, rows: slice, keys: slice) -> bool:
        """Whether position hides any of these keys from any of these rows."""
        return rows.stop - 1 + self.low > keys.start or rows.start + self.high < keys.stop

    def scrubbed(self) -> Span:
        """With zeros in K and V under the holes."""
        assert self.mask is not None
        k, v = (torch.where(self.mask.mT, x, 0) for x in (self.k, self.v))
        return replace(self, k=k, v=v, holes=False)

    def store(self, output: Tensor, rows: slice, value: Tensor) -> None:
        """Into `output`, which is [batch, token, head, item]."""
        output[self.place][:, rows] = value.transpose(1, 2)

    def reach(self, rows: slice) -> range:
        """The keys that these rows might see."""
        return range(max(rows.start + self.low, 0), min(rows.stop - 1 + self.high, self.k.shape[2]))

    def block(self, x: Tensor, rows: slice, keys: slice) -> Tensor:
        """Part of the bias or mask."""
        return cut(x, slice(None), rows, keys)

    def visible(self, rows: slice, keys: slice) -> Tensor | None:
        """None if all are."""
        mask = None if self.mask is None else self.block(self.mask, rows, keys)
        if self.scorer and (hook := self.scorer.evaluate.hooks.mask) is not None:
            shown = self.scorer.at(hook, rows, keys)
            mask = shown if mask is None else mask & shown
        if not self.banded(rows, keys):
            return mask
        key = torch.arange(keys.start, keys.stop, device=self.q.device)
        lo, hi = self._bounds(rows)
        seen = (key >= lo) & (key < hi)
        return seen if mask is None else seen & mask

    def _bounds(self, rows: slice) -> tuple[Tensor, Tensor]:
        row = torch.arange(rows.start, rows.stop, device=self.q.device).view(1, 1, -1, 1)
        return row + self.low, row + self.high


@dataclass
class MaskedSpan(Span):
    """A whole batch. Each row has its own keys [lo, hi), as [batch, 1, token, 1]."""

    lo: Tensor
    hi: Tensor
    k_start: Tensor | None
    """Packed: where each row's sequence starts in k, from which the bias and mask count keys."""

    shares_keys = True

    def banded(self, rows: slice, keys: slice) -> bool:
        return True

    def block(self, x: Tensor, rows: slice, keys: slice) -> Tensor:
        if self.k_start is None:
            return super().block(x, rows, keys)
        within = torch.arange(keys.start, keys.stop, device=x.device) - self.k_start[:, :, rows]
        return cut(x, slice(None), rows, slice(None)).take_along_dim(within.clamp(0, x.shape[3] - 1), 3)

    def _bounds(self, rows: slice) -> tuple[Tensor, Tensor]:
        return self.lo[:, :, rows], self.hi[:, :, rows]


@dataclass
class GatheredSpan(Span):
    """Packed sequences of equal lengths, copied into one batch."""

    tokens: Tensor
    """Where its rows came from, as [batch, token]."""

    def store(self, output: Tensor, rows: slice, value: Tensor) -> None:
        output[0].index_copy_(0, self.tokens[:, rows].flatten(), value.transpose(1, 2).flatten(0, 1).to(output.dtype))


def on_host(problem: Problem) -> bool:
    return problem.q.device.type == "cpu"


def bias_and_mask(problem: Problem, tensors: Tensors) -> list[Tensor | None]:
    return [problem.view(tensors, x).transpose(1, 2) if x in tensors else None for x in ("bias", "mask")]


def spans(problem: Problem, tensors: Tensors) -> Iterator[Span]:
    q, k, v = (problem.view(tensors, x).transpose(1, 2) for x in "qkv")
    bias, mask = bias_and_mask(problem, tensors)
    if mask is not None and problem.pads_keys:
        mask = mask[:, :1, :1]
    (_, heads, q_size, _), k_size = q.shape, k.shape[2]
    everything = (slice(None), slice(0, q_size))
    small = not problem.has_lengths and heads * q_size * k_size < WORTH_CUTTING
    if not on_host(problem) and not problem.uniform:
        lo, hi, k_start = _row_bounds(problem, tensors)
        hooks = _whole_scorer(problem, tensors, 0 if k_start is None else -k_start[:, 0, :, 0])
        yield MaskedSpan(everything, q, k, v, bias, mask, -q_size, k_size, False, lo, hi, k_start, scorer=hooks)
    elif not problem.invariant and (problem.uniform or small):
        hooks = _whole_scorer(problem, tensors, 0)
        yield Span(everything, q, k, v, bias, mask, *problem.band(q_size, k_size), problem.pads_keys, scorer=hooks)
    else:
        yield from _sequences(problem, tensors, q, k, v, bias, mask)


def _whole_scorer(problem: Problem, tensors: Tensors, first_key: Tensor | int) -> Scorer | None:
    if not problem.hooks.scoring:
        return None
    sequence, position, _ = places(problem, tensors)
    # What all rows or sequences share is given once, so that hooks work it out once.
    sequence, position = (
        sequence if problem.packed else sequence[:, :1],
        position if problem.has_lengths else position[:1],
    )
    return scorer(problem, tensors, sequence, position, first_key)


def own_scorer(problem: Problem, tensors: Tensors, index: int, offset: int, q_len: int, first: int) -> Scorer | None:
    """For one sequence on the host, whose keys start at `first`."""
    return scorer(problem, tensors, index, torch.arange(q_len)[None] + offset, first) if problem.hooks.scoring else None


def cut(x: Tensor, batch: slice, rows: slice, keys: slice) -> Tensor:
    """Slice the axes that do not broadcast."""
    return x[
        tuple(
            part if size > 1 else slice(None)
            for part, size in zip((batch, slice(None), rows, keys), x.shape, strict=True)
        )
    ]


def _sequences(
    problem: Problem, tensors: Tensors, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None
) -> Iterator[Span]:
    def extents(offsets: str, lens: str, size: int) -> list[tuple[int, int]]:
        if problem.packed:
            return list(itertools.pairwise(tensors[offsets].tolist()))
        return [(0, n) for n in tensors[lens].tolist()] if lens in tensors else [(0, size)] * problem.sequences

    offsets = problem.view(tensors, "q_offset").tolist() if "q_offset" in tensors else [None] * problem.sequences
    queries, keys = extents("cu_seqlens_q", "q_lens", q.shape[2]), extents("cu_seqlens_k", "kv_lens", k.shape[2])
    left = dict(enumerate(zip(queries, keys, offsets, strict=True)))
    if problem.packed and bias is None and mask is None and not (problem.hooks.scoring or problem.invariant):
        yield from _gathered(problem, q, k, v, left)
    for index, ((q_start, q_stop), (k_start, k_stop), offset) in left.items():
        batch = slice(None) if problem.packed else slice(index, index + 1)
        rows, first, end = slice(q_start, q_stop), 0, k_stop - k_start
        offset = problem.offset(q_stop - q_start, end) if offset is None else offset
        low, high = problem.band(q_stop - q_start, end, offset)
        holes = False
        if mask is not None and problem.pads_keys:
            seen = cut(mask, batch, slice(1), slice(end))[0, 0, 0].expand(end).nonzero()[:, 0]
            first, end = (int(seen[0]), int(seen[-1]) + 1) if len(seen) else (0, 0)
            holes = len(seen) < end - first
        if q_start == q_stop or first == end:
            continue
        own_k, own_v = (x[batch, :, k_start + first : k_start + end] for x in (k, v))
        own_bias, own_mask = (None if x is None else cut(x, batch, rows, slice(first, end)) for x in (bias, mask))
        own_mask = own_mask if holes or not problem.pads_keys else None
        own_q = q[batch, :, rows]
        hooks = own_scorer(problem, tensors, index, offset, q_stop - q_start, first)
        yield Span(
            (batch, rows), own_q, own_k, own_v, own_bias, own_mask, low - first, high - first, holes, scorer=hooks
        )


def _gathered(problem: Problem, q: Tensor, k: Tensor, v: Tensor, left: dict[int, Any]) -> Iterator[Span]:
    """Takes out of `left` the small sequences that have equals. A call for each would cost more than copying them."""
    alike: dict[tuple[int, int, int | None], list[int]] = {}
    for index, ((q_start, q_stop), (k_start, k_stop), offset) in left.items():
        alike.setdefault((q_stop - q_start, k_stop - k_start, offset), []).append(index)
    for (q_len, kv_len, offset), indices in alike.items():
        if len(indices) > 1 and q_len and kv_len and (q_len + kv_len) * q.shape[1] * q.shape[3] <= WORTH_GATHERING:
            starts = torch.tensor([(own[0][0], own[1][0]) for own in map(left.pop, indices)], device=q.device)
            rows, keys = (starts[:, i, None] + torch.arange(n, device=q.device) for i, n in enumerate((q_len, kv_len)))
            own_q, own_k, own_v = (
                x[0].index_select(1, at.flatten()).unflatten(1, at.shape).transpose(0, 1)
                for x, at in ((q, rows), (k, keys), (v, keys))
            )
            low, high = problem.band(q_len, kv_len, offset)
            yield GatheredSpan((slice(None), slice(None)), own_q, own_k, own_v, None, None, low, high, False, rows)


def _row_bounds(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
    (size, q_size), device = problem.q.shape[:2], problem.q.device
    query = torch.arange(q_size, device=device)[None]
    if problem.packed:
        cu_q, cu_k = tensors["cu_seqlens_q"].long().contiguous(), tensors["cu_seqlens_k"].long()
        # Tokens past the last offset fall to the last sequence, as rows past its length.
        owner = (torch.searchsorted(cu_q, query, right=True) - 1).clamp(0, problem.sequences - 1)
        query, k_start, q_len, kv_len = query - cu_q[owner], cu_k[owner], cu_q.diff()[owner], cu_k.diff()[owner]
    else:
        owner = torch.arange(size, device=device)[:, None]
        k_start = torch.zeros_like(owner)
        q_len = tensors["q_lens"][owner] if "q_lens" in tensors else k_start + q_size
        kv_len = tensors["kv_lens"][owner] if "kv_lens" in tensors else k_start + problem.k.shape[1]
    if "q_offset" in tensors:
        position = query + problem.view(tensors, "q_offset")[owner]
    else:
        position = query + (kv_len - q_len if problem.q_offset is None else problem.q_offset)
    lo = k_start + (position - problem.left).clamp(min=0)
    hi = k_start + torch.minimum(position + problem.right + 1, kv_len).masked_fill(query >= q_len, 0)
    return lo[:, None, :, None], hi[:, None, :, None], k_start[:, None, :, None] if problem.packed else None
