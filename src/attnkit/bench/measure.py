"""One workload: every candidate's result is checked, and those that pass are timed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..api import explain
from .accuracy import Sample
from .peers import Call, ours, peers
from .timing import Method, race
from .workloads import Inputs, Workload

OURS = "attnkit"


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    backend: str | None
    microseconds: dict[str, float]
    errors: dict[str, float]
    left_out: dict[str, str]
    """Peers that could not run it or got it wrong, and why."""

    @property
    def best_peer(self) -> str | None:
        return min(self.microseconds.keys() - {OURS}, key=self.microseconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return None if self.best_peer is None else self.microseconds[self.best_peer] / self.microseconds[OURS]


def measure(
    workload: Workload,
    device: torch.device,
    method: Method,
    backend: str = "auto",
    rivals: dict[str, Callable[[Inputs], Call]] | None = None,
) -> Measurement:
    """`rivals` are by default all peers that are installed. A wrong result of attnkit's own raises."""
    x = workload.inputs(device)
    own = ours(x, backend)
    out, sample = own(), Sample(x)
    calls: dict[str, Callable[[], object]] = {OURS: own}
    errors, left_out = {OURS: sample.error(out)}, {}
    for name, prepare in (rivals or peers(x, method.eager)).items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call = prepare(x)
                errors[name] = sample.error(call())
            calls[name] = call
        except Exception as error:  # A peer may fail in any way of its own.
            left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
    chosen = explain(*x[:3], cu_seqlens_q=x.offsets, cu_seqlens_k=x.offsets, causal=x.causal, backend=backend).backend
    # Capturing cuDNN's packed call fails.
    times = race(calls, device, method, uncapturable=["cudnn"] if x.lengths else [])
    return Measurement(workload, chosen, times, errors, left_out)
