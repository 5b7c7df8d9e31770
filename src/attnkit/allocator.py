"""Hands out a cache's pages to sequences. It lives on the host, and knows nothing of kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from numbers import Integral

import torch
from torch import Tensor

from .cache import PagedKVCache
from .kernels.eager.pages import as_bits


class OutOfPages(RuntimeError):
    """The request needs more pages than are free. Every sequence is as it was."""


@dataclass
class _Sequence:
    pages: list[int]
    length: int


class PageAllocator:
    """One page table for all layers of a model. It is not safe to use from several threads at once.

    Args:
        caches: One cache, or each layer's. A shared page is copied in all of them before it is written.
    """

    def __init__(self, caches: PagedKVCache | Iterable[PagedKVCache]) -> None:
        self._caches = list(caches) if isinstance(caches, Iterable) else [caches]
        if not self._caches or not all(isinstance(cache, PagedKVCache) for cache in self._caches):
            raise TypeError(f"caches must be a PagedKVCache or a list of them; got {caches!r:.60}")
        sizes = {(cache.pages, cache.page_size) for cache in self._caches}
        if len(sizes) > 1:
            raise ValueError(f"all caches must have the same (pages, page_size); got {sorted(sizes)}")
        pages, self._page_size = sizes.pop()
        self._device = self._caches[0].key.device
        self._free, self._users = list(reversed(range(pages))), [0] * pages
        self._sequences: dict[int, _Sequence] = {}
        self._ids = count()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        """Start an empty sequence, and return its id."""
        self._sequences[new := next(self._ids)] = _Sequence([], 0)
        return new

    def append(self, tokens: Mapping[int, int]) -> Tensor:
        """Lengthen each sequence by that many tokens, or else none. Returns their slots, in order, for `write`."""
        if not isinstance(tokens, Mapping):
            raise TypeError(f"tokens must be a dict of sequence id to count; got {type(tokens).__name__}")
        growing = [(self._get(sequence), _whole("a count of tokens", n)) for sequence, n in tokens.items()]
        growing = [(seq, n) for seq, n in growing if n]
        writers = Counter(seq.pages[-1] for seq, _ in growing if seq.length % self._page_size)
        # If all users of a page write to it, the last keeps it.
        needed = sum(min(n, self._users[page] - 1) for page, n in writers.items())
        needed += sum(self._pages_for(seq.length + n) - len(seq.pages) for seq, n in growing)
        if needed > len(self._free):
            raise OutOfPages(f"{needed} more pages are needed and {len(self._free)} are free: free a sequence first")
        slots, size = [], self._page_size
        for seq, n in growing:
            if seq.length % size and self._users[seq.pages[-1]] > 1:
                self._own_last_page(seq)
            seq.pages += [self._take() for _ in range(self._pages_for(seq.length + n) - len(seq.pages))]
            slots += [seq.pages[at // size] * size + at % size for at in range(seq.length, seq.length + n)]
            seq.length += n
        return torch.tensor(slots, dtype=torch.int64, device=self._device)

    def fork(self, sequence: int) -> int:
        """Start a sequence that shares this one's pages, and return its id. Write pending tokens first."""
        parent, child = self._get(sequence), self.allocate()
        self._sequences[child] = _Sequence(parent.pages.copy(), parent.length)
        for page in parent.pages:
            self._users[page] += 1
        return child

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens, as after a rejected draft."""
        seq = self._get(sequence)
        if _whole("length", length) > seq.length:
            raise ValueError(f"length must be at most the sequence's, {seq.length}; got {length}")
        seq.length = int(length)
        while len(seq.pages) > self._pages_for(length):
            page = seq.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def free(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def tables(self, sequences: Iterable[int], max_pages: int | None = None) -> tuple[Tensor, Tensor]:
        """`(page_table, kv_lens)` for `paged_attention`. A fixed `max_pages` keeps the shape from step to step."""
        rows = [self._get(sequence) for sequence in sequences]
        longest = max((len(seq.pages) for seq in rows), default=0)
        width = longest if max_pages is None else _whole("max_pages", max_pages)
        if width < longest:
            raise ValueError(f"max_pages must hold the longest sequence, which has {longest} pages; got {width}")
        pages = [seq.pages + [-1] * (width - len(seq.pages)) for seq in rows]
        table, lens = (
            torch.tensor(x, dtype=torch.int32, device=self._device) for x in (pages, [seq.length for seq in rows])
        )
        return table.view(len(rows), width), lens

    def _get(self, sequence: int) -> _Sequence:
        if sequence not in self._sequences:
            raise KeyError(f"sequence {sequence!r} was never allocated, or has been freed")
        return self._sequences[sequence]

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _own_last_page(self, seq: _Sequence) -> None:
        shared, own = seq.pages[-1], self._free[-1]
        for cache in self._caches:
            for pages in (as_bits(cache.key), as_bits(cache.value)):
                pages[own] = pages[shared]
        seq.pages[-1] = self._take()
        self._users[shared] -= 1


def _whole(name: str, n: int) -> int:
    if not isinstance(n, Integral) or n < 0:
        raise ValueError(f"{name} must be an int, 0 or more; got {n!r}")
    return int(n)
