"""When a late request deserves a second copy. No I/O and no clock."""

from __future__ import annotations

from collections import deque

_EXTRA_SHARE = 0.03
_MOST_SAVED = 8.0
_CALM_SECONDS = 2.0
# Moving this much takes about as long as one round trip, which makes large and small objects comparable.
_ROUND_TRIP_BYTES = 2_000_000
_UNINFORMED_DELAY, _SHORTEST_DELAY = 1.0, 0.05
_REVIEW_EVERY = 32


class Hedging:
    """Each finished request earns a fraction of a hedge, so hedges stay a few percent of all requests."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=256)
        self._seen = 0
        self._late = _UNINFORMED_DELAY
        self._saved = 1.0
        self._calm_from = 0.0

    def delay(self, size: int) -> float:
        """Seconds after which a request for `size` bytes is late."""
        return self._late * _weight(size)

    def finished(self, size: int, seconds: float) -> None:
        self._saved = min(self._saved + _EXTRA_SHARE, _MOST_SAVED)
        self._recent.append(seconds / _weight(size))
        self._seen += 1
        if self._seen % _REVIEW_EVERY == 0:
            # Beyond the ordinary tail: there a copy would seldom win, and would use up the budget.
            ordinary = sorted(self._recent)[len(self._recent) * 9 // 10]
            self._late = max(1.5 * ordinary, _SHORTEST_DELAY)

    def slowed_down(self, now: float) -> None:
        self._calm_from = now + _CALM_SECONDS

    def affordable(self, now: float) -> bool:
        return self._saved >= 1 and now >= self._calm_from

    def spend(self) -> None:
        self._saved -= 1


def _weight(size: int) -> float:
    return 1 + size / _ROUND_TRIP_BYTES
