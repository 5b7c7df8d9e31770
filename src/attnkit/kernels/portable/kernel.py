"""Binds the portable kernel to a problem."""

from __future__ import annotations

from typing import Any

import triton.language as tl

from ...hardware import Hardware
from ...hooks.graph import walk
from ...problem import Problem
from .. import pages
from ..addressing import view
from ..eight_bit.prepass import quantise
from ..hooks.code import in_loop
from ..hooks.distances import tabulate
from ..launch import Launch
from ..merge import merging, slots
from ..program import Program
from ..scores import scoring
from ..survey import survey, unsurveyed
from .attention import Tensors, portable_attention
from .config import FEW_ROWS, Config, configs, needs_survey, programs, splits
from .tiles import Grid

WORTH_A_TABLE = 16
"""Operations in the relative part of a score."""
SCORES_FOR_A_TABLE = 1 << 21
"""Fewer take less time than the launch that makes it."""


def program(problem: Problem, target: Hardware, kernel: Any = portable_attention, *more: Any) -> Program:
    """With the largest tile that fits the card. A `kernel` that wraps the portable one may take `more` arguments."""
    for config in configs(problem, target):
        candidate = _bind(problem, config, target, kernel, more)
        if not candidate.misfits():
            return candidate
    raise RuntimeError(f"no tile fits {target.shared_bytes} bytes of shared memory: use backend='torch'")


def _bind(problem: Problem, config: Config, target: Hardware, kernel: Any, more: tuple[Any, ...]) -> Program:
    batch, launches, scratch = survey(problem, target) if needs_survey(problem) else unsurveyed(problem)
    count = splits(problem, config, target)
    out, lse = problem.specs["out"], problem.specs.get("lse")

    # One split writes `out` itself, so its parts are never touched and any address serves.
    parts, room = slots(
        "parts" if count > 1 else "out", (count * out.shape[0] * (count > 1), *out.shape[1:]), out.device
    )
    eight = quantise(problem, target, batch)
    launches, scratch = launches + eight.launches, scratch | eight.scratch
    tensors = Tensors(
        **{name: view(*copy, hinted=True) for name, copy in eight.copies.items()},
        scales=eight.scales,
        negligible=problem.negligible if problem.negligible and target.branches else None,
        key_mask=view("mask", problem.specs["mask"]) if problem.pads_keys else None,
        out=view("out", out, hinted=True),
        lse=view("lse", lse),
        parts=parts,
        paging=(pages.table(problem), problem.k.shape[1]) if problem.paged else None,
    )
    repays = problem.invariant or problem.scores >= SCORES_FOR_A_TABLE
    # With few rows, each distance is met too seldom to repay a table.
    part = problem.relative if config.rows > FEW_ROWS and repays else None
    table = tabulate(problem, target, part if part and len(walk([part])) > WORTH_A_TABLE else None)
    reader, score = table.fetching(problem)
    code, stages = in_loop(reader, target, score, frozenset("bh" if problem.group == 1 else "b"))
    how, launches, scratch = scoring(problem, target, stages), launches + table.launches, scratch | table.scratch
    tiles, each_split = programs(problem, config)
    grid = Grid(problem.k.shape[2], count, tiles, int(each_split * count <= target.processors))
    arguments = (tensors, batch, how, grid, tl.constexpr(config), tl.constexpr(code))
    options: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages}
    if batch.unsurveyed:
        options["debug"] = True
    if config.registers:
        options["maxnreg"] = config.registers
    launches.append(
        Launch(kernel, each_split * count, (*arguments, *more), target, chained=kernel is portable_attention, **options)
    )
    merge = merging((parts,), count, 32 if config.rows <= FEW_ROWS else 4, out, lse, how.sinks, code.softmax, target)
    buffers = problem.outputs | scratch
    if count > 1:
        return Program(out.device, [*launches, merge], buffers | room)
    # A decoder's keys grow until they are split, and that step must not wait for the compiler.
    return Program(out.device, launches, buffers, spares=[] if problem.invariant else [merge])
