"""SageAttention's kernels. All are lossy."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem, Result, Tensors
from .adapter import Adapter, capability, same_dims
from .call import Attend, Call
from .libraries import Library
from .wrapping import outside_graphs

INSTALL = "pip install --no-build-isolation git+https://github.com/thu-ml/SageAttention"
AUTO_ARCHES = (80, 86, 89, 90, 120, 121)
FIRST_DIMS = (64, 96, 128)
AMPERE, TRITON = "sageattn_qk_int8_pv_fp16_cuda", "sageattn_qk_int8_pv_fp16_triton"
AMPERE_KEYS = 64
"""With fewer, that kernel multiplies whatever shared memory held by 0, which can give NaN. The Triton one steps in."""


def on_default_stream(library: str, attend: Attend) -> Attend:
    """Its CUDA kernels launch there whatever the current stream is, so the rest of its work must too."""

    def bridged(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        current, default = torch.cuda.current_stream(q.device), torch.cuda.default_stream(q.device)
        default.wait_stream(current)
        with torch.cuda.stream(default):
            result = attend(q, k, v, tensors)
        current.wait_stream(default)
        for x in result:
            if x is not None:
                x.record_stream(current)
        return result

    elsewhere = outside_graphs(f"{library} launches on the default stream", bridged)

    def either(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        side = q.is_cuda and torch._C._cuda_getCurrentRawStream(q.get_device())
        return (elsewhere if side else attend)(q, k, v, tensors)

    return either


class Sage(Adapter):
    """One of its functions. `build` names the flag that says whether its CUDA kernel was compiled."""

    ran_on = "H100"
    library = Library(("sageattention",), INSTALL)
    max_dim = 128
    top_left = balances = True

    def __init__(
        self, name: str, function: str, level: str, arches: tuple[int, int], build: str = "", **settings: str
    ) -> None:
        self.name, self.function, self.level, self.arches = name, function, level, arches
        self.build, self.settings, self.summary = build, settings, f"SageAttention's `{function}`"
        # Its one packed kernel is written in Triton.
        self.has = (*["packed"] * (not build), "causal", "sinks", "return_lse")

    def absent(self) -> str | None:
        if reason := super().absent():
            return reason
        if not hasattr(self.module, self.function):
            return f"{self.function} came with SageAttention 2: {INSTALL}"
        if self.build and not getattr(self.module.core, self.build, True):
            return f"this build of SageAttention has no {self.build.removesuffix('_ENABLED').lower()} kernel"
        return None

    @property
    def first_release(self) -> bool:
        """SageAttention 1 is all Triton. It swallows `return_lse`, and takes K's mean from K in place."""
        return "return_lse" not in inspect.signature(self.module.sageattn).parameters

    def precision(self, problem: Problem) -> tuple[str, str | None]:
        device = problem.q.device
        sixteen = self.first_release or (
            self.function == "sageattn" and device.type == "cuda" and capability(device) < 89
        )
        return "int8" if sixteen or problem.ragged else self.level, None

    def lacks(self, call: Call) -> str | None:
        device, dim = call.problem.q.device, call.problem.q.shape[3]
        if call.lse and (call.ragged or self.first_release):
            return "gives no LSE with lengths" if call.ragged else f"SageAttention 1 gives no LSE: {INSTALL}"
        if self.first_release and dim not in (FIRST_DIMS[::2] if call.ragged else FIRST_DIMS):
            return f"SageAttention 1 has no kernel for head dim {dim}"
        chooses = self.function == "sageattn" and not (self.first_release or call.ragged)
        if chooses and device.type == "cuda" and capability(device) not in AUTO_ARCHES:
            return f"chooses no kernel for arch {capability(device)}"
        return same_dims(call)

    def bind(self, call: Call) -> Attend:
        first, wanted, device = self.first_release, call.lse, call.problem.q.device
        ampere = self.function == "sageattn" and device.type == "cuda" and capability(device) == 80 and not first
        short = (ampere or self.function == AMPERE) and len(call.keys) < AMPERE_KEYS
        function = getattr(self.module, TRITON if short else self.function)
        options: dict[str, Any] = {"is_causal": call.causal, "sm_scale": call.problem.scale}
        settings = options | ({} if short else self.settings) | ({} if first else {"return_lse": wanted})

        def dense(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            result = function(q, k.clone() if first else k, v, tensor_layout="NHD", **settings)
            return result if wanted else (result, None)

        def packed(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            batch = tensors["cu_q"], tensors["cu_k"], len(call.rows), len(call.keys)
            # It would take K's mean over all sequences and their padding.
            return self.module.sageattn_varlen(q, k, v, *batch, smooth_k=False, **options), None

        if call.ragged:
            return outside_graphs("SageAttention reads packed lengths on the host", packed)
        return dense if first or self.function == TRITON else on_default_stream("SageAttention", dense)


SAGES = (
    Sage("sage_auto", "sageattn", "fp8", (80, 999)),
    Sage("sage_fp16", AMPERE, "int8", (80, 999), "SM80_ENABLED", pv_accum_dtype="fp32"),
    Sage("sage_fp16_triton", TRITON, "int8", (80, 999)),
    Sage("sage_fp8", "sageattn_qk_int8_pv_fp8_cuda", "fp8", (89, 999), "SM89_ENABLED", pv_accum_dtype="fp32+fp32"),
    Sage("sage_fp8_sm90", "sageattn_qk_int8_pv_fp8_cuda_sm90", "fp8", (90, 90), "SM90_ENABLED"),
)
