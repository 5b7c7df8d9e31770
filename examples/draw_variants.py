"""Draws each built-in variant, as docs/variants.md shows them: python draw_variants.py FOLDER"""

import sys
from pathlib import Path

import torch

import attnkit
from attnkit import variants

TOKENS = 48


def main(folder: Path) -> None:
    torch.manual_seed(0)
    ids = torch.repeat_interleave(torch.tensor([10, 22, 16]))
    # One vector at every position shows what RoPE does, and random ones of any length show the others.
    same = torch.ones(1, TOKENS, 1, 16)
    mixed = torch.randn(1, TOKENS, 1, 16) * torch.linspace(0.1, 3, TOKENS)[:, None, None]
    pictures = {
        "alibi": (variants.alibi(variants.alibi_slopes(8)), TOKENS),
        "t5_bias": (variants.t5_bias(torch.randn(16, 1), max_distance=32), TOKENS),
        "prefix_lm": (variants.prefix_lm(16), TOKENS),
        "documents": (variants.documents(ids), TOKENS),
        "chunked": (variants.chunked(12), TOKENS),
        "sliding_window": (variants.sliding_window(10, sink_tokens=3), TOKENS),
        "neighbourhood": (variants.neighbourhood((6, 8), (3, 3)), TOKENS),
        "neighbourhood_3d": (variants.neighbourhood((4, 4, 4), (2, 3, 3)), 64),
        "sigmoid": (variants.sigmoid(-2.0), mixed),
        "rope": (variants.rope(100 ** -torch.linspace(0, 1, 8)), same),
        "qk_norm": (variants.qk_norm(), mixed),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (variant, q) in pictures.items():
        attnkit.draw(variant, q).savefig(folder / f"{name}.png", dpi=64)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
