"""The entry points."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .dispatch import dispatch
from .options import Options
from .selection import Explanation, choose, problem_of, signature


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
    if "cu_seqlens_q" in options or "cu_seqlens_k" in options:
        raise TypeError("cu_seqlens_q and cu_seqlens_k describe a packed batch: call varlen_attention")
    return dispatch({"q": q, "k": k, "v": v, "q_lens": q_lens, "kv_lens": kv_lens, **options})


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
        max_seqlen_q: A hint, as FlashAttention takes. The kernels read the true lengths on the device.
        max_seqlen_k: Likewise.
        options: See `Options`.

    Returns:
        `[q_tokens, heads, v_dim]` in q's dtype, or `(out, lse)` with `return_lse=True`.
    """
    _check_hints(max_seqlen_q, max_seqlen_k)
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be a torch.Tensor; got None (dense batches go to attention)")
    return dispatch({"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, **options})


def explain(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Explanation:
    """The back end that a call would run on, and why each other one would not. Nothing is compiled or run.

    Takes the arguments of `attention`, or by keyword those of `varlen_attention`.
    """
    _check_hints(arguments.pop("max_seqlen_q", None), arguments.pop("max_seqlen_k", None))
    return choose(problem_of(signature({"q": q, "k": k, "v": v, **arguments})[0]))


def _check_hints(max_seqlen_q: object, max_seqlen_k: object) -> None:
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if hint is not None and not isinstance(hint, (int, torch.SymInt, Tensor, Integral)):
            raise TypeError(f"{name} must be an int or None; got {type(hint).__name__} {hint!r:.60}")
