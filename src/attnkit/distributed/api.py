"""The entry points. Each is collective: all ranks of the group make the same calls, in the same order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..api import paged_arguments
from ..arguments import shown
from ..cache import PagedKVCache
from ..forward_only import recording, without_gradients
from ..operators import through_operator
from ..problem import Result
from . import compiling  # noqa: F401
from .agreeing import Terms, agree, terms_of
from .decoding import decode
from .moving import move
from .sharded import Sharding, attend, check_choice, lengths, operator_form
from .shares import LAYOUTS, Share, evenly, sharded
from .team import Team

Group = Any
"""A process group, a `DeviceMesh`, or None for all processes."""
Joint = tuple[Tensor, Tensor, Tensor] | None


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    layout: str = "contiguous",
    shard_lens: Sequence[Any] | None = None,
    joint: Joint = None,
    joint_side: str = "front",
    check: bool = True,
    **options: Any,
) -> Any:
    """This rank's rows of attention over the whole sequence. Queries stay, and keys and values travel.

    Args:
        q: With k and v, this rank's tokens: `[batch, seq, heads, dim]`, or packed, `[tokens, heads, dim]`.
        layout: "contiguous" shards are in rank order. "zigzag" evens out causal work. `shard` makes either.
        shard_lens: Each rank's tokens, or one such list for q and one for k. It saves the hosts a round of talk.
        joint: `(q, k, v)` of tokens that all ranks hold, at the "front" or the "rear". The result has their rows too.
        check: Whether the ranks first agree that the call is right. Without that, a wrong one can hang.
        options: Those of `attention` or `varlen_attention`, with their lengths or offsets. They describe the whole
            sequence, so they are the same on all ranks.
    """
    return _sharded(_team(group, True), q, k, v, Sharding(layout, shard_lens, joint, joint_side, check), options)


def ulysses_attention(q: Tensor, k: Tensor, v: Tensor, group: Group = None, **arguments: Any) -> Any:
    """As `ring_attention`, but the ranks trade their tokens for heads, attend to the whole sequence, and trade back."""
    return _sharded(_team(group, False), q, k, v, _sharding(arguments), arguments)


def mesh_attention(q: Tensor, k: Tensor, v: Tensor, mesh: DeviceMesh, **arguments: Any) -> Any:
    """As `ring_attention`, with Ulysses along the mesh's dim "ulysses" and a ring along its dim "ring"."""
    return _sharded(_mesh_team(mesh), q, k, v, _sharding(arguments), arguments)


def paged_attention(
    q: Tensor,
    cache: PagedKVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    group: Group = None,
    *,
    check: bool = True,
    **options: Any,
) -> Any:
    """`attnkit.paged_attention` over a cache of which each rank holds a part. All have the same q and result.

    Args:
        kv_lens: With `page_table`, this rank's keys of each request. They follow those of the ranks before it.
    """
    (name, stops), arguments = _team(group, True), functools.partial(paged_arguments, q, cache, page_table, kv_lens)
    if recording():
        return _returned(through_operator(arguments(**options), None, "across", name, list(stops), check))
    return _returned(decode(Team.named(name, stops), lambda: arguments(**options), check))


@torch._disable_dynamo
def shard(
    x: Tensor, group: Group = None, *, layout: str = "contiguous", dim: int = 1, shard_lens: Sequence[int] | None = None
) -> Tensor:
    """This rank's shard of a tensor that it holds whole. By default they are as even as can be. Nothing is sent."""
    check_choice("layout", layout, LAYOUTS)
    team, total = Team.named(*_team(group, True)), x.shape[dim]
    lens = evenly(total, team.size) if shard_lens is None else lengths(shard_lens, team.size)[0]
    if sum(lens) != total:
        raise ValueError(f"shard_lens must add up to the {total} tokens along dim {dim}; got {list(lens)}")
    pieces = [x.narrow(dim, span.start, len(span)) for span in sharded(lens, layout)[team.rank] or [range(0)]]
    return torch.cat(pieces, dim) if pieces[1:] else pieces[0]


@torch._disable_dynamo
def gather(x: Tensor, group: Group = None, *, layout: str = "contiguous", dim: int = 1) -> Tensor:
    """The whole tensor, on every rank, from each one's shard."""
    team = Team.named(*_team(group, True))

    def introduce() -> tuple[Terms, int]:
        check_choice("layout", layout, LAYOUTS)
        length, *rest = x.movedim(dim, 0).shape
        return terms_of({"layout": layout, "the other axes, and the dtype": (dim % x.ndim, *rest, x.dtype)}), length

    lens, tokens = agree(team, introduce), x.detach().movedim(dim, 0)
    have = tuple(Share(spans, range(1)) for spans in sharded(lens, layout))
    want = (Share(sharded([sum(lens)], "contiguous")[0], range(1)),) * team.size
    whole = move(team.rank, have, want).start(team, tokens.reshape(1, len(tokens), 1, math.prod(tokens.shape[1:])))()
    whole = whole.reshape(sum(lens), *tokens.shape[1:]).movedim(0, dim).contiguous()
    return without_gradients((whole, None), [x])[0]


def _sharding(arguments: dict[str, Any]) -> Sharding:
    """Takes its keywords out of `arguments`."""
    defaults = "contiguous", None, None, "front", True
    return Sharding(*[arguments.pop(name, x) for name, x in zip(Sharding._fields, defaults, strict=True)])


def _sharded(
    team: tuple[str, tuple[int, ...]], q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, options: dict[str, Any]
) -> Any:
    arguments, (layout, lens, joint, joint_side, check) = {**options, "q": q, "k": k, "v": v}, sharding
    if recording():
        lens = lens and [n for side in (lens if isinstance(lens[0], (list, tuple)) else [lens] * 2) for n in side]
        more = team[0], list(team[1]), check, layout, lens, joint_side, joint and list(joint)
        return _returned(through_operator(operator_form(arguments), None, "across", *more))
    return _returned(attend(Team.named(*team), lambda: operator_form(arguments), sharding))


def _returned(result: Result) -> Any:
    return result[0] if result[1] is None else result


def _team(group: Group, ring: bool) -> tuple[str, tuple[int, ...]]:
    """The process group's name, and each rank's stop."""
    if isinstance(group, DeviceMesh):
        name, stops = _mesh_team(group) if group.ndim > 1 else _team(group.get_group(), ring)
        size = len(stops)
    else:
        if not dist.is_initialized():
            raise ValueError("there is no process group: call torch.distributed.init_process_group, under torchrun")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, or a DeviceMesh; got {shown(group)}")
        name, size = group.group_name, dist.get_world_size(group)
    return name, tuple(range(size)) if ring else (0,) * size


def _mesh_team(mesh: DeviceMesh) -> tuple[str, tuple[int, ...]]:
    if not isinstance(mesh, DeviceMesh) or not {"ring", "ulysses"} <= set(mesh.mesh_dim_names or ()):
        raise ValueError(f'mesh must be a DeviceMesh with the dims "ring" and "ulysses"; got {shown(mesh)}')
    if not hasattr(mesh, "_attnkit_team"):
        names = tuple(name for name in mesh.mesh_dim_names or () if name in ("ring", "ulysses"))
        own = mesh[names]
        group, rows = own._flatten().get_group(), own.mesh.movedim(names.index("ring"), 0).tolist()
        stop = {rank: i for i, row in enumerate(rows) for rank in row}
        vars(mesh)["_attnkit_team"] = group.group_name, tuple(map(stop.get, dist.get_process_group_ranks(group)))
    return vars(mesh)["_attnkit_team"]


# This is torch.compiler.assume_constant_result, which would load Dynamo for all who import attnkit.
vars(_mesh_team)["_dynamo_marked_constant"] = True
