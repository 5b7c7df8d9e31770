"""Runs a call: directly when eager, and as a custom operator when a compiler or autograd is watching."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backend.base import Run
from .checks import check_flag
from .forward_only import forward_only, needs_grad, recording
from .problem import Result, Tensors
from .selection import look_up, plan

_TENSORS = (
    *("q", "k", "v", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "sinks", "bias", "mask"),
    *("page_table", "draft_mask", "k_scale", "v_scale", "plan", "q_offset"),
)


def dispatch(arguments: dict[str, Any]) -> Tensor | tuple[Tensor, Tensor]:
    if recording():
        # The operator checks the rest when it runs, but its schema would convert these.
        for name in ("causal", "batch_invariant", "return_lse"):
            check_flag(arguments, name)
        out, lse = _through_operator(arguments)
    else:
        run, tensors = _planned(arguments)
        out, lse = _through_operator(arguments) if needs_grad(tensors.values()) else run(tensors)
    return out if lse is None else (out, lse)


def _planned(arguments: dict[str, Any]) -> tuple[Run, Tensors]:
    run, tensors = look_up(plan, arguments)
    if "out" in tensors:
        _check_apart(tensors)
        # Autograd cannot see a kernel write, and may have saved the old values.
        torch.autograd.graph.increment_version(tensors["out"])
    return run, tensors


def _check_apart(tensors: Tensors) -> None:
    out = tensors["out"]
    storage = out.untyped_storage().data_ptr()
    for name, x in tensors.items():
        if name != "out" and x.untyped_storage().data_ptr() == storage and _overlap(x, out):
            raise ValueError(f"out shares memory with {name}, and inputs are never changed: give it its own tensor")


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Views of one buffer are apart if their bytes are, either outright or within every period of some stride."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    steps = [[(stride * x.itemsize, size) for stride, size in zip(x.stride(), x.shape, strict=True)] for x in (a, b)]
    for period in {1 << 62, *(stride for stride, _ in steps[0] if stride)}:
        a_reach, b_reach = (
            x.itemsize + sum(stride % period * (size - 1) for stride, size in axes)
            for x, axes in zip((a, b), steps, strict=True)
        )
        if a_reach <= (b.data_ptr() - a.data_ptr()) % period <= period - b_reach:
            return False
    return True


def _through_operator(arguments: dict[str, Any]) -> Result:
    get = arguments.get
    offset, return_lse, given = get("q_offset"), bool(get("return_lse")), get("out")
    shared_offset = None if isinstance(offset, Tensor) else offset
    window = get("window")
    out, lse = _attention(
        *(get(name) for name in _TENSORS[:-1]),
        offset if isinstance(offset, Tensor) else None,
        shared_offset,
        None if window is None else [-1 if side is None else side for side in window],
        get("scale"),
        get("softcap"),
        bool(get("causal")),
        bool(get("batch_invariant")),
        get("plan_terms"),
        return_lse,
        "auto" if get("backend") is None else get("backend"),
    )
    if given is not None:
        if given.shape != out.shape or given.dtype != out.dtype or given.device != out.device:
            raise ValueError("out must have the output's shape, and q's dtype and device")
        if any(given is get(name) for name in _TENSORS):
            raise ValueError("out is one of the inputs, which are never changed: give it its own tensor")
        out = given.copy_(out)
    return out, lse if return_lse else None


@torch.library.custom_op("attnkit::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lens: Tensor | None,
    kv_lens: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    draft_mask: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    plan: Tensor | None,
    q_offsets: Tensor | None,
    q_offset: int | None,
    window: list[int] | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    batch_invariant: bool,
    plan_terms: str | None,
    return_lse: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    arguments = dict(locals())
    if arguments.pop("q_offsets") is not None:
        arguments["q_offset"] = q_offsets
    run, tensors = _planned(arguments)
    with torch.no_grad():
        out, lse = run(tensors)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


@_attention.register_fake
def _shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return_lse = rest[-2]
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if return_lse else (0,)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


forward_only(_attention)
