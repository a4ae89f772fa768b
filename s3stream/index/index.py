"""The `Index` class."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, RowError, S3StreamWarning, UsageError, printable
from s3stream.index import mapped, parquet, remote, schema, subsets
from s3stream.index.relocation import relocate
from s3stream.index.remote import Location
from s3stream.index.validation import ValidatedIndexTable, validate
from s3stream.store import S3Options, StoreFactory


class Index:
    """The list of a dataset's objects, with one row for each: its key, size, ETag and label.

    Get one from `build_index`, `Index.open` or `Index.from_table`.
    """

    def __init__(
        self,
        _table: pa.Table,
        _digest: str | None = None,
        _path: Path | None = None,
        _new_source: str | None = None,
    ) -> None:
        if not isinstance(_table, pa.Table):
            raise UsageError("Use Index.open(path), Index.from_table(table) or build_index(source).")
        self._table = _table if _new_source is None else relocate(_table, _new_source)
        # A pickle holds only these: the mapped copy's name, the file that it was made from, and `source=`.
        self._digest, self._path, self._new_source = _digest, _path, _new_source

    @classmethod
    def open(
        cls,
        path_or_url: Location,
        source: Location | None = None,
        *,
        s3: S3Options | None = None,
        filesystem: Any = None,
    ) -> Index:
        """Open an index file, including one that pandas, Polars or DuckDB has filtered or joined.

        Args:
            path_or_url: The file. A remote file is downloaded once, and again when it changes.
            source: A copy of the data, to read in place of the folder that was indexed.
            s3, filesystem: How to reach a URL.
        """
        stores, subject = StoreFactory(s3, filesystem), f"The index {remote.describe(path_or_url)}"
        if remote.is_url(path_or_url):
            with remote.cached_download(os.fspath(path_or_url), stores) as path:
                (table, warning), digest = _load(path, subject)
        else:
            path = Path(path_or_url).expanduser()
            (table, warning), digest = _load(path, subject)
        if warning:
            warnings.warn(f"{subject} {warning}", S3StreamWarning, stacklevel=2)
        new_source = None if source is None else stores.source(source)
        return cls(table, digest, path.absolute() if digest else None, new_source)

    @classmethod
    def from_table(cls, table: Any) -> Index:
        """Make an index from a pyarrow table or a DataFrame that has the index's columns."""
        table, warning = validate(schema.to_arrow(table), "The table")
        if warning:
            warnings.warn(f"The table {warning}", S3StreamWarning, stacklevel=2)
        return cls(table)

    def save(self, path_or_url: Location, *, s3: S3Options | None = None, filesystem: Any = None) -> None:
        """Write the index as a Parquet file. An existing file is replaced only when the new one is complete.

        `s3` and `filesystem` say how to reach a URL.
        """
        if remote.is_url(path_or_url):
            with remote.staged_upload(os.fspath(path_or_url), StoreFactory(s3, filesystem)) as path:
                parquet.write(self._table, path)
        else:
            parquet.write(self._table, Path(path_or_url).expanduser())

    def select(self, mask_or_rows: Any) -> Index:
        """Return an index of some of the rows, with the same classes and labels.

        Args:
            mask_or_rows: A boolean mask, a list of row numbers, a slice or a pyarrow expression.
        """
        if not isinstance(mask_or_rows, pc.Expression):
            return Index.from_table(self._table.take(subsets.selected_rows(mask_or_rows, len(self))))
        try:
            return Index.from_table(self._table.filter(mask_or_rows))
        except (pa.ArrowException, TypeError) as error:
            cause = printable(str(error).partition("\n")[0][:200])
            raise UsageError(f"The expression cannot be applied to the index's columns: {cause}.") from None

    def split(self, fractions: Sequence[float], seed: int = 0, by: str | None = None) -> list[Index]:
        """Split the rows at random into one index for each fraction.

        Args:
            fractions: The share of each part, such as `[0.9, 0.1]`.
            seed: The same seed gives the same parts.
            by: A column, such as "key" or "patient". A row's part then depends only on its value there, so
                new data moves no old row, and rows with the same value stay together. The parts get about
                their shares. Without `by`, each part gets its exact share of the whole, and its share of
                every class, but adding or removing any row reshuffles all the parts.
        """
        if by is not None:
            parts = [self.select(rows) for rows in subsets.split_by_value(self._table, by, fractions, seed)]
            if len(self) and not all(parts):
                message = f"A part of the split is empty, because the column '{by}' has too few values."
                warnings.warn(printable(message), S3StreamWarning, stacklevel=2)
            return parts
        if schema.is_multilabel(self._table.schema):
            strata = subsets.rarest_labels(schema.as_array(self._table["labels"]))
        else:
            strata = self._table["label"].to_numpy()
        return [self.select(rows) for rows in subsets.stratified_split(strata, fractions, seed)]

    @property
    def table(self) -> pa.Table:
        """The index's rows, as a pyarrow table."""
        return self._table

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels. The list is empty for an unlabelled index."""
        return list(schema.class_names(self._table))

    def key(self, i: SupportsIndex) -> str:
        """Return the key of row `i`, relative to the row's source."""
        return str(self._keys[as_row(i, len(self))].as_py())

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} objects in {len(schema.class_names(self._table)):,} classes>"

    @cached_property
    def _keys(self) -> pa.Array:
        return schema.as_array(self._table["key"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a reference to the index's memory-mapped file, or the table if no file can be written."""
        if self._digest is None or not mapped.exists(self._digest):
            digest = mapped.table_digest(self._table)
            # The copy is not deleted while it is mapped, so a worker will still find it.
            self._copy = mapped.find_or_create(digest, lambda: ValidatedIndexTable(self._table, ""))
            if not self._copy:
                return Index, (self._table,)
            self._digest, self._new_source = digest, None
        return _reopen, (self._digest, self._path, self._new_source)


def as_row(index: SupportsIndex, length: int) -> int:
    """Convert a Python, numpy or torch integer to a row number. A negative one counts from the end."""
    try:
        row = operator.index(index)
    except TypeError:
        raise RowError(f"A row must be one whole number, not a {type(index).__name__}.") from None
    if not -length <= row < length:
        raise RowError(f"Row {row} is out of range: there are {length:,} rows.")
    return row % length


def _load(path: Path, subject: str) -> tuple[ValidatedIndexTable, str | None]:
    """Return an index file's table, and the digest of its memory-mapped cache file (None if unwritable)."""
    with parquet.open_file(path) as file:
        digest = mapped.file_digest(file)
        if copy := mapped.find_or_create(digest, lambda: parquet.read(file, subject)):
            return copy, digest
        return parquet.read(file, subject), None


def _reopen(digest: str, path: Path | None, new_source: str | None) -> Index:
    """Unpickle an index. Pickles refer to this function by name, so it must not be moved or renamed."""
    if copy := mapped.find(digest, verify=False):
        return Index(copy.table, digest, path, new_source)
    if path is not None:
        copy, current_digest = _load(path, parquet.describe(path))
        if current_digest == digest:
            return Index(copy.table, digest, path, new_source)
    raise BadIndexError(
        "A pickled index refers to rows that are not on this machine: its file has changed, or it was never "
        "saved. Save the index to a file, and open that file here."
    )
