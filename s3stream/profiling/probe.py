"""The only module through which the profiling code looks inside our datasets and loaders."""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from s3stream.dataset import S3ImageDataset
from s3stream.dataset.nesting import all_within as nested_datasets
from s3stream.dataset.nesting import our_datasets as s3_datasets
from s3stream.loading import DataLoader, GPUPrefetcher
from s3stream.loading.generators import borrowed as borrowed_generators
from s3stream.loading.ranks import workers_per_rank, world_size
from s3stream.loading.staging import map_tensors, tensors_in
from s3stream.stages import Stopwatch
from s3stream.transforms.crops import fusable

__all__ = [
    "borrowed_generators",
    "map_tensors",
    "nested_datasets",
    "s3_datasets",
    "tensors_in",
    "workers_per_rank",
    "world_size",
]

TimerFactory = Callable[[int], AbstractContextManager[Stopwatch]]
"""A function that takes a batch's number of samples, and times the block in which that batch is made."""


class DatasetFacts(NamedTuple):
    """How one `S3ImageDataset` is set up, as far as that matters to its speed."""

    stored_bytes: int
    has_cache: bool
    caches_pixels: bool
    has_custom_decoder: bool
    has_plain_crop: bool
    """Whether the transform is one of our crops, with no `then`."""
    was_read_serially: bool
    """Whether a wrapper has hidden the batches from it, so that it fetched one object at a time."""


def dataset_facts(dataset: S3ImageDataset) -> DatasetFacts:
    cache, crop = dataset._images.cache, fusable(dataset.transform)
    return DatasetFacts(
        stored_bytes=int(dataset._rows.sizes.sum()),
        has_cache=bool(cache),
        caches_pixels=bool(cache and cache.keeps_pixels),
        has_custom_decoder=bool(dataset._images.base._decoder),
        has_plain_crop=bool(crop and not crop.then),
        was_read_serially=bool(dataset._counters.noted("serial")),
    )


def are_cached(dataset: S3ImageDataset, rows: Iterable[int]) -> bool:
    """Return whether the cache holds the images of all these rows."""
    cache = dataset._images.open_cache()
    return cache is not None and all((slot := cache.slot(row)) and cache.is_warm(slot) for row in rows)


def probe_loader(loader: DataLoader, deep_copy: Callable[[Any], Any], timer: TimerFactory) -> DataLoader:
    """Return a timed copy of `loader` with its own workers, position and seed, so that it reads other rows.

    `deep_copy` copies the samplers, but not the datasets that they refer to.
    """
    return loader._twin(deep_copy, timer)


def set_timer(loader: DataLoader, timer: TimerFactory) -> None:
    """Make a loader that has not started yet time each of its batches."""
    loader._timer = timer


def timed_batches(loader: DataLoader) -> Generator[tuple[Any, Stopwatch], None, None]:
    """Yield one epoch of a loader that has a timer: each batch, with the stopwatch that timed it."""
    for batch in (loop := iter(loader)):
        assert loop._stopwatch is not None
        yield batch, loop._stopwatch


def crops_on_device(loader: object) -> bool:
    """Return whether `loader` is ours, and leaves the cropping (and perhaps the decoding) to its device."""
    return isinstance(loader, DataLoader) and loader._is_on_device


def prefetcher_arguments(prefetcher: GPUPrefetcher) -> tuple[Any, torch.device, Callable[[Any], Any] | None]:
    """Return the iterable, the device and the transform with which `prefetcher` was made."""
    return prefetcher._iterable, prefetcher._device, prefetcher._transform
