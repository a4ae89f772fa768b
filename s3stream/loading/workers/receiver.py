"""The thread that takes batches from the workers and copies them to the device while the model trains."""

import contextlib
import queue
import threading
from collections.abc import Iterator

import torch

from s3stream.errors import S3StreamError
from s3stream.loading.device.copier import DeviceCopier
from s3stream.loading.workers.messages import LostMessage
from s3stream.loading.workers.worker import BatchResult
from s3stream.stages import stage

READY_BATCHES = 2
"""How many finished batches wait in the training process, or on the device."""


class Receiver:
    """Receives the workers' batches in the background. Its errors are raised in the training loop."""

    def __init__(self, results: Iterator[BatchResult | LostMessage], copier: DeviceCopier | None) -> None:
        self._ready: queue.SimpleQueue[tuple[BatchResult | None, BaseException | None]] = queue.SimpleQueue()
        self._free_places = threading.Semaphore(READY_BATCHES)
        self._is_stopped = False
        self._sending_to: torch.device | None = None
        """The device that the thread is waiting for. It is None while it waits for a worker."""
        self._thread = threading.Thread(
            target=self._run, args=(results, copier), name="s3stream-loader", daemon=True
        )
        self._thread.start()

    def take(self, seconds: float) -> BatchResult | None:
        """Return the next batch, or None if it does not come in time."""
        try:
            result, error = self._ready.get(timeout=seconds)
        except queue.Empty:
            return None
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Otherwise its traceback would keep this frame alive, and the loader above it.

    def blame(self, worker_pid: int | None) -> str:
        """Return what the thread is waiting for, if its next batch is from this worker."""
        if device := self._sending_to:
            return (
                f"{device} to copy, decode or crop a batch that its worker has delivered. The device is "
                "busy, or stuck in a kernel or a collective call."
            )
        return (
            f"a batch from the worker with the pid {worker_pid}. If that worker logs no trouble with the "
            "store, it is slow or stuck in the dataset, a transform or collate_fn."
        )

    def allow_next(self) -> None:
        self._free_places.release()

    def stop(self) -> None:
        self._is_stopped = True
        self._free_places.release()
        with contextlib.suppress(queue.Empty):
            while True:  # Batches on a GPU are dropped now. As garbage, a forked worker might free them.
                self._ready.get_nowait()

    def join(self, seconds: float) -> bool:
        """Wait for the thread to end, and return whether it has."""
        if threading.current_thread() is not self._thread:  # Garbage collection can call this on the thread.
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self, results: Iterator[BatchResult | LostMessage], copier: DeviceCopier | None) -> None:
        try:
            while self._free_places.acquire() and not self._is_stopped:
                result = next(results)
                if isinstance(result, LostMessage):
                    raise result.as_error("A batch")
                if not self._is_stopped:
                    self._sending_to = copier.device if copier else None
                    self._ready.put((send_to_device(result, copier), None))
                    self._sending_to = None
                del result
        except StopIteration:
            self._ready.put((None, S3StreamError("The loader's workers were shut down during an epoch.")))
        except BaseException as error:
            self._ready.put((None, error))


def send_to_device(result: BatchResult, copier: DeviceCopier | None) -> BatchResult:
    with stage("copy"):
        return result._replace(batch=copier.send(result.batch)) if copier else result
