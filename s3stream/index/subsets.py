"""The row numbers that `Index.select`, `Index.without` and `Index.split` take."""

import math
import re
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from s3stream.errors import RowError, S3StreamWarning, UsageError, printable
from s3stream.index.schema import IntArray, as_array, is_multilabel, list_rows

_CHUNK_ROWS = 1 << 16
_ROW_COLUMN = "s3stream.row"
_COUNTED_SHARD = re.compile(r"-of-\d+[^/]*\.(parquet|tar)/")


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
            raise UsageError(
                f"The mask has {len(values):,} entries, but the index has {length:,} rows. "
                "Give one entry for each row."
            )
        return np.flatnonzero(values)
    if len(values) == length > 2 and 0 <= values.min() <= values.max() <= 1:
        raise UsageError("A mask of 0s and 1s would be read as row numbers. Pass `values == 1` instead.")
    if len(out_of_range := values[(values >= length) | (values < -length)]):
        raise RowError(f"Row {out_of_range[0]} is out of range: there are {length:,} rows.")
    return values.astype(np.int64) % max(length, 1)


def matching_rows(table: pa.Table, expression: pc.Expression) -> IntArray:
    try:
        matching = table.append_column(_ROW_COLUMN, pa.array(np.arange(len(table)))).filter(expression)
    except (pa.ArrowException, TypeError) as error:
        cause = printable(str(error).partition("\n")[0][:200])
        raise UsageError(f"The expression cannot be applied to the index's columns: {cause}.") from None
    return np.asarray(matching[_ROW_COLUMN], np.int64)


def rows_without(table: pa.Table, keys: Any) -> IntArray:
    """Return the numbers of the rows whose key is not among `keys`."""
    texts = _as_texts(keys)
    is_named = pc.is_in(table["key"], texts)
    if len(texts) and not pc.any(is_named).as_py():
        for source in as_array(table["source"]).dictionary.to_pylist():
            if (first := texts[0].as_py() or "").startswith(source):
                example = first.removeprefix(source)
                raise UsageError(printable(f"without takes keys, such as '{example}', not URLs or paths."))
    return np.flatnonzero(np.asarray(pc.invert(is_named)))


def _as_texts(keys: Any) -> pa.Array | pa.ChunkedArray:
    refusal = (
        "without takes a list or an array of keys, which are text. To choose rows by number, use select."
    )
    if (
        isinstance(keys, str | bytes | pa.Table)
        or not isinstance(keys, Iterable)
        or getattr(keys, "ndim", 1) != 1
    ):
        raise UsageError(refusal)
    try:
        texts = keys if isinstance(keys, pa.Array | pa.ChunkedArray) else pa.array(list(keys))
        dtype = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
        if not len(texts):
            return pa.array([], pa.large_string())
        if dtype in (pa.string(), pa.large_string(), pa.string_view()):
            return texts.cast(pa.large_string())
    except (pa.ArrowException, UnicodeError):
        pass
    raise UsageError(refusal)


def split_rows(table: pa.Table, fractions: Any, seed: int, by: str | None) -> list[IntArray]:
    """Return the row numbers of each part of `Index.split`."""
    if by is not None:
        return split_by_value(table, by, fractions, seed)
    if is_multilabel(table.schema):
        return stratified_split(rarest_labels(as_array(table["labels"])), fractions, seed)
    return stratified_split(table["label"].to_numpy(), fractions, seed)


def stratified_split(strata: IntArray, fractions: Any, seed: int) -> list[IntArray]:
    """Return the row numbers of each part of a split. `strata` holds each row's class.

    The rows are grouped by class and shuffled within it, and each part takes evenly spaced rows. So a part
    gets its share of the whole and of each class, even if classes have a single row.
    """
    shares = _check_split(fractions, seed)
    bits = np.random.PCG64(seed)  # numpy promises that its raw output never changes.
    distinct, stratum = np.unique(strata, return_inverse=True)
    rest = np.lexsort((bits.random_raw(len(strata)), bits.random_raw(len(distinct))[stratum]))
    parts = []
    for number, share in enumerate(shares):
        is_taken = np.diff(np.floor(np.arange(len(rest) + 1) * (share / sum(shares[number:])) + 0.5)) > 0
        parts.append(np.sort(rest[is_taken]))
        rest = rest[~is_taken]
    return parts


def split_by_value(table: pa.Table, column: Any, fractions: Any, seed: int) -> list[IntArray]:
    """Return the row numbers of each part of a split in which a row's part depends only on `column`.

    A hash of the seed and the value gives a point between 0 and 1, and each part owns an interval of those.
    Users rely on getting the same parts in later releases, so the hash must not change.
    """
    shares = _check_split(fractions, seed)
    if table.column_names.count(column) != 1:
        names = ", ".join(table.column_names[:30])
        raise UsageError(printable(f"by must name one of the index's columns ({names}), not {column!r}."))
    values = as_array(table[column])
    if pa.types.is_nested(values.type):
        message = f"The column '{column}' has several values in a row. Split by a column that has one."
        raise UsageError(printable(message))
    if (row := pc.index(values.is_null(nan_is_null=True), True).as_py()) >= 0:
        message = f"{table['key'][row]} has no value in '{column}'. Fill it in, or `select` the other rows."
        raise UsageError(printable(message))
    if column == "key" and len(table) and _COUNTED_SHARD.search(key := table["key"][0].as_py()):
        message = (
            f"Keys such as {key} change when shards are added, and their rows would then change parts. Split "
            "by a column that stays with its image, or save these parts and do not split again."
        )
        warnings.warn(printable(message), S3StreamWarning, stacklevel=4)
    chunks = (values[start : start + _CHUNK_ROWS].to_pylist() for start in range(0, len(values), _CHUNK_ROWS))
    hashes = np.fromiter((_hash(value, seed) for chunk in chunks for value in chunk), np.uint64, len(values))
    parts = np.searchsorted(np.cumsum(shares[:-1], dtype=float), hashes / 2.0**64, side="right")
    return [np.flatnonzero(parts == number) for number in range(len(shares))]


def _hash(value: object, seed: int) -> int:
    # pandas turns 7 into 7.0 as soon as the column has a gap, and that must move no row.
    text = int(value) if isinstance(value, float) and value.is_integer() else value
    return xxhash.xxh3_64_intdigest(f"{int(seed)} {text}".encode())


def _check_split(fractions: Any, seed: int) -> list[Any]:
    """Validate the arguments of a split, and return `fractions` as a list."""
    shares = list(fractions) if isinstance(fractions, list | tuple | np.ndarray) else []
    are_positive = all(isinstance(share, Real) and float(share) > 0 for share in shares)
    if not are_positive or not math.isclose(sum(shares), 1):
        raise UsageError(f"fractions must be above 0 and add up to 1, such as [0.9, 0.1], not {fractions!r}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise UsageError(f"seed must be a non-negative integer, not {seed!r}.")
    return shares


def rarest_labels(label_lists: pa.Array) -> IntArray:
    """Return the rarest label of each row of a multi-label index, or -1 for a row that has none."""
    labels, rows = label_lists.flatten().to_numpy(), list_rows(label_lists)
    _, positions, counts = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((labels, counts[positions], rows))
    labelled_rows, first = np.unique(rows[order], return_index=True)
    rarest = np.full(len(label_lists), -1)
    rarest[labelled_rows] = labels[order][first]
    return rarest
