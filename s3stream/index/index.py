"""The `Index` class."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import operator
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, RowError, S3StreamWarning, UsageError, printable
from s3stream.index import schema, subsets
from s3stream.index.files import mapped, parquet, remote
from s3stream.index.files.remote import Location
from s3stream.index.joining import join_tables, without_overlap
from s3stream.index.origin import Origin, RecordedSelect, RecordedSplit
from s3stream.index.relocation import relocate
from s3stream.index.validation import ValidTable, validate
from s3stream.store import S3Options, StoreFactory


class Index:
    """The list of a dataset's objects, with one row for each: its key, size, ETag and label.

    Get one from `build_index`, `Index.open` or `Index.from_table`.
    """

    def __init__(
        self,
        _table: pa.Table,
        _digest: str | None = None,
        _origin: Origin | None = None,
        _new_source: str | None = None,
    ) -> None:
        if not isinstance(_table, pa.Table):
            raise UsageError("Use Index.open(path), Index.from_table(table) or build_index(source).")
        self._table = _table if _new_source is None else relocate(_table, _new_source)
        # A pickle holds only these: the mapped copy's name, how to make the copy again, and `source=`.
        self._digest, self._origin, self._new_source = _digest, _origin, _new_source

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
        return cls(*_read_file(path_or_url, StoreFactory(s3, filesystem), source))

    @classmethod
    def from_table(cls, table: Any) -> Index:
        """Make an index from a pyarrow table or a DataFrame that has the index's columns."""
        table, warning = validate(schema.to_arrow(table), "The table")
        if warning:
            warnings.warn(f"The table {warning}", S3StreamWarning, stacklevel=2)
        return cls(table)

    @classmethod
    def concat(cls, indexes: Iterable[Index]) -> Index:
        """Join indexes into one, with their rows in the given order. Classes are matched by name.

        Labels stay as they are if the indexes agree on them. Otherwise sorted lists of classes give one
        sorted list, as if everything had been indexed together. Other lists are added to the first.
        A column that an index lacks is empty in its rows. An image that an earlier index has is left out,
        with a warning. It is an error if its two rows differ, as in their label or ETag.
        """
        parts = list(indexes) if isinstance(indexes, Iterable) else []
        if not parts or not all(isinstance(part, Index) for part in parts):
            raise UsageError("concat takes a list of indexes. Open a file with Index.open first.")
        tables = [part.table for part in parts]
        return cls.from_table(without_overlap(join_tables(tables), tables))

    def save(self, path_or_url: Location, *, s3: S3Options | None = None, filesystem: Any = None) -> None:
        """Write the index as a Parquet file. An existing file is replaced only when the new one is complete.

        `s3` and `filesystem` say how to reach a URL.
        """
        if remote.is_url(path_or_url):
            with remote.staged_upload(os.fspath(path_or_url), StoreFactory(s3, filesystem)) as path:
                parquet.write(self._table, path)
                with parquet.open_file(path) as file:
                    digest = mapped.file_digest(file)
            if filesystem is None:
                self._origin = Origin(os.fspath(path_or_url), digest, s3=s3)
        else:
            parquet.write(self._table, Path(path_or_url).expanduser())

    def select(self, mask_or_rows: Any) -> Index:
        """Return an index of some of the rows, with the same classes and labels.

        Args:
            mask_or_rows: A boolean mask, a list of row numbers, a slice or a pyarrow expression.
        """
        if isinstance(mask_or_rows, pc.Expression):
            return self._take(subsets.matching_rows(self._table, mask_or_rows))
        return self._take(subsets.selected_rows(mask_or_rows, len(self)))

    def without(self, keys: Iterable[str]) -> Index:
        """Return an index of the rows that have none of these keys, with the same classes and labels.

        Args:
            keys: Keys as `target="key"` and `bad_keys()` give them, in a list, a set, an array or a column.
                Keys that the index does not have are ignored.
        """
        return self._take(subsets.rows_without(self._table, keys))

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
        parts = [
            self._take(rows, RecordedSplit(list(fractions), seed, by, number))
            for number, rows in enumerate(subsets.split_rows(self._table, fractions, seed, by))
        ]
        if by is not None and len(self) and not all(parts):
            message = f"A part of the split is empty, because the column '{by}' has too few values."
            warnings.warn(printable(message), S3StreamWarning, stacklevel=2)
        return parts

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

    def _take(self, rows: schema.IntArray, step: RecordedSplit | None = None) -> Index:
        table = Index.from_table(self._table.take(rows)).table
        return Index(table, None, self._origin and self._origin.then(step or RecordedSelect.of(rows)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a reference to the index's memory-mapped file, or the table if no file can be written."""
        if self._digest is None or not mapped.exists(self._digest):
            digest = mapped.table_digest(self._table)
            # The copy is not deleted while it is mapped, so a worker will still find it.
            self._copy = mapped.find_or_create(digest, lambda: ValidTable(self._table, ""))
            if not self._copy:
                return Index, (self._table,)
            self._digest, self._new_source = digest, None
        # A child process finds the copy. It would start more slowly if its pickle held a long selection.
        is_for_child = multiprocessing.context.get_spawning_popen() is not None
        origin = None if is_for_child and self._origin and self._origin.steps else self._origin
        return _reopen, (self._digest, origin, self._new_source)


def as_row(index: SupportsIndex, length: int) -> int:
    """Convert a Python, numpy or torch integer to a row number. A negative one counts from the end."""
    try:
        row = operator.index(index)
    except TypeError:
        raise RowError(f"A row must be one whole number, not a {type(index).__name__}.") from None
    if not -length <= row < length:
        raise RowError(f"Row {row} is out of range: there are {length:,} rows.")
    return row % length


def _read_file(
    location: Location, stores: StoreFactory, source: Location | None = None
) -> tuple[pa.Table, str, Origin, str | None]:
    """Read an index file, and return the arguments of `Index` for it."""
    (table, warning), digest, path = _load(location, stores)
    if warning:
        warnings.warn(f"The index {remote.describe(location)} {warning}", S3StreamWarning, stacklevel=3)
    new_source = None if source is None else stores.source(source)
    # A filesystem may hold credentials, which must not reach a pickle of the index.
    if remote.is_url(location) and stores.filesystem is None:
        origin = Origin(os.fspath(location), digest, new_source, stores.s3)
    else:
        origin = Origin(str(path.absolute()), digest, new_source)
    return table, digest, origin, new_source


def _load(location: Location, stores: StoreFactory) -> tuple[ValidTable, str, Path]:
    """Return an index file's table, which is memory-mapped if possible, its digest and its local path."""
    subject = f"The index {remote.describe(location)}"
    with (
        remote.cached_download(os.fspath(location), stores)
        if remote.is_url(location)
        else contextlib.nullcontext(Path(location).expanduser()) as path,
        parquet.open_file(path) as file,
    ):
        digest = mapped.file_digest(file)
        copy = mapped.find_or_create(digest, lambda: parquet.read(file, subject))
        return copy or parquet.read(file, subject), digest, path


def _reopen(digest: str, origin: Origin | None, new_source: str | None) -> Index:
    """Unpickle an index. On another machine, make it again from its origin."""
    if copy := mapped.find(digest, verify=False):
        return Index(copy.table, digest, origin, new_source)
    if origin is None or not (remote.is_url(origin.location) or os.path.exists(origin.location)):
        raise BadIndexError(
            "A pickled index refers to rows that are not on this machine. Save the index to a URL that all "
            "machines can read without filesystem=, such as s3://bucket/train.parquet, and give the dataset "
            "that URL."
        )
    (table, _), file_digest, _ = _load(origin.location, StoreFactory(origin.s3))
    if file_digest != origin.file_digest:
        raise BadIndexError(
            f"The index {remote.describe(origin.location)} has changed since a pickled dataset opened it. "
            "Start the job again, and give each new index a new name."
        )
    if not origin.steps:
        return Index(table, file_digest, origin, origin.new_source)
    index = Index(table, _new_source=origin.new_source)
    for step in origin.steps:
        index = Index.from_table(index.table.take(step.rows(index.table)))
    return Index(index.table, None, origin)
