"""The limit on the requests and the bytes in flight. Only the event loop's thread uses it."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from s3stream.store.throttling import ThrottlingPolicy

MAX_BYTES_IN_FLIGHT = 256 << 20
# These two balance at the full 64 requests while S3 refuses 3% of them, and at 22 while it refuses 10%.
_DECREASE_FACTOR, _INCREASE_STEP = 0.9, 0.25
# A connection this fast delivers a TLS record every two seconds, which is well within the read timeout.
_WANTED_BYTES_PER_SECOND = 8000
_MIN_LIMIT_ON_SLOW_LINK = 4
_LIMIT_SLACK = 24
"""With more requests than this above the limit, refusals say little about the limit itself."""


class ConcurrencyLimiter:
    """Limits the requests and bytes in flight. Waiting requests start in the order in which they came."""

    def __init__(
        self,
        concurrency: int,
        max_bytes: int = MAX_BYTES_IN_FLIGHT,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._concurrency, self._max_bytes, self._wall_clock = concurrency, max_bytes, wall_clock
        self._limit = float(concurrency)
        self._requests = self._bytes = 0
        self._queue: OrderedDict[object, tuple[int, Callable[[Any], None]]] = OrderedDict()
        self._is_starting = False
        self._throttling: ThrottlingPolicy | None = None
        self.last_success_at = -math.inf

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

    def record_success(self, now: float) -> None:
        self.last_success_at = now
        if self._limit < self._concurrency:
            self._limit = min(self._limit + _INCREASE_STEP, self._concurrency)
        if self._throttling:
            self._record_answer(self._throttling, is_refusal=False)

    def record_refusal(self) -> bool:
        """Lower the limit after a SlowDown, unless that does not seem to help. Return whether it fell."""
        throttling = self._throttling = self._throttling or ThrottlingPolicy(self._wall_clock())
        self._record_answer(throttling, is_refusal=True)
        if throttling.is_backing_off:
            self._limit = max(self._limit * _DECREASE_FACTOR, 1)
        return throttling.is_backing_off

    def record_speed(self, bytes_per_second: float) -> None:
        """Lower the limit for a slow transfer. Together, such calls leave as many as the link can feed."""
        shortfall = max(1 - bytes_per_second / _WANTED_BYTES_PER_SECOND, 0)
        self._limit = max(self._limit - shortfall, min(self._limit, _MIN_LIMIT_ON_SLOW_LINK))

    def _record_answer(self, throttling: ThrottlingPolicy, is_refusal: bool) -> None:
        was_backing_off, now = throttling.is_backing_off, self._wall_clock()
        throttling.record(is_refusal, now, is_over_limit=self._requests > self._limit + _LIMIT_SLACK)
        if self._limit == self._concurrency and throttling.is_quiet(now):
            self._throttling = None
        elif was_backing_off and not throttling.is_backing_off:
            self._limit = self._concurrency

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
