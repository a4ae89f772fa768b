"""Making batches, in a worker process or, with `num_workers=0`, in the training process."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate, get_worker_info

from s3stream import internals
from s3stream.dataset.bad_samples import AllSamplesSkipped
from s3stream.dataset.batch import Seeds
from s3stream.dataset.canvas.canvas import Allocate
from s3stream.dataset.canvas.device import DeviceHandover, EncodedImages
from s3stream.dataset.handover import BatchReader, PackedBatch, Request
from s3stream.dataset.substitutes import Scope, reading_for
from s3stream.generators import preserved_generators, seed_all
from s3stream.loading.order import shuffling
from s3stream.loading.settings import Settings
from s3stream.loading.tensors import cpu_as_default_device, is_plain_tensor
from s3stream.loading.workers.collation import Collator
from s3stream.loading.workers.lookahead import Lookahead
from s3stream.loading.workers.ring import WorkerRingBuffer
from s3stream.loading.workers.schedule import BatchTask
from s3stream.stages import StageStopwatch, stage
from s3stream.transforms.batches import as_plain_tensor
from s3stream.transforms.geometry import is_tv_tensor
from s3stream.transforms.views import marking_views

_CANCEL_POLL_SECONDS = 0.05
EMPTY_BATCH = Ellipsis
"""This stands for a batch whose samples were all skipped. It stays the same object when it is pickled."""

TimerFactory = Callable[[int], contextlib.AbstractContextManager[StageStopwatch]]
"""A function that takes a batch's number of samples, and times the block in which that batch is made."""


class BatchResult(NamedTuple):
    """A finished batch, with the stopwatch that timed it if the loader is being profiled."""

    batch: Any
    stopwatch: StageStopwatch | None = None


class _BatchCancelled(Exception):
    """The training process no longer wants the batch that is being made."""


class BatchWorker(Dataset[BatchResult]):
    """Reads and collates batches. torch's loader sees it as a dataset indexed by `BatchTask`.

    `current_run` is a shared counter, which the training process increments to cancel all earlier tasks.
    """

    def __init__(
        self,
        settings: Settings,
        handover: DeviceHandover | None,
        ring: WorkerRingBuffer,
        current_run: Any,
        timer: TimerFactory | None,
    ) -> None:
        self._dataset = settings.dataset
        self._sampled = settings.sampled
        self._is_grouped = settings.is_grouped
        self._collate_fn = settings.collate_fn
        self._worker_init_fn = settings.worker_init_fn
        self._is_batched = settings.batch_sampler is not None
        self._is_collated_here = self._is_batched and settings.collate_fn is default_collate
        self._has_device = settings.device is not None
        self._find_seeders = settings.find_seeders
        self._handover = handover
        self._ring = ring
        self._current_run = current_run
        self._timer = timer
        self._lookahead = Lookahead()
        self._in_worker = False
        self._run: int | None = None
        self._run_lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def start_worker(self, worker_id: int) -> None:
        # The user's code looks for its own dataset in the worker's info, and may set attributes on it.
        internals.set_worker_dataset(get_worker_info(), self._dataset)
        gc.freeze()  # A collection would scan all that the parent had, and copy its pages.
        self._in_worker = True
        self._run_lock = threading.Lock()
        threading.Thread(target=self._watch_for_cancellation, name="s3stream-watch", daemon=True).start()
        if self._worker_init_fn:
            self._worker_init_fn(worker_id)

    def __getitem__(self, task: BatchTask) -> BatchResult:
        with self._run_lock:
            if task.run != self._current_run.value:
                return BatchResult(None)
            if task.run != self._run:
                self._run = task.run
                self.cancel_requests()
        timer = self._timer(len(task.indices)) if self._timer else contextlib.nullcontext()
        try:
            with cpu_as_default_device(), timer as stopwatch:
                return BatchResult(self._make_batch(task), stopwatch)
        except Exception:
            if task.run == self._current_run.value:
                raise
            return BatchResult(None)

    def cancel_requests(self) -> None:
        self._lookahead.reset()
        # In the training process, another thread may be waiting for a read of its own.
        self._reader.cancel_requests(awaited_too=self._in_worker)

    @cached_property
    def _reader(self) -> BatchReader:
        """It is made at the first batch, as `worker_init_fn` may change the dataset."""
        return BatchReader(
            self._dataset, self._is_batched, self._is_collated_here, self._has_device, self._handover
        )

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self._reader.view, self._sampled, self._is_grouped)

    @cached_property
    def _seeders(self) -> list[Callable[[int], None]]:
        return self._find_seeders((self._dataset, self._collate_fn))

    def _watch_for_cancellation(self) -> None:
        """Poll forever, and cancel this worker's requests once the training process cancels its tasks.

        This runs on its own thread, since the worker's main thread may be waiting for S3 or for torch.
        """
        while True:
            time.sleep(_CANCEL_POLL_SECONDS)
            with self._run_lock:
                if self._run not in (None, self._current_run.value):
                    self.cancel_requests()

    def _raise_if_cancelled(self) -> None:
        if self._run != self._current_run.value:
            raise _BatchCancelled

    def _make_batch(self, task: BatchTask) -> Any:
        key = shuffling.key_of("augment", task.seed, task.epoch_key)
        seeds = shuffling.seeds(key, shuffling.as_array(task.positions))
        allocate = self._ring.allocate if self._in_worker else _allocate_private
        with contextlib.nullcontext(seed_all) if self._in_worker else preserved_generators() as seed_globals:
            seed = partial(_seed_each, [seed_globals, *self._seeders])
            read = self._read(
                task, Request(task.indices, Seeds(seeds, seed), allocate, self._raise_if_cancelled)
            )
            if isinstance(read, AllSamplesSkipped):
                return EMPTY_BATCH
            with stage("collate"):
                if not isinstance(read, PackedBatch):
                    seed(shuffling.key_of("batch", key, task.positions.start))
                    if not self._is_collated_here:
                        return self._collate_fn(read if self._is_batched else read[0])
                batch = self._collate(read, allocate)
                return self._ring.export(batch) if self._in_worker else batch

    def _read(self, task: BatchTask, request: Request) -> PackedBatch | list[Any]:
        scope = self._scope
        views = marking_views() if self._is_collated_here else contextlib.nullcontext()
        with self._lookahead.around(self._reader.view, task), reading_for(scope), views:
            scope.keeps_steps = False
            read = self._reader.read(request)
            if isinstance(read, AllSamplesSkipped) and task.keeps_steps:
                scope.keeps_steps = True
                read = self._reader.read(request)
        return read

    def _collate(self, read: PackedBatch | list[Any], allocate: Allocate) -> Any:
        has_objects = any(reader.objects for reader in self._reader.view.readers)
        collate = Collator(partial(_stack, allocate), has_objects)
        if not isinstance(read, PackedBatch):
            return collate(read)
        targets = collate(read.targets, is_sample=False)
        if isinstance(read.images, EncodedImages):
            return [read.images, targets, read.layout]  # The device stage assembles it.
        return read.layout.assemble_batch(read.images, targets)


def _seed_each(seeders: list[Callable[[int], None]], seed: int) -> None:
    for number, seeder in enumerate(seeders):
        seeder(shuffling.key_of("library", seed, number) if number else seed)


def _allocate_private(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _stack(allocate: Allocate, tensors: list[Any]) -> torch.Tensor | None:
    """Stack tensors into memory from `allocate`. Return None for unusual ones, which torch then stacks."""
    if is_tv_tensor(tensors[0]):  # Stacking would take the type from them anyway.
        tensors = [as_plain_tensor(each) if is_tv_tensor(each) else each for each in tensors]
    first = tensors[0]
    if not all(is_plain_tensor(t) and t.dtype == first.dtype and t.shape == first.shape for t in tensors):
        return None
    if not first.nbytes:
        return None
    out = allocate(len(tensors) * first.nbytes).view(first.dtype).view(len(tensors), *first.shape)
    if first.dtype != torch.uint8 or first.is_contiguous():
        return torch.stack(tensors, out=out)
    # `PILToTensor` returns channels-last views, which numpy copies in a third of torch's time.
    for row, tensor in zip(out.numpy(), tensors, strict=True):
        np.copyto(row, tensor.numpy())
    return out
