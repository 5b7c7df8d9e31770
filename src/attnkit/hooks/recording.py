"""Symbols that stand for a hook's arguments, and write down what is done to them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .arrays import OPERATIONS
from .tape import Layout, Tape, describe

_FACTORIES = ("arange", "tensor", "as_tensor", "scalar_tensor", "full", "zeros", "ones")
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem", "setitem")
_REFLECTED = {f"__r{name}__": f"__{name}__" for name in _BINARY} | {"__rdiv__": "__truediv__"}


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.tables: list[Tensor] = []
        self.lasting = True
        """False once a hook has worked on a captured tensor's values by itself, which must then happen on each call."""

    def step(self, name: str, *args: Any, **kwargs: Any) -> Symbol:
        keywords = ",".join(f'"{key}":{self._encoded(x)}' for key, x in kwargs.items())
        self.lines.append(f'["{name}",{self._encoded(args)},{{{keywords}}}]')
        return Symbol(self, len(self.lines) - 1)

    def argument(self, name: str, dim: int | None) -> Symbol:
        """A vector if it has a dim."""
        self.lines.append(f'["argument",["{name}"],{{}}]' if dim is None else f'["vector",[{int(dim)}],{{}}]')
        return Symbol(self, len(self.lines) - 1, None if dim is None else ((dim,), torch.float32))

    def finish(self, results: dict[str, Any]) -> Tape:
        self.step("results", **results)
        return self.tape()

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in ("chunk", "split", "unbind"):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name in _REFLECTED:
            name, args = _REFLECTED[name], (args[1], args[0])
        if name not in OPERATIONS:
            mend = "a hook changes nothing in place" if name.endswith("_") else "docs/variants.md lists what it can"
            raise TypeError(f"a variant's hook uses {name}, which attnkit cannot lower: {mend}")
        if name == "__getitem__" and isinstance(args[1], tuple):
            args = (args[0], *args[1])
        return self.step(name, *args, **kwargs)

    def tape(self) -> Tape:
        return Tape(" ".join(self.lines), tuple(self.integers), tuple(self.floats))

    def _encoded(self, x: Any) -> str:
        if isinstance(x, Symbol):
            return f'{{"$step":{x.number}}}'
        if isinstance(x, Tensor):
            return self._table(x)
        if x is None or isinstance(x, torch.device):
            return "null"
        if isinstance(x, bool):
            return "true" if x else "false"
        if isinstance(x, (int, torch.SymInt, Integral)):
            self.integers.append(x if isinstance(x, (int, torch.SymInt)) else int(x))  # type: ignore[arg-type]
            return f'{{"$integer":{len(self.integers) - 1}}}'
        if isinstance(x, (float, torch.SymFloat, Real)):
            self.floats.append(float(x))
            return f'{{"$float":{len(self.floats) - 1}}}'
        if isinstance(x, (tuple, list)):
            return f"[{','.join(map(self._encoded, x))}]"
        if isinstance(x, slice):
            return f'{{"$slice":{self._encoded((x.start, x.stop, x.step))}}}'
        if isinstance(x, torch.dtype):
            return f'{{"$dtype":"{str(x).removeprefix("torch.")}"}}'
        if isinstance(x, str):
            return json.dumps(x).replace(" ", "\\u0020")
        if x is ...:
            return '{"$ellipsis":0}'
        raise TypeError(f"a variant's hook works with tensors and numbers, and got a {type(x).__name__}")

    def _table(self, x: Tensor) -> str:
        if x.ndim == 0 and x.device.type == "cpu" and self.device.type != "cpu":
            # As in torch, such a tensor goes with those of any device.
            self.lasting = False
            return self._encoded(x.item() if type(x) in (Tensor, torch.nn.Parameter) else x.to(self.device))
        same = [number for number, table in enumerate(self.tables) if table is x]
        if not same:
            self.tables.append(x)
        return f'{{"$table":{same[0] if same else len(self.tables) - 1}}}'


class Symbol:
    """Stands for a tensor in a hook."""

    def __init__(self, recorder: Recorder, number: int, layout: Layout | None = None) -> None:
        self.recorder, self.number, self.layout = recorder, number, layout

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return symbols_in((args, list(kwargs.values())))[0].recorder.call(_name(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor in a variant's hook has no attribute {name!r}")
        return lambda *args, **kwargs: self.recorder.call(name, (self, *args), kwargs)

    def _described(self) -> Layout:
        if self.layout is None:
            tables = [(tuple(map(int, x.shape)), x.dtype) for x in self.recorder.tables]
            self.layout = describe(self.recorder.tape(), tables, self.number)
        return self.layout

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._described()[0])

    @property
    def dtype(self) -> torch.dtype:
        return self._described()[1]

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Symbol:
        return self.recorder.step("t", self)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def where(self, condition: Any, other: Any) -> Symbol:
        return self.recorder.step("where", condition, self, other)

    def unbind(self, dim: int = 0) -> tuple[Symbol, ...]:
        return self._parts(list(range(self.shape[dim])), dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def split(self, split_size: Any, dim: int = 0) -> tuple[Symbol, ...]:
        sizes = [split_size] * -(-self.shape[dim] // split_size) if isinstance(split_size, int) else split_size
        return self._parts([slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))], dim)

    def _parts(self, items: list[Any], dim: int) -> tuple[Symbol, ...]:
        before = [slice(None)] * (dim % self.ndim)
        return tuple(self.recorder.step("__getitem__", self, *before, item) for item in items)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self.unbind())

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a variant's hook cannot turn a tensor into a Python value, as `if`, `and`, `or`, `not`, `min`, `max`, "
            "`item` and `math` do: use torch.where, &, |, ~ and torch's functions"
        )

    item = tolist = __float__ = __int__ = __bool__


def _method(name: str) -> Callable[..., Any]:
    def method(self: Symbol, *args: Any) -> Any:
        return self.recorder.call(name, (self, *args), {})

    return method


for _each in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Symbol, f"__{_each}__", _method(f"__{_each}__"))


def symbols_in(x: Any) -> list[Symbol]:
    if isinstance(x, (tuple, list)):
        return [symbol for item in x for symbol in symbols_in(item)]
    return [x] if isinstance(x, Symbol) else []


def _name(function: Any) -> str:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        space, name = str(function).split(".")[:2]
        # attention-gym's softcap has an operator of its own for the tanh that we use anyway.
        return name if space == "aten" or (space, name) == ("approx", "tanh") else f"{space}::{name}"
    return function.__self__.__name__ if function.__name__ == "__get__" else function.__name__


class Watching(TorchFunctionMode):
    """Sees what a hook does apart from its arguments."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(function)
        if name in _FACTORIES or symbols_in((args, list(kwargs.values()))):
            return self.recorder.call(name, args, kwargs)
        self.recorder.lasting &= name in _METADATA
        return function(*args, **kwargs)
