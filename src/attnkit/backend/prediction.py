"""Chooses sparse blocks from the means of q's and k's blocks. Only the pooling is left to a back end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hooks.lowering import with_blocks
from ..metadata import Requests
from ..problem import Prediction, Problem, Result, Spec, Tensors
from .passes import Pass, with_lse

MAX_DIM = 256
LEAST_FLOPS = 8e11
"""On a GPU, about a millisecond's worth. Predicting takes the host a quarter of that."""
LEAST_BLOCKS = 8
"""In a row. With fewer, most of them are always kept."""
HELD = 1 << 24
"""Scores of blocks that are held at once."""


class Choice(NamedTuple):
    kept: Tensor
    visible: Tensor
    """Both broadcast to [batch, head, q block, k block]."""


def obstacle(problem: Problem, settings: Prediction) -> str | None:
    """Why all blocks are kept."""
    if problem.packed:
        return "only a dense batch's blocks are predicted"
    if problem.hooks.scoring or problem.pairwise:
        return "a prediction cannot see a bias, a score or mask hook, or a mask that does more than pad keys"
    if problem.invariant:
        return "a prediction is not batch invariant"
    if max(problem.q.shape[3], problem.v.shape[3]) > MAX_DIM or problem.empty:
        return f"only calls that are not empty, with head dims up to {MAX_DIM}, are predicted"
    few = problem.key_size < LEAST_BLOCKS * block_size(problem)[1]
    if not settings.always and (few or (problem.q.device.type != "cpu" and problem.flops < LEAST_FLOPS)):
        return "the call is too small to repay a prediction"
    return None


def block_size(problem: Problem) -> tuple[int, int]:
    assert problem.block_size is not None
    return problem.block_size


def settled(problem: Problem) -> Problem:
    """With the blocks that its prediction will make, or with a note on why it makes none."""
    if problem.prediction is None:
        return problem
    if reason := obstacle(problem, problem.prediction):
        return replace(problem, prediction=None, block_size=None, notes=(*problem.notes, f"dense: {reason}"))
    q, k, *_ = pools(problem).values()
    blocks = Spec.new((*q.shape[:3], k.shape[2]), torch.bool, q.device).arranged(0, 1, 2, 3)
    hooks = with_blocks(problem.hooks, blocks.shape, block_size(problem))
    return replace(problem, specs=problem.specs | {"blocks": blocks}, hooks=hooks)


def pools(problem: Problem) -> dict[str, Spec]:
    """What a back end adds as `pooled_q` and so on: [batch, head, block, item]. The items are the mean of the block's
    real tokens, their mean square length, and their count."""
    rows, keys = block_size(problem)
    sizes = {"q": rows, "k": keys} | ({"v": keys} if problem.prediction and problem.prediction.stand_in else {})
    return {
        name: Spec.new((x.shape[0], x.shape[2], -(-x.shape[1] // size), x.shape[3] + 2), torch.float32, x.device)
        for name, size in sizes.items()
        if (x := problem.specs[name])
    }


def _by_position(problem: Problem, tensors: Tensors, settings: Prediction) -> tuple[Tensor, Tensor]:
    """The blocks that are visible, and those that are always kept, for all heads."""
    (rows, keys), (q_count, k_count) = block_size(problem), (tensors[f"pooled_{x}"][:, :1, :, -1] for x in "qk")
    q_count, k_count = q_count[..., None].long(), k_count[:, :, None]
    first_row = torch.arange(0, problem.q.shape[1], rows, device=q_count.device)[:, None]
    if problem.has_lengths:
        first_row = first_row + Requests.of(problem, tensors).offset.view(-1, 1, 1, 1)
    elif offset := problem.offset(problem.q.shape[1], problem.key_size):
        first_row += offset
    first_key = torch.arange(0, problem.key_size, keys, device=q_count.device)
    # The least and greatest distance from a query to a key.
    most = first_key + (keys - 1) - first_row
    least = most - (q_count + (keys - 2))
    visible = (q_count > 0) & (k_count > 0)
    forced = (least <= keys) & (most >= -keys)
    if problem.banded:
        visible = visible & (least <= problem.right) & (most >= -problem.left)
        forced |= (most > problem.right) | (least < -problem.left)
    # The first keys often draw much of the weight, which their block's mean does not show.
    forced |= (k_count > 0).cumsum(3) == 1
    if settings.stand_in:
        forced |= k_count < keys
    if settings.keep_from < settings.keep_to:
        for first, size in ((first_row, rows), (first_key, keys)):
            forced |= (first < settings.keep_to) & (first + size > settings.keep_from)
    return visible, forced


def _unlike(pooled: Tensor, similarity: float, centred: bool) -> Tensor:
    """Whether each block's mean holds less than that share of its tokens' square length."""
    mean, square, count = pooled[..., :-2], pooled[..., -2], pooled[..., -1:]
    spread = square - mean.square().sum(3)
    if centred:
        mean = mean - (mean * count).sum(2, True) / count.sum(2, True)
    return mean.square().sum(3) * (1 - similarity) < spread * similarity


def choose(problem: Problem, tensors: Tensors) -> Choice:
    settings, q, k = problem.prediction, tensors["pooled_q"], tensors["pooled_k"]
    assert settings is not None
    visible, forced = _by_position(problem, tensors, settings)
    k = k.repeat_interleave(problem.group, 1) if problem.group > 1 else k
    if settings.similarity:
        unlike = _unlike(q, settings.similarity, False)[..., None] | _unlike(k, settings.similarity, True)[:, :, None]
        forced = forced | unlike
    amount: Any = tensors["share or mass"].view(-1, 1, 1) if "share or mass" in tensors else settings.amount
    kept = visible.new_empty(problem.specs["blocks"].shape)
    step = max(HELD // kept[:, :, 0].numel(), 1)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        for own, seen, sure, out in zip(*(x.split(step, 2) for x in (q, visible, forced, kept)), strict=True):
            s = (own[..., :-2] * problem.scale) @ k[..., :-2].mT
            s = (s / problem.softcap).tanh() * problem.softcap if problem.softcap else s
            rank = s.masked_fill(sure, math.inf).nan_to_num_(math.inf, math.inf).where(seen, -math.inf)
            ranked, order = rank.sort(3, descending=True)
            if settings.by_mass:
                weights = (s + k[:, :, None, :, -1].log()).where(seen, -math.inf).softmax(3)
                # Summed from the lightest, so that a mass of 1 leaves nothing out.
                last = (~(weights.gather(3, order).flip(3).cumsum(3) < 1 - amount)).sum(3, True) - 1
            else:
                last = (seen.sum(3, True) * amount).ceil_().long() - 1
            torch.logical_and(
                rank >= ranked.gather(3, last.clamp_(0, s.shape[3] - 1).expand(*s.shape[:3], 1)), seen, out=out
            )
    return Choice(kept, visible)


def with_prediction(
    problem: Problem,
    plan: Callable[[Problem], Callable[[Tensors], Result]],
    pooling: Callable[[Problem], Pass],
    stand_in: Callable[[Problem, Tensors, Tensor, Result], Result],
) -> Callable[[Tensors], Result]:
    if problem.prediction is None:
        return plan(problem)
    stands_in = problem.prediction.stand_in
    attend, pool = plan(with_lse(problem, stands_in)), pooling(problem)

    def run(tensors: Tensors) -> Result:
        pool(tensors)
        tensors["blocks"], visible = choose(problem, tensors)
        result = attend(tensors)
        return stand_in(problem, tensors, visible ^ tensors["blocks"], result) if stands_in else result

    return run
