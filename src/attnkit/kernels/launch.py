"""Compiles a kernel for one problem's arguments, and launches it with little work on the host.

Triton's own launch inspects every argument and encodes every tensor map on every call, which alone
takes longer than a small SDPA call. It also specialises on integers, so new lengths would compile new
kernels. Here the arguments are laid out once, and a call fills in the addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import driver

from ..hardware import Hardware
from ..problem import Tensors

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
    """A TMA descriptor of the call's tensor `name`. `encode` makes it from the tensor's address."""

    name: str
    type: str
    shape: list[int]
    strides: list[int]
    encode: Callable[[dict[str, Any], int], Any]


Compiler = Callable[[tuple[Any, ...], GPUTarget, dict[str, Any]], Any]
"""Takes `ASTSource`'s arguments, the target and the options."""


@dataclass(frozen=True)
class Compiling:
    """The ordinary compiler, for Triton's or Gluon's kind of source."""

    kind: type = ASTSource

    def __call__(self, source: tuple[Any, ...], target: GPUTarget, options: dict[str, Any]) -> Any:
        return triton.compile(self.kind(*source), target, options)


TRITON = Compiling()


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
        self.identity = (compiler, function, self._describe(arguments), target, tuple(options.items()))
        """All that the compiled code depends on."""

    def _describe(self, x: Any) -> Any:
        """The kind of each leaf, in the shape of `x`. Gathers the run-time leaves on the way."""
        if x is None:
            return None
        if isinstance(x, tuple):
            return _rebuild(x, map(self._describe, x))
        if isinstance(x, tl.constexpr):
            return _Constant(x.value)
        if isinstance(x, (int, float)):
            x = Number(x, type="fp32" if isinstance(x, float) else "i32")
        self._leaves.append(x)
        if isinstance(x, Pointer):
            return f"*{TYPES[x.dtype]} {16 if x.aligned else 1}"
        return f"{x.type} {x.multiple if isinstance(x, Number) else 1}"

    @property
    def compiled(self) -> Any:
        """This needs no GPU. Before Python 3.12, `cached_property` would let only one thread compile at a time."""
        self._compiled = self._compiled or _compile(*self.identity)
        return self._compiled

    def fits(self) -> bool:
        return self.target.vendor == "interpreter" or self.compiled.metadata.shared <= self.target.shared_bytes

    def build(self) -> None:
        """Compile the kernel and its launcher, and lay the arguments out."""
        maps = iter(getattr(self.compiled.metadata, "tensordesc_meta", None) or ())
        types: list[str] = []
        values: list[Any] = []
        self._pointers, self._maps = [], []
        for leaf in self._leaves:
            if isinstance(leaf, TensorMap):
                # The allocator hands out the same addresses again and again, so encoded maps are kept.
                encode = functools.lru_cache(256)(functools.partial(leaf.encode, next(maps)))
                self._maps.append((len(values), leaf.name, encode))
                types += ["nvTmaDesc"] + ["i32"] * len(leaf.shape) + ["i64"] * len(leaf.strides)
                values += [None, *leaf.shape, *leaf.strides]
            elif isinstance(leaf, Pointer):
                # As a plain integer, which spares the launcher a query to the driver.
                self._pointers.append((len(values), leaf.name, leaf.offset * leaf.dtype.itemsize))
                types.append("u64")
                values.append(None)
            else:
                types.append(leaf.type)
                values.append(leaf.value)
        self._start = _launcher(self.compiled, tuple(types))
        self._values, self._metadata = values, self.compiled.packed_metadata

    def load(self, device: int) -> None:
        """Put the kernel that was built on the current device."""
        self._handle = _handle(self.compiled, device)

    def __call__(self, tensors: Tensors, stream: int) -> None:
        values = self._values.copy()
        for at, name, offset in self._pointers:
            values[at] = tensors[name].data_ptr() + offset
        for at, name, encode in self._maps:
            values[at] = encode(tensors[name].data_ptr())
        self._start(self.programs, 1, 1, stream, self._handle, self._metadata, None, None, None, *values)

    def interpret(self, tensors: Tensors) -> None:
        self.function[(self.programs,)](*_interpreted(self.arguments, tensors))


@dataclass(frozen=True)
class _Constant:
    value: Any


def _rebuild(like: Any, items: Iterator[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else tuple(items)


@functools.cache
def _compile(
    compiler: Compiler, function: Any, kinds: tuple[Any, ...], target: Hardware, options: tuple[tuple[str, int], ...]
) -> Any:
    constants, hints = {}, {}

    def signature(kind: Any, path: tuple[int, ...]) -> Any:
        if isinstance(kind, tuple):
            return _rebuild(kind, (signature(item, (*path, i)) for i, item in enumerate(kind)))
        if not isinstance(kind, str):
            constants[path] = kind and kind.value
            return "constexpr"
        name, multiple = kind.rsplit(" ", 1)
        if multiple != "1":
            hints[path] = [["tt.divisibility", int(multiple)]]
        return name

    types = dict(zip(function.arg_names, signature(kinds, ()), strict=True))
    settings = {"enable_fp_fusion": True, "sanitize_overflow": False, **dict(options)}
    return compiler((function, types, constants, hints), GPUTarget(target.vendor, target.arch, target.warp), settings)


@functools.cache
def _launcher(kernel: Any, types: tuple[str, ...]) -> Callable[..., None]:
    """Triton's, for these flat argument types."""
    flat = SimpleNamespace(signature=dict(enumerate(types)), constants={})
    metadata = SimpleNamespace(**{**kernel.metadata._asdict(), "tensordesc_meta": None})
    return driver.active.launcher_cls(flat, metadata)


@functools.cache
def _handle(kernel: Any, device: int) -> int:
    return driver.active.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, device)[1]


def _interpreted(x: Any, tensors: Tensors) -> Any:
    if isinstance(x, tuple):
        return _rebuild(x, (_interpreted(item, tensors) for item in x))
    if isinstance(x, Pointer):
        tensor = tensors[x.name].detach()
        if tensor.itemsize == x.dtype.itemsize:
            tensor = tensor.view(torch.uint8 if TYPES[x.dtype] == "u8" else x.dtype)
        return tensor[x.offset :] if x.offset else tensor
    return x.value if isinstance(x, (Number, tl.constexpr)) else x
