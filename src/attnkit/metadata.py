"""The rules for offsets and lengths, which only their values can break."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .problem import Problem, Tensors


def check_metadata(problem: Problem, tensors: Tensors) -> None:
    """Raise ValueError on the CPU. Elsewhere assert on the device, so that the host never waits."""
    for name, valid, rule in _rules(problem, tensors):
        if not valid.is_cpu:
            torch._assert_async(valid.all(), f"{name} {rule}")
        elif not valid.all():
            at = int(valid.int().argmin())
            near = tensors[name][max(at - 3, 0) : at + 4].tolist()
            raise ValueError(f"{name} {rule}; got {near} around index {at}")


def _rules(problem: Problem, tensors: Tensors) -> Iterator[tuple[str, Tensor, str]]:
    for x, lens, offsets in (("q", "q_lens", "cu_seqlens_q"), ("k", "kv_lens", "cu_seqlens_k")):
        size = problem.specs[x].shape[1]
        if lens in tensors:
            yield lens, (tensors[lens] >= 0) & (tensors[lens] <= size), f"must lie from 0 to {x}'s length, {size}"
        if offsets in tensors:
            cu = tensors[offsets]
            valid = torch.cat([cu[:1] == 0, cu[1:] >= cu[:-1]]) & (cu <= size)
            yield offsets, valid, f"must start at 0, never fall, and end within {x}'s {size} tokens"
    if problem.packed and problem.key_capacity < problem.k.shape[1]:
        rule = f"must give no sequence more keys than the last axis of the bias or mask, {problem.key_capacity}"
        yield "cu_seqlens_k", tensors["cu_seqlens_k"].diff() <= problem.key_capacity, rule
