"""Captures real Q, K and V from SmolLM2 on a long text and from DINOv2 on a large image: python capture.py FILE

It needs `transformers`. The text is the help that comes with Python, and the image is matplotlib's sample portrait.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib import cbook, image
from torch import Tensor
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, AutoTokenizer

import attnkit

SMOL, DINO = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_attention(kind: Any, name: str, attend: Attend, dtype: torch.dtype) -> Any:
    """The model, with `attend` on [batch, seq, heads, dim] in each layer."""

    def forward(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return attend(*(x.transpose(1, 2) for x in (q, k, v))), None

    AttentionInterface.register("given", forward)
    return kind.from_pretrained(name, attn_implementation="given", dtype=dtype).eval()


def text(tokens: int) -> Tensor:
    whole = "\n".join(topics[name] for name in sorted(topics))
    return AutoTokenizer.from_pretrained(SMOL)(whole, truncation=True, max_length=tokens, return_tensors="pt").input_ids


def picture(side: int) -> Tensor:
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1) / 255
    return F.interpolate((pixels[None] - 0.45) / 0.226, (side, side), mode="bicubic")


@torch.no_grad()
def capture(kind: Any, name: str, inputs: Tensor, causal: bool, heads: int) -> dict[str, Any]:
    """One head each from that many layers, side by side."""
    layers = []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        head = len(layers) % q.shape[2]
        layers.append([x[:, :, head * x.shape[2] // q.shape[2]].bfloat16() for x in (q, k, v)])
        return attnkit.attention(q, k, v, causal=causal)

    with_attention(kind, name, attend, torch.float32).base_model(inputs)
    chosen = [layers[i] for i in torch.linspace(0, len(layers) - 1, heads).round().long()]
    return {"qkv": [torch.stack(each, 2) for each in zip(*chosen, strict=True)], "causal": causal}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--heads", type=int, default=6, help="from each model (default %(default)s)")
    args = parser.parse_args()
    found = {
        "SmolLM2": capture(AutoModelForCausalLM, SMOL, text(8192), True, args.heads),
        "DINOv2": capture(AutoModel, DINO, picture(14 * 90), False, args.heads),
    }
    torch.save(found, args.file)
