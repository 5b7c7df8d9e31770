"""Starts kernels through the GPU's driver, from arguments that were laid out beforehand.

Triton's launcher converts each of a kernel's hundred arguments on each call, which alone takes as long as a small
SDPA call. Here a call writes only the tensors' addresses.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

from ..problem import Tensors

WORD = (1 << 64) - 1
SCRATCH_ARGUMENTS = 2
"""Triton ends each kernel's arguments with addresses that these kernels do not use."""

_LIMITS = {"i32": 1 << 31, "u32": 1 << 32, "i64": 1 << 63}
_NO_CONTEXT = 201
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)
"""The attribute CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, set."""
_library = functools.cache(_get_gpu_runtime_library)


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


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def word(value: float, kind: str) -> int:
    if kind == "fp32":
        return int.from_bytes(array("f", [value]), "little")
    if not -_LIMITS[kind] <= value < _LIMITS[kind]:
        raise ValueError(f"this call is too large: a size of {value} does not fit its kernel's {kind}")
    return int(value) & WORD


def _mend(status: int, call: Callable[[], int]) -> None:
    if status == _NO_CONTEXT:
        torch.cuda.current_stream().query()  # A new thread has none until it first calls the runtime.
        status = call()
    _check_cuda(status)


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
        call = functools.partial(_library().cuTensorMapEncodeTiled, *arguments)
        _mend(call(), call)
        return start, memory

    return encode


def _start(kernel: Kernel, arguments: c_void_p) -> tuple[Callable[[], int], c_void_p]:
    """What starts it, and where that reads its stream."""
    handle, grid, block = c_void_p(kernel.handle), (kernel.programs, 1, 1), (kernel.threads, 1, 1)
    if torch.version.hip:
        rest = kernel.shared_bytes, (stream := c_void_p()), arguments, None
        return functools.partial(_library().hipModuleLaunchKernel, handle, *grid, *block, *rest), stream
    config = _Config(grid, block, kernel.shared_bytes, None, ctypes.addressof(_MAY_START_EARLY), kernel.chained)
    start = functools.partial(_library().cuLaunchKernelEx, ctypes.byref(config), handle, arguments, None)
    return start, c_void_p.from_buffer(config, _Config.stream.offset)


class Starter:
    """Starts some kernels in turn. The driver takes the address of each argument, so they share their tensors'."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        offsets: dict[str, set[int]] = {}
        for name, offset in (pointer for kernel in kernels for _, pointer in kernel.pointers):
            offsets.setdefault(name, {0}).add(offset)
        slots = {pointer: i for i, pointer in enumerate((name, x) for name in offsets for x in offsets[name])}
        # Offset 0 is written last, since it says that the others are up to date.
        self._wanted = [
            (name, slots[name, 0], [(slots[name, x], x) for x in sorted(offsets[name])[::-1]]) for name in offsets
        ]
        self._addresses = array("Q", [offset for _, offset in slots])
        self._starts, self._streams, self._maps, self._memory = [], [], [], []
        for kernel in kernels:
            first, count = kernel.numbers.buffer_info()
            arguments = array("Q", range(first, first + 8 * count, 8))
            for at, pointer in kernel.pointers:
                arguments[at] = self._addresses.buffer_info()[0] + 8 * slots[pointer]
            start, stream = _start(kernel, c_void_p(arguments.buffer_info()[0]))
            self._starts += [start] * (kernel.programs > 0)
            self._streams.append(stream)
            self._maps += [(arguments, *each) for each in kernel.maps]
            self._memory += [arguments, kernel.numbers]
        self._stream, self._lock = 0, threading.Lock()

    def __call__(self, tensors: Tensors, stream: int) -> None:
        addresses = self._addresses
        with self._lock:
            for name, first, slots in self._wanted:
                if (address := tensors[name].data_ptr()) != addresses[first]:
                    for at, offset in slots:
                        addresses[at] = address + offset
            for arguments, at, name, encode in self._maps:
                arguments[at] = encode(tensors[name].data_ptr())[0]
            if stream != self._stream:
                for each in self._streams:
                    each.value = stream
                self._stream = stream
            for start in self._starts:
                if status := start():
                    _mend(status, start)
