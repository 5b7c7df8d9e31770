"""The attention of real models, and the sizes at which each is usually run."""

from __future__ import annotations

from typing import NamedTuple


class Use(NamedTuple):
    kind: str
    batch: int
    seq: int
    """Keys of the longest sequence."""
    queries: int | None = None
    """By default as many as keys, or whatever a paged step of that kind has."""


class Heads(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    dim: int
    uses: tuple[Use, ...]
    causal: bool = False
    v_dim: int | None = None
    """In a paged cache, V is then the start of K."""
    window: tuple[int, int] | None = None
    softcap: float | None = None
    sinks: bool = False
    t5_bias: bool = False
    lower: str | None = None
    """What is sometimes lowered or raised: "fp8 cache", "fp8" or "float32"."""


_PREFILL = Use("dense", 1, 4096), Use("padded", 8, 1024), Use("packed", 16, 2048)
_DECODE = Use("paged decode", 32, 4096), Use("paged decode", 4, 2048), Use("paged draft", 16, 4096)
_LLM = (*_PREFILL, *_DECODE, Use("dense decode", 4, 2048, 1), Use("paged mixed", 32, 4096))
_TEXT = Use("padded", 32, 512), Use("packed", 64, 512), Use("dense", 8, 512)
_SPEECH = Use("dense", 4, 1500), Use("dense decode", 5, 1500, 1), Use("cross", 4, 1500, 50)

FAMILIES = {
    "Llama": (
        Heads("Llama-3-8B", 32, 8, 128, _LLM, True, lower="fp8 cache"),
        Heads("Llama-3-70B", 64, 8, 128, _LLM, True, lower="fp8 cache"),
        Heads("Llama-3.2-1B", 32, 8, 64, _LLM, True),
    ),
    "Qwen": (
        Heads("Qwen2.5-7B", 28, 4, 128, _LLM, True),
        Heads("Qwen2.5-0.5B", 14, 2, 64, _LLM, True),
        Heads("Qwen3-235B", 64, 4, 128, _LLM, True),
    ),
    "Gemma": (
        Heads("Gemma-2-9B", 16, 8, 256, _LLM, True, window=(4095, 0), softcap=50.0),
        Heads("Gemma-3-4B", 8, 4, 256, _LLM, True, window=(1023, 0)),
        Heads("Gemma-3-27B", 32, 16, 128, _LLM, True, window=(1023, 0)),
    ),
    "gpt-oss": (
        Heads("gpt-oss global", 64, 8, 64, _LLM, True, sinks=True),
        Heads("gpt-oss local", 64, 8, 64, _LLM, True, window=(127, 0), sinks=True),
    ),
    "DeepSeek": (
        Heads("DeepSeek-V3", 128, 128, 192, _PREFILL, True, 128),
        Heads("DeepSeek-V3 latent", 128, 1, 576, _DECODE, True, 512),
        Heads("DeepSeek-V2-Lite", 16, 16, 192, _PREFILL, True, 128),
        Heads("DeepSeek-V2-Lite latent", 16, 1, 576, _DECODE, True, 512),
    ),
    "T5": (
        Heads("T5-base", 12, 12, 64, (Use("padded", 16, 512), Use("dense", 8, 512)), t5_bias=True),
        Heads("T5-XXL", 64, 64, 64, (Use("dense", 2, 512),), t5_bias=True),
        Heads("T5-large cross", 16, 16, 64, (Use("dense decode", 16, 512, 1), Use("cross", 16, 512, 40))),
    ),
    "BERT": (
        Heads("BERT-base", 12, 12, 64, _TEXT, lower="float32"),
        Heads("MiniLM", 12, 12, 32, _TEXT, lower="float32"),
        Heads("ModernBERT local", 16, 16, 64, (Use("padded", 8, 1024), Use("packed", 32, 1024)), window=(64, 64)),
    ),
    "ViT": (
        Heads("ViT-B/16", 12, 12, 64, (Use("dense", 64, 197),), lower="float32"),
        Heads("ViT-H/14", 16, 16, 80, (Use("dense", 32, 257),)),
        Heads("SigLIP-400M", 16, 16, 72, (Use("dense", 8, 729), Use("packed", 8, 1024))),
        Heads("DINOv2-L", 16, 16, 64, (Use("dense", 8, 1370),)),
    ),
    "Whisper": (Heads("Whisper-large", 20, 20, 64, _SPEECH), Heads("Whisper-tiny", 6, 6, 64, _SPEECH)),
    "Flux": (Heads("Flux.1", 24, 24, 128, (Use("dense", 1, 4608),), lower="fp8"),),
    "Wan": (
        Heads("Wan-1.3B", 12, 12, 128, (Use("dense", 1, 32760), Use("cross", 2, 512, 32760)), lower="fp8"),
        Heads("Wan-14B", 40, 40, 128, (Use("dense", 1, 32760), Use("cross", 1, 512, 32760)), lower="fp8"),
    ),
}
