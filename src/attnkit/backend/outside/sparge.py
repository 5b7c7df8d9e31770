"""SpargeAttn, through the caller's tuned processor. It is lossy."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...problem import Problem, Result, Tensors
from .adapter import Adapter, same_dims
from .call import Attend, Call
from .libraries import Library
from .sage import on_default_stream

LEAST_TOKENS = 128


class Sparge(Adapter):
    name = "sparse_sage"
    summary = "SpargeAttn"
    ran_on = "H100"
    library: Library | None = Library(
        ("spas_sage_attn",), "pip install --no-build-isolation git+https://github.com/thu-ml/SpargeAttn"
    )
    max_dim = 128
    # Its causal flag hides only whole blocks, so queries would see later keys.
    has = ()

    def __init__(self, processor: Any = None) -> None:
        self.processor = processor
        if processor is not None:
            self.library = None  # It brings its own kernels.

    def precision(self, problem: Problem) -> tuple[str, str | None]:
        return "fp8", None

    def lacks(self, call: Call) -> str | None:
        if self.processor is None:
            return "needs a tuned SparseAttentionMeansim: pass it to attnkit.use_backend or attnkit.select_backend"
        if call.problem.q.shape[3] not in (64, 128) or not call.square or len(call.rows) < LEAST_TOKENS:
            return f"takes head dims of 64 and 128, and as many queries as keys, {LEAST_TOKENS} or more"
        return same_dims(call)

    def bind(self, call: Call) -> Attend:
        group, scale = call.problem.group, call.problem.scale

        def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            if group > 1:
                k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
            return self.processor(q, k, v, is_causal=False, scale=scale, tensor_layout="NHD"), None

        return on_default_stream("SpargeAttn", attend)
