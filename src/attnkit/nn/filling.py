"""Tells whether the pages that cross-attention is about to read were ever stored. Nothing here waits for the GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ..cache import PagedKVCache
from ..forward_only import recording
from ..metadata import require


def _used(cache: PagedKVCache, page_table: Tensor, kv_lens: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's page, with a spare one for those that are not used, and how many of its tokens are."""
    first = torch.arange(page_table.shape[1], device=page_table.device) * cache.page_size
    counts = (kv_lens[:, None] - first).clamp(0, cache.page_size)
    return torch.where(counts > 0, page_table.clamp(0, cache.pages), cache.pages), counts


def mark_filled(cache: PagedKVCache, page_table: Tensor, kv_lens: Tensor) -> None:
    if cache.filled is not True:
        pages, counts = _used(cache, page_table, kv_lens)
        before = counts.new_zeros(cache.pages + 1) if cache.filled is False else cache.filled
        cache.filled = before.index_put((pages,), counts)


def check_filled(cache: PagedKVCache, page_table: Tensor, kv_lens: Tensor) -> None:
    if cache.filled is False:
        raise ValueError(
            "this cache was never filled: pass the encoder's k and v on the first step, or call store. "
            "If you have filled its tensors yourself, set cache.filled = True"
        )
    if cache.filled is True:
        return
    if not recording():
        # The check is several launches, and all steps of a generation bring the same tensors.
        state = [(id(x), x.is_inference() or x._version) for x in (page_table, kv_lens)]
        if cache.checked[0] == state:
            return
    pages, counts = _used(cache, page_table, kv_lens)
    require("page_table", page_table, cache.filled[pages] >= counts, "names pages that were never filled: call store")
    if not recording():
        cache.checked = state, page_table, kv_lens  # Holding them keeps their ids from being used again.
