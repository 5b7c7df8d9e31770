"""A trial as each interface takes it. All that is not the call itself is done beforehand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import nn
from ...api import attention, paged_attention, plan, varlen_attention
from ...cache import PagedKVCache
from ...integrations import flash_attn
from ...integrations.sdpa import scaled_dot_product_attention
from ..peers import Call, compiled, sdpa_mask
from ..serving import Served
from ..workloads import Inputs
from .sample import Trial


def _flash_rules(x: Inputs | Served) -> dict[str, Any]:
    return {"window_size": x.rules.window or (-1, -1), "softcap": x.rules.softcap or 0.0}


def direct(trial: Trial, x: Inputs) -> Call:
    """With no cache."""
    options: dict[str, Any] = x.rules.given() | {
        name: y for name, y in (("variant", x.variant), ("precision", trial.precision)) if y
    }
    longest, lens = max(x.lengths or [0]), x.lens
    if trial.interface == "SDPA drop-in":
        q, k, v = (t.transpose(1, 2) for t in x[:3])
        options = sdpa_mask(x) | {"enable_gqa": q.shape[1] != k.shape[1]}
        options |= {"precision": trial.precision} if trial.precision else {}
        return lambda: scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
    if trial.interface == "flash drop-in":
        function: Any = flash_attn.flash_attn_func if x.offsets is None else flash_attn.flash_attn_varlen_func
        batch = () if x.offsets is None else (x.offsets, x.offsets, longest, longest)
        return functools.partial(function, *x[:3], *batch, causal=x.causal, **_flash_rules(x))
    if trial.interface == "layer":
        alike = nn.EncoderAttention if x.q.shape[:-2] == x.k.shape[:-2] else nn.CrossAttention
        model, kind = trial.model, nn.DecoderAttention if x.causal else alike
        layer = kind(model.heads, model.dim, model.kv_heads, v_dim=model.v_dim, **options)
        lengths = {name: y for name, y in (("cu_seqlens_q", x.offsets), ("kv_lens", lens)) if y is not None}
        return functools.partial(layer, *(t.flatten(-2) for t in x[:3]), **lengths)
    options |= {"causal": True} if x.causal else {}
    options |= {} if lens is None else {"q_lens": lens, "kv_lens": lens}
    function = attention if x.offsets is None else varlen_attention
    arguments = x[:3] if x.offsets is None else (*x[:3], x.offsets, x.offsets, longest, longest)
    if trial.interface == "compile":
        function = compiled(lambda *arguments, function=function: function(*arguments, **options))
        return functools.partial(function, *arguments)
    return functools.partial(function, *arguments, **options)


def new_tokens(x: Served) -> tuple[Tensor, Tensor]:
    """Each request's last, as the first layer holds them."""
    each = [(x.dense(request), new) for request, new in enumerate(x.step.lengths()[0])]
    return torch.cat([own.k[0, -new:] for own, new in each]), torch.cat([own.v[0, -new:] for own, new in each])


def paged(trial: Trial, x: Served) -> Callable[[int], Tensor]:
    """Takes a layer's number. As for FlashInfer, the step is planned beforehand, if the interface can take that."""
    q, table, lens, step = x.q, x.page_table, x.kv_lens, x.step
    caches = [PagedKVCache(k, v, x.scale, x.scale) for k, v in x.layers]
    options: dict[str, Any] = x.rules.given() | (
        {} if x.offsets is None else {"cu_seqlens_q": x.offsets, "causal": True}
    )
    if trial.interface == "flash drop-in":
        options = _flash_rules(x) | {"causal": True, "block_table": table}
        if trial.kind == "paged mixed" and x.offsets is not None:
            batch = x.offsets, torch.nn.functional.pad(lens.cumsum(0), (1, 0)).int(), *map(max, step.lengths())
            return lambda i: flash_attn.flash_attn_varlen_func(q, *x.layers[i], *batch, **options)  # type: ignore[arg-type]
        q = q.unflatten(0, (len(lens), -1))
        return lambda i: flash_attn.flash_attn_with_kvcache(q, *x.layers[i], cache_seqlens=lens, **options)
    if trial.interface == "layer":
        layer = nn.DecoderAttention(step.heads, step.dim, step.kv_heads, **x.rules.given())
        tokens, options = [t.flatten(-2) for t in (q, *new_tokens(x))], {"cu_seqlens_q": x.offsets}
        options["plan"] = layer.plan(tokens[0], caches[0], table, lens, **options)
        return lambda i: layer(*tokens, caches[i], table, lens, **options)
    options["plan"] = plan(q, caches[0], table, lens, **options)
    if trial.interface == "compile":
        function = compiled(lambda *arguments: paged_attention(*arguments, **options))
        return lambda i: function(q, caches[i], table, lens)
    return lambda i: paged_attention(q, caches[i], table, lens, **options)
