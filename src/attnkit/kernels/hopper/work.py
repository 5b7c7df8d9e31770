"""A tile of query rows and the key tiles that it walks, as the scheduler hands it to the other warps."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..batch import ALIGNED, Sequence, key_words, visible_keys
from ..hooks.distances import Profile
from ..hooks.walks import EDGES, MASKED, STEPS, Walks, list_of, listed_key
from .arguments import Call
from .pipeline import Ring, slot, wait_full

FAST = gl.constexpr(0)
SCRUBBED = gl.constexpr(1)
"""The same steps, with V zeroed under a key-padding mask's holes, which gives the bits that clean values would."""
CAREFUL = gl.constexpr(2)
"""Scrubbed too, and every step is an edge. Its result stands."""


class Work(NamedTuple):
    steps: Any
    """Key tiles to walk. 0 tells the warps to stop."""
    edges: Any
    """The first `edges` steps keep the maximum, and give each row its reference."""
    masked: Any
    """The first `masked` steps need a mask. All rows see all of the rest."""
    right: Any
    """Of those, the steps at the right edge, which come first."""
    anchor: Any
    """The first key of tile 0. With a list, its number, or -1 if there is nothing to see."""
    batch: Any
    """0 when packed."""
    index: Any
    """The sequence."""
    head: Any
    row: Any
    attempt: Any
    """FAST, SCRUBBED or CAREFUL."""
    number: Any
    """The tile's place in the schedule."""
    varies_from: Any
    """With `varies_to`, as in `Profile`."""
    varies_to: Any
    seq: Any


OWN_FIELDS = gl.constexpr(len(Work._fields) - 1)
WORDS = gl.constexpr(OWN_FIELDS.value + len(Sequence._fields))
QUEUE_SLOTS = gl.constexpr(4)


@gluon.jit
def walk(seq: Sequence, row: gl.tensor, attempt: gl.tensor, config: gl.constexpr) -> tuple[gl.tensor, ...]:
    """(steps, edges, masked, right, anchor). Rows that see nothing still take one step, to write their zeros."""
    KEYS: gl.constexpr = config.keys
    lo_first, hi_first = visible_keys(seq, row)
    lo_last, hi_last = visible_keys(seq, gl.minimum(row + config.rows, seq.q_len) - 1)
    idle = (row >= seq.q_len) | (hi_last <= lo_first)
    # Tiles line up with the words of a key-padding mask.
    anchor = lo_first - (lo_first - seq.first) % gl.where(seq.holes != 0, KEYS, config.align)
    steps = gl.where(idle, 1, (hi_last - anchor + KEYS - 1) // KEYS)
    # The tile of key hi_first - 1 is always an edge: all rows see that key, so each gets a finite reference.
    # If it lies in a hole, the safety net catches the rows that got none.
    inner_start, inner_stop = (lo_last - anchor + KEYS - 1) // KEYS, (hi_first - 1 - anchor) // KEYS
    inner = gl.where(idle | (attempt == CAREFUL), 0, gl.maximum(inner_stop - inner_start, 0))
    right = steps - gl.where(inner > 0, inner_stop, 0)
    return steps, right if config.window else steps - inner, steps - inner, right, gl.where(idle, nowhere(seq), anchor)


@gluon.jit
def faded(seq: Sequence, row: gl.tensor, found: Profile, ROWS: gl.constexpr) -> Sequence:
    """With its band cut to the distances that count, if each row of this tile has a key at its own position."""
    placed = (row + seq.offset >= 0) & (gl.minimum(row + ROWS, seq.q_len) + seq.offset <= seq.end)
    low = gl.where(placed, gl.maximum(seq.low, seq.offset + found.counts_from), seq.low)
    high = gl.where(placed, gl.minimum(seq.high, seq.offset + found.counts_to + 1), seq.high)
    return Sequence(*seq[:6], low, high, seq.holes, seq.offset)


@gluon.jit
def nowhere(seq: Sequence) -> gl.tensor:
    """Where an idle tile takes its step."""
    return (seq.end + ALIGNED - 1) // ALIGNED * ALIGNED


@gluon.jit
def listed_walk(walks: Walks, number: gl.tensor, rowless: gl.tensor, attempt: gl.tensor) -> tuple[gl.tensor, ...]:
    """As `walk`, for a mask hook."""
    at = list_of(walks, number)
    steps, edges, masked = gl.load(at + STEPS), gl.load(at + EDGES), gl.load(at + MASKED)
    idle = rowless | (steps == 0)
    steps = gl.where(idle, 1, steps)
    edges = gl.where(idle | (attempt == CAREFUL), steps, edges)
    return steps, edges, gl.where(idle, 0, masked), steps, gl.where(idle, -1, number)


@gluon.jit
def first_key(call: Call, work: Work, step: gl.tensor, KEYS: gl.constexpr, UNMASKED: gl.constexpr = False) -> gl.tensor:
    if call.walks is None and UNMASKED:
        return work.anchor + (work.steps - 1 - step + work.masked - work.right) * KEYS
    elif call.walks is None:
        # From right to left: when causal, neighbouring rows then want a tile soon after one another.
        past_left = gl.where(step < work.masked, 0, work.masked - work.right)
        at_left = (step >= work.right) & (step < work.masked)
        return work.anchor + gl.where(at_left, step - work.right, work.steps - 1 - step + past_left) * KEYS
    else:
        return listed_key(call.walks, work.anchor, work.masked, step, nowhere(work.seq))


@gluon.jit
def tile_words(call: Call, work: Work, key: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """The address of a tile's `key_bits`. They are there only if the sequence has holes."""
    return key_words(call.batch, work.batch, KEYS) + (key - work.seq.first) // KEYS * 4


@gluon.jit
def write_word(queue: Ring, n: gl.tensor, WORD: gl.constexpr, value: gl.tensor) -> None:
    word = gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    queue.parts[0].index(slot(queue, n) * WORDS + WORD).store(word)


@gluon.jit
def write(queue: Ring, n: gl.tensor, work: Work) -> None:
    for i in gl.static_range(OWN_FIELDS):
        write_word(queue, n, i, work[i])
    for i in gl.static_range(WORDS - OWN_FIELDS):
        write_word(queue, n, OWN_FIELDS + i, work.seq[i])


@gluon.jit
def read(queue: Ring, n: gl.tensor) -> Work:
    """Unused fields cost nothing, so read again where one is needed rather than hold it in a register."""
    ALL: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    first = slot(queue, n) * WORDS
    words = ()  # type: Any
    for i in gl.static_range(WORDS):
        words += (queue.parts[0].index(first + i).load(ALL).item(),)
    return Work(*words[:OWN_FIELDS], Sequence(*words[OWN_FIELDS:]))  # type: ignore[call-arg]


@gluon.jit
def more_work(queue: Ring, n: gl.tensor) -> gl.tensor:
    wait_full(queue, n)
    return read(queue, n).steps > 0
