"""Which rows are in flight and which wait for memory. This module starts no I/O."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from s3stream.cache import CacheKey
from s3stream.index.rows import ObjectLocations
from s3stream.index.schema import ROW_GROUP
from s3stream.store import ObjectRef

MAX_HELD_BYTES = 256 << 20
"""The limit, for each dataset and process, on objects that are in flight or have not been read yet."""
MAX_DECODED_BYTES = 128 << 20
"""The reader stops decoding early once this much decoded data has not been read yet."""
# A request's own Python objects take memory too, which matters when a million tiny rows are prefetched.
_MIN_READ_BYTES = 32 << 10


@dataclass(eq=False)
class PendingRead:
    """A row's object that has been requested from the store or found in the cache, and not yet read."""

    row: int
    size: int
    prefetch_number: int = 0
    """The call of `prefetch` that last asked for the row, or 0."""
    keys: CacheKey | None = None
    future: Future[bytes] | None = None
    """The request to the store. It is None if the cache seems to hold the object."""
    has_arrived: bool = True
    may_decode_early: bool = True
    is_cache_checked: bool = False
    decoded_by: Callable[[bytes], Any] | None = None
    """The function that made `decoded`, if the object was decoded early."""
    decoded: Any = None
    decoded_bytes: int = 0
    row_group: ObjectRef | None = None
    """The compressed Parquet chunk that must be fetched whole for this row, if there is one."""


class InFlightReadWindow:
    """Tracks the rows that an `ObjectReader` is fetching or has queued, within a memory limit.

    The caller must hold the reader's lock. The rows of a batch go before prefetched rows. Once a row of some
    `prefetch` call has been read, the unread rows of earlier calls count as stale, and are dropped if their
    memory is needed.
    """

    def __init__(self, rows: ObjectLocations) -> None:
        self._rows, self._sizes, self._has_row_groups = rows, rows.sizes, rows.has_row_groups
        self._rows_in_group: Counter[ObjectRef] = Counter()
        self.started: dict[int, PendingRead] = {}
        self.needed: Counter[int] = Counter()
        """How many more times the open batches will read each row."""
        self._unclaimed: Counter[int] = Counter()
        """How many more times the open batches will ask for each row. A substitute's read does not count."""
        self._queued: OrderedDict[int, int] = OrderedDict()
        """The rows that wait for memory, each with its `prefetch_number`."""
        self._held_bytes = self._decoded_bytes = 0
        self._last_prefetch = self._stale_below = 0

    def __contains__(self, row: int) -> bool:
        return row in self.started or row in self._queued

    def add_prefetch(self, rows: Iterable[int]) -> None:
        self._last_prefetch += 1
        for row in rows:
            if read := self._usable(row):
                read.prefetch_number = self._last_prefetch
            else:
                self._queued[row] = self._last_prefetch

    def add_batch(self, rows: list[int]) -> None:
        for row in reversed(rows):
            if not self._usable(row):
                self._queued.setdefault(row, 0)
                self._queued.move_to_end(row, last=False)
        self.needed.update(rows)
        self._unclaimed.update(rows)

    def claim(self, row: int) -> bool:
        """Note that a sample is asked for. Return whether a batch or a prefetch had named its row."""
        if self._unclaimed.get(row):
            self._unclaimed[row] -= 1
            return True
        return row in self

    def end_batch(self, rows: list[int]) -> None:
        """Cancel those of the batch's rows that were not read."""
        for row in rows:
            self._unclaimed.pop(row, None)
            if self.needed.pop(row, None):
                self._cancel(row)

    def admit(self) -> list[PendingRead]:
        """Reserve memory for as many queued rows as fit, and return their reads for the caller to start.

        To make room, it may drop stale prefetched rows, or any prefetched row if a batch needs the memory.
        """
        admitted = []
        while self._queued:
            row, number = next(iter(self._queued.items()))
            read = self._new_read(row, number)
            if not self.started or self._held_bytes + self._charge(read) <= MAX_HELD_BYTES:
                del self._queued[row]
                self._insert(read)
                admitted.append(read)
            elif row not in self.needed and number < self._stale_below:
                del self._queued[row]
            elif not self._evict_for(row):
                break
        return [read for read in admitted if self.started.get(read.row) is read]

    def pop(self, row: int) -> tuple[PendingRead, bool]:
        """Stop tracking `row`. Return its `PendingRead`, and whether that read has been started."""
        started = self._usable(row)
        read = self._remove(row) if started else self._new_read(row, self._queued.pop(row, 0))
        self._stale_below = max(self._stale_below, read.prefetch_number)
        if (count := self.needed.get(row, 0)) > 1:
            self.needed[row] = count - 1
        elif count:
            self.needed.pop(row)
        return read, started is not None

    def keep_for_repeat(self, read: PendingRead) -> None:
        """Keep the bytes of a row that occurs again in its batch. Each occurrence is decoded separately."""
        if read.row not in self:
            self._insert(PendingRead(read.row, read.size, keys=read.keys, future=read.future))

    def next_to_decode(self) -> PendingRead | None:
        """Return a current batch's next fetched row to decode early, or None if none is ready or fits."""
        if self._decoded_bytes < MAX_DECODED_BYTES:
            for row in self.needed:
                read = self.started.get(row)
                if read and read.has_arrived and read.may_decode_early:
                    read.may_decode_early = False
                    return read
        return None

    def keep_decoded(self, read: PendingRead, decode: Callable[[bytes], Any], value: Any, size: int) -> None:
        if self.started.get(read.row) is read:
            read.decoded, read.decoded_by, read.decoded_bytes = value, decode, max(size, read.size)
            self._decoded_bytes += read.decoded_bytes

    def cancel_all(self) -> None:
        self._queued.clear()
        for row in list(self.started):
            self._cancel(row)

    def _usable(self, row: int) -> PendingRead | None:
        """Return the row's started read, or None. A failed prefetch is dropped, so that it is tried again."""
        read = self.started.get(row)
        if read and read.future and read.has_arrived and row not in self.needed and read.future.exception():
            self._remove(row)
            return None
        return read

    def _evict_for(self, row: int) -> bool:
        """Cancel the oldest prefetched row to make room for `row`. Return whether one was cancelled.

        A row is cancelled only if it is stale, or if a current batch needs `row`.
        """
        oldest = next((read for read in self.started.values() if read.row not in self.needed), None)
        if oldest is None or (row not in self.needed and oldest.prefetch_number >= self._stale_below):
            return False
        self._cancel(oldest.row)
        return True

    def _new_read(self, row: int, prefetch_number: int) -> PendingRead:
        read = PendingRead(row, max(self._sizes.item(row), _MIN_READ_BYTES), prefetch_number)
        if self._has_row_groups and (member := self._rows.members([row])[0]).packing == ROW_GROUP:
            read.row_group = member.ref
        return read

    def _charge(self, read: PendingRead) -> int:
        """Return the bytes that `read` adds to the other started reads. A row group counts once."""
        if read.row_group is None or read.row_group in self._rows_in_group:
            return read.size
        # However large the groups are, a batch that lies across a few of them can be requested at once.
        return read.size + min(read.row_group.length, MAX_HELD_BYTES // 4)

    def _insert(self, read: PendingRead) -> None:
        self.started[read.row] = read
        self._held_bytes += self._charge(read)
        if read.row_group:
            self._rows_in_group[read.row_group] += 1

    def _remove(self, row: int) -> PendingRead:
        read = self.started.pop(row)
        if read.row_group:
            self._rows_in_group[read.row_group] -= 1
            if not self._rows_in_group[read.row_group]:
                del self._rows_in_group[read.row_group]
        self._held_bytes -= self._charge(read)
        self._decoded_bytes -= read.decoded_bytes
        return read

    def _cancel(self, row: int) -> None:
        self._queued.pop(row, None)
        if row in self.started and (future := self._remove(row).future):
            future.cancel()
