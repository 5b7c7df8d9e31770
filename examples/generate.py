"""Greedy generation through a paged cache: python examples/generate.py [prompt ...]

transformers brings the weights and the layers around attention. Each step is one packed batch, in which long
prompts are read in chunks while the short ones already decode.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "My sister keeps bees, and this spring one of her hives swarmed and settled in the neighbour's apple tree. "
    "Explain in two sentences why bees swarm, and what she could do to prevent it next year.",
]


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, caches: list, slots: Tensor, step: dict, **_: Any
) -> tuple[Tensor, None]:
    """transformers passes [1, heads, tokens, dim], and the keywords that the model was called with."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    cache = caches[module.layer_idx]
    cache.write(k, v, slots)
    if "plan" not in step:
        step["plan"] = attnkit.plan(q, cache, **step)
    return attnkit.paged_attention(q, cache, **step, scale=module.scaling)[None], None


AttentionInterface.register("attnkit-pages", attend)


@torch.inference_mode()
def generate(
    model: Any, prompts: list[list[int]], new_tokens: int, stop: int | None, chunk: int = 48
) -> list[list[int]]:
    """Each prompt's continuation, from a Llama-like model."""
    model.set_attn_implementation("attnkit-pages")
    config, device = model.config, model.device
    pages = sum((len(prompt) + new_tokens) // PAGE_SIZE + 1 for prompt in prompts)
    shape = (pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    caches = [attnkit.PagedKVCache.allocate(*shape, dtype=model.dtype, device=device) for _ in model.model.layers]
    pool = attnkit.PageAllocator(caches)
    unread = {pool.allocate(): prompt for prompt in prompts}
    answers: dict[int, list[int]] = {sequence: [] for sequence in unread}
    while unread:
        new = {sequence: tokens[:chunk] for sequence, tokens in unread.items()}
        counts = {sequence: len(tokens) for sequence, tokens in new.items()}
        slots = pool.append(counts)
        page_table, kv_lens = pool.tables(new)
        offsets = torch.tensor([0, *itertools.accumulate(counts.values())], device=device)
        positions = [i for n, end in zip(counts.values(), kv_lens.tolist(), strict=True) for i in range(end - n, end)]
        logits = model(
            torch.tensor([[token for tokens in new.values() for token in tokens]], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=offsets[1:] - 1,
            use_cache=False,
            caches=caches,
            slots=slots,
            step={"page_table": page_table, "kv_lens": kv_lens, "cu_seqlens_q": offsets, "causal": True},
        ).logits
        for sequence, token in zip(new, logits[0].argmax(1).tolist(), strict=True):
            unread[sequence] = unread[sequence][chunk:]
            if not unread[sequence]:
                answers[sequence].append(token)
                unread[sequence] = [token]
                if token == stop or len(answers[sequence]) == new_tokens:
                    pool.free(sequence)
                    del unread[sequence]
    return list(answers.values())


def load(questions: list[str]) -> tuple[Any, Any, list[list[int]]]:
    """The model, in float32 so that no near tie changes a token, its tokenizer, and the prompts."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, prompts


if __name__ == "__main__":
    questions = sys.argv[1:] or PROMPTS
    model, tokenizer, prompts = load(questions)
    for question, answer in zip(questions, generate(model, prompts, 60, tokenizer.eos_token_id), strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
