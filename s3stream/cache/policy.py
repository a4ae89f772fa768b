"""The rules for what the cache keeps, and in which form. Nothing here does I/O."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from s3stream.cache.entry import ETAG_BITS, TRAILER_BYTES, ObjectIds, ParsedCacheFileNames
from s3stream.cache.manifest import DatasetKeepListShard

BLOCK = 4096
_OVERHEAD_PER_TIER = 20 * BLOCK
_OVERHEAD_PER_ROW = 96  # A row takes this much in its shard's directory and in the manifest.


class CacheSpaceNeeded(NamedTuple):
    """The bytes that a dataset needs to cache all of its rows, and the number of those rows."""

    size: int
    rows: int


class CacheHeadroom(NamedTuple):
    """The bytes per row that a cache tier has to spare once all open datasets are fully cached."""

    bytes_per_row: int  # Negative if they do not fit.
    recipes: int  # How many different forms they read. Each form may have its own pixels of one object.


def footprint(body_bytes: int) -> int:
    """Return the space that an entry with a body of this size takes on disk."""
    return -(-(body_bytes + TRAILER_BYTES) // BLOCK) * BLOCK


def space_needed(sizes: NDArray[np.int64], at_least: int) -> CacheSpaceNeeded:
    """Return the cache space that objects of these sizes need, counting each as `at_least` bytes or more."""
    blocks = (np.maximum(sizes, at_least) + (TRAILER_BYTES + BLOCK - 1)) // BLOCK
    return CacheSpaceNeeded(int(blocks.sum()) * BLOCK, len(sizes))


def headroom(budget: int, datasets: Iterable[CacheSpaceNeeded], recipes: int = 1) -> CacheHeadroom:
    size, rows = map(sum, zip(*datasets, CacheSpaceNeeded(_OVERHEAD_PER_TIER, 0), strict=True))
    return CacheHeadroom((budget - size) // max(rows, 1) - _OVERHEAD_PER_ROW, recipes)


def max_pixel_bytes(object_size: int, typical_pixel_bytes: int, headroom: CacheHeadroom) -> float:
    """Return the most bytes that one object's decoded pixels may take in a tier, leaving room for other rows.

    It is -inf if the encoded bytes must be cached instead. The limit is for each row, because an image's
    shape is unknown until it has been fetched.
    """
    if headroom.bytes_per_row >= 0:
        return footprint(max(object_size, typical_pixel_bytes)) + headroom.bytes_per_row
    recipes = max(headroom.recipes, 1)
    return footprint(object_size) // recipes if object_size >= typical_pixel_bytes * recipes else -math.inf


def unused(
    names: ParsedCacheFileNames,
    opened: Sequence[DatasetKeepListShard],
    closed: Sequence[DatasetKeepListShard],
) -> NDArray[np.bool_]:
    """Return a mask of the cache entries that no dataset needs. `closed` has the most recently used first.

    A closed dataset does not need an entry if a more recent one lists another version of the same object.
    """
    needed = np.zeros(len(names.forms), bool)
    overwritten = needed.copy()
    for number, shard in enumerate([*opened, *closed]):
        is_open = number < len(opened)
        if shard.object_ids is not None:
            listed = _isin_sorted(names.object_ids, shard.object_ids)
            needed |= listed & np.isin(names.forms, shard.forms or []) & (is_open | ~overwritten)
            shift = np.uint64(ETAG_BITS)
            overwritten |= ~listed & _isin_sorted(names.object_ids >> shift, shard.object_ids >> shift)
        elif is_open:
            needed |= True if shard.forms is None else np.isin(names.forms, shard.forms)
    return ~needed


def listed_by(names: ParsedCacheFileNames, shard: DatasetKeepListShard) -> NDArray[np.bool_]:
    """Return a mask of the cache entries whose object ID and format are both in a dataset's manifest."""
    return _isin_sorted(names.object_ids, shard.object_ids) & np.isin(names.forms, shard.forms or [])


def _isin_sorted(values: ObjectIds, ordered: ObjectIds | None) -> NDArray[np.bool_]:
    if ordered is None or not len(ordered):
        return np.zeros(len(values), bool)
    return np.asarray(ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values)
