"""The order in which a dataset's samples lie in their archives.

A block shuffle is built on it, and saved states count positions in that, so the results must never change.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from s3stream.dataset.view import DatasetView
from s3stream.index.rows import ObjectLocations
from s3stream.index.schema import IntArray


class StorageOrder(NamedTuple):
    """A dataset's indices sorted by where the samples lie, and cut into parts: archives and row groups."""

    length: int
    indices: IntArray | None
    """The sorted indices, or None if the dataset has this order already."""
    part_starts: IntArray
    """The position in `indices` at which each part begins. A part can be empty."""
    is_row_group: NDArray[np.bool_]

    def indices_at(self, positions: IntArray) -> IntArray:
        return positions if self.indices is None else self.indices[positions]


def storage_order(view: DatasetView) -> StorageOrder:
    """Return the storage order of any dataset. One that holds no archives keeps its own order."""
    length, dataset, children = view.length, view.dataset, view.children
    if view.reader and view.reader.has_members and 0 < length == len(view.reader.index):
        return _of_index(view.reader.images.rows)
    if children and all(child.length >= 0 for child in children) and has_archives(view):
        orders = [storage_order(child) for child in children]
        if view.records and view.records.length == length:
            return _of_subset(orders[0], _filled_forwards(view.records.first_images()))
        if isinstance(dataset, Subset) and len(dataset.indices) == length:
            return _of_subset(orders[0], np.asarray(dataset.indices, np.int64))
        keeps_order = isinstance(dataset, ConcatDataset) or len(orders) == 1
        if keeps_order and sum(order.length for order in orders) == length:
            return _joined(orders)
    return StorageOrder(length, None, np.zeros(1, np.int64), np.zeros(1, bool))


def has_archives(view: DatasetView) -> bool:
    return any(reader.has_members for reader in view.readers)


def typical_size(view: DatasetView) -> int:
    """Return the median size of a sample of the dataset's images, or 0 if it holds none of ours."""
    columns = [part.reader.images.rows.sizes for part in view.parts if part.reader]
    samples = [sizes[:: len(sizes) // 1000 + 1] for sizes in columns if len(sizes)]
    return int(np.median(np.concatenate(samples))) if samples else 0


def _of_index(rows: ObjectLocations) -> StorageOrder:
    assert rows.member_columns is not None
    values, numbers = rows.member_columns.values, np.arange(len(rows))
    # Archives are numbered as they first occur, since other tools may reorder an index's dictionaries.
    archives = pa.array(values("archive", numbers) + (rows.source_numbers.astype(np.int64) << 32))
    archives = archives.dictionary_encode().indices.to_numpy()
    keys = [values("parquet_row", numbers), values("offset", numbers), archives]
    indices = None
    if not _is_sorted(keys):
        indices = np.lexsort(keys)
        keys = [key[indices] for key in keys]
    parquet_rows, offsets, archives = keys
    in_group = parquet_rows >= 0
    starts_archive = archives[1:] != archives[:-1]
    starts_group = (in_group[1:] | in_group[:-1]) & (offsets[1:] != offsets[:-1])
    starts = np.flatnonzero(np.concatenate([[True], starts_archive | starts_group]))
    return StorageOrder(len(rows), indices, starts, in_group[starts])


def _is_sorted(keys: list[IntArray]) -> bool:
    """Return whether `np.lexsort(keys)` would change nothing."""
    is_in_order = np.ones(len(keys[0]) - 1, bool)
    for key in keys:
        is_in_order = (key[1:] > key[:-1]) | (key[1:] == key[:-1]) & is_in_order
    return bool(is_in_order.all())


def _filled_forwards(rows: IntArray) -> IntArray:
    """Give each record that has no image the place of the one before it."""
    last_known = np.maximum.accumulate(np.where(rows >= 0, np.arange(len(rows)), 0))
    return np.maximum(rows[last_known], 0)


def _of_subset(whole: StorageOrder, chosen: IntArray) -> StorageOrder:
    positions = chosen % max(whole.length, 1)  # An index may be negative.
    if whole.indices is not None:
        positions = np.argsort(whole.indices)[positions]
    indices = np.argsort(positions, kind="stable")
    starts = np.searchsorted(positions[indices], whole.part_starts)
    return StorageOrder(len(chosen), indices, starts, whole.is_row_group)


def _joined(orders: list[StorageOrder]) -> StorageOrder:
    *firsts, length = np.cumsum([0, *(order.length for order in orders)]).tolist()
    placed = list(zip(firsts, orders, strict=True))
    indices = None
    if any(order.indices is not None for order in orders):
        indices = np.concatenate(
            [first + order.indices_at(np.arange(order.length)) for first, order in placed]
        )
    starts = np.concatenate([first + order.part_starts for first, order in placed])
    return StorageOrder(length, indices, starts, np.concatenate([order.is_row_group for order in orders]))
