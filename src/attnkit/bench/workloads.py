"""The shapes that `attnkit bench` knows by name."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..variant import Variant


class Rules(NamedTuple):
    """Options that some models have."""

    window: tuple[int, int] | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    def given(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}

    def refuse(self, *names: str) -> None:
        """For a peer that lacks these."""
        for name in self.given().keys() & set(names):
            raise NotImplementedError(f"it has no {name}")


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    lengths: list[int] | None
    offsets: Tensor | None
    """None unless packed. `lengths` without them are those of a padded batch."""
    variant: Variant | None = None
    rules: Rules = Rules()
    padded_queries: bool = True
    """Whether the call may skip them."""

    @property
    def lens(self) -> Tensor | None:
        """A padded batch's, as a new tensor."""
        padded = self.lengths is not None and self.offsets is None
        return torch.tensor(self.lengths, dtype=torch.int32, device=self.q.device) if padded else None


def visible_pairs(q_len: int, kv_len: int, causal: bool) -> float:
    """A causal square counts as half, as is usual."""
    return q_len * kv_len - causal * (min(q_len, kv_len) ** 2 / 2 + max(q_len - kv_len, 0) * kv_len)


@dataclass(frozen=True)
class Workload:
    batch: int
    seq: int
    """Keys of each sequence; of the longest, if packed."""
    heads: int
    dim: int
    causal: bool = False
    kv_heads: int | None = None
    v_dim: int | None = None
    dtype: str = "bfloat16"
    q_len: int | None = None
    shortest: int | None = None
    """Makes the batch packed, with lengths drawn evenly from here to `seq`."""

    def __str__(self) -> str:
        def pair(a: int | None, joint: str, b: int | None) -> str:
            return joint.join(str(n) for n in dict.fromkeys((a, b)) if n is not None)

        lengths = pair(self.q_len, "q/", self.seq) if self.shortest is None else f"{self.shortest}..{self.seq}"
        shape = f"{self.batch} x {lengths} x {pair(self.heads, ':', self.kv_heads)} x {pair(self.dim, '/', self.v_dim)}"
        return f"{shape} {self.dtype.replace('float', 'f')}{' causal' * self.causal}"

    def lengths(self) -> list[int]:
        generator = torch.Generator().manual_seed(0)
        shortest = self.seq if self.shortest is None else self.shortest
        return torch.randint(shortest, self.seq + 1, (self.batch,), generator=generator).tolist()

    def flops(self) -> float:
        pairs = sum(visible_pairs(self.q_len or n, n, self.causal) for n in self.lengths())
        return 2 * pairs * self.heads * (self.dim + (self.v_dim or self.dim))

    def inputs(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        lengths = None if self.shortest is None else self.lengths()

        def randn(tokens: int, heads: int, dim: int) -> Tensor:
            shape = (self.batch, tokens) if lengths is None else (sum(lengths),)
            return torch.randn(*shape, heads, dim, generator=generator, device=device, dtype=getattr(torch, self.dtype))

        q = randn(self.q_len or self.seq, self.heads, self.dim)
        k, v = (randn(self.seq, self.kv_heads or self.heads, dim) for dim in (self.dim, self.v_dim or self.dim))
        if lengths is None:
            return Inputs(q, k, v, self.causal, None, None)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        return Inputs(q, k, v, self.causal, lengths, offsets)


def _grid(dtype: str) -> list[Workload]:
    """About 32k tokens each. Three of the lengths are off the tile, and every other shape has grouped heads."""
    dims = ((64, 64, 32), (96, 96, 24), (128, 128, 16), (192, 128, 16), (256, 256, 8))
    return [
        Workload(max(32768 // seq, 1), seq, heads, dim, causal, heads // 4 if (i + j) % 2 else heads, v_dim, dtype)
        for i, (dim, v_dim, heads) in enumerate(dims)
        for j, seq in enumerate((512, 1000, 2048, 4200, 10000, 32768))
        for causal in (False, True)
    ]


def _both(*workloads: Workload) -> list[Workload]:
    return [replace(workload, causal=causal) for causal in (False, True) for workload in workloads]


SHAPES = {
    "long": _both(Workload(2, 8192, 32, 128), Workload(1, 16384, 32, 128, kv_heads=8), Workload(1, 32768, 12, 128)),
    "grid": _grid("bfloat16"),
    "grid-fp16": _grid("float16"),
    "packed": [
        Workload(2048, 64, 12, 64, shortest=8),
        Workload(512, 256, 12, 64, shortest=8),
        *_both(
            Workload(256, 512, 16, 128, shortest=8),
            Workload(64, 2048, 16, 64, shortest=64),
            Workload(16, 8192, 32, 128, kv_heads=8, shortest=256),
        ),
    ],
    "few-queries": [
        Workload(1, 1024, 32, 128, kv_heads=8, q_len=1),
        Workload(1, 32768, 32, 128, kv_heads=8, q_len=1),
        Workload(64, 4096, 32, 128, kv_heads=8, q_len=1),
        Workload(8, 8192, 32, 128, True, kv_heads=8, q_len=16),
        Workload(1, 32768, 8, 128, q_len=128),
    ],
    "small": [Workload(1, 128, 8, 128), Workload(1, 512, 8, 64, True), Workload(1, 128, 32, 128, kv_heads=8, q_len=1)],
    "cpu": _both(
        Workload(8, 128, 12, 64, dtype="float32"),
        Workload(1, 2048, 8, 128, kv_heads=2, dtype="float32"),
        Workload(2, 1000, 8, 64),
    ),
}
