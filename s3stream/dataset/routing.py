"""Which dataset, and which of its rows, an index leads to through `Subset` and `ConcatDataset`."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from s3stream.errors import RowError
from s3stream.index.index import as_row


class Routed:
    """Rows, grouped by the dataset that holds them."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[Any, list[int]]] = {}
        self.count = 0

    def add(self, part: Any, rows: list[int]) -> None:
        self._parts.setdefault(id(part), (part, []))[1].extend(rows)
        self.count += len(rows)

    def extend(self, other: Routed) -> None:
        for part, rows in other._parts.values():
            self.add(part, rows)

    def narrowed(self, keep: Callable[[Any, list[int]], list[int]]) -> Routed:
        """To the rows that `keep` returns for each dataset."""
        fewer = Routed()
        for part, rows in self._parts.values():
            if kept := keep(part, rows):
                fewer.add(part, kept)
        return fewer

    def overlaps(self, other: Routed) -> bool:
        shared = self._parts.keys() & other._parts.keys()
        return any(not set(self._parts[key][1]).isdisjoint(other._parts[key][1]) for key in shared)

    def prefetch(self) -> None:
        for part, rows in self._parts.values():
            part.prefetch(rows)

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """They are about to be read."""
        with contextlib.ExitStack() as stack:
            for part, rows in self._parts.values():
                if hasattr(type(part), "_expecting"):
                    stack.enter_context(part._expecting(rows))
                else:
                    part.prefetch(rows)
            yield


def route(dataset: Any, indices: Iterable[Any], guesses: Mapping[int, Any] = MappingProxyType({})) -> Routed:
    """To our datasets, and to wrappers that offer a `prefetch`. Odd indices are left for `__getitem__`.

    `guesses` has, by a wrapper's `id`, the dataset to which it probably passes its indices.
    """
    routed = Routed()
    for index in indices:
        part = dataset
        with contextlib.suppress(RowError):
            while is_transparent(part) or id(part) in guesses:
                if isinstance(part, Subset | ConcatDataset):
                    part, index = step_into(part, as_row(index, len(part)))
                else:
                    part = guesses[id(part)]
            # Of the type, since a wrapper may pass on attributes of a dataset whose rows are not its own.
            if hasattr(type(part), "prefetch"):
                routed.add(part, [as_row(index, len(part))])
    return routed


def is_transparent(dataset: object) -> bool:
    read = getattr(type(dataset), "__getitem__", None)
    return read in (Subset.__getitem__, ConcatDataset.__getitem__, read_through)


def read_through(whole: Any, index: Any) -> Any:
    part, row = step_into(whole, as_row(index, len(whole)))
    return part[row]


def step_into(whole: ConcatDataset[Any] | Subset[Any], row: int) -> tuple[Any, int]:
    if isinstance(whole, Subset):
        return whole.dataset, whole.indices[row]
    number = bisect.bisect_right(whole.cumulative_sizes, row)
    return whole.datasets[number], row - (whole.cumulative_sizes[number - 1] if number else 0)
