"""The way from a call's tensors to a library's, and back."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware import usable
from ...kernels.sizes import ceil_div
from ...problem import Problem, Result, Spec, Tensors
from ..base import Run, checked
from .call import Attend, Call

ALL = slice(None)


def wrapped(call: Call, attend: Attend, copied: list[str]) -> Run:
    """Gives a contiguous output and LSE."""
    attend, wanted = _on_its_device(call.problem.q.device, attend), call.lse
    attend = _as_packed(call, attend) if call.ragged else _within_band(call, attend)

    def run(tensors: Tensors) -> Result:
        if copied:
            tensors = tensors | {x: tensors[x].clone(memory_format=torch.contiguous_format) for x in copied}
        out, lse = attend(tensors["q"], tensors["k"], tensors["v"], tensors)
        return out.contiguous(), lse.contiguous() if wanted and lse is not None else None

    return run


def mended(call: Call, library: Run, longest: int, top_left: bool) -> Run:
    """Between the kernels of `kernels.portable.mending`."""
    from ...kernels.portable.mending import around

    problem = call.problem
    before, after = (
        program.load() for program in around(problem, usable(problem.q.device), call.lse, longest, top_left)
    )

    def run(tensors: Tensors) -> Result:
        before(tensors)
        out, lse = library(tensors)
        return after(tensors | ({"out": out} if lse is None else {"out": out, "their_lse": lse}))

    return checked(problem, run) if problem.q.device.type == "cpu" else run


def into_out(problem: Problem, run: Run) -> Run:
    """Most libraries allocate their own output."""

    def copying(tensors: Tensors) -> Result:
        out, lse = run(tensors)
        given = tensors["out"]
        return given if out.data_ptr() == given.data_ptr() else given.copy_(out), lse

    return run if "out" in problem.outputs else copying


def _on_its_device(device: torch.device, attend: Attend) -> Attend:
    """Some launch on the current device, and some change it."""
    several = device.type == "cuda" and torch.cuda.device_count() > 1

    def guarded(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        with torch.cuda.device(device):
            return attend(q, k, v, tensors)

    return guarded if several else attend


def _as_packed(call: Call, attend: Attend) -> Attend:
    def flat(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        out, lse = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), tensors)
        return out.unflatten(0, q.shape[:2]), lse

    return attend if call.problem.packed else flat


def _within_band(call: Call, attend: Attend) -> Attend:
    """Gives the library only the call's rows and keys, and makes its `additive` and `slopes`."""
    problem, slopes = call.problem, call.slopes
    rows, keys = (slice(x.start, x.stop) for x in (call.rows, call.keys))
    above, below = rows.start, problem.q.shape[1] - rows.stop
    cut = above or below or len(call.keys) < problem.key_size

    def trimmed(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        if call.pairwise:
            tensors["additive"] = _aligned(additive(problem, tensors, rows, keys), len(call.keys))
        if slopes:
            used = (slice(len(q)), slice(q.shape[2]))[-tensors[slopes].ndim :]
            tensors["slopes"] = tensors[slopes][used].float().contiguous()
        out, lse = attend(q[:, rows], k[:, keys], v[:, keys], tensors) if cut else attend(q, k, v, tensors)
        if above or below:
            out = F.pad(out, (0, 0, 0, 0, above, below))
            lse = None if lse is None else F.pad(lse, (above, below), value=-math.inf)
        return out, lse

    return trimmed if cut or slopes or call.pairwise else attend


def additive(problem: Problem, tensors: Tensors, rows: slice = ALL, keys: slice = ALL) -> Tensor:
    """The bias and the mask as one [batch, head, query, key] tensor, with size 1 where both broadcast."""

    def part(name: str) -> Tensor:
        x = problem.view(tensors, name).transpose(1, 2)
        wanted = zip((ALL, ALL, rows, keys), x.stride(), strict=True)
        return x[tuple(part if stride else slice(1) for part, stride in wanted)]

    bias = part("bias") if "bias" in problem.specs else tensors["q"].new_zeros(())
    return bias.where(part("mask"), -math.inf) if "mask" in problem.specs else bias


def _aligned(x: Tensor, keys: int) -> Tensor:
    if x.shape[3] == keys and x.stride(3) == 1 and Spec.of(x).vectorized:
        return x
    return x.new_empty(*x.shape[:3], ceil_div(keys, 8) * 8)[..., :keys].copy_(x)


def outside_graphs(reason: str, attend: Attend) -> Attend:
    """For a library whose call a CUDA graph would get wrong."""

    def refusing(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{reason}, so a CUDA graph cannot hold this call: use backend='auto'")
        return attend(q, k, v, tensors)

    return refusing
