"""Tensors within a hook. Each is a function from an index to an expression, so a view is only arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .elementwise import ELEMENTWISE, to
from .graph import Node, apply, cast, constant, make, variable, where

Index = tuple[Node, ...]
_ZERO = constant(0)
_REDUCTIONS = itertools.count()
"""Gives each an index of its own, since they nest."""


class Array:
    def __init__(self, shape: Sequence[int], at: Callable[[Index], Node]) -> None:
        self.shape, self.at = tuple(shape), functools.cache(at)
        self.first = self.at((_ZERO,) * len(shape))
        self.bare: list[tuple[Node, int]] = []
        """Each variable that picked it as an index by itself, with the size that it must stay within."""

    def axis(self, dim: int, added: int = 0) -> int:
        count = max(len(self.shape) + added, 1)
        if not -count <= dim < count:
            raise ValueError(f"a tensor of shape {list(self.shape)} has no dim {dim}")
        return dim % count

    def along(self, dim: int, size: int, source: Callable[[Node], Node]) -> Array:
        """With that dim resized, and each of its items taken from item `source(i)`."""
        d = self.axis(dim)
        return Array(_put(self.shape, d, size), lambda i: self.at(_put(i, d, source(i[d]))))

    def spread(self, index: Index) -> Node:
        """The element that broadcasts to this index."""
        own = index[len(index) - len(self.shape) :]
        return self.at(tuple(_ZERO if size == 1 else i for i, size in zip(own, self.shape, strict=True)))


def scalar(x: Any) -> Array:
    return x if isinstance(x, Array) else Array((), lambda _: constant(x))


def _put(items: tuple[Any, ...], at: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:at], *new, *items[at + 1 :])


def _sizes(given: Sequence[Any]) -> list[int]:
    """Torch takes sizes and dims one by one, or in a list."""
    return list(given[0] if len(given) == 1 and isinstance(given[0], list) else given)


def elementwise(function: Callable[..., Node], *args: Any, **kwargs: Any) -> Array:
    def element(x: Any, index: Index) -> Any:
        return x.spread(index) if isinstance(x, Array) else constant(x) if isinstance(x, (int, float)) else x

    shapes = [x.shape for x in (*args, *kwargs.values()) if isinstance(x, Array)]
    sizes = [set(each) - {1} for each in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    if any(len(each) > 1 for each in sizes):
        raise ValueError(f"the shapes {[list(shape) for shape in shapes]} do not broadcast")
    return Array(
        [max(each, default=1) for each in reversed(sizes)],
        lambda i: function(*(element(x, i) for x in args), **{name: element(x, i) for name, x in kwargs.items()}),
    )


def getitem(x: Array, *items: Any) -> Array:
    if any(isinstance(item, (list, bool, float)) or getattr(item, "first", _ZERO).kind is not int for item in items):
        raise TypeError("an index must be an integer, a tensor of integers, a slice, None or ...")
    if sum(isinstance(item, Array) and bool(item.shape) for item in items) > 1:
        raise TypeError("only one index may be a vector")
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise ValueError(f"a tensor of shape {list(x.shape)} got {len(items)} indices")
    if ... in items:
        items = _put(items, items.index(...), *[slice(None)] * spare)
    dim, bare = 0, []
    for item in items:
        if item is None:
            x, dim = unsqueeze(x, dim), dim + 1
        elif isinstance(item, slice):
            kept = range(x.shape[dim])[item]
            x, dim = x.along(dim, len(kept), lambda i, kept=kept: i * kept.step + kept.start), dim + 1  # type: ignore[misc]
        else:
            index = scalar(item)
            bare += [(index.first, x.shape[dim])] * (index.first.op == "variable")
            x, dim = _select(x, dim, index), dim + len(index.shape)
    x.bare = x.bare + bare
    return x


def _select(x: Array, dim: int, index: Array) -> Array:
    size, stop = x.shape[dim], dim + len(index.shape)
    if not index.shape and index.first.constant and not -size <= index.first.value < size:
        raise ValueError(f"index {index.first.value} is outside a dim of size {size}")

    def at(i: Index) -> Node:
        chosen = index.at(i[dim:stop])
        return x.at((*i[:dim], where(chosen < 0, chosen + size, chosen), *i[stop:]))

    return Array(_put(x.shape, dim, *index.shape), at)


def reshape(x: Array, *shape: Any) -> Array:
    sizes, count = _sizes(shape), math.prod(x.shape)
    sizes = [count // max(-math.prod(sizes), 1) if size == -1 else size for size in sizes]
    if math.prod(sizes) != count:
        raise ValueError(f"shape {list(x.shape)} cannot become {sizes}")

    def at(index: Index) -> Node:
        flat = sum((i * math.prod(sizes[d + 1 :]) for d, i in enumerate(index)), _ZERO)
        return x.at(tuple(flat // math.prod(x.shape[d + 1 :]) % size for d, size in enumerate(x.shape)))

    return Array(sizes, at)


def unsqueeze(x: Array, dim: int) -> Array:
    d = x.axis(dim, 1)
    return Array((*x.shape[:d], 1, *x.shape[d:]), lambda i: x.at(_put(i, d)))


def transpose(x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    def swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
        return _put(_put(items, a, items[b]), b, items[a])

    a, b = x.axis(dim0), x.axis(dim1)
    return Array(swapped(x.shape), lambda i: x.at(swapped(i)))


def cat(tensors: list[Array], dim: int = 0) -> Array:
    def joined(a: Array, b: Array) -> Array:
        d = a.axis(dim)
        if _put(a.shape, d) != _put(b.shape, d):
            raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} do not join on dim {dim}")
        n = a.shape[d]
        return Array(_put(a.shape, d, n + b.shape[d]), lambda i: where(i[d] < n, a.at(i), b.at(_put(i, d, i[d] - n))))

    return functools.reduce(joined, [x for x in tensors if 0 not in x.shape] or tensors)


def flip(x: Array, *given: Any, dims: Any = None) -> Array:
    for dim in _sizes(given or [dims]):
        x = x.along(dim, x.shape[dim], constant(x.shape[dim] - 1).__sub__)
    return x


def repeat(x: Array, *counts: Any) -> Array:
    sizes = _sizes(counts)
    x = reshape(x, *[1] * (len(sizes) - len(x.shape)), *x.shape)
    shape = [size * count for size, count in zip(x.shape, sizes, strict=True)]
    return Array(shape, lambda index: x.at(tuple(i % size for i, size in zip(index, x.shape, strict=True))))


def _on_dim(x: Array, dim: int | None, times: int, source: Callable[[Node, int], Node]) -> Array:
    """No dim means all items in a row."""
    x, dim = (reshape(x, -1), 0) if dim is None else (x, dim)
    size = x.shape[x.axis(dim)]
    return x.along(dim, size * times, lambda i: source(i, size))


def roll(x: Array, shifts: int, dims: int | None = None) -> Array:
    rolled = _on_dim(x, dims, 1, lambda i, size: (i + -shifts % size) % size)
    return reshape(rolled, *x.shape) if dims is None else rolled


def reduce(op: str, x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    def one(x: Array, d: int) -> Array:
        def at(index: Index) -> Node:
            term = x.at((*index[:d], step, *index[d + keepdim :]))
            term = cast(term, float if term.kind is float else int)
            return make(op, (step, term), term.kind)

        if x.shape[d] == 0:
            raise ValueError("it got no items")
        step = variable(f"index{next(_REDUCTIONS)}", 0, x.shape[d] - 1)
        return Array(_put(x.shape, d, *[1] * keepdim), at)

    dims = range(len(x.shape)) if dim is None or not x.shape else map(x.axis, _sizes([dim]))
    return functools.reduce(one, sorted(dims, reverse=True), elementwise(to, x, dtype=dtype))


def mean(x: Array, dim: Any = None, keepdim: bool = False, fewer: int = 0) -> Array:
    total = reduce("sum", x, dim, keepdim)
    return elementwise(Node.__truediv__, total, math.prod(x.shape) // math.prod(total.shape) - fewer)


def variance(x: Array, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: int = 1) -> Array:
    squares = elementwise(lambda x, centre: (x - centre) * (x - centre), x, mean(x, dim, True))
    return mean(squares, dim, keepdim, correction * unbiased)


def norm(x: Array, p: Any = 2, dim: Any = None, keepdim: bool = False, *, ord: Any = None, **unset: None) -> Array:
    p, power = ord if ord is not None else 2 if p in ("fro", None) else p, ELEMENTWISE["pow"]
    if not p > 0 or any(unset.values()):
        raise ValueError("it takes only a positive order, dim and keepdim")
    if p == math.inf:
        return reduce("amax", elementwise(abs, x), dim, keepdim)
    return elementwise(power, reduce("sum", elementwise(power, elementwise(abs, x), p), dim, keepdim), 1 / p)


def normalize(x: Array, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Array:
    return elementwise(lambda x, size: x / apply("max", size, eps), x, norm(x, p, dim, True))


def rms_norm(x: Array, normalized_shape: list[int], weight: Any = None, eps: float | None = None) -> Array:
    square = mean(elementwise(Node.__mul__, x, x), list(range(-len(normalized_shape), 0)), True)
    gain = elementwise(lambda square: apply("rsqrt", square + (2.0**-23 if eps is None else eps)), square)
    return elementwise(lambda x, gain, weight: x * gain * weight, x, gain, weight or 1)


def layer_norm(x: Array, normalized_shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Array:
    centred = elementwise(Node.__sub__, x, mean(x, list(range(-len(normalized_shape), 0)), True))
    return elementwise(Node.__add__, rms_norm(centred, normalized_shape, weight, eps), bias or 0)


def matmul(a: Array, b: Array) -> Array:
    if not (a.shape and len(b.shape) in (1, 2) and a.shape[-1] == b.shape[0]):
        raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    return reduce("sum", elementwise(Node.__mul__, unsqueeze(a, -1) if b.shape[1:] else a, b), -len(b.shape))


def _extreme(op: str) -> Callable[..., Array]:
    def call(x: Array, other: Any = None, **unknown: Any) -> Array:
        if unknown or not isinstance(other, Array | None):
            raise TypeError(f"with a dim it also gives indices: use a{op}")
        return reduce(f"a{op}", x) if other is None else elementwise(functools.partial(apply, op), x, other)

    return call


def _quantifier(op: str) -> Callable[..., Array]:
    truth = functools.partial(elementwise, ELEMENTWISE["bool"])
    return lambda x, dim=None, keepdim=False: truth(reduce(op, truth(x), dim, keepdim))


def arange(*ends: Any, step: Any = 1, dtype: Any = None, **_: Any) -> Array:
    start, stop, step = (*(0, *ends)[len(ends) > 1 :], step)[:3]
    kind = float if float in map(type, (start, stop, step)) else int
    return Array([math.ceil((stop - start) / step)], lambda i: to(cast(i[0], kind) * step + start, dtype=dtype))


def tensor(data: Any, dtype: Any = None, **_: Any) -> Array:
    whole = cat([unsqueeze(tensor(item), 0) for item in data]) if isinstance(data, list) else scalar(data)
    return elementwise(to, whole, dtype=dtype)


def full(size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Array:
    return Array(_sizes([size]), lambda _: to(scalar(fill_value).first, dtype=dtype))


def _new(make: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *args, dtype=None, **_: elementwise(to, make(*args), dtype or scalar(x.first))


def _embedding(x: Array, weight: Array, max_norm: None = None, **_: Any) -> Array:
    if max_norm is not None:
        raise ValueError("max_norm would change the table")
    return getitem(weight, x)


_SPELLINGS: dict[str, Callable[..., Array]] = {
    "__getitem__": getitem,
    "reshape view": reshape,
    "flatten": lambda x, start_dim=0, end_dim=-1: reshape(
        x, *x.shape[: x.axis(start_dim)], -1, *x.shape[x.axis(end_dim) + 1 :]
    ),
    "unflatten": lambda x, dim, sizes: reshape(x, *_put(x.shape, x.axis(dim), *sizes)),
    "view_as reshape_as": lambda x, other: reshape(x, *other.shape),
    "unsqueeze": unsqueeze,
    "squeeze": lambda x, dim=None: reshape(
        x, [size for d, size in enumerate(x.shape) if size != 1 or (dim is not None and d != x.axis(dim))]
    ),
    "transpose t": transpose,
    "cat concat concatenate": cat,
    "stack": lambda tensors, dim=0: cat([unsqueeze(x, dim) for x in tensors], dim),
    "flip": flip,
    "roll": roll,
    "repeat": repeat,
    "repeat_interleave": lambda x, repeats, dim=None: _on_dim(x, dim, repeats, lambda i, _: i // repeats),
    **{op: functools.partial(reduce, op) for op in ("sum", "amax", "amin")},
    **{op: _extreme(op) for op in ("max", "min")},
    "any": _quantifier("amax"),
    "all": _quantifier("amin"),
    "mean": mean,
    "var": variance,
    "std": lambda *args, **kwargs: elementwise(ELEMENTWISE["sqrt"], variance(*args, **kwargs)),
    "norm linalg_vector_norm": norm,
    "normalize": normalize,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "matmul dot mv __matmul__": matmul,
    "linear": lambda x, weight, bias=None: elementwise(Node.__add__, matmul(x, transpose(weight)), bias or 0),
    "embedding": _embedding,
    "arange": arange,
    "tensor as_tensor scalar_tensor": tensor,
    "full": full,
    "zeros": lambda *size, **target: full(_sizes(size), 0.0, **target),
    "ones": lambda *size, **target: full(_sizes(size), 1.0, **target),
    "new_tensor": _new(tensor),
    "new_full": _new(full),
    "new_zeros": _new(lambda *size: full(_sizes(size), 0)),
    "new_ones": _new(lambda *size: full(_sizes(size), 1)),
}
OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: functools.partial(elementwise, function) for name, function in ELEMENTWISE.items()},
    **{name: function for names, function in _SPELLINGS.items() for name in names.split()},
}
"""All that a hook may do, by torch's names."""
