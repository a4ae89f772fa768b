"""Repeating a request until it succeeds or its plan gives up, and saying so when that takes long."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from s3stream.errors import printable
from s3stream.stats import SharedCounters
from s3stream.store.failure import Failure
from s3stream.store.gate import Gate
from s3stream.store.retry import RetryPlan

T = TypeVar("T")

log = logging.getLogger("s3stream")

_SECONDS_OF_AN_OUTAGE, _SECONDS_BETWEEN_COMPLAINTS = 10.0, 30.0


class Persistence:
    """Of one store in one process. Runs on the pool's event loop."""

    def __init__(
        self, gate: Gate, retry_for: float, counters: SharedCounters, has_contact: Callable[[], bool]
    ) -> None:
        self._gate, self._retry_for, self._counters, self._has_contact = (
            gate,
            retry_for,
            counters,
            has_contact,
        )
        self._complained_at = -math.inf
        self._complained_of: RetryPlan | None = None

    async def run(self, action: str, size: int, attempt: Callable[[RetryPlan], Awaitable[T]]) -> T:
        """`action` is what messages say could not be done."""
        # The place is kept through pauses: a struggling store then gets fewer requests, not new ones.
        await self._gate.enter(size)
        try:
            plan = RetryPlan(self._retry_for, time.monotonic())
            while True:
                try:
                    result = await attempt(plan)
                except Failure as failure:
                    pause = self._pause_after(failure, action, plan)
                else:
                    self._gate.speed_up()
                    if plan is self._complained_of:
                        waited = time.monotonic() - plan.started
                        log.warning("Managed to %s after %.0f s.", printable(action), waited)
                    return result
                await asyncio.sleep(pause)
                self._counters.add("retries")
        finally:
            self._gate.leave(size)

    def _pause_after(self, failure: Failure, action: str, plan: RetryPlan) -> float:
        now = time.monotonic()
        waited = now - plan.started
        if (pause := plan.pause_after(failure, now, self._has_contact())) is None:
            raise failure.to_error(action, len(plan.failures), waited) from None
        level = logging.DEBUG
        if waited > _SECONDS_OF_AN_OUTAGE and now > self._complained_at + _SECONDS_BETWEEN_COMPLAINTS:
            level, self._complained_at, self._complained_of = logging.WARNING, now, plan
        if log.isEnabledFor(level):
            words = f"Still trying to {action} after {waited:.0f} s, of retry_for={self._retry_for:g}"
            log.log(level, "%s", printable(f"{words}: {failure.cause}."))
        return pause
