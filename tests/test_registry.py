"""Naming back ends: missing libraries, third parties', `use_backend` and `select_backend`."""

import enum
import functools
import math
import sys
import threading
from pathlib import Path

import pytest
import torch
from harness import Runner, assert_near, assert_right
from stand_ins import kernel

import attnkit
from attnkit import selection, variants
from attnkit.backend import BACKENDS
from attnkit.cli import main

pytestmark = pytest.mark.usefixtures("own_registry")

NAMES = (
    *("aiter", "fa", "fa3", "flashinfer", "torch", "sage_auto", "sage_fp16", "sage_fp16_triton", "sage_fp8"),
    *("sage_fp8_sm90", "sparse_sage", "fa4", "cudnn", "xformers", "hpu"),
)
CPU = Runner("torch", "cpu", "torch", torch.float32)


def theirs(q, k, v, softmax_scale=None, causal=False, **swallowed):
    return kernel.dense(q, k, v, scale=softmax_scale, left=None, right=0 if causal else None)


def hide(monkeypatch, *modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)


def test_every_name_is_listed_installed_or_not():
    listed = attnkit.backends()
    assert listed.keys() == {"hopper", "triton", *NAMES}
    assert all(facts["available"] == (facts["reason"] is None) for facts in listed.values())
    assert torch.float32 not in listed["hopper"]["dtypes"] and "sinks" in listed["hopper"]["options"]
    assert listed["torch"]["available"] and "paged" not in listed["cudnn"]["layouts"]
    assert {name for name, facts in listed.items() if not facts["ran_on"]} == {"aiter", "fa4", "hpu"}


def test_the_manual_has_the_table_that_they_declare(capsys):
    main(["info", "--markdown"])
    assert capsys.readouterr().out in (Path(__file__).parent.parent / "docs/backends.md").read_text()


def test_a_missing_library_gives_its_install_command(monkeypatch):
    hide(monkeypatch, "flash_attn_interface", "fa3_fwd_interface")
    for call in (lambda: attnkit.attention(*CPU.dense(2, 2), backend="fa3"), lambda: attnkit.select_backend("fa3")):
        with pytest.raises(ImportError, match="is not installed: pip install fa3-fwd") as error:
            call()
        assert isinstance(error.value, ValueError)


@pytest.mark.parametrize(
    ("code", "reason"),
    [("raise OSError('undefined symbol: c10')", "OSError: undefined symbol: c10"), ("import libnone", "'libnone'")],
)
def test_a_broken_import_keeps_its_reason(monkeypatch, tmp_path, code, reason):
    (tmp_path / "flashinfer.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer", raising=False)
    for _ in range(2):
        with pytest.raises(ImportError, match=f"flashinfer is installed but does not import .*{reason}"):
            attnkit.attention(*CPU.dense(2, 2), backend="flashinfer")
    assert reason in attnkit.backends()["flashinfer"]["reason"]
    CPU.check(*CPU.dense(2, 2), backend="auto")


def test_an_unknown_name_lists_the_choices():
    for call in (attnkit.select_backend, attnkit.use_backend):
        with pytest.raises(ValueError, match=r"one of 'auto', 'hopper', .*'sparse_sage'; got 'flash'"):
            call("flash")


def test_auto_imports_no_library(monkeypatch):
    monkeypatch.setattr("attnkit.backend.outside.libraries.Library.load", None)
    assert attnkit.explain(*CPU.dense(2, 2)).rejected["flashinfer"] == "runs only when it is named"


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "result",
    [
        lambda out, lse: (out, lse),
        lambda out, lse: (out, lse[..., None], None),
        lambda out, lse: [out.mT.contiguous().mT, torch.nn.functional.pad(lse, (0, 5), value=math.nan)],
    ],
    ids=["pair", "triple", "padded"],
)
def test_a_registered_function_keeps_the_contract(result, batch):
    attnkit.register_backend(
        "mine", lambda q, k, v, softmax_scale, causal: result(*theirs(q, k, v, softmax_scale, causal))
    )
    run = Runner("mine", "cpu", "mine", torch.float32)
    assert run.check(*run.dense(9, 5, batch=batch, heads=2, dim=3), causal=True, scale=0.3)[1] is not None
    assert attnkit.explain(*run.dense(9, 5)).backend == "torch" and attnkit.backends()["mine"]["available"]


def test_it_is_trusted_only_with_the_keywords_that_it_names():
    attnkit.register_backend("mine", theirs)
    attnkit.register_backend("bare", attnkit.External(lambda q, k, v, **_: theirs(q, k, v)[0], lse=False))
    q, k, v = CPU.dense(9, 9)
    assert_right(attnkit.attention(q, k, v, backend="bare"), None, q, k, v, return_lse=False)
    for backend, options, reason in (
        ("mine", {"softcap": 3.0}, "has no softcap"),
        ("mine", {"window": (2, 0)}, "has no window"),
        ("bare", {"scale": 1.0}, "does not name softmax_scale"),
        ("bare", {"return_lse": True}, "gives no LSE"),
    ):
        with pytest.raises(ValueError, match=reason):
            attnkit.attention(q, k, v, backend=backend, **options)


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda out, lse: out, "an LSE of shape"), (lambda out, lse: (out.transpose(1, 2), lse), "tensor of shape")],
)
def test_a_wrong_result_is_an_error(result, message):
    attnkit.register_backend("mine", lambda q, k, v: result(*theirs(q, k, v)))
    with pytest.raises(ValueError, match=f"backend='mine' must return .*{message}"):
        attnkit.attention(*CPU.dense(9, 9), backend="mine", return_lse=True)


def test_a_registered_packed_function():
    def packed(q, k, v, cu_q, cu_k, max_q, max_k, causal):
        return kernel.ragged(q, k, v, cu_q, cu_k, longest=max_q, scale=None, left=None, right=0 if causal else None)

    attnkit.register_backend("mine", attnkit.External(theirs, packed))
    run = Runner("mine", str(attnkit.hardware.default_device()), "mine")
    q, k, v, offsets = run.packed([9, 0, 5], [4, 2, 7], tail=3)
    run.check(q, k, v, **offsets, causal=True)


def test_bad_registrations_change_nothing():
    names = list(BACKENDS)
    for name, backend, error in (("fa", theirs, ValueError), ("auto", theirs, ValueError), ("x", 3, TypeError)):
        with pytest.raises(error):
            attnkit.register_backend(name, backend)
    assert list(BACKENDS) == names


def test_entry_points(monkeypatch, tmp_path):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    points = f"[attnkit.backends]\nplugged = {__name__}:theirs\nbroken = nowhere:attend\n"
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    q, k, v = CPU.dense(9, 9)
    assert_right(*attnkit.select_backend("plugged")(q, k, v, causal=True), q, k, v, causal=True)
    assert "nowhere:attend does not load (ModuleNotFoundError" in attnkit.backends()["broken"]["reason"]
    with pytest.raises(ImportError, match="does not load"):
        attnkit.attention(q, k, v, backend="broken")


def test_use_backend_nests_and_belongs_to_its_thread():
    attnkit.register_backend("mine", theirs)
    inputs, seen, barrier = CPU.dense(2, 2), {}, threading.Barrier(3, timeout=60)

    def look(name):
        with attnkit.use_backend(name):
            barrier.wait()
            seen[name] = attnkit.explain(*inputs).backend
            barrier.wait()

    threads = [threading.Thread(target=look, args=(name,)) for name in ("mine", "hopper")]
    for thread in threads:
        thread.start()
    look("auto")
    for thread in threads:
        thread.join()
    assert seen == {"mine": "mine", "hopper": None, "auto": "torch"}
    with attnkit.use_backend("mine"):
        with pytest.raises(ValueError, match="needs a Hopper GPU"), attnkit.use_backend("hopper"):
            attnkit.attention(*inputs)
        assert [attnkit.explain(*inputs, backend=x).backend for x in (None, "auto", "torch")] == [
            "mine",
            "mine",
            "torch",
        ]
    assert attnkit.explain(*inputs).backend == "torch"


def test_a_registered_function_may_call_attnkit():
    attnkit.register_backend("mine", attnkit.External(lambda q, k, v: -attnkit.attention(q, k, v), lse=False))
    inputs = CPU.dense(5, 5)
    with attnkit.use_backend("mine"):
        out = attnkit.attention(*inputs)
    assert torch.equal(out, -attnkit.attention(*inputs))


def test_a_compiled_call_follows_the_block_that_it_runs_in():
    attnkit.register_backend("negative", lambda q, k, v: theirs(q, k, -v))
    torch.compiler.reset()
    call, inputs = torch.compile(attnkit.attention, fullgraph=True, backend="aot_eager"), CPU.dense(5, 5)
    want = call(*inputs)
    with attnkit.use_backend("negative"):
        torch.testing.assert_close(call(*inputs), -want)
    assert torch.equal(call(*inputs), want)


@pytest.mark.parametrize("name", ["torch", "auto", enum.Enum("AttnType", {"TORCH": "torch"}).TORCH], ids=str)
def test_select_backend_takes_flash_attentions_keywords(name):
    (q, k, v), slopes = CPU.dense(5, 9, batch=2, heads=4, kv_heads=2), variants.alibi_slopes(4)
    attend = attnkit.select_backend(name)
    options = {"causal": True, "softcap": 2.0}
    got = attend(
        q,
        k,
        v,
        dropout_p=0.0,
        softmax_scale=0.3,
        window_size=(3, -1),
        alibi_slopes=slopes,
        return_softmax=False,
        **options,
    )
    assert_right(*got, q, k, v, scale=0.3, window=(3, 0), variant=variants.alibi(slopes), **options)
    with pytest.raises(ValueError, match="dropout_p must be 0"):
        attend(q, k, v, dropout_p=0.1)


def test_a_selected_back_end_compiles():
    torch.compiler.reset()
    (q, k, v), slopes = CPU.dense(5, 9, heads=4), variants.alibi_slopes(4)
    attend = torch.compile(attnkit.select_backend("torch"), fullgraph=True, backend="aot_eager")
    assert_right(*attend(q, k, v, alibi_slopes=slopes), q, k, v, variant=variants.alibi(slopes))


@pytest.mark.parametrize("backend", ["auto", "fa3"])
def test_a_compiled_call_carries_its_hint_only_to_a_library(stand_in, backend):
    torch.compiler.reset()
    (q, k, v, offsets), graphs = stand_in("fa3").packed([77, 3]), []
    call = torch.compile(
        attnkit.varlen_attention, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_right(*call(q, k, v, **offsets, max_seqlen_q=77, backend=backend, return_lse=True), q, k, v, **offsets)
    assert (", 77)" in graphs[0].code) == (backend == "fa3")


def test_a_ring_loop_on_each_library(library):
    q, k, v = library.dense(32, 64, batch=2, heads=4)
    attend = attnkit.select_backend(library.backend)
    parts = [attend(q, k[:, at : at + 32], v[:, at : at + 32], causal=at > 0) for at in (0, 32)]
    check = functools.partial(assert_near, precision="fp8") if library.lossy else assert_right
    check(*attnkit.merge(parts), q, k, v, causal=True)


def test_processors(monkeypatch):
    class Tuned(torch.nn.Module):
        def forward(self, q, k, v, mask=None, is_causal=False, scale=None, tensor_layout="HND"):
            assert tensor_layout == "NHD" and q.shape == k.shape
            return theirs(q, k, v, scale)[0]

    monkeypatch.setattr(type(BACKENDS["sparse_sage"]), "wrong_device", lambda self, device: None)
    (q, k, v), tuned = CPU.dense(128, 128, heads=2, kv_heads=1, dtype=torch.float16), Tuned()
    out, lse = attnkit.select_backend("sparse_sage", tuned)(q.requires_grad_(), k, v, softmax_scale=0.2)
    assert lse is None
    assert_right(out.detach(), None, q.detach(), k, v, scale=0.2, return_lse=False)
    with attnkit.use_backend("sparse_sage", tuned), torch.no_grad():
        assert torch.equal(attnkit.attention(q, k, v, scale=0.2), out)
        assert_right(*attnkit.select_backend("ours", theirs)(q, k, v, causal=True), q, k, v, causal=True)
        misses = selection.plan.cache_info().misses
        attnkit.select_backend("ours", theirs)(q, k, v, causal=True)
        assert selection.plan.cache_info().misses == misses and "ours" not in BACKENDS
    for options in ({"causal": True}, {"softcap": 3.0}, {"window_size": (5, 5)}, {"alibi_slopes": torch.ones(2)}):
        with pytest.raises(ValueError, match="backend='sparse_sage' cannot run this call: has no"):
            attnkit.select_backend("sparse_sage", tuned)(q, k, v, **options)
    with pytest.raises(ValueError, match="takes no attn_processor"):
        attnkit.select_backend("torch", tuned)
