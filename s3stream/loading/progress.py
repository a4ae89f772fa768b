"""Where a loader is, and the iterator that moves it on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from s3stream.errors import UnreachableError, UsageError
from s3stream.loading import generators, shuffling
from s3stream.loading.order import Batch, Order, OurOrder, Place
from s3stream.loading.pipeline import Pipeline
from s3stream.loading.sampler import Sampler
from s3stream.loading.schedule import Schedule
from s3stream.loading.staging import transformed
from s3stream.process import PerProcess
from s3stream.stages import Stopwatch


class Progress:
    """`seeded` is the sampler that holds the seed, whether or not it gives the order."""

    def __init__(self, order: Order, seeded: Sampler, is_persistent: bool, is_cached: bool) -> None:
        self.order, self.seeded = order, seeded
        self.is_persistent, self.fills_cache = is_persistent, is_cached
        self._signature: object = None
        self.start = Place(0)
        """Of the next loop."""
        self.reached: Place | None = None
        """After the last batch that was delivered, unless that loop has run to its end."""
        self.loop = 0
        self.is_looping = False
        self.seconds_waiting = self.seconds_elsewhere = 0.0
        self.has_delivered = False
        self.pipeline: PerProcess[Pipeline] = PerProcess()

    def heed_set_epoch(self) -> None:
        if (epoch := self.order.epoch_asked_for()) is not None:
            self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """A loaded place within that very epoch is kept."""
        if epoch != self.start.epoch:
            self.start = Place(epoch)
        if not self.is_looping:
            self.reached = None

    def place(self) -> Place:
        self.heed_set_epoch()
        return self.reached or (
            self.start if self.start.done else self.order.between_epochs(self.start.epoch)
        )

    def restart(self, place: Place) -> None:
        self.order.epoch_asked_for()  # Superseded.
        self.abandon()
        self.start, self.reached = place, None

    def abandon(self) -> None:
        self.loop += 1
        self.is_looping = False
        if pipeline := self.pipeline.peek():
            pipeline.cancel()

    def prepare(self, make: Callable[[], Pipeline], start: Place) -> Pipeline:
        """Have the workers on their way from `start`. Mostly they are already."""
        if (old := self.pipeline.peek()) and old.is_broken():
            self.pipeline.close()
        pipeline = self.pipeline.get(make)
        schedule = pipeline.schedule
        is_stale = self._signature != self.order.signature()
        if schedule is None or is_stale or schedule.start != start or schedule.is_over or schedule.upcoming():
            pipeline.cancel()
            device = pipeline.stager.device if pipeline.stager else None
            # NCCL gathers on the current GPU, which the user need not have set.
            with torch.cuda.device(device) if device and device.type == "cuda" else contextlib.nullcontext():
                if isinstance(self.order, OurOrder):
                    self.order.agree(start)
            self._signature = self.order.signature()
            # While a cache fills, the next epoch would fetch what another worker is about to write.
            seamless = self.looks_past(start) and not self.fills_cache and len(self.order) > pipeline.depth
            arguments = pipeline.next_run, self.seeded.seed, pipeline.workers, pipeline.depth, seamless
            pipeline.start(Schedule(self.order, start, *arguments))
        return pipeline

    def looks_past(self, start: Place) -> bool:
        """Whether the epoch after this one is begun early. After a resume it would fetch what was skipped."""
        return self.order.is_foreseeable and self.is_persistent and not start.done

    def delivered_all(self, make: Callable[[], Pipeline], start: Place, pipeline: Pipeline) -> None:
        self.fills_cache = False
        if not self.is_persistent:
            self.pipeline.close()
        elif self.looks_past(start) and pipeline.workers:
            self.prepare(make, Place(start.epoch + 1))


class Loop(Iterator[Any]):
    """One pass. Its epoch is fixed at the first batch, as Lightning calls `set_epoch` after `iter`."""

    def __init__(
        self, progress: Progress, make: Callable[[], Pipeline], transform: Callable[[Any], Any] | None
    ) -> None:
        self._progress, self._make, self._transform = progress, make, transform
        self._start: Place | None = None
        self._is_over = self._has_all = False
        self._left_at: float | None = None
        self._stopwatch: Stopwatch | None = None
        """Of the last batch, for `diagnose`."""
        progress.loop += 1
        self._number, progress.is_looping = progress.loop, False
        if progress.order.is_foreseeable:
            with self._attending():
                progress.heed_set_epoch()
                progress.prepare(make, progress.start)

    def __len__(self) -> int:
        return len(self._progress.order)

    def __next__(self) -> Any:
        progress = self._progress
        if self._is_over or (self._has_all and self._number != progress.loop):
            raise StopIteration
        if self._number != progress.loop:
            raise UsageError(
                "This loop has ended: its loader was closed, given a state or iterated again. A loader "
                "serves one loop at a time; make another for a second."
            )
        with self._attending():
            if self._start is None:
                self._begin()
            if not self._has_all:
                return self._deliver()
        self._is_over, progress.is_looping, progress.reached = True, False, None
        raise StopIteration

    def __del__(self) -> None:
        """Python drops the iterator when a loop is left early."""
        if self._number == self._progress.loop:
            self._progress.is_looping = False
            if not self._has_all:
                self._progress.abandon()

    def _begin(self) -> None:
        progress = self._progress
        progress.heed_set_epoch()
        self._start = start = progress.start
        progress.order.begin(start.epoch)
        progress.reached = start if start.done else progress.order.between_epochs(start.epoch)
        self._pipeline = progress.prepare(self._make, start)
        self._early = self._pipeline.depth if progress.has_delivered and progress.looks_past(start) else 0
        progress.start, progress.is_looping = Place(start.epoch + 1), True
        self._schedule.begin()
        self._note_the_end()

    @property
    def _schedule(self) -> Schedule:
        assert self._pipeline.schedule is not None
        return self._pipeline.schedule

    def _deliver(self) -> Any:
        progress, upcoming = self._progress, self._schedule.upcoming()
        assert upcoming is not None and progress.reached is not None
        try:
            batch = self._pipeline.receive()
        except UnreachableError:
            if self._early <= 0:
                raise
            # It was made ahead, perhaps hours ago, in an outage that is long over.
            self._early = 0
            self._pipeline.cancel()
            self._pipeline = progress.prepare(self._make, progress.reached)
            self._schedule.begin()
            batch = self._pipeline.receive()
        self._early, self._stopwatch = self._early - 1, self._pipeline.stopwatch
        batch = self._transformed(batch, upcoming)
        progress.reached = upcoming.after
        self._note_the_end()
        return batch

    def _note_the_end(self) -> None:
        assert self._start is not None
        if self._schedule.upcoming() is None:
            self._has_all = True
            self._progress.delivered_all(self._make, self._start, self._pipeline)

    def _transformed(self, batch: Any, made_from: Batch) -> Any:
        if self._transform is None:
            return batch
        stager, epoch = self._pipeline.stager, made_from.after.epoch
        with generators.borrowed(stager.device if stager else None) as seed:
            seed(shuffling.key_of("device", self._progress.seeded.seed, epoch, made_from.positions.start))
            return transformed(batch, self._transform)

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        """The training loop waits. Whatever goes wrong meanwhile, Ctrl-C included, ends the workers."""
        progress, entered = self._progress, time.perf_counter()
        try:
            yield
        except BaseException:
            progress.abandon()
            progress.pipeline.close()
            raise
        now = time.perf_counter()
        if progress.has_delivered:
            progress.seconds_waiting += now - entered
            progress.seconds_elsewhere += entered - (self._left_at or entered)
        progress.has_delivered |= self._start is not None
        self._left_at = now
