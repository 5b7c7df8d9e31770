"""The ranks of one call, and the two ways in which they talk: bytes between devices, and notes between hosts."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Tensor]
"""Gives a transfer's bytes. On a GPU it is the current stream that waits for them."""

_rounds: WeakKeyDictionary[Any, tuple[int, Iterator[int]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Team:
    """Ranks at one stop of the ring divide its tokens' heads among them, and each of those is a lane."""

    name: str
    """The process group's. Caches hold teams, and must not keep a group alive."""
    rank: int
    stops: tuple[int, ...]
    """Of each rank."""

    @classmethod
    def named(cls, name: str, stops: tuple[int, ...]) -> Team:
        return cls(name, _group(name).rank(), stops)

    @property
    def size(self) -> int:
        return len(self.stops)

    def exchange(self, data: Tensor, sent: Mapping[int, int], received: Mapping[int, int]) -> Arrival:
        """Starts to send so many of these bytes to each rank in turn. All ranks call it, if only with nothing."""
        buffer = data.new_empty(sum(received.values()))
        inward, outward = ([each.get(rank, 0) for rank in range(self.size)] for each in (received, sent))
        work: Any = dist.all_to_all_single(buffer, data, inward, outward, _group(self.name), async_op=True)

        def arrival() -> Tensor:
            work.wait()
            return buffer

        return arrival

    def poll(self, note: Any) -> list[Any]:
        """Each rank's note. They go through the group's store, so that no host waits for its GPU."""
        group = _group(self.name)
        store = group.get_group_store()
        if group not in _rounds:
            # A store can outlive its group, and hand the name to the next.
            _rounds[group] = store.add(f"attnkit/{self.rank}", 1), itertools.count()
        life, number = _rounds[group][0], next(_rounds[group][1])
        keys = [f"attnkit/{life}/{number}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], json.dumps(note))
        try:
            store.wait(keys, group._get_backend(group._device_types[0]).options._timeout)
        except RuntimeError as error:
            raise RuntimeError("a rank has died, or did not make this call within the group's timeout") from error
        notes = store.multi_get(keys)
        # All ranks have written this round, so all have read the last.
        store.delete_key(f"attnkit/{life}/{number - 1}/{self.rank}")
        return [json.loads(x) for x in notes]


class Rehearsal(Team):
    """Sends nothing."""

    def exchange(self, data: Tensor, sent: Mapping[int, int], received: Mapping[int, int]) -> Arrival:
        return lambda: data.new_empty(sum(received.values()))


def _group(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def as_bytes(x: Tensor) -> Tensor:
    """A copy, unless it is contiguous."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
