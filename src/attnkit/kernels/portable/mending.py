"""Goes over another library's result, and makes it keep the contract.

Rows with no key are cleared, and sinks join in. The portable kernel computes a tile again if the library's result there
cannot be trusted: above all if it is not finite, since most libraries multiply hidden values by a weight of 0.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import items_of, row_of, view
from ..batch import Batch, sequence, visible_keys
from ..merge import Partial
from ..program import Program
from ..scores import Scoring
from ..softmax import finish, normalized
from .attention import Tensors, portable_attention, store
from .handover import handover
from .kernel import program
from .tiles import Grid, locate, owner_of


class Theirs(NamedTuple):
    lse: Any
    longest: Any
    """The library was told that no sequence has more queries."""
    top_left: Any
    """Not None if its causal mask is right only with as many queries as keys."""


def around(problem: Problem, target: Hardware, lse: bool, longest: int, top_left: bool) -> tuple[Program, Program]:
    """What runs before the library's call, and what runs on its contiguous `out` and `their_lse`."""
    (size, rows, heads, _), device, ragged = problem.q.shape, problem.q.device, problem.ragged
    out = Spec.new(problem.specs["out"].shape, problem.q.dtype, device).as_tokens()
    their_lse = Spec.new((heads, size, rows) if ragged else (size, heads, rows), torch.float32, device)
    theirs = Theirs(
        view("their_lse", their_lse.arranged(int(ragged), 2, int(not ragged), None) if lse else None),
        longest,
        1 if top_left and ragged else None,
    )
    # An invariant call has one tile for all sizes, takes a sequence at a time and never splits keys.
    own = replace(problem, specs=problem.specs | {"out": out}, outputs={}, invariant=True)
    whole, outputs = program(own, target, mending_attention, theirs), problem.outputs.items()
    launches, scratch = whole.launches[:-1], whole.buffers
    if ragged:
        launches[0], handed = handover(problem, launches[0])
        scratch |= handed
    after = Program(device, whole.launches[-1:], {name: spec for name, spec in outputs if name == "lse"})
    return Program(device, launches, scratch), after


@triton.jit
def mending_attention(
    x: Tensors, batch: Batch, how: Scoring, grid: Grid, config: tl.constexpr, code: tl.constexpr, theirs: Theirs
) -> None:
    V_DIM: tl.constexpr = config.v_dim
    tile = locate(tl.program_id(0), batch, grid, config)
    seq = sequence(batch, owner_of(batch, tile, tile.token))
    lo, hi = visible_keys(seq, tile.token - seq.q_start)
    live = tile.exists & (tile.token - seq.q_start < seq.q_len) & (lo < hi)
    address = items_of(x.out, row_of(x.out, tile.batch, tile.token, tile.head)[:, None], tile.columns[None, :])
    out = tl.load(address, live[:, None] & (tile.columns < V_DIM)[None, :], 0.0).to(tl.float32)
    sound = (tl.abs(tl.sum(out, 1)) < float("inf")) & (seq.q_len <= theirs.longest)
    lse = tl.zeros(live.shape, tl.float32)
    if theirs.lse is not None:
        lse = tl.load(row_of(theirs.lse, tile.batch, tile.token, tile.head), live, 0.0)
        sound &= tl.abs(lse) < float("inf")
        if how.bias is not None or how.mask is not None or x.key_mask is not None:
            # That is what some give for a row that is all hidden.
            sound &= lse != 0
    if theirs.top_left is not None:
        sound &= seq.q_len == seq.end
    if tl.max((live & ~sound).to(tl.int32), 0) != 0:
        portable_attention(x, batch, how, grid, config, code)
    else:
        total = live.to(tl.float32)
        factor, lse = finish(tl.where(live, lse, float("-inf")), total, how.sinks, tile.head, True)
        changed = tile.exists & ~live if how.sinks is None else tile.exists
        store(Partial(x.out, None, None), tile, tile.batch, changed, normalized(out, factor), lse, total, V_DIM)
        if x.lse is not None:
            tl.store(row_of(x.lse, tile.batch, tile.token, tile.head), lse, tile.exists)
