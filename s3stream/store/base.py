"""What a store is to the layers above it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

# Objects are held in memory whole, several at a time.
MAX_OBJECT_BYTES = 1 << 30


class ObjectRef(NamedTuple):
    """One version of an object, as the index recorded it. An empty `etag` is not checked."""

    key: str
    size: int
    etag: str


class Listed(NamedTuple):
    key: str
    size: int
    etag: str
    archived: bool


class Timed(NamedTuple):
    """Seconds from the start of the attempt that succeeded."""

    body: bytes
    first_byte: float
    whole: float


class ListAgain(Exception):
    """The pages so far are void, as the server's order cannot be relied on. The next listing is serial."""


class Store(Protocol):
    """The objects under one source. Keys are relative to it. A store pickles, and survives a fork."""

    @property
    def address(self) -> str:
        """With a key after it, this names one object in the world."""

    def get(self, ref: ObjectRef) -> Future[bytes]:
        """Start fetching that very version. Cancelling the future ends the request."""

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        """Start fetching several objects, with one message to the event loop. Return a future for each."""

    def timed_get(self, ref: ObjectRef) -> Future[Timed]:
        """With no hedge, which would hide the tail. Where a driver hides the first byte, it is the last."""

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[Listed]]:
        """Every object, once, in no promised order. May raise `ListAgain`, once.

        A store that walks folders leaves out those for which `enters` is false.
        """

    def stat(self, key: str) -> ObjectRef:
        """The version that is there now."""

    def download(self, key: str, path: Path) -> None:
        """For files of any size that are no samples."""

    def upload(self, path: Path, key: str) -> None: ...

    def close(self) -> None:
        """Give up this process's connections. The next request makes new ones."""
