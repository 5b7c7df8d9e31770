"""What was measured for one workload."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

OURS = "attnkit"


class Counted(Protocol):
    def flops(self) -> float: ...


@dataclass(frozen=True)
class Measurement:
    workload: Counted
    backend: str | None
    microseconds: dict[str, float]
    errors: dict[str, float]
    left_out: dict[str, str]
    """Peers that could not run it or got it wrong, and why."""

    @property
    def best_peer(self) -> str | None:
        return min(
            (name for name in self.microseconds if not name.startswith(OURS)),
            key=self.microseconds.__getitem__,
            default=None,
        )

    @property
    def speedup(self) -> float | None:
        return None if self.best_peer is None else self.microseconds[self.best_peer] / self.microseconds[OURS]


@contextmanager
def excused(name: str, left_out: dict[str, str]) -> Iterator[None]:
    """A peer may fail, or warn, in any way of its own."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
