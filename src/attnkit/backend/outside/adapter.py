"""What all libraries' back ends have in common: what they refuse, and the way to and from their calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hardware import hardware, usable
from ...kernels.eight_bit.levels import obstacle, repays
from ...problem import Problem, Result, Spec, Tensors
from ..base import LAYOUTS, Backend, Run, checked, too_long
from ..passes import between
from ..torch import plan_empty
from .call import Attend, Call
from .libraries import Library

ALL = slice(None)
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
    far = False
    """Whether it counts elements in 64 bits."""

    @property
    def layouts(self) -> tuple[str, ...]:
        return (
            "dense",
            *(name for name in LAYOUTS[1:] if name in self.has or (name == "padded" and "packed" in self.has)),
        )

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
        levels, own = ("exact", "int8", "fp8"), self.precision(problem)[0]
        if problem.strict and levels.index(own) > levels.index(problem.allowed):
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
        if "bias" in problem.specs and problem.specs["bias"].dtype != problem.q.dtype:
            return f"takes a bias in q's dtype, and this one is {problem.specs['bias'].dtype}"
        return unmendable(call)

    def lacks(self, call: Call) -> str | None:
        """What else it cannot do, or this build of it."""
        return None

    def defers(self, problem: Problem) -> str | None:
        call = Call.of(problem)
        if problem.allowed != "exact" and not obstacle(problem) and repays(problem, problem.allowed):
            return "has no 8-bit path"
        if between(problem) is not problem or any(_needs_copy(call, name) for name in "qkv"):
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
        attend = _on_its_device(problem.q.device, self.bind(call))
        attend = _as_packed(call, attend) if call.ragged else _within_band(call, attend)
        fresh = [name for name in "qkv" if _needs_copy(call, name)]

        def library(tensors: Tensors) -> Result:
            inputs = tensors | {x: _copy(tensors[x]) for x in fresh} if fresh else tensors
            out, lse = attend(inputs["q"], inputs["k"], inputs["v"], inputs)
            return out.contiguous(), None if lse is None else lse.contiguous()

        return into_out(problem, self._mended(call, library) if call.mended else library)

    def _mended(self, call: Call, library: Run) -> Run:
        from ...kernels.portable.mending import around

        problem = call.problem
        trusted = len(call.rows) if self.balances else call.longest[0]
        programs = around(problem, usable(problem.q.device), call.lse, trusted, self.top_left and call.causal)
        before, after = (program.load() for program in programs)

        def run(tensors: Tensors) -> Result:
            before.run(tensors)
            out, lse = library(tensors)
            return after(tensors | ({"out": out} if lse is None else {"out": out, "their_lse": lse}))

        return checked(problem, run) if problem.q.device.type == "cpu" else run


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


def _needs_copy(call: Call, name: str) -> bool:
    """The libraries load whole vectors, and a padded batch must be one run of tokens."""
    x = call.problem.specs[name]
    if call.problem.paged and name != "q":
        return False
    expanded = any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.strides, strict=True))
    return (call.ragged and not x.flat) or expanded or not x.vectorized


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def into_out(problem: Problem, run: Run) -> Run:
    """Most libraries allocate their own output."""

    def copying(tensors: Tensors) -> Result:
        out, lse = run(tensors)
        given = tensors["out"]
        return given if out.data_ptr() == given.data_ptr() else given.copy_(out), lse

    return run if "out" in problem.outputs else copying


def _on_its_device(device: torch.device, attend: Attend) -> Attend:
    """Some launch on the current device, and some change it."""
    several = device.type == "cuda" and torch.cuda.device_count() > 1

    def guarded(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        with torch.cuda.device(device):
            return attend(q, k, v, tensors)

    return guarded if several else attend


def _as_packed(call: Call, attend: Attend) -> Attend:
    def flat(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        out, lse = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), tensors)
        return out.unflatten(0, q.shape[:2]), lse

    return attend if call.problem.packed else flat


def _within_band(call: Call, attend: Attend) -> Attend:
    """Gives the library only the call's rows and keys, and makes its `additive` and `slopes`."""
    problem, slopes = call.problem, call.slopes
    rows, keys = (slice(x.start, x.stop) for x in (call.rows, call.keys))
    above, below = rows.start, problem.q.shape[1] - rows.stop
    cut = above or below or len(call.keys) < problem.key_size

    def trimmed(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        if call.pairwise:
            tensors["additive"] = _aligned(additive(problem, tensors, rows, keys), len(call.keys))
        if slopes:
            used = (slice(len(q)), slice(q.shape[2]))[-tensors[slopes].ndim :]
            tensors["slopes"] = tensors[slopes][used].float().contiguous()
        out, lse = attend(q[:, rows], k[:, keys], v[:, keys], tensors) if cut else attend(q, k, v, tensors)
        if above or below:
            out = F.pad(out, (0, 0, 0, 0, above, below))
            lse = None if lse is None else F.pad(lse, (above, below), value=-math.inf)
        return out, lse

    return trimmed if cut or slopes or call.pairwise else attend


def additive(problem: Problem, tensors: Tensors, rows: slice = ALL, keys: slice = ALL) -> Tensor:
    """The bias and the mask as one [batch, head, query, key] tensor, with size 1 where both broadcast."""

    def part(name: str) -> Tensor:
        x = problem.view(tensors, name).transpose(1, 2)
        wanted = zip((ALL, ALL, rows, keys), x.stride(), strict=True)
        return x[tuple(part if stride else slice(1) for part, stride in wanted)]

    bias = part("bias") if "bias" in problem.specs else tensors["q"].new_zeros(())
    return bias.where(part("mask"), -math.inf) if "mask" in problem.specs else bias


def _aligned(x: Tensor, keys: int) -> Tensor:
    if x.shape[3] == keys and x.stride(3) == 1 and Spec.of(x).vectorized:
        return x
    return x.new_empty(*x.shape[:3], -(-keys // 8) * 8)[..., :keys].copy_(x)


def outside_graphs(reason: str, attend: Callable[..., Any]) -> Attend:
    """For a library whose call a CUDA graph would get wrong."""

    def refusing(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{reason}, so a CUDA graph cannot hold this call: use backend='auto'")
        return attend(q, k, v, tensors)

    return refusing
