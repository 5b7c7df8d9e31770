"""FlashInfer. It plans on the host, so a call with lengths waits for them, once for each step if it has a plan."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...metadata import require
from ...problem import Problem, Result, Tensors
from ..base import Schedule
from .adapter import Adapter, capability
from .call import Attend, Call
from .libraries import Library
from .wrapping import outside_graphs

DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
WORKSPACE_BYTES = 128 << 20
LN2 = math.log(2)

_planned = WeakTensorKeyDictionary()
"""For each of `attnkit.plan`'s, the wrappers that its calls have planned since it was refreshed."""


class FlashInfer(Adapter):
    name = "flashinfer"
    summary = "FlashInfer"
    ran_on = "H100"
    library = Library(("flashinfer",), "pip install flashinfer-python")
    has = ("packed", "paged", "causal", "window", "softcap", "sinks", "return_lse")
    balances = broadcasts = True

    def lacks(self, call: Call) -> str | None:
        dims = call.problem.q.shape[3], call.problem.v.shape[3]
        if dims not in DIMS:
            return f"takes head dims of 64, 128 and 256, or 192 with 128 for v; got {dims[0]} and {dims[1]}"
        return "has only causal windows" if call.windowed and not call.causal else None

    def schedule(self, problem: Problem) -> Schedule:
        return Schedule(0, lambda tensors: _planned.__setitem__(tensors["plan"], {}))

    def bind(self, call: Call) -> Attend:
        problem, single, wanted = call.problem, self.module.single_prefill_with_kv_cache, call.lse
        options: dict[str, Any] = {"causal": call.causal, "window_left": call.left, "sm_scale": problem.scale}
        options["logits_soft_cap"] = problem.softcap
        terms, in_place = (*options.values(), problem.q.shape, problem.k.shape), call.in_place
        # It would choose the same, on every call.
        hopper = problem.q.device.type == "cuda" and capability(problem.q.device) == 90
        single = functools.partial(single, return_lse=wanted, backend="fa3" if hopper else "auto", **options)

        def one(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            result = single(q[0], k[0], v[0])
            return (result[0][None], _natural(result[1][None])) if wanted else (result[None], None)

        def each(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            """A batch would need a planned wrapper, which no CUDA graph could keep."""
            results = list(map(single, q, k, v))
            if not wanted:
                return torch.stack(results), None
            out, lse = map(torch.stack, zip(*results, strict=True))
            return out, _natural(lse)

        def ragged(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            known = _planned.get(tensors["plan"], {}) if "plan" in tensors else {}
            if "plan" in tensors:
                _check_fresh(known, tensors)
            # A wrapper writes to its workspace, so streams cannot share one.
            key = terms, q.is_cuda and torch._C._cuda_getCurrentRawStream(q.get_device())
            if key not in known:
                known[key] = self._wrapper(problem, tensors, options)
            wrapper, rows, keys = known[key]
            shape = (*q.shape[:2], v.shape[-1])
            out = tensors["out"].view(shape) if in_place else q.new_empty(shape)
            lse = q.new_empty(q.shape[:2], dtype=torch.float32) if wanted else None
            if rows and keys:
                cache = [(k, v)] if problem.paged else [k[:keys], v[:keys]]
                wrapper.run(
                    q[:rows], *cache, out=out[:rows], lse=None if lse is None else lse[:rows], return_lse=wanted
                )
            return out, None if lse is None else _natural(lse)

        if call.ragged:
            return outside_graphs("FlashInfer plans on the host", ragged)
        return one if problem.sequences == 1 else each

    def _wrapper(self, problem: Problem, tensors: Tensors, options: dict[str, Any]) -> tuple[Any, int, int]:
        """Planned for these lengths, with the number of queries and keys that they come to."""
        cu_q, keys = tensors["cu_q"].cpu(), tensors["lens" if problem.paged else "cu_k"].cpu()
        counts = int(cu_q[-1]), int(keys.max())
        if 0 in counts:
            return None, *counts
        workspace = tensors["q"].new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        shape, size = (problem.q.shape[2], *problem.k.shape[2:]), problem.k.shape[1]
        options = options | {"head_dim_vo": problem.v.shape[3], "q_data_type": problem.q.dtype}
        if problem.paged:
            pages = (keys + (size - 1)) // size
            listed = tensors["pages"].cpu()[torch.arange(tensors["pages"].shape[1]) < pages[:, None]]
            offsets, last = F.pad(pages.cumsum(0, dtype=torch.int32), (1, 0)), keys - (pages - 1).clamp(min=0) * size
            wrapper = self.module.BatchPrefillWithPagedKVCacheWrapper(workspace)
            wrapper.plan(cu_q, offsets, listed, last, *shape, size, **options)
        else:
            wrapper = self.module.BatchPrefillWithRaggedKVCacheWrapper(workspace)
            wrapper.plan(cu_q, keys, *shape, **options)
        return wrapper, *counts


def _check_fresh(known: dict[Any, Any], tensors: Tensors) -> None:
    now = torch.cat([tensors["cu_q"], tensors["lens"], tensors["pages"].view(-1)])
    require("plan", now, now == known.setdefault("metadata", now), "is stale: refresh it after the metadata changes")


def _natural(lse: Tensor) -> Tensor:
    """Its LSE is [token, head], in base 2."""
    return torch.mul(lse.mT, LN2, out=lse.new_empty(lse.mT.shape))
