"""The back ends' names: third parties', and the one that a block of code asks for."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from importlib import metadata
from typing import Any

from .backend import BACKENDS
from .backend.base import Backend, using
from .backend.outside.external import External
from .backend.outside.libraries import Unavailable
from .backend.outside.sparge import Sparge

GROUP = "attnkit.backends"


class _Broken(External):
    """An entry point that did not load."""

    def __init__(self, reason: str) -> None:
        super().__init__(lambda q, k, v: None, lse=False)
        self.reason = reason

    def absent(self) -> str:
        return self.reason


def register_backend(name: str, backend: Callable[..., Any] | External) -> None:
    """Make a function with FlashAttention's arguments a back end that calls can name. See `External`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a string that is not empty; got {name!r:.60}")
    if name == "auto" or name in BACKENDS:
        raise ValueError(f"there is a back end called {name!r} already: choose another name")
    BACKENDS[name] = _named(name, backend)


def _named(name: str, backend: Callable[..., Any] | External) -> External:
    named = copy.copy(backend) if isinstance(backend, External) else External(backend)
    named.name = name
    return named


def _load(point: metadata.EntryPoint) -> None:
    try:
        found = _named(point.name, point.load())
    except Exception as error:  # One package's fault must not hide the other back ends.
        found = _named(point.name, _Broken(f"{point.value} does not load ({type(error).__name__}: {error})"))
    BACKENDS.setdefault(point.name, found)


def everything() -> dict[str, Backend]:
    """All back ends, with those that installed packages declare."""
    for point in metadata.entry_points(group=GROUP):
        if point.name not in BACKENDS:
            _load(point)
    return BACKENDS


def find(name: Any) -> Backend | None:
    """None for "auto"."""
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str) or not (name == "auto" or name in BACKENDS or name in everything()):
        raise ValueError(f"backend must be one of {', '.join(map(repr, ['auto', *everything()]))}; got {name!r}")
    return BACKENDS.get(name)


@functools.lru_cache(maxsize=1024)
def _with_processor(name: str, processor: Any) -> Backend:
    """Ring loops select at every step, and the same back end keeps its plans."""
    if name == Sparge.name:
        if not callable(processor):
            raise TypeError(f"attn_processor must be a tuned SparseAttentionMeansim; got {type(processor).__name__}")
        return Sparge(processor)
    if name == "auto" or name in everything():
        raise ValueError(f"backend={name!r} takes no attn_processor: use 'sparse_sage', or a name of your own")
    return _named(name, processor)


def resolve(name: str | Enum, processor: Any = None) -> str | Backend:
    """What to pass as `backend`. Raises at once if its library is missing."""
    name = name.value if isinstance(name, Enum) else name
    backend = find(name) if processor is None else _with_processor(name, processor)
    if backend is not None and (reason := backend.absent()):
        raise Unavailable(f"backend={name!r} cannot run: {reason}")
    return name if backend is None or processor is None else backend


def use_backend(name: str | Enum, attn_processor: Any = None) -> AbstractContextManager[None]:
    """Within this block, on this thread, calls whose back end is "auto" run on that one. See `select_backend`."""
    return using(resolve(name, attn_processor))
