"""What a dataset is made of, inside `Subset`, `ConcatDataset` and users' wrappers."""

from __future__ import annotations

import itertools
from collections.abc import Sized
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, Dataset, Subset

from s3stream.dataset.batched import Batched
from s3stream.dataset.channel import Channel
from s3stream.dataset.images import S3ImageDataset
from s3stream.dataset.routing import is_transparent

_PLAIN_BATCHING = (None, Subset.__getitems__, Batched.__getitems__)


def all_within(dataset: object, _above: tuple[object, ...] = ()) -> list[object]:
    """Itself too, and each once. Ours are not looked into."""
    parts = [] if isinstance(dataset, S3ImageDataset) else _parts(dataset, _above)
    found = (each for part in parts for each in all_within(part, (*_above, dataset)))
    return list({id(each): each for each in (dataset, *found)}.values())


def our_datasets(dataset: object) -> list[S3ImageDataset]:
    return [each for each in all_within(dataset) if isinstance(each, S3ImageDataset)]


def channels(dataset: object) -> list[Channel]:
    return [channel for part in our_datasets(dataset) for channel in part._channels]


def has_own_batching(dataset: Any) -> bool:
    """Its batches come from a `__getitems__` of the user's, which may do more than read each item."""
    while (method := getattr(type(dataset), "__getitems__", None)) is Subset.__getitems__:
        dataset = dataset.dataset
    return method not in _PLAIN_BATCHING


def likely_wrapped(dataset: Any, _above: tuple[object, ...] = ()) -> dict[int, Any]:
    """By each wrapper's `id`, the dataset that it holds, if it holds one of its own length.

    Most such wrappers add a transform and pass the index on. One that fetches by itself is left to that.
    """
    kind, parts = type(dataset), _parts(dataset, _above)
    if hasattr(kind, "prefetch") or getattr(kind, "__getitems__", None) not in _PLAIN_BATCHING:
        return {}
    guesses = {key: held for part in parts for key, held in likely_wrapped(part, (*_above, dataset)).items()}
    if isinstance(dataset, Subset | ConcatDataset):
        return guesses if is_transparent(dataset) else {**guesses, id(dataset): None}
    lengths = [len(each) if isinstance(each, Sized) else None for each in (dataset, *parts)]
    return {**guesses, id(dataset): parts[0]} if len(parts) == 1 and lengths[0] == lengths[1] else {}


def fingerprint(dataset: object, _above: tuple[object, ...] = ()) -> str:
    """Of which sample each index gives. Saved states hold it, so it must never change."""
    digest = xxhash.xxh3_128(b"%d;" % (len(dataset) if isinstance(dataset, Sized) else -1))
    if isinstance(dataset, S3ImageDataset):
        digest.update(dataset._rows.fingerprint().encode())
        return digest.hexdigest()
    if isinstance(dataset, Subset):
        digest.update(np.ascontiguousarray(np.asarray(dataset.indices), "<i8").data)
    parts = [fingerprint(part, (*_above, dataset)) for part in _parts(dataset, _above)]
    # The order of a wrapper's attributes means nothing.
    digest.update("".join(parts if isinstance(dataset, ConcatDataset) else sorted(parts)).encode())
    return digest.hexdigest()


def _parts(dataset: object, above: tuple[object, ...]) -> list[object]:
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    held: list[object] = []
    for value in getattr(dataset, "__dict__", {}).values():
        items = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else [value]
        )
        held += itertools.takewhile(lambda each: isinstance(each, Dataset), items)
    return [part for part in held if not any(part is each for each in (*above, dataset))]
