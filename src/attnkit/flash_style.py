"""FlashAttention's keywords, and a back end as a function that takes them, for ring loops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .arguments import refuse_dropout
from .backend.base import using
from .dispatch import dispatch
from .problem import Result
from .registry import find, resolve
from .variants import alibi

_alibi = functools.lru_cache(maxsize=256)(alibi)
"""A model brings the same slopes on every step, and a new variant is traced anew."""


def flash_options(
    softmax_scale: float | None, causal: bool, window_size: Any, softcap: float | None, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """FlashAttention's keywords as options."""
    options: dict[str, Any] = {"scale": softmax_scale, "causal": causal}
    if window_size is not None and window_size not in ((-1, -1), [-1, -1]):
        options["window"] = window_size
    if softcap:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        kept = isinstance(alibi_slopes, Tensor) and not torch.compiler.is_compiling()
        options["variant"] = _alibi(alibi_slopes) if kept else alibi(alibi_slopes)
    return options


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
        refuse_dropout("dropout_p", dropout_p)
        options = {**flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes), "return_lse": has_lse}
        result = dispatch({"q": q, "k": k, "v": v, **options, "backend": backend if named else None})
        return result if isinstance(result, tuple) else (result, None)

    # An operator can carry a name, but a processor must reach it in another way.
    return attend if named else torch._disable_dynamo(using(backend)(attend))
