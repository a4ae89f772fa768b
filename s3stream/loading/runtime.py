"""A loader's changing state, and the iterator that runs one epoch."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from s3stream import internals
from s3stream.dataset import SampleSource
from s3stream.dataset.device_form import DeviceCropBatchForm
from s3stream.dataset.forms import BatchForm, CpuCroppedTensorForm
from s3stream.dataset.sample_reader import SampleReader
from s3stream.errors import S3StreamWarning, UnreachableError, UsageError
from s3stream.generators import preserved_generators
from s3stream.loading import ranks
from s3stream.loading.batches import BuiltinBatchSampler, LoaderPosition
from s3stream.loading.cursor import EpochCursor
from s3stream.loading.custom_batches import Batches
from s3stream.loading.device.batch_transforms import (
    apply_batch_transform,
    apply_joint_transform,
    unpack_views,
)
from s3stream.loading.device.copier import DeviceCopier
from s3stream.loading.device.requirements import crops_on_device
from s3stream.loading.device.stage import DeviceDecodeAndCropStage
from s3stream.loading.pipeline import LoaderWorkerPool
from s3stream.loading.sampler import Sampler, order_of
from s3stream.loading.schedule import BatchScheduler
from s3stream.loading.shuffling import key_of
from s3stream.loading.user_samplers import indices_for_substitutes
from s3stream.loading.worker import EMPTY_BATCH, TimerFactory
from s3stream.process import ProcessLocal
from s3stream.stages import StageStopwatch

_EMPTY_BATCH_WARNING = (
    'on_error="skip" has left out a whole batch, so this rank takes fewer steps than the others. Training '
    'would wait for it for ever: use on_error="replace" there. For inference, use Sampler(pad=False).'
)


class LoaderRuntime:
    """The state of a loader that changes as it runs: its cursor, its workers and its use of the device.

    It does not refer to the loader, so that dropping the loader ends the workers at once. `sampler` holds the
    seed, whether or not it also gives the order.
    """

    def __init__(
        self, loader: Any, batches: Batches, sampler: Sampler, keeps_workers: bool, decode: str, crop: str
    ) -> None:
        self.cursor, self.sampler, self.keeps_workers = EpochCursor(batches), sampler, keeps_workers
        self.timer: TimerFactory | None = None
        self.loop_number = 0
        """The number of the one iterator that may deliver batches."""
        self.has_delivered = False
        self.seconds_waiting = self.seconds_training = 0.0
        self.pipeline: ProcessLocal[LoaderWorkerPool] = ProcessLocal()
        self._copier: ProcessLocal[DeviceCopier] = ProcessLocal()
        self._scheduled_order: object = None
        self._sampled: Any = None
        """The sampler's indices as the workers know them. Substitutes for bad samples come from these."""
        self.decode, self.crop = decode, crop
        self._readers: list[SampleReader] = []
        self.check_device_settings(loader)
        self.is_filling_cache = any(reader.images.cache or reader.gpu_cache for reader in self._readers)

    def check_device_settings(self, loader: Any) -> None:
        """Decide whether the device crops, and raise if the dataset does not allow that."""
        source = SampleSource(loader.dataset)
        self.crops_on_device = crops_on_device(loader, source, self.decode, self.crop)
        self._readers = [reader if self.decode == "cpu" else reader.bytes_only() for reader in source.readers]

    def prepare(self, loader: Any, start: LoaderPosition) -> LoaderWorkerPool:
        """Have the workers make batches from `start` on, unless they already do. Return the worker pool."""
        known, self._sampled = self._sampled, indices_for_substitutes(loader)
        if (old := self.pipeline.peek()) and (old.is_broken() or not np.array_equal(known, self._sampled)):
            self.pipeline.close()
        pipeline, batches = self.pipeline.get(lambda: self._make_pipeline(loader)), self.cursor.batches
        if not (pipeline.schedule and pipeline.schedule.is_ready_for(start) and self._is_order_unchanged()):
            pipeline.cancel()
            if isinstance(batches, BuiltinBatchSampler):
                device = pipeline.copier.device if pipeline.copier else None
                # NCCL gathers on the current GPU, which the user need not have set.
                with (
                    torch.cuda.device(device)
                    if device and device.type == "cuda"
                    else contextlib.nullcontext()
                ):
                    batches.agree(start)
                self._scheduled_order = order_of(batches.sampler)
            # While a cache fills, the next epoch would fetch what another worker is about to write.
            continues = self.starts_next_epoch_early(start) and not self.is_filling_cache
            pipeline.start(batches, start, self.sampler.seed, continues and len(batches) > pipeline.depth)
        return pipeline

    def starts_next_epoch_early(self, start: LoaderPosition) -> bool:
        """Return whether workers may begin the next epoch before this one ends. Not in a resumed epoch.

        There, the next epoch would fetch the rows that resuming has skipped. Nor in one of Lightning's
        cycles, which is most often followed by another.
        """
        is_plain_epoch = not start.done and not start.cycle
        return self.cursor.batches.is_known_in_advance and self.keeps_workers and is_plain_epoch

    def after_last_batch(self, loader: Any, start: LoaderPosition) -> None:
        self.is_filling_cache = False
        if not self.keeps_workers:
            self.pipeline.close()
        elif self.starts_next_epoch_early(start) and loader.num_workers:
            self.prepare(loader, LoaderPosition(start.epoch + 1))

    def cancel_loop(self) -> None:
        """End the current iterator and cancel its requests. The workers stay."""
        self.loop_number += 1
        self.cursor.is_looping = False
        if pipeline := self.pipeline.peek():
            pipeline.cancel()

    def close(self) -> None:
        self.cancel_loop()
        self.pipeline.close()
        self._readers = []  # A bytes-only view of the cache ends here. The next loop opens it again.

    def _is_order_unchanged(self) -> bool:
        batches = self.cursor.batches
        return not isinstance(batches, BuiltinBatchSampler) or self._scheduled_order == order_of(
            batches.sampler
        )

    def _make_pipeline(self, loader: Any) -> LoaderWorkerPool:
        source, device = SampleSource(loader.dataset), loader.device
        # If the dataset was closed, this process takes the cache's lease again, so that its workers need not.
        for reader in {*source.readers, *self._readers}:
            for column in reader.columns:
                column.open_cache()
        form: BatchForm
        copier: DeviceCopier | None
        if self.crops_on_device:
            sends_jpegs = self.decode != "cpu"
            copier = self._copier.get(lambda: DeviceDecodeAndCropStage(device, source.readers, sends_jpegs))
            assert isinstance(copier, DeviceDecodeAndCropStage)
            gpu_shapes = [partition.shapes if partition else None for partition in copier.partitions]
            form = DeviceCropBatchForm(source.s3_datasets, self._readers, sends_jpegs, gpu_shapes)
        else:
            copier = None if device is None else self._copier.get(lambda: DeviceCopier(device))
            is_default = (
                loader.batch_sampler is not None and loader.collate_fn is torch.utils.data.default_collate
            )
            form = CpuCroppedTensorForm() if is_default else BatchForm()
        worker_seed = key_of("workers", self.sampler.seed, ranks.rank(), self.cursor.next_start().epoch)
        return LoaderWorkerPool(loader, form, copier, worker_seed, self.timer)


class EpochIterator(Iterator[Any]):
    """One loop over a loader. Its first batch fixes the epoch: Lightning calls `set_epoch` after `iter`."""

    def __init__(self, loader: Any, runtime: LoaderRuntime, joint_transform: Any) -> None:
        self._loader, self._runtime, self._cursor = loader, runtime, runtime.cursor
        self._batch_transform, self._joint_transform = loader.batch_transform, joint_transform
        self._start: LoaderPosition | None = None
        self._has_stopped = self._has_delivered_all = False
        self._returned_at: float | None = None
        self.stopwatch: StageStopwatch | None = None
        """The stopwatch of the last batch, if the loader is being profiled."""
        runtime.loop_number += 1
        self._number, self._cursor.is_looping = runtime.loop_number, False
        if internals.is_called_by_lightning_cycle():
            self._cursor.cycle()
        elif internals.is_called_by_fabric():
            self._cursor.undo_sampler_request()
        if self._cursor.batches.is_known_in_advance:
            with self._blocking_the_loop():
                runtime.prepare(loader, self._cursor.next_start())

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
        with self._blocking_the_loop():
            if self._start is None:
                self._begin()
            while not self._has_delivered_all:
                if (batch := self._deliver()) is not EMPTY_BATCH:
                    return batch
                if self._runtime.sampler.num_replicas > 1 and self._runtime.sampler.pad:
                    warnings.warn(_EMPTY_BATCH_WARNING, S3StreamWarning, stacklevel=2)
        self._has_stopped = True
        self._cursor.end_epoch()
        raise StopIteration

    def __del__(self) -> None:
        """Cancel the requests of a loop that was left early, which is when Python drops its iterator."""
        if self._number == self._runtime.loop_number:
            self._cursor.is_looping = False
            if not self._has_delivered_all:
                self._runtime.cancel_loop()

    def _begin(self) -> None:
        runtime = self._runtime
        self._start = start = self._cursor.begin_epoch()
        self._start_schedule(start)
        self._cursor.confirm_epoch(start)
        was_started_early = runtime.has_delivered and runtime.starts_next_epoch_early(start)
        self._batches_made_early = self._pipeline.depth if was_started_early else 0
        self._check_for_the_end()

    def _start_schedule(self, start: LoaderPosition) -> None:
        self._pipeline = self._runtime.prepare(self._loader, start)
        assert self._pipeline.schedule is not None
        self._schedule: BatchScheduler = self._pipeline.schedule
        self._schedule.begin_epoch()

    def _deliver(self) -> Any:
        upcoming = self._schedule.upcoming()
        assert upcoming is not None
        try:
            batch, self.stopwatch = self._pipeline.receive()
        except UnreachableError:
            if self._batches_made_early <= 0:
                raise
            # The batch was made before this epoch began, perhaps hours ago, in an outage that is long over.
            self._batches_made_early = 0
            self._pipeline.cancel()
            self._start_schedule(self._cursor.position())
            batch, self.stopwatch = self._pipeline.receive()
        self._batches_made_early -= 1
        if batch is not EMPTY_BATCH:
            batch = self._transform(unpack_views(batch), upcoming.end.epoch_key, upcoming.positions.start)
        self._cursor.advance(upcoming.end)
        self._check_for_the_end()
        return batch

    def _transform(self, batch: Any, *position: int) -> Any:
        """Apply the loader's transforms. Each has a seed of its own for this epoch and position."""
        if self._batch_transform is None and self._joint_transform is None:
            return batch
        copier = self._pipeline.copier
        with preserved_generators(copier.device if copier else None) as seed:
            if self._batch_transform is not None:
                seed(key_of("device", self._runtime.sampler.seed, *position))
                batch = apply_batch_transform(self._batch_transform, batch)
            if self._joint_transform is not None:
                seed(key_of("joint", self._runtime.sampler.seed, *position))
                batch = apply_joint_transform(self._joint_transform, batch)
        return batch

    def _check_for_the_end(self) -> None:
        assert self._start is not None
        if self._schedule.upcoming() is None:
            self._has_delivered_all = True
            self._runtime.after_last_batch(self._loader, self._start)

    @contextlib.contextmanager
    def _blocking_the_loop(self) -> Iterator[None]:
        """Count the `with` block as time spent waiting for data. Any error, even Ctrl-C, ends the workers."""
        runtime, entered = self._runtime, time.perf_counter()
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
