"""What a model expects of any attention function, because SDPA does it."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from ..arguments import check_flag, check_precision, wrong_sparsity
from ..registry import find
from ..shortcuts import Arguments, Finish, dispatch_as
from ..sparsity import Blocks, Predicted

WORTH_A_COPY = 1 << 22
"""Scores from which a bias or mask that would be read element by element is first copied into aligned rows."""


class Settings(TypedDict, total=False):
    """The options that say how attention is computed. What is computed is the model's to say."""

    precision: Literal["exact", "int8", "fp8"] | None
    sparsity: Blocks | Predicted | None
    """For calls with as many queries as keys. Cross-attention and decoding stay dense."""
    backend: str
    batch_invariant: bool


def checked(settings: Settings) -> dict[str, Any]:
    """Now, rather than in the middle of a model."""
    given: dict[str, Any] = {name: x for name, x in settings.items() if x is not None}
    if unknown := [name for name in given if name not in Settings.__annotations__]:
        raise TypeError(f"unknown setting {unknown[0]!r}. The settings are: {', '.join(Settings.__annotations__)}")
    check_precision(given), check_flag(given, "batch_invariant"), find(given.get("backend", "auto"))
    if "sparsity" in given and not isinstance(given["sparsity"], (Blocks, Predicted)):
        raise wrong_sparsity(given["sparsity"])
    return given


def autocast_type(x: Any) -> torch.dtype | None:
    enabled = torch._C._is_any_autocast_enabled() and isinstance(x, Tensor) and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if enabled else None


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    if (dtype := autocast_type(tensors[0])) is None:
        return tensors
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)


def mask_option(mask: Tensor | None) -> dict[str, Any]:
    if mask is None:
        return {}
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"the mask must be a bool or float tensor; got {getattr(mask, 'dtype', type(mask).__name__)}")
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def adapted(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors whose tokens lie along that axis, as SDPA would take them. Changes `options` to suit."""
    q, k, v = autocast(q, k, v)
    shape, kv_shape = q.shape, k.shape
    batch, kv_batch, q_len, kv_len = shape[0], kv_shape[0], shape[axis], kv_shape[axis]
    if batch != kv_batch and 1 in (batch, kv_batch):
        batch *= kv_batch
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    if q_len != kv_len:
        options.pop("sparsity", None)
    for name in ("bias", "mask"):
        if name in options and q.is_cuda and q_len > 64 and batch * shape[1] * shape[2] * kv_len >= WORTH_A_COPY:
            options[name] = _aligned(options[name])
    return q, k, v


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """From `[batch, heads, seq, dim]` tensors to a `[batch, seq, heads, dim]` one."""
    return dispatch_as(heads_first, {"q": q, "k": k, "v": v, **options}, (autocast_type(q),))


def heads_first(given: Arguments, _: torch.dtype | None) -> tuple[Arguments, Finish]:
    """Its constant is the `autocast_type`."""
    arguments = dict(given)
    tensors = adapted(given["q"], given["k"], given["v"], arguments, 2)
    arguments["q"], arguments["k"], arguments["v"] = (x.transpose(1, 2) for x in tensors)
    return arguments, lambda out, lse: (out, lse)


def _aligned(x: Tensor) -> Tensor:
    """T5's bias has its heads last, and most lengths leave a contiguous one's rows off 16 bytes."""
    # What was only expanded is not copied out.
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    *rows, keys = x.shape or (1,)
    steps = [stride for stride, size in zip(x.stride(), rows, strict=False) if size > 1]
    pads_keys = x.dtype == torch.bool and all(size == 1 for size in rows[-2:])
    if keys == 1 or pads_keys or (x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps)):
        return x
    return x.new_empty(*rows, keys + -keys % 16)[..., :keys].copy_(x)
