"""The passes that take whole vectors through their hooks: q and k before attention, and the output after it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...hardware import Hardware
from ...hooks.graph import Node
from ...problem import Problem, Spec
from ..addressing import items_of, row_of, sequence_at, view
from ..chaining import follow
from ..launch import Launch
from ..lengths import Metadata, measure, metadata
from ..program import Program
from ..sizes import ceil_div, power_of_two
from .code import vector
from .maths import Source

ITEMS = 1024
"""Of one head, that a program holds."""
MOST_HEADS = 8


class Side(NamedTuple):
    source: Any
    target: Any
    lse: Any
    arguments: Any
    heads: Any
    each: Any
    """Heads for a program, which works out only once what they have in common."""
    programs: Any


class Shape(NamedTuple):
    size: Any
    q_size: Any
    k_size: Any


@dataclass(frozen=True)
class _Job:
    function: Any
    dim: int
    width: int
    tokens: int
    keys: bool

    def __repr__(self) -> str:
        return "_".join([self.function.fn.__name__, *map(str, (self.dim, self.tokens, self.keys))])


def _side(problem: Problem, target: Hardware, name: str, new: tuple[str, Spec], *roots: Node) -> tuple[Side, Any]:
    size, tokens, heads, dim = problem.specs[name].shape
    function, width = vector(problem, target, dim, *roots), power_of_two(dim)
    job = _Job(function.jitted, dim, width, max(ITEMS // width, 1), name == "k")
    tiles = ceil_div(size * tokens, job.tokens)
    each = min(ceil_div(tiles * heads, 16 * target.processors), MOST_HEADS)
    source, lse = (
        view(name, problem.specs[name], hinted=True),
        view("lse", problem.specs.get("lse") if name == "out" else None),
    )
    side = Side(
        source, view(*new, hinted=True), lse or (), function.arguments, heads, each, tiles * ceil_div(heads, each)
    )
    return side, tl.constexpr(job)


def _program(problem: Problem, target: Hardware, sides: list[tuple[Side, Any]], buffers: dict[str, Spec]) -> Program:
    (first, first_job), (second, second_job) = (*sides, (None, None))[:2]
    shape = Shape(problem.q.shape[0], problem.q.shape[1], problem.key_size)
    arguments = (first, second, metadata(problem), shape, first_job, second_job, tl.constexpr(target.chains))
    launch = Launch(vectors_kernel, sum(side.programs for side, _ in sides), arguments, target, chained=True)
    return Program(problem.q.device, [launch], buffers)


def before(problem: Problem, target: Hardware) -> Program | None:
    roots = {"q": problem.hooks.query, "k": problem.hooks.key}
    buffers = {f"new_{name}": spec for name, spec in problem.transformed.items()}
    sides = [
        _side(problem, target, name, (f"new_{name}", spec.as_tokens()), root)
        for name, spec in problem.transformed.items()
        if (root := roots[name]) is not None
    ]
    return _program(problem, target, sides, buffers) if sides else None


def after(problem: Problem, target: Hardware) -> Program | None:
    output, lse = problem.hooks.output, problem.hooks.lse
    if output is None or lse is None:
        return None
    return _program(problem, target, [_side(problem, target, "out", ("out", problem.specs["out"]), output, lse)], {})


@triton.jit
def transform(side: Side, meta: Metadata, shape: Shape, program: tl.tensor, job: tl.constexpr) -> None:
    TOKENS: tl.constexpr = job.tokens
    WIDTH: tl.constexpr = job.width
    size, offsets = shape.k_size if job.keys else shape.q_size, meta.cu_k if job.keys else meta.cu_q
    groups = tl.cdiv(side.heads, side.each)
    row = (program // groups).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    exists = row // size < shape.size
    batch, token = tl.where(exists, row // size, 0).to(tl.int32), (row % size).to(tl.int32)
    index = (
        sequence_at(offsets, meta.sequences, token) if offsets is not None else batch if meta.paged is None else token
    )
    seq = measure(meta, index, shape.q_size, shape.k_size)
    within = token - (seq.k_start if job.keys else seq.q_start)
    real = exists & (index < meta.sequences) & (within < (seq.end if job.keys else seq.q_len))
    position, lane = within if job.keys else within + seq.offset, tl.arange(0, WIDTH)[None, :]
    first = program % groups * side.each
    for step in range(first, tl.minimum(first + side.each, side.heads)):
        head, lse = tl.cast(step, tl.int32), position.to(tl.float32)
        if len(side.lse) > 0:
            lse = tl.load(row_of(side.lse, batch, token, head), real, 0.0)
        source = Source(side.source, row_of(side.source, batch, token, head), real, 1.0)
        found = job.function(side.arguments, (index, head, position), lse, lane, source, None)
        if len(found) > 1:
            # The output changes in place, and another thread may still have to read an item.
            tl.debug_barrier()
        if len(side.lse) > 0:
            tl.store(row_of(side.lse, batch, token, head), found[1], real)
        address = items_of(side.target, row_of(side.target, batch, token, head), lane)
        tl.store(address, tl.where(real, found[0], 0.0), exists & (lane < job.dim))


@triton.jit
def vectors_kernel(
    first: Side,
    second: Side,
    meta: Metadata,
    shape: Shape,
    first_job: tl.constexpr,
    second_job: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    if tl.program_id(0) < first.programs:
        transform(first, meta, shape, tl.program_id(0), first_job)
    elif second is not None:
        transform(second, meta, shape, tl.program_id(0) - first.programs, second_job)
