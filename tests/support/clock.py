"""A clock that a test moves forward, so that it need not wait for a timeout."""

import asyncio
import contextlib
import threading
import time

from s3stream.store.loop.clock import Clock
from s3stream.store.loop.threads import wait_for_recent_calls
from tests.support.servers import ThreadedS3

_STEP = 0.2  # A longer jump would count as a stop of the process.


class SkippingClock(Clock):
    """Runs like the system's clock, except that `advance` and `stop_for` skip time."""

    def __init__(self):
        super().__init__()
        self._skipped, self._calls, self._loop = 0.0, set(), None

    def __reduce__(self):
        return SkippingClock, ()

    def now(self):
        return time.monotonic() + self._skipped

    def call_later(self, seconds, callback):
        if self._loop is not asyncio.get_running_loop():
            self._loop, self._calls = asyncio.get_running_loop(), set()
        return _Call(self._calls, self.now() + seconds, seconds, callback)

    def advance(self, seconds):
        """Skip time in which the process runs.

        Each step waits for blocking calls, such as a look-up of credentials, and for each `ThreadedS3` of
        this process. Otherwise a thread that is 50 ms late would seem to have been silent for 7 s.
        """
        for _ in range(round(seconds / _STEP)):
            wait_for_recent_calls()
            ThreadedS3.let_all_catch_up()
            self.stop_for(_STEP)
            time.sleep(0.001)  # Requests poll for their credentials in real time.

    def advance_until(self, condition, seconds=600):
        """Skip time until `condition()` is true. Return how much."""
        started = self.now()
        while not condition():
            assert self.now() < started + seconds, "the condition never came true"
            self.advance(_STEP)
        return self.now() - started

    def stop_for(self, seconds):
        """Skip time as if the process had been stopped, and run the calls that are then due."""
        done = threading.Event()

        def skip():
            self._skipped += seconds
            for call in sorted(self._calls, key=lambda call: call.deadline):
                if call.deadline <= self.now() and call in self._calls:
                    call.run()
            done.set()

        while self._loop is None:
            time.sleep(0.001)
        with contextlib.suppress(RuntimeError):  # The last store has just been closed.
            self._loop.call_soon_threadsafe(skip)
            while not done.wait(0.1) and not self._loop.is_closed():
                pass


class _Call:
    def __init__(self, calls, deadline, seconds, callback):
        self._calls, self.deadline, self._callback = calls, deadline, callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self.run)
        calls.add(self)

    def run(self):
        self.cancel()
        self._callback()

    def cancel(self):
        self._handle.cancel()
        self._calls.discard(self)
