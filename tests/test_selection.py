import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_right
from stand_ins import put_in_place

import attnkit
from attnkit import selection
from attnkit.checks import describe
from attnkit.hardware import Hardware
from attnkit.problem import Spec

H100, A100 = Hardware("cuda", 90, 132, 227 << 10), Hardware("cuda", 80, 108, 163 << 10)
B200, MI300 = Hardware("cuda", 100, 148, 227 << 10), Hardware("hip", "gfx942", 304, 64 << 10, 64)
PADDED_ROWS = Spec((401, 401), (416, 1), torch.bfloat16, torch.device("cuda", 0), True)
ADAPTER = "attnkit.backend.outside.adapter"
SOURCE = str(Path(attnkit.__file__).parent.parent)


def choice(monkeypatch, card, q, k=None, dtype=torch.bfloat16, sequences=None, aligned=True, **options):
    for module in ("attnkit.hardware", "attnkit.backend.hopper", "attnkit.backend.triton", ADAPTER):
        monkeypatch.setattr(sys.modules[module], "hardware", lambda device: card)
    for module in (ADAPTER, "attnkit.backend.outside.fa3", "attnkit.backend.outside.fa4"):
        monkeypatch.setattr(sys.modules[module], "capability", lambda device: getattr(card, "arch", 70))
    device = torch.device("cuda", 0)
    if sequences:
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], Spec.new((sequences + 1,), torch.int32, device))
    k = k if isinstance(k, Spec) else Spec.new(k or q, dtype, device)
    q = Spec.new(q, dtype, device)._replace(aligned=aligned)
    return selection.choose(describe({"q": q, "k": k, "v": k, **options}))


@pytest.mark.parametrize(
    ("card", "call", "backend", "why_not_hopper"),
    [
        (H100, {"q": (2, 4096, 8, 128)}, "hopper", None),
        (H100, {"q": (65536, 8, 128), "sequences": 32}, "hopper", None),
        (H100, {"q": (65536, 8, 64), "sequences": 2048}, "triton", "128-row tile empty"),
        (H100, {"q": (4, 1, 8, 128), "k": (4, 4096, 8, 128)}, "triton", "128-row tile empty"),
        (H100, {"q": (1, 128, 8, 128), "k": (1, 32768, 8, 128)}, "triton", "does not split keys"),
        (H100, {"q": (1, 512, 8, 64)}, "triton", "most of the GPU idle"),
        (H100, {"q": (3, 401, 12, 64)}, "triton", "too small to repay"),
        (H100, {"q": (3, 401, 12, 64), "bias": PADDED_ROWS}, "hopper", None),
        (H100, {"q": (2, 4096, 8, 128), "dtype": torch.float32}, "triton", "q is torch.float32"),
        (H100, {"q": (2, 4096, 8, 512)}, "triton", "head dims up to 256"),
        (H100, {"q": (2, 4096, 8, 36)}, "triton", "multiple of 8"),
        (H100, {"q": (2, 4096, 8, 128), "aligned": False}, "triton", "start on 16 bytes"),
        (H100, {"q": (2, 4096, 8, 128), "backend": "torch"}, "torch", "backend='torch' was asked for"),
        (H100, {"q": (1, 2**30, 1, 8)}, None, "up to 2**30"),
        (A100, {"q": (2, 4096, 8, 512)}, "triton", "has arch 80"),
        (A100, {"q": (2, 4096, 8, 128), "backend": "hopper"}, None, "has arch 80"),
        ("Triton does not import", {"q": (2, 4096, 8, 128)}, "torch", "Triton does not import"),
    ],
)
def test_choices_on_cards_that_are_not_here(monkeypatch, card, call, backend, why_not_hopper):
    explanation = choice(monkeypatch, card, **call)
    assert explanation.backend == backend
    assert explanation.rejected.keys() == attnkit.backends().keys() - {backend}
    assert why_not_hopper is None or why_not_hopper in explanation.rejected["hopper"]


@pytest.mark.parametrize(
    ("card", "dtypes", "backend"),
    [
        (H100, (torch.bfloat16, torch.bfloat16), "hopper"),
        (H100, (torch.float16, torch.float8_e4m3fn), "hopper"),
        (H100, (torch.float32, torch.float32), "triton"),
        (H100, (torch.float32, torch.float8_e4m3fn), "torch"),
        (A100, (torch.bfloat16, torch.float8_e4m3fn), "triton"),
    ],
)
def test_choices_for_a_paged_call(monkeypatch, card, dtypes, backend):
    device = torch.device("cuda", 0)
    pages, table = Spec.new((9, 16, 1, 576), dtypes[1], device), Spec.new((4, 2), torch.int32, device)
    paged = {"v": pages, "page_table": table, "kv_lens": table.arranged(0), "aliased": False}
    assert choice(monkeypatch, card, (4, 16, 576), pages, dtypes[0], **paged).backend == backend


@pytest.mark.parametrize(("tokens", "backend"), [(256, "triton"), (512, "hopper")])
def test_a_small_paged_step_has_no_kernel_for_long_prefill(monkeypatch, tokens, backend):
    device = torch.device("cuda", 0)
    pages, table = Spec.new((9, 16, 8, 128), torch.bfloat16, device), Spec.new((4, 2), torch.int32, device)
    paged = {"v": pages, "page_table": table, "kv_lens": table.arranged(0), "aliased": False}
    offsets = Spec.new((5,), torch.int32, device)
    assert choice(monkeypatch, H100, (tokens, 32, 128), pages, cu_seqlens_q=offsets, **paged).backend == backend


LONG = (2, 8192, 8, 128)


@pytest.mark.parametrize(
    ("card", "installed", "call", "backend"),
    [
        (H100, ["fa3", "fa4"], {"q": LONG}, "hopper"),
        (H100, ["fa3", "fa4"], {"q": (1, 1, 8, 128), "k": (1, 4096, 8, 128)}, "triton"),
        (A100, [], {"q": LONG, "causal": True}, "fa"),
        (A100, ["sage", "flashinfer"], {"q": LONG}, "fa"),
        (A100, [], {"q": LONG, "softcap": 30.0}, "triton"),
        (A100, ["flash-attn"], {"q": LONG, "softcap": 30.0}, "fa"),
        (A100, ["sage"], {"q": LONG, "precision": "int8"}, "triton"),
        (A100, [], {"q": LONG, "aligned": False}, "triton"),
        (A100, [], {"q": (65536, 8, 128), "sequences": 32}, "triton"),
        (A100, [], {"q": (65536, 8, 128), "sequences": 32, "longest": 4096}, "fa"),
        (A100, ["fa3"], {"q": (65536, 8, 128), "sequences": 32}, "fa3"),
        (B200, ["fa3", "fa4"], {"q": LONG}, "fa4"),
        (MI300, ["aiter"], {"q": LONG}, "aiter"),
        (MI300, [], {"q": LONG}, "triton"),
    ],
)
def test_off_hopper_a_vendors_kernel_comes_first(monkeypatch, card, installed, call, backend):
    for module in ("flash_attn_interface", "fa3_fwd_interface", "flash_attn", "aiter"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in installed:
        put_in_place(monkeypatch, name)
    monkeypatch.setattr(torch.version, "hip", "7.0" if card is MI300 else None)
    assert choice(monkeypatch, card, **call).backend == backend


def test_explain_takes_each_entry_points_arguments():
    q, offsets = torch.randn(3, 2, 8), torch.tensor([0, 3])
    cache = attnkit.PagedKVCache.allocate(2, 4, 2, 8, dtype=torch.float32)
    table, lens = torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, dtype=torch.int32)
    assert attnkit.explain(q, q, q, offsets, offsets, 3, 3).backend == "torch"
    assert attnkit.explain(q, cache, table, lens) == attnkit.explain(q, cache, page_table=table, kv_lens=lens)
    with pytest.raises(TypeError, match="unknown option 'is_causal'"):
        attnkit.explain(q, cache, table, lens, is_causal=True)
    with pytest.raises(TypeError, match=r"page_table must be a torch\.Tensor"):
        attnkit.explain(q, cache)


def test_a_key_padding_mask_stays_on_the_fast_path(monkeypatch):
    mask = Spec.new((2, 1, 1, 4096), torch.bool, torch.device("cuda", 0))
    assert choice(monkeypatch, H100, (2, 4096, 8, 128), mask=mask).backend == "hopper"


@pytest.mark.parametrize("batch", [1, 2])
def test_auto_on_the_cpu(batch):
    q, k, v = torch.randn(3, batch, 9, 2, 16)
    assert_right(*attnkit.attention(q, k, v, return_lse=True), q, k, v)
    text = str(attnkit.explain(q, k, v))
    assert text.startswith("backend: torch\n  not hopper: needs a Hopper GPU") and "not triton" in text


def test_a_plan_is_kept_but_never_used_for_another_call():
    q = torch.randn(1, 6, 2, 8)
    attnkit.attention(q, q, q, window=[2, 0])
    misses = selection.plan.cache_info().misses
    attnkit.attention(q + 1, q, q, window=(2, 0))
    assert selection.plan.cache_info().misses == misses
    strided = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert_right(*attnkit.attention(strided, q, q, window=(2, 0), return_lse=True), q, q, q, window=(2, 0))
    assert selection.plan.cache_info().misses == misses + 1


def python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": SOURCE}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_it_runs_without_triton():
    printed = python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, attnkit\n"
        "x = torch.ones(1, 4, 2, 8, device=attnkit.hardware.default_device())\n"
        "print(attnkit.merge([attnkit.attention(x, x, x, softcap=3.0, return_lse=True)])[0].mean().item())\n"
        "print(attnkit.backends()['triton']['reason'])"
    )
    assert printed.startswith("1.0\nTriton does not import")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("extra", ["", "softcap=30.0"])
def test_a_long_window_on_the_cpu_takes_little_memory(extra):
    printed = python(
        "import resource, torch, attnkit\n"
        "q, k, v = torch.randn(3, 1, 32768, 8, 64)\n"
        "before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        f"attnkit.attention(q, k, v, causal=True, window=(1024, 0), sinks=torch.zeros(8), {extra})\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)"
    )
    assert int(printed) * 1024 < 0.4e9
