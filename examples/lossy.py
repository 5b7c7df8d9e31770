"""What 8 bits and sparsity cost on real models.

python lossy.py chart TENSORS PICTURE    error against speed, on the tensors that capture.py has saved
python lossy.py perplexity               SmolLM2's perplexity at each setting
"""

import argparse
import functools
import statistics
from typing import Any

import torch
from matplotlib.figure import Figure

import attnkit
from attnkit.bench.timing import Method, race
from attnkit.hardware import default_device
from attnkit.sparse import Predicted

SEQUENCES = 4
SHARES = (0.75, 0.5, 0.35, 0.25)
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "exact": [{}],
    "int8": [{"precision": "int8"}],
    "fp8": [{"precision": "fp8"}],
    "share": [{"sparsity": Predicted(share, always=True)} for share in SHARES],
    "share, stand-in": [{"sparsity": Predicted(share, stand_in=True, always=True)} for share in SHARES],
    "mass": [{"sparsity": Predicted(mass=mass, always=True)} for mass in (0.99, 0.95, 0.8)],
    "share, fp8": [{"sparsity": Predicted(share, always=True), "precision": "fp8"} for share in SHARES],
}


def label(name: str, options: dict[str, Any]) -> str:
    sparsity = options.get("sparsity")
    return name if sparsity is None else f"{name} {sparsity.share or sparsity.mass}"


def each_setting(q: torch.Tensor, k: torch.Tensor, causal: bool) -> list[tuple[str, dict[str, Any]]]:
    """Those whose precision this device has for such tensors."""
    found = [(name, {**options, "causal": causal}) for name, group in SETTINGS.items() for options in group]
    return [(name, x) for name, x in found if attnkit.explain(q, k, k, **x).precision == x.get("precision", "exact")]


def chart(tensors: str, picture: str, copies: int) -> None:
    device, figure = default_device(), Figure(figsize=(9, 3.6), layout="constrained")
    captured = torch.load(tensors, map_location=device)
    for axes, (model, each) in zip(figure.subplots(1, len(captured), squeeze=False)[0], captured.items(), strict=True):
        q, k, v = (x.repeat(copies, 1, 1, 1) for x in each["qkv"])
        exact = attnkit.attention(*(x.float() for x in each["qkv"]), causal=each["causal"])
        settings = each_setting(q, k, each["causal"])
        calls = {label(*x): functools.partial(attnkit.attention, q, k, v, **x[1]) for x in settings}
        errors = {name: (call()[:1] - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3)) for name, call in calls.items()}
        times = race(calls, device, Method(rounds=3, burst_ms=20))
        points = {name: (times["exact"] / times[name], statistics.mean(x[0].tolist())) for name, x in errors.items()}
        for name, (speed, error) in points.items():
            print(f"{model}, {name}: {speed:.2f}x, error {error:.4f}")
        for group in dict(settings):
            axes.plot(*zip(*(points[label(*x)] for x in settings if x[0] == group), strict=True), "o-", label=group)
        axes.set(title=model, xlabel="speed over exact attention's", ylabel="error, mean over heads")
    axes.legend(fontsize=8)
    figure.savefig(picture, dpi=100)


@torch.no_grad()
def perplexity(tokens: int) -> None:
    from capture import SMOL, text, with_attention
    from transformers import AutoModelForCausalLM

    device, current = default_device(), {}
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = with_attention(AutoModelForCausalLM, SMOL, lambda *qkv: attnkit.attention(*qkv, **current), dtype)
    ids, config = text(SEQUENCES * tokens).view(SEQUENCES, -1).to(device), model.to(device).config
    heads = config.num_attention_heads, config.num_key_value_heads
    q, k = (torch.empty(SEQUENCES, tokens, n, config.head_dim, dtype=dtype, device=device) for n in heads)
    for name, options in each_setting(q, k, True):
        current.clear()
        current.update(options)
        print(f"{label(name, options)}: {model(ids, labels=ids, use_cache=False).loss.exp():.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    drawing, scoring = commands.add_parser("chart"), commands.add_parser("perplexity")
    drawing.add_argument("tensors")
    drawing.add_argument("picture")
    drawing.add_argument("--copies", type=int, default=16, help="of the sample in a batch, to fill a GPU")
    drawing.set_defaults(run=chart)
    scoring.add_argument("--tokens", type=int, default=8192)
    scoring.set_defaults(run=perplexity)
    args = vars(parser.parse_args())
    args.pop("run")(**args)
