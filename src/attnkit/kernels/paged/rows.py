"""The rows of a segment: whose they are, what they see, and where their results go."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..addressing import element, items_of, row_of
from ..lengths import measure, offset_of
from ..scores import Scoring, pairwise, score
from ..softmax import finish, normalized
from .jobs import WIDE, Segment, Step


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    k_scale: Any
    """For a key hook, which sees true keys."""
    tree: Any
    """The draft mask."""
    out: Any
    lse: Any
    parts: Any
    """The slots, as [1, slot, KV head, item]."""


class Rows(NamedTuple):
    row: Any
    """Within the job, where a token's heads sit side by side. Rows past its end repeat the last."""
    exists: Any
    token: Any
    head: Any
    kv_head: Any


@triton.jit
def rows_of(
    step: Step, seg: Segment, kv_head: tl.tensor, rows: tl.tensor, sizes: tl.constexpr, KIND: tl.constexpr
) -> Rows:
    """`rows` counts from the segment's first."""
    row = tl.minimum(seg.first_row + rows, seg.rows - 1)
    token = seg.request.q_start + row // sizes.group
    if KIND == WIDE:
        member = tl.load(step.members + seg.request.member + row // sizes.group, seg.common, 0)
        token = tl.where(seg.common, member, token)
    return Rows(row, seg.first_row + rows < seg.rows, token, kv_head * sizes.group + row % sizes.group, kv_head)


@triton.jit
def place_of(step: Step, seg: Segment, rows: Rows, sizes: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """Each row's request, head, position and index, for hooks."""
    index, r = seg.index, seg.request
    if KIND == WIDE:
        member = step.members + step.room + r.member + rows.row[:, None] // sizes.group
        index = tl.where(seg.common, tl.load(member, seg.common, 0), index)
        seq = measure(step.meta, index, step.tokens, step.key_size)
        offset, q_start = seq.offset, seq.q_start
    else:
        offset, q_start = offset_of(step.meta, index, r.q_len, r.kv_len).to(tl.int32), r.q_start
    # With one token a request, a hook's work on positions is the same for all rows, and is done once.
    # It might then round otherwise than in a mixed batch.
    ALIKE: tl.constexpr = KIND != WIDE and step.meta.cu_q is None and not sizes.invariant
    query = tl.zeros([1, 1], tl.int32) if ALIKE else rows.token[:, None] - q_start
    return index, rows.head[:, None], query + offset, query


@triton.jit
def seen_by_all(step: Step, seg: Segment, sizes: tl.constexpr, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys that need no mask of position or draft."""
    ROWS: tl.constexpr = sizes.wide_rows if KIND == WIDE else sizes.narrow_rows
    r = seg.request
    first, last = seg.first_row // sizes.group, tl.minimum((seg.first_row + ROWS - 1) // sizes.group, r.q_len - 1)
    stop = tl.minimum(first + r.high, tl.where(r.q_len <= step.drafts, r.kv_len - r.q_len, r.kv_len))
    return tl.where(seg.common, 0, tl.maximum(last + r.low, seg.first)), tl.where(
        seg.common, seg.stop, tl.minimum(stop, seg.stop)
    )


@triton.jit
def real_keys(seg: Segment, key: tl.tensor) -> tl.tensor:
    """For a segment that has any, in one comparison."""
    return (key - seg.first).to(tl.uint32) < (seg.stop - seg.first).to(tl.uint32)


@triton.jit
def scored(
    s: tl.tensor, how: Scoring, seg: Segment, rows: Rows, key: tl.tensor, hook: tl.tuple, code: tl.constexpr
) -> tl.tensor:
    token, head, key = rows.token[:, None], rows.head[:, None], key[None, :]
    bias = pairwise(how.bias, 0, token, head, key, key < seg.stop)
    return score(s, how, bias, pairwise(how.mask, 0, token, head, key, key < seg.stop), hook, code)


@triton.jit
def band_of(seg: Segment, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """The keys [lo, hi) that each row sees by position, as [row, 1]. All rows see all of a shared prefix."""
    r = seg.request
    query = rows.token - r.q_start
    lo = tl.where(seg.common, 0, tl.maximum(query + r.low, seg.first))
    return lo[:, None], tl.where(seg.common, seg.stop, tl.minimum(query + r.high, seg.stop))[:, None]


@triton.jit
def visible(x: Tensors, step: Step, seg: Segment, rows: Rows, key: tl.tensor) -> tl.tensor:
    """By position and the draft mask."""
    r, key = seg.request, key[None, :]
    lo, hi = band_of(seg, rows)
    seen = (key >= lo) & (key < hi)
    if x.tree is not None:
        column = key - (r.kv_len - r.q_len)
        drafted = seen & (column >= 0) & (r.q_len <= step.drafts) & (seg.common == 0)
        seen &= ~drafted | (pairwise(x.tree, 0, rows.token[:, None], 0, column, drafted) != 0)
    return seen


@triton.jit
def emit(
    x: Tensors,
    how: Scoring,
    seg: Segment,
    rows: Rows,
    state: tl.tuple,
    columns: tl.tensor,
    V_DIM: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:
    """Store some columns of a segment's (maximum, total, sums), as the result or in its slots."""
    top, total, sums = state
    reference, kv_head = top * how.unit, rows.kv_head
    if how.v_scale is not None:
        sums *= element(how.v_scale, kv_head)
    wanted = rows.exists[:, None] & (columns < V_DIM)[None, :]
    if seg.slot < 0:
        factor, lse = finish(reference, total, how.sinks, rows.head, SOFTMAX)
        address = items_of(x.out, row_of(x.out, 0, rows.token, rows.head)[:, None], columns[None, :])
        tl.store(address, normalized(sums, factor), wanted)
        if x.lse is not None:
            tl.store(row_of(x.lse, 0, rows.token, rows.head), lse, rows.exists)
    else:
        slot = seg.slot + rows.row - seg.first_row
        tl.store(row_of(x.parts.sums, 0, slot, kv_head)[:, None] + columns[None, :], sums, wanted)
        tl.store(row_of(x.parts.reference, 0, slot, kv_head), reference, rows.exists)
        tl.store(row_of(x.parts.total, 0, slot, kv_head), total, rows.exists)
