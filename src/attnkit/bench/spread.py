"""A sequence sharded among ranks: those that torchrun started, or one of many, replayed on one device."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from .. import distributed
from ..distributed.sharded import Sharding, attend
from ..distributed.shares import evenly, sharded
from ..distributed.team import Arrival, Rehearsal, Team
from .peers import FLASH_MODULES, Call
from .workloads import Inputs, Workload

Kernel = Callable[[Tensor, Tensor, Tensor, bool], Any]
"""(q, k, v, causal) -> (out, lse)"""


@dataclass(frozen=True)
class Spread:
    base: Workload
    ranks: int | None = None
    """To replay one of so many. By default they are real."""
    precision: Any = None

    def __str__(self) -> str:
        return f"{self.base} {self.precision or ''}".strip() + f" on {self.size}"

    @property
    def size(self) -> int:
        return self.ranks or dist.get_world_size()

    @property
    def layout(self) -> str:
        return "zigzag" if self.base.causal else "contiguous"

    def flops(self) -> float:
        """Of one rank."""
        return self.base.flops() / self.size

    def shard(self, x: Tensor, rank: int) -> Tensor:
        spans = sharded(evenly(x.shape[1], self.size), self.layout)[rank]
        return torch.cat([x[:, span.start : span.stop] for span in spans], 1)

    def real(self, x: Inputs, backend: str) -> dict[str, Call]:
        """By the end of their names. A mesh has Ulysses within each machine."""
        own = [self.shard(t, dist.get_rank()) for t in x[:3]]
        options = {"layout": self.layout, "causal": x.causal, "precision": self.precision, "backend": backend}
        ways: dict[str, Any] = {"": distributed.ring_attention, " ulysses": distributed.ulysses_attention}
        if 1 < (local := int(os.environ["LOCAL_WORLD_SIZE"])) < self.size:
            mesh = init_device_mesh(x.q.device.type, (self.size // local, local), mesh_dim_names=("ring", "ulysses"))
            ways[" mesh"] = functools.partial(distributed.mesh_attention, mesh=mesh)
        return {name: functools.partial(way, *own, **options) for name, way in ways.items()}

    def replayed(self, x: Inputs, rank: int, **options: Any) -> Call:
        """That rank's call, with what the others would send it already there."""
        lens, stops = [evenly(t.shape[1], self.size) for t in x[:2]], tuple(range(self.size))

        def call(team: Team) -> Call:
            own = {name: self.shard(t, team.rank) for name, t in zip("qkv", x[:3], strict=True)}
            arguments = {**own, "causal": x.causal, "precision": self.precision, **options}
            return lambda: attend(team, lambda: arguments, Sharding(self.layout, lens, None, "front", False))[0]

        mail: dict[int, Tensor] = {}
        for other in stops[:rank] + stops[rank + 1 :]:
            call(_Sender("", other, stops, rank, mail))()
        return call(_Receiver("", rank, stops, mail))


@dataclass(frozen=True)
class _Sender(Rehearsal):
    target: int
    mail: dict[int, Tensor] = field(compare=False, hash=False)

    def exchange(self, data: Tensor, sent: Mapping[int, int], received: Mapping[int, int]) -> Arrival:
        if self.target in sent:
            self.mail[self.rank] = data
        return super().exchange(data, sent, received)


@dataclass(frozen=True)
class _Receiver(Team):
    mail: dict[int, Tensor] = field(compare=False, hash=False)

    def exchange(self, data: Tensor, sent: Mapping[int, int], received: Mapping[int, int]) -> Arrival:
        (source,) = received
        return lambda: self.mail[source]


def kernels(device: torch.device) -> dict[str, Kernel]:
    """Those that a ring library is built on."""

    def by_heads(name: str, *flags: Any) -> Kernel:
        def part(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
            out, lse, *_ = getattr(torch.ops.aten, name)(*(t.transpose(1, 2) for t in (q, k, v)), *flags, 0.0, causal)
            return out.transpose(1, 2), lse.view_as(out[..., 0])

        return part

    if device.type != "cuda":
        return {"sdpa": by_heads("_scaled_dot_product_flash_attention_for_cpu")}
    found = {"cudnn": by_heads("_scaled_dot_product_cudnn_attention", None, True)}
    for name, module in FLASH_MODULES.items():
        if importlib.util.find_spec(module):
            found[name] = functools.partial(_flash, module)
    return found


def _flash(module: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
    return importlib.import_module(module).flash_attn_func(q, k, v, causal=causal, return_attn_probs=True)[:2]


def loop(workload: Spread, x: Inputs, rank: int, part: Kernel) -> Call:
    """A kernel, and a float32 merge in torch after each step. It needs equal shards, and as many queries as keys."""
    size, q, half = workload.size, workload.shard(x.q, rank), x.q.shape[1] // workload.size // 2
    if x.q.shape[1] % (2 * size) or x.q.shape[1] != x.k.shape[1]:
        raise NotImplementedError("it needs equal shards")
    sources = [(rank - step) % size for step in range(size)]
    held = [[workload.shard(t, source) for t in x[1:3]] for source in (sources if workload.ranks else [rank])]

    def call() -> Tensor:
        steps = zip(sources, held if workload.ranks else _passed_on(held[0], rank, size), strict=True)
        _, (k, v) = next(steps)
        out, lse = (t.float() for t in part(q, k, v, x.causal))
        for source, (k, v) in steps:
            rows = slice(half if x.causal and source > rank else 0, None)
            keys = slice(half if x.causal and source < rank else None)
            new, new_lse = part(q[:, rows], k[:, keys], v[:, keys], False)
            out[:, rows].lerp_(new.float(), (new_lse - lse[..., rows]).sigmoid().mT[..., None])
            lse[..., rows] = lse[..., rows].logaddexp(new_lse)
        return out.to(q.dtype)

    return call


def _passed_on(pair: list[Tensor], rank: int, size: int) -> Iterator[list[Tensor]]:
    for _ in range(size - 1):
        coming = [torch.empty_like(t) for t in pair]
        sends = [dist.P2POp(dist.isend, t, (rank + 1) % size) for t in pair]
        works = dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, t, (rank - 1) % size) for t in coming])
        yield pair
        for work in works:
            work.wait()
        pair = coming
    yield pair


_LONG = Workload(1, 131072, 32, 128)
_SHAPES = [
    replace(_LONG, kv_heads=heads, causal=causal) for heads, causal in itertools.product((None, 8), (False, True))
]

SPREAD = {
    "ring": [
        *(Spread(base, 8) for base in _SHAPES),
        Spread(_LONG, 8, "fp8"),
        *(Spread(_LONG, ranks) for ranks in (16, 32, 64)),
        Spread(Workload(1, 32768, 12, 128), 8),
    ]
}
REAL = {"cuda": _SHAPES, "cpu": [Workload(1, 4096, 8, 64, causal, dtype="float32") for causal in (False, True)]}
"""What `--distributed` runs by default."""
