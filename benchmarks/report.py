"""The loading benchmark's table, targets and chart."""

from __future__ import annotations

import json
import os
import platform
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS

TARGETS = [
    ("s3stream", "local", 0.85),
    ("s3stream", "litdata", 1.1),
    ("s3stream", "connector", 7),
    ("s3stream-crop", "local", 1.15),
    ("s3stream-loader", "local", 0.9),
    ("s3stream-256-ram", "local", 4),
    ("s3stream-disk", "local", 0.95),
    ("s3stream-fill", "s3stream", 0.9),
    ("s3stream-256-fill", "s3stream-256", 0.9),
]
SMALL_BATCH_TARGETS = [("s3stream-loader", "local", 0.9)]
FAR_TARGETS = [("s3stream-loader", "local", 0.85)]
MOST_REQUESTS = 1.05
_PACKAGES = {"torch", "torchvision", "pillow", "boto3", "s3fs", "s3torchconnector", "litdata", "simplejpeg"}


class Run(NamedTuple):
    images_per_second: float
    first_batch_seconds: float
    cpu_ms: float
    requests: float | None
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.images_per_second:.0f} images/s, {self.cpu_ms:.2f} ms of CPU each"


def targets_for(latency_ms: float, batch_size: int) -> list[tuple[str, str, float]]:
    return FAR_TARGETS if latency_ms >= 150 else SMALL_BATCH_TARGETS if batch_size < 64 else TARGETS


def write(
    runs: dict[str, list[Run]], setting: str, targets: list[tuple[str, str, float]], folder: Path
) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    middle = {
        name: Run(*(None if None in figures else median(figures) for figures in zip(*each, strict=True)))
        for name, each in runs.items()
    }
    text = "\n".join(
        [
            f"{setting}.",
            "",
            *_table(runs, middle),
            "",
            *_targets(middle, targets),
            "",
            _machine(),
            "",
        ]
    )
    (folder / "loading.md").write_text(text, encoding="utf-8")
    raw = {name: [run._asdict() for run in each] for name, each in runs.items()}
    (folder / "loading.json").write_text(json.dumps({"setting": setting, "runs": raw}, indent=1))
    _chart(middle, setting).savefig(folder / "loading.png", dpi=130)
    return text


def _against_local(name: str, middle: dict[str, Run]) -> str:
    if "local" not in middle:
        return ""
    return f"{middle[name].images_per_second / middle['local'].images_per_second:.2f}×"


def _table(runs: dict[str, list[Run]], middle: dict[str, Run]) -> list[str]:
    lines = [
        "| | Images/s (range) | Of local | First batch | CPU/image | Requests/image | Peak memory |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, run in middle.items():
        speeds = [each.images_per_second for each in runs[name]]
        cells = [
            CONTENDERS[name].title,
            f"{run.images_per_second:.0f} ({min(speeds):.0f}–{max(speeds):.0f})",
            _against_local(name, middle),
            f"{run.first_batch_seconds:.2f} s",
            f"{run.cpu_ms:.1f} ms",
            "not counted" if run.requests is None else f"{run.requests:.3f}",
            f"{run.peak_mb:,.0f} MB",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _targets(middle: dict[str, Run], targets: list[tuple[str, str, float]]) -> list[str]:
    rows = []
    for ours, peer, least in targets:
        if ours in middle and peer in middle:
            ratio = middle[ours].images_per_second / middle[peer].images_per_second
            what = f"{CONTENDERS[ours].title}, against {CONTENDERS[peer].title}"
            rows.append((what, f"at least {least}×", f"{ratio:.2f}×", ratio >= least))
    if counts := [
        run.requests for name, run in middle.items() if name.startswith("s3stream") and run.requests
    ]:
        most = max(counts)
        rows.append(
            ("s3stream's GETs per image", f"at most {MOST_REQUESTS}", f"{most:.3f}", most <= MOST_REQUESTS)
        )
    lines = [f"| {what} | {goal} | {got} | {'met' if met else 'MISSED'} |" for what, goal, got, met in rows]
    return ["| | Target | Measured | |", "|---|--:|--:|---|", *lines]


def _machine() -> str:
    found = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in sorted(_PACKAGES & found.keys()))
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return f"{system}, Python {platform.python_version()}, {versions}."


def _chart(middle: dict[str, Run], setting: str) -> Figure:
    names = sorted(middle, key=lambda name: middle[name].images_per_second)
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [CONTENDERS[name].title.replace("`", "") for name in names],
        [middle[name].images_per_second for name in names],
        color=[
            "#1f6feb" if "s3stream" in name else "#444" if name == "local" else "#b5b5b5" for name in names
        ],
    )
    axes.bar_label(bars, [_against_local(name, middle) for name in names], padding=4)
    axes.margins(x=0.1)
    axes.set_xlabel("images per second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(setting, fontsize=10)
    return figure
