"""FlashAttention-3, built from its source or as the `fa3-fwd` wheel. A build says which features it left out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, capability
from .call import Attend, Call
from .libraries import Library

BUILDS = {
    "flash_attn_interface": ("flash_attn_3", "flash_attn_config"),
    "fa3_fwd_interface": ("fa3_fwd", "fa3_fwd_config"),
}
"""Each one's operators, and the module that holds its flags."""
WIDTHS = (64, 96, 128, 192, 256)


class FlashAttention3(Adapter):
    name = "fa3"
    summary = "FlashAttention-3"
    ran_on = "H100"
    library = Library(tuple(BUILDS), "pip install fa3-fwd")
    has = ("packed", "paged", "causal", "window", "softcap", "sinks", "return_lse")
    arches = (80, 90)
    preferred = balances = broadcasts = far = True

    @property
    def operators(self) -> Any:
        return getattr(torch.ops, BUILDS[self.module.__name__][0])

    def absent(self) -> str | None:
        if reason := super().absent():
            return reason
        return None if hasattr(self.operators, "fwd") else f"{self.module.__name__} is too old: build a newer one"

    def left_out(self) -> set[str]:
        """Builds from before there was such a module are taken to be whole."""
        config = Library(BUILDS[self.module.__name__][1:], "").load()
        flags = config.CONFIG["build_flags"] if config else {}
        return {name.split("_DISABLE_")[1] for name, on in flags.items() if on and "_DISABLE_" in name}

    def lacks(self, call: Call) -> str | None:
        problem, left_out = call.problem, self.left_out()
        dim, v_dim = problem.q.shape[3], problem.v.shape[3]
        early = problem.q.device.type == "cuda" and capability(problem.q.device) < 90
        if dim != v_dim and (early or not (128 < dim <= 192 and 96 < v_dim <= 128)):
            return f"takes one head dim for q and v, or on Hopper 192 and 128; got {dim} and {v_dim}"
        features = {
            "FP16": problem.q.dtype == torch.float16,
            "LOCAL": call.windowed,
            "SOFTCAP": problem.softcap is not None,
            "PAGEDKV": problem.paged,
            "VARLEN": call.ragged,
            "SM8x": early,
            "HDIMDIFF192": dim != v_dim,
            f"HDIM{next(width for width in WIDTHS if width >= dim)}": True,
        }
        absent = [name for name, needed in features.items() if needed and name in left_out]
        return f"this build of {self.module.__name__} leaves out {' and '.join(absent)}" if absent else None

    def bind(self, call: Call) -> Attend:
        """Its Python functions take three times as long on the host as the operator under them."""
        forward, wanted, in_place, (left, right) = self.operators.fwd, call.lse, call.in_place, call.window
        options: dict[str, Any] = {"softmax_scale": call.problem.scale, "softcap": call.problem.softcap or 0.0}
        options |= {"is_causal": call.causal, "window_size_left": left, "window_size_right": right}
        # 0 lets it choose. For a packed batch it would size its workspace by the loose bounds.
        options["num_splits"] = int("SPLIT" in self.left_out() or (call.ragged and not call.problem.paged))
        metadata = {"cu_seqlens_q": "cu_q"} if call.ragged else {}
        if call.problem.paged:
            metadata |= {"seqused_k": "lens", "page_table": "pages"}
            options["max_seqlen_q"] = 1 if call.decodes else len(call.rows)
        elif call.ragged:
            metadata["cu_seqlens_k"] = "cu_k"
            options |= {"max_seqlen_q": len(call.rows), "max_seqlen_k": len(call.keys)}

        def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            batch = {keyword: tensors[name] for keyword, name in metadata.items()}
            given = tensors["out"].view(*q.shape[:-1], -1) if in_place else None
            out, lse, *_ = forward(q, k, v, out=given, **batch, **options)
            return out, lse if wanted else None

        return attend
