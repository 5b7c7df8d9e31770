"""Translation with t5-small through attnkit's three layers: python examples/translate.py [English sentence ...]

transformers brings the weights and the layers around attention. The sentences are one packed batch with no padding,
the decoder's keys and the encoder's are in pages, and T5's relative bias is a variant, so it is never built.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, T5ForConditionalGeneration

import attnkit
from attnkit.nn import CrossAttention, DecoderAttention, EncoderAttention

MODEL = "google-t5/t5-small"
PAGE_SIZE = 16
SENTENCES = [
    "Thank you.",
    "The house is wonderful, but the garden needs work.",
    "When the train finally arrived, two hours late, the passengers had already eaten all the food that they had "
    "brought, and nobody wanted to talk about the weather any more.",
]


def self_attention(kind: Any, stack: Any) -> Any:
    """One serves all blocks, since they share the first one's bias."""
    config, table = stack.config, stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    reach = config.relative_attention_max_distance
    bias = attnkit.variants.t5_bias(table, bidirectional=kind is EncoderAttention, max_distance=reach)
    return kind(config.num_heads, config.d_kv, scale=1.0, variant=bias)


def attend(sublayer: Any, layer: Any, x: Tensor, *cached: Any, **options: Any) -> Tensor:
    weights, normed = sublayer.SelfAttention, sublayer.layer_norm(x)
    return x + weights.o(layer(weights.q(normed), weights.k(normed), weights.v(normed), *cached, **options))


def encode(stack: Any, layer: EncoderAttention, tokens: Tensor, offsets: Tensor) -> Tensor:
    x = stack.embed_tokens(tokens)
    for block in stack.block:
        x = block.layer[1](attend(block.layer[0], layer, x, cu_seqlens_q=offsets))
    return stack.final_layer_norm(x)


def pool(model: Any, lengths: list[int]) -> tuple[list[attnkit.PagedKVCache], attnkit.PageAllocator, list[int]]:
    """A cache for each decoder block, with room for sequences of these lengths."""
    shape = sum(n // PAGE_SIZE + 1 for n in lengths), PAGE_SIZE, model.config.num_heads, model.config.d_kv
    caches = [
        attnkit.PagedKVCache.allocate(*shape, dtype=model.dtype, device=model.device) for _ in model.decoder.block
    ]
    pages = attnkit.PageAllocator(caches)
    return caches, pages, [pages.allocate() for _ in lengths]


@torch.inference_mode()
def translate(model: Any, sources: list[list[int]], new_tokens: int) -> list[list[int]]:
    """Each source's greedy translation."""
    config, decoder, lengths = model.config, model.decoder, list(map(len, sources))
    tokens = torch.tensor([token for source in sources for token in source], device=model.device)
    offsets = torch.tensor([0, *lengths], device=model.device).cumsum(0)
    memory = encode(model.encoder, self_attention(EncoderAttention, model.encoder), tokens, offsets)

    own, cross = self_attention(DecoderAttention, decoder), CrossAttention(config.num_heads, config.d_kv, scale=1.0)
    source_caches, source_pages, source_ids = pool(model, lengths)
    source_pages.append(dict(zip(source_ids, lengths, strict=True)))
    for block, cache in zip(decoder.block, source_caches, strict=True):
        weights = block.layer[1].EncDecAttention
        cross.store(weights.k(memory), weights.v(memory), cache, *source_pages.tables(source_ids))

    caches, pages, ids = pool(model, [new_tokens] * len(sources))
    answers = [[config.decoder_start_token_id] for _ in sources]
    for _ in range(new_tokens):
        if not (unfinished := [i for i, answer in enumerate(answers) if answer[-1] != config.eos_token_id]):
            break
        pages.append({ids[i]: 1 for i in unfinished})
        tables = pages.tables([ids[i] for i in unfinished])
        source_tables = source_pages.tables([source_ids[i] for i in unfinished])
        x = decoder.embed_tokens(torch.tensor([answers[i][-1] for i in unfinished], device=model.device))
        for block, cache, source_cache in zip(decoder.block, caches, source_caches, strict=True):
            x, weights = attend(block.layer[0], own, x, cache, *tables), block.layer[1].EncDecAttention
            x = x + weights.o(cross(weights.q(block.layer[1].layer_norm(x)), None, None, source_cache, *source_tables))
            x = block.layer[2](x)
        for i, token in zip(unfinished, model.lm_head(decoder.final_layer_norm(x)).argmax(1).tolist(), strict=True):
            answers[i].append(token)
    return answers


def load(sentences: list[str]) -> tuple[Any, Any, list[list[int]]]:
    """The model, in float32 so that no near tie changes a token, its tokenizer, and the sources."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = T5ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    sources = tokenizer([f"translate English to German: {sentence}" for sentence in sentences])["input_ids"]
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, sources


if __name__ == "__main__":
    sentences = sys.argv[1:] or SENTENCES
    model, tokenizer, sources = load(sentences)
    for sentence, answer in zip(sentences, translate(model, sources, 100), strict=True):
        print(f"> {sentence}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
