"""Takes a variant through torch.compile.

Dynamo follows the hooks on plain tensors, as it follows any code, and so it guards and lifts what they capture. When
its graph runs, symbols take the place of those tensors, and the hooks' part of the graph comes to a tape.
This module loads Dynamo, so it is imported only from there.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .hooks.recording import Recorder, Symbol, symbols_in
from .variant import NAMES, Variant, results, stand_ins


def _following() -> bool:
    """Whether Dynamo is calling only to learn the shapes."""
    return torch._dynamo.utils.get_current_node() is not None


@torch._dynamo.allow_in_graph
def _arguments(q: Tensor, v: Tensor) -> list[Any]:
    if not _following():
        return list(stand_ins(Recorder(q.device), q.shape[-1], v.shape[-1]).values())
    shapes: dict[str, Any] = {"x": q.shape[-1:], "o": v.shape[-1:], **dict.fromkeys(("s", "m", "d", "lse"), ())}
    return [q.new_empty(shapes.get(name, ()), dtype=torch.float32 if name in shapes else torch.int64) for name in NAMES]


@torch._dynamo.allow_in_graph
def _index(x: Any, items: tuple[Any, ...]) -> Any:
    """Torch would read the value of an index that has no dims."""
    if found := symbols_in(items):
        return found[0].recorder.call("__getitem__", (x, items), {})
    if _following():
        items = tuple(0 if isinstance(item, Tensor) and item.ndim == 0 else item for item in items)
    return x[items]


class _Indexing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("__getitem__", "getitem"):
            return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        return function(*args, **(kwargs or {}))


@torch._dynamo.allow_in_graph
def _attend(
    name: str, operands: tuple[Any, ...], argument: Any, found: dict[str, Any], later: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    operator = getattr(torch.ops.attnkit, name)
    if not isinstance(argument, Symbol):
        return operator(*operands, None, None, None, None, *later)
    tape = argument.recorder.finish(found)
    return operator(*operands, tape.text, tape.integers, tape.floats, argument.recorder.tables, *later)


def attend(name: str, operands: tuple[Any, ...], variant: Variant, later: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """`operands` are those of the operator of that name, up to those of the variant, and `later` those after."""
    arguments = _arguments(operands[0], operands[2])
    with _Indexing():
        found = results(variant, dict(zip(NAMES, arguments, strict=True)))
    return _attend(name, operands, arguments[0], found, later)
