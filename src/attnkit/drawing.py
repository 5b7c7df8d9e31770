"""A picture of what a variant does to one head's scores."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .api import attention
from .arguments import wrong_variant
from .checks import MAX_DIM
from .variant import Variant

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _weights(variant: Variant, q: Tensor, k: Tensor, **options: Any) -> Tensor:
    """[batch, query, head, key], read from attention over values that are columns of the identity."""
    size, keys, heads, _ = k.shape
    columns = torch.eye(keys, device=k.device)[None, :, None].expand(size, -1, heads, -1).split(MAX_DIM, 3)
    return torch.cat([attention(q, k, v, variant=variant, backend="torch", **options) for v in columns], 3)


@torch.no_grad()
def draw(
    variant: Variant,
    q: Tensor | int = 32,
    k: Tensor | int | None = None,
    *,
    batch: int = 0,
    head: int = 0,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Figure:
    """A matplotlib figure of one head's mask and its scores, as the softmax gets them. Save it with `.savefig(path)`.

    Args:
        q: `[batch, q_len, heads, dim]`. Or a length, which stands for zeros and so shows what the hooks add.
        k: Likewise. By default it is q.
        batch: With `head`, which one to draw.
        device: That of the variant's tensors, if q and k are lengths.
        options: Those of `attention` that change scores or masks, such as `causal` and `scale`.
    """
    from matplotlib.figure import Figure

    if not isinstance(variant, Variant):
        raise wrong_variant(variant)
    k = q if k is None else k
    if isinstance(q, Tensor) != isinstance(k, Tensor):
        raise TypeError("q and k must both be tensors, or both be lengths")
    if not isinstance(q, Tensor) or not isinstance(k, Tensor):
        q, k = (torch.zeros(batch + 1, int(n), head + 1, 1, device=device) for n in (q, k))
        variant = replace(variant, query=None, key=None)
    if q.ndim != 4 or k.ndim != 4 or not (0 <= batch < q.shape[0] and 0 <= head < q.shape[2]):
        raise ValueError(f"q and k must be [batch, seq, heads, dim] and have that batch and head; got {list(q.shape)}")

    # With no softmax the weights are the scores. Those that are not finite would spoil their row, so they are hidden.
    score = variant.score or (lambda s, *_: s)
    base = replace(variant, state=None, output=None, softmax=False)
    seen, scores = (
        _weights(replace(base, score=hook), q.float(), k.float(), **options)[batch, :, head].cpu()
        for hook in (
            lambda *x: torch.isfinite(score(*x)),
            lambda *x: torch.where(torch.isfinite(score(*x)), score(*x), 0),
        )
    )
    figure = Figure(figsize=(7, 3.1), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.imshow(seen.numpy(), cmap="Blues", vmin=0, vmax=1.4, aspect="auto", interpolation="nearest")
    image = right.imshow(scores.masked_fill(seen == 0, torch.nan).numpy(), aspect="auto", interpolation="nearest")
    left.set(title="visible", xlabel="key", ylabel="query")
    right.set(title="score" if variant.softmax else "weight", xlabel="key")
    figure.colorbar(image)
    return figure
