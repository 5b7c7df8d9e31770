"""Makes sure that a caller's `out` is none of the inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .problem import Tensors


def refuse_input_as_out(arguments: dict[str, Any]) -> None:
    """A compiler's tensors have no addresses, so this is all of `claim_out` that it can check."""
    out = arguments.get("out")
    if out is not None and any(isinstance(x, Tensor) and x is out for name, x in arguments.items() if name != "out"):
        raise ValueError("out is one of the inputs, which are never changed: give it its own tensor")


def claim_out(tensors: Tensors) -> None:
    """Before it is written."""
    out = tensors["out"]
    storage = out.untyped_storage().data_ptr()
    for name, x in tensors.items():
        if name != "out" and x.untyped_storage().data_ptr() == storage and _overlap(x, out):
            shown = name.removeprefix("new_")
            raise ValueError(f"out shares memory with {shown}, and inputs are never changed: give it its own tensor")
    # Autograd cannot see a kernel write, and may have saved the old values.
    torch.autograd.graph.increment_version(out)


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
