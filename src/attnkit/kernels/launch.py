"""Compiles a kernel for one problem's arguments, and lays those out for `driver`.

Triton's own launch specialises on integers, so new lengths would compile new kernels.
"""

from __future__ import annotations

import copy
import dis
import functools
import threading
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import driver
from triton.runtime.jit import JITCallable

from ..hardware import Hardware
from ..problem import Tensors
from .driver import SCRATCH_ARGUMENTS, Kernel, map_encoder, word

TYPES = {
    torch.bool: "u8",
    torch.float8_e4m3fn: "u8",
    torch.float8_e5m2: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(slots=True)
class Pointer:
    """The address of the call's tensor `name`, plus `offset` elements of `dtype`."""

    name: str
    dtype: torch.dtype
    aligned: bool = False
    offset: int = 0


@dataclass(slots=True)
class Number:
    """An argument that the compiler may take to be a multiple of `multiple`. A plain int has 32 bits and no hint."""

    value: float
    multiple: int = 1
    type: str = "i64"


@dataclass(slots=True)
class TensorMap:
    """A TMA descriptor of the call's tensor `name`."""

    name: str
    type: str
    shape: list[int]
    strides: list[int]


Compiler = Callable[[tuple[Any, ...], GPUTarget, dict[str, Any]], Any]
"""Takes `ASTSource`'s arguments, the target and the options."""


_PARSING = threading.RLock()
"""Some releases of Python 3.11 and 3.12 fail when two threads parse source. That holds the GIL in any case."""


def compile_source(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> Any:
    make_ir = source.make_ir

    def alone(*arguments: Any) -> Any:
        with _PARSING:
            return make_ir(*arguments)

    source.make_ir = alone
    return triton.compile(source, target, options)


@dataclass(frozen=True)
class Compiling:
    """The ordinary compiler, for Triton's or Gluon's kind of source."""

    kind: type = ASTSource

    def __call__(self, source: tuple[Any, ...], target: GPUTarget, options: dict[str, Any]) -> Any:
        return compile_source(self.kind(*source), target, options)


TRITON = Compiling()
_compiling: dict[int, threading.Lock] = {}
"""Threads that want the same kernel wait for one another."""


class Launch:
    """A jitted function bound to a grid and to arguments, which are nested tuples of the types above,
    ints, floats and None. A `tl.constexpr` goes only at the top: Triton 3.6 loses its value in a nested tuple."""

    def __init__(
        self,
        function: Any,
        programs: int,
        arguments: tuple[Any, ...],
        target: Hardware,
        compiler: Compiler = TRITON,
        chained: bool = False,
        **options: int,
    ) -> None:
        if chained and target.chains:
            options["launch_pdl"] = True
        self.function, self.programs, self.arguments, self.target = function, programs, arguments, target
        self._leaves: list[Any] = []
        self._compiled: Any = None
        self._places: dict[tuple[str, ...], tuple[int, Any]] = {}
        self._kinds = _shared(_describe(arguments, self._leaves))
        self.identity = (compiler, keyed(function), self._kinds, target, tuple(options.items()))
        """All that the compiled code depends on."""

    @property
    def compiled(self) -> Any:
        """This needs no GPU. Before Python 3.12, `cached_property` would let only one thread compile at a time."""
        if self._compiled is None:
            with _compiling.setdefault(hash(self.identity), threading.Lock()):
                self._compiled = _compile(*self.identity)
        return self._compiled

    def fits(self) -> bool:
        return self.target.vendor == "interpreter" or self.compiled.metadata.shared <= self.target.shared_bytes

    def words(self) -> list[Any]:
        """A leaf for each of the compiled kernel's parameters. A tensor map brings its shape and strides."""
        found: list[Any] = []
        for leaf in self._leaves:
            found.append(leaf)
            if type(leaf) is TensorMap:
                found += [*(Number(size, 1, "i32") for size in leaf.shape), *map(Number, leaf.strides)]
        return found + [Number(0)] * SCRATCH_ARGUMENTS

    def load(self, device: int) -> None:
        """Put the kernel on the current device."""
        about, words = self.compiled.metadata, self.words()
        layouts = iter(getattr(about, "tensordesc_meta", None) or ())

        def encoder(x: TensorMap, layout: dict[str, Any]) -> Any:
            return map_encoder(x.shape, x.strides, layout["block_size"], layout["elem_size"], layout["swizzle"])

        self.kernel = Kernel(
            _handle(self.compiled, device),
            word(self.programs, "i32"),
            about.num_warps * self.target.warp,
            about.shared,
            getattr(about, "launch_pdl", False),
            _numbers(words),
            tuple((i, (x.name, x.offset * x.dtype.itemsize)) for i, x in enumerate(words) if type(x) is Pointer),
            tuple((i, x.name, encoder(x, next(layouts))) for i, x in enumerate(words) if type(x) is TensorMap),
        )
        # Plans are kept by the thousand, and each object that they hold lengthens the garbage collector's pauses.
        del self.arguments, self._leaves

    def changed(self, changes: dict[tuple[str, ...], Any]) -> Launch | None:
        """A copy of a loaded launch without tensor maps, with new numbers in the arguments at these paths.

        None if their kinds differ, since that is another kernel.
        """
        numbers = self.kernel.numbers[:]
        for path, new in changes.items():
            (first, kinds), leaves = self._places.get(path) or self._find(path), list[Any]()
            if _describe((new,), leaves)[1] != kinds:
                return None
            numbers[first : first + len(leaves)] = _numbers(leaves)
        twin = copy.copy(self)
        twin.kernel = self.kernel._replace(numbers=numbers)
        return twin

    def _find(self, path: tuple[str, ...]) -> tuple[int, Any]:
        """An argument's first value, and its kinds."""
        first, kinds, names = 0, self._kinds, self.function.arg_names
        for name in path:
            at = 1 + names.index(name)
            first, kinds = first + sum(map(_count, kinds[1:at])), kinds[at]
            names = kinds and getattr(kinds[0], "_fields", None)
        self._places[path] = first, kinds
        return first, kinds

    def interpret(self, tensors: Tensors) -> None:
        self.function[(self.programs,)](*_interpreted(self.arguments, tensors))


def _numbers(leaves: list[Any]) -> array[int]:
    return array("Q", [word(x.value, x.type) if type(x) is Number else 0 for x in leaves])


def _describe(arguments: tuple[Any, ...], leaves: list[Any]) -> tuple[Any, ...]:
    """The tuple's type, then each item's kind. Gathers the run-time leaves on the way."""
    kinds: list[Any] = [type(arguments)]
    for x in arguments:
        kind = type(x)
        if x is None:
            kinds.append(None)
        elif kind is tl.constexpr:
            kinds.append((kind, x.value))
        elif isinstance(x, tuple):
            kinds.append(_describe(x, leaves))
        elif kind is Pointer:
            leaves.append(x)
            kinds.append((kind, TYPES[x.dtype], 16 if x.aligned else 1))
        else:
            leaf = x if kind is Number or kind is TensorMap else Number(x, 1, "fp32" if isinstance(x, float) else "i32")
            leaves.append(leaf)
            kinds.append((Number, leaf.type, 1 if kind is TensorMap else leaf.multiple))
    return tuple(kinds)


def _count(described: Any) -> int:
    """Its run-time leaves."""
    kind, *items = described or (tl.constexpr,)
    return sum(map(_count, items)) if issubclass(kind, tuple) else kind is not tl.constexpr


@functools.cache
def _shared(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """One copy for all launches of a kernel."""
    return kinds


def _rebuild(kind: Any, items: Iterator[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else tuple(items)


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, CodeType) else ()


def keyed(function: Any) -> Any:
    """Triton's key for a function depends on whether its callees have theirs yet. With those made first, its disk
    cache serves a process whatever the order of its calls."""
    if isinstance(function, JITCallable) and function.hash is None:
        for name in _globals(function.fn.__code__):
            keyed(function.fn.__globals__.get(name))
        with _PARSING:
            hash(function)
    return function


@functools.cache
def _compile(
    compiler: Compiler, function: Any, kinds: tuple[Any, ...], target: Hardware, options: tuple[tuple[str, int], ...]
) -> Any:
    constants, hints = {}, {}

    def signature(described: Any, path: tuple[int, ...]) -> Any:
        if described is None:
            return signature((tl.constexpr, None), path)
        kind, *items = described
        if issubclass(kind, tuple):
            return _rebuild(kind, (signature(item, (*path, i)) for i, item in enumerate(items)))
        if kind is tl.constexpr:
            constants[path] = items[0]
            return "constexpr"
        name, multiple = items
        if multiple != 1:
            hints[path] = [["tt.divisibility", multiple]]
        return "*" * (kind is Pointer) + name

    types = dict(zip(function.arg_names, signature(kinds, ()), strict=True))
    settings = {"enable_fp_fusion": True, "sanitize_overflow": False, **dict(options)}
    return compiler((function, types, constants, hints), GPUTarget(target.vendor, target.arch, target.warp), settings)


@functools.cache
def _handle(kernel: Any, device: int) -> int:
    return driver.active.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, device)[1]


def _interpreted(x: Any, tensors: Tensors) -> Any:
    if isinstance(x, tuple):
        return _rebuild(type(x), (_interpreted(item, tensors) for item in x))
    if isinstance(x, Pointer):
        tensor = tensors[x.name].detach()
        if tensor.itemsize == x.dtype.itemsize:
            tensor = tensor.view(torch.uint8 if TYPES[x.dtype] == "u8" else x.dtype)
        return tensor[x.offset :] if x.offset else tensor
    return x.value if isinstance(x, (Number, tl.constexpr)) else x
