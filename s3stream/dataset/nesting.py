"""How datasets nest in `Subset`, `ConcatDataset` and users' wrappers."""

import bisect
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, Dataset, Subset

from s3stream.dataset.sample_reader import reader_of
from s3stream.index.index import as_row


def children(dataset: object) -> list[Any]:
    """Return the datasets that `dataset` holds directly. A wrapper's are found among its attributes."""
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    found: list[Any] = []
    for value in () if reader_of(dataset) else getattr(dataset, "__dict__", {}).values():
        if isinstance(value, dict):
            value = value.values()
        elif not isinstance(value, list | tuple):
            value = [value]
        found += itertools.takewhile(lambda item: isinstance(item, Dataset), value)
    return found


def nested_datasets(dataset: object) -> list[Any]:
    """Return `dataset` and every dataset nested in it, without duplicates."""
    found, pending = {}, [dataset]
    while pending:
        if id(current := pending.pop()) not in found:
            found[id(current)] = current
            pending += reversed(children(current))
    return list(found.values())


def leaf_datasets(dataset: object) -> Iterator[Any]:
    """Yield the datasets that remain once every unmodified `Subset` and `ConcatDataset` is unwrapped."""
    if is_transparent(dataset) and not has_custom_getitems(dataset):
        for child in children(dataset):
            yield from leaf_datasets(child)
    else:
        yield dataset


def locate(container: ConcatDataset[Any] | Subset[Any], row: int) -> tuple[Any, Any]:
    """Return the dataset inside `container` that holds a row, and the row's index there."""
    if isinstance(container, Subset):
        return container.dataset, container.indices[row]
    number = bisect.bisect_right(container.cumulative_sizes, row)
    return container.datasets[number], row - (container.cumulative_sizes[number - 1] if number else 0)


def getitem_through(container: Any, index: Any) -> Any:
    """Read an item of a `ConcatDataset`. Unlike torch's method, this takes any kind of integer."""
    dataset, row = locate(container, as_row(index, len(container)))
    return dataset[row]


def is_transparent(dataset: object) -> bool:
    """Return whether `dataset` is a `Subset` or a `ConcatDataset` that passes items on unchanged."""
    method = getattr(type(dataset), "__getitem__", None)
    return method in (Subset.__getitem__, ConcatDataset.__getitem__, getitem_through)


def has_custom_getitems(dataset: Any) -> bool:
    """Return whether batches come from a user's `__getitems__`, which may do more than read each item."""
    while (method := getattr(type(dataset), "__getitems__", None)) is Subset.__getitems__:
        dataset = dataset.dataset
    return method is not None and method is not getattr(type(dataset), "__default_getitems__", None)


def guess_wrappers(dataset: Any, ancestors: tuple[object, ...] = ()) -> dict[int, Any]:
    """Return `{id(wrapper): inner dataset}` for the wrappers that probably pass their index on.

    Most wrappers that hold one dataset of their own length only add a transform. A wrapper with its own
    `prefetch` or `__getitems__` does its own fetching, and is left out. A subclass of `Subset` or
    `ConcatDataset` that reads in its own way maps to None.
    """
    is_container = isinstance(dataset, Subset | ConcatDataset)
    batches_by_itself = has_custom_getitems(dataset) and type(dataset).__getitems__ is not Subset.__getitems__
    if hasattr(type(dataset), "prefetch") or batches_by_itself:
        return {}
    inner = children_below(dataset, ancestors)
    guesses: dict[int, Any] = {}
    for child in inner:
        guesses |= guess_wrappers(child, (*ancestors, dataset))
    if is_container:
        return guesses if is_transparent(dataset) else guesses | {id(dataset): None}
    if len(inner) == 1 and length_of(inner[0]) == length_of(dataset):
        return guesses | {id(dataset): inner[0]}
    return {}


def digest(dataset: object, ancestors: tuple[object, ...] = ()) -> str:
    """Return a hash of which sample each index gives. Saved states hold it, so never change the formula."""
    result = xxhash.xxh3_128(b"%d;" % length_of(dataset))
    if reader := reader_of(dataset):
        result.update(reader.images.rows.fingerprint().encode())
    elif isinstance(dataset, Subset):
        result.update(np.ascontiguousarray(np.asarray(dataset.indices), "<i8").data)
    parts = [digest(child, (*ancestors, dataset)) for child in children_below(dataset, ancestors)]
    # The order of a wrapper's attributes means nothing.
    result.update("".join(parts if isinstance(dataset, ConcatDataset) else sorted(parts)).encode())
    return result.hexdigest()


def children_below(dataset: object, ancestors: tuple[object, ...]) -> list[Any]:
    """Return the children, except those that refer back to `dataset` or one of its ancestors."""
    return [child for child in children(dataset) if all(child is not up for up in (*ancestors, dataset))]


def length_of(dataset: object) -> int:
    """Return the length of `dataset`, or -1 if it has none."""
    return len(dataset) if isinstance(dataset, Sized) else -1
