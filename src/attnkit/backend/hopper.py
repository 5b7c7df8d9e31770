"""The Gluon kernel for H100, H200 and their kin."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..hardware import hardware, usable
from ..kernels.hopper.config import LEAST_ROWS, MAX_DIM, PERMUTES_V, configure, lists_too_large, unreachable
from ..kernels.paged.rates import PREFILL_RATE, WIDE_RATE
from ..problem import Problem
from .base import Run, too_long
from .compiled import Compiled

if TYPE_CHECKING:
    from ..kernels.paged.kernel import Engines

MIN_FILL = 0.7
LEAST_FLOPS = 2e9
"""A smaller call is over in the few microseconds that the warps take to start and drain."""
FEW_KEYS = 130
"""For a query of a narrow head. The ends of so short a walk take longer than its steps."""


class Hopper(Compiled):
    name = "hopper"
    summary = "Gluon kernel for NVIDIA Hopper (sm90)"
    dtypes = (torch.bfloat16, torch.float16)
    max_dim = MAX_DIM
    permutes = PERMUTES_V

    def missing(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return f"needs a Hopper GPU, and the tensors are on {device}"
        target = hardware(device)
        if isinstance(target, str):
            return target
        return None if target.arch == 90 else f"needs a Hopper GPU (arch 90), and {device} has arch {target.arch}"

    def rejects(self, problem: Problem) -> str | None:
        if reason := super().rejects(problem) or too_long(problem):
            return reason
        for name in ("q", "k", "v", "out"):
            spec = problem.specs[name]
            if not (problem.empty or problem.paged) and (need := unreachable(spec)):
                return f"copies with TMA, which needs {need}; {name} has dim {spec.shape[3]} and strides {spec.strides}"
        if not problem.paged and lists_too_large(problem):
            return "lists the tiles that a mask hook leaves, and here those lists would take more memory than q"
        return None

    def defers(self, problem: Problem) -> str | None:
        if problem.invariant:
            return None
        if problem.paged:
            # Its prefill kernel is one more launch, and does not split keys as the portable one for wide jobs does.
            tiles = problem.q.shape[1] * problem.q.shape[2] / LEAST_ROWS
            idle = tiles * PREFILL_RATE < usable(problem.q.device).processors * WIDE_RATE
            prefills = "cu_seqlens_q" in problem.specs and not problem.latent
            return "the step has too few tokens to repay its prefill kernel" if prefills and idle else None
        q_len, _ = problem.mean_lengths
        rows = LEAST_ROWS if problem.packed or q_len <= MIN_FILL * LEAST_ROWS else configure(problem).rows
        if q_len <= MIN_FILL * rows:
            return f"{q_len:.0f} queries a sequence would leave much of each {rows}-row tile empty"
        tiles = problem.sequences * problem.q.shape[2] * -(-q_len // rows)
        if 2 * tiles <= usable(problem.q.device).processors:
            return f"{tiles:.0f} of its tiles would leave most of the GPU idle, and it does not split keys"
        # Padding is taken to be half of each sequence. In a packed batch the longer ones have most of the work.
        share = 0.5 if "q_lens" in problem.specs else 1.3 if problem.packed else 1
        keys = problem.keys_seen
        keys *= 1 if keys == problem.left + problem.right + 1 else share
        if keys <= FEW_KEYS and problem.q.shape[3] <= 64:
            return f"a query sees about {keys:.0f} keys, too few to repay starting a tile"
        # The portable kernel reads such a bias or mask an element at a time.
        slower = 4 if problem.pairwise_vectorized and not problem.pairwise_aligned else 1
        if slower * problem.flops * share * keys < LEAST_FLOPS * problem.keys_seen:
            return "the call is too small to repay starting its warps"
        return None

    def lacks(self, problem: Problem, precision: str) -> str | None:
        hooks = problem.hooks
        plain = not (problem.softcap or problem.pairwise or hooks.score) and hooks.softmax and problem.scale > 1e-30
        if precision == "fp8" and not plain:
            return "hopper makes FP8 weights straight from q·k, so it takes only a positive scale, masks and sinks"
        if precision == "int8" and problem.q.shape[3] <= 64:
            return "at head dims up to 64 the softmax sets hopper's speed, so INT8 alone gains nothing"
        return None

    def skips(self, problem: Problem) -> bool:
        return configure(problem).skips

    def plan(self, problem: Problem) -> Run:
        from ..kernels.hopper.kernel import program

        return self.plan_paged(problem) if problem.paged else program(problem, usable(problem.q.device)).load()

    def engines(self, problem: Problem) -> Engines:
        from ..kernels.hopper.paged import engines

        return engines(problem, usable(problem.q.device))
