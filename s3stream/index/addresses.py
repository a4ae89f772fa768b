"""An index's rows as the cache knows them: by where each object really lies, whatever prefix was indexed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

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

    def one(self, row: int) -> tuple[bytes, bytes, int]:
        rows = self._rows
        address = self._prefixes[rows.source_numbers[row]] + rows.keys[row].as_py().encode()
        return address, rows.etags[row].as_py().encode(), rows.size(row)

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
