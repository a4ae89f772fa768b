"""What to keep, and in which form. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from s3stream.cache.entry import TRAILER_BYTES, VERSION_BITS, Marks, Names
from s3stream.cache.roster import Members

Mask = NDArray[np.bool_]

BLOCK = 4096
_FOLDER_BYTES = 20 * BLOCK
_BYTES_PER_ROW = 96  # In its shard's folder, and in the roster.


class Demand(NamedTuple):
    """What an open dataset may come to hold, before any share of what is left over."""

    size: int
    rows: int


class Outlook(NamedTuple):
    """What the open datasets leave each other in a tier."""

    surplus: int
    recipes: int
    """How many different forms they read. Each may keep its own pixels of one object."""


def footprint(body_bytes: int) -> int:
    return -(-(body_bytes + TRAILER_BYTES) // BLOCK) * BLOCK


def demand(sizes: NDArray[np.int64], at_least: int = 0) -> Demand:
    """Of objects with these sizes, if each is granted `at_least`."""
    blocks = (np.maximum(sizes, at_least) + (TRAILER_BYTES + BLOCK - 1)) // BLOCK
    return Demand(int(blocks.sum()) * BLOCK, len(sizes))


def surplus(budget: int, demands: Iterable[Demand]) -> int:
    """What is left for each row once all demands are met. Negative if they cannot be."""
    size, rows = map(sum, zip(*demands, Demand(_FOLDER_BYTES, 0), strict=True))
    return (budget - size) // max(rows, 1) - _BYTES_PER_ROW


def room_for_pixels(size: int, typical_pixels: int, outlook: Outlook) -> float:
    """The most that the pixels of an object of `size` may take, so that no other row is left without a place.

    An image's shape is unknown until it has been fetched, so no estimate could promise that.
    """
    if outlook.surplus >= 0:
        return footprint(max(size, typical_pixels)) + outlook.surplus
    recipes = max(outlook.recipes, 1)
    return footprint(size) // recipes if size >= typical_pixels * recipes else -math.inf


def unwanted(names: Names, opened: Sequence[Members], closed: Sequence[Members]) -> Mask:
    """The entries that no dataset lists, or only closed ones that a later one knows to be overwritten.

    `closed` begins with the most recently used.
    """
    wanted = np.zeros(len(names.marks), bool)
    overwritten = wanted.copy()
    for number, members in enumerate([*opened, *closed]):
        is_open = number < len(opened)
        if members.marks is not None:
            listed = _among(names.marks, members.marks)
            wanted |= listed & np.isin(names.forms, members.forms or []) & (is_open | ~overwritten)
            shift = np.uint64(VERSION_BITS)
            overwritten |= ~listed & _among(names.marks >> shift, members.marks >> shift)
        elif is_open:
            wanted |= True if members.forms is None else np.isin(names.forms, members.forms)
    return ~wanted


def listed_by(names: Names, members: Members) -> Mask:
    """The entries that a roster names one by one."""
    if members.marks is None:
        return np.zeros(len(names.marks), bool)
    return _among(names.marks, members.marks) & np.isin(names.forms, members.forms or [])


def _among(values: Marks, ordered: Marks) -> Mask:
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: Mask = ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values
    return found
