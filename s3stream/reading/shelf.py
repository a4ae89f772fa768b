"""The shelf, where a *piece* of an archive waits until all its parts have been taken.

A piece is what one GET brings for many rows: a run of neighbouring members, or a Parquet row group. The first
worker that wants a piece fetches it for all the workers of its loader. Sharing only ever saves a request:
whoever finds neither the piece nor a living worker that fetches it, fetches it too.
"""

import contextlib
import io
import logging
import multiprocessing.util
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, Protocol

import xxhash

from s3stream.errors import printable
from s3stream.reading.shelf_folder import CLAIM_SECONDS, IDLE_SECONDS, ReadAt, ShelfFolder
from s3stream.store import LightFuture

log = logging.getLogger("s3stream")

KEPT_BYTES = 256 << 20
"""Each worker adds this much room for pieces that no plan accounts for."""
_KEPT_PIECES = 3
_KEPT_SHARE = 0.25
"""That room is at most this share of the folder's free space, which other ranks and torch need too."""
_MAX_RESERVED_BYTES = 2 << 30
_BYTES_BETWEEN_TRIMS = 64 << 20
_POLL_SECONDS, _POLL_SECONDS_PER_PIECE = 0.003, 0.0001
_JOIN_SECONDS = 10


class Piece(Protocol):
    """Something that is fetched once, and read in parts."""

    @property
    def name(self) -> str:
        """The same in all processes for the same contents. `name_of` makes one."""

    @property
    def size(self) -> int:
        """The number of bytes to download."""

    @property
    def is_shared(self) -> bool:
        """Whether other workers may need it. If not, it stays in this process's memory, which costs less."""

    def download(self) -> Future[bytes]: ...

    def write(self, data: bytes, file: BinaryIO) -> int:
        """Write what the parts are cut from, and return how many of them will be taken."""


def name_of(*identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


class Part(LightFuture[bytes]):
    """A future of one part of a piece. The thread that asks for the result runs `finish` on what was cut."""

    def __init__(self, cut: Callable[[ReadAt], Any], finish: Callable[[Any], bytes] = bytes) -> None:
        super().__init__()
        self.cut, self._finish = cut, finish

    def result(self, timeout: float | None = None) -> bytes:
        return self._finish(super().result(timeout))


@dataclass(eq=False)
class _Order:
    """A piece that is on its way, and the parts that wait for it."""

    piece: Piece
    parts: set[Part] = field(default_factory=set)
    is_read_ahead: bool = False
    has_claim: bool = False
    is_elsewhere: bool = False
    """Whether another worker fetches the piece."""
    download: Future[bytes] | None = None


@dataclass
class _PrivatePiece:
    contents: bytes
    uses: int

    def read_at(self, offset: int, length: int) -> bytes:
        return self.contents[offset : offset + length]


class Shelf:
    """One process's access to a dataset's pieces. Without a `folder`, it keeps them in its own memory."""

    def __init__(self, folder: ShelfFolder | None = None, workers: int = 1) -> None:
        self._folder = folder
        self._workers = workers
        self._lock = threading.RLock()
        self._orders: dict[str, _Order] = {}
        self._private: OrderedDict[str, _PrivatePiece] = OrderedDict()
        self._private_bytes = self._untrimmed_bytes = self._largest = 0
        self._reserved: dict[Hashable, int] = {}
        self._threads: list[threading.Thread] = []
        self._arrivals: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._has_news = threading.Event()
        self._has_warned = False
        if folder:
            # A worker process exits without running `atexit` functions, but it does run these finalizers.
            multiprocessing.util.Finalize(None, self._end_worker, exitpriority=11)

    def serves_all_workers(self) -> bool:
        return self._workers == 1 or self._folder_for(0) is not None

    def take(self, piece: Piece, parts: Sequence[Part]) -> None:
        """Complete `parts` from the piece: now if it is here, and else once some worker has fetched it."""
        with self._lock:
            order = self._orders.get(piece.name)
            if order is None and self._serve(piece, parts):
                return
            is_new = order is None
            order = order or self._add_order(piece)
            order.parts.update(parts)
            if is_new and not self._claim(order):
                order.is_elsewhere = True
                self._has_news.set()
                is_new = False
        for part in parts:
            part.add_done_callback(partial(self._on_part_done, piece.name))
        if is_new:
            self._download(order)

    def read_ahead(self, piece: Piece) -> None:
        """Start fetching a piece of which this process will take a part, unless some worker has done so."""
        with self._lock:
            if piece.name in self._orders or piece.name in self._private:
                return
            order = self._add_order(piece)
            order.is_read_ahead = True
            if not self._claim(order):
                del self._orders[piece.name]
                return
        self._download(order)

    def reserve(self, user: Hashable, size: int) -> None:
        """Keep this many more bytes of pieces, until `user` says otherwise or leaves."""
        with self._lock:
            self._reserved[user] = size

    def cancel_read_ahead(self) -> None:
        with self._lock:
            for order in list(self._orders.values()):
                order.is_read_ahead = False
                if not order.parts:
                    self._drop(order)
            self._trim_private()

    def leave(self, user: Hashable) -> None:
        """Close the shelf if `user` is the last one that has called `reserve`."""
        with self._lock:
            self._reserved.pop(user, None)
            is_last = not self._reserved
        if is_last:
            self.close()

    def close(self) -> None:
        """Cancel all orders, free this process's pieces and end the threads. The shelf can be used again."""
        with self._lock:
            for order in list(self._orders.values()):
                for part in self._drop(order):
                    part.cancel()
            self._private.clear()
            self._private_bytes = 0
            threads, self._threads = self._threads, []
            self._arrivals.put(None)
            self._arrivals = queue.SimpleQueue()
            self._has_news.set()
        for thread in threads:
            if thread is not threading.current_thread():  # Garbage collection can call this on any thread.
                thread.join(_JOIN_SECONDS)

    def _end_worker(self) -> None:
        assert self._folder is not None
        self.close()
        self._folder.remove()

    # These methods need the lock.

    def _add_order(self, piece: Piece) -> _Order:
        if not self._threads:
            self._start_thread("s3stream-shelf", partial(self._shelve_arrivals, self._arrivals))
            if self._folder:
                self._has_news = threading.Event()
                self._start_thread("s3stream-claims", partial(self._watch, self._folder, self._has_news))
        order = self._orders[piece.name] = _Order(piece)
        return order

    def _start_thread(self, name: str, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name=name, daemon=True))
        self._threads[-1].start()

    def _claim(self, order: _Order) -> bool:
        """Return whether it is up to this process to fetch the piece."""
        if order.piece.is_shared and (folder := self._folder_for(order.piece.size)):
            with contextlib.suppress(OSError):
                order.has_claim = folder.claim(order.piece.name)
                return order.has_claim
        return True

    def _release(self, order: _Order) -> None:
        if self._folder and order.has_claim:
            order.has_claim = False
            self._folder.release(order.piece.name)

    def _drop(self, order: _Order) -> list[Part]:
        """End an order, and return the parts that waited for it."""
        if self._orders.get(order.piece.name) is not order:
            return []
        del self._orders[order.piece.name]
        self._release(order)
        download, order.download = order.download, None
        if download:
            download.cancel()
        return list(order.parts)

    def _serve(self, piece: Piece, parts: Sequence[Part]) -> bool:
        """Complete `parts` if their piece is on the shelf, and return whether it is."""
        name = piece.name
        if private := self._private.get(name):
            values = [part.cut(private.read_at) for part in parts]
            private.uses -= len(parts)
            self._private.move_to_end(name)
            if private.uses <= 0:
                self._private_bytes -= len(self._private.pop(name).contents)
        elif self._folder and piece.is_shared:
            try:
                with self._folder.taking(name, len(parts)) as read_at:
                    values = [part.cut(read_at) for part in parts]
            except OSError:
                return False
        else:
            return False
        for part, value in zip(parts, values, strict=True):
            part.complete(value, None)
        return True

    def _deliver(self, order: _Order) -> bool:
        """End an order whose piece should be on the shelf. Return False if it is not, and is still wanted."""
        if self._orders.get(order.piece.name) is not order:
            return True
        if order.parts and not self._serve(order.piece, list(order.parts)):
            return False
        self._drop(order)
        return True

    def _trim_private(self) -> None:
        while self._private_bytes > self._limit(KEPT_BYTES):
            self._private_bytes -= len(self._private.popitem(last=False)[1].contents)

    def _limit_of(self, folder: ShelfFolder) -> int:
        return self._limit(min(self._workers * KEPT_BYTES, int(_KEPT_SHARE * folder.free_bytes)))

    def _limit(self, kept_bytes: int) -> int:
        reserved = min(sum(self._reserved.values()), _MAX_RESERVED_BYTES)
        return max(kept_bytes, _KEPT_PIECES * self._largest) + reserved

    # These methods take the lock themselves. They hold it through no download and no unpacking.

    def _on_part_done(self, name: str, part: Future[bytes]) -> None:
        with self._lock:
            order = self._orders.get(name)
            if order and isinstance(part, Part):
                order.parts.discard(part)
                if not (order.parts or order.is_read_ahead):
                    self._drop(order)

    def _download(self, order: _Order) -> None:
        try:
            download = order.piece.download()
        except BaseException as error:
            self._fail(order, error)
            if not isinstance(error, Exception):
                raise
            return
        with self._lock:
            if self._orders.get(order.piece.name) is not order:
                download.cancel()
                return
            order.download, arrivals = download, self._arrivals
        download.add_done_callback(lambda _: arrivals.put(order))

    def _fail(self, order: _Order, error: BaseException) -> None:
        with self._lock:
            for part in self._drop(order):
                part.complete(None, error)

    def _shelve_arrivals(self, arrivals: "queue.SimpleQueue[_Order | None]") -> None:
        while order := arrivals.get():
            try:
                if download := order.download:
                    self._shelve(order, download.result())
            except BaseException as error:  # This includes the cancellation of the download.
                self._fail(order, error)
            order = download = None  # Free the bytes before the next wait.

    def _shelve(self, order: _Order, data: bytes) -> None:
        write = partial(order.piece.write, data)
        if order.piece.is_shared and self._publish(order, write):
            return
        file = io.BytesIO()
        uses = write(file)
        piece = _PrivatePiece(file.getvalue(), uses)
        with self._lock:
            if self._orders.get(order.piece.name) is order:
                self._private[order.piece.name] = piece
                self._private_bytes += len(piece.contents)
                self._largest = max(self._largest, len(piece.contents))
                self._deliver(order)
                self._trim_private()

    def _publish(self, order: _Order, write: Callable[[BinaryIO], int]) -> bool:
        """Put a piece where all workers find it and end its order, or else return False."""
        if (folder := self._folder_for(order.piece.size)) is None:
            return False
        try:
            size = folder.publish(order.piece.name, write)
        except FileNotFoundError:  # Another worker has ended and removed the folder, and this one is next.
            return False
        except OSError as error:
            self._warn(f"cannot be written ({error.strerror})")
            return False
        with self._lock:
            self._release(order)
            self._largest = max(self._largest, size)
            is_delivered = self._deliver(order)
            limit = self._limit_of(folder)
        self._untrimmed_bytes += size
        if self._untrimmed_bytes > _BYTES_BETWEEN_TRIMS:
            self._untrimmed_bytes = 0
            folder.trim(limit)
        return is_delivered

    def _watch(self, folder: ShelfFolder, has_news: threading.Event) -> None:
        """Wait for the pieces that other workers fetch, renew this worker's claims, and drop idle pieces."""
        renewed_at = trimmed_at = time.monotonic()
        while True:
            with self._lock:
                if threading.current_thread() not in self._threads:
                    return
                has_news.clear()
                claimed = [name for name, order in self._orders.items() if order.has_claim]
                awaited = sum(order.is_elsewhere for order in self._orders.values())
                limit = self._limit_of(folder)
            if awaited:
                time.sleep(_POLL_SECONDS + _POLL_SECONDS_PER_PIECE * awaited)
                self._collect(folder)
            else:
                has_news.wait(CLAIM_SECONDS / 5)
            if time.monotonic() - renewed_at >= CLAIM_SECONDS / 5:
                renewed_at = time.monotonic()
                for name in claimed:
                    folder.renew(name)
            if time.monotonic() - trimmed_at >= IDLE_SECONDS / 5:
                trimmed_at = time.monotonic()
                folder.trim(limit)

    def _collect(self, folder: ShelfFolder) -> None:
        """Deliver the pieces that other workers have published, and fetch those that they have given up."""
        with self._lock:
            awaited = [order for order in self._orders.values() if order.is_elsewhere]
        for order in awaited:
            if folder.is_claimed(order.piece.name):
                continue
            try:
                with self._lock:
                    if self._deliver(order):
                        continue
                    # It does not wait for yet another worker, or an outage would be sat out by each in turn.
                    order.is_elsewhere = False
                    self._claim(order)
                self._download(order)
            except Exception as error:
                self._fail(order, error)

    def _folder_for(self, size: int) -> ShelfFolder | None:
        if self._folder and not self._folder.has_room(size):
            self._warn("has under 1 GiB free, or is not this user's alone")
            return None
        return self._folder

    def _warn(self, problem: str) -> None:
        if self._folder and not self._has_warned:
            self._has_warned = True
            folder = printable(str(self._folder.path.parent))
            log.warning("The folder %s %s, so workers may each download the same bytes.", folder, problem)
