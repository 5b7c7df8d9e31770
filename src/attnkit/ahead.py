"""Compiles a model's kernels before its first request."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .kernels.sizes import ceil_div
from .problem import ALIGNED_KEYS, Spec
from .selection import forget_plans, plan, planned_keys, schedule

Key = tuple[tuple[Any, ...], ...]


def precompile(example: Callable[[], object], *, max_tokens: int, max_sequences: int = 1) -> None:
    """Run `example`, and compile what each of its calls would need at any other size.

    Args:
        example: Makes one call of each kind on this thread, such as a short `model.generate`. It must not replay a
            CUDA graph. If it has masks or sparse blocks, give it two sequences or more.
        max_tokens: In the longest sequence.
        max_sequences: In the largest batch.
    """
    if not callable(example):
        raise TypeError(f"example must be a function that makes the calls; got {type(example).__name__}")
    for name, size in (("max_tokens", max_tokens), ("max_sequences", max_sequences)):
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a positive int; got {size!r}")
    forget_plans()
    seen: list[Key] = []
    token = planned_keys.set(seen)
    try:
        example()
    finally:
        planned_keys.reset(token)
    if not seen:
        raise ValueError("example made no call to attnkit: is the model's attention set to it?")
    keys = {other for key in seen for other in _resized(key, max_tokens, max_sequences)}
    # The compilers release the GIL. A set mixes the sizes, so that threads seldom wait for the same kernel.
    with ThreadPoolExecutor() as pool:
        list(pool.map(_compile, keys))


def _compile(key: Key) -> None:
    # A size may be more than a variant's table holds, or a back end takes.
    with contextlib.suppress(ValueError):
        plan.__wrapped__(key)
        if any(name == "plan" for name, *_ in key):
            schedule.__wrapped__(tuple(entry for entry in key if entry[0] != "plan"))


def _ladder(most: int) -> list[int]:
    """Two sizes in each octave."""
    return sorted({min(size << octave >> 1, most) for octave in range(most.bit_length() + 1) for size in (2, 3)})


def _resized(key: Key, most_tokens: int, most_sequences: int) -> Iterator[Key]:
    entries = {name: rest for name, *rest in key if name != "plan_terms"}
    specs = {name: Spec(tuple(x[0]), *x[1:]) for name, x in entries.items() if len(x) > 2}
    paged, dense = "page_table" in specs, len(specs["q"].shape) == 4
    decodes = specs["q"].shape[1] == 1 if dense else paged and "cu_seqlens_q" not in specs
    # Cross-attention keeps one side's length while the other's changes.
    own_keys = [specs["k"].shape[1]] * dense
    kinds_of_row = [(0, 1), (1, 1), (1, ALIGNED_KEYS)] if specs.keys() & {"bias", "mask"} else [None]
    for count, queries, rows in itertools.product(
        _ladder(most_sequences), [1] if decodes else _ladder(most_tokens), kinds_of_row
    ):
        for keys in {queries, most_tokens, *own_keys}:
            keys = keys if rows is None else ceil_div(keys, ALIGNED_KEYS) * ALIGNED_KEYS - rows[0]
            new = {
                name: _with_axes(name, specs[name], axes, rows[1] if rows else 1)
                for name, axes in _axes(specs, entries.get("sparse", [(1, 1)])[0], count, queries, keys).items()
                if name in specs
            }
            yield tuple((name, *new.get(name, rest)) for name, rest in entries.items())


def _axes(specs: dict[str, Spec], block: Any, count: int, queries: int, keys: int) -> dict[str, tuple[Any, ...]]:
    """The new sizes of each tensor's last axes. None keeps one."""
    axes: dict[str, tuple[Any, ...]] = dict.fromkeys(("q_lens", "kv_lens", "q_offset"), (count,))
    axes |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (count + 1,))
    axes["blocks"] = count, None, ceil_div(queries, int(block[0])), ceil_div(keys, int(block[1]))
    if len(specs["q"].shape) == 4:
        rows, columns, pairs = (count, queries), (count, keys), (count, None, queries, keys)
    else:
        rows, columns, pairs = (count * queries,), (count * keys,), (count * queries, None, keys)  # type: ignore[assignment]
    if "page_table" in specs:
        axes |= {"page_table": (count, ceil_div(keys, specs["k"].shape[1])), "draft_mask": (*rows, None)}
    else:
        axes |= dict.fromkeys("kv", (*columns, None, None))
    return axes | dict.fromkeys(("q", "out"), (*rows, None, None)) | dict.fromkeys(("bias", "mask"), pairs)


def _with_axes(name: str, x: Spec, axes: tuple[Any, ...], row_multiple: int) -> Spec:
    """Nothing is run, so strides need to be true only where the kind of kernel, or a check, depends on them."""
    broadcasts = name in ("bias", "mask", "blocks")
    sizes = zip(x.shape, axes[len(axes) - len(x.shape) :], strict=True)
    shape = tuple(old if new is None or (broadcasts and old == 1) else new for old, new in sizes)
    if name == "out":
        return Spec.new(shape, x.dtype, x.device)._replace(aligned=x.vectorized)
    if broadcasts and x.strides[-1:] == (1,):
        whole = Spec.new((*shape[:-1], ceil_div(shape[-1], row_multiple) * row_multiple), x.dtype, x.device)
        return x._replace(
            shape=shape, strides=tuple(old and new for old, new in zip(x.strides, whole.strides, strict=True))
        )
    return x._replace(shape=shape)
