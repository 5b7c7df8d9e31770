"""FlashAttention-2: the `flash-attn` package, or else the copy inside torch."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, same_dims
from .call import Attend, Call
from .libraries import Library

# FlashAttention-4 alone makes `flash_attn` import.
PACKAGE = Library(("flash_attn.flash_attn_interface",), "pip install flash-attn --no-build-isolation")
PAGE = 256


def wrong_window(call: Call) -> str | None:
    """FlashAttention-2 and its descendants take the number of keys to be an unbounded distance."""
    if call.windowed and not call.ragged and len(call.rows) > len(call.keys) and not 0 <= call.right < len(call.keys):
        return "gets this window wrong, with more queries than keys"
    return None


def mask_of(call: Call) -> tuple[bool, tuple[int, int]]:
    """`causal` and `window_size`. A causal kernel's ALiBi leaves out each row's own position, which shifts the LSE."""
    if call.slopes and call.causal and not call.windowed:
        return False, (len(call.keys) - 1, 0)
    return call.causal, call.window


def offsets_of_lengths(tensors: Tensors) -> Tensor:
    return F.pad(tensors["lens"].cumsum(0, dtype=torch.int32), (1, 0))


class FlashAttention(Adapter):
    name = "fa"
    summary = "FlashAttention-2"
    ran_on = "H100"
    has = ("packed", "paged", "causal", "window", "softcap", "sinks", "alibi", "return_lse")
    preferred = broadcasts = far = True

    def absent(self) -> str | None:
        without = torch.backends.cuda.is_built() and not torch.backends.cuda.is_flash_attention_available()
        return PACKAGE.missing() if without else None

    def lacks(self, call: Call) -> str | None:
        for name in ("paged", "softcap", "alibi"):
            if name in call.needs and (reason := PACKAGE.missing()):
                return f"takes {name} only through the package, and {reason}"
        if call.problem.paged and call.problem.k.shape[1] % PAGE:
            return f"takes pages of a multiple of {PAGE} keys"
        return same_dims(call) or wrong_window(call)

    def bind(self, call: Call) -> Attend:
        module = PACKAGE.load()
        return _built_in(call) if module is None else _package(module, call)


def _built_in(call: Call) -> Attend:
    forward, wanted, (left, right) = torch.ops.aten._flash_attention_forward.default, call.lse, call.window
    settings = (*(call.longest if call.ragged else (len(call.rows), len(call.keys))), 0.0, call.causal, False)
    options = {"scale": call.problem.scale} if call.scaled else {}
    if call.windowed:
        options |= {"window_size_left": left, "window_size_right": right}

    def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        out, lse, *_ = forward(q, k, v, tensors.get("cu_q"), tensors.get("cu_k"), *settings, **options)
        return out, lse if wanted else None

    return attend


def _package(module: Any, call: Call) -> Attend:
    (causal, window), wanted, longest = mask_of(call), call.lse, call.longest
    options = {"softmax_scale": call.problem.scale, "causal": causal, "window_size": window}
    options["softcap"] = call.problem.softcap or 0.0

    def dense(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        slopes = tensors.get("slopes")
        out, lse, _ = module.flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)
        return out, lse if wanted else None

    def ragged(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        pages = tensors.get("pages")
        offsets = tensors["cu_q"], tensors["cu_k"] if pages is None else offsets_of_lengths(tensors)
        out, lse, _ = module.flash_attn_varlen_func(
            q, k, v, *offsets, *longest, block_table=pages, return_attn_probs=True, **options
        )
        return out, lse if wanted else None

    def decode(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        batch = {"cache_seqlens": tensors["lens"], "block_table": tensors["pages"]}
        out, lse = module.flash_attn_with_kvcache(q[:, None], k, v, return_softmax_lse=True, **batch, **options)
        return out[:, 0], lse[..., 0].T if wanted else None

    return decode if call.decodes else ragged if call.ragged else dense
