"""An index's rows as the cache knows them: by where each object really lies, whatever prefix was indexed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from s3stream.index.rows import Rows, text_parts

_CHUNK = 1 << 14


class Addresses:
    """`prefixes` has the address of each of the rows' sources."""

    def __init__(self, rows: Rows, prefixes: list[str]) -> None:
        self._rows, self._prefixes = rows, [prefix.encode() for prefix in prefixes]
        self.title = rows.root

    def fingerprint(self) -> str:
        sources = xxhash.xxh3_128_hexdigest(self._rows.source_numbers.data)
        return f"{self._prefixes} {sources} {self._rows.fingerprint()}"

    def sizes(self) -> NDArray[np.int64]:
        return self._rows.sizes

    def identify(self, rows: Sequence[int]) -> Iterator[tuple[bytes, bytes, int]]:
        """Yield the address, ETag and size of each row. Rows must not be negative."""
        if not len(rows):
            return
        sources, sizes, key_ends, keys, etag_ends, etags = self._buffers
        for row in rows:
            address = self._prefixes[sources[row]] + keys[key_ends[row] : key_ends[row + 1]]
            yield address, etags[etag_ends[row] : etag_ends[row + 1]].tobytes(), sizes[row]

    @functools.cached_property
    def _buffers(self) -> tuple[memoryview, ...]:
        """The columns as memoryviews, which are many times quicker to index than Arrow or numpy arrays."""
        rows = self._rows
        return (
            rows.source_numbers.data,
            rows.sizes.data,
            *_text_buffers(rows.keys),
            *_text_buffers(rows.etags),
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_buffers"}

    def chunks(self) -> Iterator[tuple[Iterable[bytes], Iterable[bytes]]]:
        binary = pa.large_binary()
        prefixes, nothing = pa.array(self._prefixes, binary), pa.scalar(b"", binary)
        for start in range(0, len(self._rows.sizes), _CHUNK):
            part = slice(start, start + _CHUNK)
            keys, etags = self._rows.keys[part].cast(binary), self._rows.etags[part].cast(binary)
            joined = pc.binary_join_element_wise(
                prefixes.take(self._rows.source_numbers[part]), keys, nothing
            )
            yield joined.to_numpy(zero_copy_only=False), etags.to_numpy(zero_copy_only=False)

    def without_etag(self) -> int:
        return int(np.count_nonzero(text_parts(self._rows.etags)[0] == 0))


def _text_buffers(column: pa.Array) -> tuple[memoryview, memoryview]:
    """Return the offsets and the bytes of a large-string column."""
    _, offsets, text = column.buffers()
    ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return ends.data, memoryview(text or b"")
