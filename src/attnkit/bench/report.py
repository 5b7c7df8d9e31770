"""Measurements as a table, as JSON and as a chart."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from .measurement import OURS, Measurement
from .timing import Method

WIN, LOSS = "#2a7ab9", "#d1603d"


def table(title: str, rows: list[Measurement]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.microseconds))
    result = Table(title=f"{title} (µs a call)", caption=summary(rows), box=box.SIMPLE_HEAD, pad_edge=False)
    result.add_column("batch x seq x heads x dim", overflow="fold")
    for heading in ("back end", *names, "speed-up", "TFLOP/s", "error"):
        result.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(
            str(row.workload),
            row.backend,
            *(f"{row.microseconds[name]:.1f}" if name in row.microseconds else "-" for name in names),
            "-" if row.speedup is None else f"[{'green' if row.speedup >= 1 else 'red'}]{row.speedup:.2f}x",
            f"{row.workload.flops() / row.microseconds[OURS] / 1e6:.3g}" if row.workload.flops() else "-",
            f"{row.errors[OURS]:.1e}",
        )
    return result


def summary(rows: list[Measurement]) -> str:
    speedups = [row.speedup for row in rows if row.speedup is not None]
    if not speedups:
        return "no peer ran"
    return (
        f"against the best peer: geometric mean {statistics.geometric_mean(speedups):.3f}x, lowest {min(speedups):.3f}x"
    )


def write_json(path: Path, machine: dict[str, str], method: Method, suites: dict[str, list[Measurement]]) -> None:
    results = [
        {"suite": suite, "name": str(row.workload), **asdict(row), "best_peer": row.best_peer, "speedup": row.speedup}
        for suite, rows in suites.items()
        for row in rows
    ]
    path.write_text(json.dumps({"machine": machine, "method": asdict(method), "results": results}, indent=1) + "\n")


def write_chart(path: Path, title: str, rows: list[Measurement]) -> None:
    """A bar for each workload, from 1x to attnkit's speed over the best peer's."""
    ratios = {f"{row.workload} ({row.best_peer})": row.speedup for row in rows if row.speedup is not None}
    figure = Figure(figsize=(9, 1.3 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [WIN if ratio >= 1 else LOSS for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.12)
    axes.set(title=title, xlabel="attnkit's speed over the best peer's (in brackets)", ylim=(len(ratios) - 0.3, -0.7))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
