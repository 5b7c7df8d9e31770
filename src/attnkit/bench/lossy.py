"""Workloads in 8 bits or with sparse blocks, and their peers."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import sparse
from ..api import attention
from ..problem import TILE
from ..variant import Variant
from .peers import Call, peers
from .workloads import Inputs, Workload

ROW_ERRORS = {"exact": None, "int8": 0.06, "fp8": 0.2}
"""The most that a row may be off."""


class Candidate(NamedTuple):
    call: Call
    row_error: float | None = None
    mask: Variant | None = None
    """The blocks that its result is checked within."""
    checked: Call | None = None
    """The call to check, if it does not tell which blocks it kept."""


def sage(x: Inputs) -> Candidate:
    from sageattention import sageattn

    return Candidate(lambda: sageattn(*x[:3], tensor_layout="NHD", is_causal=x.causal), ROW_ERRORS["fp8"])


def sparge(x: Inputs, share: float) -> Candidate:
    """On its own layout."""
    from spas_sage_attn import spas_sage2_attn_meansim_topk_cuda

    q, k, v = (t.transpose(1, 2).contiguous() for t in x[:3])

    def call(share: float) -> torch.Tensor:
        return spas_sage2_attn_meansim_topk_cuda(q, k, v, is_causal=x.causal, topk=share).transpose(1, 2)

    return Candidate(functools.partial(call, share), ROW_ERRORS["fp8"], checked=functools.partial(call, 1.0))


@dataclass(frozen=True)
class Lossy:
    base: Workload
    precision: str = "exact"
    share: float | None = None
    """Of the blocks, which are drawn at random unless they are predicted."""
    predicted: bool = False
    block_size: int = TILE

    def __str__(self) -> str:
        kept = "" if self.share is None else f", {self.share:.0%} {'predicted' if self.predicted else 'kept'}"
        return f"{self.precision}{kept}{f' in {self.block_size}s' * (self.block_size != TILE)}: {self.base}"

    def flops(self) -> float:
        """Of the dense call."""
        return self.base.flops()

    def options(self, x: Inputs) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": x.causal, "precision": self.precision}
        if self.share is not None and self.predicted:
            options["sparsity"] = sparse.Predicted(self.share, block_size=self.block_size)
        elif self.share is not None:
            shape = (self.base.heads, *(-(-t.shape[1] // self.block_size) for t in x[:2]))
            generator = torch.Generator(x.q.device).manual_seed(0)
            options["sparsity"] = sparse.Blocks(
                torch.rand(shape, generator=generator, device=x.q.device) < self.share, self.block_size
            )
        return options

    def ours(self, x: Inputs, backend: str, predicts: bool) -> dict[str, Candidate]:
        """By the suffix of their names: the call, and the same without its last lossy option."""
        options, mask = self.options(x), None
        options["backend"] = backend
        blocks, row_error = options.get("sparsity"), ROW_ERRORS[self.precision]
        if isinstance(blocks, sparse.Predicted):
            blocks = sparse.predict(x.q, x.k, **options) if predicts else None
        if blocks is not None:
            kept = blocks.mask.flatten(0, -3)
            mask = Variant(mask=lambda b, h, i, j: kept[h, i // self.block_size, j // self.block_size])
        call = functools.partial(attention, *x[:3], **options)
        suffix, without = (" exact", {"precision": None}) if self.share is None else (" dense", {"sparsity": None})
        return {"": Candidate(call, row_error, mask), suffix: Candidate(functools.partial(call, **without), row_error)}

    def rivals(self, x: Inputs) -> dict[str, Callable[[Inputs], Candidate]]:
        """FlashAttention-3 if it is installed, and otherwise all exact peers. Then the lossy ones."""
        exact = peers(x, False)
        names = [name for name in exact if name.startswith("fa3")] or list(exact)
        found: dict[str, Any] = {name: lambda x, name=name: Candidate(exact[name](x)) for name in names}
        if x.q.is_cuda and self.share is None and importlib.util.find_spec("sageattention"):
            found["sage"] = sage
        if x.q.is_cuda and self.share and self.predicted and importlib.util.find_spec("spas_sage_attn"):
            found["sparge"] = functools.partial(sparge, share=self.share)
        return found


_LONG = [Workload(1, seq, heads, 128) for seq, heads in ((12288, 24), (24576, 16), (36864, 11), (65536, 6))]
_CAUSAL = [Workload(2, 8192, 32, 128, True), Workload(1, 32768, 16, 128, True, 4)]
_32K = Workload(1, 32768, 12, 128)

LOSSY = {
    "fp8": [Lossy(x, "fp8") for x in (*_LONG, *_CAUSAL, Workload(1, 12288, 48, 64), Workload(1, 32768, 12, 64))],
    "int8": [Lossy(x, "int8") for x in _LONG],
    "blocks": [Lossy(_32K, precision, share) for precision in ("exact", "fp8") for share in (0.1, 0.25, 0.5)]
    + [Lossy(_32K, "exact", 0.1, block_size=64)],
    "predicted": [Lossy(_32K, "fp8", share, True) for share in (0.5, 0.25)],
    "lossy-small": [
        *(Lossy(Workload(16384 // seq, seq, 16, 128), x) for seq in (1024, 2500, 5000) for x in ("int8", "fp8")),
        *(Lossy(Workload(1, seq, 16, 128), "fp8", 0.5, True) for seq in (1024, 10000)),
        *(Lossy(Workload(1, seq, 16, 128), "exact", 0.5) for seq in (256, 1024)),
    ],
}
