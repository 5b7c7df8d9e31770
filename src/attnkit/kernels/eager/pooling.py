"""The means of blocks of tokens, for a sparse prediction."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ...problem import Problem, Spec, Tensors
from .hooks import places


def pool(problem: Problem, pools: dict[str, Spec], tensors: Tensors) -> None:
    assert problem.block_size is not None
    for name, spec in pools.items():
        keys = name != "q"
        real, size = places(problem, tensors, keys).real, problem.block_size[keys]
        if keys and problem.pads_keys:
            real = real & problem.view(tensors, "mask")[:, 0, 0]
        pooled = tensors[f"pooled_{name}"] = real.new_empty(spec.shape, dtype=spec.dtype)
        for head, x in enumerate(problem.view(tensors, name).unbind(2)):
            x = x.float().where(real[..., None], 0)
            x = torch.cat([x, x.square().sum(2, True), real[..., None]], 2)
            sums = F.pad(x, (0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size)).sum(2)
            sums[..., :-1] /= sums[..., -1:].clamp(min=1)
            pooled[:, head] = sums
