"""Common variants. Each is a few lines of the same hooks that you would write, and they compose with `&`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .variant import Variant


def _require(valid: bool, message: str) -> None:
    if not valid:
        raise ValueError(message)


def _table(name: str, x: Any, *layouts: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
    if x.ndim not in [layout.count(",") + 1 for layout in layouts]:
        raise ValueError(f"{name} must be {' or '.join(layouts)}; got shape {list(x.shape)}")


def _count(name: str, n: Any, least: int) -> None:
    if isinstance(n, bool) or not isinstance(n, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int; got {type(n).__name__}")
    if n < least:
        raise ValueError(f"{name} must be {least} or more; got {n}")


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """The paper's, for any number of heads."""
    _count("heads", heads, 1)
    whole = 1 << heads.bit_length() - 1
    steps = [*range(1, whole + 1), *(n + 0.5 for n in range(heads - whole))]
    return torch.tensor([2 ** (-8 * step / whole) for step in steps], device=device)


def alibi(slopes: Tensor) -> Variant:
    """Scores fall by a head's slope for each step away from the query. `slopes` is `[heads]` or `[batch, heads]`."""
    _table("slopes", slopes, "[heads]", "[batch, heads]")
    index = slice(2 - slopes.ndim, None)
    return Variant(score=lambda s, b, h, i, j: s - slopes[(b, h)[index]] * (j - i).abs())


def t5_bias(table: Tensor, *, bidirectional: bool = True, max_distance: int = 128) -> Variant:
    """T5's relative bias, from its `[buckets, heads]` embedding. Decoders are not bidirectional. T5 has `scale=1`."""
    _table("table", table, "[buckets, heads]")
    buckets = table.shape[0] // (2 if bidirectional else 1)
    exact = buckets // 2
    _require(0 < exact < max_distance, "table must have 4 or more buckets, and max_distance must pass the exact ones")
    each_octave = (buckets - exact) / math.log2(max_distance / exact)

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        far = (j - i).abs() if bidirectional else (i - j).clamp(min=0)
        # The nudge keeps rounding from moving a distance that starts a bucket into the one before.
        shared = (torch.log2(far.clamp(min=exact) * (1 / exact)) * each_octave + 1e-5).clamp(max=buckets - exact - 1)
        bucket = torch.where(far < exact, far, exact + shared.long())
        return s + table[bucket + buckets * (j > i) if bidirectional else bucket, h]

    return Variant(score=score)


def prefix_lm(lengths: Tensor | int) -> Variant:
    """Causal, except that all queries see a sequence's first `lengths` keys. It replaces `causal=True`."""
    if not isinstance(lengths, Tensor):
        _count("lengths", lengths, 0)
        return Variant(mask=lambda b, h, i, j: (j < lengths) | (j <= i))
    _table("lengths", lengths, "[batch]")
    return Variant(mask=lambda b, h, i, j: (j < lengths[b]) | (j <= i))


def documents(ids: Tensor) -> Variant:
    """A query sees the keys that have its id. `ids` is `[seq]` or `[batch, seq]`."""
    _table("ids", ids, "[seq]", "[batch, seq]")
    if ids.ndim == 1:
        return Variant(mask=lambda b, h, i, j: ids[i] == ids[j])
    return Variant(mask=lambda b, h, i, j: ids[b, i] == ids[b, j])


def chunked(size: int) -> Variant:
    """A query sees the keys of its own chunk of `size` tokens."""
    _count("size", size, 1)
    return Variant(mask=lambda b, h, i, j: (i // size == j // size) & ((i - j).abs() < size))


def sliding_window(size: int, sink_tokens: int = 0) -> Variant:
    """Causal: a query sees the last `size` tokens, itself included, and the first `sink_tokens`."""
    _count("size", size, 1)
    _count("sink_tokens", sink_tokens, 0)
    return Variant(mask=lambda b, h, i, j: (j <= i) & ((i - j < size) | (j < sink_tokens)))


def neighbourhood(shape: Sequence[int], window: Sequence[int]) -> Variant:
    """Tokens are a grid of `shape` in row-major order, such as `(frames, height, width)`, and each sees a box of
    `window` around itself. At a border the box moves inward, as NATTEN's does."""
    _require(len(shape) == len(window) > 0, f"shape and window must have the same axes; got {shape} and {window}")
    for size, width in zip(shape, window, strict=True):
        _count("each axis of window", width, 1)
        _count("each axis of shape", size, width)
    axes = tuple((math.prod(shape[axis + 1 :]), shape[axis], window[axis]) for axis in range(len(shape)))

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Any:
        seen: Any = True
        for stride, size, width in axes:
            first, at = (i // stride % size - width // 2).clamp(0, size - width), j // stride % size
            seen = seen & (first <= at) & (at < first + width)
        return seen

    return Variant(mask=mask)


def sigmoid(bias: Tensor | float = 0.0) -> Variant:
    """Weights are `sigmoid(score + bias)`, with no softmax. The usual bias is `-ln(keys)`: a number, or `[heads]`."""
    if isinstance(bias, Tensor):
        _table("bias", bias, "[heads]")
        return Variant(score=lambda s, b, h, i, j: torch.sigmoid(s + bias[h]), softmax=False)
    return Variant(score=lambda s, b, h, i, j: torch.sigmoid(s + bias), softmax=False)


def rope(frequencies: Tensor, *, interleaved: bool = False) -> Variant:
    """Turns the first `2 * len(frequencies)` items of q and k, in pairs, by position times frequency.

    A pair is an item of each half, as in Llama, or two neighbours if `interleaved`.
    """
    _table("frequencies", frequencies, "[pairs]")
    width = 2 * frequencies.shape[0]

    def rotate(x: Tensor, b: Tensor, h: Tensor, position: Tensor) -> Tensor:
        _require(width <= x.shape[0], f"{width // 2} frequencies turn {width} items, more than the head dim")
        pairs, axis = (x[:width].view(-1, 2), 1) if interleaved else (x[:width].view(2, -1), 0)
        angle, (first, second) = (position * frequencies).unsqueeze(axis), pairs.unbind(axis)
        turned = pairs * angle.cos() + torch.stack([-second, first], axis) * angle.sin()
        return torch.cat([turned.flatten(), x[width:]])

    return Variant(query=rotate, key=rotate)


def qk_norm(q_weight: Tensor | None = None, k_weight: Tensor | None = None, *, eps: float = 1e-6) -> Variant:
    """RMS-normalises each head of q and k. A weight is `[dim]`, or `[heads, dim]` with k's own heads for k."""

    def normaliser(name: str, weight: Tensor | None) -> Callable[..., Tensor]:
        if weight is None:
            return lambda x, b, h, position: F.rms_norm(x, x.shape, eps=eps)
        _table(name, weight, "[dim]", "[heads, dim]")
        return lambda x, b, h, position: F.rms_norm(x, x.shape, eps=eps) * (weight[h] if weight.ndim == 2 else weight)

    return Variant(query=normaliser("q_weight", q_weight), key=normaliser("k_weight", k_weight))
