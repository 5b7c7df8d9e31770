"""Finds, from the page table alone, the prefix that each request had best share with its neighbours."""

from __future__ import annotations

import triton
import triton.language as tl

from ..chaining import follow
from ..pages import entries
from .config import NEIGHBOURS, SHARING_TOKENS
from .jobs import Request, Step, unplanned

RUN, TOKENS = tl.constexpr(NEIGHBOURS), tl.constexpr(SHARING_TOKENS)
LEAST_KEYS = tl.constexpr(256)
LEAST_SAVED = tl.constexpr(1024)
"""A shorter prefix, or one that spares the reading of fewer keys, does not repay its partial results."""
WAYS = tl.constexpr(9)
CHUNK = tl.constexpr(1024)


@triton.jit
def shareable(step: Step, r: Request, sizes: tl.constexpr) -> tl.tensor:
    """The leading pages that all of a request's tokens see whole."""
    keys = tl.minimum(r.high, tl.where(r.q_len <= step.drafts, r.kv_len - r.q_len, r.kv_len))
    able = (r.q_len > 0) & (r.q_len <= TOKENS) & (2 * r.q_len * sizes.group <= sizes.wide_rows) & (r.q_len + r.low <= 1)
    return tl.where(able, tl.minimum(tl.maximum(keys, 0) // sizes.page_size, (1 << 30) // RUN), 0)


@triton.jit
def same_page(step: Step, me: tl.tensor, other: tl.tensor, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    return real & (entries(step.table, other, column, real) == entries(step.table, me, column, real))


@triton.jit
def prefixes_kernel(step: Step, choices: tl.tensor, sizes: tl.constexpr) -> None:
    """A choice is RUN * pages + the first neighbour that has them, or 0. Requests that choose alike are a group."""
    LEAST: tl.constexpr = (LEAST_KEYS + sizes.page_size - 1) // sizes.page_size
    follow(sizes.chained)
    me = tl.program_id(0)
    other = me // RUN * RUN + tl.arange(0, RUN)
    limit = shareable(step, unplanned(step, me, sizes), sizes)
    most = tl.minimum(shareable(step, unplanned(step, other, sizes), sizes), limit)
    # Reading its own row now also brings it into L2, for the neighbours' searches.
    columns = tl.arange(0, CHUNK)
    own = entries(step.table, me, columns, columns < limit)
    alike = same_page(step, me, other, other * 0 + LEAST - 1, (most >= LEAST) & (other != me))
    # Rows that agree on a page mostly agree on all before it, so search for the last. The choice is checked below.
    agreed, most = tl.where(alike, LEAST, 0), tl.where(alike, most, 0)
    unknown = tl.max(most - agreed, 0)
    while unknown > 0:
        base, gap = agreed, (most - agreed + WAYS - 1) // WAYS
        # Clamped and not masked, because masked loads would wait for one another.
        probe = tl.minimum(base[:, None] + (1 + tl.arange(0, WAYS - 1))[None, :] * gap[:, None], most[:, None])
        same = same_page(step, me, tl.where(alike, other, me)[:, None], tl.maximum(probe - 1, 0), True)
        agreed = tl.maximum(base, tl.max(tl.where(same, probe, 0), 1))
        most = tl.minimum(most, tl.where(agreed == base + (WAYS - 1) * gap, most, agreed + gap - 1))
        unknown //= WAYS

    # Among n requests, each is spared all but 1/n of the prefix.
    depth, best, spared = tl.max(agreed, 0), 0, 0.0
    while depth > spared:
        others = tl.sum((agreed >= depth).to(tl.float32), 0)
        if (depth * others / (others + 1) > spared) & (depth * others * sizes.page_size >= LEAST_SAVED):
            best, spared = depth, depth * others / (others + 1)
        depth = tl.max(tl.where(agreed < depth, agreed, 0), 0)

    choice = 0
    if best > 0:
        leader = tl.min(tl.where(agreed >= best, other, me), 0)
        leader = tl.minimum(leader, me)
        differ = (columns < best) & (entries(step.table, leader, columns, columns < best) != own)
        for first in range(CHUNK, best, CHUNK):
            column = first + columns
            differ |= (column < best) & ~same_page(step, me, leader, column, column < best)
        choice = tl.where(tl.max(differ.to(tl.int32), 0) == 0, best * RUN + leader % RUN, 0)
    tl.store(choices + me, choice)
