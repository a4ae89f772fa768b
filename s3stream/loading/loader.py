"""The public DataLoader class: its arguments, and its methods for epochs and saved states."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset

from s3stream import internals
from s3stream.dataset import SampleSource
from s3stream.dataset.block_indices import ROW_GROUP_WARNING, silence_row_group_warning
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks, skipping, state
from s3stream.loading.batches import BuiltinBatchSampler
from s3stream.loading.custom_batches import Batches, UserSamplerAdapter
from s3stream.loading.device.batch_transforms import BatchTransform, check_transforms
from s3stream.loading.device.copier import usable_device
from s3stream.loading.order import Shuffle
from s3stream.loading.runtime import EpochIterator, LoaderRuntime
from s3stream.loading.sampler import (
    SHARDED_TWICE_BY_ACCELERATE,
    Sampler,
    SamplerForAccelerate,
    shared_seed_of,
    whole_number,
)
from s3stream.stats import Stats


@dataclasses.dataclass(frozen=True)
class LoaderStats(Stats):
    """The counters of a loader's datasets, and how long the training loop has waited for the loader."""

    wait_fraction: float
    """The share of the training loop's time spent waiting for batches, from the first batch on."""


class DataLoader(torch.utils.data.DataLoader[Any], internals.AccelerateHooks):
    """A subclass of torch's DataLoader that fetches ahead, shards among ranks and resumes within an epoch.

    It gives the same batches at any number of workers. The arguments that are not listed here are torch's.

    - Each loop runs the next epoch, even after a `break`. A loader serves one loop at a time.
    - It fetches up to about 1,000 rows ahead in each worker, and starts on the next epoch near the end of
      this one. A sampler of your own is read ahead by as much.
    - You can keep any batch. Its memory is reused only after the tensor and all its views are gone.
    - Values that cannot be stacked, such as images of different sizes, stay in a list.
    - It is fastest with one of our crops as `transform`, and no `then`, `target_transform`, `collate_fn`,
      subclass or wrapper. With a `collate_fn`, batches travel through /dev/shm, as under torch's loader.

    Args:
        shuffle: True is a full shuffle. "blocks" mixes runs of neighbouring rows, so that one GET serves
            many samples of an archive.
        num_workers: The number of worker processes. "auto" is this rank's share of the usable cores.
        seed: The seed of the order and of all augmentation. By default the ranks draw one together, or take
            it from a loaded state. `torch.manual_seed` makes that draw repeatable. An unshuffled loader on
            several ranks uses 0. For every seed, the batches differ from those of torch's loader.
        device: The device on which batches arrive. Each is copied while the model works on the one before.
        batch_transform: A function that runs on the device, on the images of `(images, labels)` or on a
            whole dict. After a `MultiCrop` it runs on each view, or is a list with one function for each.
        joint_transform: A function of the images and the targets that returns both, such as torchvision's
            MixUp. It runs on the device, after `batch_transform`. A dict is passed to it whole.
        distributed: "auto" shards if there is a process group, True requires one, and False never shards.
        decode: Where JPEGs are decoded: "cpu" in the workers, "cuda" on the GPU, or "device" on `device`.
        crop: "device" sends whole images to `device` and crops them there, and "cpu" crops in the workers.
            "auto" is "cpu", unless `decode` or a GPU tier needs the device.
        persistent_workers: Keep the workers between epochs. Unlike in torch, the default is True.
    """

    # Every argument is written out and kept under its own name, because Lightning rebuilds loaders from them.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle | None = False,
        *,
        num_workers: int | Literal["auto"] = "auto",
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        batch_transform: BatchTransform | None = None,
        joint_transform: Callable[..., Any] | None = None,
        distributed: bool | Literal["auto"] = "auto",
        decode: Literal["cpu", "cuda", "device"] = "cpu",
        crop: Literal["auto", "cpu", "device"] = "auto",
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
        if isinstance(dataset, IterableDataset | str) or not hasattr(type(dataset), "__len__"):
            raise UsageError("The loader takes a map-style dataset. For any other, use GPUPrefetcher.")
        if not isinstance(workers, int) or workers < 0:
            raise UsageError(f'num_workers must be "auto" or 0 or more, not {workers!r}.')
        if distributed not in ("auto", True, False):
            raise UsageError(f'distributed must be "auto", True or False, not {distributed!r}.')
        if decode not in ("cpu", "cuda", "device"):
            raise UsageError(f'decode must be "cpu", "cuda" or "device", not {decode!r}.')
        if crop not in ("auto", "cpu", "device"):
            raise UsageError(
                f'crop must be "auto", "cpu" or "device", not {crop!r}. To crop on the GPU, pass '
                'crop="device" and device="cuda". The crop itself is the dataset\'s transform.'
            )
        check_transforms(dataset, batch_transform, joint_transform)
        if shuffle and (sampler is not None or batch_sampler is not None):
            raise UsageError("shuffle=True and a sampler each set the order. Give one: our Sampler shuffles.")
        if seed is not None and generator is not None:
            raise UsageError("seed and generator each set the seed. Pass only one of them.")
        if not in_order:
            raise UsageError("Remove in_order=False. If timing decided the order, nothing could resume.")
        if timeout and not workers:
            raise UsageError("timeout needs workers. Remove it, or set num_workers.")
        if prefetch_factor == 0:
            raise UsageError("prefetch_factor must be 1 or more.")
        if decode == "cuda" and device is None:
            if not torch.cuda.device_count():
                raise UsageError(
                    'decode="cuda", but torch finds no GPU. Pass decode="cpu", or check the driver and '
                    "torch's build."
                )
            device = "cuda"
        self.seed = None if seed is None else whole_number(seed, "seed")
        self.device = None if device is None else usable_device(device)
        self.decode = decode
        if not hasattr(self, "crop"):  # A subclass that is older than this argument may use the name.
            self.crop = crop
        self._uses_joint_argument = joint_transform is not None or type(self) is DataLoader
        if self._uses_joint_argument or not hasattr(self, "joint_transform"):  # The same holds here.
            self.joint_transform = joint_transform
        self.batch_transform, self.distributed = batch_transform, distributed
        is_ours = batch_sampler is None and (sampler is None or type(sampler).__iter__ is Sampler.__iter__)
        seeded = self._seeded_sampler(dataset, sampler, is_ours, shuffle or False, generator)
        if is_ours and seeded.shuffle is True and silence_row_group_warning(dataset):
            warnings.warn(ROW_GROUP_WARNING, S3StreamWarning, stacklevel=2)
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
        batches: Batches
        if is_ours:
            batches = BuiltinBatchSampler(seeded, batch_size or 1, drop_last)
            if self.batch_sampler is not None:
                # This bypasses `__setattr__`, which Lightning records and would replay on its own sampler.
                vars(self.batch_sampler)["sampler"] = SamplerForAccelerate(seeded, self._rebuild_error())
        else:
            is_batched, given = (
                self.batch_sampler is not None,
                sampler if batch_sampler is None else batch_sampler,
            )
            batches = UserSamplerAdapter(
                internals.index_sampler(self), is_batched, given, distributed is False
            )
        self._runtime = LoaderRuntime(self, batches, seeded, persistent_workers is not False, decode, crop)
        self._digest_and_length = "", -1

    @property
    def epoch(self) -> int:
        """The current epoch. Between loops, the epoch that the next loop will run."""
        return self._runtime.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. A position that was loaded for that very epoch is kept."""
        self._runtime.cursor.set_epoch(whole_number(epoch, "The epoch"))

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume after the last delivered batch.

        The state is JSON-serialisable, and any rank can load it. With `Sampler(pad=False)`, a state from
        within an epoch suits only the rank that saved it. A state from after a finished loop resumes at the
        next epoch. One from that loop's last batch resumes with an empty loop first.
        """
        batches, position = self._runtime.cursor.batches, self._runtime.cursor.position()
        is_within_epoch = position.done and not position.is_finished
        if isinstance(batches, UserSamplerAdapter) and is_within_epoch and not position.snapshots:
            warnings.warn(
                "Your sampler has no state_dict and load_state_dict, so this state, from within an epoch, "
                "will be refused when it is loaded. Give it those, or save between epochs.",
                S3StreamWarning,
                stacklevel=1,
            )
        return state.save(position, batches, self._runtime.sampler.seed, *self._dataset_identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state in the next loop, with any batch size and any workers or ranks."""
        runtime = self._runtime
        position, seed = state.load(
            state_dict, runtime.cursor.batches, self._given_seed, *self._dataset_identity()
        )
        runtime.sampler.seed = seed
        runtime.cancel_loop()
        runtime.cursor.restore(position)

    def stats(self) -> LoaderStats:
        """Return the counters of the loader's datasets, and `wait_fraction`."""
        waiting, training = self._runtime.seconds_waiting, self._runtime.seconds_training
        wait_fraction = waiting / (waiting + training) if waiting else 0.0
        return LoaderStats(**vars(SampleSource(self.dataset).stats()), wait_fraction=wait_fraction)

    def close(self) -> None:
        """End the workers, the requests and the threads. Iterating again starts new ones."""
        self._runtime.close()
        if not self.num_workers:
            SampleSource(self.dataset).close_connections()

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> EpochIterator:  # type: ignore[override]
        if self.distributed is True and not ranks.in_group():
            raise UsageError(
                "distributed=True, but there is no process group. Call init_process_group first."
            )
        if self._runtime.crops_on_device:
            self._runtime.check_device_settings(self)  # The user may have assigned another transform.
        return EpochIterator(self, self._runtime, self._own_joint_transform())

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch on this rank. Resuming does not shorten it."""
        return len(self._runtime.cursor.batches)

    def _own_joint_transform(self) -> Callable[..., Any] | None:
        return self.joint_transform if self._uses_joint_argument else None

    def _before_accelerate_prepare(self) -> None:
        if message := self._rebuild_error():
            raise UsageError(message)
        batches = self._runtime.cursor.batches
        if ranks.world_size() > 1 and isinstance(batches, UserSamplerAdapter) and batches.is_sharded:
            raise UsageError(SHARDED_TWICE_BY_ACCELERATE)
        if isinstance(sampler := getattr(self.batch_sampler, "sampler", None), SamplerForAccelerate):
            sampler.will_be_sharded = True

    def _stand_in_for_skipping(self, count: int) -> Any:
        return skipping.stand_in_loader(self, count, self._skip_batches)

    def _skip_batches(self, count: int) -> None:
        """Start the next loop at this batch of its epoch, without fetching the ones before."""
        cursor, sampler = self._runtime.cursor, self._runtime.sampler
        epoch = cursor.next_start().epoch
        if not cursor.knows_epoch:
            message = (
                "skip_first_batches does not tell the loader which epoch to resume. Call loader.set_epoch "
                "first. If the Trainer of transformers is resuming, upgrade transformers."
            )
            if sampler.num_replicas > 1:
                raise UsageError(message)
            if sampler.shuffle:
                warnings.warn(f"{message} It now resumes epoch 0.", S3StreamWarning, stacklevel=1)
        if sampler.shuffle and shared_seed_of(sampler).given_seed is None and self.generator is None:
            warnings.warn(
                "skip_first_batches is resuming a loader that draws its own seed, so the order may not be "
                "that of the interrupted run. Pass seed= to the loader in both runs.",
                S3StreamWarning,
                stacklevel=1,
            )
        if isinstance(cursor.batches, UserSamplerAdapter) and not cursor.batches.follows_set_epoch:
            warnings.warn(
                "skip_first_batches is resuming a sampler that has no set_epoch. If it shuffles, some rows "
                "of this epoch will repeat and others will be left out. Make its order depend on the epoch.",
                S3StreamWarning,
                stacklevel=1,
            )
        self._runtime.cancel_loop()
        cursor.restore(cursor.batches.position_after(epoch, count))

    def _dataset_identity(self) -> tuple[str, int]:
        length = len(self.dataset)  # type: ignore[arg-type]
        if length != self._digest_and_length[1]:
            self._digest_and_length = SampleSource(self.dataset).digest(), length
        return self._digest_and_length

    def _seeded_sampler(
        self, dataset: Any, given: object, is_ours: bool, shuffle: Shuffle, generator: torch.Generator | None
    ) -> Sampler:
        """Return the `Sampler` that holds the loader's seed: `given` if it is one, or else a new one."""
        if isinstance(given, Sampler):
            sampler = given
            if len({self.seed, shared_seed_of(given).given_seed} - {None}) > 1:
                raise UsageError("The loader and its sampler have different seeds. Pass only one.")
            if self.distributed is False and shared_seed_of(given).shard is None:
                raise UsageError(
                    "distributed=False, but s3stream.Sampler shards. Remove one of them, or give the sampler "
                    "num_replicas and rank."
                )
            if len(given.dataset) != len(dataset):
                raise UsageError("The sampler is for another dataset. Make it from the loader's dataset.")
        else:
            world_size, rank = (1, 0) if self.distributed is False or not is_ours else (None, None)
            sampler = Sampler(dataset, world_size, rank, shuffle)
        shared_seed = shared_seed_of(sampler)
        if self.seed is not None:
            sampler.seed = self.seed
        elif generator is not None:
            drawn = torch.randint(1 << 53, (), generator=generator, device=generator.device)
            shared_seed.drawn_seed = shared_seed.fallback_seed = int(drawn)
        self._given_seed = shared_seed.given_seed
        return sampler

    def _rebuild_error(self) -> str:
        """Return a message if a framework that rebuilds this loader would lose one of its settings."""
        locality = self.sampler.locality if isinstance(self.sampler, Sampler) else None
        settings = {"device": self.device, "batch_transform": self.batch_transform, "locality": locality}
        settings["joint_transform"] = self._own_joint_transform()
        lost = " and ".join(name for name, value in settings.items() if value is not None)
        return lost and (
            f"A framework is rebuilding this loader, and would drop its {lost}. With Accelerate, leave the "
            "loader out of `prepare`: it shards by itself, and takes device=accelerator.device. To save its "
            "state, call accelerator.register_for_checkpointing(loader)."
        )


def runtime_of(loader: DataLoader) -> LoaderRuntime:
    """Return the loader's private `LoaderRuntime`, for the profiling code."""
    return loader._runtime  # noqa: SLF001


def copy_with_runtime(loader: DataLoader, runtime: LoaderRuntime) -> DataLoader:
    """Return a shallow copy of `loader` that uses `runtime`, and so that runtime's workers and position."""
    other = copy.copy(loader)
    other._runtime = runtime  # noqa: SLF001
    return other
