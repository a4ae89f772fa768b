"""When to try again. No I/O and no clock: the caller says what time it is."""

from __future__ import annotations

import random

from s3stream.store.failure import Failure

# The promise is 10 seconds; the rest is for starting up and for the error's trip from a worker.
FIRST_CONTACT_SECONDS = 7.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_FIRST_SILENCE, _LONGEST_SILENCE = 5.0, 60.0

# Not the global generator, which shapes the user's augmentation. This one also differs after a fork.
_jitter = random.SystemRandom()


class RetryPlan:
    """The fate of one request."""

    def __init__(self, retry_for: float, now: float) -> None:
        self.started = now
        self.failures: list[Failure] = []
        self.silence = _FIRST_SILENCE
        """Seconds without a byte that end the next attempt. It grows, so that a slow server gets through."""
        self._retry_for = retry_for
        self._first_failed = now

    def pause_after(self, failure: Failure, now: float, contacted: bool) -> float | None:
        """Seconds to wait before the next attempt, or None to give up."""
        if not self.failures:
            self._first_failed = now
        self.failures.append(failure)
        alike = sum(earlier.cause == failure.cause for earlier in self.failures)
        if alike >= failure.tries:
            return None
        left = self._first_failed + self._retry_for - now
        if alike <= failure.at_once:
            # A new connection, region or clock is part of an ordinary request, whatever the budget.
            left = max(left, 0.001) if len(self.failures) <= 3 else left
            pause = 0.0
        else:
            ceiling = min(_FIRST_PAUSE * 2 ** min(len(self.failures) - 1, 16), _LONGEST_PAUSE)
            pause = ceiling * _jitter.uniform(0.5, 1.0)
        if not contacted:
            left = min(left, self.started + min(FIRST_CONTACT_SECONDS, failure.early_seconds) - now)
        if left <= 0:
            return None
        if failure.signal == "stalled":
            self.silence = max(_FIRST_SILENCE, min(2 * self.silence, _LONGEST_SILENCE, left))
        return min(pause, left)


def longest_attempt(plan: RetryPlan, size: int) -> float:
    """An attempt that trickles is ended too: it gets a few silences' time, plus its size at 20 kB/s."""
    return 6 * plan.silence + size / 20_000
