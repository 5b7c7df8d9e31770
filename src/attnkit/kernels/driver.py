"""Kernels, arguments and tensor maps as the GPU's driver takes them."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

WORD = (1 << 64) - 1
SCRATCH_ARGUMENTS = 2
"""Triton ends each kernel's arguments with addresses that these kernels do not use."""

_LIMITS = {"i32": 1 << 31, "u32": 1 << 32, "i64": 1 << 63}
_NO_CONTEXT = 201
library = functools.cache(_get_gpu_runtime_library)


class Kernel(NamedTuple):
    """One that is on the device, with its arguments."""

    handle: int
    programs: int
    threads: int
    shared_bytes: int
    chained: bool
    numbers: array[int]
    """A word for each argument. A narrower one is its low bytes."""
    pointers: tuple[tuple[int, tuple[str, int]], ...]
    """An argument's place, then its tensor and the bytes into that."""
    maps: tuple[tuple[int, str, Callable[[int], tuple[int, Any]]], ...]
    """An argument's place, its tensor, and what encodes its tensor map."""

    @property
    def names(self) -> list[str]:
        """Of its tensors."""
        return [*(name for _, (name, _) in self.pointers), *(name for _, name, _ in self.maps)]

    def renamed(self, names: dict[str, str]) -> Kernel:
        return self._replace(
            pointers=tuple((at, (names.get(name, name), offset)) for at, (name, offset) in self.pointers),
            maps=tuple((at, names.get(name, name), encode) for at, name, encode in self.maps),
        )


def word(value: float, kind: str) -> int:
    if kind == "fp32":
        return int.from_bytes(array("f", [value]), "little")
    if not -_LIMITS[kind] <= value < _LIMITS[kind]:
        raise ValueError(f"this call is too large: a size of {value} does not fit its kernel's {kind}")
    return int(value) & WORD


def mend(status: int, call: Callable[[], int]) -> None:
    if status == _NO_CONTEXT:
        torch.cuda.current_stream().query()  # A new thread has none until it first calls the runtime.
        status = call()
    _check_cuda(status)


def checked(function: Any, *arguments: Any) -> None:
    mend(function(*arguments), lambda: function(*arguments))


def map_encoder(
    shape: Sequence[int], strides: Sequence[int], box: Sequence[int], itemsize: int, swizzle: int
) -> Callable[[int], tuple[int, Any]]:
    """From a tensor's address to that of its TMA descriptor, and the memory that holds it."""
    rank, unsigned = len(shape), itemsize.bit_length() - 1
    byte_strides = (c_uint64 * rank)(*(stride * itemsize & WORD for stride in strides[-2::-1]))
    axes = (c_uint64 * rank)(*shape[::-1]), byte_strides, (c_uint * rank)(*box[::-1]), (c_uint * rank)(*[1] * rank)

    # The allocator hands out the same addresses again and again.
    @functools.lru_cache(256)
    def encode(address: int) -> tuple[int, Any]:
        memory = (ctypes.c_char * 256)()
        start = -(-ctypes.addressof(memory) // 128) * 128
        # Not interleaved, fetched into L2 128 bytes at a time, and with zeros out of bounds.
        arguments = c_void_p(start), unsigned, rank, c_void_p(address), *axes, 0, swizzle, 2, 0
        checked(library().cuTensorMapEncodeTiled, *arguments)
        return start, memory

    return encode
