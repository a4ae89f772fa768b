"""What limits loading, what to expect, and what else the user should know. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from s3stream.cache.options import format_size
from s3stream.profiling.doctor import rates
from s3stream.profiling.doctor.figures import Figures, Trial
from s3stream.profiling.doctor.settings import Settings

_S3_GETS_A_PREFIX = 5500
_FEWEST_BATCHES = 8


@dataclass(frozen=True)
class Way:
    """Samples per second. A stage that takes no part is left out."""

    stages: dict[str, float]
    limit: str
    expected: float
    requests: int
    """In an epoch, without the few hedges."""


@dataclass(frozen=True)
class Verdict:
    drop_in: Way
    """Under torch's DataLoader, with torchvision's crop and no cache."""
    first_epoch: Way
    later_epochs: Way
    notes: list[str]


def judge(figures: Figures, settings: Settings, tried: Trial | str) -> Verdict:
    """A trial outranks the stages, which leave out what they cost each other. Text says why it failed."""
    trial = None if isinstance(tried, str) else tried
    data, images, gpu = figures.data, figures.decoding, figures.host.gpu
    workers, uncached = settings.workers, 1 - settings.share_cached
    drop_in = {
        "network": rates.network_by_batch(figures, workers, settings.batch_size),
        "decode": rates.decoding(figures, workers, images.pillow if images else 0),
        "copy": gpu.pageable_speed / rates.sample_bytes(figures) / (4 if images else 1) if gpu else math.inf,
    }
    seconds = 0 if images is None else images.shrunk if settings.short_side else images.fused
    write, read = _disk(figures, settings)
    first = {
        "network": rates.network(figures, workers, settings.concurrency),
        "decode": rates.decoding(figures, workers, seconds),
        "disk": write,
        "copy": gpu.pinned_speed / rates.sample_bytes(figures) if gpu else math.inf,
    }
    if trial and trial.network_share > 0.4:  # All the workers together met a limit that one did not.
        first["network"] = min(first["network"], trial.cold)
        drop_in["network"] = min(drop_in["network"], trial.cold)
    cold = min(trial.cold, write) if trial else min(first.values())
    if images and settings.store == "pixels":
        seconds = images.from_pixels
    from_cache = max(workers, 1) / max(seconds, 1e-5)
    later = {
        "network": first["network"] / uncached if uncached else math.inf,
        "decode": _blended(from_cache, first["decode"], uncached),
        "disk": read,
        "copy": first["copy"],
    }
    warm = min(later.values())
    if trial and trial.warm:
        fetching = first["decode"] if min(first, key=first.__getitem__) == "network" else trial.cold
        warm = min(_blended(trial.warm, fetching, uncached), later["network"], read)
    return Verdict(
        _way(drop_in, min(drop_in.values()), data.s3_requests),
        _way(first, data.rows / (data.rows / cold + (trial.start_seconds if trial else 0)), data.s3_requests),
        _way(later, cold if uncached == 1 else warm, round(data.s3_requests * uncached)),
        list(_notes(figures, settings, tried, cold)),
    )


def _way(stages: dict[str, float], expected: float, requests: int) -> Way:
    stages = {name: rate for name, rate in stages.items() if rate < math.inf}
    return Way(stages, min(stages, key=stages.__getitem__), expected, requests)


def _blended(hit: float, miss: float, share_missing: float) -> float:
    return 1 / ((1 - share_missing) / hit + share_missing / miss)


def _disk(figures: Figures, settings: Settings) -> tuple[float, float]:
    """What it allows while it is filled, and later. The system's own cache hides a small dataset's share."""
    disk, total = figures.host.disk, figures.data.rows * settings.stored_bytes
    if disk is None or not settings.disk:
        return math.inf, math.inf
    spare = figures.host.free_memory - settings.ram
    written, read = min(settings.disk, total), settings.share_on_disk * total
    return (
        disk.write_speed * figures.data.rows / written if written > spare / 5 else math.inf,
        disk.read_speed * figures.data.rows / read if read > spare / 2 else math.inf,
    )


def _notes(figures: Figures, settings: Settings, tried: Trial | str, expected: float) -> Iterator[str]:
    data, network, images, host = figures.data, figures.network, figures.decoding, figures.host
    if network.own_region and network.own_region != network.bucket_region:
        yield (
            f"The bucket is in {network.bucket_region} and this machine in {network.own_region}. That adds "
            f"latency, and AWS bills the {format_size(data.bytes + data.partner_bytes)} of each uncached epoch. "
            "Train in the bucket's region, or copy the data and pass Index.open(..., source=...)."
        )
    if settings.short_side and images and min(images.width, images.height) > settings.short_side:
        yield (
            f"With short_side={settings.short_side} the crops are cut from a shrunk image. Drop it where "
            "fine detail matters."
        )
    if data.without_etag:
        yield (
            f"{data.without_etag:,} rows have no ETag, and cannot be cached. Build the index with `s3stream "
            "index`."
        )
    elif settings.share_cached < 1:
        yield f"The cache has room for {settings.share_cached:.0%} of the data. --dir names another disk."
    if host.disk is None:
        yield f"There is no disk tier in {host.cache_dir}, as {host.why_no_disk}. --dir names another folder."
    elif not settings.disk and host.disk.room and not data.without_etag:
        yield f"There is no disk tier in {host.cache_dir}, as S3 is the quicker. --dir names another folder."
    if settings.prefetch_factor == 1:
        yield (
            f"/dev/shm has only {format_size(host.free_shm or 0)} free for the workers' batches, so there are "
            f"{settings.workers} workers, with one batch each. In Docker, raise --shm-size."
        )
    if images and not host.has_turbo:
        yield "This Pillow has no libjpeg-turbo, so JPEGs decode slowly. Install Pillow's own wheel."
    if images is None:
        yield (
            "The objects are no images, so decoding was not measured. Put your own function in place of "
            "`bytes`."
        )
    if data.pairs:
        yield (
            "Expect less than these speeds: they are of the images alone, through our crop. The partners "
            "count only in the requests and the cache's size."
        )
    if data.rows < _FEWEST_BATCHES * settings.batch_size * max(settings.workers, 1):
        yield "The dataset is too small to keep the workers busy, so the expected speeds say little."
    if network.stale or (images and images.undecodable):
        yield (
            "Some sampled objects are missing, changed or undecodable. `s3stream check --decode` finds them "
            "all."
        )
    if data.s3_requests and expected > _S3_GETS_A_PREFIX:
        yield (
            f"AWS serves about {_S3_GETS_A_PREFIX:,} GETs a second for a prefix until it has split it, so "
            "the start may be slower."
        )
    if isinstance(tried, str):
        yield f"The settings are untried, so the expected speeds are the stages' and may be too high. {tried}"
