"""One program that turns a step's lengths and prefixes into its plan: each request's record, and the two lines."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..chaining import follow
from .jobs import LONG, NARROW, WIDE, WORDS, Request, Step, cdiv, length, share_of, unplanned
from .prefixes import RUN, TOKENS
from .staging import KEYS as STAGED
from .staging import staged_blocks

SHORT_KEYS = tl.constexpr(2048)
"""A tile over no more keys than this is over too soon to be worth splitting."""
COMPARED = tl.constexpr(32)


class Prefill(NamedTuple):
    """What the planner knows of the kernel for long prefill."""

    rows: Any
    least: Any
    heads: Any
    processors: Any
    narrow_cost: Any
    """The processor time of a block of the narrow line, in that kernel's time for one key of one tile."""
    wide_cost: Any
    room: Any
    """For staged blocks. 0 if the kernel reads pages."""
    reach: Any
    """As `config.staged_reach`."""
    programs: Any
    """Narrow shares when there is no long prefill."""
    blocks: Any
    """Where the planner puts the number of processors that the kernel should take."""


@triton.jit
def prefill_work(step: Step, r: Request, prefill: Prefill) -> tuple[tl.tensor, tl.tensor]:
    """The keys of a request's longest tile and of all its tiles, if it fills them well enough to be long."""
    longest = tl.maximum(tl.minimum(r.q_len - 1 + r.high, r.kv_len), 0)
    band = tl.minimum(r.high - r.low, r.kv_len) + prefill.rows
    mean = tl.minimum((longest + tl.minimum(tl.maximum(r.high, 0), longest)) // 2 + prefill.rows, band)
    tiles = cdiv(r.q_len, prefill.rows)
    able = (r.q_len >= prefill.least) & (r.q_len > step.drafts)
    return tl.minimum(longest, band), tl.where(able, tiles.to(tl.float32) * prefill.heads * mean, 0.0)


@triton.jit
def grouped(step: Step, r: Request, choices: tl.tensor, first: tl.tensor, used: tl.tensor, PAGE: tl.constexpr) -> Any:
    """The requests with their groups filled in, and the members that are then in use."""
    index, count = first + tl.arange(0, RUN), step.meta.sequences
    choice = tl.load(choices + index, index < count, 0)
    zero = index * 0
    shared, head, member, size = zero, zero, zero, zero
    if tl.max(choice, 0) > 0:
        tokens = tl.where(choice > 0, r.q_len, 0)
        # One sum gives the tokens of earlier groups, those of this group, and those before this request in it.
        sums, head = zero.to(tl.int64), index
        for start in range(0, tl.minimum(count - first, RUN), COMPARED):
            other = start + tl.arange(0, COMPARED)
            theirs, weight = tl.gather(choice, other, 0)[None, :], tl.gather(tokens, other, 0)[None, :]
            same, other = theirs == choice[:, None], first + other[None, :]
            within = tl.sum(tl.where(same, tl.where(other < index[:, None], weight << 16, 0) + weight, 0), 1)
            sums += (tl.sum(tl.where(theirs < choice[:, None], weight, 0), 1).to(tl.int64) << 32) + within
            head = tl.minimum(head, tl.min(tl.where(same, other, count), 1))
        before, size = used + (sums >> 32).to(tl.int32), (sums & 0xFFFF).to(tl.int32)
        kept = (choice > 0) & (size > r.q_len) & (before + size <= step.room)
        shared, member = tl.where(kept, choice // RUN * PAGE, 0), before + (sums >> 16 & 0xFFFF).to(tl.int32)
        size = tl.where(kept & (head == index), size, 0)
        token = tl.arange(0, TOKENS)[None, :]
        at, real = step.members + member[:, None] + token, kept[:, None] & (token < r.q_len[:, None])
        tl.store(at, r.q_start[:, None] + token, real)
        tl.store(at + step.room, index[:, None], real)
        used = tl.max(tl.where(kept, member + r.q_len, used), 0)
    return Request(*r[:6], shared, head, member, size), used


@triton.jit
def lay(starts: tl.tensor, index: tl.tensor, count: tl.tensor, total: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """Add these requests to a line that is `total` long, and return its new length."""
    tl.store(starts + index, total + tl.cumsum(lengths, 0) - lengths, index < count)
    return total + tl.sum(lengths, 0)


@triton.jit
def in_step(share: tl.tensor, job: tl.tensor) -> tl.tensor:
    """When all jobs are equally long, a slightly larger share may end where they do, and so cut fewer."""
    even = tl.where(share >= job, cdiv(share, job) * job, cdiv(job, tl.maximum(job // share, 1)))
    return tl.where((even - share <= share // 8) & ((even >= job) | (job % even == 0)), even, share)


@triton.jit
def planner_kernel(step: Step, choices: tl.tensor, prefill: Prefill, sizes: tl.constexpr) -> None:
    follow(sizes.chained)
    count, lanes = step.meta.sequences, tl.arange(0, RUN)
    offered = 0.0
    if prefill is not None and not sizes.invariant:
        for first in range(0, count, RUN):
            offered += tl.sum(prefill_work(step, unplanned(step, first + lanes, sizes), prefill)[1], 0)

    narrow, wide, members, joined, staged, skipped, longest, taken = 0, 0, 0, 0, 0, 0, 0, 0.0
    for first in range(0, count, RUN):
        index = first + lanes
        r = unplanned(step, index, sizes)
        if step.room > 0:
            r, members = grouped(step, r, choices, first, members, sizes.page_size)
        if prefill is not None:
            # That kernel is about twice as fast, but it does not split a tile's keys.
            keys, work = prefill_work(step, r, prefill)
            balanced = keys.to(tl.float32) * prefill.processors <= 2 * offered
            long = (work > 0) & (True if sizes.invariant else balanced | (keys <= SHORT_KEYS))
            k_start = index
            if prefill.room > 0:
                first_block, blocks = staged_blocks(r)
                if sizes.invariant:
                    long &= cdiv(blocks * STAGED, prefill.reach) <= r.q_len
                long &= staged + tl.cumsum(tl.where(long, blocks, 0), 0) <= prefill.room
                blocks = tl.where(long, blocks, 0)
                k_start = (staged + tl.cumsum(blocks, 0) - blocks - first_block) * STAGED
                staged = lay(step.staged, index, count, staged, blocks)
            kind, member = tl.where(long, LONG, r.kind), tl.where(long, k_start, r.member)
            r = Request(kind, r.q_start, r.q_len, r.kv_len, r.low, r.high, r.shared, r.head, member, r.size)
            taken += tl.sum(tl.where(long, work, 0.0), 0)
            skipped += tl.sum(tl.where(long, r.q_len, 0), 0)
        for i in tl.static_range(WORDS):
            tl.store(step.records + index.to(tl.int64) * WORDS + i, r[i], index < count)
        lengths = length(step, r, sizes, NARROW)
        narrow, longest = (
            lay(step.narrow.starts, index, count, narrow, lengths),
            tl.maximum(longest, tl.max(lengths, 0)),
        )
        if step.meta.cu_q is not None or step.room > 0:
            wide = lay(step.wide.starts, index, count, wide, length(step, r, sizes, WIDE))
        if step.meta.cu_q is not None:
            joined = lay(step.joined, index, count, joined, tl.where(r.kind == LONG, 0, r.q_len))

    programs = step.narrow.programs
    if prefill is not None:
        # Prefill is bound by arithmetic and decoding by memory, so they run side by side and should end together.
        rest = narrow * prefill.narrow_cost + wide * prefill.wide_cost
        tl.store(prefill.blocks, tl.ceil(prefill.processors * (taken / tl.maximum(taken + rest, 1.0))).to(tl.int32))
        programs = tl.where(taken > 0, programs, prefill.programs)
    tl.store(step.narrow.starts + count, narrow)
    share = share_of(narrow, programs, step.narrow, sizes)
    if not sizes.invariant and (narrow % count == 0) & (narrow // count == longest) & (longest > 0):
        share = in_step(share, longest)
    tl.store(step.narrow.starts + count + 1, share)
    tl.store(step.staged + count, staged)
    tl.store(step.joined + count, step.tokens - skipped)
    tl.store(step.wide.starts + count, wide)
    tl.store(step.wide.starts + count + 1, share_of(wide, step.wide.programs, step.wide, sizes))
