"""One rank's queries meet each stop's keys in turn, while the next ones travel.

Keys go straight from their owner to each rank that needs them, so none passes through a rank that does not.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Result, Spec
from ..selection import look_up, plan
from .parcels import Plain, Quantised
from .predicting import predict
from .running import RunningResult
from .shares import Share, Shares, hull, overlap
from .steps import Block, blocks
from .team import Arrival, Rehearsal, Team
from .whole import Whole, cut, passes, shaped_like, tokens

AHEAD = 2
"""Transfers under way. The attention kernel fills the GPU, so a transfer's kernel may start only when that ends."""


class Step(NamedTuple):
    source: int
    blocks: list[Block]
    """On the source's keys."""
    target: int
    sent: range
    """Of its own keys, to the target."""

    @property
    def received(self) -> range:
        return hull(block.columns for block in self.blocks)


def schedule(team: Team, whole: Whole, queries: Shares, keys: Shares, divisible: bool) -> list[Step]:
    """The first step is on the rank's own keys."""
    me, stops = team.rank, team.stops
    lane = [rank for rank, stop in enumerate(stops) if stops[:rank].count(stop) == stops[:me].count(stops[me])]
    lane.sort(key=stops.__getitem__)
    steps, at = [], lane.index(me)
    for distance in range(len(lane)):
        source, target = lane[at - distance], lane[(at + distance) % len(lane)]
        theirs = blocks(whole, queries[target], keys[me], divisible) if distance else []
        sent = hull(block.columns for block in theirs)
        steps.append(Step(source, blocks(whole, queries[me], keys[source], divisible), target, sent))
    return steps


class Ring(NamedTuple):
    queries: Shares
    keys: Shares
    steps: list[Step]
    form: tuple[str, str] | None
    """The back end and the precision, if keys travel in 8 bits."""

    def attend(self, team: Team, whole: Whole, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A rehearsal plans each step, and runs none."""
        queries, keys = self.queries[team.rank], self.keys[team.rank]
        q, k = _hooked(whole, "query", queries, q, k, v), _hooked(whole, "key", keys, q, k, v)
        results = {span: RunningResult() for span in queries.spans}
        chosen = predict(team, whole, queries, self.keys, q, k, v) if whole.problem.prediction else {}
        if self.form and queries.heads:
            # The back end was chosen for aligned tensors.
            q, k, v = (x if Spec.of(x).vectorized else x.new_empty(x.shape).copy_(x) for x in (q, k, v))
            parcel: Plain | Quantised = Quantised(whole, self.form, q, k, v, [queries, keys])
        else:
            parcel = Plain(k, v, hull(step.sent for step in self.steps))
        coming, later = deque[Arrival](), deque(self.steps[1:])
        for step in self.steps:
            data = None if step.source == team.rank else coming.popleft()()
            while later and len(coming) < AHEAD:
                coming.append(self._send(team, parcel, later.popleft()))
            for block in step.blocks:
                given = parcel.opened(data, self.keys[step.source], step.received.start, block.columns)
                own = tokens(q, block.rows), given.pop("k"), given.pop("v")
                arguments = whole.part("loop", block.queries, block.keys, *own, block.inside) | given
                if chosen:
                    kept = cut(chosen[block.queries][0], 3, whole.blocks(block.keys, 1))
                    arguments |= {"sparse": whole.problem.block_size, "blocks": kept}
                run, tensors = look_up(plan, arguments)
                if not isinstance(team, Rehearsal):
                    _divide(results, queries, block.rows, batched(run(tensors)))
        for span, (_, rest) in chosen.items():
            if rest is not None:
                results[span].add(*rest)
        return _finished(whole, queries, results, q, k, v)

    def _send(self, team: Team, parcel: Plain | Quantised, step: Step) -> Arrival:
        data = parcel.outgoing(step.sent)
        expected = parcel.size(self.keys[step.source], step.received)
        return team.exchange(data, {step.target: len(data)}, {step.source: expected})


def batched(result: Result) -> Result:
    """A packed one as a batch of one."""
    out, lse = result
    return result if out.ndim == 4 else (out[None], None if lse is None else lse[None])


def _divide(results: dict[range, RunningResult], queries: Share, rows: range, result: Result) -> None:
    out, lse = result
    for span, place in queries.placed():
        if overlap(place, rows):
            own = slice(place.start - rows.start, place.stop - rows.start)
            results[span].add(out[:, own], None if lse is None else lse[:, :, own])


def _hooked(whole: Whole, stage: str, share: Share, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q or k after its hook, which so runs once, where the tokens are."""
    x, nowhere, pieces = q if stage == "query" else k, range(0), []
    if getattr(whole.problem.hooks, stage) is None or not (x.numel() and whole.problem.sequences):
        return x
    for span, place in share.placed():
        rows, columns = (place, nowhere) if stage == "query" else (nowhere, place)
        own = tokens(q, rows), tokens(k, columns), tokens(v, columns)
        (before, _), tensors = look_up(passes, whole.part(stage, rows and span, columns and span, *own))
        assert before is not None
        before(tensors)
        pieces.append(tensors[f"new_{stage[0]}"].view(len(x), len(span), *x.shape[2:]))
    return torch.cat(pieces, 1) if pieces[1:] else pieces[0]


def _finished(
    whole: Whole, queries: Share, results: dict[range, RunningResult], q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """After the sinks, and then the state and output hooks."""
    problem, out = whole.problem, q.new_empty(*q.shape[:3], v.shape[3])
    lses = [q.new_empty(len(q), q.shape[2], 0, dtype=torch.float32)]
    for span, place in queries.placed():
        own = tokens(out, place)
        lses.append(results.pop(span).finish(own, whole.arguments.get("sinks")))
        if problem.hooks.output is not None and own.numel() and problem.sequences:
            arguments: dict[str, Any] = whole.part(
                "output", span, range(0), shaped_like(q, len(span)), k[:, :0], v[:, :0]
            )
            (_, after), tensors = look_up(passes, arguments | {"out": own[0] if problem.packed else own})
            assert after is not None
            after(tensors | {"lse": lses[-1]})
    return out, lses[1] if len(lses) == 2 else torch.cat(lses, 2)
