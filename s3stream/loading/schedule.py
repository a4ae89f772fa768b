"""Which batch goes out when, and what its worker is told of those to come. It runs on the training thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from s3stream.loading.order import Batch, Order, Place

# How far a worker may look ahead. How far it does is up to the latency that it meets.
_MOST_BATCHES, _FEWEST_BATCHES, _ROWS = 64, 2, 1024


class Task(NamedTuple):
    run: int
    number: int
    seed: int
    epoch: int
    indices: list[Any]
    positions: range
    coming: list[tuple[int, list[Any]]]
    """The numbers and indices of this worker's later batches, of which it has not been told yet."""


class Schedule:
    """One run: the batches from `start` on. `depth` of them are under way at any time.

    A `seamless` run goes on into the next epoch, but by no more than `depth` batches until that begins.
    """

    def __init__(
        self, order: Order, start: Place, run: int, seed: int, workers: int, depth: int, seamless: bool
    ) -> None:
        self._order, self._run, self._seed = order, run, seed
        self._workers, self._depth, self._seamless = max(workers, 1), depth, seamless
        self.start = start
        """Of the epoch that is next to begin."""
        self._begun: int | None = None
        self._drawing, self._batches = start.epoch, order.batches(start)
        self._early = 0
        """Batches drawn from the epoch after the one that is being delivered."""
        self._drawn: deque[Batch] = deque()
        self._delivered = self._issued = 0
        self._told = list(range(self._workers))
        self._tasks: deque[Task] = deque()
        self._top_up()

    def tasks(self) -> Iterator[Task]:
        """For torch, on any thread. It never asks for more than `depth` beyond those delivered."""
        while self._tasks:
            yield self._tasks.popleft()

    def begin(self) -> None:
        if self._drawing == self.start.epoch:
            self._early = 0
        self._begun, self.start = self.start.epoch, Place(self.start.epoch + 1)
        self._top_up()

    @property
    def is_over(self) -> bool:
        return not self._drawn

    def upcoming(self) -> Batch | None:
        """None at the end of the epoch that has begun."""
        return self._drawn[0] if self._drawn and self._drawn[0].after.epoch == self._begun else None

    @property
    def upcoming_worker(self) -> int:
        return self._delivered % self._workers

    def advance(self) -> None:
        self._drawn.popleft()
        self._delivered += 1
        self._top_up()

    def _top_up(self) -> None:
        while self._issued < self._delivered + self._depth and (batch := self._batch(self._issued)):
            number, worker, coming = self._issued, self._issued % self._workers, []
            reach = min(max(_ROWS // max(len(batch.indices), 1), _FEWEST_BATCHES), _MOST_BATCHES)
            # torch deals tasks to its workers in turn.
            untold = max(self._told[worker], number) + self._workers
            for later in range(untold, number + reach * self._workers + 1, self._workers):
                if (ahead := self._batch(later)) is None:
                    break
                coming.append((later, ahead.indices))
                self._told[worker] = later
            epoch = batch.after.epoch
            self._tasks.append(
                Task(self._run, number, self._seed, epoch, batch.indices, batch.positions, coming)
            )
            self._issued += 1

    def _batch(self, number: int) -> Batch | None:
        while number >= self._delivered + len(self._drawn):
            is_early = self._drawing > (self.start.epoch if self._begun is None else self._begun)
            if is_early and self._early >= self._depth:
                return None
            if batch := next(self._batches, None):
                self._drawn.append(batch)
                self._early += is_early
            elif self._seamless and not is_early:
                self._drawing += 1
                self._batches = self._order.batches(Place(self._drawing))
            else:
                return None
        return self._drawn[number - self._delivered]
