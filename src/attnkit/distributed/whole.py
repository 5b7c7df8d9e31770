"""The call over the whole sequence, as one device would get it, and the arguments of each part of it."""

from __future__ import annotations

import bisect
import functools
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backend.passes import Passes, with_lse
from ..hooks.placing import Part, hides
from ..kernels.sizes import ceil_div
from ..metadata import Requests
from ..problem import FAR, Problem, Tensors
from ..selection import backend_of, look_up, problem_of, signature
from .shares import moved, overlap

described = functools.lru_cache(maxsize=256)(problem_of)


@functools.lru_cache(maxsize=256)
def passes(key: tuple[Any, ...]) -> Passes:
    problem = problem_of(key)
    return backend_of(problem).passes(with_lse(problem))


def flattened(arguments: dict[str, Any]) -> dict[str, Any]:
    """With the numbers and tensors of the variant and the sparsity as arguments of their own."""
    key, tensors = signature(arguments)
    return {name: x for name, x, *_ in key} | tensors


def shaped_like(x: Tensor, length: int) -> Tensor:
    """A stand-in, for a tensor that nothing reads."""
    size, _, heads, dim = x.shape
    return x.new_empty(dim).expand(size, length, heads, dim)


def tokens(x: Tensor, span: range) -> Tensor:
    return x if len(span) == x.shape[1] else x[:, span.start : span.stop]


def cut(x: Tensor, axis: int, span: range) -> Tensor:
    """An axis of size 1 broadcasts."""
    return x if x.shape[axis] == 1 and span else x.narrow(axis, span.start if span else 0, len(span))


def same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()))


def band_of(problem: Problem) -> tuple[int | None, ...] | None:
    """As the option `window`. It has what `causal` and a mask hook come to."""
    return tuple(None if side >= FAR else side for side in (problem.left, problem.right)) if problem.banded else None


class Whole:
    """Its parts take `[batch, tokens, heads, dim]` tensors, with a batch of one if packed.

    Args:
        arguments: As `flattened` gives them.
        borders: The packed offsets of queries and keys, if the host knows them.
    """

    def __init__(self, arguments: dict[str, Any], borders: list[list[int]] | None) -> None:
        self.problem, self.tensors = look_up(described, arguments)
        problem, self._borders = self.problem, borders
        self.arguments = {**arguments, "causal": None, "window": band_of(problem)}
        for name in arguments.keys() & {"bias", "mask", "blocks"}:
            rank = 3 if problem.packed and name != "blocks" else 4
            self.arguments[name] = arguments[name][(None,) * (rank - arguments[name].ndim)]
        if problem.prediction is None and "blocks" not in arguments:
            self.arguments["sparse"] = None
        self._part = Part()
        self.offset = self._known_offset()
        """From a query's index in the whole tensor to that of the key at its position, if the host knows one."""

    def _known_offset(self) -> int | None:
        problem, get = self.problem, self.tensors.get
        if "q_offset" in self.tensors or not same(get("cu_seqlens_q"), get("cu_seqlens_k")):
            return None
        if not problem.ragged or problem.q_offset is not None:
            return problem.offset(problem.q.shape[1], problem.k.shape[1])
        return 0 if same(get("q_lens"), get("kv_lens")) else None

    def keep_heads(self, heads: range, kv_heads: range) -> None:
        self._part = Part(head=heads.start, kv_head=kv_heads.start)
        for name in self.tensors.keys() & {"bias", "mask", "blocks", "sinks", "share or mass"}:
            self.arguments[name] = cut(x := self.arguments[name], int(x.ndim > 1), heads)

    def seen(self, queries: range, keys: range) -> range:
        """Those of the keys that the queries may see, as far as the host can tell."""
        problem, offset = self.problem, self.offset
        if self._borders is not None:
            of_queries, of_keys = self._borders
            first, last = (min(bisect.bisect(of_queries, i), len(of_keys)) for i in (queries[0], queries[-1]))
            keys = overlap(keys, range(of_keys[first - 1], of_keys[min(last, len(of_keys) - 1)]))
        if offset is None:
            return keys
        keys = overlap(keys, range(queries.start + offset - problem.left, queries.stop + offset + problem.right))
        mask = None if problem.packed else problem.hooks.mask
        return range(0) if keys and mask is not None and hides(mask, moved(queries, offset), keys) else keys

    def inside(self, queries: range, keys: range) -> bool:
        """Whether the band shows all of these keys to all of these queries."""
        problem = self.problem
        if self.offset is None:
            return not problem.banded
        first, last = queries.start + self.offset, queries.stop - 1 + self.offset
        return last - keys.start <= problem.left and keys.stop - 1 - first <= problem.right

    @property
    def anywhere(self) -> bool:
        """Whether only the band tells one position from another, within the loop over keys."""
        problem = self.problem
        hooked = problem.hooks.scoring_uses & {"q", "kv", "distance"}
        return not (hooked or problem.ragged or problem.specs.keys() & {"bias", "mask", "blocks"})

    def all_tokens(self, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
        """The call for its heads."""
        own = {**self.arguments, **self._tokens(q, k, v), "part": self._part}
        if self.problem.prediction:
            own["sparse"] = self.predicting
        return own

    @property
    def predicting(self) -> tuple[Any, ...]:
        """The sparsity's numbers. The whole call is large enough to be predicted, whatever its parts are."""
        assert self.problem.prediction and self.problem.block_size
        return (*self.problem.block_size, *self.problem.prediction._replace(always=True))

    def _tokens(self, q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        return {"q": q[0], "k": k[0], "v": v[0]} if self.problem.packed else {"q": q, "k": k, "v": v}

    def part(
        self, stage: str, queries: range, keys: range, q: Tensor, k: Tensor, v: Tensor, inside: bool = False
    ) -> dict[str, Any]:
        """The call for one stage of the variant, on those spans. It has no sinks, and predicts nothing."""
        problem, loops = self.problem, stage == "loop"
        own: dict[str, Any] = {
            **self.arguments,
            **self._tokens(q, k, v),
            "sinks": None,
            "return_lse": problem.hooks.softmax,
        }
        first_key = keys.start if "variant" in own and not problem.packed else 0
        own["part"] = replace(
            self._part, stages=(stage,), key=first_key, negligible=problem.negligible, shares_gpu=loops
        )
        if inside or not loops:
            own["window"] = None
        for name, span in (("q_lens", queries), ("kv_lens", keys), ("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
            if name in own:
                own[name] = (own[name] - span.start).clamp_(0, len(span))
        for name in ("bias", "mask"):
            if name in own:
                own[name] = cut(cut(own[name], 2, queries), 3, keys) if loops else None
        if problem.prediction or not loops:
            own["sparse"] = None
        if problem.packed and ("variant" in own or "blocks" in own):
            own["first_rows"], own["first_keys"] = self._skipped("q", queries), self._skipped("k", keys)
        elif "blocks" in own:
            own["blocks"] = cut(cut(own["blocks"], 2, self.blocks(queries, 0)), 3, self.blocks(keys, 1))
        sees_positions = problem.hooks.scoring_uses & {"q", "distance"} if loops else problem.hooks.placed
        placed = own["window"] or sees_positions or problem.prediction
        own["q_offset"] = self._offset(queries, keys) if placed else None
        return own

    def blocks(self, span: range, axis: int) -> range:
        """The sparse blocks of a span of queries, or of keys. It starts one."""
        assert self.problem.block_size is not None
        size = self.problem.block_size[axis]
        return range(span.start // size, ceil_div(span.stop, size))

    def _skipped(self, side: str, span: range) -> Tensor:
        """Each packed sequence's tokens before the span."""
        return (span.start - self.tensors[f"cu_seqlens_{side}"][:-1]).clamp_(min=0).int()

    @functools.cached_property
    def _offsets(self) -> Tensor:
        return Requests.of(self.problem, self.tensors).offset

    def _offset(self, queries: range, keys: range) -> int | Tensor | None:
        problem = self.problem
        mirrored = same(*map(self.tensors.get, ("q_lens", "kv_lens")))
        if self.offset == 0 and mirrored and queries and queries == keys:
            return None  # The default, which is all that other libraries have for ragged calls.
        if problem.packed:
            return self._offsets + (self._skipped("q", queries) - self._skipped("k", keys))
        return (self._offsets if self.offset is None else self.offset) + (queries.start - keys.start)
