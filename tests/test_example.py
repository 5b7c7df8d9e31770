"""examples/generate.py gives the tokens that transformers does, and the other examples run on a real model."""

import re

import capture
import generate
import lossy
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import attnkit


def assert_same_tokens(model, prompts, new_tokens, stop):
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": stop}
    alone = [model.generate(torch.tensor([prompt], device=model.device), **options)[0].tolist() for prompt in prompts]
    answers = generate.generate(model, prompts, new_tokens, stop)
    assert [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)] == alone
    return answers


def test_smollm2():
    model, tokenizer, prompts = generate.load(generate.PROMPTS)
    assert "Paris" in tokenizer.decode(assert_same_tokens(model, prompts, 20, tokenizer.eos_token_id)[1])


def test_a_random_model_in_which_attention_decides_the_tokens():
    shape = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=500, num_hidden_layers=2, initializer_range=0.1, eos_token_id=None, **shape)
    model = LlamaForCausalLM(config).to(attnkit.hardware.default_device()).eval()
    answers = assert_same_tokens(model, [torch.randint(500, (n,)).tolist() for n in (1, 17, 130)], 12, None)
    assert all(len(set(answer)) > 6 for answer in answers)


def test_the_lossy_chart_on_captured_tensors(tmp_path, capsys):
    sample = capture.capture(capture.AutoModelForCausalLM, capture.SMOL, capture.text(700), True, 2)
    torch.save({"SmolLM2": sample}, tmp_path / "tensors.pt")
    lossy.chart(tmp_path / "tensors.pt", tmp_path / "chart.png", copies=1)
    errors = dict(re.findall(r"SmolLM2, (.*): .* error (.*)", capsys.readouterr().out))
    assert float(errors["exact"]) < 0.004 < float(errors["share 0.25"]) < 0.5
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
