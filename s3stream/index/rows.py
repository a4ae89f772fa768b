"""An index's rows one at a time, for the dataset, with no Python object kept per row."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from s3stream.index import schema
from s3stream.index.index import Index
from s3stream.index.relocation import shared_folder
from s3stream.store import ObjectRef


class Rows:
    """Each row's own object, or with `pair` its partner of that name."""

    def __init__(self, index: Index, pair: str = "") -> None:
        table = index.table

        def column(name: str) -> pa.Array:
            name = schema.column_of(pair, name)
            return schema.whole(table[name]) if name in table.column_names else None

        self.sources: list[str] = column("source").dictionary.to_pylist()
        self.labels: NDArray[np.int64] = schema.whole(table["label"]).to_numpy()
        self.source_numbers: NDArray[np.int32] = column("source").indices.to_numpy()
        self.sizes: NDArray[np.int64] = column("size").to_numpy()
        self.keys, self.etags, self._originals = column("key"), column("etag"), column(schema.COPY_OF)
        self._index, self._pair = index, pair
        self._fingerprint: str | None = None

    @property
    def root(self) -> str:
        """Of several sources, the part that they share."""
        return shared_folder(self.sources)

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
        """A copy has ETags of its own, so the original's are not held against it."""
        is_copy = self._originals is not None and self._originals[row].as_py() not in (None, self.source(row))
        return ObjectRef(self.keys[row].as_py(), self.size(row), "" if is_copy else self.etags[row].as_py())

    def are_copies(self) -> NDArray[np.bool_]:
        if self._originals is None:
            return np.zeros(len(self.sizes), bool)
        numbers = {source: number for number, source in enumerate(self.sources)}
        same = np.array([*(numbers.get(each, -1) for each in self._originals.dictionary.to_pylist()), -1])
        original = self._originals.indices.fill_null(-1).to_numpy()
        return np.asarray((original >= 0) & (same[original] != self.source_numbers))

    def url(self, row: int) -> str:
        return f"{self.source(row)}{self.keys[row].as_py()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._index, self._pair)


def parts_of(index: Index) -> dict[str, Rows]:
    """The rows' own objects under "", and each pair's under its name."""
    return {pair: Rows(index, pair) for pair in ["", *schema.pairs_in(index.table.column_names)]}


def text_parts(column: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The lengths of a column's texts, and their bytes end to end."""
    if not len(column):
        return np.zeros(0, np.int64), np.zeros(0, np.uint8)
    _, offsets, text = column.buffers()
    ends = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    return np.diff(ends), np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]]
