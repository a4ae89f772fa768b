"""The benchmarks' Markdown tables and charts."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, TypeVar

from benchmarks.contenders import CONTENDERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from benchmarks.epoch import EpochResult

Figures = TypeVar("Figures", bound=tuple)

OUR_COLOUR, LOCAL_COLOUR, PEER_COLOUR = "#1f6feb", "#444", "#b5b5b5"
_PACKAGES = "boto3 litdata pillow s3fs s3torchconnector simplejpeg torch torchvision webdataset"


def median_of(results: Sequence[Figures]) -> Figures:
    """Return a named tuple with the median of each field of `results`. A missing figure stays None."""
    columns = zip(*results, strict=True)
    return type(results[0])(*(None if None in column else median(column) for column in columns))


def medians(runs: Mapping[str, Sequence[Figures]]) -> dict[str, Figures]:
    return {name: median_of(results) for name, results in runs.items()}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table whose columns after the first are aligned right."""
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in cells) for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:]])


def with_range(figures: Sequence[float]) -> str:
    """Return the median of `figures`, followed by their range in brackets."""
    return f"{median(figures):,.0f} ({min(figures):,.0f}–{max(figures):,.0f})"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def speed_range(results: Sequence[EpochResult]) -> str:
    return with_range([result.images_per_second for result in results])


def speed_over_local(name: str, by_name: Mapping[str, EpochResult]) -> str:
    """Return a contender's speed as a multiple of ImageFolder's, or "" if that was not measured."""
    if "local" not in by_name:
        return ""
    return f"{by_name[name].images_per_second / by_name['local'].images_per_second:.2f}×"


def speed_table(
    runs: Mapping[str, Sequence[EpochResult]], plain_http: Mapping[str, Sequence[EpochResult]] | None = None
) -> str:
    """Return a table with a row for each contender. `plain_http` adds a column of speeds without TLS."""
    header = ["", "Images/s (range)", "Of local", "First batch", "CPU/image", "Requests/image", "Peak memory"]
    by_name, plain_by_name, rows = medians(runs), medians(plain_http or {}), []
    for name, result in by_name.items():
        row = [
            CONTENDERS[name].title,
            speed_range(runs[name]),
            speed_over_local(name, by_name),
            f"{result.first_batch_seconds:.2f} s",
            f"{result.cpu_ms:.1f} ms",
            "not counted" if result.requests is None else f"{result.requests:.3f}",
            f"{result.peak_mb:,.0f} MB",
        ]
        if plain_http:
            row.insert(3, speed_over_local(name, plain_by_name) if name in plain_by_name else "")
        rows.append(row)
    if plain_http:
        header.insert(3, "Of local, plain HTTP")
    return table(header, rows)


def figure(title: str, width: float = 8, height: float = 4) -> Figure:
    """Return an empty chart with a title."""
    # It is imported here so that it does not count towards a contender's memory.
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    chart = Figure(figsize=(width, height), layout="constrained")
    chart.suptitle(title, fontsize=10)
    return chart


def draw_bars(axes: Axes, bars: Sequence[tuple[str, float, str, str]]) -> None:
    """Draw horizontal bars from the top down. Each has a title, images per second, a label and a colour."""
    titles, rates, labels, colours = zip(*bars, strict=True)
    drawn = axes.barh([title.replace("`", "") for title in titles], rates, color=colours)
    axes.bar_label(drawn, labels, padding=4)
    axes.margins(x=0.15)
    axes.yaxis.set_inverted(True)
    axes.set_xlabel("images per second")


def draw_speeds(axes: Axes, by_name: Mapping[str, EpochResult]) -> None:
    """Draw a bar for each contender, labelled with its speed as a multiple of ImageFolder's."""
    bars = []
    for name, result in by_name.items():
        colour = OUR_COLOUR if "s3stream" in name else LOCAL_COLOUR if name == "local" else PEER_COLOUR
        label = speed_over_local(name, by_name)
        bars.append((CONTENDERS[name].title, result.images_per_second, label, colour))
    if bars:
        draw_bars(axes, bars)


def publish(stem: Path, paragraphs: list[str], raw: object, chart: Figure | None = None) -> None:
    """Print a report, and write it to STEM.md, its raw figures to STEM.json and its chart to STEM.png."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join([*paragraphs, _describe_machine()])
    print(text, flush=True)
    stem.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(raw))
    if chart:
        chart.savefig(stem.with_suffix(".png"), dpi=110)


def _describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{platform.system()} {platform.machine()}", f"{os.cpu_count()} cores"]
    parts[1] += f" ({model[1]})" if model else ""
    parts.append(f"Python {platform.python_version()}")
    for package in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return f"{', '.join(parts)}."
