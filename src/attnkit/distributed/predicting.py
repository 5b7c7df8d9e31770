"""Predicts the blocks that one device would. Only the means of the keys' blocks travel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..backend.passes import Pass
from ..backend.prediction import choose
from ..selection import backend_of, look_up, problem_of, stand_in
from .moving import move
from .shares import Share, Shares
from .team import Team
from .whole import Whole, cut, described, shaped_like, tokens


@functools.lru_cache(maxsize=64)
def _pooling(key: tuple[Any, ...]) -> Pass:
    return backend_of(problem := problem_of(key)).pooling(problem)


def _pooled(whole: Whole, shares: tuple[Share, Share], q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    """Of a rank's own tokens. Only the last of its spans can end within a block, or have padding before a token."""
    given = whole.arguments
    arguments = {"sparse": whole.predicting, "backend": given.get("backend")}
    # A rank with no query, or no key, pools a dummy.
    heads = max(q.shape[2], 1), max(k.shape[2], 1), max(k.shape[2], 1)
    for name, x, count in zip("qkv", (q, k, v), heads, strict=True):
        arguments[name] = x if x.numel() else x.new_zeros(len(x), 1, count, x.shape[3])
    for name, share, x in zip(("q_lens", "kv_lens"), shares, (q, k), strict=True):
        if name in given and x.numel():
            arguments[name] = sum((given[name] - span.start).clamp(0, len(span)) for span in share.spans)
    if "mask" in given and k.numel():
        mask = given["mask"][:, :1, :1].expand(-1, 1, 1, whole.problem.k.shape[1])
        arguments["mask"] = torch.cat([mask[..., span.start : span.stop] for span in shares[1].spans], 3)
    pool, tensors = look_up(_pooling, arguments)
    pool(tensors)
    own = {f"pooled_{name}": x for name, x in zip("qkv", (q, k, v), strict=True) if f"pooled_{name}" in tensors}
    return {name: tensors[name][:, : x.shape[2], : None if x.shape[1] else 0] for name, x in own.items()}


def predict(
    team: Team, whole: Whole, queries: Share, keys: Shares, q: Tensor, k: Tensor, v: Tensor
) -> dict[range, tuple[Tensor, tuple[Tensor, Tensor] | None]]:
    """For each span of its queries: the blocks that it keeps of all keys, and any part that stands in for the rest."""
    pooled, all_keys = _pooled(whole, (queries, keys[team.rank]), q, k, v), range(whole.problem.k.shape[1])
    have = tuple(Share(tuple(whole.blocks(span, 1) for span in share.spans), share.heads) for share in keys)
    gathering = move(team.rank, have, tuple(Share((whole.blocks(all_keys, 1),), share.heads) for share in keys))
    arrivals = {name: gathering.start(team, x.transpose(1, 2)) for name, x in pooled.items() if name != "pooled_q"}
    means = {name: arrival().transpose(1, 2) for name, arrival in arrivals.items()}
    found = {}
    for span, rows in queries.placed() if queries.heads else ():
        own = tokens(q, rows), shaped_like(k, len(all_keys)), shaped_like(v, len(all_keys))
        problem, tensors = look_up(described, whole.part("loop", span, all_keys, *own) | {"sparse": whole.predicting})
        tensors |= means | {"pooled_q": cut(pooled["pooled_q"], 2, whole.blocks(rows, 0))}
        kept, visible = choose(problem, tensors)
        found[span] = kept, stand_in(problem, tensors, visible ^ kept) if "pooled_v" in means else None
    return found
