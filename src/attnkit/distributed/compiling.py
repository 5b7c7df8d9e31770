"""The calls as a custom operator, for when a compiler is watching."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..forward_only import forward_only
from ..operators import OPERANDS, SCHEMA, arguments_of, shapes
from .decoding import decode
from .sharded import Sharding, attend
from .team import Team

_MORE = (
    "str? group=None, int[]? stops=None, bool? check=None, "
    "str? layout=None, SymInt[]? shard_lens=None, str? joint_side=None, Tensor[]? joint=None"
)


@torch.library.custom_op("attnkit::across", mutates_args=(), schema=f"({SCHEMA}, {_MORE}) -> (Tensor, Tensor)")
def across(*operands: Any) -> tuple[Tensor, Tensor]:
    more: Any = operands[len(OPERANDS) :] + (None,) * 4  # Those at their defaults are left out.
    name, stops, check, layout, lens, joint_side, joint = more[:7]
    team, arguments = Team.named(name, tuple(stops)), arguments_of(operands)
    with torch.no_grad():
        if layout is None:
            out, lse = decode(team, lambda: arguments, check)
        else:
            lens = lens and (lens[: team.size], lens[team.size :])
            out, lse = attend(team, lambda: arguments, Sharding(layout, lens, joint, joint_side, check))
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


@across.register_fake
def _shapes(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    joint = rest[len(OPERANDS) + 5 :]
    return shapes(torch.cat([q, joint[0][0]], 1) if joint and joint[0] else q, *rest)


forward_only(across)
