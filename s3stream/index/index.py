"""The index in memory."""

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
from s3stream.index import choosing, files, mapped, remote, schema
from s3stream.index.relocation import relocated
from s3stream.index.remote import Location
from s3stream.store import S3Options, StoreFactory


class Index:
    """One row per object, held in Arrow columns. Get one from `build_index`, `open` or `from_table`."""

    def __init__(self, _table: pa.Table, _digest: str | None = None, _origin: Path | None = None) -> None:
        if not isinstance(_table, pa.Table):
            raise UsageError("Use Index.open(path), Index.from_table(table) or build_index(source).")
        self._table = _table
        self._digest = _digest
        self._origin = _origin
        self._copy_at: str | None = None

    @classmethod
    def open(
        cls,
        path_or_url: Location,
        source: Location | None = None,
        *,
        s3: S3Options | None = None,
        filesystem: Any = None,
    ) -> Index:
        """Open an index file, also one that pandas, Polars or DuckDB has filtered or joined.

        `source` points it at a copy of the data. A remote file is downloaded once, and again when it changes.
        `s3` and `filesystem` say how to reach it.
        """
        access, name = StoreFactory(s3, filesystem), f"The index {remote.shown(path_or_url)}"
        if remote.is_url(path_or_url):
            with remote.kept(os.fspath(path_or_url), access) as path:
                index, caveat = cls._open(path, name)
        else:
            index, caveat = cls._open(files.local_path(path_or_url), name)
        if caveat:
            warnings.warn(f"{name} {caveat}", S3StreamWarning, stacklevel=2)
        return index if source is None else index._pointed_at(access.source(source))

    @classmethod
    def from_table(cls, table: Any) -> Index:
        """Make an index of a pyarrow table or a DataFrame that has the index's columns."""
        table, caveat = schema.conform(schema.as_table(table), "The table")
        if caveat:
            warnings.warn(f"The table {caveat}", S3StreamWarning, stacklevel=2)
        return cls(table)

    def save(self, path_or_url: Location, *, s3: S3Options | None = None, filesystem: Any = None) -> None:
        """Write it as Parquet. A file that is there stays whole until the new one is.

        `s3` and `filesystem` say how to reach a URL.
        """
        if remote.is_url(path_or_url):
            with remote.uploading(os.fspath(path_or_url), StoreFactory(s3, filesystem)) as path:
                files.write_parquet(self._table, path)
        else:
            files.write_parquet(self._table, files.local_path(path_or_url))

    def select(self, mask_or_rows: Any) -> Index:
        """The rows of a mask, a list of row numbers, a slice or a pyarrow expression. The classes stay."""
        if not isinstance(mask_or_rows, pc.Expression):
            return Index.from_table(self._table.take(choosing.chosen(mask_or_rows, len(self))))
        try:
            return Index.from_table(self._table.filter(mask_or_rows))
        except (pa.ArrowException, TypeError) as error:
            cause = printable(str(error).partition("\n")[0][:200])
            raise UsageError(f"The expression does not suit the index's columns: {cause}.") from None

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[Index]:
        """Parts of those shares, of each class too. The same rows and seed always give the same parts."""
        if schema.has_several_labels(self._table.schema):
            strata = choosing.rarest_labels(schema.whole(self._table["labels"]))
        else:
            strata = self._table["label"].to_numpy()
        return [self.select(rows) for rows in choosing.stratified(strata, fractions, seed)]

    @property
    def table(self) -> pa.Table:
        """The rows, as a pyarrow table."""
        return self._table

    @property
    def classes(self) -> list[str]:
        """Names by label. Empty for an unlabelled index."""
        return schema.stated_classes(self._table.schema, "The index") or []

    def key(self, i: SupportsIndex) -> str:
        """Row `i`'s key, relative to its source."""
        key: str = self._keys[as_row(i, len(self))].as_py()
        return key

    def __len__(self) -> int:
        rows: int = self._table.num_rows
        return rows

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} objects in {len(self.classes):,} classes>"

    @cached_property
    def _keys(self) -> pa.Array:
        return schema.whole(self._table["key"])

    @classmethod
    def _open(cls, path: Path, name: str) -> tuple[Index, str]:
        with files.reading(path) as file:
            digest = mapped.file_digest(file)
            if copy := mapped.find_or_make(digest, lambda: files.read_parquet(file, name)):
                return cls(copy.table, digest, path.absolute()), copy.caveat
            table, caveat = files.read_parquet(file, name)
            return cls(table), caveat

    def _pointed_at(self, source: str) -> Index:
        """It shares this index's mapped copy."""
        index = Index(relocated(self._table, source), self._digest, self._origin)
        index._copy_at = source if self._digest else None
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the name of the mapped copy, not the rows, unless no copy can be written."""
        if self._digest is None or not mapped.exists(self._digest):
            digest = mapped.table_digest(self._table)
            if not mapped.find_or_make(digest, lambda: schema.Conformed(self._table, "")):
                return Index, (self._table,)
            self._digest, self._copy_at = digest, None
        return _reopen, (self._digest, self._origin, self._copy_at)


def as_row(index: SupportsIndex, length: int) -> int:
    """A row number from a Python, numpy or torch integer, which may count from the end."""
    try:
        row = operator.index(index)
    except TypeError:
        raise RowError(f"A row must be one whole number, not a {type(index).__name__}.") from None
    if not -length <= row < length:
        raise RowError(f"Row {row} is out of range: there are {length:,} rows.")
    return row % length


def _reopen(digest: str, origin: Path | None, source: str | None) -> Index:
    index = None
    if copy := mapped.find(digest, verify=False):
        index = Index(copy.table, digest, origin)
    elif origin is not None:
        index = Index._open(origin, files.describe(origin))[0]
    if index is not None and index._digest == digest:
        return index if source is None else index._pointed_at(source)
    raise BadIndexError(
        "A pickled index names rows that are not on this machine: its file has changed, or it never had one. "
        "Save the index to a file, and open that file here."
    )
