"""The entry points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .cache import PagedKVCache
from .checks import check_names
from .dispatch import dispatch
from .options import Options
from .planning import Plan
from .selection import Explanation, choose, problem_of, signature

_PACKED = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Exact attention over a dense batch.

    Args:
        q: `[batch, q_len, heads, dim]`, with any strides.
        k: `[batch, kv_len, kv_heads, dim]`. Query head `h` reads KV head `h // (heads // kv_heads)`.
        v: `[batch, kv_len, kv_heads, v_dim]`.
        q_lens: Each sequence's queries, if it is padded on the right. Rows past them give 0.
        kv_lens: Likewise its keys. What lies past them is never used, even if it is NaN.
        options: See `Options`.

    Returns:
        `[batch, q_len, heads, v_dim]` in q's dtype, or `(out, lse)` with `return_lse=True`.
    """
    return dispatch(dense_arguments(q, k, v, q_lens, kv_lens, options))


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Exact attention over sequences that are packed one after another.

    Args:
        q: `[q_tokens, heads, dim]`, with any strides.
        k: `[kv_tokens, kv_heads, dim]`.
        v: `[kv_tokens, kv_heads, v_dim]`.
        cu_seqlens_q: `[sequences + 1]` offsets into q, from 0. Rows past the last one give 0.
        cu_seqlens_k: Likewise into k and v.
        max_seqlen_q: A hint, which some libraries' back ends are faster with. A wrong one changes no result.
        max_seqlen_k: Likewise.
        options: See `Options`.

    Returns:
        `[q_tokens, heads, v_dim]` in q's dtype, or `(out, lse)` with `return_lse=True`.
    """
    return dispatch(packed_arguments(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), options))


def paged_attention(
    q: Tensor,
    cache: PagedKVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    draft_mask: Tensor | None = None,
    plan: Plan | None = None,
    **options: Unpack[Options],
) -> Any:
    """Exact attention over a paged cache, for any mix of decoding, drafts and prefill.

    Args:
        q: `[tokens, heads, dim]`, the new tokens of all requests. Write their keys to the cache first.
        cache: The pages.
        page_table: `[requests, max_pages]` page ids. Entries past a length or behind the window may hold anything.
        kv_lens: Each request's keys, those of its new tokens included.
        cu_seqlens_q: `[requests + 1]` offsets into q, from 0. By default each request has one token.
        draft_mask: `[tokens, max_draft]`: whether a token sees each of its request's new tokens. A request
            with more than `max_draft` of them is no draft, and its rows are not read.
        plan: From `attnkit.plan`, to do a step's scheduling once for all layers.
        options: See `Options`. Prefill needs `causal=True`.

    Returns:
        `[tokens, heads, v_dim]` in q's dtype, or `(out, lse)` with `return_lse=True`.
    """
    return dispatch(paged_arguments(q, cache, page_table, kv_lens, cu_seqlens_q, draft_mask, plan, **options))


def plan(
    q: Tensor,
    cache: PagedKVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    draft_mask: Tensor | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Schedule a step once for all layers. Takes the arguments of `paged_attention`; q's values are not read."""
    return Plan(paged_arguments(q, cache, page_table, kv_lens, cu_seqlens_q, draft_mask, **options))


def explain(q: Tensor, k: Tensor | PagedKVCache, v: Tensor | None = None, *rest: Any, **arguments: Any) -> Explanation:
    """The back end that a call would run on, and why each other one would not. Nothing is compiled or run.

    Takes the arguments of `attention`, `varlen_attention` or `paged_attention`.
    """
    if isinstance(k, PagedKVCache):
        arguments = (
            paged_arguments(q, k, *rest, **arguments) if v is None else paged_arguments(q, k, v, *rest, **arguments)
        )
    else:
        arguments |= dict(zip(_PACKED[: len(rest)], rest, strict=True))
        check_names(arguments.keys() - {"q_lens", "kv_lens", *_PACKED})
        longest = longest_hint(arguments.pop("max_seqlen_q", None), arguments.pop("max_seqlen_k", None))
        arguments |= {"q": q, "k": k, "v": v, "longest": longest}
    return choose(problem_of(signature(arguments)[0]))


def dense_arguments(
    q: Tensor, k: Tensor, v: Tensor, q_lens: Tensor | None, kv_lens: Tensor | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    if "cu_seqlens_q" in options or "cu_seqlens_k" in options:
        raise TypeError("cu_seqlens_q and cu_seqlens_k describe a packed batch: call varlen_attention")
    check_names(options)
    return {"q": q, "k": k, "v": v, "q_lens": q_lens, "kv_lens": kv_lens, **options}


def packed_arguments(
    q: Tensor, k: Tensor, v: Tensor, batch: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """`batch` has the offsets and the hints."""
    cu_q, cu_k, max_seqlen_q, max_seqlen_k = batch
    # The checks of a packed batch have a better message for these two.
    check_names([name for name in options if name not in ("q_lens", "kv_lens")])
    longest = longest_hint(max_seqlen_q, max_seqlen_k)
    if cu_q is None:
        raise TypeError("cu_seqlens_q must be a torch.Tensor; got None (dense batches go to attention)")
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "longest": longest, **options}


def paged_arguments(
    q: Tensor,
    cache: PagedKVCache,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    draft_mask: Tensor | None = None,
    plan: Plan | None = None,
    **options: Any,
) -> dict[str, Any]:
    check_names(options)
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"cache must be an attnkit.PagedKVCache(key, value); got {type(cache).__name__}")
    if not isinstance(page_table, Tensor):
        raise TypeError(f"page_table must be a torch.Tensor; got {type(page_table).__name__}")
    if isinstance(plan, Plan):
        options["plan"], options["plan_terms"] = plan.tables, plan.terms
    elif plan is not None:
        raise TypeError(f"plan must come from attnkit.plan; got {type(plan).__name__}")
    options["q"], options["k"], options["v"] = q, cache.key, cache.value
    options["k_scale"], options["v_scale"], options["page_table"] = cache.k_scale, cache.v_scale, page_table
    options["kv_lens"], options["cu_seqlens_q"], options["draft_mask"] = kv_lens, cu_seqlens_q, draft_mask
    return options


def longest_hint(max_seqlen_q: Any, max_seqlen_k: object) -> Any:
    """The hint for queries, unless the host would have to wait for it."""
    if type(max_seqlen_q) is type(max_seqlen_k) is int:
        return max_seqlen_q
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if hint is not None and not isinstance(hint, (int, torch.SymInt, Tensor, Integral)):
            raise TypeError(f"{name} must be an int or None; got {type(hint).__name__} {hint!r:.60}")
    if isinstance(max_seqlen_q, Tensor):
        return None
    return max_seqlen_q if isinstance(max_seqlen_q, (int, torch.SymInt, NoneType)) else int(max_seqlen_q)
