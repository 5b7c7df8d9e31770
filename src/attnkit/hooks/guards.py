"""Notices when something that a hook reads has been rebound, so that it is recorded again and never runs stale."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

Check = tuple[Callable[[Any, Any, Any], Any], Any, Any, Any]
"""It holds while `get(owner, key, None) is value`."""

MOST_CHECKS = 400
"""With more, recording on each call is as quick."""
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}
_FIXED = (type(None), type(...), Number, str, bytes, range, slice, frozenset, Enum, torch.dtype, torch.device)
_BUILT_IN = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
)


def hold(checks: list[Check]) -> bool:
    for get, owner, key, value in checks:
        if get(owner, key, None) is not value:
            return False
    return True


def watch(functions: Iterable[Any], tables: Iterable[Tensor]) -> list[Check] | None:
    """Checks on all that the functions can reach, or None if they reach something that cannot be watched."""
    reach = _Reach()
    try:
        for function in functions:
            reach.visit(function)
        reach.attributes()
    except Exception:  # A property may raise anything.
        return None
    return reach.checks if all(id(x) in reach.seen for x in tables) else None


def _same_items(items: Any, copy: list[Any], _: None) -> bool:
    now = [*items, *items.values()] if isinstance(items, dict) else items
    return len(now) == len(copy) and all(a is b for a, b in zip(now, copy, strict=True))


def _same_layout(x: Tensor, layout: tuple[Any, ...], _: None) -> bool:
    return (x.shape, x.dtype) == layout


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that it may read."""
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union((x for x in code.co_consts if isinstance(x, str)), *inner)


def _library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class _Reach:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.seen: dict[int, Any] = {}
        self.names: set[str] = set()
        self.objects: list[tuple[Any, set[str]]] = []
        """Each with the names that it has been asked for."""

    def read(self, get: Any, owner: Any, key: Any) -> Any:
        self.checks.append((get, owner, key, value := get(owner, key, None)))
        if len(self.checks) > MOST_CHECKS:
            raise OverflowError
        return value

    def visit(self, x: Any) -> None:
        if isinstance(x, _FIXED) or id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if isinstance(x, types.FunctionType):
            parts = self._function(x)
        elif isinstance(x, Tensor):
            parts = [self.read(_same_layout, x, (x.shape, x.dtype))]
        elif isinstance(x, types.MethodType):
            parts = [x.__func__, x.__self__]
        elif isinstance(x, functools.partial):
            parts = [x.func, x.args, x.keywords]
        elif isinstance(x, tuple):
            parts = list(x)
        elif isinstance(x, (list, dict)):
            parts = [*x, *x.values()] if isinstance(x, dict) else list(x)
            if len(parts) > MOST_CHECKS:
                raise OverflowError
            self.read(_same_items, x, parts)
        elif isinstance(x, _BUILT_IN):
            parts = [getattr(x, "__self__", None)]
        elif isinstance(x, (types.ModuleType, type)) and _library(getattr(x, "__module__", x.__name__)):
            parts = []
        elif hasattr(x, "__dict__") or hasattr(x, "__slots__"):
            self.objects.append((x, set()))
            entries = ("forward" if isinstance(x, torch.nn.Module) else "__call__", "__getitem__")
            parts = [
                method for name in entries if isinstance(method := getattr(type(x), name, None), types.FunctionType)
            ]
        else:
            raise TypeError
        for part in parts:
            self.visit(part)

    def _function(self, function: types.FunctionType) -> list[Any]:
        names = _names(function.__code__)
        self.names |= names
        parts = [self.read(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
        if not _library(function.__globals__.get("__name__")):
            self.read(getattr, function, "__code__")
            parts += [
                self.read(getattr, function, x) for x in ("__defaults__", "__kwdefaults__") if getattr(function, x)
            ]
            parts += [self.read(dict.get, function.__globals__, name) for name in names & function.__globals__.keys()]
        return parts

    def attributes(self) -> None:
        """Any name in the code may be an attribute of any object, and what it leads to may bring more names."""
        while pending := [(x, asked, name) for x, asked in self.objects for name in self.names - asked]:
            for x, asked, name in pending:
                asked.add(name)
                value = getattr(x, name, None)
                if isinstance(value, types.MethodType):
                    self.read(getattr, type(x), name)
                elif hasattr(x, name):
                    self.read(getattr, x, name)
                self.visit(value)
