"""Autograd, torch.compile, autocast and torch's global precision settings."""

import pytest
import torch
from harness import Runner, assert_right
from oracle import reference

import attnkit


def compiled(run, function, **settings):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, backend="aot_eager" if run.device == "cpu" else "inductor", **settings
    )


@pytest.mark.parametrize("name", ["q", "v", "bias", "sinks"])
def test_backward_raises(run, name):
    arguments = dict(zip("qkv", run.dense(5, 7), strict=True)) | {"bias": run.randn(5, 7), "sinks": run.randn(1)}
    want = run(**arguments, window=(3, None))
    arguments[name].requires_grad_()
    out, lse = run(**arguments, window=(3, None))
    assert torch.equal(out, want[0]) and torch.equal(lse, want[1])
    for result in (out, lse, attnkit.merge([(out, lse), want])[0]):
        with pytest.raises(RuntimeError, match="forward only"):
            result.sum().backward(retain_graph=True)
    with torch.no_grad():
        assert not run(**arguments)[0].requires_grad


def test_out_with_inputs_that_require_grad(run):
    q, k, v = run.dense(5, 7)
    given = torch.empty_like(q)
    out, lse = run(q.clone().requires_grad_(), k, v, out=given)
    assert out is given
    assert_right(out.detach(), lse.detach(), q, k, v)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


def test_writing_out_spoils_a_gradient_that_needed_its_old_values(run):
    q, k, v = run.dense(5, 7)
    given = torch.ones_like(q)
    loss = (given * q.clone().requires_grad_()).sum()
    run(q, k, v, out=given)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inductor_goes_round_the_dispatcher():
    from torch._inductor.utils import run_and_get_code

    run = Runner("auto", "cuda" if torch.cuda.is_available() else "cpu", "auto")
    torch.compiler.reset()
    twice = torch.compile(lambda q, k, v: attnkit.attention(attnkit.attention(q, k, v), k, v, window=(2, 0)))
    _, (code,) = run_and_get_code(twice, *run.dense(5, 7))
    q, k, v = run.dense(5, 7)
    assert code.count("attnkit.fixed.direct(") == 2
    assert torch.equal(twice(q, k, v), run.check(run.check(q, k, v)[0], k, v, window=(2, 0))[0])


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_traced_and_exported_programs_take_new_inputs(run):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attnkit.attention(q, k, v, causal=True, backend=run.backend)

    example, new = tuple(run.dense(5, 7)), run.dense(5, 7)
    for program in (torch.jit.trace(Layer(), example), torch.export.export(Layer(), example).module()):
        assert torch.equal(program(*new), run.check(*new, causal=True)[0])


def test_inference_mode_and_autocast(run):
    q, k, v = run.dense(20, 30, dtype=torch.float16 if run.backend == "hopper" else torch.float32)
    for options in ({}, {"softcap": 5.0}):
        with torch.inference_mode(), torch.autocast(run.device, torch.bfloat16):
            result = run(q, k, v, out=torch.empty_like(q), **options)
        assert_right(*result, q, k, v, **options)


def test_float32_stays_true_when_torch_may_use_tf32(run):
    q, k, v = run.dense(100, 130, dtype=torch.float32)
    torch.set_float32_matmul_precision("medium")
    try:
        results = [run(q, k, v, **options) for options in ({}, {"softcap": 5.0})]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_right(*results[0], q, k, v)
    assert_right(*results[1], q, k, v, softcap=5.0)


def test_compile_with_every_option_and_changing_lengths(run):
    def layer(q, k, v, lens, bias, sinks, out):
        options = {"window": (9, None), "causal": True, "softcap": 4.0, "scale": 0.2, "backend": run.backend}
        options |= {"q_offset": k.shape[1] - q.shape[1], "bias": bias, "mask": bias > -2, "sinks": sinks}
        return attnkit.merge([attnkit.attention(q, k, v, kv_lens=lens, return_lse=True, out=out, **options)])

    fast = compiled(run, layer, dynamic=True)
    for i, length in enumerate((20, 33, 47)):
        q, k, v = run.dense(length - 7, length, batch=2, heads=4, kv_heads=2)
        rest = run.ints([length, 15]), run.randn(length - 7, length), run.randn(4)
        given = torch.empty_like(q)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            out, lse = fast(q, k, v, *rest, given)
        want = layer(q, k, v, *rest, None)
        assert torch.equal(out, want[0]) and torch.equal(given, want[0]) and torch.equal(lse, want[1])


def test_compile_a_packed_call_whose_inputs_require_grad(run):
    q, k, v, offsets = run.packed([5, 12], heads=2)
    fast = compiled(
        run, lambda q: attnkit.varlen_attention(q * 1, k, v, *offsets.values(), 12, 12, backend=run.backend)
    )
    out = fast(q.requires_grad_())
    torch.testing.assert_close(out.double(), reference(q, k, v, **offsets)[0], rtol=0, atol=4e-3)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("options", "error"),
    [({"dropout_p": 0.1}, TypeError), ({"causal": "no"}, TypeError), ({"backend": ""}, ValueError)],
)
def test_compile_drops_no_bad_option(options, error):
    q = torch.randn(1, 3, 1, 8)
    torch.compiler.reset()
    with pytest.raises(error, match=next(iter(options))):
        torch.compile(lambda: attnkit.attention(q, q, q, **options), backend="aot_eager")()
