"""Concurrent fetching under torch's DataLoader, through subclasses, `Subset` and `+`.

A batch's rows are requested together, and then read one by one through the ordinary `__getitem__`. So a
subclass's method is used, and transforms draw their random numbers in the order of the indices.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any, SupportsIndex

from torch.utils.data import ConcatDataset, Dataset, get_worker_info

from s3stream import internals
from s3stream.dataset.bad_samples import without_skipped
from s3stream.dataset.block_indices import indices_to_plan, warn_of_scattered_rows
from s3stream.dataset.nesting import getitem_through, has_custom_getitems, leaf_datasets
from s3stream.dataset.routing import announce, route
from s3stream.errors import S3StreamWarning


class BatchedDataset(Dataset[Any]):
    """The base class of our datasets, which fetch all the objects of a batch at the same time."""

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        indices = list(indices)
        groups = route(self, indices)
        for group in groups:
            if group.reader and group.reader.gpu_cache:
                message = "Cache(gpu=...) is used only under s3stream.DataLoader, and this loader is another."
                group.reader.counters.warn_once("gpu", message)
        warn_of_scattered_rows(groups)
        _plan_blocks(self, indices)
        with announce(groups):
            _prefetch_queued_batches(os.getpid())
            return without_skipped(self.__getitem__, indices)

    __default_getitems__ = __getitems__

    def __add__(self, other: Dataset[Any]) -> "BatchedConcatDataset":
        return BatchedConcatDataset([self, other])


class BatchedConcatDataset(BatchedDataset, ConcatDataset[Any]):
    """The result of `a + b`: a `ConcatDataset` that fetches a batch at a time, which torch's does not."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        ConcatDataset.__init__(self, datasets)
        names: dict[int, str] = {}
        for dataset in leaf_datasets(self):
            classes = getattr(dataset, "classes", None)
            if getattr(dataset, "target_transform", None) is not None or not isinstance(classes, list):
                continue
            for label, name in enumerate(classes):
                if names.setdefault(label, name) != name:
                    warnings.warn(
                        f"The joined datasets disagree: label {label} is {names[label]!r} in one and "
                        f"{name!r} in another. Index one with --classes-from, or give it a target_transform.",
                        S3StreamWarning,
                        stacklevel=3,
                    )
                    return

    __getitem__ = getitem_through


def _plan_blocks(dataset: Any, batch: list[Any]) -> None:
    """Under a block shuffle, plan the GETs for the rows that this process will read after `batch`."""
    for later in indices_to_plan(batch):
        for group in route(dataset, later):
            if group.reader:
                group.reader.plan(group.rows, read_ahead=True)


@functools.cache
def _prefetch_queued_batches(_pid: int) -> None:
    """In a worker of torch's DataLoader, prefetch each batch as soon as it reaches the worker's queue.

    Otherwise the worker would wait for the slowest request of every batch, with nothing else in flight.
    """
    if (worker := get_worker_info()) is None or has_custom_getitems(worker.dataset):
        return

    def prefetch(indices: list[Any]) -> None:
        with contextlib.suppress(Exception):  # Reading the batch meets the same error, and raises it.
            _plan_blocks(worker.dataset, indices)
            for group in route(worker.dataset, indices):
                if group.reader and not has_custom_getitems(group.dataset):
                    group.reader.prefetch(group.rows)

    internals.watch_index_queue(prefetch)
