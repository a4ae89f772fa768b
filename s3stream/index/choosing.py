"""Which rows `select` and `split` take."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from s3stream.errors import RowError, UsageError
from s3stream.index import schema

Numbers = NDArray[np.int64]


def chosen(mask_or_rows: Any, length: int) -> Numbers:
    if isinstance(mask_or_rows, slice):
        return np.arange(length)[mask_or_rows]
    if isinstance(mask_or_rows, pa.Array | pa.ChunkedArray) and mask_or_rows.type == pa.bool_():
        mask_or_rows = mask_or_rows.fill_null(False)
    given = np.asarray(mask_or_rows)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise UsageError(
            "select takes True or False for each row, a list of row numbers, or a pyarrow expression."
        )
    if given.dtype.kind == "b":
        if len(given) != length:
            raise UsageError(f"The mask has {len(given):,} entries, and the index has {length:,} rows.")
        return np.flatnonzero(given)
    if len(given) == length > 2 and 0 <= given.min() <= given.max() <= 1:
        raise UsageError(
            "A 0 or 1 for each row would be taken for row numbers. Compare it, as in `values == 1`."
        )
    if len(beyond := given[(given >= length) | (given < -length)]):
        raise RowError(f"Row {beyond[0]} is out of range: there are {length:,} rows.")
    return given.astype(np.int64) % max(length, 1)


def stratified(strata: Numbers, fractions: Any, seed: int) -> list[Numbers]:
    """The rows are shuffled within their strata, laid end to end, and dealt out evenly.

    So each part gets its share of the whole and of each stratum, even where a stratum has a single row.
    """
    shares = list(fractions) if isinstance(fractions, list | tuple | np.ndarray) else []
    if not all(isinstance(each, Real) and float(each) > 0 for each in shares) or not math.isclose(
        sum(shares), 1
    ):
        raise UsageError(f"fractions must be above 0 and add up to 1, such as [0.9, 0.1], not {fractions!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}.")
    bits = np.random.PCG64(seed)  # numpy promises that its raw output never changes.
    distinct, stratum = np.unique(strata, return_inverse=True)
    left = np.lexsort((bits.random_raw(len(strata)), bits.random_raw(len(distinct))[stratum]))
    parts = []
    for number, share in enumerate(shares):
        is_taken = np.diff(np.floor(np.arange(len(left) + 1) * (share / sum(shares[number:])) + 0.5)) > 0
        parts.append(np.sort(left[is_taken]))
        left = left[~is_taken]
    return parts


def rarest_labels(labels: pa.Array) -> Numbers:
    """Of rows with several. -1 where there is none."""
    values = labels.flatten().to_numpy()
    rows = schema.owners(labels)
    order = np.lexsort((values, np.bincount(values)[values], rows))
    labelled, first = np.unique(rows[order], return_index=True)
    strata = np.full(len(labels), -1)
    strata[labelled] = values[order][first]
    return strata
