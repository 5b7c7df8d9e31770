"""The portable Triton kernel."""

from __future__ import annotations

import torch

from ..checks import MAX_DIM
from ..hardware import hardware, usable
from ..problem import FP8, Problem
from .base import Run, checked, too_long
from .compiled import Compiled


class Triton(Compiled):
    name = "triton"
    summary = "portable Triton kernel for NVIDIA (sm80 and later) and AMD GPUs"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    max_dim = MAX_DIM

    def missing(self, device: torch.device) -> str | None:
        target = hardware(device)
        return target if isinstance(target, str) else None

    def rejects(self, problem: Problem) -> str | None:
        if reason := super().rejects(problem) or too_long(problem):
            return reason
        if problem.q.device.type == "cpu" and problem.q.dtype == torch.bfloat16:
            return "Triton's interpreter cannot multiply bfloat16"
        if problem.k.dtype in FP8 and problem.q.dtype == torch.float32:
            return "takes an FP8 cache with 16-bit queries, and q is torch.float32"
        return None

    def defers(self, problem: Problem) -> str | None:
        return "on the CPU it runs in Triton's interpreter" if problem.q.device.type == "cpu" else None

    def lacks(self, problem: Problem, precision: str) -> str | None:
        if precision == "fp8" and not usable(problem.q.device).has_fp8:
            return "this card has no product of float8_e4m3fn"
        return "FP8 weights need a softmax" if precision == "fp8" and not problem.hooks.softmax else None

    def gains_nothing(self, problem: Problem, precision: str) -> str | None:
        slow = "on sm90 its 8-bit kernels are no faster" if usable(problem.q.device).arch == 90 else None
        return super().gains_nothing(problem, precision) or slow

    def skips(self, problem: Problem) -> bool:
        return usable(problem.q.device).branches

    def plan(self, problem: Problem) -> Run:
        from ..kernels.portable.growing import loaded

        run = self.plan_paged(problem) if problem.paged else loaded(problem, usable(problem.q.device))
        return checked(problem, run) if problem.q.device.type == "cpu" else run
