"""torch's loader underneath ours, which starts the workers and carries tasks and batches."""

import contextlib
import ctypes
import logging
import multiprocessing.util
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

from s3stream import internals
from s3stream.dataset.canvas.device import DeviceHandover
from s3stream.errors import S3StreamError
from s3stream.loading.batches import Position
from s3stream.loading.device.copier import DeviceCopier
from s3stream.loading.settings import Settings
from s3stream.loading.tensors import cpu_as_default_device
from s3stream.loading.user_batches import Batches
from s3stream.loading.workers.messages import (
    OUT_OF_FILES_EXIT_CODE,
    OUT_OF_FILES_REMEDY,
    LostMessageError,
    MessageEnvelope,
    WorkerEndpoint,
)
from s3stream.loading.workers.receiver import READY_BATCHES, Receiver, send_to_device
from s3stream.loading.workers.ring import MappedRingBlocks, WorkerRingBuffer
from s3stream.loading.workers.schedule import BatchTask, Run, Schedule
from s3stream.loading.workers.worker import BatchResult, BatchWorker, TimerFactory
from s3stream.stages import stage

log = logging.getLogger("s3stream")

_HELD_BATCHES = 2
"""A training loop holds its current batch, and the one before until the variable is assigned."""
_LAST_BATCH_SECONDS, _JOIN_SECONDS = 1.0, 5.0
_SECONDS_BETWEEN_WARNINGS = 30


class WorkerPool:
    """The worker processes of one loader. It must not refer to the loader, whose collection closes it."""

    def __init__(
        self,
        settings: Settings,
        handover: DeviceHandover | None,
        copier: DeviceCopier | None,
        seed: int,
        timer: TimerFactory | None,
    ) -> None:
        self._workers = settings.num_workers
        prefetch_factor = settings.prefetch_factor or 0
        self.depth = prefetch_factor * self._workers + READY_BATCHES if self._workers else 1
        """How many batches are in progress at any time."""
        self.schedule: Schedule | None = None
        self.copier = copier
        self._owner = os.getpid()
        context = settings.multiprocessing_context or multiprocessing
        self._run = context.RawValue(ctypes.c_int64) if self._workers else ctypes.c_int64()
        self._rings: MappedRingBlocks | None = MappedRingBlocks(copier.adopt if copier else None)
        ring = WorkerRingBuffer(self._rings.id, prefetch_factor + READY_BATCHES + _HELD_BATCHES)
        self._worker = BatchWorker(settings, handover, ring, self._run, timer)
        self._task_feed = _TaskFeed()
        endpoint = WorkerEndpoint(self._worker)
        self._torch_loader = torch.utils.data.DataLoader[Any](
            endpoint if self._workers else self._worker,
            batch_size=None,
            sampler=self._task_feed,
            collate_fn=unchanged,
            num_workers=self._workers,
            worker_init_fn=endpoint.start_worker,
            multiprocessing_context=settings.multiprocessing_context,
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=self._workers > 0,
            timeout=settings.timeout,
            pin_memory=settings.pin_memory and copier is None,
            generator=torch.Generator().manual_seed(seed),  # Otherwise torch would draw from the global one.
        )
        self._results: Any = None
        self._receiver: Receiver | None = None
        # At exit this runs before multiprocessing ends the workers, while the thread can still be joined.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=20)

    def is_broken(self) -> bool:
        """Return whether a worker has ended. Ctrl-C in a notebook ends them without any message."""
        return not all(worker.is_alive() for worker in internals.worker_processes(self._results))

    def start(self, batches: Batches, start: Position, seed: int, keeps_steps: bool, continues: bool) -> None:
        """Have the workers make batches from position `start` on. Cancel any earlier batches first."""
        run = Run(self._run.value, seed, keeps_steps)
        schedule = Schedule(batches, start, run, self._workers, self.depth, continues)
        while self._receiver and not self._receiver.join(1):
            self._raise_if_broken()
        self.schedule = schedule
        tasks = schedule.tasks()
        self._task_feed.tasks = map(MessageEnvelope, tasks) if self._workers else tasks
        with cpu_as_default_device():  # torch draws a seed from a generator on the CPU.
            self._results = iter(self._torch_loader)
        if self._workers:
            self._receiver = Receiver(self._results, self.copier)

    def receive(self) -> BatchResult:
        """Wait for the next batch, return it, and advance the scheduler past it."""
        assert self.schedule is not None
        if self._receiver is None:
            result = send_to_device(next(self._results), self.copier)
            self.schedule.advance()
        else:
            try:
                with stage("wait"):
                    result = self._wait_for_result(self._receiver, self.schedule)
            except (LostMessageError, OSError, EOFError):
                # A batch's memory is handed over by its worker, which may be dying.
                with contextlib.suppress(RuntimeError):  # torch's signal handler would say less about it.
                    time.sleep(0.5)
                self._raise_if_broken()
                raise
            self.schedule.advance()  # This comes first, so that torch finds a task when the thread goes on.
            self._receiver.allow_next()
        return result._replace(batch=self.copier.receive(result.batch)) if self.copier else result

    def cancel(self) -> None:
        """Cancel the batches in progress without waiting. The worker processes keep running."""
        if self.schedule is not None and self._owner == os.getpid():
            self.schedule = None
            self._run.value += 1
            if self._receiver:
                self._receiver.stop()
            elif not self._workers:
                self._worker.cancel_requests()

    def _wait_for_result(self, receiver: Receiver, schedule: Schedule) -> BatchResult:
        seconds = 0
        while (result := receiver.take(1)) is None:
            self._raise_if_broken()
            seconds += 1
            if seconds % _SECONDS_BETWEEN_WARNINGS == 0:
                worker = internals.worker_processes(self._results)[schedule.upcoming_worker]
                log.warning("The training loop has waited %d s for %s", seconds, receiver.blame(worker.pid))
        return result

    def _close(self) -> None:
        self.cancel()
        # The thread needs the workers to finish receiving. But its batch never comes if Ctrl-C is ending
        # them, or if one is stuck in the user's code.
        deadline = time.monotonic() + _LAST_BATCH_SECONDS
        while self._receiver and not self._receiver.join(0.01):
            if self.is_broken() or time.monotonic() > deadline:
                break
        internals.shut_down_workers(self._results)
        if self._receiver:
            if not self._receiver.join(0.05):
                internals.wake_receiver(self._results)
                self._receiver.join(_JOIN_SECONDS)
            self._receiver.stop()  # Its last error holds torch's pipes and batches, in a reference cycle.
        internals.take_persistent_iterator(self._torch_loader)
        self._results = self._receiver = self._rings = self.copier = None

    def _raise_if_broken(self) -> None:
        """Raise if a worker has ended. torch does not check while it reads a half-written message."""
        for worker in internals.worker_processes(self._results):
            if not worker.is_alive():
                remedy = "If that is -9, memory may have run out: use fewer workers."
                if worker.exitcode == OUT_OF_FILES_EXIT_CODE:
                    remedy = f"It had too many open files. {OUT_OF_FILES_REMEDY}"
                raise S3StreamError(
                    f"The DataLoader worker with the pid {worker.pid} ended unexpectedly, with the exit code "
                    f"{worker.exitcode}. {remedy}"
                )


class _TaskFeed:
    """The sampler that we give torch's loader. It yields a request for each batch, in place of indices."""

    tasks: Iterator[BatchTask | MessageEnvelope] = iter(())

    def __iter__(self) -> Iterator[BatchTask | MessageEnvelope]:
        return self.tasks


def unchanged(batch: Any) -> Any:
    return batch
