"""Sparse attention: blocks that you give, blocks that are predicted, and tools for choosing a prediction's settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .api import attention
from .backend.passes import between
from .backend.prediction import Choice, choose
from .checks import check_names
from .problem import Tensors
from .selection import backend_of, look_up, problem_of
from .sparsity import Blocks, Predicted
from .variant import Variant

__all__ = ["Blocks", "Predicted", "calibrate", "kept", "predict"]

HALVINGS = 7


@functools.lru_cache(maxsize=64)
def _preview(key: tuple[Any, ...]) -> Callable[[Tensors], Choice]:
    """A call's prediction, without its attention."""
    problem = problem_of(key)
    if problem.prediction is None:
        raise ValueError(f"this call is not predicted, but runs {problem.notes[0]}")
    backend, inner = backend_of(problem), between(problem)
    before, pool = backend.passes(problem).before if problem.transformed else None, backend.pooling(inner)

    def run(tensors: Tensors) -> Choice:
        if before:
            before(tensors)
            tensors |= {name: tensors[f"new_{name}"] for name in problem.transformed}
        pool(tensors)
        return choose(inner, tensors)

    return run


@torch._disable_dynamo
@torch.no_grad()
def _choice(q: Tensor, k: Tensor, sparsity: Predicted, options: dict[str, Any]) -> Choice:
    if not isinstance(sparsity, Predicted):
        raise TypeError(f"sparsity must be an attnkit.sparse.Predicted; got {type(sparsity).__name__}")
    check_names(options.keys() - {"q_lens", "kv_lens"})
    if isinstance(variant := options.get("variant"), Variant):
        # k stands in for v, whose dim the output hook may depend on.
        options = {**options, "variant": replace(variant, output=None)}
    run, tensors = look_up(_preview, {**options, "q": q, "k": k, "v": k, "sparsity": replace(sparsity, always=True)})
    return run(tensors)


def predict(q: Tensor, k: Tensor, sparsity: Predicted, **options: Any) -> Blocks:
    """The blocks that `attention` keeps with these options, if it predicts."""
    return Blocks(_choice(q, k, sparsity, options).kept, sparsity.block_size)


def kept(q: Tensor, k: Tensor, sparsity: Predicted, **options: Any) -> Tensor:
    """Their share of the visible blocks, as `[batch, heads]`."""
    choice = _choice(q, k, sparsity, options)
    return choice.kept.sum((2, 3)) / choice.visible.sum((2, 3)).clamp(min=1)


@torch.no_grad()
def calibrate(
    q: Tensor, k: Tensor, v: Tensor, error: float = 0.05, like: Predicted | None = None, **options: Any
) -> Predicted:
    """Settings that keep each head's ‖out - exact‖ / ‖exact‖ within `error` on every sequence of these samples.

    Args:
        like: The settings to start from. Each head gets the least `share`, or `mass`, that is enough. One that the
            error of `precision` alone puts out of reach keeps all its blocks.
        options: Those of `attention`.
    """
    like = Predicted() if like is None else like
    if not isinstance(like, Predicted) or options.keys() & {"sparsity", "out", "return_lse"}:
        raise TypeError("calibrate takes a Predicted as like=, and has no sparsity, out or return_lse")
    if not 0 < error < 1:
        raise ValueError(f"error must lie between 0 and 1; got {error}")
    predict(q, k, like, **options)  # It raises if these options allow no prediction.

    def settings(amounts: Tensor) -> Predicted:
        return replace(like, share=amounts) if like.mass is None else replace(like, mass=amounts)

    exact = attention(q, k, v, **{**options, "precision": "exact"}).float()
    allowed = error * exact.norm(dim=(1, 3))
    enough = exact.new_ones(q.shape[2])
    for halving in range(1, HALVINGS + 1):
        tried = enough - 2**-halving
        out = attention(q, k, v, sparsity=replace(settings(tried), always=True), **options)
        enough = tried.where(((out - exact).norm(dim=(1, 3)) <= allowed).all(0), enough)
    return settings(enough)
