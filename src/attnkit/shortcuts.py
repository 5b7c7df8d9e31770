"""Calls in another form than ours, such as a layer's or SDPA's.

Checking and reshaping their tensors takes longer than a small call, and changes no address. So once a call has turned
out to make nothing but views, the next one like it goes straight to its kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import dispatch, writing
from .backend.base import Run
from .forward_only import needs_grad, recording
from .operators import refuse_input_as_out
from .problem import Addressed, Result, Spec, Tensors
from .selection import CACHES, signature

Arguments = dict[str, Any]
Finish = Callable[[Tensor, Tensor | None], Result]
Form = Callable[..., tuple[Arguments, Finish]]
"""From a call's arguments to ours, and what takes our result back. It may depend only on its constants,
and on what `signature` sees. Each tensor keeps its name, and `new_k` and `new_v` are stored in the cache first."""

_STORED = {"key": "k", "value": "v", "k": "new_k", "v": "new_v", "cu_seqlens": "cu_seqlens_q"}
"""The names that `writing` has for a paged call's tensors, where they differ."""


def dispatch_as(
    form: Form,
    arguments: Arguments,
    constants: tuple[Hashable, ...] = (),
    dims: tuple[int, int] | None = None,
    first: Callable[[], None] | None = None,
) -> Any:
    """`dims` are those of q's and v's heads, if their shapes do not show them. `first` is as in `dispatch`."""
    known = None
    tensors: Tensors = {}
    if recording():
        refuse_input_as_out(arguments)
    else:
        try:
            key, tensors = signature(arguments, dims)
            known = None if needs_grad(tensors.values()) else _known(key, form, constants)
        except Exception:
            pass  # The long way has the message for a wrong argument.
    if "out" in tensors:
        dispatch.claim_out(tensors)
    if known:
        if first is not None:
            first()
        out, lse = known[0](tensors)
    else:
        out, lse = _long_way(*form(arguments, *constants), first, known, tensors)
    return out if lse is None else (out, lse)


@functools.lru_cache(maxsize=1024)
def _known(*call: Hashable) -> list[Run]:
    """Room for its shortcut."""
    return []


CACHES.append(_known)


def _long_way(
    arguments: Arguments, finish: Finish, first: Callable[[], None] | None, known: list[Run] | None, given: Tensors
) -> Result:
    stored = [arguments.get(_STORED.get(name, name)) for name in writing.NAMES] if "new_k" in arguments else None
    own = {name: x for name, x in arguments.items() if name not in ("new_k", "new_v")}
    if stored:
        first = functools.partial(writing.write, *stored)
    if known is None:
        found = dispatch.dispatch(own, first)
        return finish(*found) if isinstance(found, tuple) else finish(found, None)
    run, tensors = dispatch.planned(own)
    if first is not None:
        first()
    taken = tensors | {name: arguments[name] for name in ("new_k", "new_v") if arguments.get(name) is not None}
    out, lse = run(tensors)
    result = finish(out, lse)
    if not isinstance(run, Addressed) or result[1] is not lse or result[0].data_ptr() != out.data_ptr():
        return result
    taken = taken | {"out": out} if "out" in given else {name: x for name, x in taken.items() if name != "out"}
    store = stored and writing.planned(*stored)[0]
    viewed = all(name in given and x.data_ptr() == given[name].data_ptr() for name, x in taken.items())
    if viewed and (not store or isinstance(store, Addressed)):
        known[:] = [_shortcut(run if "out" in given else run.returning(Spec.of(result[0])), store, list(taken))]
    return result


def _shortcut(run: Run, store: Any, taken: list[str]) -> Run:
    if not store:
        return run
    names = [(name, ours) for name in writing.NAMES if (ours := _STORED.get(name, name)) in taken]

    def store_and_run(tensors: Tensors) -> Result:
        store({name: tensors[ours] for name, ours in names})
        torch.autograd.graph.increment_version((tensors["k"], tensors["v"]))
        return run(tensors)

    return store_and_run
