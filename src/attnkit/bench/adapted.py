"""Tiny calls on an outside back end, beside the library's own public call. The difference is the adapter's."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .lossy import ROW_ERRORS, Candidate, sage
from .peers import Call, fa2, flash
from .workloads import Inputs, Workload


def _fa(x: Inputs) -> Call:
    if importlib.util.find_spec("flash_attn_2_cuda"):
        return flash("flash-attn", x)
    if x.lengths is None or x.offsets is None:
        return fa2(x)
    from torch.nn.attention.varlen import varlen_attn

    call: Any = functools.partial(varlen_attn, *x[:3], x.offsets, x.offsets, max(x.lengths), max(x.lengths))
    return call


def _fa3(x: Inputs) -> Call:
    return flash("fa3 (upstream)" if importlib.util.find_spec("flash_attn_interface") else "fa3", x)


def _cudnn(x: Inputs) -> Call:
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return lambda: attend(*(t.transpose(1, 2) for t in x[:3]), None, False, 0.0, x.causal)[0].transpose(1, 2)


def _flashinfer(x: Inputs) -> Call:
    from flashinfer import single_prefill_with_kv_cache

    return lambda: single_prefill_with_kv_cache(x.q[0], x.k[0], x.v[0], causal=x.causal)[None]


def _xformers(x: Inputs) -> Call:
    from xformers.ops import fmha

    if x.lengths is None:
        return functools.partial(fmha.memory_efficient_attention_forward, *x[:3])
    mask = fmha.BlockDiagonalMask.from_seqlens(x.lengths, device=x.q.device)
    return lambda: fmha.memory_efficient_attention_forward(x.q[None], x.k[None], x.v[None], mask)[0]


DIRECT: dict[str, Callable[[Inputs], Call]] = {
    "fa": _fa,
    "fa3": _fa3,
    "cudnn": _cudnn,
    "flashinfer": _flashinfer,
    "xformers": _xformers,
    "sage_auto": lambda x: sage(x).call,
}


@dataclass(frozen=True)
class Adapted:
    base: Workload
    backend: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.base}"

    def flops(self) -> float:
        return self.base.flops()

    def direct(self, x: Inputs) -> Candidate:
        return Candidate(DIRECT[self.backend](x), ROW_ERRORS["fp8"] if self.backend.startswith("sage") else None)


_DENSE, _PACKED = Workload(1, 128, 8, 64), Workload(4, 64, 8, 64, shortest=8)

ADAPTED = {
    "adapters": [
        *(Adapted(_DENSE, name) for name in DIRECT),
        *(Adapted(_PACKED, name) for name in ("fa", "fa3", "xformers")),
    ]
}
