"""The samples per second that a stage allows on this machine, were it alone. No I/O."""

from __future__ import annotations

import math

from s3stream.profiling.doctor.figures import Figures
from s3stream.store import S3Options


def network(figures: Figures, workers: int, concurrency: int) -> float:
    """With requests always in flight, as under our DataLoader."""
    return min(max(workers, 1) * concurrency / figures.network.mean_get, _link(figures, workers))


def network_by_batch(figures: Figures, workers: int, batch_size: int) -> float:
    """Under torch's DataLoader a worker starts a batch's GETs only once the last batch is done."""
    rounds = math.ceil(batch_size / S3Options.concurrency)
    seconds = (rounds - 1) * figures.network.mean_get + figures.network.slowest_get
    return min(max(workers, 1) * batch_size / seconds, _link(figures, workers))


def decoding(figures: Figures, workers: int, seconds_an_image: float) -> float:
    """The GET takes its share of the same core."""
    return max(workers, 1) / max(seconds_an_image + figures.network.cpu_per_get, 1e-5)


def sample_bytes(figures: Figures) -> float:
    """In a batch, as uint8."""
    return 3 * figures.decoding.crop**2 if figures.decoding else figures.data.mean_bytes


def is_link_full(figures: Figures) -> bool:
    """More requests in flight brought little more, and not for want of a core."""
    top = figures.network.levels[-1]
    return top.objects_per_second < 0.4 * top.concurrency / figures.network.mean_get and top.cpu_share < 0.6


def _link(figures: Figures, workers: int) -> float:
    """Where one process has not filled the link, each worker is taken to get as much as it did."""
    best = max(level.objects_per_second for level in figures.network.levels)
    return best if is_link_full(figures) else best * max(workers, 1)
