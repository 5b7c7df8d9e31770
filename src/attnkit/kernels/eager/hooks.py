"""Runs a variant's hooks in torch operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hooks.graph import FUNCTIONS, REDUCTIONS, Node, along_columns, walk
from ...hooks.intervals import bounds
from ...hooks.tape import outside
from ...metadata import Requests
from ...problem import Problem, Tensors

HELD = 1 << 22
"""Items of vectors that go through a hook at once."""
WORTH_SKIPPING = 256
"""Hidden keys in a row."""

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*FUNCTIONS, "add", "sub", "mul", "abs", "lt", "le", "eq", "where")},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift},
    **{"min": torch.minimum, "max": torch.maximum},
    # Hooks also run on pairs that are hidden, so a divisor of 0 must not raise.
    "floordiv": lambda a, b: a // (b + (b == 0)),
    "mod": lambda a, b: a % (b + (b == 0)),
}


class Evaluator:
    """Variables are tensors that broadcast together. Items of a vector, or keys, run along the last axis."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.hooks, self._problem, self._tensors, self._device = problem.hooks, problem, tensors, problem.q.device
        self.dtype = torch.promote_types(problem.q.dtype, torch.float32)
        self._dtypes = {bool: torch.bool, int: torch.int64, float: self.dtype}

    @functools.cached_property
    def _offsets(self) -> Tensor:
        return Requests.of(self._problem, self._tensors).offset

    def __call__(self, root: Node, **variables: Tensor) -> Tensor:
        nodes = walk([root], lambda node: node.op not in REDUCTIONS)
        last_use = {arg: node for node in nodes for arg in node.args}
        values: dict[Node, Tensor] = {}
        for node in nodes:
            if node.op in REDUCTIONS:
                values[node] = self._reduced(node, variables)
            else:
                values[node] = self._value(node, [values[arg] for arg in node.args], variables)
            for arg in node.args:
                if last_use[arg] is node:
                    values.pop(arg, None)
        return values[root]

    def _value(self, node: Node, args: list[Tensor], variables: dict[str, Tensor]) -> Tensor:
        dtype = self._dtypes[node.kind]
        if node.op == "constant":
            # A float too large for the dtype becomes infinite, where `full` would raise.
            large = node.kind is float and abs(node.value) > torch.finfo(dtype).max
            return torch.full((), node.value * torch.inf if large else node.value, dtype=dtype, device=self._device)
        if node.op == "variable":
            return variables["kv"] - variables["q"] if node.value == "distance" else variables[node.value]
        if node.op == "fetch":
            table = self._problem.view(self._tensors, node.value)
            kept = [index.clamp(0, size - 1) for index, size in zip(args, table.shape, strict=True)]
            # An index with no dims would be read on the host.
            found = table[tuple(torch.atleast_1d(index) for index in kept)].to(dtype)
            inside = functools.reduce(operator.and_, map(operator.eq, kept, args), found.new_ones((), dtype=torch.bool))
            return found.where(inside, outside(node.kind))
        if node.op == "row":
            return args[1] - self._offsets[torch.atleast_1d(args[0])]
        if node.op == "read":
            x, index = args[1], torch.atleast_1d(args[0].clamp(0, args[1].shape[-1] - 1))
            return x.index_select(-1, index) if index.ndim == 1 else x.gather(-1, index.expand(*x.shape[:-1], -1))
        if node.op in ("least", "most"):
            return args[0].amin() if node.op == "least" else args[0].amax()
        if node.op in ("cast", "widen", "round"):
            return args[0].to(node.value or dtype).to(dtype)
        return _OPERATIONS[node.op](*args)

    def _reduced(self, node: Node, variables: dict[str, Tensor]) -> Tensor:
        index, term = node.args
        steps = torch.arange(index.high + 1, device=self._device)
        if along_columns(node):
            terms = torch.broadcast_tensors(self(term, **{**variables, index.value: steps}), steps)[0]
            return getattr(terms, node.op)(-1, keepdim=True)
        return functools.reduce(
            _OPERATIONS[REDUCTIONS[node.op]], (self(term, **{**variables, index.value: step}) for step in steps)
        )

    def vectors(self, root: Node, x: Tensor, **variables: Tensor) -> Tensor:
        lane = torch.arange(x.shape[-1], device=self._device)
        return self(root, x=x.to(self.dtype), lane=lane, **variables).expand(x.shape)


class Scorer(NamedTuple):
    """The score and mask hooks, for rows as [batch, head, row, 1]. An axis of size 1 broadcasts."""

    evaluate: Evaluator
    sequence: Tensor
    heads: int
    position: Tensor
    first_key: Tensor | int
    """The position of key 0."""

    def at(self, root: Node, rows: slice, keys: slice, **more: Tensor) -> Tensor:
        def own(x: Any) -> Any:
            return x[:, :, rows] if isinstance(x, Tensor) and x.shape[2] > 1 else x

        device = self.position.device
        head = torch.arange(self.heads, device=device).view(1, -1, 1, 1)
        position, sequence = own(self.position), own(self.sequence)
        # What depends only on distance is worked out once for each diagonal: as the last row, with more keys.
        relative = root.kind is float and root.uses - {"b", "h"} == {"distance"} and isinstance(self.first_key, int)
        diagonals = relative and position.is_cpu and sequence.shape[2] == 1 and bool((position.diff(dim=2) == 1).all())
        position, more_keys = (position[:, :, -1:], position.shape[2] - 1) if diagonals else (position, 0)
        key = torch.arange(keys.start, keys.stop + more_keys, device=device).view(1, 1, 1, -1) + own(self.first_key)
        value = self.evaluate(root, b=sequence, h=head, q=position, kv=key, **more)
        value = value.view((1,) * (4 - value.ndim) + value.shape)
        return value[:, :, 0].unfold(2, keys.stop - keys.start, 1).flip(2) if diagonals else value

    def scores(self, s: Tensor, rows: slice, keys: slice) -> Tensor:
        hooks = self.evaluate.hooks
        if hooks.score is None:
            return s
        return torch.mul(self.at(hooks.score, rows, keys, s=s * hooks.gain).expand_as(s), hooks.unit, out=s)

    def runs(self, rows: slice, keys: range) -> list[range]:
        """The stretches of these keys that the mask may show to some of these rows. This reads values on the host."""
        if (mask := self.evaluate.hooks.mask) is None:
            return [keys]
        maybe, _, loose = bounds(mask, frozenset("b" if self.sequence.numel() == 1 else ""))
        step = max(HELD // (len(self.sequence) * self.heads * (rows.stop - rows.start)), 16) if loose else len(keys)
        pieces = (slice(at, min(at + step, keys.stop)) for at in keys[::step])
        seen = [
            self.at(mask if loose else maybe, rows, x).flatten(0, 2).any(0).expand(x.stop - x.start) for x in pieces
        ]
        shown = torch.cat(seen).nonzero()[:, 0] + keys.start
        runs = shown.tensor_split((shown.diff() > WORTH_SKIPPING).nonzero()[:, 0] + 1)
        return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def scorer(problem: Problem, tensors: Tensors, sequence: Any, position: Tensor, first_key: Any = 0) -> Scorer:
    """From values for each [batch, row], or ints."""
    sequence = position.new_full((1, 1), sequence) if isinstance(sequence, int) else sequence
    shaped = (x[:, None, :, None] if isinstance(x, Tensor) else x for x in (sequence, position, first_key))
    return Scorer(Evaluator(problem, tensors), next(shaped), problem.q.shape[2], *shaped)


class Places(NamedTuple):
    """Of each token, as [batch, token]."""

    sequence: Tensor
    position: Tensor
    real: Tensor


def places(problem: Problem, tensors: Tensors, keys: bool = False) -> Places:
    each, device = Requests.of(problem, tensors), problem.q.device
    size, tokens = (problem.k if keys else problem.q).shape[:2]
    token, length = torch.arange(tokens, device=device)[None], each.kv_len if keys else each.q_len
    if problem.packed:
        starts = length.cumsum(0) - length
        # Tokens past the last offset fall to the last sequence, as rows past its length.
        owner = (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
        token = token - starts[owner]
    else:
        owner = torch.arange(size, device=device)[:, None]
    position = token if keys else token + each.offset[owner]
    return Places(*torch.broadcast_tensors(owner, position, token < length[owner]))


def _chunks(x: Tensor, where: Places) -> Any:
    """Slices of x's tokens, each with its variables and its real tokens, shaped for [batch, token, head, item]."""
    size, tokens, heads, dim = x.shape
    step, head = max(HELD // max(size * heads * dim, 1), 1), torch.arange(heads, device=x.device)[:, None]
    for first in range(0, tokens, step):
        part = slice(None), slice(first, first + step)
        sequence, position, real = (each[part][..., None, None] for each in where)
        yield part, {"b": sequence, "h": head, "q": position, "kv": position}, real


def transformed(problem: Problem, tensors: Tensors, name: str) -> Tensor:
    """A dense or packed q or k after its hook."""
    x, evaluate = problem.view(tensors, name), Evaluator(problem, tensors)
    root, new = (
        problem.hooks.query if name == "q" else problem.hooks.key,
        torch.empty_like(x, memory_format=torch.contiguous_format),
    )
    assert root is not None
    for part, variables, real in _chunks(x, places(problem, tensors, name == "k")):
        new[part] = evaluate.vectors(root, x[part], **variables).where(real, 0)
    return new


def finish(problem: Problem, tensors: Tensors) -> None:
    """Apply the state and output hooks to `out` and `lse`, in place."""
    out, evaluate, hooks = problem.view(tensors, "out"), Evaluator(problem, tensors), problem.hooks
    lse = problem.view(tensors, "lse") if "lse" in problem.specs else None
    assert hooks.output is not None and hooks.lse is not None
    for part, variables, real in _chunks(out, places(problem, tensors)):
        if lse is not None:
            variables["lse"] = lse[part].to(evaluate.dtype)
        out[part] = evaluate.vectors(hooks.output, out[part], **variables).where(real, 0)
        if lse is not None:
            lse[part] = torch.where(real, evaluate(hooks.lse, **variables), lse[part])
