"""What all libraries' back ends have in common: what they declare, and what they refuse."""

from __future__ import annotations

from typing import Any

import torch

from ...arguments import PRECISIONS
from ...hardware import hardware
from ...kernels.eight_bit.levels import obstacle, repays
from ...problem import Problem, Spec
from ..base import LAYOUTS, Backend, Run, too_long
from ..passes import between
from ..torch import plan_empty
from .call import Attend, Call
from .libraries import Library
from .wrapping import into_out, mended, wrapped

GRID = 65535
FEW_QUERIES = 16
COMMON_OPTIONS = ("scale", "q_offset", "precision", "backend", "out")
LACKS = {
    "packed": "takes no packed batch",
    "padded": "takes no q_lens or kv_lens",
    "paged": "takes no paged cache",
    "return_lse": "gives no LSE",
    "window": "has no window, which is also what a causal mask with a q_offset past the default comes to",
}


class Adapter(Backend):
    """A subclass declares what its library has, refuses what else that cannot do, and binds its call."""

    outside = True
    ran_on = ""
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
    max_dim = 256
    library: Library | None = None
    has: tuple[str, ...]
    """Of the layouts and options in `Call.needs`, in its fullest build. A padded batch can go as a packed one."""
    arches = (80, 999)
    """The first and last compute capability that it runs on."""
    preferred = False
    """Whether `auto` takes it before our portable kernel. It must keep to the contract's manners on a GPU."""
    balances = False
    """Whether a ragged call is as fast with a loose `max_seqlen_q`."""
    top_left = False
    """Whether its causal mask starts from the first query and key."""
    broadcasts = False
    """Whether it is known to take a stride of 0 in k and v."""
    far = False
    """Whether it counts elements in 64 bits."""

    @property
    def layouts(self) -> tuple[str, ...]:
        own = {"dense", *self.has, *["padded"] * ("packed" in self.has)}
        return tuple(name for name in LAYOUTS if name in own)

    @property
    def options(self) -> tuple[str, ...]:
        own = (name for name in self.has if name not in self.layouts)
        return (*COMMON_OPTIONS, *own)

    @property
    def module(self) -> Any:
        assert self.library is not None
        return self.library.load()

    def wrong_device(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return f"needs an NVIDIA GPU, and the tensors are on {device}"
        (first, last), found = self.arches, capability(device)
        wanted = f"{first} or later" if last == 999 else f"{first}" if first == last else f"{first} to {last}"
        return None if first <= found <= last else f"needs arch {wanted}, and {device} has arch {found}"

    def absent(self) -> str | None:
        return self.library.missing() if self.library else None

    def missing(self, device: torch.device) -> str | None:
        return self.absent() or self.wrong_device(device)

    def unwanted(self, problem: Problem) -> str | None:
        if not self.preferred:
            return "runs only when it is named"
        target = hardware(problem.q.device)
        hopper = not isinstance(target, str) and target.arch == 90
        return "on Hopper our own kernels rank higher" if hopper else self.wrong_device(problem.q.device)

    def rejects(self, problem: Problem) -> str | None:
        if reason := super().rejects(problem) or self._too_lossy(problem):
            return reason
        if problem.empty or problem.sequences == 0:
            return None
        call = Call.of(between(problem))
        for name in call.needs:
            if name not in self.has + self.layouts:
                return LACKS.get(name, f"has no {name}")
        return _beyond_all(call) or self.misfit(call) or self.lacks(call)

    def _too_lossy(self, problem: Problem) -> str | None:
        own = self.precision(problem)[0]
        if problem.strict and PRECISIONS.index(own) > PRECISIONS.index(problem.allowed):
            return f"runs at {own}, and the call allows {problem.allowed}"
        return None

    def misfit(self, call: Call) -> str | None:
        """What GPU kernels with fixed tiles and grids cannot take."""
        problem = call.problem
        (size, _, heads, dim), v_dim = problem.q.shape, problem.v.shape[3]
        if dim % 8 or v_dim % 8 or max(dim, v_dim) > self.max_dim:
            return f"takes head dims that are multiples of 8, up to {self.max_dim}; got {dim} and {v_dim}"
        if problem.scale < 1e-30:
            return "takes only a positive scale"
        if max(heads, problem.sequences if problem.packed else size * (3 if call.ragged else 1)) > GRID:
            return "has no room in its grid for so many sequences or heads"
        if not self.far and any(_span(problem.specs[name]) >= 1 << 31 for name in ("q" if problem.paged else "qkv")):
            return "counts elements in 32 bits, and q, k or v spans more"
        if problem.paged and not (problem.k.vectorized and problem.v.vectorized):
            return "needs each head in the cache to be contiguous and to start on 16 bytes"
        if call.causal and self.top_left and not call.square:
            return "is causal only with as many queries as keys, or with q_offset=0 and fewer"
        return unmendable(call)

    def lacks(self, call: Call) -> str | None:
        """What else it cannot do, or this build of it."""
        return None

    def defers(self, problem: Problem) -> str | None:
        call = Call.of(problem)
        if problem.allowed != "exact" and not obstacle(problem) and repays(problem, problem.allowed):
            return "has no 8-bit path"
        if between(problem) is not problem or self._copied(call):
            return "would need copies of the inputs"
        loose = problem.longest is None if problem.packed else len(call.rows) <= FEW_QUERIES
        if call.ragged and loose and not (self.balances or call.decodes):
            return "needs max_seqlen_q, and more than a few queries, to fill the GPU on sequences of unequal length"
        return None

    def bind(self, call: Call) -> Attend:
        """A ragged call also gets the tensors that `kernels.portable.handover` makes. A dense one may get `additive`,
        as [B or 1, H or 1, Sq or 1, Sk] with aligned rows, and ALiBi's `slopes` in float32."""
        raise NotImplementedError

    def plan(self, problem: Problem) -> Run:
        call = Call.of(problem)
        if not (call.rows and call.keys):
            return plan_empty(problem)
        run = wrapped(call, self.bind(call), self._copied(call))
        if call.mended:
            run = mended(call, run, len(call.rows) if self.balances else call.longest[0], self.top_left and call.causal)
        return into_out(problem, run)

    def _copied(self, call: Call) -> list[str]:
        """The libraries load whole vectors, and a padded batch must be one run of tokens."""

        def suits(name: str, x: Spec) -> bool:
            expanded = any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.strides, strict=True))
            return x.vectorized and (x.flat or not call.ragged) and (not expanded or (self.broadcasts and name != "q"))

        return [name for name in ("q" if call.problem.paged else "qkv") if not suits(name, call.problem.specs[name])]


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def same_dims(call: Call) -> str | None:
    dim, v_dim = call.problem.q.shape[3], call.problem.v.shape[3]
    return None if dim == v_dim else f"takes one head dim for q and v; got {dim} and {v_dim}"


def _beyond_all(call: Call) -> str | None:
    problem = call.problem
    if problem.prediction or problem.block_size:
        return "takes no sparsity"
    if (problem.hooks.scoring and not call.slopes) or problem.hooks.key is not None:
        return "runs no hook on scores or on cached keys, and no mask hook that is not a band"
    if problem.invariant:
        return "is not batch invariant"
    if "bias" in problem.specs and problem.specs["bias"].dtype != problem.q.dtype:
        return f"takes a bias in q's dtype, and this one is {problem.specs['bias'].dtype}"
    if problem.drafts:
        return "has no draft_mask"
    if problem.k.dtype != problem.q.dtype or problem.specs.keys() & {"k_scale", "v_scale"}:
        return "takes no FP8 or scaled cache"
    if call.ragged and call.slopes:
        return "has ALiBi only for dense calls without lengths"
    moved = "q_offset" in problem.specs or (not call.aligned and (call.ragged or call.slopes))
    if moved and call.placed:
        return "takes a q_offset only as an int, for a dense call without lengths or ALiBi"
    return None


def unmendable(call: Call) -> str | None:
    problem = call.problem
    if not call.mended:
        return None
    if call.ragged and call.pairwise:
        return "takes a bias or mask only for dense calls without lengths"
    if isinstance(target := hardware(problem.q.device), str):
        return f"lengths, sinks, biases and masks need a kernel of ours beside its own, and that {target}"
    if (problem.sequences if problem.paged else problem.q.shape[0]) * max(len(call.rows), len(call.keys)) >= 1 << 30:
        return "counts the batch's tokens in 32 bits, and this call has room for more"
    return too_long(problem)


def _span(x: Spec) -> int:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
