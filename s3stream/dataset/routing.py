"""Grouping a batch's indices by the innermost dataset that holds each of them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from s3stream.dataset.nesting import is_transparent, locate
from s3stream.dataset.sample_reader import SampleReader, reader_of
from s3stream.errors import RowError
from s3stream.index.index import as_row


@dataclass
class DatasetRowsInBatch:
    """The rows of a batch that belong to one dataset, and their positions in the batch."""

    dataset: Any
    reader: SampleReader | None
    """It is None for a user's wrapper that offers a `prefetch`."""
    positions: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    partner_rows: list[int] | None = None
    """The rows whose partners are fetched, if `rows` leaves out those whose image is on the GPU."""


def route(
    dataset: Any, indices: Sequence[Any], wrappers: Mapping[int, Any] | None = None
) -> list[DatasetRowsInBatch]:
    """Group a batch's indices by the nested dataset that fetches them: any that has a `prefetch` method.

    `wrappers` is the result of `guess_wrappers`. Invalid indices are left out, for `__getitem__` to handle.
    """
    groups: dict[int, DatasetRowsInBatch] = {}
    pending, wrappers = [(dataset, list(enumerate(indices)))], wrappers or {}
    while pending:
        dataset, items = pending.pop()
        if is_transparent(dataset) or id(dataset) in wrappers:
            pending += _step_inside(dataset, items, wrappers)
        elif hasattr(type(dataset), "prefetch"):
            group = groups.setdefault(id(dataset), DatasetRowsInBatch(dataset, reader_of(dataset)))
            # Our `__getitem__` counts the index's rows, whatever length a subclass claims.
            length = len(group.reader.images.rows) if group.reader else len(dataset)
            for position, row in _valid_rows(items, length):
                group.positions.append(position)
                group.rows.append(row)
    return list(groups.values())


@contextlib.contextmanager
def announce(groups: Iterable[DatasetRowsInBatch]) -> Iterator[None]:
    """Request the rows of all `groups` on entering a `with` block, in which the caller reads them."""
    with contextlib.ExitStack() as stack:
        for group in groups:
            if group.reader:
                stack.enter_context(group.reader.batch(group.rows, group.partner_rows))
            else:
                group.dataset.prefetch(group.rows)
        yield


def _step_inside(
    dataset: Any, items: list[tuple[int, Any]], wrappers: Mapping[int, Any]
) -> list[tuple[Any, list[tuple[int, Any]]]]:
    """Return `(child, items)` for each child dataset that `items` reach, with the indices mapped to it.

    An item is a pair: a position in the batch, and an index into the dataset.
    """
    if not isinstance(dataset, Subset | ConcatDataset):
        return [(wrappers[id(dataset)], items)]
    inside: dict[int, tuple[Any, list[tuple[int, Any]]]] = {}
    for position, row in _valid_rows(items, len(dataset)):
        child, index = locate(dataset, row)
        inside.setdefault(id(child), (child, []))[1].append((position, index))
    return list(reversed(inside.values()))


def _valid_rows(items: list[tuple[int, Any]], length: int) -> Iterator[tuple[int, int]]:
    for position, index in items:
        if type(index) is int and 0 <= index < length:
            yield position, index
        else:
            with contextlib.suppress(RowError):  # A subclass may give such an index a meaning.
                yield position, as_row(index, length)
