"""FlashAttention-4."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, capability
from .call import Attend, Call
from .libraries import Library


class FlashAttention4(Adapter):
    name = "fa4"
    summary = "FlashAttention-4"
    library = Library(("flash_attn.cute",), "pip install --pre flash-attn-4")
    has = ("packed", "paged", "causal", "window", "softcap", "sinks", "return_lse")
    arches = (80, 129)
    preferred = balances = far = True

    def lacks(self, call: Call) -> str | None:
        problem = call.problem
        dims = problem.q.shape[3], problem.v.shape[3]
        family = capability(problem.q.device) // 10 if problem.q.device.type == "cuda" else 10
        if problem.paged and family in (8, 12):
            return f"has no paged kernel for sm{family}x"
        plain = not (call.ragged or call.windowed or problem.softcap)
        if family != 9 and max(dims) > 128 and not (family in (10, 11) and dims in [(192, 128)] + [(256, 256)] * plain):
            return f"on sm{family}x it has no kernel for these options at head dims {dims[0]} and {dims[1]}"
        return None

    def bind(self, call: Call) -> Attend:
        module, wanted, problem = self.module, call.lse, call.problem
        options: dict[str, Any] = {"softmax_scale": problem.scale, "softcap": problem.softcap or 0.0}
        # To this library -1 is a distance.
        window = tuple(None if side < 0 else side for side in call.window)
        options |= {"causal": call.causal, "window_size": window, "return_lse": wanted}
        longest = {"max_seqlen_q": 1 if call.decodes else len(call.rows), "max_seqlen_k": len(call.keys)}

        def dense(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            out, lse = module.flash_attn_func(q, k, v, **options)
            return out, lse if wanted else None

        def ragged(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            keys = {
                "cu_seqlens_k": tensors.get("cu_k"),
                "seqused_k": tensors.get("lens"),
                "page_table": tensors.get("pages"),
            }
            out, lse = module.flash_attn_varlen_func(
                q, k, v, cu_seqlens_q=tensors["cu_q"], **keys, **longest, **options
            )
            return out, lse if wanted else None

        return ragged if call.ragged else dense
