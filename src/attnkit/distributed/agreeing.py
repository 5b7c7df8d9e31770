"""A call that is wrong on one rank raises on all, before anything is sent."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..hooks.tape import Tape
from .team import Team

Terms = dict[str, str]
"""What all ranks must have in common."""

_METADATA = ("q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "q_offset")
_KINDS = {kind.__name__: kind for kind in (TypeError, ValueError)}


def agree(team: Team, attempt: Callable[[], tuple[Terms, Any]]) -> list[Any]:
    """Each rank's attempt gives its terms, and something that it tells the others."""
    try:
        terms, own = attempt()
    except Exception as error:
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
        team.poll({"kind": kind, "error": str(error)[:2000]})
        raise
    notes = team.poll({"terms": terms, "own": own})
    for rank, note in enumerate(notes):
        if "error" in note:
            raise _KINDS.get(note["kind"], RuntimeError)(f"on rank {rank}: {note['error']}")
    first = notes[0]["terms"]
    for rank, note in enumerate(notes):
        if (other := note["terms"]) != first:
            name = min(name for name, _ in first.items() ^ other.items())
            raise ValueError(
                f"{name} must be the same on all ranks; got {first.get(name)} on rank 0 and {other.get(name)} on "
                f"rank {rank}"
            )
    return [note["own"] for note in notes]


def terms_of(arguments: dict[str, Any]) -> Terms:
    """Of those that describe the whole call. Values count only where reading them waits for nothing."""
    return {name: _term(name, x) for name, x in arguments.items() if x is not None and x is not False}


def _term(name: str, x: Any) -> str:
    if isinstance(x, Tensor):
        values = f" with checksum {_checksum(x.tolist())}" if name in _METADATA and x.is_cpu else ""
        return f"{list(x.shape)} of {x.dtype}{values}"
    if isinstance(x, Tape):
        return f"hooks with checksum {_checksum(x)}"
    return str(x if isinstance(x, (str, int, float, tuple, list)) else getattr(x, "name", type(x).__name__))


def _checksum(x: object) -> str:
    return f"{zlib.crc32(repr(x).encode()):08x}"
