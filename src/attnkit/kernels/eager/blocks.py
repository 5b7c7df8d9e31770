"""Attention for one span of a batch, a block of scores at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...problem import Problem
from .softmax import Running, finite
from .spans import Span

BLOCK_SCORES = 1 << 22
"""Scores, or mask elements, that are held at once."""


def attend(span: Span, problem: Problem, sinks: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """(rows, output, LSE) for each block of rows that sees a key, as [batch, head, row, item]."""
    fused = fusable(problem) and not span.shares_keys
    size, q_len = _block_rows(span, fused), span.q.shape[2]
    for first in range(0, q_len, size):
        rows = slice(first, min(first + size, q_len))
        keys = span.reach(rows)
        skips = keys and span.scorer and not span.shares_keys and span.q.is_cpu
        if runs := span.scorer.runs(rows, keys) if span.scorer and skips else [keys] * bool(keys):
            out, lse = _block(span, problem, rows, runs, sinks, fused)
            if span.holes and not out.sum(dtype=lse.dtype).isfinite():
                # A weight of 0 does not stop a NaN. That is rare, and copying K and V costs more than decoding.
                span = span.scrubbed()
                out, lse = _block(span, problem, rows, runs, sinks, fused)
            yield rows, out, lse


def _block_rows(span: Span, fused: bool) -> int:
    batch, heads, q_len, _ = span.q.shape
    if not fused:
        return min(max(math.isqrt(BLOCK_SCORES // (batch * heads)), 16), q_len)
    if span.plain:
        return q_len
    given = [x.shape for x in (span.bias, span.mask) if x is not None]
    if span.scorer:
        uses = span.scorer.evaluate.hooks.scoring_uses
        given.append(torch.Size((batch, heads if "h" in uses else 1, q_len, 1)))
    planes_batch, planes_heads, rows, _ = torch.broadcast_shapes((1, 1, 1, 1), *given)
    banded = span.scorer or span.banded(slice(0, q_len), slice(0, span.k.shape[2]))
    if rows == 1 and not banded:
        return q_len
    most = max(BLOCK_SCORES // (planes_batch * planes_heads * span.k.shape[2]), 32)
    # Short blocks skip more of what a band hides.
    return min(most, 256) if banded else most


def _block(
    span: Span, problem: Problem, rows: slice, runs: list[range], sinks: Tensor | None, fused: bool
) -> tuple[Tensor, Tensor]:
    if fused:
        parts = (_fused(span, problem, rows, slice(keys.start, keys.stop)) for keys in runs)
        if sinks is None and len(runs) == 1:
            return next(parts)
        blocks = (Running.finished(*part) for part in parts)
    else:
        step = max(BLOCK_SCORES // (math.prod(span.q.shape[:2]) * (rows.stop - rows.start)), 16)
        # In 16 bits each block of K and V is copied to float32, and that must stay small too.
        step = min(step, 4096)
        pieces = (slice(at, min(at + step, keys.stop)) for keys in runs for at in keys[::step])
        blocks = (explicit(span, problem, rows, keys) for keys in pieces)
    state = functools.reduce(Running.join, blocks)
    return (state if sinks is None else state.with_sinks(sinks[:, None, None])).finish(problem.hooks.softmax)


def fusable(problem: Problem) -> bool:
    """The fused CPU kernel can only add to a score, has one head dim, and it masks before it scales."""
    same_dim, hooks = problem.q.shape[3] == problem.v.shape[3], problem.hooks
    adds = hooks.softmax and (hooks.score is None or hooks.added is not None) and not problem.softcap
    return problem.q.device.type == "cpu" and same_dim and adds and problem.scale > 1e-30


def flash(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Torch's fused CPU kernel. It needs at least one key, and it takes rows to be contiguous without checking."""
    q, k, v = (x if x.stride(3) == 1 and x.stride(2) >= x.shape[3] else _compact(x) for x in (q, k, v))
    batch, heads, q_len, dim = q.shape
    if q_len == 1 and heads > k.shape[1] and not causal and (bias is None or bias.shape[1] == 1):
        # Decoding is bound by memory, so let a group's heads be the rows of one, which reads K and V once.
        out, lse = flash(q.reshape(batch, k.shape[1], -1, dim), k, v, False, scale, bias)
        return out.reshape(q.shape), lse.reshape(batch, heads, 1)
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _compact(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _fused(span: Span, problem: Problem, rows: slice, keys: slice) -> tuple[Tensor, Tensor]:
    q, k, v = span.q[:, :, rows], span.k[:, :, keys], span.v[:, :, keys]
    if span.plain:
        out, lse = flash(q, k, v, span.triangular, problem.scale)
        return out, lse[..., None]
    dtype = torch.promote_types(q.dtype, torch.float32)
    bias = q.new_zeros(1, 1, 1, 1, dtype=dtype) if span.bias is None else span.block(span.bias, rows, keys).to(dtype)
    if span.scorer and (added := problem.hooks.added) is not None:
        bias = bias + span.scorer.at(added, rows, keys)
    if (seen := span.visible(rows, keys)) is not None:
        bias = torch.where(seen, bias, -math.inf)
    out, lse = flash(q, k, v, False, problem.scale, bias if bias.stride(3) == 1 else _compact(bias))
    lse = lse[..., None]
    if not lse.all():  # The kernel gives a keyless row an LSE of 0.
        keyless = bias.amax(3, keepdim=True) == -math.inf
        out, lse = out.masked_fill_(keyless, 0), lse.masked_fill(keyless, -math.inf)
    return out, lse


def explicit(span: Span, problem: Problem, rows: slice, keys: slice) -> Running:
    dtype = torch.promote_types(span.q.dtype, torch.float32)
    q, k, v = span.q[:, :, rows].to(dtype), span.k[:, :, keys].to(dtype), span.v[:, :, keys].to(dtype)
    if span.shares_keys:
        # A weight of 0 does not stop a NaN in V, so move it to K: then only rows that see the key get it.
        spoiled = ~v.isfinite().all(3, keepdim=True)
        k, v = k.masked_fill(spoiled, math.nan), v.masked_fill(spoiled, 0)
    batch, heads, count, _ = q.shape
    grouped = (batch, k.shape[1], problem.group * count, -1)
    s = _product(q.reshape(grouped), k.mT).view(batch, heads, count, -1).mul_(problem.scale)
    if problem.softcap:
        s.div_(problem.softcap).tanh_().mul_(problem.softcap)
    if span.bias is not None:
        s += span.block(span.bias, rows, keys)
    if span.scorer:
        s = span.scorer.scores(s, rows, keys)
    if (seen := span.visible(rows, keys)) is not None:
        s.masked_fill_(~seen, -math.inf if problem.hooks.softmax else 0)
    if problem.hooks.softmax:
        top = s.amax(3, keepdim=True)
        total = s.sub_(finite(top)).exp_().sum(3, keepdim=True)
    else:
        top = s.new_zeros(batch, heads, count, 1)
        total = top + (1 if seen is None else seen.any(3, keepdim=True))
    return Running(_product(s.view(grouped), v).view(batch, heads, count, -1), top, total)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in true float32, even where the program has let torch's matmul use TF32 or bf16."""
    backend = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    if (a.is_cuda or a.is_cpu) and backend.matmul.fp32_precision in ("tf32", "bf16"):
        return (a.double() @ b.double()).to(a.dtype)
    return a @ b
