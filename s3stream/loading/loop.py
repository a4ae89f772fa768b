"""The iterator that runs one loop over a loader."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from s3stream.errors import UnreachableError, UsageError
from s3stream.generators import preserved_generators
from s3stream.loading.batches import BatchIndices, Position
from s3stream.loading.device.batch_transforms import apply_batch_transform, apply_joint_transform, unpack
from s3stream.loading.order.shuffling import key_of
from s3stream.loading.runtime import Runtime
from s3stream.loading.settings import Settings
from s3stream.loading.workers.schedule import Schedule
from s3stream.loading.workers.worker import EMPTY_BATCH
from s3stream.stages import StageStopwatch


class Loop(Iterator[Any]):
    """One loop over a loader. Its first batch fixes the epoch, as `set_epoch` may be called after `iter`."""

    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime = runtime
        self._cursor = runtime.cursor
        self._settings = settings
        self._start: Position | None = None
        self._has_stopped = self._has_delivered_all = False
        self._is_look = True
        self._returned_at: float | None = None
        self.stopwatch: StageStopwatch | None = None
        """The stopwatch of the last batch, if the loader is being profiled."""
        runtime.loop_number += 1
        self._number = runtime.loop_number
        self._cursor.is_looping = False
        with self._blocking_the_loop():
            runtime.adopt(settings)
            if self._cursor.batches.is_known_in_advance:
                runtime.prepare(self._cursor.next_start())

    def __len__(self) -> int:
        return len(self._cursor.batches)

    def __next__(self) -> Any:
        is_current = self._number == self._runtime.loop_number
        if self._has_stopped or (self._has_delivered_all and not is_current):
            raise StopIteration
        if not is_current:
            raise UsageError(
                "This loop has ended: its loader was closed, given a state or iterated again. A loader "
                "serves one loop at a time; make another for a second."
            )
        self._runtime.end_step()  # A wait for the model's own work is no wait for data.
        with self._blocking_the_loop():
            if self._start is None:
                self._begin()
            elif self._is_look:
                self._is_look = False
                sampler = self._runtime.sampler
                sampler.shared_seed.check_group(sampler)  # A look needs no group.
            while not self._has_delivered_all:
                if (batch := self._deliver()) is not EMPTY_BATCH:
                    return batch
        self._has_stopped = True
        self._cursor.end_loop()
        raise StopIteration

    def __del__(self) -> None:
        """Cancel the requests of a loop that was left early, which is when Python drops its iterator."""
        if self._number == self._runtime.loop_number:
            self._cursor.is_looping = False
            if not self._has_delivered_all:
                self._runtime.cancel_loop()

    def _begin(self) -> None:
        runtime = self._runtime
        self._start = start = runtime.begin_loop()
        self._start_schedule(start)
        self._seed = runtime.sampler.seed
        was_started_early = runtime.has_delivered and runtime.starts_next_epoch_early(start)
        self._batches_made_early = self._pool.depth if was_started_early else 0
        self._check_for_the_end()

    def _start_schedule(self, start: Position) -> None:
        self._pool = self._runtime.prepare(start)
        assert self._pool.schedule is not None
        self._schedule: Schedule = self._pool.schedule
        self._schedule.begin_epoch()

    def _deliver(self) -> Any:
        upcoming = self._schedule.upcoming()
        assert upcoming is not None
        try:
            batch, self.stopwatch = self._pool.receive()
        except UnreachableError:
            if self._batches_made_early <= 0:
                raise
            # The batch was made before this epoch began, perhaps hours ago, in an outage that is long over.
            self._batches_made_early = 0
            self._pool.cancel()
            self._start_schedule(self._cursor.position())
            batch, self.stopwatch = self._pool.receive()
        self._batches_made_early -= 1
        is_step = batch is not EMPTY_BATCH
        if is_step:
            batch = self._transform(unpack(batch), upcoming)
        self._cursor.advance(upcoming.end, is_step)
        self._check_for_the_end()
        return batch

    def _transform(self, batch: Any, indices: BatchIndices) -> Any:
        """Apply the loader's transforms. Each has a seed of its own for this epoch and position."""
        settings = self._settings
        recipe = self._runtime.device_recipe
        if recipe is None and settings.batch_transform is None and settings.joint_transform is None:
            return batch
        place = self._seed, indices.end.epoch_key, indices.positions.start
        copier = self._pool.copier
        with preserved_generators(copier.device if copier else None) as seed:
            if recipe is not None:
                seed(key_of("recipe", *place))
                batch = recipe(batch)
            if settings.batch_transform is not None:
                seed(key_of("device", *place))
                batch = apply_batch_transform(settings.batch_transform, batch)
            if settings.joint_transform is not None:
                seed(key_of("joint", *place))
                batch = apply_joint_transform(settings.joint_transform, batch)
        return batch

    def _check_for_the_end(self) -> None:
        assert self._start is not None
        if self._schedule.upcoming() is None:
            self._has_delivered_all = True
            self._runtime.after_last_batch(self._start)

    @contextlib.contextmanager
    def _blocking_the_loop(self) -> Iterator[None]:
        """Count the `with` block as time spent waiting for data. Any error, even Ctrl-C, ends the workers."""
        runtime = self._runtime
        entered = time.perf_counter()
        try:
            yield
        except BaseException:
            runtime.close()
            raise
        now = time.perf_counter()
        if runtime.has_delivered:
            runtime.seconds_waiting += now - entered
            runtime.seconds_training += entered - (self._returned_at or entered)
        runtime.has_delivered |= self._start is not None
        self._returned_at = now
