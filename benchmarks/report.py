"""The benchmarks' tables and charts."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.contenders import CONTENDERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OURS, LOCAL, OTHERS = "#1f6feb", "#444", "#b5b5b5"
_PACKAGES = {
    "torch",
    "torchvision",
    "pillow",
    "boto3",
    "s3fs",
    "s3torchconnector",
    "litdata",
    "simplejpeg",
    "webdataset",
}


class Run(NamedTuple):
    images_per_second: float
    first_batch_seconds: float
    cpu_ms: float
    requests: float | None
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.images_per_second:.0f} images/s, {self.cpu_ms:.2f} ms of CPU each"


def medians(runs: dict[str, list[Run]]) -> dict[str, Run]:
    return {
        name: Run(*(None if None in figures else median(figures) for figures in zip(*each, strict=True)))
        for name, each in runs.items()
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:]])


def with_range(figures: Sequence[float]) -> str:
    return f"{median(figures):,.0f} ({min(figures):,.0f}–{max(figures):,.0f})"


def against_local(name: str, middle: dict[str, Run]) -> str:
    if "local" not in middle:
        return ""
    return f"{middle[name].images_per_second / middle['local'].images_per_second:.2f}×"


def speeds(runs: dict[str, list[Run]]) -> str:
    middle = medians(runs)
    rows = [
        [
            CONTENDERS[name].title,
            with_range([each.images_per_second for each in runs[name]]),
            against_local(name, middle),
            f"{run.first_batch_seconds:.2f} s",
            f"{run.cpu_ms:.1f} ms",
            "not counted" if run.requests is None else f"{run.requests:.3f}",
            f"{run.peak_mb:,.0f} MB",
        ]
        for name, run in middle.items()
    ]
    return table(
        ["", "Images/s (range)", "Of local", "First batch", "CPU/image", "Requests/image", "Peak memory"],
        rows,
    )


def figure(title: str, width: float = 8, height: float = 4) -> Figure:
    # Here, so that it is no part of a contender's memory.
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    chart = Figure(figsize=(width, height), layout="constrained")
    chart.suptitle(title, fontsize=10)
    return chart


def draw_bars(axes: Axes, bars: Iterable[tuple[str, float, str, str]]) -> None:
    """From the top down: each one's title, images per second, label and colour."""
    titles, rates, labels, colours = zip(*bars, strict=True)
    axes.bar_label(
        axes.barh([title.replace("`", "") for title in titles], rates, color=colours), labels, padding=4
    )
    axes.margins(x=0.15)
    axes.yaxis.set_inverted(True)
    axes.set_xlabel("images per second")


def draw_speeds(axes: Axes, middle: dict[str, Run]) -> None:
    draw_bars(
        axes,
        (
            (
                CONTENDERS[name].title,
                run.images_per_second,
                against_local(name, middle),
                OURS if "s3stream" in name else LOCAL if name == "local" else OTHERS,
            )
            for name, run in middle.items()
        ),
    )


def publish(stem: Path, paragraphs: list[str], raw: object, chart: Figure | None = None) -> None:
    """Print the text, and write it, each run's figures and the chart."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    print(text := "\n\n".join([*paragraphs, _machine()]))
    stem.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(raw))
    if chart:
        chart.savefig(stem.with_suffix(".png"), dpi=110)


def _machine() -> str:
    found = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in sorted(_PACKAGES & found.keys()))
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return f"{system}, Python {platform.python_version()}, {versions}."
