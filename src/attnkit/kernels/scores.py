"""From q·k to a score: scale, softcap, bias, the score hook and masks, in that order."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..hardware import Hardware
from ..problem import Problem
from .addressing import View, element, items_of, row_of, vector, view
from .hooks.code import Stages
from .hooks.maths import tanh
from .hooks.writer import approximates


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
    """With `v_scale`, an FP8 cache's, for each KV head. A key hook has applied it already."""
    v_scale: Any
    approximate: Any
    """Not None if NVIDIA's approximate instructions are there and are precise enough. Its tanh is good to 2^-11."""
    stages: Any
    """The arguments of a variant's functions."""


def pairwise_views(problem: Problem) -> dict[str, View | None]:
    given, aligned = problem.pairwise, problem.pairwise_aligned
    return {name: view(name, given.get(name), hinted=aligned) for name in ("bias", "mask")}


def scoring(problem: Problem, target: Hardware, stages: Stages) -> Scoring:
    hooks = problem.hooks
    factor = (problem.softcap or problem.scale) * hooks.gain
    # Only a positive factor leaves the largest score, and -inf, where they are.
    deferred = factor > 1e-30 and "bias" not in problem.specs and hooks.score is None and hooks.softmax
    return Scoring(
        unit=factor if deferred else hooks.unit,
        cap_gain=problem.scale / problem.softcap if problem.softcap else None,
        gain=None if deferred else factor,
        **pairwise_views(problem),
        sinks=vector(problem.specs, "sinks"),
        k_scale=vector(problem.specs, "k_scale") if hooks.key is None else None,
        v_scale=vector(problem.specs, "v_scale"),
        approximate=1 if approximates(problem, target) else None,
        stages=stages,
    )


@triton.jit
def key_scale(how: Scoring, kv_head: tl.tensor) -> tl.tensor:
    """It joins the first factor that a score meets, where it costs nothing."""
    return 1.0 if how.k_scale is None else element(how.k_scale, kv_head)


@triton.jit
def unit_of(how: Scoring, k_scale: tl.tensor) -> tl.tensor:
    return how.unit * k_scale if how.cap_gain is None and how.gain is None else how.unit


@triton.jit
def rescaled(s: tl.tensor, how: Scoring, k_scale: tl.tensor = 1.0) -> tl.tensor:
    """The steps that need no position."""
    if how.cap_gain is not None:
        s = tanh(s * (how.cap_gain * k_scale), how.approximate is not None)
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
def row_values(how: Scoring, place: tl.tuple, code: tl.constexpr) -> Any:
    """What the score hook works out for each row, if there is one."""
    if code.score is None:
        return 0
    else:
        return code.score_rows(how.stages.score_rows, place)


@triton.jit
def gather(how: Scoring, rows: tl.tuple, key: tl.tensor, code: tl.constexpr) -> tl.tuple:
    """What it reads from tables for these keys."""
    if code.gather is None:
        return (tl.cast(0, tl.int32),)
    else:
        return code.gather(how.stages.gather, rows, key)


@triton.jit
def score(
    s: tl.tensor,
    how: Scoring,
    bias: tl.tensor,
    mask: tl.tensor,
    hook: tl.tuple,
    code: tl.constexpr,
    k_scale: tl.tensor = 1.0,
) -> tl.tensor:
    """`hook` has the results of `row_values` and `gather`, and the keys' positions."""
    s = rescaled(s, how, k_scale)
    if how.bias is not None:
        s += bias.to(tl.float32)
    if code.score is not None:
        s = code.score(how.stages.score, hook[0], hook[1], hook[2], s)
    if how.mask is not None:
        s = tl.where(mask != 0, s, code.hidden)
    return s
