"""What a dataset is made of, inside `Subset`, `ConcatDataset` and users' wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, Dataset, Subset

from s3stream.dataset.batched import Batched
from s3stream.dataset.images import S3ImageDataset


def our_datasets(dataset: object) -> list[S3ImageDataset]:
    return [part for part in _walk(dataset, set()) if isinstance(part, S3ImageDataset)]


def has_own_batching(dataset: Any) -> bool:
    """Its batches come from a `__getitems__` of the user's, which may do more than read each item."""
    while (method := getattr(type(dataset), "__getitems__", None)) is Subset.__getitems__:
        dataset = dataset.dataset
    return method not in (None, Batched.__getitems__)


def fingerprint(dataset: object) -> str:
    """Of which sample each index gives. Saved states hold it, so it must never change."""
    digest = xxhash.xxh3_128()
    for part in _walk(dataset, set()):
        digest.update(b"%d;" % (len(part) if isinstance(part, Sized) else -1))
        if isinstance(part, S3ImageDataset):
            digest.update(part._rows.fingerprint().encode())
        elif isinstance(part, Subset):
            digest.update(np.ascontiguousarray(np.asarray(part.indices), "<i8").data)
    return digest.hexdigest()


def _walk(dataset: object, seen: set[int]) -> Iterator[object]:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    yield dataset
    if isinstance(dataset, ConcatDataset):
        parts: list[Any] = dataset.datasets
    elif isinstance(dataset, S3ImageDataset):
        parts = []
    else:
        parts = [each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, Dataset)]
    for part in parts:
        yield from _walk(part, seen)
