"""Binds the kernels of a paged step to a problem.

They run in this order, and those that the shapes rule out are not launched: `prefixes` and `planner`, unless there
is a plan; the back end's kernel for long prefill; narrow and wide jobs, in either order; `finish`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import Vector, vector, view
from ..hooks.code import bind, in_loop, key_stage
from ..launch import TRITON, Compiler, Launch, Pointer
from ..lengths import metadata
from ..merge import slots
from ..pages import pages, table
from ..program import Program
from ..scores import scoring
from ..sizes import ceil_div, power_of_two
from ..survey import Planned
from . import attention, finish
from .config import (
    PROBES,
    RECORD_WORDS,
    STAGED_KEYS,
    Queue,
    Tile,
    layout,
    shrinking,
    staged_blocks,
    staged_reach,
    tiles,
)
from .jobs import LONG, NARROW, WIDE, Line, Request, Step
from .planner import Prefill, planner_kernel
from .prefixes import prefixes_kernel
from .rates import DECODE_RATE, PREFILL_RATE, WIDE_RATE
from .rows import Tensors
from .staging import staging_kernel

JOINED_AT_ONCE = 1024
"""Partial sums that a program of `finish` holds."""


class Long(NamedTuple):
    """A kernel for long prefill."""

    rows: int
    staged: bool
    """Whether it needs its keys and values copied out of their pages first."""
    program: Callable[[Problem, Hardware, Planned], Program]

    @property
    def least(self) -> int:
        """The fewest tokens that fill its tiles well enough."""
        return 3 * self.rows // 4 + 1


class Kernel(NamedTuple):
    """One that works through a line of jobs."""

    tile: Tile
    function: Any = attention.paged_attention
    compiler: Compiler = TRITON


class Engines(NamedTuple):
    """What a back end puts beside the portable kernels, or in their place."""

    long: Long | None = None
    narrow: Kernel | None = None
    wide: Kernel | None = None


class Binding:
    """`division` is all that a plan and a call that uses it must agree on."""

    def __init__(self, problem: Problem, target: Hardware, engines: Engines) -> None:
        self.problem, self.target = problem, target
        narrow, wide = map(Kernel, tiles(problem, target))
        self.narrow, self.wide = engines.narrow or narrow, engines.wide or wide
        self.long = engines.long if "cu_seqlens_q" in problem.specs else None
        has_long = self.long is not None and problem.q.shape[1] >= self.long.least
        self.layout = plan = layout(problem, target, self.narrow.tile, self.wide.tile, has_long)
        self._staged = staged_blocks(problem, self.long.least) if self.long and self.long.staged else 0
        self.division = plan, self.long and self.long.rows, self._staged
        self._tables, used = {}, 0
        for name, words in plan.tables.items():
            self._tables[name] = Pointer("plan", torch.int32, offset=used)
            used += words
        self._first_narrow = 2 * plan.members * problem.group
        self._first_wide = self._first_narrow + plan.narrow.slots * plan.narrow.slot_rows

    def planning(self) -> Program:
        """Fills the tensor `plan`."""
        launches, spares = self._planners()
        return Program(self.problem.q.device, launches, {}, spares=spares)

    def program(self) -> Program:
        """With the largest tiles that fit the card."""
        choices = [list(shrinking(kernel.tile)) for kernel in (self.narrow, self.wide)]
        while all(choices):
            program, attending = self._program(choices[0][0], choices[1][0])
            misfits = program.misfits()
            if not any(launch in misfits for launch in attending):
                return program
            choices = [tiles[launch in misfits :] for tiles, launch in zip(choices, attending, strict=True)]
        raise RuntimeError(f"no tile fits {self.target.shared_bytes} bytes of shared memory: use backend='torch'")

    def _program(self, narrow_tile: Tile, wide_tile: Tile) -> tuple[Program, tuple[Launch, Launch | None]]:
        """And its narrow and wide kernels."""
        problem, plan = self.problem, self.layout
        given = "plan" in problem.specs
        step = self._step(direct=plan.direct and not given)
        rows = self._first_wide + plan.wide.slots * plan.wide.slot_rows
        parts, buffers = slots("parts", (1, rows, *problem.v.shape[2:]), problem.q.device)
        x = Tensors(
            view("q", problem.q, hinted=True),
            pages("k", problem),
            pages("v", problem),
            vector(problem.specs, "k_scale") if problem.hooks.key is not None else None,
            view("draft_mask", problem.specs["draft_mask"].arranged(None, 0, None, 1)) if problem.drafts else None,
            view("out", problem.specs["out"], hinted=True),
            view("lse", problem.specs.get("lse")),
            parts,
        )
        # A table that grows brings in more of the kernels, and that step must not wait for the compiler.
        launches, spares = ([], []) if given else self._planners()
        if plan.direct:
            launches, spares = [], launches + spares
        if self.long and plan.has_long:
            prefill = self._prefill(self.long, x, step)
            launches, buffers = launches + prefill.launches, buffers | prefill.buffers
        second = plan.has_long or plan.wide_first
        narrow, wide = self._attention(x, step, NARROW, narrow_tile, second, early=not (launches or second)), None
        (launches if plan.has_narrow else spares).append(narrow)
        if plan.has_wide or problem.sequences > 1:
            wide = self._attention(x, step, WIDE, wide_tile, beside=not plan.wide_first, early=False)
            (launches if plan.has_wide else spares).append(wide)
        if plan.wide_first and plan.has_narrow:
            launches[-2:] = launches[-1], narrow
        launches.append(self._finish(x, step))
        if not given:
            buffers["plan"] = Spec.new((plan.words,), torch.int32, problem.q.device)
        return Program(problem.q.device, launches, buffers | problem.outputs, spares=spares), (narrow, wide)

    def _launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> Launch:
        if self.target.vendor != "cuda":
            options.pop("maxnreg", None)
        return Launch(kernel, programs, arguments, self.target, chained=True, **options)

    def _step(self, direct: bool) -> Step:
        problem, plan = self.problem, self.layout

        def line(name: str, queue: Queue, first_slot: int) -> Line:
            return Line(self._tables[name], queue.overhead, queue.uncut, queue.programs, first_slot, queue.slot_rows)

        stride = 1
        while stride * PROBES < problem.sequences:
            stride *= PROBES
        return Step(
            metadata(problem),
            problem.q.shape[1],
            problem.key_size,
            table(problem),
            problem.drafts,
            plan.sizes.narrow_rows * plan.has_narrow,
            int(direct),
            stride,
            self._tables["records"],
            self._tables["joined"],
            self._tables["staged"],
            self._tables["members"],
            plan.members,
            plan.grain,
            plan.most_parts,
            line("narrow", plan.narrow, self._first_narrow),
            line("wide", plan.wide, self._first_wide),
        )

    def _planners(self) -> tuple[list[Launch], list[Launch]]:
        """Those to launch, and those that a wider table would need."""
        problem, plan, prefill = self.problem, self.layout, None
        if self.long and plan.has_long:
            narrow, wide, width = self.narrow.tile, self.wide.tile, problem.q.shape[3] + problem.v.shape[3]
            unit = 2 * self.long.rows * width / PREFILL_RATE
            narrow_cost = plan.narrow.lanes * narrow.keys * width * problem.k.dtype.itemsize / DECODE_RATE
            wide_cost = plan.wide.lanes * wide.keys * 2 * wide.rows * width / WIDE_RATE
            alone = max(narrow.resident * self.target.processors // plan.narrow.lanes, 1)
            costs = (
                narrow_cost / unit,
                wide_cost / unit,
                self._staged,
                staged_reach(problem),
                min(alone, plan.narrow.programs),
            )
            prefill = Prefill(
                self.long.rows,
                self.long.least,
                problem.q.shape[2],
                self.target.processors,
                *costs,
                self._tables["blocks"],
            )
        step, choices, sizes = self._step(direct=False), self._tables["choices"], tl.constexpr(plan.sizes)
        search = self._launch(prefixes_kernel, problem.sequences, step, choices, sizes, num_warps=8, maxnreg=64)
        planner = self._launch(planner_kernel, 1, step, choices, prefill, sizes, num_warps=8)
        return ([search, planner], []) if plan.members else ([planner], [search] * (problem.sequences > 1))

    def _prefill(self, long: Long, x: Tensors, step: Step) -> Program:
        problem, device = self.problem, self.problem.q.device
        kinds, q_lens, k_starts = (
            Vector(replace(step.records, offset=step.records.offset + Request._fields.index(name)), RECORD_WORDS)
            for name in ("kind", "q_len", "member")
        )
        planned = Planned(kinds, q_lens, LONG.value, k_starts, self._tables["blocks"])
        if not long.staged:
            return long.program(problem, self.target, planned)
        blocks, (_, _, kv_heads, v_dim), dim = self._staged, problem.v.shape, problem.q.shape[3]
        copies = {
            name: Spec.new((blocks * STAGED_KEYS, kv_heads, n), problem.q.dtype, device)
            for name, n in (("staged_k", dim), ("staged_v", v_dim))
        }
        specs = {name: spec.as_tokens() for name, spec in copies.items()}
        targets = tuple(view(name, spec, hinted=True) for name, spec in specs.items())
        tile = replace(self.wide.tile, paired=False, v_width=power_of_two(max(dim, v_dim)))
        code, stages = bind(problem, key_stage(problem, self.target))
        arguments = (x, targets, step, stages, kv_heads, *map(tl.constexpr, (self.layout.sizes, tile, code)))
        copy = self._launch(staging_kernel, min(blocks * kv_heads, 8 * self.target.processors), *arguments)
        rest = long.program(replace(problem, specs=problem.specs | specs), self.target, planned)
        return Program(device, [copy, *rest.launches], rest.buffers | copies)

    def _attention(self, x: Tensors, step: Step, kind: tl.constexpr, tile: Tile, beside: bool, early: bool) -> Launch:
        queue, kernel = (self.layout.wide, self.wide) if kind is WIDE else (self.layout.narrow, self.narrow)
        problem, grid = self.problem, attention.Grid(queue.lanes, int(beside), int(early))
        # The rows of a shared prefix come from several requests.
        shared = frozenset("" if kind is WIDE else "b")
        code, stages = in_loop(problem, self.target, problem.hooks.score, shared, tile.halves)
        arguments = (x, step, scoring(problem, self.target, stages), grid)
        constants = tl.constexpr(self.layout.sizes), tl.constexpr(tile), tl.constexpr(code), kind
        options: dict[str, Any] = {"compiler": kernel.compiler, "num_warps": tile.warps, "num_stages": tile.stages}
        options["maxnreg"] = tile.registers
        return self._launch(kernel.function, queue.lanes * queue.programs, *arguments, *constants, **options)

    def _finish(self, x: Tensors, step: Step) -> Launch:
        problem, most = self.problem, 16 * self.target.processors
        _, tokens, heads, dim = problem.specs["out"].shape
        # Few rows are each cut into many segments. Narrow pieces then take them all at once.
        few = tokens * heads * dim <= 32 * most and not problem.invariant
        width = min(power_of_two(dim), 32 if few else 512)
        columns = problem.specs["page_table"].shape[1]
        checkers = min(problem.sequences * ceil_div(columns, finish.CHECKED.value), most // 2)
        programs = checkers + min(tokens * heads * ceil_div(dim, width), most)
        arguments = (x, step, vector(problem.specs, "sinks"), finish.Grid(heads, checkers))
        constants = map(
            tl.constexpr, (self.layout.sizes, min(JOINED_AT_ONCE // width, 64), width, dim, problem.hooks.softmax)
        )
        return self._launch(
            finish.finish_kernel, programs, *arguments, *constants, num_warps=1, debug=True, maxnreg=128
        )
