"""Variants are traced once, never run stale, refuse by name, and work under graphs and compilers."""

import copy
import math
import pickle
import types

import pytest
import torch
from harness import assert_right, captured

import attnkit
from attnkit import Variant, variants
from attnkit.hardware import Hardware
from attnkit.selection import problem_of, signature

LIMIT = 2


def visible(variant, keys=8):
    """How many keys the last query sees."""
    q = torch.zeros(1, keys, 1, 4)
    return round(attnkit.attention(q, q, q, variant=variant, return_lse=True)[1][0, 0, -1].exp().item())


def below_limit(b, h, i, j):
    return j < LIMIT


def test_a_hook_is_called_once(capsys):
    variant = Variant(mask=lambda b, h, i, j: print("called") or j < 3)
    assert [visible(variant, keys) for keys in (8, 8, 9)] == [3, 3, 3]
    assert capsys.readouterr().out == "called\n"


def test_a_hook_never_runs_stale(monkeypatch):
    number, items, table, settings = 1, [0, {"n": 1}], torch.tensor([1]), types.SimpleNamespace(n=1)
    variant = Variant(mask=lambda b, h, i, j: j < number + items[1]["n"] + table[0] + settings.n + (table * 0).sum())
    cached = Variant(mask=lambda b, h, i, j: j < number + items[1]["n"] + table[h] + settings.n)

    def both():
        return {visible(variant, 20), visible(cached, 20)}

    assert both() == {4}
    number = 2
    assert both() == {5}
    items[1]["n"] = 2
    assert both() == {6}
    table += 1
    assert both() == {7}
    table = torch.tensor([3, 0])
    assert both() == {8}
    settings.n = 2
    assert both() == {9}
    table.data = torch.tensor([4], dtype=torch.int32)
    assert both() == {10}

    outer = Variant(mask=lambda *where: below_limit(*where))
    assert visible(outer) == 2
    monkeypatch.setitem(globals(), "LIMIT", 5)
    assert visible(outer) == 5
    monkeypatch.setattr(below_limit, "__code__", (lambda b, h, i, j: j >= LIMIT).__code__)
    assert visible(outer) == 3


def test_a_module_can_be_a_hook(run):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Embedding(5, 2)

        def forward(self, s, b, h, i, j):
            return s + self.bias((i - j) % 5)[h]

    gate, (q, k, v) = Gate().to(run.device), run.dense(9, 20, heads=2)
    variant = Variant(score=gate)
    with torch.no_grad():
        run.check(q, k, v, variant=variant)
        gate.bias.weight = torch.nn.Parameter(gate.bias.weight * -3)
        run.check(q, k, v, variant=variant)
    with pytest.raises(RuntimeError, match="forward only"):
        run(q, k, v, variant=variant)[0].sum().backward()


def test_an_edited_hook_gets_its_own_kernel(run):
    q, k, v = run.dense(20, 40)
    for score in (lambda s, b, h, i, j: s + j % 2, lambda s, b, h, i, j: s - j % 2, lambda s, b, h, i, j: s - j % 3):
        run.check(q, k, v, variant=Variant(score=score))


@pytest.mark.parametrize("family", ["hopper", "portable"])
def test_new_values_lengths_and_lambdas_compile_nothing(monkeypatch, family):
    pytest.importorskip("triton")
    if family == "hopper" and not torch.cuda.is_available():
        pytest.skip("Gluon does not import under the interpreter's flag")
    monkeypatch.setattr("attnkit.kernels.launch.Launch.fits", lambda self: True)
    program = pytest.importorskip(f"attnkit.kernels.{family}.kernel").program

    def kernels(length, cap, sinks):
        q = torch.empty(8, length, 8, 128, dtype=torch.bfloat16)
        variant = variants.alibi(torch.rand(8)) & variants.documents(torch.randint(9, (length,)))
        variant &= variants.sliding_window(length // 2, sinks) & Variant(score=lambda s, *_: s.clamp(max=cap))
        built = program(
            problem_of(signature({"q": q, "k": q, "v": q, "variant": variant})[0]), Hardware("cuda", 90, 132, 227 << 10)
        )
        return {launch.identity for launch in built.launches + built.spares}

    assert all(kernels(1000, 30.0, 4) == kernels(1000 + 379 * n, 12.5 * 2**n, 4 + n) for n in range(20))


def branches(b, h, i, j):
    return i > j if h == 0 else i < j


@pytest.mark.parametrize(
    ("hooks", "options", "error", "message"),
    [
        ({"score": lambda s, *_: torch.lgamma(s)}, {}, TypeError, "uses lgamma, which attnkit cannot lower"),
        ({"query": lambda x, *_: x.cumsum(0)}, {}, TypeError, "uses cumsum"),
        ({"score": lambda s, *_: s.add_(1)}, {}, TypeError, "add_.*nothing in place"),
        ({"score": lambda s, *_: s.round(decimals=1)}, {}, TypeError, "cannot use round in this way.*decimals"),
        ({"score": lambda s, *_: math.tanh(s)}, {}, TypeError, "Python value"),
        ({"mask": branches}, {}, TypeError, "torch.where"),
        ({"mask": lambda b, h, i, j: i - j}, {}, TypeError, "must return a boolean"),
        ({"score": lambda *_: None}, {}, TypeError, "score hook must return"),
        ({"key": lambda x, *_: x[:4]}, {}, ValueError, r"shape that it got, \[8\]"),
        ({"state": lambda m, *_: m}, {}, TypeError, "pair"),
        ({"score": lambda s, b, h: s}, {}, TypeError, "positional argument"),
        ({"score": 3}, {}, TypeError, "score must be a function"),
        ({"softmax": False}, {"return_lse": True}, ValueError, "return_lse needs a softmax"),
        ({"softmax": False}, {"sinks": torch.zeros(2)}, ValueError, "sinks needs a softmax"),
        ({"softmax": False, "state": lambda m, d, *_: (m, d)}, {}, ValueError, "softmax=False"),
        ({"softmax": False, "output": lambda o, b, h, i, lse: o * lse}, {}, ValueError, "there is none"),
        ({"mask": lambda b, h, i, j: i > 0}, {"kv_lens": torch.tensor([3])}, ValueError, "ambiguous"),
        ({"mask": lambda b, h, i, j: i > 0}, {"q_offset": 1 << 40}, ValueError, "takes q_pos from"),
    ],
)
def test_refusals(hooks, options, error, message):
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(error, match=message):
        attnkit.attention(q, q, q, variant=Variant(**hooks), **options)


def test_a_function_is_no_variant_and_a_table_must_be_on_the_device():
    q, table = torch.randn(1, 4, 2, 8), torch.ones(2, device="meta")
    with pytest.raises(TypeError, match=r"Variant\(score="):
        attnkit.attention(q, q, q, variant=below_limit)
    with pytest.raises(ValueError, match="is on meta but q is on cpu"):
        attnkit.attention(q, q, q, variant=variants.alibi(table))


def test_a_length_past_a_table_is_bad_metadata():
    q, offsets, variant = torch.randn(9, 1, 8), torch.tensor([0, 3, 9]), variants.documents(torch.zeros(5))
    with pytest.raises(ValueError, match="variant"):
        attnkit.varlen_attention(q, q, q, offsets, offsets, variant=variant)


def test_a_variant_that_has_run_can_be_copied():
    variant = Variant(mask=below_limit)
    assert visible(variant) == visible(copy.deepcopy(variant)) == visible(pickle.loads(pickle.dumps(variant))) == 2


def every_hook(table, ids, frequencies, gain):
    ending = Variant(
        state=lambda m, d, b, h, i: (m, d + torch.exp(table[0, h] - m)), output=lambda o, b, h, i, lse: o * gain
    )
    return variants.t5_bias(table) & variants.documents(ids) & variants.rope(frequencies) & ending


def captures(run, length):
    ids = (torch.rand(length) < 4 / length).cumsum(0).to(run.device)
    return run.randn(32, 2, dtype=torch.float32), ids, torch.rand(8, device=run.device)


def test_compile_with_new_tables_and_lengths(run):
    def layer(q, k, v, *tables):
        return attnkit.attention(q, k, v, variant=every_hook(*tables, 0.5), return_lse=True, backend=run.backend)

    torch.compiler.reset()
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager" if run.device == "cpu" else "inductor")
    for i, length in enumerate((20, 33, 47)):
        (q, k, v), tables = run.dense(length, length, heads=2), captures(run, length)
        with torch.compiler.set_stance("fail_on_recompile" if i == 2 else "default"):
            assert_right(*fast(q, k, v, *tables), q, k, v, variant=every_hook(*tables, 0.5))


def test_compile_notices_what_a_hook_captures():
    q, table, gain = torch.randn(1, 6, 2, 8), torch.randn(2, 6), 2.0
    variant = Variant(score=lambda s, b, h, i, j: s * gain + table[h, j])
    torch.compiler.reset()
    fast = torch.compile(lambda q: attnkit.attention(q, q, q, variant=variant), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        assert torch.equal(fast(q), attnkit.attention(q, q, q, variant=variant))
        table, gain = torch.randn(2, 6), gain + 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["trace", "export", "strict export"])
def test_traced_and_exported_programs_take_new_tables(how):
    class Layer(torch.nn.Module):
        def forward(self, q, slopes):
            return attnkit.attention(q, q, q, variant=variants.alibi(slopes) & variants.chunked(4))

    example, new = ((torch.randn(1, 9, 2, 8), torch.rand(2)) for _ in range(2))
    if how == "trace":
        program = torch.jit.trace(Layer(), example)
    else:
        program = torch.export.export(Layer(), example, strict=how != "export").module()
    assert torch.equal(program(*new), Layer()(*new))


def test_a_tape_is_one_line_and_an_exported_one_may_have_several():
    class Layer(torch.nn.Module):
        def forward(self, q):
            return attnkit.attention(q, q, q, variant=variants.chunked(4))

    q = torch.randn(1, 9, 2, 8)
    program = torch.export.export(Layer(), (q,)).module()
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.attnkit.attention.default)
    assert "\n" not in node.format_node()
    node.args = tuple(x.replace(" ", "\n") if isinstance(x, str) else x for x in node.args)
    program.recompile()
    assert "\n" in node.format_node() and torch.equal(program(q), Layer()(q))


def test_a_graph_replays_with_new_tables_and_never_waits(kernel):
    (q, k, v), tables = kernel.dense(700, 700, heads=2), captures(kernel, 700)
    variant = every_hook(*tables, 0.5)
    replay = captured(lambda: kernel(q, k, v, variant=variant))
    for table, new in zip(tables, captures(kernel, 700), strict=True):
        table.copy_(new)
    assert_right(*replay(), q, k, v, variant=variant)
