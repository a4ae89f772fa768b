"""From the timings to the limit and the changes that would gain most. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from s3stream.profiling.diagnosis.report import CAUSES, Diagnosis

_WORK = ("network", "cache", "decode", "transform", "collate")
_MODEL_ADVICE = (
    "The loop hardly waits for data. Make the step quicker: mixed precision, channels_last, "
    "torch.compile or a larger batch."
)


class Timings(NamedTuple):
    """Seconds for a sample."""

    seconds: float
    waits: dict[str, float]
    """The parts of `seconds` in which the loop was in the loader."""
    alone: float | None
    copy_in_step: float = 0
    share_cached: float = 0
    batches: int = 0


class Setup(NamedTuple):
    workers: int
    cores: int
    is_our_loader: bool = False
    is_our_dataset: bool = True
    is_persistent: bool = True
    is_serial: bool = False
    has_cache: bool = False
    has_pixel_cache: bool = False
    has_decoder: bool = False
    is_fused: bool = False
    has_own_collate: bool = False
    sends_floats: bool = False
    has_gpu: bool = False
    is_prefetched: bool = False
    transforms_on_cpu: bool = False
    """Its `batch_transform` does."""
    decodes_on_gpu: bool = False
    room_for_bytes: float = 1
    room_for_pixels: float = 1
    """The share of the dataset that a cache could hold."""
    short_side: int = 256
    """That suits the batch's images. 0 where it has none of one size."""


def conclude(timings: Timings, setup: Setup) -> Diagnosis:
    seconds = timings.seconds
    copy = min(timings.copy_in_step, 0.9 * (timings.alone or 0))
    free = min((timings.alone or 0) - copy, seconds)
    # A GPU works on while the loop waits, so not all of the waiting need be lost.
    waited, lost = sum(timings.waits.values()), max(seconds - free - copy, 0)
    losses = {cause: timings.waits.get(cause, 0) * min(lost / (waited or 1), 1) for cause in CAUSES}
    losses["copy"] += copy
    losses["contention"] = max(lost - waited, 0) if timings.alone else 0
    shares = {cause: loss / seconds for cause, loss in losses.items()}
    # A step's own time drifts, so only a large slowing counts against the workers.
    is_fed = sum(shares.values()) - shares["contention"] < 0.1 and shares["contention"] < 1 / 3
    limit = "model" if timings.alone and is_fed else max(shares, key=shares.__getitem__)
    if setup.is_serial and limit == "network":  # A cache would only hide that fault.
        setup = setup._replace(room_for_bytes=0, room_for_pixels=0)
    gains = {} if limit == "model" else _gains(shares, setup, seconds / free if free else math.inf)
    otherwise = "No setting would gain much. It takes more cores, or quicker ones."
    if limit == "model":
        otherwise = _MODEL_ADVICE + " Or leave it more of the cores." * (shares["contention"] > 0.15)
    return Diagnosis(
        limit=limit,
        samples_per_second=1 / seconds,
        speedup=seconds / free if free else None,
        waiting=shares,
        advice=next(iter(gains), otherwise),
        changes=gains,
        share_cached=timings.share_cached,
        batches=timings.batches,
    )


def _gains(shares: dict[str, float], setup: Setup, most: float) -> dict[str, float]:
    """The best three. Of those that gain alike, the one that asks less of the user comes first."""
    lost, gains = sum(shares.values()) or 1, {}
    for change, cuts in _changes(setup):
        cut = sum(shares[cause] * share for cause, share in cuts.items())
        # Workers run beside the step, so where they are the limit, all of the pace is theirs.
        is_beside = setup.workers or "workers" in change
        spared = cut / lost * (1 if is_beside and cuts.keys() & set(_WORK) else lost)
        if (gain := min(1 / max(1 - spared, 0.02), most)) > 1.05:
            gains[change] = gain
    return dict(sorted(gains.items(), key=lambda each: -each[1])[:3])


def _changes(setup: Setup) -> Iterator[tuple[str, dict[str, float]]]:
    """Each with the share of each cause that it takes away. The shares are rough, from the benchmarks."""
    if setup.workers < setup.cores:
        yield (
            f"Use more workers: num_workers={setup.cores}.",
            dict.fromkeys(_WORK, 1 - max(setup.workers, 0.9) / setup.cores),
        )
    if setup.workers > setup.cores:
        yield f"Leave the step some cores: num_workers={setup.cores}.", {"contention": 0.5}
    if not setup.is_persistent and setup.workers:
        yield "Keep the workers between epochs: persistent_workers=True.", {"startup": 0.9}
    yield from _for_the_network(setup)
    yield from _for_the_cores(setup)
    if setup.has_cache:
        yield 'Give the cache more RAM or a quicker disk, or on a slow disk store="bytes".', {"cache": 0.6}
    if setup.transforms_on_cpu:
        yield (
            "batch_transform runs on the CPU, and the loop waits for it. Give the loader a GPU as its "
            "device.",
            {"transform": 0.5},
        )
    if setup.has_own_collate:
        yield "Make collate_fn quicker, or move its work to the device.", {"collate": 0.8}
    if setup.sends_floats:
        yield (
            "Send uint8, a quarter of the bytes, and run s3stream's Normalize on the device.",
            {"copy": 0.75, "collate": 0.6, "transform": 0.15},
        )
    if setup.has_gpu and not setup.is_prefetched:
        yield (
            'Copy while the model works: s3stream.DataLoader(..., device="cuda"), or GPUPrefetcher.',
            {"copy": 0.9},
        )


def _for_the_network(setup: Setup) -> Iterator[tuple[str, dict[str, float]]]:
    if not setup.is_our_dataset:
        yield (
            "Fetch each batch's files at once: use S3ImageDataset, which also reads folders and mounts.",
            {"network": 0.9},
        )
        return
    if setup.is_serial and not setup.is_our_loader:
        yield (
            "A wrapper makes the dataset read one item at a time. Use s3stream.DataLoader, which sees "
            "through most, or give the wrapper a __getitems__ that first calls the dataset's prefetch(rows).",
            {"network": 0.95},
        )
    elif not setup.is_our_loader:
        yield "Fetch ahead of each batch: use s3stream.DataLoader in place of torch's.", {"network": 0.9}
    elif setup.is_serial:
        yield (
            "Your wrapper reads one item at a time. Give it a prefetch(rows) that calls the dataset's.",
            {"network": 0.9},
        )
    else:
        yield (
            "Raise S3Options(concurrency=...), or train nearer to the bucket. `s3stream doctor` tells which.",
            {"network": 0.6},
        )
    if not setup.has_cache:
        yield (
            "Cache the objects, for the epochs after the first: cache=True.",
            {"network": setup.room_for_bytes},
        )


def _for_the_cores(setup: Setup) -> Iterator[tuple[str, dict[str, float]]]:
    if not setup.has_pixel_cache and not setup.decodes_on_gpu:
        how = 'Cache(store="pixels", ...)' + " and a preprocess_key" * setup.has_decoder
        if setup.short_side and not setup.has_decoder:
            how = f"cache=True and short_side={setup.short_side}, so that crops are cut from a shrunk image"
        room, where = (
            setup.room_for_pixels,
            "" if setup.is_our_dataset else "S3ImageDataset(folder_or_index) with ",
        )
        yield (
            f"Cache the decoded images, for the epochs after the first: {where}{how}.",
            {"network": room * setup.is_our_dataset, "decode": 0.95 * room, "contention": 0.5 * room},
        )
    if not setup.is_fused:
        yield (
            "Make the transform cheaper: crop first, with s3stream.transforms; move random steps to "
            "batch_transform, on the device, and fixed ones to a cached preprocess.",
            {"transform": 0.75, "contention": 0.3},
        )
    if setup.has_gpu and setup.is_our_dataset and not (setup.has_decoder or setup.decodes_on_gpu):
        cuts = {"decode": 0.75, "transform": 0.75 * setup.is_fused, "contention": 0.5}
        yield 'Decode and crop on the GPU: s3stream.DataLoader(..., decode="cuda").', cuts
