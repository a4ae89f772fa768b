"""What a soak's journals and gauges say."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np


class Count(NamedTuple):
    delivered: int
    wrong: int
    lost: int
    repeated: int


class Gauge(NamedTuple):
    """Of a job with its workers."""

    seconds: float
    megabytes: float
    threads: int
    files: int
    shared: float
    """Megabytes of batches in shared memory."""


ALLOWED = {"megabytes": (1.03, 0), "threads": (1, 2), "files": (1.1, 16), "shared": (1.1, 16)}
"""A factor and a sum. Connections and batches come and go."""


def lines_of(journal: Path) -> list[bytes]:
    """The whole ones."""
    return [line for line in journal.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def count(journal: Path, keys: int, epochs: int) -> Count:
    """Each epoch must have given each sample once."""
    times, totals = np.zeros((epochs, keys), np.int64), Counter[str]()
    for line in map(json.loads, lines_of(journal)):
        np.add.at(times[line["epoch"]], line["numbers"], 1)
        totals["wrong"] += len(line["wrong"])
    return Count(int(times.sum()), totals["wrong"], int((times == 0).sum()), int((times - 1).clip(0).sum()))


def early_and_late(gauges: list[Gauge]) -> tuple[Gauge, Gauge]:
    """The medians of the second quarter, by when all has been warmed up, and of the last."""
    quarter = max(len(gauges) // 4, 1)
    parts = gauges[quarter : 2 * quarter] or gauges, gauges[-quarter:]
    return tuple(Gauge(*map(median, zip(*part, strict=True))) for part in parts)


def growing(gauges: list[Gauge]) -> list[str]:
    early, late = early_and_late(gauges)
    return [
        name
        for name, (factor, more) in ALLOWED.items()
        if getattr(late, name) > getattr(early, name) * factor + more
    ]
