"""attnkit and its peers, each as a call that takes and returns attnkit's layout."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from ..api import attention, varlen_attention
from .workloads import Inputs

Call = Callable[[], Tensor]

FLASH_MODULES = {"fa3": "fa3_fwd_interface", "fa3 (upstream)": "flash_attn_interface", "flash-attn": "flash_attn"}


def ours(x: Inputs, backend: str) -> Call:
    if x.offsets is None:
        return functools.partial(attention, x.q, x.k, x.v, causal=x.causal, variant=x.variant, backend=backend)
    batch = (x.offsets, x.offsets, max(x.lengths or [0]))
    return functools.partial(varlen_attention, *x[:3], *batch, causal=x.causal, backend=backend)


def sdpa(x: Inputs) -> Call:
    """torch's own choice of kernel. It has no packed form, so sequences go one at a time."""
    if x.lengths is not None:
        pieces = zip(*(t[None].split(x.lengths, 1) for t in x[:3]), strict=True)
        calls = [sdpa(Inputs(q, k, v, x.causal, None, None)) for q, k, v in pieces]
        return lambda: torch.cat([call()[0] for call in calls])
    q, k, v = (t.transpose(1, 2) for t in x[:3])
    square = q.shape[2] == k.shape[2]
    mask = causal_lower_right(q.shape[2], k.shape[2]) if x.causal and not square else None
    causal, grouped = x.causal and square, q.shape[1] != k.shape[1]
    return lambda: F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


def cudnn(x: Inputs) -> Call:
    if x.lengths is not None:
        longest = max(x.lengths)
        arguments = (*x[:3], None, x.offsets, x.offsets, longest, longest, False, 0.0, x.causal)
        return lambda: torch.ops.aten._cudnn_attention_forward(*arguments)[0]
    if x.causal and x.q.shape[1] != x.k.shape[1]:
        raise NotImplementedError("its causal mask is top-left")
    call = sdpa(x)

    def forced() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return call()

    return forced


def fa2(x: Inputs) -> Call:
    """The copy of FlashAttention-2 inside torch."""
    if x.q.shape[-1] != x.v.shape[-1]:
        raise NotImplementedError("it has one head dim")
    longest = (x.q.shape[1], x.k.shape[1]) if x.lengths is None else (max(x.lengths),) * 2
    arguments = (*x[:3], x.offsets, x.offsets, *longest, 0.0, x.causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def flash(name: str, x: Inputs) -> Call:
    module = importlib.import_module(FLASH_MODULES[name])
    if x.lengths is not None:
        longest = max(x.lengths)
        return lambda: module.flash_attn_varlen_func(*x[:3], x.offsets, x.offsets, longest, longest, causal=x.causal)
    # FA3 splits keys only if it is told to choose for itself.
    extra = {"num_splits": 0} if name.startswith("fa3") and x.q.shape[1] < x.k.shape[1] else {}
    return lambda: module.flash_attn_func(*x[:3], causal=x.causal, **extra)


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
