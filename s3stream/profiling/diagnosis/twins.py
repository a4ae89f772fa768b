"""A loader's twin: the same dataset and arguments, with workers and a place of its own, and timed batches."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from s3stream.errors import UsageError
from s3stream.loading import DataLoader
from s3stream.profiling import probe
from s3stream.profiling.diagnosis.timing import Timer
from s3stream.stages import Stopwatch, stage

T = TypeVar("T")


class Made(NamedTuple):
    batch: Any
    stopwatch: Stopwatch


def unchanged(batch: T) -> T:
    return batch


Epochs = Generator[Generator[Made, None, None], None, None]
"""Without end. Closing it ends the workers."""


def epochs_of(loader: Any) -> Epochs:
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        raise UsageError("diagnose needs a map-style dataset: reading an iterable one would use it up.")
    if getattr(type(loader), "__iter__", None) is DataLoader.__iter__:
        return _ours(loader)
    if getattr(type(loader), "__iter__", None) is torch.utils.data.DataLoader.__iter__:
        return _torchs(loader)
    why = ", which iterates in a way of its own" * isinstance(loader, torch.utils.data.DataLoader)
    raise UsageError(
        "diagnose takes s3stream's or torch's DataLoader, or a GPUPrefetcher round one, not a "
        f"{type(loader).__name__}{why}. Pass the loader as you made it, before any framework has wrapped it."
    )


def _ours(loader: DataLoader) -> Epochs:
    def epoch() -> Generator[Made, None, None]:
        for batch, stopwatch in probe.timed_batches(twin):
            yield Made(batch, stopwatch)

    with probe.probe_loader(
        loader, lambda order: _copied(order, loader.dataset), Timer(loader.dataset)
    ) as twin:
        while True:
            yield epoch()


def _torchs(loader: torch.utils.data.DataLoader[Any]) -> Epochs:
    maker = _Maker(loader)
    twin = torch.utils.data.DataLoader(
        maker,
        batch_size=None,
        sampler=_copied(loader._index_sampler, loader.dataset),
        collate_fn=unchanged,
        worker_init_fn=maker.start_worker,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
    )

    def epoch() -> Generator[Made, None, None]:
        batches: Any = iter(twin)
        try:
            yield from batches
        except BaseException:
            _end_workers(batches)  # A traceback would keep them alive.
            raise

    try:
        while True:
            yield epoch()
    finally:
        _end_workers(twin._iterator)


class _Maker(Dataset[Made]):
    """Does what torch's fetcher does with a batch's indices."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._is_batched, self._worker_init = loader.batch_sampler is not None, loader.worker_init_fn
        self._timer = Timer(loader.dataset)

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init:
            self._worker_init(number)

    def __getitem__(self, indices: Any) -> Made:
        with self._timer(len(indices) if self._is_batched else 1) as stopwatch:
            if not self._is_batched:
                samples = self._dataset[indices]
            elif getattr(self._dataset, "__getitems__", None):
                samples = self._dataset.__getitems__(indices)
            else:
                samples = [self._dataset[index] for index in indices]
            with stage("collate"):
                return Made(self._collate(samples), stopwatch)


def _end_workers(batches: Any) -> None:
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()


def _copied(sampler: T, dataset: object) -> T:
    try:
        return copy.deepcopy(sampler, {id(part): part for part in probe.nested_datasets(dataset)})
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise UsageError(
            "diagnose works on a copy of the sampler, so as not to move yours, and cannot make one "
            f"({error}). Diagnose a loader with shuffle=True in its place."
        ) from None
