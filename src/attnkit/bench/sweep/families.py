"""The sweep's speed-ups by family, as tables and as a chart."""

from __future__ import annotations

import random
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rich import box
from rich.console import Group
from rich.table import Table

from ..measurement import OURS, Measurement
from ..report import LOSS, WIN, summary

AXES = {"family": "Model", "kind": "Problem", "interface": "Interface"}
WORST = 10


def grouped(rows: list[Measurement], axis: str) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = {}
    for row in rows:
        if row.speedup is not None:
            groups.setdefault(getattr(row.workload, axis), []).append(row.speedup)
    return dict(sorted(groups.items(), key=lambda item: item[0].lower()))


def tables(title: str, rows: list[Measurement]) -> Group:
    parts = []
    for axis, heading in AXES.items():
        parts.append(Table(heading, "problems", "geometric mean", "lowest", "highest", box=box.SIMPLE_HEAD))
        for name, ratios in grouped(rows, axis).items():
            figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            parts[-1].add_row(name, str(len(ratios)), *(f"{x:.2f}x" for x in figures))
    worst = Table("The worst", "attnkit µs", "best peer", "speed-up", caption=summary(rows), box=box.SIMPLE_HEAD)
    for row in sorted((row for row in rows if row.speedup), key=lambda row: row.speedup or 0)[:WORST]:
        worst.add_row(str(row.workload), f"{row.microseconds[OURS]:.1f}", row.best_peer, f"{row.speedup:.2f}x")
    return Group(title, *parts, worst)


def write_chart(path: Path, title: str, rows: list[Measurement]) -> None:
    """A dot for each problem, and a bar at each family's geometric mean."""
    figure, jitter = Figure(figsize=(12, 4.2), layout="constrained"), random.Random(0)
    for axes, (axis, heading) in zip(figure.subplots(1, len(AXES), sharex=True), AXES.items(), strict=True):
        groups = grouped(rows, axis)
        for y, ratios in enumerate(groups.values()):
            heights, mean = [y + jitter.uniform(-0.25, 0.25) for _ in ratios], statistics.geometric_mean(ratios)
            axes.scatter(ratios, heights, 11, [WIN if ratio >= 1 else LOSS for ratio in ratios], alpha=0.75, lw=0)
            axes.vlines(mean, y - 0.36, y + 0.36, "black")
            axes.text(1.01, y, f"{mean:.2f}x", transform=axes.get_yaxis_transform(), va="center", fontsize=9)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set(title=heading, xscale="log", ylim=(len(groups) - 0.4, -0.6))
        axes.set_yticks(range(len(groups)), list(groups))
        axes.xaxis.set_major_locator(LogLocator(2))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title}: speed {summary(rows)}")
    figure.savefig(path, dpi=110)
