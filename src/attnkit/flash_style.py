"""A back end as a function with FlashAttention's keywords, for ring loops."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .backend.base import using
from .dispatch import dispatch
from .problem import Result
from .registry import find, resolve
from .variants import alibi


def select_backend(name: str | Enum, attn_processor: Any = None) -> Callable[..., Result]:
    """A function of `[batch, seq, heads, dim]` tensors that gives `(out, lse)`, on that back end.

    Args:
        name: From `attnkit.backends()`, or an enum member with that value.
        attn_processor: For "sparse_sage", a tuned SpargeAttn processor. With a name of your own, a function such as
            `register_backend` takes. The LSE is None for those that have none.
    """
    backend = resolve(name, attn_processor)
    named, has_lse = isinstance(backend, str), (found := find(backend)) is None or "return_lse" in found.options

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] | None = (-1, -1),
        softcap: float | None = 0.0,
        alibi_slopes: Tensor | None = None,
        return_softmax: bool = False,
    ) -> Result:
        """`return_softmax` asks FlashAttention for its dropout mask, so without dropout it changes nothing."""
        if dropout_p:
            raise ValueError(f"attnkit is for inference, so dropout_p must be 0; got {dropout_p}")
        options: dict[str, Any] = {"scale": softmax_scale, "causal": causal, "window": window_size, "softcap": softcap}
        options |= {"variant": None if alibi_slopes is None else alibi(alibi_slopes), "return_lse": has_lse}
        result = dispatch({"q": q, "k": k, "v": v, **options, "backend": backend if named else None})
        return result if isinstance(result, tuple) else (result, None)

    # An operator can carry a name, but a processor must reach it in another way.
    return attend if named else torch._disable_dynamo(using(backend)(attend))
