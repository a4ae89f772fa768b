"""The index in memory."""

from __future__ import annotations

import operator
import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, RowError, S3StreamWarning, UsageError
from s3stream.index import files, mapped, schema
from s3stream.store import ObjectRef


class Index:
    """One row per object, held in Arrow columns. Get one from `build_index`, `open` or `from_table`."""

    def __init__(self, _table: pa.Table, _digest: str | None = None, _origin: Path | None = None) -> None:
        if not isinstance(_table, pa.Table):
            raise UsageError("Use Index.open(path), Index.from_table(table) or build_index(source).")
        self._table = _table
        self._digest = _digest
        self._origin = _origin

    @classmethod
    def open(cls, path_or_url: str | os.PathLike[str]) -> Index:
        """Open an index file, also one that pandas, Polars or DuckDB has filtered or joined."""
        path = files.local_path(path_or_url)
        index, caveat = cls._open(path)
        if caveat:
            warnings.warn(f"{files.describe(path)} {caveat}", S3StreamWarning, stacklevel=2)
        return index

    @classmethod
    def from_table(cls, table: pa.Table) -> Index:
        """Make an index of a pyarrow table that has the index's columns."""
        if not isinstance(table, pa.Table):
            raise UsageError(
                f"Expected a pyarrow Table, not a {type(table).__name__}. Try pyarrow.table(...)."
            )
        table, caveat = schema.conform(table, "The table")
        if caveat:
            warnings.warn(f"The table {caveat}", S3StreamWarning, stacklevel=2)
        return cls(table)

    def save(self, path_or_url: str | os.PathLike[str]) -> None:
        """Write it as Parquet. A file that is there stays whole until the new one is."""
        files.write_parquet(self._table, files.local_path(path_or_url))

    @property
    def table(self) -> pa.Table:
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
        return _whole(self._table["key"])

    @classmethod
    def _open(cls, path: Path) -> tuple[Index, str]:
        with files.reading(path) as file:
            digest = mapped.file_digest(file)
            if copy := mapped.find_or_make(digest, lambda: files.read_parquet(file, path)):
                return cls(copy.table, digest, path.absolute()), copy.caveat
            table, caveat = files.read_parquet(file, path)
            return cls(table), caveat

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the name of the mapped copy, not the rows, unless no copy can be written."""
        digest = self._digest or mapped.table_digest(self._table)
        known = self._digest and mapped.find(digest, verify=False)
        if not known and not mapped.find_or_make(digest, lambda: schema.Conformed(self._table, "")):
            return Index, (self._table,)
        self._digest = digest
        return _reopen, (digest, self._origin)


class Rows:
    """An index's rows one at a time, for the dataset, with no Python object kept per row."""

    def __init__(self, index: Index) -> None:
        table = index.table
        sources = _whole(table["source"])
        self.sources: list[str] = sources.dictionary.to_pylist()
        self.labels: NDArray[np.int64] = _whole(table["label"]).to_numpy()
        self.source_numbers: NDArray[np.int32] = sources.indices.to_numpy()
        self.sizes: NDArray[np.int64] = _whole(table["size"]).to_numpy()
        self.keys, self.etags = _whole(table["key"]), _whole(table["etag"])
        self._index = index
        self._fingerprint: str | None = None

    @property
    def root(self) -> str:
        """Of several sources, the part that they share."""
        shared = os.path.commonprefix(self.sources)  # noqa: RUF071 (cut back to a folder below)
        return shared[: shared.rfind("/") + 1]

    def fingerprint(self) -> str:
        """Of each row's key, ETag and label, not its source. Saved states hold it: it must never change."""
        if self._fingerprint is None:
            digest = xxhash.xxh3_128()
            for column in (self.labels, *text_parts(self.keys), *text_parts(self.etags)):
                digest.update(np.ascontiguousarray(column, column.dtype.newbyteorder("<")).data)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def source(self, row: int) -> str:
        return self.sources[int(self.source_numbers[row])]

    def size(self, row: int) -> int:
        return int(self.sizes[row])

    def ref(self, row: int) -> ObjectRef:
        return ObjectRef(self.keys[row].as_py(), self.size(row), self.etags[row].as_py())

    def url(self, row: int) -> str:
        return f"{self.source(row)}{self.keys[row].as_py()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._index,)


def as_row(index: SupportsIndex, length: int) -> int:
    """A row number from a Python, numpy or torch integer, which may count from the end."""
    try:
        row = operator.index(index)
    except TypeError:
        raise RowError(f"A row must be one whole number, not a {type(index).__name__}.") from None
    if not -length <= row < length:
        raise RowError(f"Row {row} is out of range: there are {length:,} rows.")
    return row % length


def text_parts(column: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The lengths of a column's texts, and their bytes end to end."""
    if not len(column):
        return np.zeros(0, np.int64), np.zeros(0, np.uint8)
    _, offsets, text = column.buffers()
    ends = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    return np.diff(ends), np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]]


def _whole(column: pa.ChunkedArray) -> pa.Array:
    # `combine_chunks` would copy a single chunk too, out of the shared map.
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _reopen(digest: str, origin: Path | None) -> Index:
    if copy := mapped.find(digest, verify=False):
        return Index(copy.table, digest, origin)
    if origin is not None and (index := Index._open(origin)[0])._digest == digest:
        return index
    raise BadIndexError(
        "A pickled index names rows that are not on this machine: its file has changed, or it never had one. "
        "Save the index to a file, and open that file here."
    )
