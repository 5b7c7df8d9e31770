"""A rank's keys and values as bytes, so that any run of its spans is a run of those."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backend.compiled import Compiled
from ..backend.passes import Pass
from ..problem import Spec
from ..selection import backend_of, look_up, problem_of
from .shares import Share, consecutive, overlap
from .team import as_bytes
from .whole import Whole, shaped_like, tokens

ALIGNMENT = 128


class Plain:
    """Token by token, with each head's value behind its key."""

    def __init__(self, k: Tensor, v: Tensor, sent: range) -> None:
        """`sent` are its own tokens that any rank needs."""
        self._own, self._first, self._dims = (k, v), sent.start, (k.shape[3], v.shape[3])
        self._token = k.shape[0], k.shape[2], sum(self._dims)
        self._each = math.prod(self._token) * k.itemsize
        self._data = as_bytes(torch.cat([tokens(x, sent).transpose(0, 1) for x in (k, v)], 3))

    def size(self, share: Share, columns: range) -> int:
        """The bytes of these tokens of that share."""
        return len(columns) * self._each

    def outgoing(self, columns: range) -> Tensor:
        return self._data[(columns.start - self._first) * self._each :][: len(columns) * self._each]

    def opened(self, data: Tensor | None, share: Share, first: int, columns: range) -> dict[str, Any]:
        """The arguments for these tokens, from bytes that start at token `first`. None stands for its own."""
        if data is None:
            k, v = (tokens(x, columns) for x in self._own)
        else:
            rows = data.view(self._own[0].dtype).view(-1, *self._token)[columns.start - first : columns.stop - first]
            k, v = rows.transpose(0, 1).split_with_sizes(self._dims, 3)
        return {"k": k, "v": v}


def eight_bits(whole: Whole, q: Tensor, k: Tensor, v: Tensor) -> tuple[str, str] | None:
    """The back end and the precision, if our kernels would make 8-bit copies in a step of these shapes."""
    problem = whole.problem
    # A slice of such a mask can come to pad keys, which the copies would have had to know.
    if problem.allowed == "exact" or "mask" in problem.pairwise or not (q.numel() and k.numel()):
        return None
    step = whole.part("loop", range(q.shape[1]), range(k.shape[1]), q, k, v, inside=True)
    return look_up(_format, step)[0]


@functools.lru_cache(maxsize=256)
def _format(key: tuple[Any, ...]) -> tuple[str, str] | None:
    backend = backend_of(problem := problem_of(key))
    precision = backend.precision(problem)[0]
    return (backend.name, precision) if isinstance(backend, Compiled) and precision != "exact" else None


@functools.lru_cache(maxsize=256)
def _copying(key: tuple[Any, ...]) -> Pass:
    backend = backend_of(problem := problem_of(key))
    assert isinstance(backend, Compiled)
    return backend.copying_keys(replace(problem, precision=problem.allowed))


class Quantised:
    """Span by span, as the 8-bit copies that the kernels read. Their owner makes them, once."""

    def __init__(
        self, whole: Whole, form: tuple[str, str], q: Tensor, k: Tensor, v: Tensor, shares: list[Share]
    ) -> None:
        """`shares` are those of its own queries and keys."""
        self._whole, self._like, self._share = whole, (k, v), shares[1]
        self._form = dict(zip(("backend", "precision"), form, strict=True))
        self._records: dict[int, dict[str, Spec]] = {}
        self._data = k.new_empty(self.size(self._share, range(self._share.tokens)), dtype=torch.uint8)
        # Any queries will do as the sample that says which channels are large.
        queries, rows = max(shares[0].placed(), key=lambda x: len(x[0]), default=(range(0), range(0)))
        for keys, columns in self._share.placed():
            own = tokens(q, rows), tokens(k, columns), tokens(v, columns)
            arguments = whole.part("loop", queries, keys, *own, inside=True) | {"sparse": None, "variant": None}
            fill, tensors = look_up(_copying, arguments | self._form)
            room = self._views(self._data, self._share, 0, columns)
            if "v" in room:
                room.pop("v").copy_(own[2])
            fill(tensors | room)

    def _record(self, keys: range) -> dict[str, Spec]:
        if len(keys) not in self._records:
            from ..kernels.eight_bit.prepass import key_copies

            k, v = (Spec.new((len(x), len(keys), *x.shape[2:]), x.dtype, x.device) for x in self._like)
            problem = self._whole.problem
            copies = key_copies(
                replace(problem, specs=problem.specs | {"k": k, "v": v}, precision=self._form["precision"])
            )
            self._records[len(keys)] = copies if "v8" in copies else copies | {"v": v}
        return self._records[len(keys)]

    def size(self, share: Share, columns: range) -> int:
        spans = (keys for keys, place in share.placed() if overlap(place, columns))
        return sum(_room(spec) for keys in spans for spec in self._record(keys).values())

    def outgoing(self, columns: range) -> Tensor:
        return self._data[self.size(self._share, range(columns.start)) :][: self.size(self._share, columns)]

    def _views(self, data: Tensor, share: Share, first: int, columns: range) -> dict[str, Tensor]:
        record = self._record(next(keys for keys, place in share.placed() if place == columns))
        places = consecutive(map(_room, record.values()), self.size(share, range(first, columns.start)))
        return {
            name: data[place.start : place.stop].view(spec.dtype).as_strided(spec.shape, spec.strides)
            for (name, spec), place in zip(record.items(), places, strict=True)
        }

    def opened(self, data: Tensor | None, share: Share, first: int, columns: range) -> dict[str, Any]:
        unread = {name: shaped_like(x, len(columns)) for name, x in zip("kv", self._like, strict=True)}
        source = (self._data, share, 0) if data is None else (data, share, first)
        return unread | self._views(*source, columns) | self._form


def _room(spec: Spec) -> int:
    size = math.prod(spec.shape) * spec.dtype.itemsize
    return size + -size % ALIGNMENT
