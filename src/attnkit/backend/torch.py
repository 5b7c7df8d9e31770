"""Torch's own operations: the fused CPU kernel where it is right, and blocks of scores elsewhere."""

from __future__ import annotations

import functools
import math

import torch

from ..checks import FLOATS, MAX_DIM
from ..kernels.eager import pages, spans
from ..kernels.eager.blocks import attend, flash, fusable
from ..problem import Problem, Result, Tensors
from .base import Backend, Run, checked, too_long
from .passes import eager_passes, with_passes


class Torch(Backend):
    name = "torch"
    summary = "torch operations, for the CPU and any other device"
    dtypes = FLOATS
    max_dim = MAX_DIM
    ran_on = "CPU, H100"

    def missing(self, device: torch.device) -> str | None:
        return None

    def rejects(self, problem: Problem) -> str | None:
        if problem.invariant and not spans.on_host(problem):
            return "is batch invariant only on the CPU: elsewhere torch picks its kernels by the batch's shape"
        return super().rejects(problem)

    def defers(self, problem: Problem) -> str | None:
        """What is too large for the GPU kernels would take it hours."""
        return too_long(problem) if problem.q.device.type == "cuda" and not problem.empty else None

    def plan(self, problem: Problem) -> Run:
        q_size, k_size = problem.q.shape[1], problem.k.shape[1]
        low, high = problem.band(q_size, k_size)
        bare = problem.uniform and not (problem.invariant or problem.specs.keys() & {"bias", "mask", "sinks"})
        if bare and not problem.hooks.scoring and fusable(problem) and spans.at_most_causal(low, high, q_size, k_size):
            return functools.partial(_whole, problem, high < k_size)
        return checked(problem, functools.partial(_blockwise, problem))


def plan_empty(problem: Problem) -> Run:
    """For a problem with no score to compute."""
    if problem.sequences == 0 or 0 in problem.q.shape:
        return checked(problem, functools.partial(keyless, problem))
    return checked(problem, with_passes(problem, lambda inner: functools.partial(keyless, inner), eager_passes))


def keyless(problem: Problem, tensors: Tensors) -> Result:
    """The result if no row saw any key."""
    out, lse = problem.allocate(tensors)
    out.zero_()
    if lse is not None and "sinks" in tensors:
        lse.copy_(tensors["sinks"][:, None])
    elif lse is not None:
        lse.fill_(-math.inf)
    return out, lse


def _whole(problem: Problem, causal: bool, tensors: Tensors) -> Result:
    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    out, lse = flash(q, k, v, causal, problem.scale)
    out = tensors["out"].copy_(out.transpose(1, 2)) if "out" in tensors else out.transpose(1, 2).contiguous()
    return out, lse.to(problem.specs["lse"].dtype).contiguous() if "lse" in problem.specs else None


def _blockwise(problem: Problem, tensors: Tensors) -> Result:
    result = keyless(problem, tensors)
    outputs = [problem.view(tensors, name) for name in ("out", "lse") if name in problem.specs]
    with torch.autocast("cuda" if tensors["q"].is_cuda else "cpu", enabled=False):
        if problem.paged and pages.listed(problem):
            pages.attend_listed(problem, tensors, outputs)
            return result
        for span in (pages.requests if problem.paged else spans.spans)(problem, tensors):
            for rows, *values in attend(span, problem, tensors.get("sinks")):
                for output, value in zip(outputs, values, strict=False):
                    span.store(output, rows, value)
    return result
