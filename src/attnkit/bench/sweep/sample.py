"""Draws the sweep's problems. A test pins them, so that tuning cannot choose its own."""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import variants
from ..serving import Served, Step
from ..workloads import Inputs, Rules, Workload
from .catalogue import FAMILIES, Heads, Use

INTERFACES = {"graph": 3, "eager": 2, "compile": 1, "layer": 1.5, "SDPA drop-in": 1.5, "flash drop-in": 1.25}
"""How often each is drawn, where it can express the problem."""
STORAGES = ("plain", "fused", "heads first", "sliced")
LARGEST = {"GPU": (2e13, 6e8), "CPU": (2e10, 2e7)}
"""FLOP, and elements of q, k and v. A larger problem is drawn again."""


@dataclass(frozen=True)
class Trial:
    family: str
    model: Heads
    kind: str
    interface: str
    base: Workload | Step
    storage: str = "plain"
    precision: str | None = None

    def __str__(self) -> str:
        base = self.base
        if isinstance(base, Step):
            (new, keys), size = (max(x) for x in base.lengths()), len(base.requests)
            base = replace(base, requests=((size, new, keys),))
        notes = [self.kind, self.storage * (self.storage != "plain"), self.precision, self.interface]
        return f"{self.model.name}: {base}, {', '.join(filter(None, notes))}"

    def flops(self) -> float:
        """Without its window."""
        return self.base.flops()

    def elements(self) -> int:
        base, model = self.base, self.model
        if isinstance(base, Step):
            queries, keys = map(sum, base.lengths())
        else:
            queries, keys = base.batch * (base.q_len or base.seq), base.batch * base.seq
        return 2 * model.dim * (queries * model.heads + keys * model.kv_heads)

    def inputs(self, device: torch.device) -> Inputs | Served:
        model, generator = self.model, torch.Generator(device).manual_seed(0)
        table = torch.randn(32, model.heads, generator=generator, device=device)
        rules = Rules(model.window, model.softcap, table[0] if model.sinks else None)
        base, variant = self.base, variants.t5_bias(table) if model.t5_bias else None
        if isinstance(base, Step):
            return base.inputs(device)._replace(rules=rules)
        if self.kind == "padded":
            x = replace(base, shortest=None, seq=max(base.lengths())).inputs(device)._replace(lengths=base.lengths())
        else:
            x = base.inputs(device)
        if self.interface == "SDPA drop-in":
            # It has no way to say which queries are padding, so the peers are not told either.
            x = x._replace(lengths=None if x.causal else x.lengths, padded_queries=False)
        q, k, v = _stored(self.storage, *x[:3])
        return x._replace(q=q, k=k, v=v, rules=rules, variant=variant)


def _stored(storage: str, *tensors: Tensor) -> list[Tensor]:
    if storage == "heads first":
        return [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in tensors]
    if storage == "sliced":
        return [torch.cat([x, x[..., :3, :, :]], -3)[..., : x.shape[-3], :, :] for x in tensors]
    if storage == "plain":
        return list(tensors)
    # One projection makes those that have the same tokens.
    apart = [x for x in tensors if x.shape[:-2] != tensors[2].shape[:-2]]
    rest = tensors[len(apart) :]
    pieces = torch.cat([x.flatten(-2) for x in rest], -1).split([x.shape[-2] * x.shape[-1] for x in rest], -1)
    return apart + [piece.view_as(x) for piece, x in zip(pieces, rest, strict=True)]


def _sized(rng: random.Random, use: Use) -> Use:
    """From tiny to ten times its tokens. Cross-attention keeps the length of its shorter side."""
    while True:
        size, length = 10 ** rng.uniform(-1.5, 1), 1 if rng.random() < 0.25 else 10 ** rng.uniform(-1.5, 1)
        batch = max(round(use.batch * size), 1)
        if batch * length <= 10 * use.batch:
            longer = "queries" if (use.queries or 0) > use.seq else "seq"
            return use._replace(batch=batch, **{longer: max(round(getattr(use, longer) * length), 9)})


def _step(rng: random.Random, model: Heads, use: Use, lowered: bool) -> Step:
    new = rng.randint(2, 5) if use.kind == "paged draft" else 1
    keys = [use.seq, *(rng.randint(max(use.seq // 4, new), use.seq) for _ in range(use.batch - 1))]
    requests = [(1, new, n) for n in keys]
    if use.kind == "paged mixed":
        requests[0] = 1, rng.randint(use.seq // 8 + 1, min(use.seq, 8192)), use.seq
    shares = use.kind == "paged decode" and use.batch > 1 and not (model.window or model.v_dim or lowered)
    shared = min(keys) * 7 // 128 * 16 if shares and rng.random() < 0.2 else 0
    heads = model.heads, model.kv_heads, model.dim, model.v_dim
    return Step(tuple(requests), *heads, page_size=64 if model.v_dim else 16, fp8=lowered, shared=shared)


def _expresses(trial: Trial) -> bool:
    model, base = trial.model, trial.base
    if trial.interface == "SDPA drop-in":
        masked = model.window or (model.t5_bias and isinstance(base, Workload) and base.seq > 2048)
        return isinstance(base, Workload) and trial.kind != "packed" and not (model.sinks or model.softcap or masked)
    lowered = bool(trial.precision) or getattr(base, "fp8", False)
    if trial.interface == "flash drop-in":
        return trial.kind != "padded" and not (model.sinks or model.t5_bias or lowered)
    if trial.interface == "layer":
        # The peers that store tokens take neither FP8 nor a latent.
        return trial.storage != "heads first" and not (isinstance(base, Step) and (lowered or base.latent))
    return trial.interface != "CPU" or not (lowered or model.softcap)


def _draw(rng: random.Random, family: str, place: str) -> Trial:
    while True:
        model = rng.choice(FAMILIES[family])
        use, lower = _sized(rng, rng.choice(model.uses)), model.lower if rng.random() < 0.3 else None
        base: Workload | Step
        if use.kind.startswith("paged"):
            base, storage = _step(rng, model, use, lower == "fp8 cache"), "plain"
        else:
            dtype = "float32" if lower == "float32" or (place == "CPU" and rng.random() < 0.5) else "bfloat16"
            shortest = max(use.seq // 8, 1) if use.kind in ("padded", "packed") else None
            heads = model.heads, model.dim, model.causal, model.kv_heads, model.v_dim
            base, storage = Workload(use.batch, use.seq, *heads, dtype, use.queries, shortest), rng.choice(STORAGES)
        interface = "CPU" if place == "CPU" else rng.choices(list(INTERFACES), list(INTERFACES.values()))[0]
        trial = Trial(family, model, use.kind, interface, base, storage, "fp8" if lower == "fp8" else None)
        if trial.elements() <= LARGEST[place][1] and trial.flops() <= LARGEST[place][0] and _expresses(trial):
            return trial


def draw(count: int, place: str, seed: int = 0) -> list[Trial]:
    """The families take turns."""
    rng = random.Random(seed)
    return [_draw(rng, family, place) for family in itertools.islice(itertools.cycle(FAMILIES), count)]


SWEEPS = {"sweep": draw(220, "GPU"), "sweep-cpu": draw(44, "CPU"), "sweep-unseen": draw(55, "GPU", seed=1)}
