"""Steps of a server over a paged cache, which `attnkit bench` knows by name."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..variant import Variant
from .workloads import Inputs, Rules, visible_pairs

ROTATED_BYTES = 300 << 20
"""Layers take turns until they hold this much, so that L2 serves none of them."""
FP8_SCALE = 0.25


class Served(NamedTuple):
    q: Tensor
    layers: list[tuple[Tensor, Tensor]]
    """The key and value pages of each."""
    scale: float | None
    """Of an FP8 cache."""
    page_table: Tensor
    kv_lens: Tensor
    offsets: Tensor | None
    """None if each request has one token."""
    step: Step
    variant: Variant | None = None
    rules: Rules = Rules()

    def dense(self, request: int) -> Inputs:
        """One request of the first layer, as a dense batch."""
        q_lens, kv_lens = self.step.lengths()
        k, v = (x[self.page_table[request]].flatten(0, 1)[None, : kv_lens[request]] for x in self.layers[0])
        if self.scale:
            k, v = (x.to(self.q.dtype) * self.scale for x in (k, v))
        return Inputs(self.q.split(q_lens)[request][None], k, v, True, None, None, self.variant, self.rules)


@dataclass(frozen=True)
class Step:
    requests: tuple[tuple[int, int, int], ...]
    """(how many, new tokens, keys) for each kind of request."""
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    latent: int | None = None
    """V's dim, if V is the start of K."""
    page_size: int = 16
    fp8: bool = False
    shared: int = 0
    """Keys of a prefix whose pages all requests have in common."""
    planning: bool = False
    """Time the step's planning instead of its attention."""

    def __str__(self) -> str:
        kinds = " + ".join(f"{count} x {f'{new}q/' * (new > 1)}{keys}" for count, new, keys in self.requests)
        notes = f"/{self.latent}" * bool(self.latent) + " fp8" * self.fp8 + f" {self.shared} shared" * bool(self.shared)
        pages = f" pages of {self.page_size}" * (self.page_size != Step.page_size)
        return f"{'plan ' * self.planning}{kinds} x {self.heads}:{self.kv_heads} x {self.dim}{notes}{pages}"

    def lengths(self) -> tuple[list[int], list[int]]:
        """Each request's new tokens, and its keys."""
        each = [(new, keys) for count, new, keys in self.requests for _ in range(count)]
        return [new for new, _ in each], [keys for _, keys in each]

    def flops(self) -> float:
        pairs = sum(count * visible_pairs(new, keys, True) for count, new, keys in self.requests)
        return 0 if self.planning else 2 * pairs * self.heads * (self.dim + (self.latent or self.dim))

    def inputs(self, device: torch.device) -> Served:
        generator = torch.Generator(device).manual_seed(0)
        q_lens, kv_lens = self.lengths()
        lens = torch.tensor(kv_lens, dtype=torch.int32, device=device)
        column = torch.arange(-(-max(kv_lens) // self.page_size), device=device)
        used = column * self.page_size < lens[:, None]
        pages, common = int(used.sum()), self.shared // self.page_size
        table = torch.zeros(used.shape, dtype=torch.int32, device=device)
        table[used] = torch.randperm(pages, generator=generator, device=device).int()
        table[:, :common] = table[0, :common].clone()

        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        def layer() -> tuple[Tensor, Tensor]:
            halves = [randn(pages, self.page_size, self.kv_heads, self.dim) for _ in range(1 if self.latent else 2)]
            halves = [(x / FP8_SCALE).to(torch.float8_e4m3fn) if self.fp8 else x for x in halves]
            return halves[0], halves[-1][..., : self.latent]

        layers = [layer()]
        read = layers[0][0][0].nbytes * (1 if self.latent else 2) * (pages - common * (len(lens) - 1))
        layers += [layer() for _ in range(min(ROTATED_BYTES // read, 31) if device.type == "cuda" else 0)]
        starts = [0, *itertools.accumulate(q_lens)]
        offsets = None if set(q_lens) == {1} else torch.tensor(starts, dtype=torch.int32, device=device)
        q = randn(starts[-1], self.heads, self.dim)
        return Served(q, layers, FP8_SCALE if self.fp8 else None, table, lens, offsets, self)


def _decode(count: int, keys: int) -> Step:
    return Step(((count, 1, keys),))


_FULL = _decode(64, 4096)
_SKEWED = Step(((1, 1, 65536), (63, 1, 512)))
_SHARED = replace(_decode(64, 8448), shared=8192)
_MIXED = Step(((1, 2048, 4096), (63, 1, 4096)))
_PREFILL = Step(((2, 8192, 8192),))
_LATENT = replace(_FULL, kv_heads=1, dim=576, latent=512, page_size=64)

STEPS = {
    "decode": [_FULL, _decode(8, 2048), _decode(1, 32768), _SKEWED],
    "serving": [
        _decode(1, 1024),
        _SHARED,
        replace(_FULL, fp8=True),
        _MIXED,
        _PREFILL,
        *(replace(_LATENT, heads=heads) for heads in (16, 128)),
    ],
    "serving-wide": [
        *(replace(_decode(24, 3000), heads=8 * ratio) for ratio in (1, 5, 7, 16)),
        *(replace(_decode(24, 3000), dim=dim) for dim in (64, 256)),
        *(replace(step, page_size=size) for step in (_decode(24, 3000), Step(((1, 3000, 5000),))) for size in (1, 256)),
        _decode(1024, 300),
        Step(((24, 4, 3000),)),
        Step(((24, 8, 3000),)),
        Step(((1, 128, 30000),)),
        Step(((1, 3000, 5000),), fp8=True),
    ],
    "planning": [
        replace(step, planning=True) for step in (_decode(1, 1024), _FULL, _SHARED, _MIXED, _decode(1024, 300))
    ],
}
