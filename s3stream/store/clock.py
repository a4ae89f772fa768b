"""Measuring time without the periods in which the process was stopped, as by Ctrl-Z or `scontrol suspend`.

The event loop ticks a few times a second, and a long gap between two ticks is a stop. Requests record plain
`time.monotonic` values, so only code that is about to give up on something pays for the correction.
"""

import asyncio
import time
from collections.abc import Callable

_TICK_SECONDS, _MIN_STOP_SECONDS = 0.25, 0.5
_REMEMBERED_STOPS = 256

_next_tick = 0.0
_stops: tuple[tuple[float, float], ...] = ()
"""The start and the end of each recent stop."""


def watch_for_stops(loop: asyncio.AbstractEventLoop) -> None:
    """Tick on `loop` for as long as it runs."""
    global _next_tick

    def tick() -> None:
        _record_stop()
        watch_for_stops(loop)

    _next_tick = time.monotonic() + _TICK_SECONDS
    loop.call_later(_TICK_SECONDS, tick)


def running_seconds_since(start: float) -> float:
    """Return the seconds for which the event loop has run since `start`, a value of `time.monotonic`."""
    now = _record_stop()  # On waking, other callbacks may run before the tick does.
    return now - start - sum(end - max(begin, start) for begin, end in _stops if end > start)


def _record_stop() -> float:
    """Record a stop if the tick is overdue, and return the time."""
    global _next_tick, _stops
    now = time.monotonic()
    if now > _next_tick + _MIN_STOP_SECONDS:
        _stops, _next_tick = (*_stops[-_REMEMBERED_STOPS:], (_next_tick, now)), now
    return now


class SuspendAwareTimeout:
    """Calls `on_timeout` once the event loop has run for `seconds`, unless it is cancelled first."""

    def __init__(self, seconds: float, on_timeout: Callable[[], object]) -> None:
        self._started, self._seconds, self._on_timeout = time.monotonic(), seconds, on_timeout
        self.has_expired = False
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        if (left := self._seconds - running_seconds_since(self._started)) > 0:
            self._handle = asyncio.get_running_loop().call_later(left + 0.001, self._check)
        else:
            self.has_expired = True
            self._on_timeout()
