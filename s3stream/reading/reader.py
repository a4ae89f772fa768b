"""The reader of one dataset's objects in one process."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from PIL import Image

from s3stream.cache import CacheSession
from s3stream.errors import DecodeError, S3StreamError
from s3stream.index.members import Member
from s3stream.index.rows import ObjectLocations
from s3stream.reading.decode_plan import DecodeSteps
from s3stream.reading.fetcher import ObjectFetcher
from s3stream.reading.window import InFlightReadWindow, PendingRead
from s3stream.stages import stage
from s3stream.store import ObjectStore


class _UnreadableCacheEntry(Exception):
    """The cache seemed to hold an object, but its entry is gone, unfinished or damaged."""


class ObjectReader:
    """Reads and decodes objects by row, from the cache or else the store, and fills the cache.

    Rows are looked up and requested a batch at a time. Several threads may use one reader.
    """

    def __init__(
        self, rows: ObjectLocations, stores: Mapping[str, ObjectStore], cache: CacheSession | None
    ) -> None:
        self._stores, self._cache = stores, cache
        self._window = InFlightReadWindow(rows)
        hooks = (partial(_is_cached, cache), partial(_cache_row_group, rows, cache)) if cache else ()
        self._fetcher = ObjectFetcher(rows, stores, *hooks)
        self._lock = threading.RLock()
        # Arrivals have their own lock. The cache is read under the other, and a slow disk must not
        # block the event loop.
        self._arrival = threading.Condition()
        self._arrivals = 0
        self._awaited: set[Future[bytes]] = set()
        self.unannounced_reads = 0
        """How many samples were asked for that no `batch` or `prefetch` had named."""
        self.seconds_waited = 0.0
        """How long the reader has waited for the store with nothing to decode."""

    def expects(self, row: int) -> bool:
        return row in self._window

    def claim(self, row: int) -> bool:
        """Note that a sample is asked for. Return whether a `batch` or `prefetch` had named its row."""
        with self._lock:
            is_announced = self._window.claim(row)
            self.unannounced_reads += not is_announced
        return is_announced

    @staticmethod
    def plan(columns: Sequence["ObjectReader"], rows: Sequence[int], *, read_ahead: bool = False) -> None:
        """Say which rows these readers will be asked for, so that neighbours in an archive share a GET."""
        wanted = [
            (reader._fetcher, [row for row in rows if not reader.expects(row)])  # noqa: SLF001
            for reader in columns
        ]
        with stage("network"):
            ObjectFetcher.plan(wanted, read_ahead=read_ahead)

    def prefetch(self, rows: Iterable[int]) -> None:
        with self._lock:
            self._window.add_prefetch(rows)
            self._start(self._window.admit())

    @contextlib.contextmanager
    def batch(self, rows: list[int]) -> Iterator[None]:
        """Request `rows` ahead of prefetched ones, and cancel the unread ones when the `with` block ends."""
        try:
            with self._lock:
                self._window.add_batch(rows)
                self._start(self._window.admit())
            yield
            if self._cache:
                with stage("cache"):
                    self._cache.wait_for_recent_writes()
        finally:
            with self._lock:
                self._window.end_batch(rows)

    def as_completed(self, rows: list[int]) -> Iterator[int]:
        """Yield indices into `rows` as their objects arrive. Read each row before asking for the next."""
        window, pending = self._window, list(range(len(rows)))
        while pending:
            arrivals, late = self._arrivals, []
            for position in pending:
                read = window.started.get(rows[position])
                if read.has_arrived if read else rows[position] not in window:
                    yield position
                else:
                    late.append(position)
            if len(late) == len(pending):
                if rows[late[0]] in window.started:
                    self._wait_for_arrival(arrivals)
                else:  # The row waits for memory. Reading it starts its request.
                    yield late.pop(0)
            pending = late

    def read(self, plan: DecodeSteps, row: int) -> Any:
        """Return the row's decoded object. While waiting, decode the batch's rows that have arrived."""
        window = self._window
        with self._lock:
            read, is_started = window.pop(row)
            self._start(window.admit() if is_started else [read, *window.admit()])
        try:
            try:
                return self._result(read, plan)
            except _UnreadableCacheEntry:
                read = self._request_again(read)
                self._check_cached_rows()
            return self._result(read, plan)
        except DecodeError:
            pass
        # A good object can be damaged on its way, so it is fetched once more before it counts as corrupt.
        return self._result(self._request_again(read), plan)

    def cancel_requests(self, *, awaited_too: bool = False) -> None:
        """Cancel queued and unread rows. With `awaited_too`, also those that a thread is waiting for."""
        with self._lock:
            self._window.cancel_all()
            self._fetcher.cancel_plans()
            for future in list(self._awaited) if awaited_too else ():
                future.cancel()

    def close(self) -> None:
        self.cancel_requests()
        self._fetcher.close()
        for store in self._stores.values():
            store.close()

    def _start(self, reads: list[PendingRead]) -> None:
        """Look the rows up in the cache, and request those that it lacks."""
        if reads and (cache := self._cache):
            with stage("cache"):
                for read, keys in zip(reads, cache.keys([read.row for read in reads]), strict=True):
                    read.keys = keys
                hits = {read.row for read in reads if read.keys and cache.expects_hit(read.keys)}
                reads = [read for read in reads if read.row not in hits]
                self._fetcher.discard(hits)
        if reads:
            self._request(reads)

    def _request(self, reads: list[PendingRead]) -> None:
        with stage("network"):
            for read, future in zip(reads, self._fetcher.fetch([read.row for read in reads]), strict=True):
                read.has_arrived, read.future = False, future
                # A strong reference would be a cycle, which keeps the bytes until a garbage collection.
                future.add_done_callback(partial(self._on_arrival, weakref.ref(read)))

    def _request_again(self, read: PendingRead) -> PendingRead:
        again = PendingRead(read.row, read.size, keys=read.keys)
        self._request([again])
        return again

    def _on_arrival(self, reference: weakref.ref[PendingRead], future: Future[bytes]) -> None:
        if read := reference():
            read.may_decode_early = not future.cancelled() and future.exception() is None
            read.has_arrived = True
        with self._arrival:
            self._arrivals += 1
            self._arrival.notify_all()

    def _result(self, read: PendingRead, plan: DecodeSteps) -> Any:
        if read.future:
            if not read.has_arrived:
                self._wait_for(read, read.future, plan)
            if isinstance(error := read.future.exception(), S3StreamError):
                # The stored error is in a reference cycle. If it were raised here, its traceback would keep
                # the batch's memory until a garbage collection.
                raise type(error)(*error.args) from error.__cause__
        if read.row in self._window.needed:
            with self._lock:
                self._window.keep_for_repeat(read)
        if read.decoded_by is not None and read.decoded_by == plan.decode:
            value = read.decoded
        elif plan.fused:
            return self._decode(read, plan.fused, plan)
        else:
            assert plan.decode is not None
            value = self._decode(read, plan.decode, plan)
        return plan.finish(value) if plan.finish else value

    def _decode(self, read: PendingRead, decode: Callable[[bytes], Any], plan: DecodeSteps) -> Any:
        """Decode an object, and then offer it to the cache before any transform can write to it."""
        cache, keys = self._cache, read.keys
        if read.future:
            data = read.future.result()
            with stage("decode"):
                value = decode(data)
            if cache and keys:
                with stage("cache"):
                    cache.add(keys, data, plan.serialize and partial(plan.serialize, value))
            return value
        with stage("cache"):
            if not cache or not keys or (hit := cache.read(keys, plan.allocate)) is None:
                raise _UnreadableCacheEntry
            if hit.is_pixels and plan.deserialize:
                value = plan.deserialize(hit.body)
            else:
                with stage("decode"):
                    value = decode(bytes(hit.body))
            cache.record_hit(keys, hit, plan.serialize and partial(plan.serialize, value))
        return value

    def _check_cached_rows(self) -> None:
        """After one bad cache entry, check the batch's other entries and request all bad ones together."""
        with self._lock:
            reads = filter(None, map(self._window.started.get, self._window.needed))
            lost = []
            for read in reads:
                if (
                    self._cache
                    and read.keys
                    and not (read.future or read.decoded_by or read.is_cache_checked)
                ):
                    read.is_cache_checked = True
                    if self._cache.read(read.keys) is None:
                        lost.append(read)
            self._request(lost)

    def _wait_for(self, read: PendingRead, future: Future[bytes], plan: DecodeSteps) -> None:
        try:
            with self._lock:
                self._awaited.add(future)
            while True:
                arrivals = self._arrivals
                if read.has_arrived:
                    return
                with self._lock:
                    other = self._window.next_to_decode() if plan.decode else None
                if other:
                    self._decode_early(other, plan)
                else:
                    self._wait_for_arrival(arrivals)
        finally:
            self._awaited.discard(future)
            future.cancel()  # This does nothing unless the wait was interrupted.

    def _wait_for_arrival(self, arrivals_seen: int) -> None:
        started = time.perf_counter()
        with stage("network"), self._arrival:
            if self._arrivals == arrivals_seen:
                self._arrival.wait(timeout=1)  # Windows delivers Ctrl-C only between waits.
        self.seconds_waited += time.perf_counter() - started

    def _decode_early(self, read: PendingRead, plan: DecodeSteps) -> None:
        assert plan.decode is not None
        try:
            value = self._decode(read, plan.decode, plan._replace(allocate=None))
        except (DecodeError, _UnreadableCacheEntry):
            return  # The error comes up again when the row is read.
        with self._lock:
            self._window.keep_decoded(read, plan.decode, value, _size_in_memory(value))


def _is_cached(cache: CacheSession, row: int) -> bool:
    return (keys := cache.keys([row])[0]) is not None and cache.expects_hit(keys)


def _cache_row_group(
    rows: ObjectLocations, cache: CacheSession, member: Member, files: Mapping[int, bytes | None]
) -> None:
    """Cache the other files of a row group that was unpacked for `member`, so that it is fetched once."""
    assert rows.member_columns is not None and member.ref.byte_range is not None
    if not cache.keeps_bytes:
        return
    with stage("cache"):
        found = rows.member_columns.rows_at_offset(member.ref.byte_range[0])
        for other, keys in zip(rows.members(found), cache.keys(found), strict=True):
            is_sibling = other.location == member.location and other != member
            if is_sibling and keys and (data := files.get(other.parquet_row)) and not cache.expects_hit(keys):
                cache.add(keys, data, None)


def _size_in_memory(value: object) -> int:
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, tuple | list | dict):
        return sum(map(_size_in_memory, value.values() if isinstance(value, dict) else value))
    return int(getattr(value, "nbytes", 0))
