"""From q·k to a score: scale, softcap, bias and mask, in that order."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..hardware import Hardware
from ..problem import Problem
from .addressing import View, element, items_of, row_of, vector, view


class Scoring(NamedTuple):
    """Steps that a call does not need are None, and are not compiled."""

    unit: Any
    """A true score is `unit` times what `score` returns: the softmax multiplies anyway, so that is free."""
    cap_gain: Any
    """scale / softcap."""
    gain: Any
    """The factor that could not be left to `unit`."""
    bias: Any
    mask: Any
    sinks: Any
    k_scale: Any
    """With `v_scale`, an FP8 cache's, for each KV head."""
    v_scale: Any
    hardware_tanh: Any
    """Not None if the approximate instruction, good to 2^-11, is there and is precise enough."""


def scoring(problem: Problem, target: Hardware) -> Scoring:
    factor = problem.softcap or problem.scale
    # Only a positive factor leaves the largest score, and -inf, where they are.
    deferred = factor > 1e-30 and "bias" not in problem.specs
    return Scoring(
        unit=factor if deferred else 1.0,
        cap_gain=problem.scale / problem.softcap if problem.softcap else None,
        gain=None if deferred else factor,
        bias=view("bias", problem.pairwise.get("bias"), hinted=problem.pairwise_aligned),
        mask=view("mask", problem.pairwise.get("mask"), hinted=problem.pairwise_aligned),
        sinks=vector(problem.specs, "sinks"),
        k_scale=vector(problem.specs, "k_scale"),
        v_scale=vector(problem.specs, "v_scale"),
        hardware_tanh=1 if target.vendor == "cuda" and problem.q.dtype != torch.float32 else None,
    )


@triton.jit
def key_scale(how: Scoring, kv_head: tl.tensor) -> tl.tensor:
    """It joins the first factor that a score meets, where it costs nothing."""
    return 1.0 if how.k_scale is None else element(how.k_scale, kv_head)


@triton.jit
def unit_of(how: Scoring, k_scale: tl.tensor) -> tl.tensor:
    return how.unit * k_scale if how.cap_gain is None and how.gain is None else how.unit


@triton.jit
def tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # The closed form cancels near 0, where a large cap puts every score.
        y = x * x
        series = x + x * y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
        return tl.where(y < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def rescaled(s: tl.tensor, how: Scoring, k_scale: tl.tensor = 1.0) -> tl.tensor:
    """The steps that need no position."""
    if how.cap_gain is not None:
        s = tanh(s * (how.cap_gain * k_scale), how.hardware_tanh is not None)
    if how.gain is not None:
        s *= how.gain * (k_scale if how.cap_gain is None else 1.0)
    return s


@triton.jit
def pairwise(x: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, key: tl.tensor, real: tl.tensor) -> Any:
    """A tile of a bias or mask, if there is one. Only `real` pairs are read."""
    if x is None:
        return 0
    else:
        return tl.load(items_of(x, row_of(x, batch, token, head), key), real, 0)


@triton.jit
def score(s: tl.tensor, how: Scoring, bias: tl.tensor, mask: tl.tensor, k_scale: tl.tensor = 1.0) -> tl.tensor:
    s = rescaled(s, how, k_scale)
    if how.bias is not None:
        s += bias.to(tl.float32)
    if how.mask is not None:
        s = tl.where(mask != 0, s, float("-inf"))
    return s
