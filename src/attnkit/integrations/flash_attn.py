"""FlashAttention-2's functions, with its signatures: `from attnkit.integrations.flash_attn import flash_attn_func`.

`deterministic` is about the backward pass and `num_splits` about speed, so neither changes anything here.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..api import attention, paged_arguments, varlen_attention
from ..arguments import refuse_dropout, shown
from ..cache import PagedKVCache
from ..dispatch import dispatch
from ..flash_style import flash_options
from ..metadata import require
from ..packing import Packing, check_lengths, even_offsets, one_page_each
from ..shortcuts import Arguments, Finish, dispatch_as


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, `(out, lse, None)`."""
    refuse_dropout("dropout_p", dropout_p)
    options = flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return (
        (*attention(q, k, v, **options, return_lse=True), None) if return_attn_probs else attention(q, k, v, **options)
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With a `block_table`, k and v are pages, of any size."""
    refuse_dropout("dropout_p", dropout_p)
    options = flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = bool(return_attn_probs)
    if block_table is None:
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)
    else:
        options["q"], options["k"], options["v"], options["page_table"] = q, k, v, block_table
        options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
        result = dispatch_as(_paged, options)
    return (*result, None) if return_attn_probs else result


def _paged(given: Arguments) -> tuple[Arguments, Finish]:
    options = dict(given)
    cache, offsets = PagedKVCache(options.pop("k"), options.pop("v")), options.pop("cu_seqlens_k")
    check_lengths("cu_seqlens_k", offsets, None, cache.key.device)
    arguments = paged_arguments(cache=cache, kv_lens=offsets.diff(), **options)
    return {**arguments, "lengths_from": ("cu_seqlens_k", None)}, lambda out, lse: (out, lse)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores k and v behind each sequence's `cache_seqlens` tokens, and attends to all of them.

    A cache without a `block_table` is a paged one in which each row is a page.
    """
    options = flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = bool(return_softmax_lse)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table does not go with cache_batch_idx or cache_leftpad")
    _check_together(q, k, v, rotary_cos, rotary_sin, cache_seqlens)
    batch, rows, held = q.shape[0], cache_batch_idx, cache_seqlens
    if rows is not None:
        check_lengths("cache_batch_idx", rows, batch, q.device)
    if block_table is None:
        block_table = one_page_each(q) if rows is None else rows[:, None]
    if not isinstance(held, Tensor):
        if isinstance(held, bool) or not isinstance(held, (Integral, torch.SymInt, type(None))):
            raise TypeError(f"cache_seqlens must be an int, or a tensor with one for each sequence; got {shown(held)}")
        held = PagedKVCache(k_cache, v_cache).page_size * block_table.shape[-1] if held is None else held
        held = torch.full((batch,), held, dtype=torch.int32, device=q.device)
    if k is not None and rotary_cos is not None and rotary_sin is not None:
        check_lengths("cache_seqlens", held, batch, q.device)
        if q.is_cpu:  # On a GPU the look-up asserts this itself.
            rule = f"must put the new tokens within the {len(rotary_cos)} positions of rotary_cos"
            require("cache_seqlens", held, held + k.shape[1] <= len(rotary_cos), rule)
        tables = rotary_cos, rotary_sin, rotary_interleaved
        q, k = _rotated(q, held, bool(causal) or "window" in options, *tables), _rotated(k, held, True, *tables)
    if cache_leftpad is None:
        options["q"], options["k"], options["v"], options["page_table"] = q, k_cache, v_cache, block_table
        options["kv_lens" if k is None else "held"], options["cu_seqlens_q"] = held, even_offsets(q)
        return dispatch_as(_cached, options if k is None else {**options, "new_k": k, "new_v": v})
    check_lengths("cache_leftpad", cache_leftpad, batch, q.device)
    check_lengths("cache_seqlens", held, batch, q.device)
    cache, lens = PagedKVCache(k_cache, v_cache), held if k is None else held + k.shape[1]
    if rows is None:
        keys, values, stores = k_cache[:batch], v_cache[:batch], [(cache, block_table)]
    else:
        require("cache_batch_idx", rows, (rows >= 0) & (rows < cache.pages), f"must lie from 0 to {cache.pages - 1}")
        keys, values = k_cache[rows], v_cache[rows]
        stores = [(cache, block_table), (PagedKVCache(keys, values), one_page_each(q))]

    def store() -> None:
        if k is not None and v is not None:
            for each, table in stores:
                each.append(k.flatten(0, 1), v.flatten(0, 1), table, lens)

    mask = torch.arange(cache.page_size, device=q.device) >= cache_leftpad[:, None, None, None]
    options.update(q=q, k=keys, v=values, kv_lens=lens, q_offset=lens - q.shape[1], mask=mask)
    return dispatch(options, store)


def _cached(given: Arguments) -> tuple[Arguments, Finish]:
    options = dict(given)
    q, key, value, table = (options.pop(name) for name in ("q", "k", "v", "page_table"))
    lens = options.pop("held" if "held" in given else "kv_lens")
    check_lengths("cache_seqlens", lens, q.shape[0], q.device)
    packing = Packing(q)
    new: Arguments = {name: packing.pack(options.pop(name)) for name in ("new_k", "new_v") if name in given}
    if new:
        count = given["new_k"].shape[1]
        lens, new["lengths_from"] = lens + count, ("held", count)
    arguments = paged_arguments(packing.pack(q), PagedKVCache(key, value), table, lens, **options)
    return {**arguments, **new}, lambda out, lse: (packing.unpack(out), lse if lse is None else packing.unpack_lse(lse))


def _check_together(q: Any, k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any) -> None:
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k and v are given together or not at all, and so are rotary_cos and rotary_sin")
    if (k is None and cos is not None) or (k is not None and cache_seqlens is None):
        raise ValueError("rotary_cos needs the new k and v, and those need cache_seqlens, which says where they go")
    for name, x in (("q", q), ("k", k), ("v", v))[: 1 if k is None else 3]:
        if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[0] != q.shape[0]:
            raise ValueError(f"{name} must be [batch, seq, heads, dim]; got {getattr(x, 'shape', type(x).__name__)}")
    if cos is not None and (cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]):
        raise ValueError(
            f"rotary_cos and rotary_sin must be [positions, pairs], with at most {q.shape[3] // 2} pairs; "
            f"got {list(cos.shape)} and {list(sin.shape)}"
        )


def _rotated(x: Tensor, first: Tensor, advances: bool, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Tokens are at `first` and on if it `advances`, and else all at `first`."""
    positions = first[:, None] + torch.arange(x.shape[1], device=x.device) if advances else first[:, None]
    cos, sin, pairs = cos[positions][:, :, None], sin[positions][:, :, None], cos.shape[1]
    one, other = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    wide, turned = x.to(torch.promote_types(x.dtype, torch.float32)), x.clone()
    turned[..., one] = wide[..., one] * cos - wide[..., other] * sin
    turned[..., other] = wide[..., one] * sin + wide[..., other] * cos
    return turned
