"""What each rank runs: the same seeded call, on its own shard, held against the oracle for the whole."""

import contextlib
import importlib.util
import math
from unittest import mock

import ranks
import torch
import torch.distributed as dist
from harness import Runner, assert_near, assert_right, pair, same

import attnkit
from attnkit import distributed, selection
from attnkit.backend import BACKENDS
from attnkit.distributed import parcels, sharded
from attnkit.distributed.team import Team

GPU = ranks.DEVICE == "cuda"
if not GPU and importlib.util.find_spec("triton"):
    import interpreting  # noqa: F401

CALLS = {
    "ring": distributed.ring_attention,
    "ulysses": distributed.ulysses_attention,
    "mesh": distributed.mesh_attention,
}


def runner(backend="auto"):
    """On a GPU all ranks share the card."""
    return Runner(backend, ranks.DEVICE, backend, torch.float16 if GPU or backend != "auto" else torch.float32)


def group_of(kind, size):
    return ranks.mesh() if kind == "mesh" else ranks.GROUPS[size]


def members(size):
    return {"members": ranks.MEMBERS[size]}


def across(kind, size, q, k, v, layout="contiguous", lens=None, joint=0, joint_side="front", tell=False, **options):
    """Shards whole tensors, makes the call, and gathers `(out, lse)`. `joint` counts tokens."""
    group, axis, front = group_of(kind, size), q.ndim - 3, joint_side == "front"
    where = {"layout": layout}
    if joint:
        parts = [x.tensor_split([joint if front else -joint], 1) for x in (q, k, v)]
        options.update(joint=[x[not front] for x in parts], joint_side=joint_side)
        q, k, v = (x[front] for x in parts)
    own = [distributed.shard(x, group, **where, dim=axis, shard_lens=lens) for x in (q, k, v)]
    before = [x.clone() for x in own]
    out, lse = pair(CALLS[kind](*own, group, **where, shard_lens=lens if tell else None, **options))
    assert all(map(same, own, before)), "an input changed"
    assert out.is_contiguous() and (lse is None or lse.is_contiguous())

    def whole(x, dim):
        if not joint:
            return distributed.gather(x, group, **where, dim=dim)
        pieces = list(x.tensor_split([joint if front else -joint], dim))
        pieces[front] = distributed.gather(pieces[front], group, **where, dim=dim)
        return torch.cat(pieces, dim)

    return whole(out, axis), None if lse is None else whole(lse, -1)


SHARDING = ("layout", "lens", "joint", "joint_side", "tell")


def check(kind, size, q, k, v, **options):
    options.setdefault("return_lse", getattr(options.get("variant"), "softmax", True))
    out, lse = across(kind, size, q, k, v, **options)
    options = {name: x for name, x in options.items() if name not in SHARDING}
    k, v = k.nan_to_num(), v.nan_to_num()  # The oracle multiplies hidden ones by 0.
    if "cu_seqlens_q" in options:
        options.setdefault("cu_seqlens_k", options["cu_seqlens_q"])
    if isinstance(sparsity := options.get("sparsity"), attnkit.sparse.Predicted):
        plain = {name: x for name, x in options.items() if name not in ("sparsity", "precision")}
        options["sparsity"] = attnkit.sparse.predict(q, k, sparsity, **plain)
        assert not options["sparsity"].mask.all()
    if options.get("precision"):
        assert_near(out, lse, q, k, v, slack=1.2, **options)
    else:
        assert_right(out, lse, q, k, v, **options)


def hidden(x, lens):
    """With NaN past each length."""
    return x.masked_fill((torch.arange(x.shape[1], device=x.device) >= lens[:, None])[..., None, None], math.nan)


@contextlib.contextmanager
def traffic():
    """The bytes that this rank sends to each other one, and its launches of attention, in the order of events."""
    events, exchange, plan = [], Team.exchange, selection.plan

    def sending(team, data, sent, received):
        events.append(("send", {rank: n for rank, n in sent.items() if n and rank != team.rank}))
        return exchange(team, data, sent, received)

    def planning(key):
        run = plan(key)
        return lambda tensors: events.append(("attend", dict(tensors))) or run(tensors)

    with mock.patch.object(Team, "exchange", sending), mock.patch("attnkit.distributed.ring.plan", planning):
        yield events


@contextlib.contextmanager
def small_calls_in_8_bits(backend):
    def forget():
        for cached in (selection.plan, parcels._format, sharded._routines):
            cached.cache_clear()

    with mock.patch.object(type(BACKENDS[backend]), "gains_nothing", lambda *_: None):
        forget()
        yield
    forget()


def rank_in(size):
    return dist.get_rank(ranks.GROUPS[size])
