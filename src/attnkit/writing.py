"""Checks and runs `PagedKVCache.write` and `append`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .checks import FLOATS, INTEGERS, overlaps_itself
from .forward_only import needs_grad, recording
from .hardware import hardware
from .kernels.eager.pages import scatter
from .metadata import offsets_rule, require
from .problem import FP8, Spec, Tensors, starts
from .recalling import recall, remember
from .selection import signature

NAMES = ("key", "value", "k_scale", "v_scale", "k", "v", "slots", "page_table", "kv_lens", "cu_seqlens")


def write(*arguments: Tensor | None) -> None:
    """Takes the tensors in `NAMES`: up to `slots`, or all with None for that."""
    for name, x in zip(NAMES[4:], arguments[4:], strict=False):
        optional = name in ("v", "cu_seqlens") or (name == "slots" and len(arguments) == len(NAMES))
        if not isinstance(x, Tensor) and (x is not None or not optional):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    (_operator if recording() else _write)(*arguments)  # type: ignore[arg-type]


def _write(
    key: Tensor,
    value: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor | None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    given = key, value, k_scale, v_scale, k, v, slots, page_table, kv_lens, cu_seqlens
    arguments = dict(zip(NAMES, given, strict=True))
    if recall(arguments, tokens="k") is None:
        run, tensors = planned(*given)
        if not needs_grad(tensors.values()):
            remember(arguments, run, tokens="k", cache=("key", "value"), writes=True)
        run(tensors)
        torch.autograd.graph.increment_version((key, value))


def planned(*given: Any) -> tuple[Any, Tensors]:
    """What stores the tensors in `NAMES`."""
    described, tensors = signature(dict(zip(NAMES, given, strict=True)))
    return _plan(described, given[0].data_ptr() == given[1].data_ptr()), tensors


@functools.lru_cache(maxsize=256)
def _plan(described: tuple[tuple, ...], aliased: bool) -> Callable[[Tensors], object]:
    specs = {name: Spec(tuple(shape), *rest) for name, shape, *rest in described if name in NAMES}
    key = specs["key"]
    latent = aliased and starts(specs["value"], key)
    _check(specs, latent)
    target = hardware(key.device)
    places = specs.get("slots") or specs["page_table"]
    if key.device.type == "cpu" or isinstance(target, str) or 0 in (key.shape[0], specs["k"].shape[0], *places.shape):
        return _with_torch
    from .kernels.paged.write import program

    return program(specs, latent, target).load()


def _count_tokens(specs: dict[str, Spec]) -> int:
    """Checks the tensors that say where the tokens go."""
    for name in specs.keys() & NAMES[6:]:
        if specs[name].dtype not in INTEGERS:
            raise TypeError(f"{name} must have dtype torch.int32 or torch.int64; got {specs[name].dtype}")
    if "slots" in specs:
        if len(specs["slots"].shape) != 1:
            raise ValueError(f"slots must be [tokens]; got shape {list(specs['slots'].shape)}")
        return specs["slots"].shape[0]
    if len(specs["page_table"].shape) != 2:
        raise ValueError(f"page_table must be [requests, max_pages]; got shape {list(specs['page_table'].shape)}")
    requests, tokens = specs["page_table"].shape[0], (*specs["k"].shape, 0)[0]
    for name, count in (("kv_lens", requests), ("cu_seqlens", requests + 1)):
        if name in specs and specs[name].shape != (count,):
            raise ValueError(f"{name} must be [{count}] for {requests} requests; got shape {list(specs[name].shape)}")
    if "cu_seqlens" not in specs and (tokens % requests if requests else tokens):
        raise ValueError(f"{tokens} tokens are not an equal number for each of {requests} requests: pass cu_seqlens")
    return tokens


def _check(specs: dict[str, Spec], latent: bool) -> None:
    key, tokens = specs["key"], _count_tokens(specs)
    if "v" not in specs and not latent:
        raise TypeError("v must be a torch.Tensor, unless the cache's value is the start of its key; got None")
    if key.dtype == torch.float64 and key.device.type != "cpu":
        raise TypeError(f"the cache is torch.float64 on {key.device}, but float64 runs only on the CPU: use float32")
    dtypes = FLOATS[:3] if key.dtype in FP8 else (key.dtype,)
    for name, store in (("k", "key"), ("v", "value")):
        wanted = (tokens, *specs[store].shape[2:])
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


def _last_slots(tensors: Tensors, pages: int, size: int) -> Tensor:
    table, lens, tokens = tensors["page_table"], tensors["kv_lens"], len(tensors["k"])
    token, room = torch.arange(tokens, device=table.device), table.shape[1] * size
    even = torch.arange(len(table) + 1, device=table.device) * (tokens // max(len(table), 1))
    offsets = tensors.get("cu_seqlens", even).long().contiguous()
    require("cu_seqlens", offsets, *offsets_rule(offsets, "k", tokens))
    valid = (lens == 0) | ((lens >= offsets.diff()) & (lens <= room))
    require("kv_lens", lens, valid, f"must count a request's new tokens, and fit the {room} keys of its page_table row")
    if not table.numel():
        return torch.full_like(token, -1)
    request = (torch.searchsorted(offsets, token, right=True) - 1).clamp(0, len(table) - 1)
    position = (lens[request] - offsets[request + 1] + token).clamp(0, room - 1)
    page, real = table[request, position // size].long(), (token < offsets[-1]) & (lens[request] > 0)
    require("page_table", page, ~real | ((page >= 0) & (page < pages)), f"must name pages from 0 to {pages - 1}")
    return torch.where(real, page * size + position % size, -1)


@torch.no_grad()
def _with_torch(tensors: Tensors) -> tuple[None, None]:
    pages, size, _, _ = tensors["key"].shape
    slots = tensors["slots"] if "slots" in tensors else _last_slots(tensors, pages, size)
    require("slots", slots, (slots >= -1) & (slots < pages * size), f"must be -1, or lie from 0 to {pages * size - 1}")
    for name, store in (("k", "key"), ("v", "value")):
        if name in tensors and len(slots) and pages:
            scatter(tensors[store], tensors[name], slots, tensors.get(f"{name}_scale"))
    return None, None


_operator = torch.library.custom_op("attnkit::write", _write, mutates_args=("key", "value"))
