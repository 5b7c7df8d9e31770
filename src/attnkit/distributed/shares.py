"""Which tokens and heads each rank holds, and which it computes. This is arithmetic on lengths."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LAYOUTS = ("contiguous", "zigzag")


class Share(NamedTuple):
    """A rank's tensor holds these spans of the whole sequence, one after another and in order."""

    spans: tuple[range, ...]
    heads: range

    @property
    def tokens(self) -> int:
        return sum(map(len, self.spans))

    def placed(self) -> Iterator[tuple[range, range]]:
        """Each span, and where it is in the tensor."""
        return zip(self.spans, consecutive(map(len, self.spans)), strict=True)


Shares = tuple[Share, ...]
"""One for each rank."""


def consecutive(lengths: Iterable[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=start))]


def evenly(total: int, parts: int) -> list[int]:
    """The longer ones first, as in `torch.tensor_split`."""
    return [total // parts + (i < total % parts) for i in range(parts)]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def hull(spans: Iterable[range]) -> range:
    ends = [end for span in spans if span for end in (span.start, span.stop)]
    return range(min(ends), max(ends)) if ends else range(0)


def _in_order(spans: Iterable[range]) -> tuple[range, ...]:
    """Neighbours are joined."""
    found: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        found.append(range(found.pop().start, span.stop) if found and found[-1].stop == span.start else span)
    return tuple(found)


def sharded(lens: Sequence[int], layout: str, start: int = 0) -> list[tuple[range, ...]]:
    """In a zigzag the ranks' first halves come in order, and then their second halves in reverse."""
    if layout == "contiguous":
        return [_in_order([span]) for span in consecutive(lens, start)]
    halves = consecutive([*(n - n // 2 for n in lens), *(n // 2 for n in reversed(lens))], start)
    return [_in_order([halves[rank], halves[-1 - rank]]) for rank in range(len(lens))]


def lanes(heads: int, kv_heads: int, count: int) -> tuple[list[range], list[range]]:
    """The query heads and the KV heads of each, the most first. Each has whole groups, or a part of one."""
    group = heads // kv_heads
    if kv_heads >= count:
        each = evenly(kv_heads, count)
        return consecutive(n * group for n in each), consecutive(each)
    own = consecutive(n for ranks in reversed(evenly(count, kv_heads)) for n in evenly(group, ranks))
    return own, [range(x.start // group, x.start // group + 1) if x else x for x in own]


class Side(NamedTuple):
    """Of the queries, or of the keys."""

    held: Shares
    computed: Shares


def side(
    lens: Sequence[int], layout: str, joint: int, front: bool, stops: Sequence[int], heads: list[range], grain: int
) -> Side:
    """All ranks hold the `joint` tokens, and the nearest stop computes them. Stops meet at multiples of `grain`."""
    total, own = sum(lens) + joint, sharded(lens, layout, joint * front)
    common = (range(joint) if front else range(total - joint, total),) * bool(joint)
    held = tuple(Share(common + spans if front else spans + common, hull(heads)) for spans in own)
    at_stop: dict[int, list[range]] = {stop: [] for stop in stops}
    at_stop[stops[0 if front or layout == "zigzag" else -1]] += common
    for stop, spans in zip(stops, own, strict=True):
        at_stop[stop] += spans

    def rounded(end: int) -> int:
        return total if end == total else min((end + grain // 2) // grain * grain, total)

    work = {stop: _in_order(range(rounded(x.start), rounded(x.stop)) for x in spans) for stop, spans in at_stop.items()}
    return Side(held, tuple(Share(work[stop], heads[stops[:i].count(stop)]) for i, stop in enumerate(stops)))
