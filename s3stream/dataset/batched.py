"""Batched fetching that survives subclasses, `Subset` and `+`.

A batch is announced to the datasets underneath, then read one item at a time through the ordinary
`__getitem__`. So overrides are honoured, and transforms draw their random numbers in index order.
"""

from __future__ import annotations

import abc
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from torch.utils.data import ConcatDataset, Dataset, Subset

from s3stream.dataset.routing import read_through, route
from s3stream.errors import RowError, S3StreamWarning
from s3stream.index.index import as_row


class Batched(Dataset[Any], abc.ABC):
    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        indices = list(indices)
        self._before_a_batch()
        with self._expecting(indices):
            return [self[index] for index in indices]

    def __add__(self, other: Dataset[Any]) -> Concat:
        return Concat([self, other])

    def _before_a_batch(self) -> None:
        """Of torch's loader. Ours reads the items itself."""

    @abc.abstractmethod
    def _expecting(self, indices: Sequence[SupportsIndex]) -> contextlib.AbstractContextManager[object]:
        """These items are about to be read. Indices that are out of range are left for `__getitem__`."""


class Concat(Batched, ConcatDataset[Any]):
    """What `a + b` gives."""

    def __init__(self, parts: Iterable[Dataset[Any]]) -> None:
        ConcatDataset.__init__(self, parts)
        names: dict[int, str] = {}
        for label, name in (pair for classes in _class_lists(self) for pair in enumerate(classes)):
            if names.setdefault(label, name) != name:
                warnings.warn(
                    f"The joined datasets disagree: label {label} is {names[label]!r} in one and {name!r} in "
                    "another. Index one of them with --classes-from, or give it a target_transform.",
                    S3StreamWarning,
                    stacklevel=3,
                )
                return

    __getitem__ = read_through

    def _expecting(self, indices: Sequence[SupportsIndex]) -> contextlib.AbstractContextManager[object]:
        return route(self, indices).expecting()


def valid_rows(indices: Iterable[SupportsIndex], length: int) -> list[int]:
    rows = []
    for index in indices:
        with contextlib.suppress(RowError):  # A subclass may give such an index a meaning.
            rows.append(as_row(index, length))
    return rows


def _class_lists(dataset: Dataset[Any]) -> Iterator[Sequence[str]]:
    """Of the parts that give their labels unchanged."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _class_lists(part)
    elif isinstance(dataset, Subset):
        yield from _class_lists(dataset.dataset)
    elif getattr(dataset, "target_transform", None) is None:
        classes = getattr(dataset, "classes", None)
        yield classes if isinstance(classes, list) else ()
