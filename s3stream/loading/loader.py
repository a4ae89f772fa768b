"""DataLoader."""

from __future__ import annotations

import copy
import dataclasses
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset

from s3stream.dataset import nesting
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks, state
from s3stream.loading.making import BatchMaker, Timer, untimed
from s3stream.loading.on_device import DeviceWork, Finisher, ParcelMaker, prepare_for_device
from s3stream.loading.order import Order, OurOrder, UsersOrder
from s3stream.loading.pipeline import Pipeline
from s3stream.loading.progress import Loop, Progress
from s3stream.loading.sampler import Sampler, Unsharded, whole_number
from s3stream.loading.shuffling import key_of
from s3stream.loading.staging import Stager, usable_device
from s3stream.process import PerProcess
from s3stream.stats import Stats


@dataclasses.dataclass(frozen=True)
class LoaderStats(Stats):
    wait_fraction: float
    """The share of the training loop's time spent waiting for batches, from the first batch on."""


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's DataLoader, with look-ahead, the same batches at any worker count, sharding and exact resume.

    Args:
        num_workers: "auto" is this rank's share of the cores that it may use.
        seed: Of the order and of all augmentation. By default one is drawn for all ranks, or taken from a
            loaded state.
        device: Batches arrive there, copied while the model works on the one before.
        batch_transform: Runs on the device: on the images of (images, labels), or on a whole dict.
        distributed: "auto" shards under a process group, True insists on one, and False never shards.
        decode: "cuda" decodes JPEGs and crops on the GPU, and "device" wherever `device` is.
        persistent_workers: True by default, unlike torch's.

    The other arguments are torch's.
    """

    # Every argument is spelt out, and kept under its own name: Lightning rebuilds loaders from those.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        num_workers: int | Literal["auto"] = "auto",
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        distributed: bool | Literal["auto"] = "auto",
        decode: Literal["cpu", "cuda", "device"] = "cpu",
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        workers = ranks.workers_per_rank() if num_workers == "auto" else num_workers
        _refuse(
            (isinstance(dataset, IterableDataset | str) or not isinstance(dataset, Sized), _MAP_STYLE),
            (
                not isinstance(workers, int) or workers < 0,
                f'num_workers must be "auto" or 0 or more, not {workers!r}.',
            ),
            (
                distributed not in ("auto", True, False),
                f'distributed must be "auto", True or False, not {distributed!r}.',
            ),
            (
                batch_transform is not None and not callable(batch_transform),
                "batch_transform must be one callable.",
            ),
            (bool(shuffle) and (sampler is not None or batch_sampler is not None), _SHUFFLE_AND_SAMPLER),
            (seed is not None and generator is not None, "seed and generator each set the seed. Give one."),
            (
                not in_order,
                "in_order=False would make the order depend on timing, so nothing could resume. Drop it.",
            ),
            (bool(timeout) and not workers, "timeout needs workers. Drop it, or set num_workers."),
            (
                decode not in ("cpu", "cuda", "device"),
                f'decode must be "cpu", "cuda" or "device", not {decode!r}.',
            ),
            (decode == "cuda" and device is None and not torch.cuda.device_count(), _NO_GPU),
            (prefetch_factor == 0, "prefetch_factor must be 1 or more."),
        )
        self.seed = None if seed is None else whole_number(seed, "seed")
        self.decode, device = decode, "cuda" if decode == "cuda" and device is None else device
        self.device = None if device is None else usable_device(device)
        self.batch_transform, self.distributed = batch_transform, distributed
        is_ours = batch_sampler is None and (sampler is None or type(sampler).__iter__ is Sampler.__iter__)
        seeded = self._seeded_sampler(dataset, sampler, is_ours, bool(shuffle), generator)
        try:
            super().__init__(
                dataset,
                batch_size,
                sampler=seeded if is_ours else sampler,
                batch_sampler=batch_sampler,
                num_workers=workers,
                collate_fn=collate_fn,
                pin_memory=pin_memory,
                drop_last=drop_last,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                multiprocessing_context=multiprocessing_context,
                generator=generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=workers > 0 if persistent_workers is None else persistent_workers,
                pin_memory_device=pin_memory_device,
            )
        except ValueError as error:
            raise UsageError(f"The DataLoader's arguments cannot work: {str(error).rstrip('.')}.") from None
        order: Order
        if is_ours:
            order = OurOrder(seeded, batch_size or 1, drop_last)
            if self.batch_sampler is not None:
                # Past `__setattr__`, which Lightning records, and would replay on a sampler of its own.
                vars(self.batch_sampler)["sampler"] = Unsharded(seeded, self._lost_in_a_rebuild())
        else:
            is_batched, own = (
                self.batch_sampler is not None,
                sampler if batch_sampler is None else batch_sampler,
            )
            order = UsersOrder(self._index_sampler, is_batched, own, may_be_unsharded=distributed is False)
        self._is_on_device = prepare_for_device(self, decode, self.device)
        self._work: PerProcess[DeviceWork] = PerProcess()
        is_cached = any(part._images.cache or part._gpu_cache for part in nesting.our_datasets(dataset))
        self._progress = Progress(order, seeded, persistent_workers is not False, is_cached)
        self._stager: PerProcess[Stager] = PerProcess()
        self._fingerprint = "", -1
        self._timer: Timer = untimed

    @property
    def epoch(self) -> int:
        """Of the loop that is running, or else of the next one."""
        place = self._progress.place()
        return place.epoch if self._progress.is_looping else self._progress.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """For the next loop. Without it, each loop takes the epoch after the last one's."""
        epoch, order = whole_number(epoch, "The epoch"), self._progress.order
        (order.sampler if isinstance(order, OurOrder) else order).set_epoch(epoch)
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was delivered. Small, fit for JSON, and alike on all ranks."""
        progress = self._progress
        place = progress.place()
        if (
            isinstance(progress.order, UsersOrder)
            and place.done
            and not (place.is_finished or place.snapshots)
        ):
            warnings.warn(
                "Your sampler has no state_dict and load_state_dict, so this state, from within an epoch, "
                "will be refused when it is loaded. Give it those, or save between epochs.",
                S3StreamWarning,
                stacklevel=1,
            )
        return state.save(place, progress.order, progress.seeded.seed, *self._identity)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next loop goes on from there, with any number of workers or ranks and any batch size."""
        progress = self._progress
        place, seed = state.load(state_dict, progress.order, self._explicit_seed, *self._identity)
        progress.seeded.seed = seed
        progress.restart(place)

    def stats(self) -> LoaderStats:
        """The counters of the datasets in it, and `wait_fraction`."""
        parts = {id(part._counters): part.stats() for part in nesting.our_datasets(self.dataset)}.values()
        counters = {
            field.name: sum(getattr(each, field.name) for each in parts)
            for field in dataclasses.fields(Stats)
        }
        waiting, elsewhere = self._progress.seconds_waiting, self._progress.seconds_elsewhere
        return LoaderStats(**counters, wait_fraction=waiting / (waiting + elsewhere) if waiting else 0.0)

    def close(self) -> None:
        """End the workers, the requests and the threads. The next loop starts new ones."""
        self._progress.abandon()
        self._progress.pipeline.close()
        if not self.num_workers:
            for channel in nesting.channels(self.dataset):
                channel.reader.close()

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Loop:  # type: ignore[override]
        if self.distributed is True and not ranks.in_group():
            raise UsageError(
                "distributed=True, but there is no process group. Call init_process_group first."
            )
        if self._is_on_device:
            prepare_for_device(self, self.decode, self.device)  # A transform may have been assigned since.
        return Loop(self._progress, self._make_pipeline, self.batch_transform)

    def __len__(self) -> int:
        """Of a whole epoch on this rank, after a resume too."""
        return len(self._progress.order)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """The first thing that Accelerate's `prepare` asks, and so our chance to refuse at once."""
        if refusal := self._lost_in_a_rebuild():
            raise UsageError(refusal)
        if isinstance(order := getattr(self.batch_sampler, "sampler", None), Unsharded):
            order.will_be_sharded = True
        return False

    @property
    def _identity(self) -> tuple[str, int]:
        length = len(self.dataset)  # type: ignore[arg-type]
        if length != self._fingerprint[1]:
            self._fingerprint = nesting.fingerprint(self.dataset), length
        return self._fingerprint

    def _twin(self, copied: Callable[[Any], Any], timer: Timer) -> DataLoader:
        """Alike, but with workers, a place and a seed of its own, so that it reads other rows."""
        twin, progress = copy.copy(self), self._progress
        order, seeded = copied((progress.order, progress.seeded))
        # With locality the ranks have to meet, or the cache would get other machines' rows.
        if not seeded.locality:
            seeded.seed, seeded._nodes = secrets.randbits(53), ()
        twin._progress = Progress(order, seeded, progress.is_persistent, progress.fills_cache)
        twin._work, twin._stager, twin._timer = PerProcess(), PerProcess(), timer
        return twin

    def _make_pipeline(self) -> Pipeline:
        for channel in nesting.channels(self.dataset):
            channel.open_cache()  # If it was closed, the lease is again this process's, not its workers'.
        device, progress = self.device, self._progress
        seed = key_of("workers", progress.seeded.seed, ranks.rank(), progress.start.epoch)
        if device is None or not self._is_on_device:
            return Pipeline(
                self,
                None if device is None else self._stager.get(lambda: Stager(device)),
                seed,
                BatchMaker,
                self._timer,
            )
        work = self._work.get(partial(DeviceWork, self.dataset, self.decode, device))
        shapes = [shelf.shapes if shelf else None for shelf in work.shelves]
        new_maker = partial(ParcelMaker, sends_jpegs=work.codec is not None, shapes=shapes)
        return Pipeline(self, self._stager.get(lambda: Finisher(work)), seed, new_maker, self._timer)

    def _seeded_sampler(
        self, dataset: Any, given: object, is_ours: bool, shuffle: bool, generator: torch.Generator | None
    ) -> Sampler:
        if isinstance(given, Sampler):
            sampler = given
            _refuse(
                (
                    len({self.seed, given._given_seed} - {None}) > 1,
                    "The loader and its sampler have different seeds. Give one.",
                ),
                (self.distributed is False and given._shard is None, _UNSHARDED_SAMPLER),
                (
                    len(given.dataset) != len(dataset),
                    "The sampler was made for another dataset than the loader's.",
                ),
            )
        else:
            world, rank = (1, 0) if self.distributed is False or not is_ours else (None, None)
            sampler = Sampler(dataset, world, rank, shuffle)
        if self.seed is not None:
            sampler.seed = self.seed
        elif generator is not None:
            sampler._drawn_seed = sampler._fallback_seed = int(
                torch.randint(1 << 53, (), generator=generator, device=generator.device)
            )
        self._explicit_seed = sampler._given_seed
        return sampler

    def _lost_in_a_rebuild(self) -> str:
        settings = {"device": self.device, "batch_transform": self.batch_transform}
        settings["locality"] = (
            getattr(self.sampler, "locality", None) if isinstance(self.sampler, Sampler) else None
        )
        lost = [name for name, value in settings.items() if value is not None]
        return " and ".join(lost) and (
            f"A framework is rebuilding this loader, and would drop its {' and '.join(lost)}. With "
            "Accelerate, leave the loader out of `prepare`: it shards by itself, and takes "
            "device=accelerator.device. To checkpoint it, call "
            "accelerator.register_for_checkpointing(loader), "
            "which also replaces skip_first_batches."
        )


_NO_GPU = 'decode="cuda", but torch finds no GPU. Pass decode="cpu", or check the driver and torch\'s build.'
_MAP_STYLE = "The loader takes a map-style dataset, such as an S3ImageDataset. For others, use GPUPrefetcher."
_SHUFFLE_AND_SAMPLER = (
    "shuffle=True and a sampler each set the order. Give one: s3stream.Sampler shuffles by itself."
)
_UNSHARDED_SAMPLER = (
    "distributed=False, but s3stream.Sampler shards. Drop one, or give it num_replicas and rank."
)


def _refuse(*checks: tuple[bool, str]) -> None:
    for is_wrong, message in checks:
        if is_wrong:
            raise UsageError(message)
