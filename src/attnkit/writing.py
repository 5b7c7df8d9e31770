"""Checks and runs `PagedKVCache.write`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .checks import FLOATS, INTEGERS, overlaps_itself
from .forward_only import recording
from .hardware import hardware
from .kernels.eager.pages import scatter
from .metadata import require
from .problem import FP8, Spec, Tensors, starts
from .selection import signature

_NAMES = ("key", "value", "k_scale", "v_scale", "k", "v", "slots")


def write(*arguments: Tensor | None) -> None:
    """Takes the tensors in `_NAMES`."""
    for name, x in zip(_NAMES[4:], arguments[4:], strict=True):
        if not isinstance(x, Tensor) and (name != "v" or x is not None):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    (_operator if recording() else _write)(*arguments)  # type: ignore[arg-type]


def _write(
    key: Tensor,
    value: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
) -> None:
    described, tensors = signature(dict(zip(_NAMES, (key, value, k_scale, v_scale, k, v, slots), strict=True)))
    _plan(described, key.data_ptr() == value.data_ptr())(tensors)
    torch.autograd.graph.increment_version((key, value))


@functools.lru_cache(maxsize=256)
def _plan(described: tuple[tuple, ...], aliased: bool) -> Callable[[Tensors], None]:
    specs = {name: Spec(tuple(shape), *rest) for name, shape, *rest in described}
    key = specs["key"]
    latent = aliased and starts(specs["value"], key)
    _check(specs, latent)
    target = hardware(key.device)
    if key.device.type == "cpu" or isinstance(target, str) or 0 in (key.shape[0], *specs["slots"].shape):
        return _with_torch
    from .kernels.paged.write import program

    return program(specs, latent, target).load().run


def _check(specs: dict[str, Spec], latent: bool) -> None:
    key, slots = specs["key"], specs["slots"]
    if slots.dtype not in INTEGERS:
        raise TypeError(f"slots must have dtype torch.int32 or torch.int64; got {slots.dtype}")
    if len(slots.shape) != 1:
        raise ValueError(f"slots must be [tokens]; got shape {list(slots.shape)}")
    if "v" not in specs and not latent:
        raise TypeError("v must be a torch.Tensor, unless the cache's value is the start of its key; got None")
    if key.dtype == torch.float64 and key.device.type != "cpu":
        raise TypeError(f"the cache is torch.float64 on {key.device}, but float64 runs only on the CPU: use float32")
    dtypes = FLOATS[:3] if key.dtype in FP8 else (key.dtype,)
    for name, store in (("k", "key"), ("v", "value")):
        wanted = (*slots.shape, *specs[store].shape[2:])
        if overlaps_itself(specs[store]):
            raise ValueError(
                f"the cache's {store} overlaps itself, so it cannot be written; got {specs[store].strides}"
            )
        if name in specs and specs[name].shape != wanted:
            raise ValueError(f"{name} must be [tokens, kv_heads, dim] = {list(wanted)}; got {list(specs[name].shape)}")
        if name in specs and specs[name].dtype not in dtypes:
            raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}; got {specs[name].dtype}")
    for name, spec in specs.items():
        if spec.device != key.device:
            raise ValueError(f"{name} is on {spec.device} but the cache is on {key.device}: move it there")


@torch.no_grad()
def _with_torch(tensors: Tensors) -> None:
    slots, (pages, size, _, _) = tensors["slots"], tensors["key"].shape
    require("slots", slots, (slots >= -1) & (slots < pages * size), f"must be -1, or lie from 0 to {pages * size - 1}")
    for name, store in (("k", "key"), ("v", "value")):
        if name in tensors and len(slots) and pages:
            scatter(tensors[store], tensors[name], slots, tensors.get(f"{name}_scale"))


_operator = torch.library.custom_op("attnkit::write", _write, mutates_args=("key", "value"))
