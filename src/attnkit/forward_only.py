"""Inputs may require grad, but `backward()` raises rather than give wrong gradients."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_requires_grad = attrgetter("requires_grad")


def recording() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is at work. None of them can see a kernel launch."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def needs_grad(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd must see the call. An operator costs too much to go through otherwise."""
    return torch.is_grad_enabled() and any(map(_requires_grad, tensors))


@torch.library.custom_op("attnkit::no_backward", mutates_args=())
def _no_backward(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, so that torch.compile can trace the backward pass and only running it raises."""
    raise RuntimeError(
        "attnkit is forward only and has no gradients. Detach its result, or train with "
        "torch.nn.functional.scaled_dot_product_attention"
    )


@_no_backward.register_fake
def _shape(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


class _Ended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Tensor:
        return _no_backward(grad, [], grad.dtype)


def without_gradients(result: tuple[Tensor, Tensor | None], inputs: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """For a result that autograd did not see being made."""
    if not needs_grad(inputs):
        return result
    out, *lse = _Ended.apply([x for x in result if x is not None], *inputs)
    return out, lse[0] if lse else None


def forward_only(operator: torch.library.CustomOpDef) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        def note(x: Any) -> Any:
            return {"shape": x.shape, "dtype": x.dtype} if isinstance(x, Tensor) and x.requires_grad else None

        def tensors(x: Any) -> bool:
            return isinstance(x, (list, tuple)) and all(isinstance(item, Tensor) for item in x)

        ctx.notes = [[*map(note, x)] if tensors(x) else note(x) for x in inputs]

    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
        def refuse(note: Any) -> Any:
            if isinstance(note, list):
                return [*map(refuse, note)]
            return None if note is None else _no_backward(grad, **note)

        # Operands that were left at their defaults get no entry.
        return tuple(map(refuse, ctx.notes[: len(ctx.needs_input_grad)]))

    operator.register_autograd(backward, setup_context=remember)
