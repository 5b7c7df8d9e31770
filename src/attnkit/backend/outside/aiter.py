"""AMD's AITER."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, same_dims
from .call import Attend, Call
from .fa import mask_of, offsets_of_lengths, wrong_window
from .libraries import Library

PAGE = 128


class Aiter(Adapter):
    name = "aiter"
    summary = "AITER, for AMD GPUs"
    # An unrelated package is also called `aiter`.
    library = Library(("aiter.ops.mha",), "pip install amd-aiter")
    has = ("packed", "paged", "causal", "window", "softcap", "sinks", "alibi", "return_lse")
    preferred = True

    def wrong_device(self, device: torch.device) -> str | None:
        return (
            None
            if device.type == "cuda" and torch.version.hip
            else f"needs an AMD GPU, and the tensors are on {device}"
        )

    def lacks(self, call: Call) -> str | None:
        problem = call.problem
        if problem.softcap and not (call.ragged and getattr(self.module, "ENABLE_CK", True)):
            return "has softcap only in its Composable Kernel calls for packed and paged batches"
        if problem.paged and problem.k.shape[1] % PAGE:
            return f"takes pages of a multiple of {PAGE} keys"
        return wrong_window(call) or (
            None if (problem.q.shape[3], problem.v.shape[3]) == (192, 128) else same_dims(call)
        )

    def bind(self, call: Call) -> Attend:
        module, (causal, window), wanted, longest = self.module, mask_of(call), call.lse, call.longest
        options: dict[str, Any] = {"softmax_scale": call.problem.scale, "causal": causal, "window_size": window}
        options |= {"return_lse": wanted} | ({"logits_soft_cap": call.problem.softcap or 0.0} if call.ragged else {})

        def dense(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            result = module.flash_attn_func(q, k, v, alibi_slopes=tensors.get("slopes"), **options)
            return result if wanted else (result, None)

        def ragged(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            pages = tensors.get("pages")
            offsets = tensors["cu_q"], tensors["cu_k"] if pages is None else offsets_of_lengths(tensors)
            result = module.flash_attn_varlen_func(q, k, v, *offsets, *longest, block_table=pages, **options)
            return result if wanted else (result, None)

        return ragged if call.ragged else dense
