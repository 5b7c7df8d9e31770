"""Intel Gaudi. Triton does not run there, so this back end keeps the contract in torch operations."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.eager.softmax import Running
from ...metadata import Requests
from ...problem import Problem, Result, Tensors
from ..base import Run, checked
from .adapter import Adapter, same_dims
from .call import Call
from .libraries import Library
from .wrapping import additive, into_out

PAGING = Library(("vllm_gaudi.extension.ops",), "pip install vllm-gaudi")


class Hpu(Adapter):
    name = "hpu"
    summary = "FusedSDPA and `flat_pa`, for Intel Gaudi"
    library = Library(("habana_frameworks.torch.hpex.kernels",), "install Intel's Gaudi software, which brings it")
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    has = ("padded", "paged", "causal", "window", "sinks", "bias", "mask", "return_lse")
    preferred = True

    def wrong_device(self, device: torch.device) -> str | None:
        return None if device.type == "hpu" else f"needs a Gaudi, and the tensors are on {device}"

    def misfit(self, call: Call) -> str | None:
        problem = call.problem
        if not problem.paged:
            return None
        if not call.decodes or call.lse:
            return "takes a paged cache only to decode, with no LSE, sinks, bias or mask"
        if not (problem.k.flat and problem.v.flat):
            return "needs the cache's pages to follow one another"
        return PAGING.missing() or same_dims(call)

    def defers(self, problem: Problem) -> str | None:
        if problem.paged or not problem.banded or _triangular(problem):
            return None
        return "might need a mask for each pair of tokens"

    def plan(self, problem: Problem) -> Run:
        run = functools.partial(_decode if problem.paged else _prefill, problem, self.module)
        return checked(problem, into_out(problem, run))


def _triangular(problem: Problem, padded: bool = False) -> bool:
    """Whether its own causal flag is the band, for sequences that fill the batch or are `padded` alike."""
    size, names = problem.q.shape[1], problem.specs.keys()
    plain = not (problem.pairwise or "q_offset" in names) and (padded or problem.uniform)
    return plain and size == problem.key_size and problem.band(size, size) == (-size, 1) and not problem.q_offset


def _padding(problem: Problem, tensors: Tensors) -> tuple[Tensor, str] | None:
    """The valid lengths and the side of the padding, if that is all that hides keys besides a causal mask."""
    if not _triangular(problem, True) or problem.specs.keys() & {"lse", "sinks"}:
        return None
    if not problem.pads_keys:
        return (tensors["q_lens"], "right") if tensors.get("q_lens") is tensors.get("kv_lens", 0) else None
    if problem.has_lengths:
        return None
    keep = problem.view(tensors, "mask")[:, 0, 0].expand(problem.sequences, problem.key_size)
    # Only the mask's values tell left padding from holes, so here the host waits.
    return (keep.sum(1), "left") if bool((keep[:, 1:] >= keep[:, :-1]).all()) else None


def _prefill(problem: Problem, kernels: Any, tensors: Tensors) -> Result:
    q, k, v = (tensors[name].detach().transpose(1, 2) for name in "qkv")
    _, q_len, kv_len, offset = (x.view(-1, 1, 1, 1) for x in Requests.of(problem, tensors))
    row, key = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    live, real = row < q_len, key < kv_len
    if problem.pads_keys:
        real = real & problem.view(tensors, "mask")[:, :1, :1]
    if not problem.uniform:
        q, k, v = q.where(live, 0), k.where(real.mT, 0), v.where(real.mT, 0)
    mask, (lens, side) = None, _padding(problem, tensors) or (None, "right")
    causal = lens is not None or _triangular(problem)
    if side == "left":
        live = real.mT
    elif not causal and (problem.banded or problem.pairwise or not problem.uniform):
        distance = key - row - offset if problem.banded else 0
        seen = real & (distance >= -problem.left) & (distance <= problem.right)
        paired = problem.specs.keys() & {"bias", "mask"}
        mask = torch.where(seen, additive(problem, tensors) if paired else q.new_zeros(()), -math.inf)
        # A row with no key is given all of them, and is cleared afterwards.
        sees = (mask > -math.inf).any(3, True)
        mask, live = mask.where(sees, 0), live & sees
    mode = "fp32" if q.dtype == torch.bfloat16 else "none"
    if problem.specs.keys() & {"lse", "sinks"}:
        out, lse = _with_statistics(q, k, v, mask, problem.scale, causal, mode)
        state = Running.finished(out, lse.where(live, -math.inf))
        out, lse = (state.with_sinks(tensors["sinks"][:, None, None]) if "sinks" in tensors else state).finish()
    else:
        valid = None if lens is None else lens.int()
        out = kernels.FusedSDPA.apply(q, k, v, mask, 0.0, causal, problem.scale, mode, True, valid, side)
        out = out if problem.uniform and mask is None else out.where(live, 0)
    return out.transpose(1, 2).to(q.dtype).contiguous(), lse[..., 0].contiguous() if "lse" in problem.specs else None


def _with_statistics(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool, mode: str
) -> tuple[Tensor, Tensor]:
    """The operator under FusedSDPA also gives each row's maximum and the inverse of its total, for a backward pass."""
    wrapper = importlib.import_module("habana_frameworks.torch.hpex.kernels.FusedSDPA")
    grouped = wrapper.is_gqa(q, k)
    inputs = wrapper.gqa_input_reshape_fwd(q, k, v, mask) if grouped else (q, k, v, mask)
    results = torch.ops.hpu.sdpa_recomp_fwd(*inputs, 0.0, scale, causal, True, mode, None, "right")[:3]
    out, top, inverse = (x.flatten(1, 2) if grouped else x for x in results)
    return out, top.float() - inverse.float().log()


def _decode(problem: Problem, kernels: Any, tensors: Tensors) -> Result:
    """Every entry of the table is a block, so shapes are static. The slots that hold no key are cleared."""
    q, table, (pages, size, _, _) = tensors["q"], tensors["page_table"], problem.k.shape
    (requests, width), lens = table.shape, tensors["kv_lens"][:, None]
    key = torch.arange(width * size, device=q.device)
    real = ((key < lens) & (key >= lens - 1 - min(problem.left, len(key)))).view(-1, size)
    groups = torch.arange(requests, device=q.device).repeat_interleave(width)

    def fetch(cache: Tensor, blocks: Tensor, **_: Any) -> Tensor:
        return cache.index_select(0, blocks).where(real[..., None, None], 0)

    out = PAGING.load().flat_pa(
        query=q.reshape(requests, 1, -1),
        key_cache=tensors["k"].flatten(0, 1),
        value_cache=tensors["v"].flatten(0, 1),
        block_list=table.flatten().clamp(0, pages - 1),
        block_groups=groups,
        # Products with a one-hot mapping would carry one request's NaN to all. These two need no mapping.
        block_mapping=q.new_empty(0, requests),
        batch2block_matmul_op=lambda _, x: x.repeat_interleave(width, 0),
        block2batch_matmul_op=lambda _, x: x.view(requests, width, -1).sum(1),
        # With -inf, a block that holds no key would give NaN.
        block_bias=q.new_zeros(real.shape).masked_fill_(~real, torch.finfo(q.dtype).min),
        block_size=size,
        scale=problem.scale,
        matmul_qk_op=torch.matmul,
        matmul_av_op=torch.matmul,
        keys_fetch_func=fetch,
        values_fetch_func=fetch,
        **dict.fromkeys(("position_bias", "sinks", "k_scales", "v_scales")),
    )
    return out.reshape(q.shape).contiguous(), None
