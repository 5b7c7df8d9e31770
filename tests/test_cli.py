import hashlib
import json
import re
from dataclasses import replace

import pytest
import torch

from attnkit import cli
from attnkit.bench.hooked import HOOKED
from attnkit.bench.lossy import Lossy
from attnkit.bench.measure import measure, measure_any, measure_step
from attnkit.bench.models import Model
from attnkit.bench.peers import sdpa
from attnkit.bench.serving import Step
from attnkit.bench.spread import Spread
from attnkit.bench.sweep.sample import SWEEPS
from attnkit.bench.timing import Method
from attnkit.bench.workloads import SHAPES, Workload
from attnkit.hardware import default_device

QUICK = ["--rounds", "1", "--burst-ms", "1"]
CPU = torch.device("cpu")


def test_info(capsys):
    cli.main(["info"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in (f"torch: {torch.__version__}", "hopper", "triton", "available"))


def test_demo(capsys):
    cli.main(["demo"])
    printed = capsys.readouterr().out
    assert re.search("back end: (hopper|triton|torch)", printed) and "SDPA, a sequence at a time" in printed
    assert float(re.search(r"against float64: (\S+)", printed)[1]) < 4e-3


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--seq 96 --heads 4 --kv-heads 2 --dim 64 --causal", "1 x 96 x 4:2 x 64 bf16 causal"),
        ("--seq 96 --q-len 5 --batch 2 --heads 2 --causal --eager", "2 x 5q/96 x 2 x 128 bf16 causal"),
        ("--seq 40 --shortest 3 --batch 6 --heads 2 --v-dim 32 --dtype float32", "6 x 3..40 x 2 x 128/32 f32"),
    ],
)
def test_bench_a_shape_of_your_own(tmp_path, capsys, flags, name):
    eager = ["--eager"] * ("float32" in flags)
    cli.main(["bench", *flags.split(), *QUICK, *eager, "--output", str(tmp_path / "new")])
    assert name in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "new" / "bench.json").read_text())["results"]
    assert row["name"] == name and row["errors"]["attnkit"] < 4e-3
    assert row["speedup"] == row["microseconds"][row["best_peer"]] / row["microseconds"]["attnkit"]
    assert (tmp_path / "new" / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("q_len", [1, 5])
def test_bench_a_paged_step(tmp_path, q_len):
    flags = f"--seq 3000 --q-len {q_len} --batch 3 --page-size 16 --heads 8 --kv-heads 4 --output {tmp_path}"
    cli.main(["bench", *flags.split(), *QUICK])
    (row,) = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert row["microseconds"].keys() >= {"attnkit", "attnkit planned"} and max(row["errors"].values()) < 4e-3
    assert not str(row["best_peer"]).startswith("attnkit")


def test_bench_planning():
    result = measure_step(Step(((2, 1, 300),), planning=True), default_device(), Method(rounds=1, burst_ms=1))
    assert result.microseconds.keys() >= {"attnkit", "attnkit in a graph"}


@pytest.mark.parametrize(
    "hooked", {x.name: x for suite in HOOKED.values() for x in suite}.values(), ids=lambda x: x.name
)
def test_bench_each_variant(hooked):
    """Shrunk, and without FlexAttention, which takes long to compile."""
    base = Step(((2, 1, 300),)) if isinstance(hooked.base, Step) else Workload(1, 256, 2, 64, hooked.base.causal)
    hooked = replace(hooked, base=base, peers=tuple({"sdpa"} & set(hooked.peers)))
    result = measure_any(hooked, default_device(), Method(rounds=1, burst_ms=1), "auto")
    assert len(result.microseconds) == 2 and max(result.errors.values()) < 8e-3 and hooked.flops() > 0


@pytest.mark.parametrize("settings", [("fp8",), ("exact", 0.5), ("int8", 0.5, True)], ids=str)
def test_bench_lossy_options(settings):
    lossy = Lossy(Workload(1, 1024, 2, 64), *settings)
    result = measure_any(lossy, default_device(), Method(rounds=1, burst_ms=1), "auto")
    assert len(result.microseconds) >= 3 and result.errors["attnkit"] < 4e-3 and result.speedup > 0


def test_bench_a_named_suite(tmp_path):
    cli.main(["bench", "small", *QUICK, "--output", str(tmp_path)])
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [row["name"] for row in rows] == [str(workload) for workload in SHAPES["small"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nope", "unknown suite 'nope'; the suites are long"),
        ("--heads 4", "needs --seq"),
        ("small --seq 8", "no suite's name"),
        ("--seq 8 --page-size 4 --shortest 2", "--page-size goes with"),
        ("--seq 0", "positive whole number"),
        ("--seq 8 --shortest 9", "at most --seq"),
        ("--seq 8 --heads 3 --kv-heads 2", "multiple of k's"),
        ("--seq 8 --backend nope", "backend must be one of"),
    ],
)
def test_bench_refuses(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        cli.main(["bench", *flags.split(), "--output", str(tmp_path)])
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_a_peer_that_is_wrong_or_broken_is_not_timed():
    def one_wrong_row(x):
        out = sdpa(x)().clone()
        out[-1, -1, -1] *= 1.2
        return lambda: out

    def broken(x):
        raise ImportError("no such library")

    rivals = {"right": sdpa, "wrong": one_wrong_row, "broken": broken}
    result = measure(Workload(2, 64, 2, 32), CPU, Method(rounds=1, burst_ms=1), rivals=rivals)
    assert list(result.microseconds) == ["attnkit", "right"]
    assert "wrong result" in result.left_out["wrong"] and "no such library" in result.left_out["broken"]


def test_flops_count_visible_pairs():
    assert Workload(2, 10, 3, 8).flops() == 4 * 2 * 100 * 3 * 8
    assert Workload(1, 10, 1, 8, causal=True, v_dim=4).flops() == 2 * 50 * 12


@pytest.mark.parametrize("causal", [False, True])
def test_one_rank_of_a_ring_is_replayed(causal):
    workload = Spread(Workload(1, 256, 4, 64, causal, kv_heads=2), ranks=4)
    result = measure_any(workload, default_device(), Method(rounds=1, burst_ms=1), "auto")
    assert result.best_peer and not result.left_out and len(result.errors) == len(result.microseconds) >= 3


TINY_T5 = {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2}
TINY_LLAMA = {"hidden_size": 288, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 9}


@pytest.mark.parametrize(
    "model",
    [
        Model("T5-large", "encode", 40, batch=3, changes=TINY_T5),
        Model("T5-large", "decode", 9, changes=TINY_T5),
        Model("SmolLM2-135M", "prefill", 9, changes=TINY_LLAMA),
        Model("SmolLM2-135M", "decode", 9, changes=TINY_LLAMA),
        Model("SmolLM2-135M", "redecode", 9, changes=TINY_LLAMA),
        Model("SmolLM2-135M", "static", 9, changes=TINY_LLAMA),
        Model("T5-large", "redecode", 9, changes=TINY_T5),
        Model("Wan-1.3B", "block", 9, precision="fp8", changes={"dim": 32, "ffn_dim": 32, "num_heads": 2}),
    ],
    ids=str,
)
@torch.no_grad()
def test_only_our_copy_of_a_model_runs_on_attnkit(calls, model):
    device = default_device()
    prepare = model.prepare(device, "auto")
    prepare(model.rival)()
    assert not calls
    result = measure_any(model, device, Method(rounds=1, burst_ms=1), "auto")
    assert calls and result.best_peer == "sdpa" and result.errors["attnkit"] < 0.03


def test_the_sweeps_sample_is_fixed():
    """Figures for another sample cannot be compared with those in the manual."""
    texts = [repr([(str(trial), trial.base) for trial in trials]) for trials in SWEEPS.values()]
    digests = [hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts]
    assert digests == ["ce11ff5597c4", "bb89be315c03", "a09d7ba9cda5"]


@pytest.mark.parametrize("interface", ["graph", "eager", "compile", "layer", "SDPA drop-in", "flash drop-in"])
def test_the_sweep_takes_its_smallest_problems_through_each_interface(interface):
    smallest = {x.kind: x for x in sorted(SWEEPS["sweep"], key=lambda x: -x.flops()) if x.interface == interface}
    for trial in sorted(smallest.values(), key=lambda x: x.flops())[:2]:
        result = measure_any(trial, default_device(), Method(rounds=1, burst_ms=0.01), "auto")
        assert result.microseconds["attnkit"] > 0 and result.errors["attnkit"] < 4e-3


def test_the_sweep_reports_each_family(tmp_path, capsys, monkeypatch):
    trials = sorted(SWEEPS["sweep-cpu"], key=lambda x: x.flops())[:4]
    monkeypatch.setitem(cli.SUITES, "sweep-cpu", trials)
    cli.main(["bench", "sweep-cpu", *QUICK, "--output", str(tmp_path)])
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "bench.json").read_text())["results"]
    assert all(x.family in printed and x.kind in printed for x in trials) and "geometric mean" in printed
    assert [row["best_peer"] for row in rows] == ["sdpa"] * 4 and (tmp_path / "bench.png").exists()
