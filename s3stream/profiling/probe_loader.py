"""Runs a timed copy of the user's loader, so that the user's own keeps its workers and its position."""

import copy
import pickle
import secrets
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from s3stream import internals
from s3stream.dataset import SampleSource
from s3stream.errors import UsageError
from s3stream.loading import DataLoader
from s3stream.loading.loader import copy_with_runtime, runtime_of
from s3stream.loading.runtime import LoaderRuntime
from s3stream.loading.sampler import shared_seed_of
from s3stream.profiling.batch_timer import BatchTimer
from s3stream.profiling.timing import TimedEpoch
from s3stream.stages import StageStopwatch, stage


def timed_epochs(loader: Any) -> Generator[TimedEpoch, None, None]:
    """Return an endless generator of timed epochs of a copy of `loader`. Close it to stop its workers."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        raise UsageError("diagnose needs a map-style dataset: reading an iterable one would use it up.")
    if getattr(type(loader), "__iter__", None) is DataLoader.__iter__:
        return _epochs_of_our_loader(loader)
    if getattr(type(loader), "__iter__", None) is torch.utils.data.DataLoader.__iter__:
        return _epochs_of_torch_loader(loader)
    why = ", which has its own __iter__" if isinstance(loader, torch.utils.data.DataLoader) else ""
    raise UsageError(
        "diagnose takes s3stream's or torch's DataLoader, or a GPUPrefetcher around one, not a "
        f"{type(loader).__name__}{why}. Pass the loader as you made it, before any framework has wrapped it."
    )


def timed_batches(loader: DataLoader) -> Generator[tuple[Any, StageStopwatch], None, None]:
    """Yield `(batch, stopwatch)` for one epoch of `loader`, which must have a `BatchTimer` attached."""
    for batch in (epoch := iter(loader)):
        assert epoch.stopwatch is not None
        yield batch, epoch.stopwatch


def _epochs_of_our_loader(loader: DataLoader) -> Generator[TimedEpoch, None, None]:
    original = runtime_of(loader)
    batches, sampler = _copy_sampler(loader.dataset, (original.cursor.batches, original.sampler))
    # The copy gets a new seed, so that it reads other rows. With locality the ranks must agree on the
    # order, or a cache would get other machines' rows.
    if not sampler.locality:
        sampler.seed, shared_seed_of(sampler).nodes = secrets.randbits(53), ()
    runtime = LoaderRuntime(loader, batches, sampler, original.keeps_workers, original.decode, original.crop)
    runtime.timer, runtime.is_filling_cache = BatchTimer(loader.dataset), original.is_filling_cache
    with copy_with_runtime(loader, runtime) as timed_loader:
        while True:
            yield timed_batches(timed_loader)


def _epochs_of_torch_loader(loader: torch.utils.data.DataLoader[Any]) -> Generator[TimedEpoch, None, None]:
    fetcher, iterator = _TimedBatchDataset(loader), None
    timed_loader = torch.utils.data.DataLoader(
        fetcher,
        batch_size=None,
        sampler=_copy_sampler(loader.dataset, internals.index_sampler(loader)),
        collate_fn=tuple,  # The fetcher has collated already, so its pair is passed on as it is.
        worker_init_fn=fetcher.start_worker,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
    )
    try:
        while True:
            yield (iterator := iter(timed_loader))
    finally:
        internals.shut_down_workers(iterator)  # A traceback would keep them alive.


class _TimedBatchDataset(Dataset[tuple[Any, StageStopwatch]]):
    """Reproduces a torch DataLoader's fetching: maps a batch's indices to `(collated batch, stopwatch)`."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._is_batched, self._worker_init = loader.batch_sampler is not None, loader.worker_init_fn
        self._timer = BatchTimer(loader.dataset)

    def start_worker(self, worker_id: int) -> None:
        internals.set_worker_dataset(get_worker_info(), self._dataset)  # The user's code looks for it there.
        if self._worker_init:
            self._worker_init(worker_id)

    def __getitem__(self, indices: Any) -> tuple[Any, StageStopwatch]:
        with self._timer(len(indices) if self._is_batched else 1) as stopwatch:
            if not self._is_batched:
                samples = self._dataset[indices]
            elif getattr(self._dataset, "__getitems__", None):
                samples = self._dataset.__getitems__(indices)
            else:
                samples = [self._dataset[index] for index in indices]
            with stage("collate"):
                return self._collate(samples), stopwatch


def _copy_sampler(dataset: object, sampler: Any) -> Any:
    """Return a deep copy of `sampler` that still refers to the same datasets."""
    try:
        return copy.deepcopy(sampler, {id(part): part for part in SampleSource(dataset).nested_datasets})
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise UsageError(
            "diagnose needs a copy of the sampler, so that yours keeps its position, but cannot make one "
            f"({error}). Diagnose a loader with shuffle=True instead."
        ) from None
