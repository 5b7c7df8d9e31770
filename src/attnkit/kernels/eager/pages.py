"""A paged cache in torch operations.

Decoding works from a flat list of blocks of pages, each with the tile of queries that reads it. Shapes are
static and there is no loop over requests, so it suits any device. On the CPU the lengths are at hand: the list
drops the blocks that nobody reads, and prefill takes one request at a time to torch's fused kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...metadata import Requests
from ...problem import FP8, Problem, Tensors
from ..sizes import ceil_div, power_of_two
from . import spans
from .blocks import explicit
from .hooks import Evaluator, scorer
from .softmax import Running, finite
from .spans import Span, bias_and_mask, cut, own_scorer

BLOCK_KEYS = 128
HELD, HELD_ON_HOST = 1 << 25, 1 << 19
"""Elements of K, or scores, that are held at once: on the host, few enough to stay in its cache and its heap."""


def as_bits(x: Tensor) -> Tensor:
    """Torch cannot index FP8 on every device."""
    return x.view(torch.uint8) if x.dtype in FP8 else x


def scatter(pages: Tensor, x: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    if pages.dtype in FP8:
        largest = torch.finfo(pages.dtype).max
        x = (x.float() if scale is None else x.float() / scale[:, None]).clamp(-largest, largest).to(pages.dtype)
    # To keep shapes static, a skipped token repeats one that is kept. If none is, all put back what slot 0 holds.
    kept = slots >= 0
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    slots = slots[source].clamp(min=0).long()
    pages, at = as_bits(pages), (slots // pages.shape[1], slots % pages.shape[1])
    pages[at] = torch.where(kept.any(), as_bits(x)[source], pages[0, 0])


def _gather(problem: Problem, tensors: Tensors, request: Tensor | int, key: Tensor) -> list[Tensor]:
    """The true keys and values at [batch, key], as [batch, head, key, item]."""
    pages, size, heads, _ = problem.k.shape
    page = tensors["page_table"][request, key // size].clamp(0, pages - 1).long()
    at = page[:, None], (key % size)[:, None], torch.arange(heads, device=key.device)[:, None]
    found = []
    for name in "kv":
        x = _rows(as_bits(tensors[name]), at).view(problem.k.dtype)
        if x.dtype in FP8:
            x = x.to(torch.promote_types(problem.q.dtype, torch.float32))
            x = x * tensors[f"{name}_scale"][:, None, None] if f"{name}_scale" in tensors else x
        if name == "k" and (hook := problem.hooks.key) is not None:
            b = request[..., None, None] if isinstance(request, Tensor) else key.new_tensor(request)
            x = (
                Evaluator(problem, tensors)
                .vectors(hook, x, b=b, h=at[2][..., None], kv=key[:, None, :, None])
                .to(x.dtype)
            )
        found.append(x)
    return found


def _rows(x: Tensor, at: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """x[at], copied a whole row at a time, whatever the strides."""
    step = math.gcd(*x.stride()[:3]) or 1
    page, token, head = (stride // step for stride in x.stride()[:3])
    count = 1 + (x.shape[0] - 1) * page + (x.shape[1] - 1) * token + (x.shape[2] - 1) * head
    index = at[0] * page + at[1] * token + at[2] * head
    rows = x.as_strided((count, x.shape[3]), (step, x.stride(3)))
    return rows.index_select(0, index.flatten()).view(*index.shape, -1)


def _tree(tree: Tensor, token: Tensor, key: Tensor, q_len: Tensor, kv_len: Tensor) -> Tensor:
    """Whether `draft_mask` lets each token see each key."""
    column = key - (kv_len - q_len)
    return (column < 0) | (q_len > tree.shape[1]) | tree[token, column.clamp(0, tree.shape[1] - 1)]


def listed(problem: Problem) -> bool:
    """Whether the call goes through the flat list."""
    return not (spans.on_host(problem) and (problem.invariant or "cu_seqlens_q" in problem.specs))


def requests(problem: Problem, tensors: Tensors) -> Iterator[Span]:
    """Each request's keys, copied out of their pages."""
    q, pairwise = problem.view(tensors, "q").transpose(1, 2), bias_and_mask(problem, tensors)
    for index, request in enumerate(zip(*Requests.of(problem, tensors), strict=True)):
        q_start, q_len, kv_len, offset = map(int, request)
        low, high = problem.band(q_len, kv_len, offset)
        rows, first, end = slice(q_start, q_start + q_len), max(low, 0), min(q_len - 1 + high, kv_len)
        if q_len and first < end:
            key = torch.arange(first, end)[None]
            k, v = _gather(problem, tensors, index, key)
            bias, mask = (None if x is None else cut(x, slice(None), rows, slice(first, end)) for x in pairwise)
            if q_len <= problem.drafts:
                tree = _tree(tensors["draft_mask"], torch.arange(rows.start, rows.stop)[:, None], key, *request[1:3])
                mask = tree[None, None] if mask is None else mask & tree
            own = q[:, :, rows].to(k.dtype)
            hooks = own_scorer(problem, tensors, index, offset, q_len, first)
            yield Span((slice(None), rows), own, k, v, bias, mask, low - first, high - first, False, scorer=hooks)


def attend_listed(problem: Problem, tensors: Tensors, outputs: list[Tensor]) -> None:
    """Write `out` and `lse`, which are [1, token, head, item]."""
    q, each = tensors["q"], Requests.of(problem, tensors)
    (tokens, heads, _), count, device = q.shape, problem.sequences, q.device
    # A tile is some tokens of one request. `query` counts them within it.
    if "cu_seqlens_q" in tensors:
        height = min(power_of_two(ceil_div(tokens, count)), 128)
        firsts = torch.cat([each.q_len.new_zeros(1), ((each.q_len + height - 1) // height).cumsum(0)])
        tile = torch.arange(tokens // height + count, device=device)
        owner = (torch.searchsorted(firsts, tile, right=True) - 1).clamp(0, count - 1)
        query = ((tile - firsts[owner]) * height)[:, None] + torch.arange(height, device=device)
    else:
        height, owner = 1, torch.arange(count, device=device)
        query = owner.new_zeros(count, 1)
    q_start, q_len, kv_len, offset = (x[owner, None] for x in each)
    token = (q_start + query).clamp(0, tokens - 1)
    lo = (query + offset - problem.left).clamp(min=0)
    hi = torch.minimum(query + offset + problem.right + 1, kv_len).masked_fill(query >= q_len, 0)
    first, end = lo[:, :1], hi.amax(1, keepdim=True)

    width, blocks, chunks = _flat_list(problem, first, end, height)
    dtype = torch.promote_types(q.dtype, torch.float32)
    sums, total = (q.new_zeros(len(owner), heads, height, n, dtype=dtype) for n in (problem.v.shape[3], 1))
    state = Running(sums, torch.full_like(total, -math.inf), total)
    for entry in chunks:
        tile = entry // blocks
        key = first[tile] + (entry % blocks * width)[:, None] + torch.arange(width, device=device)
        seen = (key[:, None] >= lo[tile, :, None]) & (key[:, None] < hi[tile, :, None])
        # Keys past the end repeat the last one, so that hidden memory is never read.
        key = torch.minimum(key, end[tile] - 1).clamp(0, problem.key_capacity - 1)
        if problem.drafts:
            seen &= _tree(
                tensors["draft_mask"], token[tile, :, None], key[:, None], q_len[tile, None], kv_len[tile, None]
            )
        bias, mask = (
            None if x is None else _pairs(x, tokens, token[tile], key) for x in bias_and_mask(problem, tensors)
        )
        mask = seen[:, None] if mask is None else mask & seen[:, None]
        k, v = _gather(problem, tensors, owner[tile, None], key)
        own = q[token[tile]].transpose(1, 2)
        where = owner[tile, None], query[tile] + offset[tile], key[:, :1]
        hooks = scorer(problem, tensors, *where) if problem.hooks.scoring else None
        span = Span((slice(None), slice(None)), own, k, v, bias, mask, -height, width, False, scorer=hooks)
        _add(state, tile, explicit(span, problem, slice(0, height), slice(0, width)))

    if "sinks" in tensors:
        state = state.with_sinks(tensors["sinks"][:, None, None])
    # Rows that stand for no token go to a spare one.
    place = torch.where(query < q_len, token, tokens).flatten()
    for output, value in zip(outputs, state.finish(problem.hooks.softmax), strict=False):
        padded = torch.cat([output[0], output[0, :1]])
        padded[place] = value.transpose(1, 2).flatten(0, 1).to(output.dtype)
        output[0] = padded[:tokens]


def _flat_list(problem: Problem, first: Tensor, end: Tensor, height: int) -> tuple[int, int, Sequence[Tensor]]:
    """The keys of a block, the blocks of a tile, and the entries (tile * blocks + block), a chunk at a time."""
    _, _, heads, dim = problem.q.shape
    reach = min(problem.key_size, problem.left + problem.right + height)
    each_key, tiles = max(problem.k.shape[2] * dim, heads * height), len(first)
    held = HELD_ON_HOST if spans.on_host(problem) else HELD
    width = min(BLOCK_KEYS if spans.on_host(problem) else max(held // (tiles * each_key), BLOCK_KEYS), reach)
    blocks, most = ceil_div(reach, width), max(held // max(width * each_key, heads * height * dim), 1)
    if spans.on_host(problem):
        live = (first + torch.arange(blocks) * width < end).flatten().nonzero()[:, 0]
        return width, blocks, live.split(most) if len(live) else ()
    # No chunk holds a tile twice, since a device would add the two in any order.
    entries = torch.arange(tiles * blocks, device=first.device).view(tiles, blocks)
    return width, blocks, [chunk for block in entries.T for chunk in block.split(most)]


def _pairs(x: Tensor, tokens: int, token: Tensor, key: Tensor) -> Tensor:
    """A [1, head, token, key] bias or mask, for each entry's own tokens and keys."""
    return x[0].expand(-1, tokens, -1)[:, token[:, :, None], key[:, None].clamp(max=x.shape[3] - 1)].transpose(0, 1)


def _add(state: Running, tile: Tensor, part: Running) -> None:
    """Join each entry's part to its tile's state, in place. A tile may have several."""
    before = state.reference[tile]
    state.reference.scatter_reduce_(0, tile.view(-1, 1, 1, 1).expand_as(before), part.reference, "amax")
    top = finite(state.reference[tile])
    fade, share = (before - top).exp(), (part.reference - top).exp()
    for whole, piece in ((state.sums, part.sums.masked_fill_(part.total == 0, 0)), (state.total, part.total)):
        whole[tile] *= fade
        whole.index_add_(0, tile, piece * share)
