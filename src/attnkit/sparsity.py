"""The values of the `sparsity` option."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from .problem import TILE, Prediction


def _whole_numbers(name: str, value: Any, least: int, what: str) -> tuple[int, int]:
    valid = isinstance(value, (tuple, list)) and len(value) == 2
    if not valid or not all(isinstance(n, int) and not isinstance(n, bool) for n in value):
        raise TypeError(f"{name} must be {what}; got {value!r:.60}")
    if min(value) < least or max(value) >= 1 << 28:
        raise ValueError(f"{name} must lie from {least} to 2**28; got {value}")
    return value[0], value[1]


def _size(block_size: Any) -> tuple[int, int]:
    pair = (block_size, block_size) if isinstance(block_size, int) else block_size
    return _whole_numbers("block_size", pair, 1, "an int, or a pair (queries, keys)")


def _fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie from 0 to 1; got {value}")
    return value


@dataclass(frozen=True, eq=False)
class Blocks:
    """Only the blocks of scores that `mask` keeps count. Within them the other options apply to the token.

    Args:
        mask: Booleans that broadcast to `[batch, heads, q_blocks, k_blocks]`. Blocks count from each sequence's first
            query and first key, whatever `q_offset` is.
        block_size: One size, or `(queries, keys)`. Multiples of 128 are fastest.
    """

    mask: Tensor
    block_size: int | tuple[int, int] = TILE
    arguments: dict[str, Any] = field(init=False, repr=False)
    """As a call carries it: its numbers, then its tensor."""

    def __post_init__(self) -> None:
        if not isinstance(self.mask, Tensor) or self.mask.dtype != torch.bool:
            raise TypeError(f"mask must be a tensor of torch.bool; got {getattr(self.mask, 'dtype', type(self.mask))}")
        if self.mask.ndim > 4:
            raise ValueError(f"mask must broadcast to [batch, heads, q_blocks, k_blocks]; got {list(self.mask.shape)}")
        object.__setattr__(self, "arguments", {"sparse": _size(self.block_size), "blocks": self.mask})


@dataclass(frozen=True, eq=False)
class Predicted:
    """Each call keeps the blocks whose mean query and mean key score highest. This is lossy.

    A row of blocks always keeps its first, those next to its own position, and those that `causal` or `window` cuts.

    Args:
        share: Of each row's visible blocks, those that are always kept included: a number, or `[heads]`. Default 0.5.
        mass: Or keep blocks until they hold this share of the predicted weight.
        similarity: Always keep a row or column whose tokens resemble their mean less than this, from 0 to 1.
        keep: Always keep the rows and columns of the positions `[start, stop)`, such as text among video.
        stand_in: A block that is left out counts as its mean key and value, instead of as nothing.
        negligible: Kernels may skip P·V for a tile whose weights are all below this share of their rows' totals.
        always: Predict even where the call is too small to gain.
    """

    share: float | Tensor | None = None
    _: KW_ONLY
    mass: float | Tensor | None = None
    similarity: float = 0.0
    keep: tuple[int, int] = (0, 0)
    stand_in: bool = False
    negligible: float = 0.0
    always: bool = False
    block_size: int | tuple[int, int] = TILE
    arguments: dict[str, Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.share is not None and self.mass is not None:
            raise ValueError("give share or mass, not both")
        if not (isinstance(self.stand_in, bool) and isinstance(self.always, bool)):
            raise TypeError(f"stand_in and always must be True or False; got {self.stand_in!r} and {self.always!r}")
        by_mass = self.mass is not None
        amount = self.mass if by_mass else 0.5 if self.share is None else self.share
        each_head = isinstance(amount, Tensor)
        settings = Prediction(
            by_mass,
            0.0 if each_head else _fraction("mass" if by_mass else "share", amount),
            _fraction("similarity", self.similarity),
            *_whole_numbers("keep", self.keep, 0, "(start, stop)"),
            self.stand_in,
            _fraction("negligible", self.negligible),
            self.always,
        )
        arguments = {"sparse": (*_size(self.block_size), *settings), "share or mass": amount if each_head else None}
        object.__setattr__(self, "arguments", arguments)
