"""The warp that writes the tiles of a padded batch that hold no query. In the pipeline each would cost a step."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...problem import Problem
from ..addressing import row_of, view
from ..batch import sequence
from ..launch import Number
from ..softmax import finish
from ..survey import lists_real_tiles
from .arguments import Call


class Padded(NamedTuple):
    out: Any
    heads: Any
    dim: Any


def padded(problem: Problem) -> Padded | None:
    out = problem.specs["out"]
    found = Padded(view("out", out, hinted=True), out.shape[2], Number(out.shape[3], 8, "i32"))
    return found if lists_real_tiles(problem) else None


@gluon.jit
def padder(call: Call, config: gl.constexpr) -> None:
    if call.padded is not None:
        batch, heads = call.batch, call.padded.heads
        blocks = (batch.q_size + config.rows - 1) // config.rows
        for tile in range(gl.program_id(0), batch.size * blocks * heads, gl.num_programs(0)):
            index, first = tile // heads // blocks, tile // heads % blocks * config.rows
            if first >= sequence(batch, index).q_len:
                clear(call, index, tile % heads, first, gl.minimum(first + config.rows, batch.q_size), config)


@gluon.jit
def clear(
    call: Call, index: gl.tensor, head: gl.tensor, first: gl.tensor, stop: gl.tensor, config: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = config.v_parts[0] * len(config.v_parts)
    ROWS: gl.constexpr = 256 // WIDTH
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [ROWS, WIDTH // 8], [1, 1], [1, 0])
    out = call.padded.out
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    address = row_of(out, index, first + rows, head) + columns
    for row in range(first, stop, ROWS):
        gl.store(address, 0.0, (rows < stop - row) & (columns < call.padded.dim))
        address += ROWS * out.token.to(gl.int64)
    if call.lse is not None:
        for row in range(first, stop, 32):
            token = row + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
            nothing = gl.zeros_like(token).to(gl.float32)
            _, lse = finish(nothing - float("inf"), nothing, call.scoring.sinks, head, True)
            gl.store(row_of(call.lse, index, token, head), lse, token < stop)
