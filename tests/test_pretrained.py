"""Real weights on attnkit, in padded batches, against transformers' eager attention. Every call is counted."""

import pytest
import torch
import transformers
import translate
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import attnkit

DEVICE = attnkit.hardware.default_device()
TEXTS = ["Hello!", "The capital of France is a city that lies on the river", "One, two, three,"]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def both(kind, name):
    names = attnkit.integrations.transformers.register(), "eager"
    return [kind.from_pretrained(name, attn_implementation=x, dtype=torch.float32).to(DEVICE) for x in names]


def tokens(name, texts=TEXTS, **settings):
    return AutoTokenizer.from_pretrained(name, **settings)(texts, padding=True, return_tensors="pt").to(DEVICE)


def assert_same_generation(models, inputs, steps):
    settings = {"min_new_tokens": steps, "max_new_tokens": steps, "output_logits": True, "do_sample": False}
    ours, eager = (model.generate(**inputs, **settings, return_dict_in_generate=True) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-4, atol=1e-3)


def test_t5(calls):
    inputs = tokens(translate.MODEL, [f"translate English to German: {text}" for text in TEXTS])
    assert_same_generation(both(AutoModelForSeq2SeqLM, translate.MODEL), inputs, 6)
    assert len(calls) == 6 + 6 * 12


def test_whisper(calls):
    models = both(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    seconds = torch.arange(32000) / 16000
    sounds = [(seconds * (900 + 2000 * seconds)).sin().numpy(), torch.randn(9000).numpy()]
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    inputs = extractor(sounds, sampling_rate=16000, return_attention_mask=True, return_tensors="pt").to(DEVICE)
    assert_same_generation(models, {**inputs, "language": "en"}, 4)
    assert len(calls) == 4 + 4 * 8


def test_smollm2(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_same_generation(both(AutoModelForCausalLM, name), tokens(name, padding_side="left"), 5)
    assert len(calls) == 5 * 30


def test_minilm(calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    (ours, eager), inputs = both(AutoModel, name), tokens(name)
    out = ours(**inputs).last_hidden_state
    torch.testing.assert_close(out, eager(**inputs).last_hidden_state, rtol=1e-4, atol=1e-4)
    assert len(calls) == 6
    alone = ours(**tokens(name, TEXTS[:1])).last_hidden_state[0]
    torch.testing.assert_close(out[0, : len(alone)], alone, rtol=1e-4, atol=1e-4)


def test_dinov2(calls):
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), (154, 210), mode="bicubic").to(DEVICE)
    ours, eager = (model(images).last_hidden_state for model in both(AutoModel, "facebook/dinov2-small"))
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
    assert len(calls) == 12


def test_the_translation_example(calls):
    model, tokenizer, sources = translate.load(translate.SENTENCES)
    answers = translate.translate(model, sources, 60)
    alone = [model.generate(torch.tensor([x], device=DEVICE), max_new_tokens=60, num_beams=1)[0] for x in sources]
    assert answers == [answer.tolist() for answer in alone] and "Haus" in tokenizer.decode(answers[1])
    assert len(calls) == 6 + 12 * (max(map(len, answers)) - 1)
