"""Merges attention over disjoint sets of keys into attention over all of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .backend.base import Run
from .checks import FLOATS
from .forward_only import forward_only, needs_grad, recording
from .hardware import hardware
from .kernels.eager.softmax import Running
from .problem import Spec

FUSED_PARTS = 10
"""The kernel is compiled for each number of parts, so longer lists go through torch."""


def merge(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Combine `(out, lse)` pairs that the same queries got from different keys.

    Pairs are dense (`[B,S,H,D]` and `[B,H,S]`) or packed (`[T,H,D]` and `[H,T]`). A row with an LSE of
    -inf is the identity. Give `sinks` to one part only. The output has the widest of the parts' dtypes.
    """
    outs, lses = _checked(list(parts))
    traced = recording() or needs_grad(outs + lses)
    return _operator(outs, lses) if traced else _merge(outs, lses)


def _checked(parts: list[tuple[Tensor, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    if not parts:
        raise ValueError("parts must hold at least one (out, lse) pair; got none")
    for i, part in enumerate(parts):
        if not isinstance(part, (tuple, list)) or len(part) != 2 or not all(isinstance(x, Tensor) for x in part):
            raise TypeError(f"parts[{i}] must be an (out, lse) pair of tensors, as return_lse=True gives")
        (out, lse), first = part, parts[0][0]
        if out.ndim not in (3, 4) or out.shape != first.shape:
            raise ValueError(
                f"each out must have one shape, [B,S,H,D] or [T,H,D]; "
                f"got {list(first.shape)} in parts[0] and {list(out.shape)} in parts[{i}]"
            )
        wanted = (*out.shape[:-3], out.shape[-2], out.shape[-3])
        if lse.shape != wanted:
            raise ValueError(f"the lse of parts[{i}] must have shape {list(wanted)}; got {list(lse.shape)}")
        if out.dtype not in FLOATS or lse.dtype != torch.float32:
            raise TypeError(f"parts[{i}] must be a float out and a float32 lse; got {out.dtype} and {lse.dtype}")
        if out.device != first.device or lse.device != first.device:
            raise ValueError(f"all parts must be on {first.device}; parts[{i}] is on {out.device} and {lse.device}")
    return [out for out, _ in parts], [lse for _, lse in parts]


def _widest(outs: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (out.dtype for out in outs))


def _outputs(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=_widest(outs)), lses[0].new_empty(lses[0].shape)


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return merge_into(*_outputs(outs, lses), zip(outs, lses, strict=True))


def merge_into(out: Tensor, lse: Tensor, parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """With no checks. The result may have any dtype and strides."""
    parts = list(parts)
    if not (out.is_cuda and _fused(out, lse, parts)):
        dtype = torch.promote_types(out.dtype, torch.float32)
        states = (Running.finished(x, rows.mT[..., None].to(dtype)) for x, rows in parts)
        merged, rows = functools.reduce(Running.join, states).finish()
        out.copy_(merged), lse.copy_(rows[..., 0].mT)
    return out, lse


def _fused(out: Tensor, lse: Tensor, parts: list[tuple[Tensor, Tensor]]) -> Any:
    """The result from one launch, or None if the kernel cannot give it."""
    tensors = {"out": out, "lse": lse}
    for i, part in enumerate(parts):
        tensors[f"out{i}"], tensors[f"lse{i}"] = part
    run = _plan(tuple(map(Spec.of, tensors.values())))
    return run and run(tensors)


@functools.lru_cache(maxsize=256)
def _plan(specs: tuple[Spec, ...]) -> Run | None:
    out, target = specs[0], hardware(specs[0].device)
    if isinstance(target, str) or 0 in out.shape or out.dtype == torch.float64 or len(specs) > 2 + 2 * FUSED_PARTS:
        return None
    from .kernels.merge import merging_pairs

    return merging_pairs(specs, target).load()


_operator = torch.library.custom_op("attnkit::merge", _merge, mutates_args=())
_operator.register_fake(_outputs)
forward_only(_operator)
