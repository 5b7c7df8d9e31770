"""Whole models with random weights, on attnkit's integrations and on the attention that they come with."""

from __future__ import annotations

import copy
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import integrations
from .peers import Call

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
_SMOL = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
_WHISPER = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
STATIC_ROOM = 1024
"""Steps that a static cache has room for."""
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-8B": {"model_type": "llama", **_LLAMA, "max_position_embeddings": 131072},
    "SmolLM2-135M": {"model_type": "llama", **_SMOL, "num_hidden_layers": 30},
    "Gemma2-2B": {"model_type": "gemma2"},
    "T5-large": {"model_type": "t5", "d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16},
    "Whisper-small": {
        "model_type": "whisper",
        "d_model": 768,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER.items()},
    },
}


@dataclass(frozen=True)
class Model:
    name: str
    task: str
    """encode, prefill, block, or a step: decode, redecode (always the same) or static (from a CUDA graph)."""
    tokens: int
    batch: int = 1
    precision: Any = None
    changes: dict[str, Any] = field(default_factory=dict)
    """To the model's sizes."""

    def __str__(self) -> str:
        return f"{self.name} {self.task} {self.batch}x{self.tokens} {self.precision or ''}".strip()

    def flops(self) -> float:
        return 0

    @property
    def library(self) -> str:
        return "diffusers" if self.task == "block" else "transformers"

    @property
    def rival(self) -> str:
        """SDPA has no softcap."""
        return "eager" if self.name.startswith("Gemma2") else "sdpa"

    def prepare(self, device: torch.device, backend: str) -> Callable[[str | None], Call]:
        """What makes the call for a rival, or with None for attnkit. All share the weights and the inputs."""
        ours = getattr(integrations, self.library).register("attnkit-bench", backend=backend, precision=self.precision)
        with device:
            model, task = (_block if self.task == "block" else _language)(self)

        def call(rival: str | None) -> Call:
            twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
            for module in twin.modules():
                if hasattr(module, "processor"):
                    module.processor._attention_backend = "native" if rival else ours
                elif hasattr(module, "config"):
                    module.config._attn_implementation = rival or ours
            return task(twin)

        return call


def _block(workload: Model) -> tuple[Any, Callable[[Any], Call]]:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    sizes = {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "cross_attn_norm": True, **workload.changes}
    shapes = (workload.tokens,), (512,), (6,)
    inputs = [torch.randn(workload.batch, *shape, sizes["dim"]).bfloat16() for shape in shapes]
    angles = torch.randn(1, workload.tokens, 1, sizes["dim"] // sizes["num_heads"] // 2).repeat_interleave(2, -1)
    rotation = angles.cos(), angles.sin()
    return WanTransformerBlock(**sizes).bfloat16().eval(), lambda block: lambda: block(*inputs, rotation)


def _language(workload: Model) -> tuple[Any, Callable[[Any], Call]]:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**CONFIGS[workload.name] | workload.changes)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(config.vocab_size, (workload.batch, workload.tokens))
    if workload.task == "prefill":
        return model, lambda twin: lambda: twin(ids).last_hidden_state
    if workload.task == "encode":
        lengths = torch.linspace(workload.tokens, workload.tokens // 16, workload.batch)
        shown = torch.arange(workload.tokens) < lengths[:, None]
        return model, lambda twin: lambda: twin.encoder(ids, shown).last_hidden_state
    if workload.task == "static":
        return model, lambda twin: _static(twin, ids, transformers.StaticCache(config, workload.tokens + STATIC_ROOM))
    memory = torch.randn(workload.batch, workload.tokens, config.hidden_size).bfloat16()
    return model, lambda twin: _decoding(twin, ids, memory, workload.task == "redecode")


def _decoding(model: Any, ids: Tensor, memory: Tensor, repeats: bool) -> Call:
    """Each call is the next step, so that it meets a new length, until the model runs out of positions."""
    if model.config.is_encoder_decoder:
        decoder, prompt, given = model.decoder, ids[:, :4], {"encoder_hidden_states": memory}
    else:
        decoder, prompt, given = model, ids, {}
    last = 1 << 30 if repeats else getattr(model.config, "max_target_positions", 1 << 30)
    steps = itertools.cycle(range(prompt.shape[1], last))
    cache = None

    def step() -> Tensor:
        nonlocal cache
        if next(steps) == prompt.shape[1]:
            cache = decoder(prompt, **given, use_cache=True).past_key_values
        elif repeats and cache is not None:
            cache.crop(-1)
        return decoder(ids[:, :1], **given, past_key_values=cache, use_cache=True).last_hidden_state

    return step


def _static(model: Any, ids: Tensor, cache: Any) -> Call:
    def step() -> Tensor:
        return model(ids[:, :1], past_key_values=cache).last_hidden_state

    model(ids, past_key_values=cache), step()
    if not ids.is_cuda:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()

    steps = itertools.count(1)

    def replay() -> Tensor:
        if next(steps) % (STATIC_ROOM - 2) == 0:
            cache.reset(), model(ids, past_key_values=cache)
        graph.replay()
        return out

    return replay


MODELS = {
    "models": [
        Model("T5-large", "encode", 2048, batch=16),
        Model("T5-large", "encode", 1001, batch=8),
        Model("Llama-8B", "prefill", 32768),
        Model("Llama-8B", "prefill", 2000),
        Model("Wan-1.3B", "block", 32760),
        Model("Wan-1.3B", "block", 32760, precision="fp8"),
    ],
    "models-decode": [
        Model(name, task, tokens)
        for name, tokens in (*((name, 1500 if "Whisper" in name else 500) for name in CONFIGS), ("Llama-8B", 32000))
        for task in ("decode", "redecode", "static")[: 3 if CONFIGS[name]["model_type"] == "llama" else 2]
    ],
}
