"""attnkit and its peers, each as a call that takes and returns attnkit's layout."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from ..api import attention, varlen_attention
from .workloads import Inputs

Call = Callable[[], Tensor]

LARGEST_MASK = 1 << 31
FLASH_MODULES = {"fa3": "fa3_fwd_interface", "fa3 (upstream)": "flash_attn_interface", "flash-attn": "flash_attn"}


def ours(x: Inputs, backend: str) -> Call:
    if x.offsets is None:
        return functools.partial(attention, x.q, x.k, x.v, causal=x.causal, variant=x.variant, backend=backend)
    batch = (x.offsets, x.offsets, max(x.lengths or [0]))
    return functools.partial(varlen_attention, *x[:3], *batch, causal=x.causal, backend=backend)


def compiled(function: Any, **settings: Any) -> Any:
    """With a code object of its own, or Dynamo would count all workloads against one limit on recompiling."""
    function.__code__ = function.__code__.replace()
    return torch.compile(function, fullgraph=True, dynamic=False, **settings)


def sdpa_mask(x: Inputs) -> dict[str, Any]:
    """All that a model would make once for its layers."""
    x.rules.refuse("softcap", "sinks")
    (_, q_len, heads, _), kv_len, lens = x.q.shape, x.k.shape[1], x.lens
    score, banded = x.variant and x.variant.score, x.rules.window and x.rules.window[0] < kv_len - 1
    causal = x.causal and q_len > 1
    if not (score or banded) and (causal or lens is None):
        # No real query of a causal batch sees its padding.
        return {"attn_mask": causal_lower_right(q_len, kv_len)} if causal and q_len != kv_len else {"is_causal": causal}
    h, i, j = (torch.arange(n, device=x.q.device) for n in (heads, q_len, kv_len))
    pairs = q_len * kv_len * (heads if score else 1) * (1 if lens is None else len(lens))
    if (score or banded) and pairs > LARGEST_MASK:
        raise NotImplementedError("its mask would be too large")
    i, (left, right) = i[:, None] + kv_len - q_len, x.rules.window or (kv_len, 0 if x.causal else kv_len)
    seen = (j >= i - left) & (j <= i + right) if banded or causal else j[None] >= 0
    if lens is not None:
        # A padding query that saw nothing would give NaN.
        seen = seen & (j < lens[:, None, None, None]) | ((i == j) if banded else False)
    if not score:
        return {"attn_mask": seen}
    bias = score(0.0, h.new_zeros(()), h.view(1, -1, 1, 1), i, j).to(x.q.dtype).where(seen, -torch.inf)
    # Its fused kernels need aligned rows.
    return {"attn_mask": F.pad(bias, (0, -kv_len % 16))[..., :kv_len]}


def sdpa(x: Inputs) -> Call:
    """torch's own choice of kernel. It has no packed form, so sequences go one at a time."""
    if x.offsets is not None:
        pieces = zip(*(t[None].split(x.lengths, 1) for t in x[:3]), strict=True)
        calls = [sdpa(x._replace(q=q, k=k, v=v, lengths=None, offsets=None)) for q, k, v in pieces]
        return lambda: torch.cat([call()[0] for call in calls])
    q, k, v = (t.transpose(1, 2) for t in x[:3])
    options: dict[str, Any] = sdpa_mask(x) | {"enable_gqa": q.shape[1] != k.shape[1]}
    return lambda: F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def cudnn(x: Inputs) -> Call:
    if x.lengths is not None and x.offsets is not None:
        x.rules.refuse(*x.rules._fields)
        longest = max(x.lengths)
        arguments = (*x[:3], None, x.offsets, x.offsets, longest, longest, False, 0.0, x.causal)
        return lambda: torch.ops.aten._cudnn_attention_forward(*arguments)[0]
    if x.causal and x.q.shape[1] not in (1, x.k.shape[1]):
        raise NotImplementedError("its causal mask is top-left")
    call = sdpa(x)

    def forced() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return call()

    return forced


def _varlen(x: Inputs) -> tuple[Any, ...]:
    """Tokens, offsets and the longest lengths. A padded batch's offsets span its padding."""
    assert x.lengths is not None
    if x.offsets is not None:
        return *x[:3], x.offsets, x.offsets, max(x.lengths), max(x.lengths)
    size = x.q.shape[1]
    offsets = torch.arange(len(x.q) + 1, dtype=torch.int32, device=x.q.device) * size
    return *(t.flatten(0, 1) for t in x[:3]), offsets, offsets, size, size


def fa2(x: Inputs) -> Call:
    """The copy of FlashAttention-2 inside torch."""
    x.rules.refuse("softcap", "sinks")
    if x.q.shape[-1] != x.v.shape[-1]:
        raise NotImplementedError("it has one head dim")
    options: dict[str, Any] = dict(zip(("window_size_left", "window_size_right"), x.rules.window or (), strict=False))
    if x.lengths is None or (x.causal and x.offsets is None):
        tokens = (*x[:3], None, None, x.q.shape[1], x.k.shape[1])
    else:
        tokens, options["seqused_k"] = _varlen(x), x.lens
    return lambda: torch.ops.aten._flash_attention_forward(*tokens, 0.0, x.causal, False, **options)[0]


def flash(name: str, x: Inputs) -> Call:
    x.rules.refuse("sinks")
    module, window = importlib.import_module(FLASH_MODULES[name]), x.rules.window
    options: dict[str, Any] = {"causal": x.causal, "softcap": x.rules.softcap or 0.0}
    if window and window[0] < x.k.shape[-3] - 1:
        options["window_size"] = window
    if x.lengths is not None:
        options |= {} if x.lens is None else {"seqused_q": x.lens if x.padded_queries else None, "seqused_k": x.lens}
        return functools.partial(module.flash_attn_varlen_func, *_varlen(x), **options)
    if name.startswith("fa3") and x.q.shape[1] < x.k.shape[1]:
        options["num_splits"] = 0  # It splits keys only if it is told to choose for itself.
    return functools.partial(module.flash_attn_func, *x[:3], **options)


def peers(x: Inputs, eager: bool) -> dict[str, Callable[[Inputs], Call]]:
    """On a GPU SDPA is one of the others, so it joins only for its host time, or where they cannot run."""
    if not x.q.is_cuda or x.q.dtype == torch.float32:
        return {"sdpa": sdpa}
    found: dict[str, Callable[[Inputs], Call]] = {"sdpa": sdpa} if eager else {}
    found |= {"cudnn": cudnn, "fa2": fa2}
    for name, module in FLASH_MODULES.items():
        if importlib.util.find_spec(module):
            found[name] = functools.partial(flash, name)
    return found
