"""The function that a model's attention layers call."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from ...api import varlen_attention
from ...arguments import refuse_dropout
from ...variant import Variant
from ..common import adapted, attend, mask_option
from .masks import Mask


def attention_function(
    settings: dict[str, Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Tensors are `[batch, heads, seq, dim]`. Models pass on all their own keywords, so unknown ones are no error."""
    refuse_dropout("dropout", dropout)
    get = given.get
    if get("indices") is not None or get("block_indices") is not None:
        raise ValueError(
            "attnkit does not take this model's selection of keys: load it with attn_implementation='sdpa'"
        )
    if get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn(
            "attnkit never forms the attention weights: for them use attn_implementation='eager'", stacklevel=2
        )
    if isinstance(attention_mask, Mask) and attention_mask.built is not None:
        attention_mask = attention_mask.built
    if isinstance(attention_mask, Mask):
        options = {**attention_mask.options, **settings}
    else:
        options = {
            **(_band(module, query, given) if attention_mask is None else mask_option(attention_mask)),
            **settings,
        }
    options["scale"] = scaling
    for ours, name in (("softcap", "softcap"), ("sinks", "s_aux"), ("sinks", "sinks"), ("bias", "position_bias")):
        if (x := get(name)) is not None:
            options[ours] = x + options["bias"] if ours == "bias" and ours in options else x
    if get("cu_seq_lens_q") is not None:
        return _packed(query, key, value, attention_mask, options, given), None
    if not (isinstance(attention_mask, Mask) and "bias" in options):
        return attend(query, key, value, options), None
    if (bias := options["bias"]) is attention_mask.bias[0]:
        options["bias"] = attention_mask.bias[1]
    else:
        adapted(query, key, value, options, 2)
        attention_mask.bias = bias, options["bias"]
    return attend(query, key, value, options), None


def _band(module: Any, q: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """What a layer says of itself, for when there is no mask. Several queries start at key 0, as in SDPA."""
    causal = bool(getattr(module, "is_causal", False) if given.get("is_causal") is None else given["is_causal"])
    options: dict[str, Any] = {}
    if (size := given.get("sliding_window")) is not None:
        options["window"] = size - 1, size - 1
    if causal or options:
        options.update(causal=causal, q_offset=0 if q.shape[2] > 1 else None)
    return options


def _packed(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any], given: dict[str, Any]) -> Tensor:
    """The rows hold several sequences, one after another."""
    cu_q = given["cu_seq_lens_q"]
    cu_k = cu_q if given.get("cu_seq_lens_k") is None else given["cu_seq_lens_k"]
    offset = options.pop("q_offset", 0)
    if not any(name in options for name in ("mask", "bias", "variant")):
        rows, (q, k, v) = q.shape[::2], (x.transpose(1, 2).flatten(0, 1) for x in adapted(q, k, v, options, 2))
        return varlen_attention(q, k, v, cu_q, cu_k, given.get("max_length_q"), **options).unflatten(0, rows)
    # Those count positions along the whole row, so the borders become a mask.
    if isinstance(offset, Tensor) or offset:
        raise ValueError("packed sequences with a mask or bias cannot follow cached tokens: pass use_cache=False")
    if isinstance(mask, Mask) and mask.packed[0] is cu_q:
        variant = mask.packed[1]
    else:
        queries, keys = _sequence_ids(q, cu_q), _sequence_ids(k, cu_k)
        variant = Variant(mask=lambda b, h, i, j: queries[b, i] == keys[b, j])
        variant = options["variant"] & variant if "variant" in options else variant
        if isinstance(mask, Mask):
            mask.packed = cu_q, variant
    return attend(q, k, v, {**options, "variant": variant, "q_offset": 0})


def _sequence_ids(x: Tensor, offsets: Tensor) -> Tensor:
    tokens = torch.arange(x.shape[0] * x.shape[2], dtype=offsets.dtype, device=x.device)
    return torch.searchsorted(offsets, tokens, right=True, out_int32=True).view(x.shape[::2])
