"""The thread that takes cache writes off the batch's path, and the bounded queue before it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from s3stream.cache.tier import Offer

MAX_QUEUED_BYTES = 64 << 20
"""Per dataset and process."""
_GATHER_SECONDS = 0.25  # Each turn at the lock costs about a millisecond, so entries go in groups.
_IDLE_SECONDS = 2.0
_ROOM_SECONDS = 5.0
_SETTLE_SECONDS = 0.25


class Writer:
    """`write` and `idle` run on the thread, and must not raise."""

    def __init__(self, write: Callable[[list[Offer]], None], idle: Callable[[], None]) -> None:
        self._write, self._idle = write, idle
        self._changed = threading.Condition()
        self._queued: dict[str, Offer] = {}
        """An offer stays here until it is written, so that this process can read it meanwhile."""
        self._bytes = 0
        self._hurry = self._closing = False
        self._lagging = self._stuck = False
        """Someone has waited in vain: for the queue to empty; for it to move at all."""
        self._thread = threading.Thread(target=self._run, name="s3stream-cache", daemon=True)
        self._thread.start()

    def queued(self, name: str) -> Offer | None:
        return self._queued.get(name)

    def add(self, offer: Offer) -> bool:
        """Waits for room, since a dropped entry costs a GET. False where the disk does not move at all."""
        name, weight = offer.slot.data.name, _weigh(offer)

        def has_room() -> bool:
            return not self._queued or self._bytes + weight <= MAX_QUEUED_BYTES

        with self._changed:
            if self._closing:
                return True
            if not has_room() and not self._wait(has_room, 0 if self._stuck else _ROOM_SECONDS):
                self._stuck = True
                return False
            if earlier := self._queued.get(name):
                if not offer.replaces:
                    return True
                self._bytes -= _weigh(earlier)
            self._queued[name] = offer
            self._bytes += weight
            self._hurry |= self._bytes > MAX_QUEUED_BYTES // 2
            if self._hurry or len(self._queued) == 1:
                self._changed.notify_all()
        return True

    def settle(self) -> None:
        """Give the last few entries of a batch a moment, as another worker may want them next.

        A disk that needs longer is not waited for again until it has caught up.
        """
        with self._changed:
            if not self._lagging and any(offer.replaces for offer in self._queued.values()):
                self._lagging = not self._wait(lambda: not self._queued, _SETTLE_SECONDS)

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._wait(lambda: not self._queued, seconds)

    def close(self, seconds: float) -> None:
        """Write what is queued, and end the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:  # Garbage collection can bring us here on it.
            self._thread.join(seconds)

    def _wait(self, until: Callable[[], bool], seconds: float) -> bool:
        self._hurry = True
        self._changed.notify_all()
        return self._changed.wait_for(until, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._queued or self._closing, _IDLE_SECONDS):
                    self._changed.wait_for(lambda: self._hurry or self._closing, _GATHER_SECONDS)
                group, self._hurry = dict(self._queued), False
                if self._closing and not group:
                    return
            if group:
                self._write(list(group.values()))
                self._forget(group)
            else:
                self._idle()
            del group

    def _forget(self, group: dict[str, Offer]) -> None:
        with self._changed:
            for name, offer in group.items():
                if self._queued[name] is offer:
                    self._bytes -= _weigh(self._queued.pop(name))
            self._stuck = False
            self._lagging &= bool(self._queued)
            self._changed.notify_all()


def _weigh(offer: Offer) -> int:
    return sum(offer.sizes) + 1024
