"""xFormers."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from ...problem import Result, Tensors
from .adapter import Adapter, capability, same_dims
from .call import Attend, Call
from .fa import wrong_window
from .libraries import Library

PAGE = 64
PAGED_DIMS = (16, 32, 64, 128, 256)


class Xformers(Adapter):
    name = "xformers"
    summary = "xFormers"
    ran_on = "H100"
    # 0.0.36 only names the functions of another package.
    library = Library(("xformers.ops.fmha",), "pip install xformers==0.0.35")
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    max_dim = 512
    has = ("packed", "paged", "causal", "window", "sinks", "bias", "mask", "return_lse")
    broadcasts = True

    def absent(self) -> str | None:
        if reason := super().absent():
            return reason
        # It then imports with a warning, and refuses every call.
        error = importlib.import_module("xformers._cpp_lib")._cpp_library_load_exception
        return error and f"xformers is installed but its extension does not load ({error.__cause__ or error})"

    def lacks(self, call: Call) -> str | None:
        problem = call.problem
        dim, two_sided = problem.q.shape[3], call.windowed and not call.causal
        if not _flashes(call) and (call.ragged or two_sided):
            return "takes lengths, or a window that is not causal, only in 16 bits, with one head dim of up to 256"
        if not _flashes(call) and problem.q.device.type == "cuda" and capability(problem.q.device) > 90:
            return "past Hopper it takes only 16 bits, one head dim of up to 256, and no bias or mask"
        if call.pairwise and (call.windowed or (call.causal and not call.square)):
            return "takes a bias or mask with no window, and with causal only for as many queries as keys"
        if call.ragged and two_sided:
            return "takes lengths with a window only if that is causal"
        if problem.paged:
            flat = problem.k.flat and problem.v.flat
            if not call.decodes or call.windowed or problem.k.shape[1] % PAGE or dim not in PAGED_DIMS or not flat:
                return (
                    f"takes a paged cache only to decode with no window, from contiguous pages of a multiple of {PAGE} "
                    "keys, at a head dim that is a power of two"
                )
        return wrong_window(call)

    def bind(self, call: Call) -> Attend:
        """Its public calls check the inputs and choose a kernel each time, which a plan need do only once."""
        fmha, problem, wanted, ragged = self.module, call.problem, call.lse, call.ragged
        (size, _, heads, _), group = problem.q.shape, problem.group
        rows, groups = len(call.rows) * (size if ragged else 1), (heads // group, group)
        # Its own choice could pad the LSE of a packed batch.
        chosen = [fmha.triton_splitk.FwOp if problem.paged else fmha.flash.FwOp] if ragged else []
        fixed = None if ragged or call.pairwise else _mask(fmha.attn_bias, call)

        def attend(q: Tensor, k: Tensor, v: Tensor, tensors: Tensors) -> Result:
            mask = fixed
            if ragged:
                q, k, v = q[None], k.flatten(0, -3)[None], v.flatten(0, -3)[None]
                mask = _ragged_mask(fmha.attn_bias, call, tensors)
            elif "additive" in tensors:
                bias = tensors["additive"].expand(size, heads, rows, -1)
                bias = bias.unflatten(1, groups) if group > 1 else bias
                mask = fmha.attn_bias.LowerTriangularMaskWithTensorBias(bias) if call.causal else bias
            if group > 1:
                q = q.unflatten(2, groups)
                k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1) for x in (k, v))
            inputs = fmha.Inputs(q, k, v, mask, scale=problem.scale)
            if not chosen:
                chosen.append(fmha._dispatch_fw(inputs, wanted))
            out, context = chosen[0].apply(inputs, wanted)
            lse = context.lse.flatten(1, -2)[..., :rows] if wanted else None
            out = out.reshape(-1, heads, v.shape[-1]) if ragged else out.flatten(2, -2)
            return out, lse[0] if ragged and lse is not None else lse

        return attend


def _flashes(call: Call) -> bool:
    """Whether it has FlashAttention for the call, and not only its CUTLASS kernel."""
    q = call.problem.q
    return q.dtype != torch.float32 and q.shape[3] <= 256 and not same_dims(call) and not call.pairwise


def _mask(masks: Any, call: Call) -> Any:
    if call.windowed and call.causal:
        return masks.LowerTriangularFromBottomRightLocalAttentionMask(call.left + 1)
    if call.windowed:
        left, right = (len(call.keys) if side < 0 else side for side in call.window)
        return masks.LocalAttentionFromBottomRightMask(left, right)
    return masks.LowerTriangularFromBottomRightMask() if call.causal else None


def _ragged_mask(masks: Any, call: Call, tensors: Tensors) -> Any:
    """Its public constructors take lengths on the host. Its kernels read only those on the device."""
    cu_q, (rows, keys) = tensors["cu_q"], call.longest
    if call.decodes:
        queries = masks._SeqLenInfo(cu_q, 1, 1, [0, len(call.rows)])
        size = len(call.keys)
        lens = masks._PaddedSeqLenInfo(cu_q, size, 0, [0, size], tensors["lens"], [size], size)
        return masks.PagedBlockDiagonalPaddedKeysMask(queries, lens, tensors["pages"], call.problem.k.shape[1])
    sides = masks._SeqLenInfo(cu_q, rows, 0, [0]), masks._SeqLenInfo(tensors["cu_k"], keys, 0, [0])
    if call.windowed:
        return masks.BlockDiagonalCausalLocalAttentionFromBottomRightMask(*sides, _window_size=call.left + 1)
    return (masks.BlockDiagonalCausalFromBottomRightMask if call.causal else masks.BlockDiagonalMask)(*sides)
