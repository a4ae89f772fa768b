"""Bounds on the requests and the bytes in flight. Used from the event loop alone."""

from __future__ import annotations

import asyncio
from collections import deque

MAX_BYTES_IN_FLIGHT = 256 << 20
# These two balance at the full 64 requests while S3 refuses 3% of them, and at 22 while it refuses 10%.
_SHRINK, _GROW = 0.9, 0.25


class Gate:
    """First come, first served, so that a batch arrives in about the order in which it is needed."""

    def __init__(self, concurrency: int, max_bytes: int = MAX_BYTES_IN_FLIGHT) -> None:
        self._concurrency = concurrency
        self._limit = float(concurrency)
        self._max_bytes = max_bytes
        self._requests = self._bytes = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def try_enter(self, size: int) -> bool:
        """An idle gate admits an object of any size."""
        if self._requests and (self._requests + 1 > self._limit or self._bytes + size > self._max_bytes):
            return False
        self._requests += 1
        self._bytes += size
        return True

    async def enter(self, size: int) -> None:
        if not self._waiting and self.try_enter(size):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._admit()
            else:
                self.leave(size)
            raise

    def leave(self, size: int) -> None:
        self._requests -= 1
        self._bytes -= size
        self._admit()

    def slow_down(self) -> None:
        self._limit = max(self._limit * _SHRINK, 1)

    def speed_up(self) -> None:
        self._limit = min(self._limit + _GROW, self._concurrency)

    def _admit(self) -> None:
        while self._waiting:
            size, turn = self._waiting[0]
            if not turn.cancelled():
                if not self.try_enter(size):
                    return
                turn.set_result(None)
            self._waiting.popleft()
