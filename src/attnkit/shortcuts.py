"""Calls in another form than ours, such as a layer's or SDPA's.

Checking and reshaping their tensors takes longer than a small call, and changes no address. So once a call has turned
out to make nothing but views, the next one like it goes straight to its kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from . import dispatch, writing
from .claiming import claim_out, refuse_input_as_out
from .forward_only import needs_grad, recording
from .hardware import usable
from .problem import Addressed, Result, Spec, joinable
from .recalling import recall, remember
from .selection import expanded, signature

Arguments = dict[str, Any]
Finish = Callable[[Tensor, Tensor | None], Result]
Form = Callable[..., tuple[Arguments, Finish]]
"""From a call's arguments to ours, and what takes our result back. It may depend only on its constants,
and on what `signature` sees. Each tensor keeps its name, and `new_k` and `new_v` are stored in the cache first.
If it has made `kv_lens`, then `lengths_from` has the name of their source, and what `deriving` adds to that."""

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
    if recording():
        refuse_input_as_out(arguments)
        out, lse = _long_way(*form(arguments, *constants), first)
    else:
        kind, flat = (form, constants), expanded(arguments, dims)
        out, lse = recall(flat, first, kind) or _first_time(*form(arguments, *constants), first, flat, kind)
    return out if lse is None else (out, lse)


def _apart(arguments: Arguments) -> tuple[Arguments, list[Any] | None]:
    """The arguments of attention, and those of `writing.write` if there are new tokens."""
    stored = [arguments.get(_STORED.get(name, name)) for name in writing.NAMES] if "new_k" in arguments else None
    return {name: x for name, x in arguments.items() if name not in ("new_k", "new_v", "lengths_from")}, stored


def _long_way(arguments: Arguments, finish: Finish, first: Callable[[], None] | None) -> Result:
    own, stored = _apart(arguments)
    found = dispatch.dispatch(own, functools.partial(writing.write, *stored) if stored else first)
    return finish(*found) if isinstance(found, tuple) else finish(found, None)


def _first_time(
    arguments: Arguments, finish: Finish, first: Callable[[], None] | None, flat: Arguments, kind: Hashable
) -> Result:
    """`arguments` are what the form has made of `flat`."""
    given = signature(flat)[1]
    if "out" in given:
        claim_out(given)
    if needs_grad(given.values()):
        return _long_way(arguments, finish, first)
    own, stored = _apart(arguments)
    run, tensors = dispatch.planned(own)
    if stored:
        writing.write(*stored)
    elif first is not None:
        first()
    taken = tensors | {name: arguments[name] for name in ("new_k", "new_v") if arguments.get(name) is not None}
    out, lse = run(tensors)
    result = finish(out, lse)
    if not isinstance(run, Addressed) or result[1] is not lse or result[0].data_ptr() != out.data_ptr():
        return result
    taken = taken | {"out": out} if "out" in given else {name: x for name, x in taken.items() if name != "out"}
    source, added = arguments.get("lengths_from", (None, None))
    if source:
        del taken["kv_lens"]
    store = stored and writing.planned(*stored)[0]
    viewed = all(name in given and x.data_ptr() == given[name].data_ptr() for name, x in taken.items())
    if not viewed or ((store or source) and not joinable(run)) or (store and not joinable(store)):
        return result
    short = run if "out" in given else run.returning(Spec.of(result[0]))
    short = short.after(store.renamed(_STORED)) if store else short
    if source:
        from .kernels.paged.deriving import program

        short = short.after(program(source, Spec.of(given[source]), added, usable(out.device)).load())
    remember(flat, short, kind, writes=bool(store))
    return result
