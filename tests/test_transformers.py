"""Tiny random transformers models on attnkit, against eager attention. Large weights make attention matter."""

import copy

import pytest
import torch
import transformers as tf
import translate

import attnkit
from attnkit.integrations.transformers import register

DEVICE = attnkit.hardware.default_device()
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": lambda: tf.LlamaConfig(**GROUPED),
    "gemma2": lambda: tf.Gemma2Config(**GROUPED, sliding_window=4, attn_logit_softcapping=2.0, query_pre_attn_scalar=4),
    "gpt_oss": lambda: tf.GptOssConfig(**GROUPED, **EXPERTS, sliding_window=4),
    "llama4": lambda: tf.Llama4TextConfig(**GROUPED, **EXPERTS, intermediate_size_mlp=32, attention_chunk_size=4),
}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4, "eos_token_id": None}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def both(kind, config):
    ours, eager = (kind.from_config(copy.deepcopy(config), attn_implementation=x) for x in (register(), "eager"))
    ours.load_state_dict(eager.state_dict())
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def decoders(name):
    return both(tf.AutoModelForCausalLM, DECODERS[name]())


def t5():
    return both(tf.AutoModelForSeq2SeqLM, tf.T5Config(**T5, decoder_start_token_id=0, initializer_factor=2.0))


def batch(lengths, left=False):
    shown = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    shown = shown.flip(1) if left else shown
    return {"input_ids": torch.randint(2, 99, shown.shape).to(DEVICE), "attention_mask": shown.long().to(DEVICE)}


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)


def assert_same_generation(models, inputs, steps=4, **settings):
    settings |= {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (model.generate(**inputs, **settings, disable_compile=True) for model in models)
    assert_close(ours.logits, eager.logits)
    assert torch.equal(ours.sequences, eager.sequences)


def assert_linear(calls):
    """No mask has a row for each query."""
    assert calls and all("bias" not in call and call.get("mask", call["q"][:, :1, :1]).shape[2] == 1 for call in calls)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("lengths", [[9, 2, 6], [3], [7, 7]], ids=str)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(calls, name, lengths, cache):
    if (name, cache, tf.__version__[:5]) == ("llama4", "static", "5.17."):
        pytest.skip("this release fails on that with any attention")
    assert_same_generation(decoders(name), batch(lengths, left=True), cache_implementation=cache)
    assert len(calls) == 2 * 4
    assert_linear(calls)


@pytest.mark.parametrize("name", DECODERS)
def test_many_tokens_over_a_cache_equal_one_token_steps(name):
    (ours, eager), ids = decoders(name), batch([12, 12])["input_ids"]
    for chunks in ([5, 1, 6], [1] * 12):
        cache = tf.DynamicCache(config=ours.config)
        steps = [ours(part, past_key_values=cache).logits for part in ids.split(chunks, 1)]
        assert_close(torch.cat(steps, 1), eager(ids).logits)


@pytest.mark.parametrize("lengths", [[11, 3, 8], [4, 2], [9]], ids=str)
def test_modernbert(calls, lengths):
    tokens = {"cls_token_id": 1, "sep_token_id": 1}
    models = both(tf.AutoModel, tf.ModernBertConfig(**SIZES, **tokens, local_attention=4, global_attn_every_n_layers=2))
    inputs = batch(lengths)
    assert_close(*(model(**inputs).last_hidden_state[inputs["attention_mask"] == 1] for model in models))
    assert len(calls) == 2
    assert_linear(calls)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_t5_with_its_position_bias(calls, settings):
    assert_same_generation(t5(), batch([9, 2, 6]), **settings)
    assert len(calls) == 2 + 4 * 4


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")
def test_t5s_bias_is_aligned_once_for_all_layers(calls):
    inputs = batch([801, 300])
    assert_close(*(model.encoder(**inputs).last_hidden_state[0] for model in t5()))
    assert calls[0]["bias"].data_ptr() == calls[1]["bias"].data_ptr() and calls[0]["bias"].stride()[2:] == (816, 1)


def test_the_translation_example_on_a_model_in_which_attention_decides_the_tokens():
    (_, model), sources = t5(), [torch.randint(2, 99, (n,)).tolist() for n in (1, 17, 150)]
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    alone = [model.generate(torch.tensor([x], device=DEVICE), max_new_tokens=20)[0].tolist() for x in sources]
    assert translate.translate(model, sources, 20) == alone and len(set(alone[2])) > 4


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(("offsets", "use_cache"), [(True, True), (True, False), (False, False)])
def test_packed_sequences_equal_those_alone(calls, name, offsets, use_cache):
    (ours, eager), lengths, ids = decoders(name), [7, 1, 5], batch([13])["input_ids"]
    given = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE), "use_cache": use_cache}
    if offsets:
        borders = torch.tensor([0, 7, 8, 13], dtype=torch.int32, device=DEVICE)
        given |= {"cu_seq_lens_q": borders, "cu_seq_lens_k": borders, "max_length_q": 7, "max_length_k": 7}
    elif name == "gpt_oss":
        pytest.skip("this model does not hand its positions to the mask")
    assert_close(ours(ids, **given).logits, torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1))
    assert_linear(calls)


def test_a_users_own_mask():
    ids, seen = batch([6, 6])["input_ids"], (torch.rand(2, 1, 6, 6) > 0.5) | torch.eye(6, dtype=torch.bool)
    (ours, eager), added = decoders("llama"), seen.float().log().to(DEVICE)
    for mask in (seen.to(DEVICE), added):
        assert_close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=added).logits)


def test_a_model_that_attends_for_itself_gets_the_mask_that_it_knows():
    config = tf.BloomConfig(vocab_size=99, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.2, pad_token_id=0)
    assert_same_generation(both(tf.AutoModelForCausalLM, config), batch([5, 2], left=True))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_model_compiles_with_no_graph_break(calls, name, cached):
    (ours, eager), inputs = decoders(name), batch([9, 5], left=True)
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    cache = tf.StaticCache(config=ours.config, max_cache_len=9) if cached else None
    want, real = eager(**inputs).logits, inputs["attention_mask"] == 1
    if cached:
        ids, mask = inputs.values()
        ours(ids[:, :7], mask[:, :7], past_key_values=cache)
        for at in (7, 8):
            assert_close(compiled(ids[:, at, None], mask, past_key_values=cache).logits[:, 0], want[:, at])
    else:
        assert_close(compiled(**inputs, use_cache=False).logits[real], want[real])
    assert len(calls) == (6 if cached else 2)


def test_t5_compiles_with_no_graph_break(calls):
    (ours, eager), inputs = t5(), {**batch([9, 5]), "decoder_input_ids": batch([3, 3])["input_ids"], "use_cache": False}
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs).logits, eager(**inputs).logits)
    assert len(calls) == 6


def test_settings_reach_each_call_and_sparsity_only_self_attention(calls):
    model, _ = decoders("llama")
    model.set_attn_implementation(register("attnkit-fp8", precision="fp8", sparsity=attnkit.sparse.Predicted()))
    model.generate(**batch([5]), max_new_tokens=2)
    assert [(call["precision"], "sparsity" in call) for call in calls] == [("fp8", True)] * 2 + [("fp8", False)] * 2


def test_refusals():
    for name in ("my_flash", "org/kernel", "sdpa"):
        with pytest.raises(ValueError, match="name must be"):
            register(name)
    with pytest.raises(ValueError, match="precision"):
        register(precision="fp4")
    model, _ = both(tf.AutoModelForCausalLM, tf.LlamaConfig(**GROUPED, attention_dropout=0.1))
    with pytest.raises(ValueError, match=r"dropout must be 0; got 0.1. Did you call model.eval\(\)"):
        model.train()(**batch([3]))
