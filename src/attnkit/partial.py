"""Merges attention over disjoint sets of keys into attention over all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .checks import FLOATS
from .forward_only import forward_only, traced
from .hardware import hardware
from .kernels.eager.softmax import Running
from .problem import Spec, Tensors

FUSED_PARTS = 8
"""The kernel is compiled for each number of parts, so longer lists go through torch."""


def merge(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Combine `(out, lse)` pairs that the same queries got from different keys.

    Pairs are dense (`[B,S,H,D]` and `[B,H,S]`) or packed (`[T,H,D]` and `[H,T]`). A row with an LSE of
    -inf is the identity. Give `sinks` to one part only. The output has the widest of the parts' dtypes.
    """
    outs, lses = _checked(list(parts))
    return _operator(outs, lses) if traced(outs + lses) else _merge(outs, lses)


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


def _outputs(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    dtype = functools.reduce(torch.promote_types, (out.dtype for out in outs))
    return outs[0].new_empty(outs[0].shape, dtype=dtype), lses[0].new_empty(lses[0].shape)


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _outputs(outs, lses)
    if out.is_cuda and _fused(out, lse, outs, lses):
        return out, lse
    dtype = torch.promote_types(out.dtype, torch.float32)
    states = (Running.finished(x, rows.mT[..., None].to(dtype)) for x, rows in zip(outs, lses, strict=True))
    merged, rows = functools.reduce(Running.join, states).finish()
    return out.copy_(merged), lse.copy_(rows[..., 0].mT)


def _fused(out: Tensor, lse: Tensor, outs: list[Tensor], lses: list[Tensor]) -> bool:
    """Merge in one launch if the kernel can, and say whether it did."""
    if out.numel() == 0 or out.dtype == torch.float64 or len(outs) > FUSED_PARTS:
        return False
    tensors = {"out": out, "lse": lse}
    for i, part in enumerate(zip(outs, lses, strict=True)):
        tensors[f"out{i}"], tensors[f"lse{i}"] = part
    launch = _launch(tuple(map(Spec.of, tensors.values())))
    if launch is not None:
        launch(tensors)
    return launch is not None


@functools.lru_cache(maxsize=256)
def _launch(specs: tuple[Spec, ...]) -> Callable[[Tensors], None] | None:
    target = hardware(specs[0].device)
    if isinstance(target, str):
        return None
    from .kernels.portable.merge import merging_pairs

    launch = merging_pairs(specs, target)
    launch.load(specs[0].device)
    return launch


_operator = torch.library.custom_op("attnkit::merge", _merge, mutates_args=())
_operator.register_fake(_outputs)
forward_only(_operator)
