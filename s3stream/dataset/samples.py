"""ImageFolder's `samples` list, with no Python object kept for each row."""

from collections.abc import Sequence
from typing import SupportsIndex, overload

from s3stream.index.index import as_row
from s3stream.index.rows import ObjectLocations


class UrlLabelList(Sequence[tuple[str, int]]):
    """A read-only list of `(url, label)` pairs, each made when it is asked for. A slice is a real list."""

    def __init__(self, rows: ObjectLocations) -> None:
        self._rows = rows

    @overload
    def __getitem__(self, index: SupportsIndex) -> tuple[str, int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[tuple[str, int]]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> tuple[str, int] | list[tuple[str, int]]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = as_row(index, len(self))
        return self._rows.url(row), int(self._rows.labels[row])

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UrlLabelList | list):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self):,} samples: {', '.join(map(repr, self[:2]))}{', ...' * (len(self) > 2)}>"
