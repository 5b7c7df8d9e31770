"""Each rank attends to its part of a paged cache, and all merge the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_flag
from ..claiming import claim_out
from ..forward_only import without_gradients
from ..hooks.lowering import NO_HOOKS
from ..hooks.placing import Part
from ..metadata import Requests, check_positions, require
from ..problem import FAR, Problem, Result, Tensors
from ..selection import look_up, plan
from .agreeing import Terms, agree, terms_of
from .running import RunningResult
from .team import Team, as_bytes
from .whole import band_of, described, flattened, passes

_LOCAL = {"k", "v", "k_scale", "v_scale", "page_table", "kv_lens", "aliased", "out"}
_REFUSED = ("bias", "mask", "draft_mask", "plan")


def gathered(team: Team, x: Tensor) -> Tensor:
    """Each rank's, along a new first axis."""
    data = as_bytes(x)
    counts = dict.fromkeys(range(team.size), len(data))
    return team.exchange(data.repeat(team.size), counts, counts)().view(x.dtype).view(team.size, *x.shape)


def decode(team: Team, make_arguments: Callable[[], dict[str, Any]], check: bool) -> Result:
    """`make_arguments` gives those of this rank's paged call, or raises."""
    steps: list[Step] = []

    def introduce() -> tuple[Terms, None]:
        check_flag({"check": check}, "check")
        steps.append(step := Step(make_arguments()))
        if not step.placed:
            step.attend({"causal": None, "window": None, "q_offset": None})
        return step.terms, None

    def place() -> tuple[Terms, None]:
        step.attend(step.positions(lens, team.rank))
        return {}, None

    with torch.no_grad():
        introduce() if check is False else agree(team, introduce)
        if (step := steps[0]).placed:
            lens = gathered(team, step.tensors["kv_lens"].int().expand(step.problem.sequences))
            place() if check is False else agree(team, place)
        result = step.merged(team)
    return without_gradients(result, list(step.tensors.values()))


class Step:
    problem: Problem
    tensors: Tensors

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = given = flattened(arguments)
        if refused := [name for name in _REFUSED if name in given]:
            raise ValueError(f"a sharded cache takes no {refused[0]}: a variant can say the same of positions")
        self.problem, self.tensors = look_up(described, given)
        if "out" in given:
            claim_out(self.tensors)
        problem = self.problem
        self.terms = terms_of({name: x for name, x in given.items() if name not in _LOCAL})
        self.terms |= terms_of({"the requests and v's dim": (problem.sequences, problem.v.shape[3])})
        newest = not given.keys() & {"cu_seqlens_q", "q_offset"}
        self.placed = problem.hooks is not NO_HOOKS or problem.left < FAR or (problem.banded and not newest)
        """Whether it matters which keys a rank holds."""

    def positions(self, lens: Tensor, rank: int) -> dict[str, Any]:
        """The ranks hold each request's keys in their order."""
        problem, total, first = self.problem, lens.sum(0), lens[:rank].sum(0, dtype=torch.int32)
        self._each = each = Requests.of(problem, self.tensors | {"kv_lens": total})
        check_positions(problem, each)
        for name, count, what in (("kv", total, "keys"), ("row", each.q_len, "queries")):
            if (limit := problem.hooks.limits.get(name)) is not None:
                require("a request", count, count <= limit, f"must have at most the {limit} {what} that tables cover")
        own = {"causal": None, "window": band_of(problem), "q_offset": each.offset - first}
        return own | {"first_keys": first, "first_rows": torch.zeros_like(first)}

    def attend(self, positions: dict[str, Any]) -> None:
        softmax = self.problem.hooks.softmax
        own = {"sinks": None, "out": None, "return_lse": softmax, "part": Part(("query", "key", "loop"))}
        run, tensors = look_up(plan, self._arguments | positions | own)
        self._result = run(tensors)

    def merged(self, team: Team) -> Result:
        """All ranks merge the same parts in the same order, so they get the same bits."""
        (out, lse), running = self._result, RunningResult()
        # The LSE travels behind the output, which is padded so that both stay aligned.
        pieces = [as_bytes(x) for x in (out, lse) if x is not None]
        sizes = [len(x) + -len(x) % 16 for x in pieces]
        padded = (
            x if len(x) == n else torch.nn.functional.pad(x, (0, n - len(x)))
            for x, n in zip(pieces, sizes, strict=True)
        )
        for data in gathered(team, torch.cat(list(padded))):
            theirs = [
                part.view(x.dtype)[: x.numel()].view(x.shape)
                for part, x in zip(data.split_with_sizes(sizes), (out, lse), strict=False)
                if x is not None
            ]
            running.add(theirs[0], theirs[1] if theirs[1:] else None)
        out = self.tensors.get("out", out)
        lse = running.finish(out, self.tensors.get("sinks"))
        if self.problem.hooks.output is not None and out.numel() and self.problem.sequences:
            own = {"out": out, "return_lse": self.problem.hooks.softmax, "part": Part(("output",)), "sparse": None}
            (_, after), tensors = look_up(passes, self._arguments | own | {"q_offset": self._each.offset})
            assert after is not None
            after(tensors | {"lse": lse})
        return out, lse.float() if "lse" in self.problem.specs else None
