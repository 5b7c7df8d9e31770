"""Binds the kernels of a paged step to a problem.

They run in this order, and those that the shapes rule out are not launched: `prefixes` and `planner`, unless there
is a plan; the back end's kernel for long prefill; wide jobs; narrow jobs; `finish`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...hardware import Hardware
from ...problem import Problem, Spec
from ..addressing import Vector, vector, view
from ..launch import TRITON, Compiler, Launch, Pointer
from ..portable.merge import slots
from ..portable.survey import Planned, metadata
from ..program import Program
from ..scores import scoring
from ..sizes import ceil_div, power_of_two
from . import attention, finish
from .config import PROBES, RECORD_WORDS, Queue, Tile, layout, shrinking, tiles
from .jobs import LONG, NARROW, WIDE, Line, Step
from .pages import pages, table
from .planner import Prefill, planner_kernel
from .prefixes import prefixes_kernel
from .rows import Tensors

FINISH_REGISTERS = 128
JOINED_AT_ONCE = 1024
"""Partial sums that a program of `finish` holds."""
PREFILL_RATE, DECODE_RATE, WIDE_RATE = 4.6e12, 37e9, 2.6e12
"""What one processor of an H100 does in a second: FLOP of long prefill, bytes of narrow jobs, FLOP of wide ones."""


class Long(NamedTuple):
    """A kernel for long prefill."""

    rows: int
    program: Callable[[Problem, Hardware, Planned], Program]


class Engines(NamedTuple):
    """What a back end puts beside the portable kernels, or in their place."""

    long: Long | None = None
    tile: Tile | None = None
    kernel: Any = attention.paged_attention
    """With `tile`, for narrow and wide jobs alike."""
    compiler: Compiler = TRITON


class Binding:
    def __init__(self, problem: Problem, target: Hardware, engines: Engines) -> None:
        self.problem, self.target, self.engines = problem, target, engines
        self.tiles = (engines.tile,) * 2 if engines.tile else tiles(problem, target)
        self.long = engines.long if "cu_seqlens_q" in problem.specs else None
        has_long = self.long is not None and 4 * problem.q.shape[1] > 3 * self.long.rows
        self.layout = plan = layout(problem, target, *self.tiles, has_long)
        self.division = plan, self.long and self.long.rows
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
        problem, plan = self.problem, self.layout
        given = "plan" in problem.specs
        step = self._step(direct=plan.direct and not given)
        rows = self._first_wide + plan.wide.slots * plan.wide.slot_rows
        parts, buffers = slots("parts", (1, rows, *problem.v.shape[2:]), problem.q.device)
        x = Tensors(
            view("q", problem.q, hinted=True),
            pages("k", problem),
            pages("v", problem),
            *(vector(problem.specs, name) for name in ("k_scale", "v_scale")),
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
            records = self._tables["records"].offset
            kinds, q_lens = (Vector(Pointer("plan", torch.int32, offset=records + i), RECORD_WORDS) for i in (0, 2))
            prefill = self.long.program(problem, self.target, Planned(kinds, q_lens, LONG.value, self._tables["blocks"]))
            launches, buffers = launches + prefill.launches, buffers | prefill.buffers
        if plan.has_wide or problem.sequences > 1:
            (launches if plan.has_wide else spares).append(self._attention(x, step, WIDE, plan.has_long))
        launches += [self._attention(x, step, NARROW, plan.has_long or plan.has_wide), self._finish(x, step)]
        if not given:
            buffers["plan"] = Spec.new((plan.words,), torch.int32, problem.q.device)
        return Program(problem.q.device, launches, buffers | problem.outputs, spares=spares)

    def _launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> Launch:
        return Launch(kernel, programs, arguments, self.target, chained=True, **options)

    def _step(self, direct: bool) -> Step:
        problem, plan = self.problem, self.layout

        def line(name: str, queue: Queue, first_slot: int) -> Line:
            return Line(self._tables[name], queue.overhead, queue.least, queue.programs, first_slot, queue.slot_rows)

        stride = 1
        while stride * PROBES < problem.sequences:
            stride *= PROBES
        return Step(
            metadata(problem),
            problem.q.shape[1],
            problem.key_size,
            table(problem),
            problem.drafts,
            int(direct),
            stride,
            self._tables["records"],
            self._tables["joined"],
            self._tables["members"],
            plan.members,
            plan.grain,
            line("narrow", plan.narrow, self._first_narrow),
            line("wide", plan.wide, self._first_wide),
        )

    def _planners(self) -> tuple[list[Launch], list[Launch]]:
        """Those to launch, and those that a wider table would need."""
        problem, plan, prefill = self.problem, self.layout, None
        if self.long and plan.has_long:
            (narrow, wide), width = self.tiles, problem.q.shape[3] + problem.v.shape[3]
            unit = 2 * self.long.rows * width / PREFILL_RATE
            narrow_cost = plan.narrow.lanes * narrow.keys * width * problem.k.dtype.itemsize / DECODE_RATE
            wide_cost = plan.wide.lanes * wide.keys * 2 * wide.rows * width / WIDE_RATE
            alone = max(narrow.resident * self.target.processors // plan.narrow.lanes, 1)
            costs = (narrow_cost / unit, wide_cost / unit, min(alone, plan.narrow.programs))
            prefill = Prefill(self.long.rows, problem.q.shape[2], self.target.processors, *costs, self._tables["blocks"])
        step, choices, sizes = self._step(direct=False), self._tables["choices"], tl.constexpr(plan.sizes)
        search = self._launch(prefixes_kernel, problem.sequences, step, choices, sizes, num_warps=8)
        planner = self._launch(planner_kernel, 1, step, choices, prefill, sizes, num_warps=8)
        return ([search, planner], []) if plan.members else ([planner], [search] * (problem.sequences > 1))

    def _attention(self, x: Tensors, step: Step, kind: tl.constexpr, beside: bool) -> Launch:
        """With the largest tile that fits the card. Only the compiler knows what a tile really takes."""
        queue, tile = (self.layout.wide, self.tiles[1]) if kind is WIDE else (self.layout.narrow, self.tiles[0])
        arguments = (x, step, scoring(self.problem, self.target), attention.Grid(queue.lanes, int(beside)))
        for each in shrinking(tile):
            constants = tl.constexpr(self.layout.sizes), tl.constexpr(each), kind
            options = {"compiler": self.engines.compiler, "num_warps": each.warps, "num_stages": each.stages}
            if self.target.vendor == "cuda":
                options["maxnreg"] = each.registers
            launch = self._launch(self.engines.kernel, queue.lanes * queue.programs, *arguments, *constants, **options)
            if launch.fits():
                return launch
        raise RuntimeError(f"no tile fits {self.target.shared_bytes} bytes of shared memory: use backend='torch'")

    def _finish(self, x: Tensors, step: Step) -> Launch:
        problem, most = self.problem, 16 * self.target.processors
        _, tokens, heads, dim = problem.specs["out"].shape
        # Few rows are each cut into many segments. Narrow pieces then take them all at once.
        few = tokens * heads * dim <= 16 * most and not problem.invariant
        width = min(power_of_two(dim), 32 if few else 512)
        columns = problem.specs["page_table"].shape[1]
        checkers = min(problem.sequences * ceil_div(columns, finish.CHECKED.value), most // 2)
        programs = checkers + min(tokens * heads * ceil_div(dim, width), most)
        arguments = (x, step, vector(problem.specs, "sinks"), finish.Grid(heads, checkers))
        constants = map(tl.constexpr, (self.layout.sizes, min(JOINED_AT_ONCE // width, 64), width, dim))
        return self._launch(finish.finish_kernel, programs, *arguments, *constants, num_warps=1, debug=True, maxnreg=FINISH_REGISTERS)
