"""torch's loader underneath ours, and the thread that takes its batches while the model trains."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from s3stream.errors import S3StreamError
from s3stream.loading.making import BatchMaker, Made, Timer
from s3stream.loading.schedule import Schedule, Task
from s3stream.loading.staging import Staged, Stager
from s3stream.stages import Stopwatch, stage

log = logging.getLogger("s3stream")

_READY = 2
"""Batches that wait in this process, or on the device."""
_PATIENCE_SECONDS = 5.0
_SECONDS_BETWEEN_COMPLAINTS = 30


class Pipeline:
    """One process's workers for one loader. It must not refer to the loader, whose collection closes it."""

    def __init__(
        self,
        loader: torch.utils.data.DataLoader[Any],
        stager: Stager | None,
        seed: int,
        new_maker: Callable[..., BatchMaker],
        timer: Timer,
    ) -> None:
        self.workers = loader.num_workers
        self.depth = (loader.prefetch_factor or 0) * self.workers + _READY if self.workers else 1
        self.schedule: Schedule | None = None
        self.stager = stager
        self.stopwatch: Stopwatch | None = None
        """Of the last batch that was received, if the timer gives one."""
        self._owner = os.getpid()
        context = loader.multiprocessing_context or multiprocessing
        self._run = context.RawValue(ctypes.c_int64) if self.workers else ctypes.c_int64()
        is_batched = loader.batch_sampler is not None
        self._maker = new_maker(
            loader.dataset, loader.collate_fn, is_batched, loader.worker_init_fn, self._run, timer
        )
        self._feed = _Feed()
        self._torch = torch.utils.data.DataLoader(
            self._maker,
            batch_size=None,
            sampler=self._feed,
            collate_fn=unchanged,
            num_workers=self.workers,
            worker_init_fn=self._maker.start_worker,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=self.workers > 0,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory and stager is None,
            generator=torch.Generator().manual_seed(seed),  # Or torch would draw from the training's.
        )
        self._batches: Any = None
        self._receiver: _Receiver | None = None
        # It runs before multiprocessing ends the workers, while the thread can still be brought home.
        self._at_exit = multiprocessing.util.Finalize(None, self._close, exitpriority=20)

    @property
    def next_run(self) -> int:
        return int(self._run.value)

    def is_broken(self) -> bool:
        """Ctrl-C in a notebook ends the workers without a word."""
        return not all(worker.is_alive() for worker in getattr(self._batches, "_workers", ()))

    def start(self, schedule: Schedule) -> None:
        """After `cancel`."""
        if self._receiver:
            while not self._receiver.join(1):
                self._check_workers()
        self.schedule, self._feed.tasks = schedule, schedule.tasks()
        self._batches = iter(self._torch)
        if self.workers:
            self._receiver = _Receiver(self._batches, self.stager)

    def receive(self) -> Any:
        """The schedule's upcoming batch. The schedule moves past it."""
        assert self.schedule is not None
        if self._receiver is None:
            batch, self.stopwatch = _sent(next(self._batches), self.stager)
            self.schedule.advance()
        else:
            try:
                with stage("wait"):
                    batch, self.stopwatch = self._await(self._receiver)
            except (OSError, EOFError):  # A batch's memory is handed over by its worker, which may be dying.
                time.sleep(0.5)
                self._check_workers()
                raise
            self.schedule.advance()  # First, so that torch finds a task when the thread goes on.
            self._receiver.make_room()
        return self.stager.collect(batch) if self.stager and isinstance(batch, Staged) else batch

    def cancel(self) -> None:
        """Call off the run, without waiting. The workers stay."""
        if self.schedule is not None and self._owner == os.getpid():
            self.schedule = None
            self._run.value += 1
            if self._receiver:
                self._receiver.stop()
            else:
                self._maker.drop_requests()

    def close(self) -> None:
        self._at_exit()

    def _await(self, receiver: _Receiver) -> Made:
        seconds = 0
        while (made := receiver.take(1)) is None:
            self._check_workers()
            if (seconds := seconds + 1) % _SECONDS_BETWEEN_COMPLAINTS == 0:
                assert self.schedule is not None
                log.warning(
                    "The training loop has waited %d s for a batch from the worker with the pid %d. If that "
                    "worker logs no trouble with the store, it is slow or stuck in the dataset, a transform "
                    "or collate_fn.",
                    seconds,
                    self._batches._workers[self.schedule.upcoming_worker].pid,
                )
        return made

    def _close(self) -> None:
        self.cancel()
        if self._receiver and not self.is_broken():
            self._receiver.join(_PATIENCE_SECONDS)
        if self.workers and self._batches is not None:
            # torch has no public way. Its handler reports a killed worker once more while we wait for it.
            with contextlib.suppress(RuntimeError):
                self._batches._shutdown_workers()
        if self._receiver and not self._receiver.join(0):
            _wake(self._batches)
            self._receiver.join(_PATIENCE_SECONDS)
        if self._receiver:
            self._receiver.stop()  # Its last error holds torch's pipes and batches, in a cycle.
        self._batches = self._receiver = self._torch._iterator = self.stager = None

    def _check_workers(self) -> None:
        """torch checks too, but not while it reads a message that a killed worker left half written."""
        if self.is_broken():
            ended = [worker for worker in self._batches._workers if not worker.is_alive()]
            raise S3StreamError(
                f"The DataLoader worker with the pid {ended[0].pid} ended unexpectedly, with the exit code "
                f"{ended[0].exitcode}. If that is -9, memory may have run out: use fewer workers."
            )


class _Feed:
    tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class _Receiver:
    """Whatever ends its thread, other than the end of the run, is raised in the training loop."""

    def __init__(self, batches: Iterator[Any], stager: Stager | None) -> None:
        self._ready: queue.SimpleQueue[tuple[Made | None, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(_READY)
        self._stopped = False
        self._thread = threading.Thread(
            target=self._work, args=(batches, stager), name="s3stream-loader", daemon=True
        )
        self._thread.start()

    def take(self, seconds: float) -> Made | None:
        try:
            batch, error = self._ready.get(timeout=seconds)
        except queue.Empty:
            return None
        if error is None:
            return batch
        try:
            raise error
        finally:
            del error  # Or its traceback would keep this frame, and the loader above it.

    def make_room(self) -> None:
        self._room.release()

    def stop(self) -> None:
        self._stopped = True
        self._room.release()
        with contextlib.suppress(queue.Empty):
            while True:  # At once: as garbage, batches on a GPU could be freed in a forked worker.
                self._ready.get_nowait()

    def join(self, seconds: float) -> bool:
        if threading.current_thread() is not self._thread:  # Garbage collection can bring us here on it.
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self, batches: Iterator[Any], stager: Stager | None) -> None:
        try:
            while self._room.acquire() and not self._stopped:
                batch = next(batches)
                if not self._stopped:
                    self._ready.put((_sent(batch, stager), None))
                del batch
        except StopIteration:
            self._ready.put(
                (None, S3StreamError("The loader's workers were shut down in the midst of an epoch."))
            )
        except BaseException as error:
            self._ready.put((None, error))


def _sent(made: Made, stager: Stager | None) -> Made:
    with stage("copy"):
        return Made(stager.send(made.batch), made.stopwatch) if stager else made


def _wake(batches: Any) -> None:
    """A thread that waits for a dead worker's batch would take five seconds to notice."""
    with contextlib.suppress(AttributeError, OSError):
        batches._data_queue._writer.send_bytes(b"")


def unchanged(batch: Any) -> Any:
    return batch
