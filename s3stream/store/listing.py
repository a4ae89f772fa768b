"""Listing a prefix with several requests at a time."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

from s3stream.errors import RefusedError, UnreachableError, printable
from s3stream.store.base import ListAgain, Listed
from s3stream.store.pages import Page
from s3stream.store.ranges import Range, Ranges

T = TypeVar("T")
Job = TypeVar("Job")

MOST_LISTERS = 32
"""More would only wait for the one core that parses their pages."""


class Arrivals(Generic[Job, T]):
    """Futures as they end. More may be added meanwhile, and leaving the block cancels the rest."""

    def __init__(self) -> None:
        self._jobs: dict[Future[T], Job] = {}
        self._ended: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()

    def add(self, job: Job, future: Future[T]) -> None:
        self._jobs[future] = job
        future.add_done_callback(self._ended.put)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[tuple[Job, Future[T]]]:
        while self._jobs:
            future = self._ended.get()
            yield self._jobs.pop(future), future

    def __enter__(self) -> Arrivals[Job, T]:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._jobs:
            future.cancel()


def pages(
    ask: Callable[[str | None, str | None], Future[Page]], listers: int, source: str
) -> Iterator[list[Listed]]:
    """`ask` takes a continuation token, or else a key to start after."""
    ranges, tokens = Ranges(listers), set[tuple[Range, str]]()
    with Arrivals[Range, Page]() as arrivals:
        arrivals.add(Range(), ask(None, None))
        for span, reply in arrivals:
            if span.after is not None and isinstance(reply.exception(), RefusedError):
                raise ListAgain  # It may not know `start-after`.
            objects, token = reply.result()
            if token is not None:
                if (span, token) in tokens:
                    raise UnreachableError(
                        f"Cannot list {printable(source)}: the server repeats a page without end. "
                        "It must support ListObjectsV2."
                    )
                tokens.add((span, token))
            own, wanted = ranges.arrived(span, [each.key for each in objects], token is not None)
            for each in wanted:
                arrivals.add(each, ask(token, None) if each is span else ask(None, each.after))
            yield objects[:own]
