"""Rows in, decoded objects out: fetches what is expected, and decodes while the rest arrives."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from s3stream.errors import DecodeError
from s3stream.index.index import Rows
from s3stream.store import Store

MAX_HELD_BYTES = 256 << 20
"""Of objects that are on their way or wait for their turn, per dataset and process."""
MAX_DECODED_BYTES = 128 << 20
"""Decoding ahead stops once this much waits for its turn."""
# A request's own objects take room too, which matters when a million tiny rows are prefetched.
_SMALLEST_FETCH = 32 << 10


class Decoding(NamedTuple):
    """`decode(data)` gives what `finish(ahead(data))` does."""

    decode: Callable[[bytes], Any]
    """Runs in the row's turn, so it may draw random numbers."""
    ahead: Callable[[bytes], Any] | None
    """The deterministic part, which may run while an earlier row is awaited."""
    finish: Callable[[Any], Any] | None = None


class _Decoded(NamedTuple):
    by: Callable[[bytes], Any]
    value: Any
    weight: int


@dataclass(eq=False)
class _Fetch:
    body: Future[bytes]
    hint: int = 0
    """Which call of `prefetch` asked for it, if any."""
    ready: bool = False
    """It has arrived, and no thread has set out to decode it."""
    decoded: _Decoded | None = None


class Reader:
    """One process's reads of one dataset. Safe to use from several threads."""

    def __init__(self, rows: Rows, stores: Mapping[str, Store]) -> None:
        self._rows, self._stores = rows, stores
        self._changed = threading.Condition()
        self._queued: OrderedDict[int, int] = OrderedDict()
        """Rows that wait for room, each with its `hint`."""
        self._fetches: dict[int, _Fetch] = {}
        self._due: Counter[int] = Counter()
        """How many more times the open batches will take each row. Other fetches are mere hints."""
        self._held_bytes = self._decoded_bytes = 0
        self._hints_given = self._hints_reached = 0
        """Once a row of a later `prefetch` is taken, what is left of earlier ones is probably forgotten."""

    def expects(self, row: int) -> bool:
        return row in self._fetches or row in self._queued

    def prefetch(self, rows: Iterable[int]) -> None:
        with self._changed:
            self._hints_given += 1
            for row in rows:
                if self._is_under_way(row):
                    self._fetches[row].hint = self._hints_given
                else:
                    self._queued[row] = self._hints_given
            self._advance()

    @contextlib.contextmanager
    def batch(self, rows: list[int]) -> Iterator[None]:
        """Fetch `rows`, before any hint. What is not taken within the block is cancelled."""
        try:
            with self._changed:
                for row in reversed(rows):
                    if not self._is_under_way(row):
                        self._queued.setdefault(row, 0)
                        self._queued.move_to_end(row, last=False)
                self._due.update(rows)
                self._advance()
            yield
        finally:
            with self._changed:
                for row in rows:
                    if self._due.pop(row, None):
                        self._discard(row)

    def take(self, row: int, decoding: Decoding) -> Any:
        with self._changed:
            hint = self._queued.pop(row, 0)
            fetch = self._remove(row) if self._is_under_way(row) else self._start(row, hint)
            self._hints_reached = max(self._hints_reached, fetch.hint)
            self._due[row] -= 1
            if self._due[row] <= 0:
                del self._due[row]
            self._advance()
        data = self._wait(fetch, decoding)
        if row in self._due:
            with self._changed:  # Again in this batch: the bytes are shared, the decoded object is not.
                if not self.expects(row):
                    self._add(row, _Fetch(fetch.body))
        if fetch.decoded and fetch.decoded.by == decoding.ahead:
            return decoding.finish(fetch.decoded.value) if decoding.finish else fetch.decoded.value
        try:
            return decoding.decode(data)
        except DecodeError:
            pass
        # A good object can be spoilt on its way, so it gets a second chance before it is called corrupt.
        return decoding.decode(self._wait(self._start(row), decoding))

    def close(self) -> None:
        with self._changed:
            self._queued.clear()
            for row in list(self._fetches):
                self._discard(row)
        for store in self._stores.values():
            store.close()

    def _wait(self, fetch: _Fetch, decoding: Decoding) -> bytes:
        try:
            while not fetch.body.done():
                with self._changed:
                    arrived = self._next_to_decode() if decoding.ahead else None
                    if arrived is None and not fetch.body.done():
                        self._changed.wait(timeout=1)  # Windows delivers Ctrl-C only between waits.
                if arrived is not None:
                    self._decode_ahead(*arrived, decoding)
            return fetch.body.result()
        finally:
            fetch.body.cancel()

    def _next_to_decode(self) -> tuple[int, _Fetch] | None:
        """The batch's earliest row that has arrived."""
        if self._decoded_bytes < MAX_DECODED_BYTES:
            for row in self._due:
                fetch = self._fetches.get(row)
                if fetch and fetch.ready:
                    fetch.ready = False
                    return row, fetch
        return None

    def _decode_ahead(self, row: int, fetch: _Fetch, decoding: Decoding) -> None:
        assert decoding.ahead is not None
        try:
            value = decoding.ahead(fetch.body.result())
        except DecodeError:
            return  # It comes up again in the row's turn.
        decoded = _Decoded(decoding.ahead, value, max(_weigh(value), self._rows.size(row)))
        with self._changed:
            if self._fetches.get(row) is fetch:
                fetch.decoded = decoded
                self._decoded_bytes += decoded.weight

    def _advance(self) -> None:
        """Start queued rows while there is room. Forgotten hints give way to all, and any hint to a batch."""
        while self._queued:
            row, hint = next(iter(self._queued.items()))
            if not self._fetches or self._held_bytes + self._room_for(row) <= MAX_HELD_BYTES:
                del self._queued[row]
                self._add(row, self._start(row, hint))
                continue
            oldest = next((held for held in self._fetches if held not in self._due), None)
            if row not in self._due and hint < self._hints_reached:
                del self._queued[row]
            elif oldest is not None and (
                row in self._due or self._fetches[oldest].hint < self._hints_reached
            ):
                self._discard(oldest)
            else:
                return

    def _is_under_way(self, row: int) -> bool:
        """A hint that has failed is dropped: its outage may be long over."""
        fetch = self._fetches.get(row)
        if fetch and row not in self._due and fetch.body.done() and fetch.body.exception():
            self._remove(row)
        return row in self._fetches

    def _room_for(self, row: int) -> int:
        return max(self._rows.size(row), _SMALLEST_FETCH)

    def _start(self, row: int, hint: int = 0) -> _Fetch:
        fetch = _Fetch(self._stores[self._rows.source(row)].get(self._rows.ref(row)), hint)
        # Weakly, or the future and the fetch would keep each other, and the bytes, until a collection.
        fetch.body.add_done_callback(partial(self._arrived, weakref.ref(fetch)))
        return fetch

    def _add(self, row: int, fetch: _Fetch) -> None:
        self._fetches[row] = fetch
        self._held_bytes += self._room_for(row)

    def _arrived(self, owner: weakref.ref[_Fetch], body: Future[bytes]) -> None:
        with self._changed:
            if fetch := owner():
                fetch.ready = not body.cancelled() and body.exception() is None
            self._changed.notify_all()

    def _remove(self, row: int) -> _Fetch:
        fetch = self._fetches.pop(row)
        self._held_bytes -= self._room_for(row)
        self._decoded_bytes -= fetch.decoded.weight if fetch.decoded else 0
        return fetch

    def _discard(self, row: int) -> None:
        self._queued.pop(row, None)
        if row in self._fetches:
            self._remove(row).body.cancel()


def _weigh(decoded: object) -> int:
    if isinstance(decoded, Image.Image):
        return 4 * decoded.width * decoded.height
    if isinstance(decoded, tuple | list | dict):
        return sum(map(_weigh, decoded.values() if isinstance(decoded, dict) else decoded))
    return int(getattr(decoded, "nbytes", 0))
