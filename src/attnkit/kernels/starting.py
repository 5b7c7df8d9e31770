"""Starts kernels through the GPU's driver, from arguments that were laid out beforehand.

Triton's launcher converts each of a kernel's hundred arguments on each call, which alone takes as long as a small
SDPA call. Here a call writes only the tensors' addresses.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from ..problem import Spec, Tensors
from ..unrolling import indented, unrolled
from .driver import Kernel, library, mend
from .graphs import Bound, Bundle

_MAY_START_EARLY = (c_uint64 * 9)(6, 1)
"""The attribute CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, set."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def _start(kernel: Kernel, arguments: c_void_p) -> tuple[Callable[[], int], c_void_p]:
    """What starts it, and where that reads its stream."""
    handle, grid, block = c_void_p(kernel.handle), (kernel.programs, 1, 1), (kernel.threads, 1, 1)
    if torch.version.hip:
        rest = kernel.shared_bytes, (stream := c_void_p()), arguments, None
        return functools.partial(library().hipModuleLaunchKernel, handle, *grid, *block, *rest), stream
    config = _Config(grid, block, kernel.shared_bytes, None, ctypes.addressof(_MAY_START_EARLY), kernel.chained)
    start = functools.partial(library().cuLaunchKernelEx, ctypes.byref(config), handle, arguments, None)
    return start, c_void_p.from_buffer(config, _Config.stream.offset)


def starter(
    kernels: Sequence[Kernel],
    reads: Sequence[str],
    buffers: dict[str, Spec],
    zeroed: Sequence[str],
    device: int,
    bundles: bool,
) -> Callable[..., Tensors]:
    """From the addresses of `reads`, allocates the buffers, starts the kernels in turn and returns the buffers.

    Tensor i's address is `ai`, and if it is a buffer, it is `xi`. With `bundles` the kernels start as one graph.
    """
    place = {name: i for i, name in enumerate([*reads, *buffers])}
    # These are the calls that torch's compiled code makes. Their public forms take three times as long.
    values: dict[str, Any] = {"C": torch._C, "empty": _empty_strided_cuda, "device": device, "lock": threading.Lock()}
    allocating = []
    for name, spec in buffers.items():
        i = place[name]
        values[f"shape{i}"], values[f"strides{i}"], values[f"dtype{i}"] = spec[:3]
        allocating += [f"x{i} = empty(shape{i}, strides{i}, dtype{i})", f"a{i} = x{i}.data_ptr()"]
    allocating += [f"x{place[name]}.zero_()" for name in zeroed]
    bound, addressing = _addressing([kernel for kernel in kernels if kernel.programs], place, values)
    work = [*allocating, "stream = C._cuda_getCurrentRawStream(device)", "with lock:"]
    work += indented([*addressing, *_starting(bound, bundles, values)])
    lines = [
        *("previous = C._cuda_exchangeDevice(device)", "try:", *indented(work)),
        *("finally:", "    if previous != device: C._cuda_maybeExchangeDevice(previous)"),
        f"return {{{', '.join(f'{name!r}: x{place[name]}' for name in buffers)}}}",
    ]
    return unrolled((f"a{place[name]}" for name in reads), lines, values)


def _addressing(kernels: list[Kernel], place: dict[str, int], values: dict[str, Any]) -> tuple[Bound, list[str]]:
    """The lines that write a call's addresses. The driver takes each argument's address, so kernels share a table."""
    inner = [*dict.fromkeys(pointer for kernel in kernels for _, pointer in kernel.pointers if pointer[1])]
    slots = {pointer: i for i, pointer in enumerate([*((name, 0) for name in place), *inner])}
    values["table"] = table = array("Q", bytes(8 * len(slots)))
    values["write"] = struct.Struct(f"{len(place)}Q").pack_into
    lines = [f"write(table, 0, {', '.join(f'a{i}' for i in place.values())})"]
    if inner:
        # These lie within plans and scratch memory, which seldom move. An interrupt must not leave them half written.
        values |= {"last": [None], "inner": [(slots[x], slots[x[0], 0], x[1]) for x in inner]}
        holders = "".join(dict.fromkeys(f"a{place[name]}, " for name, _ in inner))
        moving = ["last[0] = None", "for at, first, offset in inner: table[at] = table[first] + offset"]
        lines += [f"if ({holders}) != last[0]:", *indented([*moving, f"last[0] = {holders}"])]
    bound = []
    for n, kernel in enumerate(kernels):
        first, count = kernel.numbers.buffer_info()
        values[f"numbers{n}"] = kernel.numbers
        values[f"arguments{n}"] = arguments = array("Q", range(first, first + 8 * count, 8))
        for at, pointer in kernel.pointers:
            arguments[at] = table.buffer_info()[0] + 8 * slots[pointer]
        for at, name, encode in kernel.maps:
            values[f"encode{n}_{at}"] = encode
            lines.append(f"arguments{n}[{at}] = encode{n}_{at}(a{place[name]})[0]")
        bound.append((kernel, c_void_p(arguments.buffer_info()[0])))
    return bound, lines


def _starting(bound: Bound, bundles: bool, values: dict[str, Any]) -> list[str]:
    values["mend"], lines = mend, []
    for n, each in enumerate(bound):
        values[f"start{n}"], values[f"stream{n}"] = _start(*each)
        lines += [f"stream{n}.value = stream", f"if status := start{n}(): mend(status, start{n})"]
    if not bundles:
        return lines
    values["bundle"] = Bundle(bound).start
    return ["if C._cuda_isCurrentStreamCapturing():", *indented(lines), "else: bundle(stream)"]
