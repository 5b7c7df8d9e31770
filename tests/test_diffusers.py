"""diffusers models on attnkit, against their own attention."""

import diffusion
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from harness import Runner, assert_right

import attnkit
from attnkit.integrations.diffusers import register
from attnkit.integrations.sdpa import route

DEVICE = attnkit.hardware.default_device()


@pytest.fixture(autouse=True)
def inference():
    """`set_attention_backend` also changes the process's default, which this puts back."""
    with torch.no_grad(), attention_backend("native"):
        yield


def built(make):
    model, inputs, count = make()
    model, inputs = model.to(DEVICE), {name: x.to(DEVICE) for name, x in inputs.items()}
    return model, inputs, model(**inputs).sample, count


@pytest.mark.parametrize("make", [diffusion.wan, diffusion.flux])
@pytest.mark.parametrize("compiled", [False, True])
def test_models_that_use_the_dispatcher(calls, make, compiled):
    model, inputs, want, count = built(make)
    model.set_attention_backend(register())
    model = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    torch.testing.assert_close(model(**inputs).sample, want, rtol=1e-4, atol=1e-4)
    assert len(calls) == count


def test_a_model_with_the_older_processors_is_routed(calls):
    model, inputs, want, count = built(diffusion.dit)
    with route():
        torch.testing.assert_close(model(**inputs).sample, want, rtol=1e-4, atol=1e-4)
    assert len(calls) == count


def test_settings_reach_each_call_and_sparsity_only_self_attention(calls):
    model, inputs, want, _ = built(diffusion.wan)
    diagonal = attnkit.sparse.Blocks(torch.eye(3, dtype=torch.bool, device=DEVICE), 16)
    with attention_backend(register("attnkit-sparse", precision="fp8", sparsity=diagonal)):
        assert not torch.allclose(model(**inputs).sample, want, atol=1e-3)
    assert [(call["precision"], "sparsity" in call) for call in calls] == [("fp8", True), ("fp8", False)] * 2


def test_the_dispatchers_conventions():
    """A mask with two axes pads keys, even if there are as many queries as sequences, and the LSE has heads last."""
    q, k, v = Runner("auto", str(DEVICE), "auto").dense(3, 7, 3, heads=4, kv_heads=2)
    padding, extra = torch.rand(3, 7, device=DEVICE) > 0.3, {"attention_kwargs": {"return_lse": True}}
    out, lse = dispatch_attention_fn(q, k, v, padding, 0.0, True, 0.3, True, backend=register(), **extra)
    assert_right(out, lse.mT, q, k, v, mask=padding[:, None, None], causal=True, q_offset=0, scale=0.3)
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        dispatch_attention_fn(q, k, v, dropout_p=0.1, backend=register())


@pytest.mark.parametrize("name", ["native", "Attnkit", ""])
def test_a_name_that_diffusers_would_misread_is_refused(name):
    with pytest.raises(ValueError, match="name must be"):
        register(name)
