"""Watching one attempt from a timer, so that the usual, timely attempt needs no task of its own."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable
from typing import Generic, TypeVar

from s3stream.store.failure import Failure

T = TypeVar("T")


class Watch(Generic[T]):
    """Lets a callback end an attempt: with a failure, or with the result of a rival that was quicker."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._verdict: Failure | asyncio.Task[T] | None = None
        self._over = False
        self.timer: asyncio.TimerHandle | None = None
        self.rival: asyncio.Task[T] | None = None

    async def run(self, attempt: Awaitable[T]) -> T:
        try:
            return await attempt
        except asyncio.CancelledError:
            if self._verdict is None or (sys.version_info >= (3, 11) and self._task.uncancel()):
                raise
        finally:
            self._over = True
            if self.timer:
                self.timer.cancel()
            if self.rival:
                self.rival.cancel()
        if isinstance(self._verdict, Failure):
            raise self._verdict
        return self._verdict.result()

    def race(self, rival: asyncio.Task[T]) -> None:
        """A rival that fails is ignored."""
        self.rival = rival
        rival.add_done_callback(self._rival_done)

    def end(self, verdict: Failure | asyncio.Task[T]) -> None:
        if not self._over and self._verdict is None:
            self._verdict = verdict
            self._task.cancel()

    def _rival_done(self, rival: asyncio.Task[T]) -> None:
        if not rival.cancelled() and rival.exception() is None:
            self.end(rival)
