"""Workloads with a variant, and the peers that can run them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import variants
from ..variant import Variant
from .peers import Call, compiled, sdpa
from .serving import STEPS, Step
from .workloads import Inputs, Workload


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def named(name: str, heads: int, seq: int, dim: int, device: torch.device) -> Variant:
    """The first six are written as a user of FlexAttention would write them."""
    generator = torch.Generator(device).manual_seed(0)
    slopes, document = variants.alibi_slopes(heads, device), torch.arange(seq, device=device) // 700
    by_distance, table = (torch.randn(n, generator=generator, device=device) for n in ((heads, 2 * seq), (32, heads)))
    width = 1 << (seq.bit_length() // 2)
    makers: dict[str, Callable[[], Variant]] = {
        "causal": lambda: Variant(mask=_causal),
        "ALiBi, causal": lambda: Variant(score=lambda s, b, h, i, j: s + slopes[h] * (j - i), mask=_causal),
        "softcap, causal": lambda: Variant(score=lambda s, b, h, i, j: 50 * torch.tanh(s / 50), mask=_causal),
        "relative bias": lambda: Variant(score=lambda s, b, h, i, j: s + by_distance[h, j - i + seq]),
        "window 1024": lambda: Variant(mask=lambda b, h, i, j: (i >= j) & (i - j < 1024)),
        "documents of 700": lambda: Variant(mask=lambda b, h, i, j: document[i] == document[j]),
        "alibi": lambda: variants.alibi(slopes),
        "t5_bias": lambda: variants.t5_bias(table),
        "t5_bias, decoder": lambda: variants.t5_bias(table, bidirectional=False),
        "prefix_lm": lambda: variants.prefix_lm(seq // 8),
        "chunked": lambda: variants.chunked(seq // 4),
        "sliding_window": lambda: variants.sliding_window(seq // 8, 4),
        "neighbourhood": lambda: variants.neighbourhood((seq // width, width), (width // 10, width // 10)),
        "sigmoid": lambda: variants.sigmoid(-math.log(seq)),
        "rope": lambda: variants.rope(1e4 ** (-torch.arange(0, dim, 2, device=device) / dim)),
        "qk_norm": variants.qk_norm,
        "state and output": lambda: Variant(
            state=lambda m, d, b, h, i: (m, d + torch.exp(slopes[h] - m)),
            output=lambda o, b, h, i, lse: o * torch.sigmoid(by_distance[h, i]),
        ),
    }
    return makers[name]()


def flex(mode: str | None) -> Callable[[Inputs], Call]:
    """Compiled, on its own layout, with the block mask built beforehand."""

    def prepare(x: Inputs) -> Call:
        from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

        x.rules.refuse("softcap", "sinks")
        hooks, lens, window = x.variant or Variant(), x.lens, x.rules.window
        masks = [hooks.mask] if hooks.mask else []
        if lens is not None:
            masks.append(lambda b, h, i, j: (i < lens[b]) & (j < lens[b]))
        if window is not None:
            masks.append(lambda b, h, i, j: (i - j <= window[0]) & (j - i <= window[1]))
        q, k, v = (t.transpose(1, 2).contiguous() for t in x[:3])
        sizes = None if lens is None else len(q), None, q.shape[2], k.shape[2], q.device
        score, blocks = hooks.score, create_block_mask(and_masks(*masks), *sizes) if masks else None
        attend = compiled(lambda q, k, v: flex_attention(q, k, v, score, blocks), mode=mode)
        return lambda: attend(q, k, v).transpose(1, 2)

    return prepare


_PEERS = {"flex": flex(None), "flex max-autotune": flex("max-autotune-no-cudagraphs"), "sdpa": sdpa}


@dataclass(frozen=True)
class Hooked:
    name: str
    base: Workload | Step
    peers: tuple[str, ...] = ()
    """With none, it is compared with attnkit's own call without the variant."""

    def __str__(self) -> str:
        return f"{self.name}: {self.base}"

    def variant(self, device: torch.device) -> Variant:
        seq = self.base.seq if isinstance(self.base, Workload) else max(self.base.lengths()[1])
        return named(self.name, self.base.heads, seq, self.base.dim, device)

    def rivals(self) -> dict[str, Callable[[Inputs], Call]]:
        return {name: _PEERS[name] for name in self.peers}

    def flops(self) -> float:
        """Of the pairs that are visible."""
        mask = self.variant(torch.device("cpu")).mask
        if mask is None or isinstance(self.base, Step):
            return self.base.flops()
        at = torch.arange(self.base.seq)
        return self.base.flops() * float(mask(0, 0, at[:, None], at).count_nonzero()) / self.base.seq**2


_LONG, _FLEX = Workload(2, 8192, 32, 128), ("flex", "flex max-autotune")
_BY_USERS = ("causal", "ALiBi, causal", "softcap, causal", "relative bias", "window 1024", "documents of 700")

HOOKED = {
    "hooks": [Hooked(name, _LONG, _FLEX) for name in _BY_USERS],
    "t5": [Hooked("t5_bias", Workload(batch, seq, 12, 64), ("sdpa",)) for batch, seq in ((64, 512), (8, 4096))],
    "hooks-decode": [Hooked(name, step) for name in ("alibi", "t5_bias, decoder", "rope") for step in STEPS["decode"]],
    "built-ins": [
        *(
            Hooked(name, Workload(3, 4096, 24, 64), _FLEX[:1])
            for name in ("alibi", "prefix_lm", "chunked", "sliding_window", "neighbourhood")
        ),
        *(
            Hooked(name, replace(_LONG, causal=True, batch=16384 // seq, seq=seq))
            for name in ("sigmoid", "rope", "qk_norm", "state and output")
            for seq in (1024, 8192)
        ),
    ],
}
