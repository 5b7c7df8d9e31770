"""What the warps share."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    batch: Any
    scoring: Any
    group: Any
    """Query heads for each KV head."""
    lse: Any
    blocks: Any
    """Paged: the address of the number of blocks that stay. The others leave their processors to decoding."""
    walks: Any
    """With `distances`, what a variant's kernels have prepared, or None."""
    distances: Any
    scales: Any
    """Of 8-bit copies, or None."""
    negligible: Any
    padded: Any
    """For `padder`, if the list of tiles leaves out padding. Otherwise None."""


class Maps(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any
    staged: Any
    """Those of the bias and mask that TMA brings."""
    table: Any
    """The page table, or None."""


class Rings(NamedTuple):
    queue: Any
    """Its parts are the `Work` records and the consumers' overflow flags."""
    q: Any
    """Each tile of rows is one item for each consumer."""
    k: Any
    v: Any
    staged: Any
    """Its parts are the bias and mask, with a tile for each consumer in each slot. Slots come free with K's."""
    out: Any
    """Not a ring: each consumer's buffer for the way out."""
    boards: Any
    """For each consumer, where its warps vote."""
    eighths: Any
    """For FP8 weights, the tile that sums them."""
    unscrubbed: Any
    """The barrier on which the loader waits for a V tile that it must clean."""
    hungry: Any
    """The barrier on which the loader tells the scheduler that it nears the end of a tile."""


class Team(NamedTuple):
    """What one consumer warpgroup works with."""

    call: Any
    out: Any
    rings: Any
    group: Any
    """Which consumer it is, from 0."""
