"""A paged call takes packed tokens. This packs a dense batch for it, and unpacks the result, without waiting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .checks import INTEGERS
from .forward_only import recording
from .metadata import require


def check_lengths(name: str, lens: Any, count: int | None, device: torch.device) -> None:
    if not isinstance(lens, Tensor) or lens.dtype not in INTEGERS:
        raise TypeError(f"{name} must be an int32 or int64 tensor; got {getattr(lens, 'dtype', type(lens).__name__)}")
    if lens.ndim != 1 or (count is not None and len(lens) != count) or lens.device != device:
        wanted = f"[{'sequences' if count is None else count}] on {device}"
        raise ValueError(f"{name} must be {wanted}, one for each sequence; got {list(lens.shape)} on {lens.device}")


def offsets_of(lens: Tensor) -> Tensor:
    return torch.nn.functional.pad(lens.cumsum(0, dtype=torch.int32), (1, 0))


def even_offsets(x: Tensor) -> Tensor | None:
    """Of the rows of `[batch, size, ...]`. None if each has one token."""
    batch, size = x.shape[:2]
    return None if size == 1 else _constant(_even_offsets, x, batch, size)


def one_page_each(x: Tensor) -> Tensor:
    """The page table of a dense cache, for a batch like x."""
    return _constant(_one_page_each, x, x.shape[0])


def _even_offsets(device: torch.device, batch: int, size: int) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * size


def _one_page_each(device: torch.device, batch: int) -> Tensor:
    return torch.arange(batch, dtype=torch.int32, device=device)[:, None]


def _constant(make: Callable[..., Tensor], like: Tensor, *sizes: int) -> Tensor:
    if recording() or type(like) is not Tensor or not like.is_cuda or torch._C._cuda_isCurrentStreamCapturing():
        return make(like.device, *sizes)
    return _kept(make, like.device, torch._C._cuda_getCurrentRawStream(like.get_device()), sizes)


@functools.lru_cache(maxsize=256)
def _kept(make: Callable[..., Tensor], device: torch.device, stream: int, sizes: tuple[int, ...]) -> Tensor:
    """For each stream, since only work on that one is sure to come after it."""
    return make(device, *sizes)


class Packing:
    """Of `[batch, size, ...]` tensors like x. With `lens`, the padding goes behind all real tokens."""

    def __init__(self, x: Tensor, lens: Tensor | None = None, name: str = "q_lens") -> None:
        self.batch, self.size = batch, size = x.shape[:2]
        self.offsets: Tensor | None = None
        """None if each sequence has one token."""
        self.places: Tensor | None = None
        """Of each token among the packed ones. None if they keep their order."""
        if lens is not None:
            check_lengths(name, lens, batch, x.device)
            require(name, lens, (lens >= 0) & (lens <= size), f"must lie from 0 to the padded length, {size}")
            self.offsets = offsets = offsets_of(lens)
            token = torch.arange(batch * size, device=x.device).view(batch, size)
            real, padding = offsets[:-1, None] + token[:1], token + (offsets[-1] - offsets[1:, None])
            self.places = torch.where(token[:1] < lens[:, None], real, padding).flatten()
        else:
            self.offsets = even_offsets(x)

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.places is None else x.new_empty(x.shape).index_copy_(0, self.places, x)

    def pack_pairs(self, name: str, x: Any) -> Tensor:
        """A bias or mask, from `[batch, heads, size, keys]` to `[tokens, heads, keys]`."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
        full = x[(None,) * (4 - x.ndim)].transpose(1, 2)
        if x.ndim > 4 or full.shape[0] not in (1, self.batch) or full.shape[1] not in (1, self.size):
            wanted = f"[batch, heads, q_len, max_kv] = [{self.batch}, heads, {self.size}, max_kv]"
            raise ValueError(f"{name} must broadcast to {wanted}; got {list(x.shape)}")
        return full[0] if full.shape[:2] == (1, 1) else self.pack(full.expand(self.batch, self.size, -1, -1))

    def unpack(self, x: Tensor) -> Tensor:
        return (x if self.places is None else x[self.places]).view(self.batch, self.size, *x.shape[1:])

    def unpack_lse(self, lse: Tensor) -> Tensor:
        return self.unpack(lse.mT).mT.contiguous()
