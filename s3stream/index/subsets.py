"""The row numbers that `Index.select` and `Index.split` take."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from s3stream.errors import RowError, UsageError
from s3stream.index.schema import IntArray, list_rows


def selected_rows(mask_or_rows: Any, length: int) -> IntArray:
    """Convert a mask, a slice or a list of row numbers to an array of row numbers below `length`."""
    if isinstance(mask_or_rows, slice):
        return np.arange(length)[mask_or_rows]
    if isinstance(mask_or_rows, pa.Array | pa.ChunkedArray) and mask_or_rows.type == pa.bool_():
        mask_or_rows = mask_or_rows.fill_null(False)
    values = np.asarray(mask_or_rows)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise UsageError("select takes a boolean mask, a list of row numbers, or a pyarrow expression.")
    if values.dtype.kind == "b":
        if len(values) != length:
            raise UsageError(f"The mask has {len(values):,} entries, but the index has {length:,} rows.")
        return np.flatnonzero(values)
    if len(values) == length > 2 and 0 <= values.min() <= values.max() <= 1:
        raise UsageError("A mask of 0s and 1s would be read as row numbers. Pass `values == 1` instead.")
    if len(out_of_range := values[(values >= length) | (values < -length)]):
        raise RowError(f"Row {out_of_range[0]} is out of range: there are {length:,} rows.")
    return values.astype(np.int64) % max(length, 1)


def stratified_split(strata: IntArray, fractions: Any, seed: int) -> list[IntArray]:
    """Return the row numbers of each part of a split. `strata` holds each row's class.

    The rows are grouped by class and shuffled within it, and each part takes evenly spaced rows. So a part
    gets its share of the whole and of each class, even if classes have a single row.
    """
    shares = list(fractions) if isinstance(fractions, list | tuple | np.ndarray) else []
    are_positive = all(isinstance(share, Real) and float(share) > 0 for share in shares)
    if not are_positive or not math.isclose(sum(shares), 1):
        raise UsageError(f"fractions must be above 0 and add up to 1, such as [0.9, 0.1], not {fractions!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"seed must be a non-negative integer, not {seed!r}.")
    bits = np.random.PCG64(seed)  # numpy promises that its raw output never changes.
    distinct, stratum = np.unique(strata, return_inverse=True)
    rest = np.lexsort((bits.random_raw(len(strata)), bits.random_raw(len(distinct))[stratum]))
    parts = []
    for number, share in enumerate(shares):
        is_taken = np.diff(np.floor(np.arange(len(rest) + 1) * (share / sum(shares[number:])) + 0.5)) > 0
        parts.append(np.sort(rest[is_taken]))
        rest = rest[~is_taken]
    return parts


def rarest_labels(label_lists: pa.Array) -> IntArray:
    """Return the rarest label of each row of a multi-label index, or -1 for a row that has none."""
    labels, rows = label_lists.flatten().to_numpy(), list_rows(label_lists)
    order = np.lexsort((labels, np.bincount(labels)[labels], rows))
    labelled_rows, first = np.unique(rows[order], return_index=True)
    rarest = np.full(len(label_lists), -1)
    rarest[labelled_rows] = labels[order][first]
    return rarest
