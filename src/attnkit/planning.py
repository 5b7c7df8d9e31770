"""A paged step's scheduling, done once for all layers."""

from __future__ import annotations

from typing import Any

import torch

from .selection import look_up, schedule


class Plan:
    """Made by `attnkit.plan`. Calls only read it, so any number of layers, streams and graphs may share one."""

    @torch._disable_dynamo
    def __init__(self, arguments: dict[str, Any]) -> None:
        (self._schedule, self.terms), tensors = look_up(schedule, arguments)
        self.tables = tensors["q"].new_empty(self._schedule.words, dtype=torch.int32)
        metadata = tensors.keys() & {"page_table", "kv_lens", "cu_seqlens_q", "q_offset"}
        self._tensors = {name: tensors[name] for name in metadata} | {"plan": self.tables}
        self.refresh()

    def refresh(self) -> None:
        """Plan again, in place, from what the same page table, lengths and offsets hold now.

        This runs on the current stream and never waits for it, so a CUDA graph may hold it.
        """
        run = self._schedule.run
        (torch._disable_dynamo(run) if torch.compiler.is_compiling() else run)(self._tensors)
