"""One event loop timer for many deadlines, which is far cheaper than a timer for each."""

import asyncio
import math
import time
from collections.abc import Callable


class DeadlineTimer:
    """Runs a callback once, at the earliest deadline given to `call_by`. Later deadlines are forgotten."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._deadline = math.inf
        self._handle: asyncio.TimerHandle | None = None

    def call_by(self, deadline: float) -> None:
        """Make sure that the callback runs by `deadline`, a value of `time.monotonic`."""
        if deadline < self._deadline:
            self.cancel()
            delay = deadline - time.monotonic() + 0.001  # uvloop rounds to milliseconds.
            self._deadline, self._handle = deadline, asyncio.get_running_loop().call_later(delay, self._fire)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._deadline, self._handle = math.inf, None

    def _fire(self) -> None:
        self._deadline, self._handle = math.inf, None
        self._callback()
