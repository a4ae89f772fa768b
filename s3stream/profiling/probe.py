"""The only module through which the profiling code looks inside our datasets and loaders."""

import secrets
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from s3stream.dataset import S3ImageDataset, SampleSource
from s3stream.dataset.nesting import nested_datasets
from s3stream.generators import preserved_generators as borrowed_generators
from s3stream.loading import DataLoader, GPUPrefetcher
from s3stream.loading.loader import copy_with_runtime, runtime_of
from s3stream.loading.ranks import workers_per_rank, world_size
from s3stream.loading.runtime import LoaderRuntime
from s3stream.loading.tensors import map_tensors, tensors_in
from s3stream.loading.worker import TimerFactory
from s3stream.stages import Stopwatch
from s3stream.transforms.crops import as_crop

__all__ = [
    "borrowed_generators",
    "map_tensors",
    "nested_datasets",
    "tensors_in",
    "workers_per_rank",
    "world_size",
]


def s3_datasets(dataset: object) -> list[S3ImageDataset]:
    return SampleSource(dataset).s3_datasets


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
    reader, crop = dataset.__sample_reader__(), as_crop(dataset.transform)
    return DatasetFacts(
        stored_bytes=int(reader.images.rows.sizes.sum()),
        has_cache=reader.images.cache is not None,
        caches_pixels=reader.images.caches_pixels,
        has_custom_decoder=reader.images.preprocessor.custom_decoder is not None,
        has_plain_crop=bool(crop and not crop.then),
        was_read_serially=bool(reader.counters.noted("serial")),
    )


def are_cached(dataset: S3ImageDataset, rows: Sequence[int]) -> bool:
    """Return whether the cache holds the images of all these rows."""
    cache = dataset.__sample_reader__().images.open_cache()
    return cache is not None and all(keys and cache.is_warm(keys) for keys in cache.keys(rows))


def probe_loader(loader: DataLoader, deep_copy: Callable[[Any], Any], timer: TimerFactory) -> DataLoader:
    """Return a timed copy of `loader` with its own workers, position and seed, so that it reads other rows.

    `deep_copy` copies the samplers, but not the datasets that they refer to.
    """
    original = runtime_of(loader)
    batches, sampler = deep_copy((original.cursor.batches, original.sampler))
    if not sampler.locality:  # With locality the ranks must agree, or a cache would get other machines' rows.
        sampler.seed, sampler.rank_agreement.nodes = secrets.randbits(53), ()
    runtime = LoaderRuntime(loader, batches, sampler, original.keeps_workers)
    runtime.timer, runtime.is_filling_cache = timer, original.is_filling_cache
    return copy_with_runtime(loader, runtime)


def set_timer(loader: DataLoader, timer: TimerFactory) -> None:
    """Make a loader that has not started yet time each of its batches."""
    runtime_of(loader).timer = timer


def timed_batches(loader: DataLoader) -> Generator[tuple[Any, Stopwatch], None, None]:
    """Yield one epoch of a loader that has a timer: each batch, with the stopwatch that timed it."""
    for batch in (loop := iter(loader)):
        assert loop.stopwatch is not None
        yield batch, loop.stopwatch


def crops_on_device(loader: object) -> bool:
    """Return whether `loader` is ours, and leaves the cropping (and perhaps the decoding) to its device."""
    return isinstance(loader, DataLoader) and runtime_of(loader).crops_on_device


def prefetcher_arguments(prefetcher: GPUPrefetcher) -> tuple[Any, torch.device, Callable[[Any], Any] | None]:
    """Return the iterable, the device and the transform with which `prefetcher` was made."""
    return prefetcher.iterable, prefetcher.device, prefetcher.transform
