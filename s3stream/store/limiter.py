"""The limit on the requests and the bytes in flight. Only the event loop's thread uses it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

MAX_BYTES_IN_FLIGHT = 256 << 20
# These two balance at the full 64 requests while S3 refuses 3% of them, and at 22 while it refuses 10%.
_DECREASE_FACTOR, _INCREASE_STEP = 0.9, 0.25


class ConcurrencyLimiter:
    """Limits the requests and bytes in flight. Waiting requests start in the order in which they came."""

    def __init__(self, concurrency: int, max_bytes: int = MAX_BYTES_IN_FLIGHT) -> None:
        self._concurrency, self._max_bytes = concurrency, max_bytes
        self._limit = float(concurrency)
        self._requests = self._bytes = 0
        self._queue: OrderedDict[object, tuple[int, Callable[[Any], None]]] = OrderedDict()
        self._is_starting = False

    def try_acquire(self, size: int) -> bool:
        """Count a request of `size` bytes as in flight if the limits allow it. Return whether they did.

        A request of any size is allowed while no other is in flight.
        """
        if self._requests and (self._requests + 1 > self._limit or self._bytes + size > self._max_bytes):
            return False
        self._requests += 1
        self._bytes += size
        return True

    def enqueue(self, request: object, size: int, start: Callable[[Any], None]) -> None:
        """Call `start(request)` as soon as the limits on requests and bytes in flight allow it."""
        if not self._queue and self.try_acquire(size):
            start(request)
        else:
            self._queue[request] = (size, start)

    def dequeue(self, request: object) -> None:
        if self._queue.pop(request, None):
            self._start_queued()

    def release(self, size: int) -> None:
        self._requests -= 1
        self._bytes -= size
        self._start_queued()

    def decrease_limit(self) -> None:
        self._limit = max(self._limit * _DECREASE_FACTOR, 1)

    def increase_limit(self) -> None:
        if self._limit < self._concurrency:
            self._limit = min(self._limit + _INCREASE_STEP, self._concurrency)

    def _start_queued(self) -> None:
        if self._is_starting:  # A request failed as it started. A queue full of those must not recurse.
            return
        self._is_starting = True
        try:
            while self._queue and self.try_acquire(next(iter(self._queue.values()))[0]):
                request, (_, start) = self._queue.popitem(last=False)
                start(request)
        finally:
            self._is_starting = False
