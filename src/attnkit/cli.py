"""The `attnkit` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from . import __version__
from .backend import BACKENDS
from .backend.outside.adapter import COMMON_OPTIONS
from .bench.adapted import ADAPTED, Adapted
from .bench.hooked import HOOKED
from .bench.lossy import LOSSY
from .bench.measure import AnyWorkload, measure, measure_any
from .bench.measurement import OURS, Measurement
from .bench.models import MODELS, Model
from .bench.peers import sdpa
from .bench.serving import STEPS, Step
from .bench.spread import REAL, SPREAD, Spread
from .bench.sweep.sample import SWEEPS, Trial
from .bench.timing import Method
from .bench.workloads import SHAPES, Workload
from .checks import OPTIONS
from .hardware import default_device
from .selection import backends

SUITES: dict[str, Sequence[AnyWorkload]] = {
    **SHAPES,
    **STEPS,
    **HOOKED,
    **LOSSY,
    **ADAPTED,
    **MODELS,
    **SPREAD,
    **SWEEPS,
}


def machine(device: torch.device) -> dict[str, str]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    facts = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu, "attnkit": __version__}
    facts |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "fa3-fwd", "flash-attn", "flashinfer-python", "sageattention"):
        for package in metadata.distributions(name=name):
            facts.setdefault(name, package.version)
    return facts


def info(args: argparse.Namespace, console: Console) -> None:
    if args.markdown:
        return print(support_table())
    for name, value in machine(default_device()).items():
        console.print(f"{name}: {value}")
    table = Table("back end", "what it is", "here")
    for name, facts in backends().items():
        table.add_row(name, facts["summary"], Text(facts["reason"] or "available"))
    console.print(table)


def support_table() -> str:
    """What each back end declares, in Markdown. No library is imported."""
    rows = [["Name", "What it is", "Types", "Dims to", "Layouts", "Options", "Has run on"], ["---"] * 7]
    for name, backend in BACKENDS.items():
        dtypes = ", ".join(str(dtype).removeprefix("torch.") for dtype in backend.dtypes)
        own = ", ".join(option for option in backend.options if option not in COMMON_OPTIONS)
        takes = [
            str(backend.max_dim),
            ", ".join(backend.layouts),
            "all" if backend.options == OPTIONS else own or "none",
        ]
        rows.append([f"`{name}`", backend.summary, dtypes, *takes, backend.ran_on or "**never run**"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def demo(_: argparse.Namespace, console: Console) -> None:
    device = default_device()
    on_gpu = device.type == "cuda"
    workload = Workload(
        64, 1024 if on_gpu else 256, 12, 64, True, dtype="bfloat16" if on_gpu else "float32", shortest=8
    )
    console.print(f"{workload.batch} packed sequences, {sum(workload.lengths())} tokens: {workload}")
    console.print(f"device: {machine(device)['device']}")
    with console.status("Running (a kernel's first call compiles it)"):
        result = measure(workload, device, Method(eager=True), rivals={"sdpa": sdpa})
    console.print(f"back end: {result.backend}")
    console.print(f"error against float64: {result.errors[OURS]:.1e}")
    console.print(f"attnkit: {result.microseconds[OURS] / 1e3:.3f} ms")
    if result.speedup is None:
        console.print(f"SDPA did not run: {result.left_out['sdpa']}")
    else:
        console.print(f"SDPA, a sequence at a time: {result.microseconds['sdpa'] / 1e3:.3f} ms ({result.speedup:.2f}x)")


def bench(args: argparse.Namespace, console: Console) -> None:
    # matplotlib takes a while to import.
    from .bench import report
    from .bench.sweep import families

    device = torch.device(args.device) if args.device else default_device()
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError("--device cuda needs a GPU, and torch sees none")
        if args.distributed:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        device = default_device()
    suites = _suites(args, device)
    if args.distributed:
        suites = _across_ranks(suites, device)
        console.quiet = torch.distributed.get_rank() > 0
    method = Method(args.eager, args.rounds, args.burst_ms)
    args.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Measurement]] = {name: [] for name in suites}
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("", total=sum(map(len, suites.values())))
        for name, workloads in suites.items():
            for workload in workloads:
                progress.update(task, description=str(workload))
                results[name].append(measure_any(workload, device, method, args.backend))
                progress.advance(task)
    rows = [row for suite in results.values() for row in suite]
    for name, suite in results.items():
        console.print(families.tables(name, suite) if name in SWEEPS else report.table(name, suite))
    for name, reason in dict.fromkeys(item for row in rows for item in row.left_out.items()):
        console.print(f"{name} left out of some rows: {reason}", markup=False)
    if not console.quiet:
        report.write_json(args.output / "bench.json", machine(device), method, results)
        chart = families.write_chart if suites.keys() <= SWEEPS.keys() else report.write_chart
        chart(args.output / "bench.png", machine(device)["device"], rows)
        console.print(f"Wrote bench.json and bench.png in {args.output}", markup=False)
    if args.distributed:
        torch.distributed.destroy_process_group()


def _across_ranks(suites: dict[str, Sequence[AnyWorkload]], device: torch.device) -> dict[str, Sequence[AnyWorkload]]:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise ValueError("--distributed needs torchrun: torchrun --nproc-per-node 8 -m attnkit bench --distributed")
    if not all(isinstance(x, Workload) and x.shortest is None for suite in suites.values() for x in suite):
        raise ValueError("--distributed takes only dense batches")
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return {name: [Spread(x) for x in suite if isinstance(x, Workload)] for name, suite in suites.items()}


def _runs(workload: AnyWorkload, device: torch.device) -> bool:
    if isinstance(workload, Model) and not importlib.util.find_spec(workload.library):
        raise ValueError(f"the {workload.name} workload needs {workload.library}: pip install {workload.library}")
    if isinstance(workload, Trial) and workload.interface != "CPU" and device.type != "cuda":
        raise ValueError("the sweep needs a GPU; sweep-cpu is the CPU's")
    return not (isinstance(workload, Adapted) and BACKENDS[workload.backend].missing(device))


def _suites(args: argparse.Namespace, device: torch.device) -> dict[str, Sequence[AnyWorkload]]:
    if unknown := [name for name in args.suites if name not in SUITES]:
        raise ValueError(f"unknown suite {unknown[0]!r}; the suites are {', '.join(SUITES)}")
    shape = {name: value for name in _SHAPE if (value := getattr(args, name)) is not None}
    if args.distributed and not (shape or args.page_size or args.suites):
        return {"distributed": REAL[device.type]}
    if not (shape or args.page_size):
        names = args.suites or (["long", "packed"] if device.type == "cuda" else ["cpu"])
        return {name: [workload for workload in SUITES[name] if _runs(workload, device)] for name in names}
    if args.suites or "seq" not in shape:
        raise ValueError("a shape of your own needs --seq, and no suite's name")
    if args.page_size:
        if shape.keys() - {"seq", "batch", "heads", "kv_heads", "dim", "q_len"}:
            raise ValueError("--page-size goes with --seq, --batch, --heads, --kv-heads, --dim and --q-len only")
        heads, requests = args.heads or 16, ((args.batch or 1, args.q_len or 1, args.seq),)
        return {
            "your shape": [Step(requests, heads, args.kv_heads or heads, args.dim or 128, page_size=args.page_size)]
        }
    if "shortest" in shape and ("q_len" in shape or args.shortest > args.seq):
        raise ValueError("--shortest must be at most --seq, and does not go with --q-len")
    return {"your shape": [Workload(**{"batch": 1, "heads": 16, "dim": 128, **shape})]}


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


_SIZES = {
    "seq": "keys of each sequence",
    "batch": "sequences (default 1)",
    "heads": "query heads (default 16)",
    "kv_heads": "KV heads (default: as many)",
    "dim": "head dim (default 128)",
    "v_dim": "V's head dim (default: the same)",
    "q_len": "queries of each sequence (default: as many as keys)",
    "shortest": "pack the batch, with lengths from this to --seq",
}
_SHAPE = (*_SIZES, "causal", "dtype")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="attnkit", description="Attention for inference in PyTorch.")
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="run a packed batch, check it and time it").set_defaults(run=demo)
    sub = commands.add_parser("info", help="show versions, the device and the back ends")
    sub.set_defaults(run=info)
    sub.add_argument("--markdown", action="store_true", help="print only what each back end declares, as a table")
    sub = commands.add_parser("bench", help="time attnkit beside every peer that is installed")
    sub.set_defaults(run=bench)
    sub.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: long and packed, or cpu)")
    sub.add_argument("--backend", default="auto", help="attnkit's back end (default auto)")
    sub.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    sub.add_argument("--eager", action="store_true", help="time Python calls, host included, not CUDA graph replays")
    sub.add_argument("--distributed", action="store_true", help="under torchrun, shard each sequence among the ranks")
    sub.add_argument("--rounds", type=_positive, default=Method.rounds, help="bursts for each (default %(default)s)")
    sub.add_argument(
        "--burst-ms", type=_positive, default=Method.burst_ms, help="a burst's length (default %(default)s)"
    )
    sub.add_argument("--output", type=Path, default=Path("bench-results"), help="folder (default %(default)s)")
    shape = sub.add_argument_group("a shape of your own")
    for name, meaning in _SIZES.items():
        shape.add_argument(f"--{name.replace('_', '-')}", type=_positive, metavar="N", help=meaning)
    shape.add_argument("--page-size", type=_positive, metavar="N", help="a causal bfloat16 step over such pages")
    shape.add_argument("--causal", action="store_true", default=None)
    shape.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default bfloat16")
    return root


def main(argv: list[str] | None = None) -> None:
    root = parser()
    args = root.parse_args(argv)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 140
    try:
        args.run(args, console)
    except (ValueError, OSError) as error:
        root.exit(2, f"attnkit: error: {error}\n")
