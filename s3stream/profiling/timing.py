"""Records the timing of a loader's batches, and sums the records up, for the doctor and for `diagnose`."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from s3stream.errors import UsageError
from s3stream.stages import Stage, StageStopwatch

TimedEpoch = Iterable[tuple[Any, StageStopwatch]]
"""The batches of one epoch, each with the stopwatch that ran while it was made."""


class BatchTiming(NamedTuple):
    """How long one batch took to make, and how long the loop waited for it. Times are in seconds."""

    samples: int
    stages: dict[Stage, float]  # The time that making it spent in each stage.
    waited: float  # From the loop's request until it was made. 0 if it was made earlier.
    starts_epoch: bool = False
    received_at: float = 0


def record_timings(epochs: Iterable[TimedEpoch], timings: list[BatchTiming]) -> Iterator[Any]:
    """Yield the batches of one epoch after another, and append the timing of each batch to `timings`."""
    requested_at = time.time()  # Unlike perf_counter, this clock is the same in all processes.
    for epoch in epochs:
        is_first = True
        for batch, stopwatch in epoch:
            waited, now = max(stopwatch.stopped_at - requested_at, 0), time.perf_counter()
            timings.append(BatchTiming(stopwatch.samples, stopwatch.seconds, waited, is_first, now))
            yield batch
            requested_at, is_first = time.time(), False
        if is_first:
            raise UsageError("The loader gives no batch. Check its dataset, its sampler and drop_last.")


def waits_by_stage(timings: list[BatchTiming]) -> defaultdict[str, float]:
    """Return the seconds for which the loop waited for each stage.

    Each wait is divided among the stages of the batch that was awaited. A sum over all batches would blame
    work that nobody waited for. At an epoch's start, any wait beyond the batch's own work is `startup`.
    """
    waits = defaultdict[str, float](float)
    for timing in timings:
        work = sum(timing.stages.values())
        startup = max(timing.waited - work, 0) if timing.starts_epoch else 0
        waits["startup"] += startup
        for name, seconds in timing.stages.items():
            waits[name] += (timing.waited - startup) * seconds / work
    return waits


def steady_rate(timings: list[BatchTiming], started_at: float, workers: int) -> tuple[float, float]:
    """Return `(samples per second after warm-up, seconds lost to start-up)` for the batches in `timings`."""
    arrivals = [(started_at, 0)]
    for timing in timings:
        arrivals.append((timing.received_at, arrivals[-1][1] + timing.samples))
    # Workers deliver in bursts, so whole rounds of one batch a worker count. The first quarter is warm-up.
    rounds = arrivals[::workers] if len(timings) >= workers else [arrivals[0], arrivals[-1]]
    (began, samples_before), (ended, samples_after) = rounds[len(rounds) // 4], rounds[-1]
    rate = (samples_after - samples_before) / (ended - began)
    return rate, max(began - started_at - samples_before / rate, 0)
