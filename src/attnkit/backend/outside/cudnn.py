"""cuDNN, through torch's operators."""

from __future__ import annotations

import torch
from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, capability
from .call import Attend, Call
from .wrapping import outside_graphs


class Cudnn(Adapter):
    name = "cudnn"
    summary = "cuDNN, as torch has it"
    ran_on = "H100"
    has = ("packed", "causal", "sinks", "bias", "mask", "return_lse")
    # A max_seqlen_q that is too small is not safe with it.
    balances = True
    top_left = broadcasts = True

    def missing(self, device: torch.device) -> str | None:
        built = torch.backends.cudnn.is_available()
        return self.wrong_device(device) or (None if built else "this build of torch has no cuDNN")

    def lacks(self, call: Call) -> str | None:
        problem = call.problem
        dims = problem.q.shape[3], problem.v.shape[3]
        if max(dims) > 128 and capability(problem.q.device) != 90:
            return f"takes head dims past 128 only on Hopper; got {dims[0]} and {dims[1]}"
        return "needs two keys or more" if len(call.keys) < 2 else None

    def bind(self, call: Call) -> Attend:
        aten, wanted, causal = torch.ops.aten, call.lse, call.causal
        scale = {"scale": call.problem.scale} if call.scaled else {}
        batch, rows, keys = call.problem.q.shape[0], len(call.rows), len(call.keys)
        forward = aten._scaled_dot_product_cudnn_attention.default

        def dense(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            bias = tensors["additive"].expand(batch, -1, rows, -1) if "additive" in tensors else None
            out, lse, *_ = forward(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, wanted, 0.0, causal, **scale
            )
            return out.transpose(1, 2), lse.flatten(2) if wanted else None

        def packed(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            out, lse, *_ = aten._cudnn_attention_forward.default(
                q, k, v, None, tensors["cu_q"], tensors["cu_k"], max(rows, 2), keys, wanted, 0.0, causal, **scale
            )
            # Its layout depends on torch's release.
            return out, (lse[..., 0].T if lse.ndim == 3 else lse) if wanted else None

        return outside_graphs("cuDNN builds a packed call anew each time", packed) if call.ragged else dense
