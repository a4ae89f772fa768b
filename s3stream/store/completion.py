"""Waiting for a changing set of futures, as a parallel listing does."""

import queue
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
Tag = TypeVar("Tag")

MAX_LISTERS = 32
"""The most list requests in flight. More would only wait for the one core that parses their pages."""


class CompletedFutureQueue(Generic[Tag, T]):
    """Yields futures, each with its tag, as they complete. More can be added during the iteration."""

    def __init__(self) -> None:
        self._tags: dict[Future[T], Tag] = {}
        self._completed: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()

    def add(self, tag: Tag, future: Future[T]) -> None:
        self._tags[future] = tag
        future.add_done_callback(self._completed.put)

    def __len__(self) -> int:
        return len(self._tags)

    def __iter__(self) -> Iterator[tuple[Tag, Future[T]]]:
        while self._tags:
            future = self._completed.get()
            yield self._tags.pop(future), future

    def close(self) -> None:
        for future in self._tags:
            future.cancel()
