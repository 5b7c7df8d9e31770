"""A call on shards: the ranks agree on it, trade tokens for heads, attend around the ring, and trade back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import longest_hint
from ..arguments import check_flag, shown
from ..checks import check_names
from ..claiming import claim_out
from ..forward_only import without_gradients
from ..metadata import check_metadata
from ..problem import Result, Tensors
from ..selection import look_up, plan, signature
from .agreeing import Terms, agree, terms_of
from .moving import Move, move
from .parcels import eight_bits
from .ring import Ring, batched, schedule
from .shares import LAYOUTS, Side, lanes, side
from .team import Rehearsal, Team
from .whole import Whole, described, flattened, shaped_like

_OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
_OWN = {"q", "k", "v", "q_lens", "kv_lens", "max_seqlen_q", "max_seqlen_k", *_OFFSETS}


class Sharding(NamedTuple):
    layout: str
    shard_lens: Any
    joint: Any
    joint_side: str
    check: bool


def attend(team: Team, make_arguments: Callable[[], dict[str, Any]], sharding: Sharding) -> Result:
    """`make_arguments` may raise."""
    calls: list[Call] = []

    def introduce() -> tuple[Terms, Any]:
        calls.append(call := Call(team, make_arguments(), sharding))
        return call.terms | (call.prepare(call.given_lens) if call.given_lens else {}), call.lens

    with torch.no_grad():
        if sharding.check is False:
            introduce()
        else:
            lens = tuple(zip(*agree(team, introduce), strict=True))
            if not calls[0].given_lens:
                agree(team, lambda: (calls[0].prepare(lens), None))
        result = calls[0].run(team)
    return without_gradients(result, list(calls[0].inputs.values()))


def operator_form(arguments: dict[str, Any]) -> dict[str, Any]:
    """From the keywords that a user gave. One set of packed offsets serves both sides."""
    check_names(arguments.keys() - _OWN)
    own = {name: x for name, x in arguments.items() if x is not None or name in ("q", "k", "v")}
    own["longest"] = longest_hint(own.pop("max_seqlen_q", None), own.pop("max_seqlen_k", None))
    if "cu_seqlens_q" in own:
        own.setdefault("cu_seqlens_k", own["cu_seqlens_q"])
    return own


def lengths(shard_lens: Any, ranks: int) -> tuple[tuple[int, ...], ...]:
    """Those of the queries and of the keys."""
    nested = isinstance(shard_lens, (list, tuple)) and len(shard_lens) == 2 and isinstance(shard_lens[0], (list, tuple))
    pair = shard_lens if nested else (shard_lens, shard_lens)
    for lens in pair:
        if not isinstance(lens, (list, tuple)) or not all(type(n) is int for n in lens):
            raise TypeError(f"shard_lens must be a list of ints, or one for q and one for k; got {shown(shard_lens)}")
        if len(lens) != ranks or min(lens) < 0:
            raise ValueError(f"shard_lens must have a length for each of the {ranks} ranks; got {list(lens)}")
    return tuple(pair[0]), tuple(pair[1])


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}; got {shown(value)}")


class Routine(NamedTuple):
    """What all calls of one kind have in common."""

    moves: list[Move]
    """Of the queries, of the keys, and of the result."""
    ring: Ring | None


@functools.lru_cache(maxsize=256)
def _routines(*kind: Any) -> list[Routine]:
    """Room for the one that has been rehearsed."""
    return []


@functools.lru_cache(maxsize=256)
def _sides(
    stops: tuple[int, ...], layout: str, front: bool, heads: tuple[int, int], *sides: tuple[tuple[int, ...], int, int]
) -> list[Side]:
    """`sides` has the shards' lengths, the joint length and the grain, for queries and for keys."""
    each = lanes(*heads, stops.count(stops[0]))
    return [
        side(lens, layout, joint, front, stops, own, grain)
        for (lens, joint, grain), own in zip(sides, each, strict=True)
    ]


class Call:
    """It checks first what one rank can tell by itself."""

    def __init__(self, team: Team, arguments: dict[str, Any], sharding: Sharding) -> None:
        self._team, self._sharding = team, sharding
        check_choice("layout", sharding.layout, LAYOUTS)
        check_choice("joint_side", sharding.joint_side, ("front", "rear"))
        self._out, given = arguments.get("out"), flattened({**arguments, "out": None})
        self._packed, offsets = any(name in given for name in _OFFSETS), [given.get(name) for name in _OFFSETS]
        known = all(isinstance(x, Tensor) and x.is_cpu for x in offsets) and isinstance(given.get("q"), Tensor)
        self.terms = terms_of({name: x for name, x in given.items() if name not in ("q", "k", "v", "longest")})
        if known:
            on_device = {id(x): x.to(given["q"].device, non_blocking=True) for x in offsets}  # type: ignore[union-attr]
            given |= {name: on_device[id(given[name])] for name in _OFFSETS}
        look_up(described, {name: given.get(name) for name in ("q", "k", "v", *_OFFSETS)})
        self._borders = [x.tolist() for x in offsets] if known else None  # type: ignore[union-attr]
        self._given, self._tokens = given, [given[name][None] if self._packed else given[name] for name in "qkv"]
        self.lens = [x.shape[1] for x in self._tokens[:2]]
        self._joint = self._checked_joint(sharding.joint)
        self.given_lens = None if sharding.shard_lens is None else lengths(sharding.shard_lens, team.size)
        if self.given_lens and (mine := [lens[team.rank] for lens in self.given_lens]) != self.lens:
            raise ValueError(f"shard_lens gives this rank {mine} queries and keys, but it has {self.lens}")
        if not (check_flag({"check": sharding.check}, "check") or self.given_lens):
            raise ValueError("check=False needs shard_lens, since the ranks then tell each other nothing")
        q, _, v = self._tokens
        self.terms |= terms_of(
            {
                "the batch, heads, KV heads, dims and dtype": (len(q), *q.shape[2:], *v.shape[2:], q.dtype),
                "the kind of device": q.device.type,
                "the function and its mesh": team.stops,
                "joint": [x.shape[1] for x in self._joint],
                "shard_lens": self.given_lens,
                "layout": sharding.layout,
                "joint_side": sharding.joint_side,
            }
        )

    @property
    def inputs(self) -> Tensors:
        """A variant's tables are among them."""
        given = self._given | {f"joint's {name}": x for name, x in zip("qkv", self._joint, strict=False)}
        return {name: x for name, x in given.items() if isinstance(x, Tensor)}

    def _checked_joint(self, joint: Any) -> list[Tensor]:
        if joint is None:
            return []
        if not isinstance(joint, (list, tuple)) or len(joint) != 3 or not all(isinstance(x, Tensor) for x in joint):
            raise TypeError(f"joint must be three tensors, (q, k, v); got {type(joint).__name__}")
        if self._packed:
            raise ValueError("joint is for a dense batch: shard a packed one's text with the rest of its tokens")
        for name, x, own in zip("qkv", joint, self._tokens, strict=True):
            wanted = (len(own), *(joint[1] if name == "v" else x).shape[1:2], *own.shape[2:])
            if (x.shape, x.dtype, x.device) != (wanted, own.dtype, own.device):
                raise ValueError(
                    f"joint's {name} must be {list(wanted)}, with {name}'s dtype and device; got {list(x.shape)} of "
                    f"{x.dtype} on {x.device}"
                )
        return list(joint)

    def prepare(self, lens: tuple[tuple[int, ...], ...]) -> Terms:
        """Checks the whole call, and plans all its steps, once the shards' lengths are known."""
        team, (layout, _, _, joint_side, _) = self._team, self._sharding
        joint = [x.shape[1] for x in self._joint[:2]] or [0, 0]
        totals = [sum(lens[i]) + joint[i] for i in (0, 1, 1)]
        stand_ins = (shaped_like(x, n)[0 if self._packed else ...] for x, n in zip(self._tokens, totals, strict=True))
        self._whole = whole = Whole(self._given | dict(zip("qkv", stand_ins, strict=True)), self._borders)
        problem, rings = whole.problem, len(set(team.stops)) > 1
        if problem.has_lengths:
            check_metadata(problem, whole.tensors)
        if rings and self._packed and problem.pairwise:
            raise ValueError("a ring takes no bias or mask with a packed batch: use a variant, or ulysses_attention")
        if rings and problem.invariant:
            raise ValueError("a ring's cuts depend on the whole batch, so for batch_invariant use ulysses_attention")
        self._check_out(self.lens[0] + joint[0])
        grains = (problem.block_size if not self._packed else None) or (1, 1)
        heads = problem.q.shape[2], problem.k.shape[2]
        sides = _sides(team.stops, layout, joint_side == "front", heads, *zip(lens, joint, grains, strict=True))
        queries, keys = (x.computed for x in sides)
        if self._joint:
            pairs = zip(self._joint, self._tokens, strict=True)
            self._tokens = [torch.cat(pair if joint_side == "front" else pair[::-1], 1) for pair in pairs]
        kind: Any = team, lens, whole.offset, signature(self._given)[0], *self.terms.values()
        if not (known := _routines(*kind)):
            form = self._form(sides) if rings else None
            steps = schedule(team, whole, queries, keys, form is None)
            moves = [move(team.rank, x.held, x.computed) for x in sides] + [move(team.rank, queries, sides[0].held)]
            self._routine = Routine(moves, Ring(queries, keys, steps, form) if rings else None)
        else:
            self._routine = known[0]
        whole.keep_heads(queries[team.rank].heads, keys[team.rank].heads)
        if not known:
            self.run(Rehearsal(team.name, team.rank, team.stops))
            known.append(self._routine)
        ring = self._routine.ring
        return {
            "the keys' 8-bit format": str(ring and ring.form),
            "whether q and k have the same lengths": str(whole.offset),
        }

    def _form(self, sides: list[Side]) -> tuple[str, str] | None:
        """All ranks judge by the longest spans, with all heads."""
        spans = [max((len(span) for share in x.computed for span in share.spans), default=0) for x in sides]
        return eight_bits(
            self._whole, *(shaped_like(x, spans[i]) for x, i in zip(self._tokens, (0, 1, 1), strict=True))
        )

    def _check_out(self, tokens: int) -> None:
        if (out := self._out) is not None:
            q, _, v = self._tokens
            wanted = (len(q), tokens, q.shape[2], v.shape[3])[self._packed :]
            if not isinstance(out, Tensor) or (out.shape, out.dtype, out.device) != (wanted, q.dtype, q.device):
                raise ValueError(f"out must be a tensor of shape {list(wanted)}, with q's dtype and device")
            claim_out(self.inputs | {"out": out})

    def run(self, team: Team) -> Result:
        (of_queries, of_keys, back), ring, whole = self._routine.moves, self._routine.ring, self._whole
        arrivals = [how.start(team, x) for how, x in zip((of_queries, of_keys, of_keys), self._tokens, strict=True)]
        q, k, v = (arrival() for arrival in arrivals)
        del arrivals
        out, lse = ring.attend(team, whole, q, k, v) if ring else _alone(team, whole, q, k, v)
        results = [out] if "lse" not in whole.problem.specs or lse is None else [out, lse.float().mT[..., None]]
        out, *rows = (arrival() for arrival in [back.start(team, x) for x in results])
        index = 0 if self._packed else ...
        lse = rows[0][..., 0].mT[index].contiguous() if rows else None
        if self._out is None or isinstance(team, Rehearsal):
            return out[index].contiguous(), lse
        return self._out.copy_(out[index]), lse


def _alone(team: Team, whole: Whole, q: Tensor, k: Tensor, v: Tensor) -> Result:
    """With no ring, a rank's heads are one ordinary call."""
    if q.shape[2]:
        run, tensors = look_up(plan, whole.all_tokens(q, k, v))
        if not isinstance(team, Rehearsal):
            return batched(run(tensors))
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(len(q), q.shape[2], q.shape[1])
