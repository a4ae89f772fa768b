"""Rows in, decoded objects out: cache, then store, then fill the cache.

It fetches what is expected, and decodes while the rest arrives.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from s3stream.cache import CacheSession, EntryBody, EntryKeys
from s3stream.errors import DecodeError
from s3stream.index.rows import Rows
from s3stream.stages import stage
from s3stream.store import Store

MAX_HELD_BYTES = 256 << 20
"""Of objects that are on their way or wait for their turn, per dataset and process."""
MAX_DECODED_BYTES = 128 << 20
"""Decoding ahead stops once this much waits for its turn."""
# A request's own objects take room too, which matters when a million tiny rows are prefetched.
_SMALLEST_FETCH = 32 << 10


class Packing(NamedTuple):
    pack: Callable[[Any], EntryBody | None]
    unpack: Callable[[bytes | memoryview], Any]


class Decoding(NamedTuple):
    """A row's result is `finish(base(data))`."""

    base: Callable[[bytes], Any] | None
    """Deterministic, so it may run while an earlier row is awaited."""
    finish: Callable[[Any], Any] | None = None
    """Runs in the row's turn, so it may draw random numbers."""
    shortcut: Callable[[bytes], Any] | None = None
    """Both at once, in the row's turn. Without `base` it is the only way."""
    packing: Packing | None = None
    """For `base`'s result, where the cache keeps that."""


class _Decoded(NamedTuple):
    by: Callable[[bytes], Any]
    value: Any
    weight: int


# The body of a row that the cache seems to hold. It is read only when it is decoded.
_CACHED: Future[bytes] = Future()
_CACHED.set_result(b"")


class _Unusable(Exception):
    """The cache does not hold the row after all."""


@dataclass(eq=False)
class _Fetch:
    body: Future[bytes]
    slot: EntryKeys | None
    hint: int = 0
    """Which call of `prefetch` asked for it, if any."""
    ready: bool = False
    """It has arrived, and no thread has set out to decode it."""
    decoded: _Decoded | None = None
    checked: bool = False


class Reader:
    """One process's reads of one dataset. Safe to use from several threads."""

    def __init__(self, rows: Rows, stores: Mapping[str, Store], cache: CacheSession | None) -> None:
        self._rows, self._stores, self._cache = rows, stores, cache
        self._lock = threading.RLock()
        # Apart from that lock, under which the cache is read: a slow disk must not hold up the network.
        self._arrival = threading.Condition()
        self._arrivals = 0
        self._queued: OrderedDict[int, int] = OrderedDict()
        """Rows that wait for room, each with its `hint`."""
        self._fetches: dict[int, _Fetch] = {}
        self._due: Counter[int] = Counter()
        """How many more times the open batches will take each row. Other fetches are mere hints."""
        self._awaited: set[_Fetch] = set()
        self.unannounced = 0
        """Rows that were taken with no `batch` or `prefetch` before."""
        self.seconds_waited = 0.0
        """For objects, with nothing to decode meanwhile."""
        self._held_bytes = self._decoded_bytes = 0
        self._hints_given = self._hints_reached = 0
        """Once a row of a later `prefetch` is taken, what is left of earlier ones is probably forgotten."""

    def expects(self, row: int) -> bool:
        return row in self._fetches or row in self._queued

    def prefetch(self, rows: Iterable[int]) -> None:
        with self._lock:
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
            with self._lock:
                for row in reversed(rows):
                    if not self._is_under_way(row):
                        self._queued.setdefault(row, 0)
                        self._queued.move_to_end(row, last=False)
                self._due.update(rows)
                self._advance()
            yield
            if self._cache:
                with stage("cache"):
                    self._cache.wait_for_recent_writes()
        finally:
            with self._lock:
                for row in rows:
                    if self._due.pop(row, None):
                        self._discard(row)

    def take(self, row: int, decoding: Decoding) -> Any:
        with self._lock:
            self.unannounced += not self.expects(row)
            hint = self._queued.pop(row, 0)
            fetch = self._remove(row) if self._is_under_way(row) else self._start(row, hint)
            self._hints_reached = max(self._hints_reached, fetch.hint)
            self._due[row] -= 1
            if self._due[row] <= 0:
                del self._due[row]
            self._advance()
        with contextlib.suppress(DecodeError):
            try:
                return self._result(row, fetch, decoding)
            except _Unusable:
                fetch = self._request(row, fetch.slot)
                self._doubt_the_cache()
            return self._result(row, fetch, decoding)
        # A good object can be spoilt on its way, so it gets a second chance before it is called corrupt.
        return self._result(row, self._request(row, fetch.slot), decoding)

    def drop_requests(self, *, awaited_too: bool = False) -> None:
        with self._lock:
            self._queued.clear()
            for row in list(self._fetches):
                self._discard(row)
            for fetch in list(self._awaited) if awaited_too else ():
                fetch.body.cancel()

    def close(self) -> None:
        self.drop_requests()
        for store in self._stores.values():
            store.close()

    def _result(self, row: int, fetch: _Fetch, decoding: Decoding) -> Any:
        self._wait(fetch, decoding)
        if row in self._due:
            with self._lock:  # Again in this batch: the bytes are shared, the decoded object is not.
                if not self.expects(row):
                    self._add(row, _Fetch(fetch.body, fetch.slot))
        if fetch.decoded and fetch.decoded.by == decoding.base:
            value = fetch.decoded.value
        elif decoding.shortcut:
            return self._decode(fetch, decoding.shortcut, None)
        else:
            assert decoding.base is not None
            value = self._decode(fetch, decoding.base, decoding.packing)
        return decoding.finish(value) if decoding.finish else value

    def _decode(self, fetch: _Fetch, decode: Callable[[bytes], Any], packing: Packing | None) -> Any:
        """Only what has been decoded is cached. It is packed at once, as a transform may write to it."""
        cache, slot = self._cache, fetch.slot
        if fetch.body is not _CACHED:
            with stage("decode"):
                value = decode(fetch.body.result())
            if cache and slot:
                with stage("cache"):
                    cache.add(slot, fetch.body.result(), packing and partial(packing.pack, value))
            return value
        assert cache and slot
        with stage("cache"):
            if (hit := cache.read(slot)) is None:
                raise _Unusable
            if packing and hit.is_pixels:
                value = packing.unpack(hit.body)
            else:
                with stage("decode"):
                    value = decode(bytes(hit.body))
            cache.record_hit(slot, hit, packing and partial(packing.pack, value))
        return value

    def _doubt_the_cache(self) -> None:
        """Where one entry is bad, many may be. Found in their turns, they would be fetched one by one."""
        assert self._cache is not None
        with self._lock:
            for row in self._due:
                fetch = self._fetches.get(row)
                if fetch and fetch.body is _CACHED and fetch.slot and not (fetch.decoded or fetch.checked):
                    fetch.checked = True
                    if self._cache.read(fetch.slot) is None:
                        self._fetches[row] = self._request(row, fetch.slot, fetch.hint)

    def _wait(self, fetch: _Fetch, decoding: Decoding) -> None:
        try:
            while True:
                seen = self._arrivals
                if fetch.body.done():
                    break
                with self._lock:
                    self._awaited.add(fetch)
                    arrived = self._next_to_decode() if decoding.base else None
                if arrived is not None:
                    self._decode_ahead(*arrived, decoding)
                    continue
                started = time.perf_counter()
                with stage("network"), self._arrival:
                    if self._arrivals == seen:
                        self._arrival.wait(timeout=1)  # Windows delivers Ctrl-C only between waits.
                self.seconds_waited += time.perf_counter() - started
            fetch.body.result()
        finally:
            self._awaited.discard(fetch)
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
        assert decoding.base is not None
        try:
            value = self._decode(fetch, decoding.base, decoding.packing)
        except (DecodeError, _Unusable):
            return  # It comes up again in the row's turn.
        decoded = _Decoded(decoding.base, value, max(_weigh(value), self._rows.size(row)))
        with self._lock:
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
        slot = self._cache.keys([row])[0] if self._cache else None
        if self._cache and slot and self._cache.expects_hit(slot):
            return _Fetch(_CACHED, slot, hint, ready=True)
        return self._request(row, slot, hint)

    def _request(self, row: int, slot: EntryKeys | None, hint: int = 0) -> _Fetch:
        with stage("network"):
            fetch = _Fetch(self._stores[self._rows.source(row)].get(self._rows.ref(row)), slot, hint)
        # Weakly, or the future and the fetch would keep each other, and the bytes, until a collection.
        fetch.body.add_done_callback(partial(self._arrived, weakref.ref(fetch)))
        return fetch

    def _add(self, row: int, fetch: _Fetch) -> None:
        self._fetches[row] = fetch
        self._held_bytes += self._room_for(row)

    def _arrived(self, owner: weakref.ref[_Fetch], body: Future[bytes]) -> None:
        if fetch := owner():
            fetch.ready = not body.cancelled() and body.exception() is None
        with self._arrival:
            self._arrivals += 1
            self._arrival.notify_all()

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
