"""The soak's checks: that each sample arrived once and intact, and that resources stayed within bounds."""

import json
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.soak.samples import LARGE_BYTES
from s3stream.store import most_in_flight


class SampleCounts(NamedTuple):
    """How many samples a job received, and how many were wrong, lost or repeated."""

    delivered: int
    wrong: int
    lost: int
    repeated: int


class ResourceUsage(NamedTuple):
    """One reading of the resources that a job and its workers use, `seconds` into the soak."""

    seconds: float
    megabytes: float
    threads: int
    files: int
    """Live connections are left out. Only the stated limit holds for them."""
    batch_megabytes: float
    """The shared memory that holds batches."""


class PeakUsage(NamedTuple):
    """The most that one process of a job has used: MiB above an idle process's memory, and open files."""

    added_mebibytes: float
    files: int


STATED_LIMITS = PeakUsage(256 + 256 + 128 + 64 + 3 * LARGE_BYTES / 2**20, most_in_flight("auto") + 64)
"""The limits for each process, from docs/limits.md."""

ALLOWED_GROWTH = {"megabytes": (1.03, 0), "threads": (1, 2), "files": (1.1, 16), "batch_megabytes": (1.1, 16)}
"""For each resource, a factor and then a margin. The margin allows for files and batches in use."""


def complete_lines(journal: Path) -> list[bytes]:
    """Return the journal's lines, without a last one that a kill has cut short."""
    return [line for line in journal.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def count_samples(journal: Path, keys: int, epochs: int) -> SampleCounts:
    """Count the samples in a journal, in which each epoch should have each sample exactly once."""
    times, wrong = np.zeros((epochs, keys), np.int64), 0
    for line in map(json.loads, complete_lines(journal)):
        np.add.at(times[line["epoch"]], line["numbers"], 1)
        wrong += len(line["wrong"])
    return SampleCounts(int(times.sum()), wrong, int((times == 0).sum()), int((times - 1).clip(0).sum()))


def early_and_late(readings: list[ResourceUsage]) -> tuple[ResourceUsage, ResourceUsage]:
    """Return the medians of the second quarter of the readings, after the warm-up, and of the last."""
    quarter = max(len(readings) // 4, 1)
    parts = readings[quarter : 2 * quarter] or readings, readings[-quarter:]
    return tuple(ResourceUsage(*map(median, zip(*part, strict=True))) for part in parts)


def exceeded_limits(peak: PeakUsage) -> list[str]:
    """Return a description of each stated limit that `peak` is over."""
    return [
        f"{used:,.0f} {unit} in one process, against a stated {limit:,.0f}"
        for used, limit, unit in zip(peak, STATED_LIMITS, ("MiB", "open files"), strict=True)
        if used > limit
    ]


def growing_resources(readings: list[ResourceUsage]) -> list[str]:
    early, late = early_and_late(readings)
    return [
        name
        for name, (factor, margin) in ALLOWED_GROWTH.items()
        if getattr(late, name) > getattr(early, name) * factor + margin
    ]
