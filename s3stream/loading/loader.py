"""The public DataLoader class: its arguments, and its methods for epochs and saved states."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import BatchSampler, IterableDataset

from s3stream import internals
from s3stream.dataset import DatasetView
from s3stream.dataset.batched import refuse_clashing_classes
from s3stream.dataset.blocks import ROW_GROUP_WARNING, silence_row_group_warning
from s3stream.dataset.substitutes import sampled_indices
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.generators import preserved_generators
from s3stream.loading import plan, ranks
from s3stream.loading.batches import OwnBatches
from s3stream.loading.device.batch_transforms import BatchTransform, check_transforms
from s3stream.loading.device.copier import usable_device
from s3stream.loading.loop import Loop
from s3stream.loading.order.groups import Grouping
from s3stream.loading.order.sample_order import Shuffle
from s3stream.loading.order.sampler import Sampler, whole_number
from s3stream.loading.preview import picture_of_batch, preview_settings
from s3stream.loading.runtime import Runtime
from s3stream.loading.settings import Settings, check_choices, worker_count
from s3stream.loading.user_batches import Batches, UserBatches
from s3stream.loading.user_samplers import nested_samplers
from s3stream.loading.workers.worker import TimerFactory
from s3stream.stats import Stats

_DEFAULT_PREFETCH_FACTOR = 2


@dataclasses.dataclass(frozen=True)
class LoaderStats(Stats):
    """The counters of a loader's datasets, and how long the training loop has waited for the loader.

    The counters run ahead of the loop: they include what the workers have read for the next epoch.
    """

    wait_fraction: float
    """The share of the training loop's time spent waiting for batches, from the first batch on."""


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A subclass of torch's DataLoader that fetches ahead, shards among ranks and resumes within an epoch.

    It gives the same batches at any number of workers. The arguments that are not listed here are torch's.

    - Each loop runs the next epoch, even after a `break`. But a look at one batch uses up nothing.
    - A loader serves one loop at a time. Each loop sees what you have changed since the last one.
    - It fetches up to about 1,000 rows ahead in each worker, and starts on the next epoch near the end of
      this one. A sampler of your own is read ahead by as much.
    - You can keep any batch. Its memory is reused only after the tensor and all its views are gone.
    - Values that cannot be stacked, such as images of different sizes, stay in a list.
    - It is fastest with no `collate_fn`, subclass or wrapper; `explain` tells. With a `collate_fn`, batches
      travel through /dev/shm, as under torch's loader.

    Args:
        shuffle: True is a full shuffle. "blocks" mixes runs of neighbouring rows, so that one GET serves
            many samples of an archive.
        batch_by: A column's name, or an array with a value for each row. Each batch then has one value.
        per_class: Make each batch of different classes, with this many images of each.
        num_workers: The number of worker processes. "auto" is this rank's share of the usable cores.
        seed: The seed of the order and of all augmentation. By default the ranks draw one together, or take
            it from a loaded state. With `torch.manual_seed`, each run of a program draws the same. To repeat
            an order within a run, give a seed. An unshuffled loader on several ranks uses 0. For every seed,
            the batches differ from those of torch's loader.
        device: The device on which batches arrive. Each is copied while the model works on the one before.
        batch_transform: A function that runs on the device, on the images of `(images, labels)` or on a
            whole dict. After a `MultiCrop` it runs on each view, or is a list with one function for each.
        joint_transform: A function of the images and the targets that returns both, such as torchvision's
            MixUp. It runs on the device, after `batch_transform`. A dict is passed to it whole.
        distributed: "auto" shards if there is a process group, True requires one, and False never shards.
        decode: Where JPEGs are decoded: "cpu" in the workers, "cuda" on the GPU, or "device" on `device`.
        crop: "device" sends whole images to `device` and runs the dataset's transform there, which changes
            pixels slightly. "auto" is "cpu", unless `decode` or a GPU tier needs the device.
        persistent_workers: Keep the workers between epochs, while nothing that they hold has changed.
            Unlike in torch, the default is True.
    """

    _sampler_class = Sampler

    # Every argument is written out and kept under its own name, because frameworks rebuild loaders from them.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: Shuffle | None = False,
        *,
        batch_by: str | ArrayLike | None = None,
        per_class: int | None = None,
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
        workers = worker_count(num_workers)
        if isinstance(dataset, IterableDataset | str) or not hasattr(type(dataset), "__len__"):
            raise UsageError("The loader takes a map-style dataset. For any other, use GPUPrefetcher.")
        if distributed not in ("auto", True, False):
            raise UsageError(f'distributed must be "auto", True or False, not {distributed!r}.')
        check_choices(decode, crop)
        refuse_clashing_classes(DatasetView(dataset))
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
        self.batch_by = batch_by
        self.per_class = per_class
        self.decode = decode
        self.crop = crop
        self.batch_transform = batch_transform
        self.joint_transform = joint_transform
        self.distributed = distributed
        is_ours = batch_sampler is None and (sampler is None or type(sampler).__iter__ is Sampler.__iter__)
        grouping = Grouping(batch_by, per_class, by_size=batch_size not in (None, 1))
        self._grouping = grouping
        if (cause := grouping.cause(DatasetView(dataset))) and (not is_ours or batch_size is None):
            raise UsageError(
                f"{cause} chooses the rows of each batch. Give a batch_size, and no sampler or batch_sampler "
                "of your own."
            )
        seeded = self._seeded_sampler(dataset, sampler, is_ours, shuffle or False, generator)
        if is_ours and seeded.shuffle is True and silence_row_group_warning(DatasetView(dataset).readers):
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
            assert self.batch_sampler is None or isinstance(self.batch_sampler, BatchSampler)
            batches = OwnBatches(seeded, self.batch_sampler, grouping)
        else:
            is_batched = self.batch_sampler is not None
            batches = UserBatches(
                internals.index_sampler(self), is_batched, self._samplers(), distributed is False
            )
        self._runtime = Runtime(self._settings(), batches, seeded, persistent_workers is not False)
        self._after_init()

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
        return self._runtime.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state in the next loop, with any batch size and any workers or ranks."""
        self._runtime.load(state_dict, self._is_seed_given)

    def stats(self) -> LoaderStats:
        """Return the counters of the loader's datasets, and `wait_fraction`."""
        waiting = self._runtime.seconds_waiting
        wait_fraction = waiting / (waiting + self._runtime.seconds_training) if waiting else 0.0
        return LoaderStats(**vars(DatasetView(self.dataset).stats()), wait_fraction=wait_fraction)

    def explain(self) -> str:
        """Return a table of each step, where it runs, and what keeps it off the fast path."""
        return plan.explain(self._settings())

    def preview(self) -> Image.Image:
        """Return a picture of one batch, as the model gets it. The loader's position does not change.

        `Records` are shown as they reach any `collate_fn`, each with its own images.
        """
        settings = preview_settings(self._settings())
        with preserved_generators(), contextlib.closing(self._runtime.lone_copy(settings)) as runtime:
            batch = next(Loop(runtime, settings), None)
        if settings.batch_sampler is None:
            raise UsageError("preview needs a loader with a batch_size.")
        if batch is None:
            raise UsageError('preview found no batch: there is no sample, or drop_last or "skip" left none.')
        return picture_of_batch(batch, DatasetView(self.dataset))

    def close(self) -> None:
        """End the workers, the requests and the threads. Iterating again starts new ones."""
        self._runtime.close()
        if not self.num_workers:
            DatasetView(self.dataset).close_connections()

    def __enter__(self) -> DataLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Loop:  # type: ignore[override]
        if self.distributed is True and not ranks.in_group():
            raise UsageError(
                "distributed=True, but there is no process group. Call init_process_group first."
            )
        self._before_loop()
        return Loop(self._runtime, self._settings())

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch on this rank. Resuming does not shorten it."""
        return len(self._runtime.cursor.batches)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_runtime" in vars(self):
            self._take_assignment(name, value)
        super().__setattr__(name, value)

    # The next three serve our other packages. They have no docstrings, which would put them in the API.

    def grouped_by(self) -> str | None:
        return self._grouping.cause(DatasetView(self.dataset))

    def current_settings(self) -> Settings:
        return self._settings()

    def timed_copy(self, timer: TimerFactory) -> DataLoader:
        # The copy has its own sampler and workers, so this loader keeps its position.
        other = copy.copy(self)
        vars(other).update(_runtime=self._runtime.timed_copy(self._settings(), timer))
        return other

    # The next five are the hooks by which `integrations` adapts the loader to frameworks.

    def _after_init(self) -> None:
        """Finish a loader that has just been made."""

    def _before_loop(self) -> None:
        """Check the caller, or move the cursor, before a loop begins."""

    def _are_steps_counted(self) -> bool:
        """Return whether the caller finds its place in the epoch by counting batches."""
        return False

    @staticmethod
    def _find_seeders(holder: object) -> list[Callable[[int], None]]:
        """Return a function that seeds each random generator of another library that `holder` can reach."""
        return []

    def _inner_sampler(self, sampler: object) -> object:
        """Return the sampler that `sampler` wraps, or None."""
        return getattr(sampler, "sampler", None)

    def _samplers(self) -> list[Any]:
        # torch makes a `BatchSampler` around the sampler, unless it was given a `batch_sampler`.
        has_batch_sampler = self.batch_size is None and self.batch_sampler is not None
        return nested_samplers(self.batch_sampler if has_batch_sampler else self.sampler, self._inner_sampler)

    def _settings(self) -> Settings:
        """Check the attributes, which the user may have assigned, and return them as they are now."""
        check_choices(self.decode, self.crop)
        workers = worker_count(self.num_workers)
        raises = [reader.bad_samples.raises for reader in DatasetView(self.dataset).readers]
        return Settings(
            dataset=self.dataset,
            sampled=None if all(raises) else sampled_indices(self),
            is_grouped=self.grouped_by() is not None,
            batch_size=self.batch_size,
            batch_sampler=self.batch_sampler,
            collate_fn=self.collate_fn,
            num_workers=workers,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context if workers else None,
            prefetch_factor=(self.prefetch_factor or _DEFAULT_PREFETCH_FACTOR) if workers else None,
            timeout=self.timeout if workers else 0,
            pin_memory=self.pin_memory,
            device=None if self.device is None else usable_device(self.device),
            decode=self.decode,
            crop=self.crop,
            batch_transform=self.batch_transform,
            joint_transform=self.joint_transform,
            are_steps_counted=self._are_steps_counted(),
            find_seeders=self._find_seeders,
        )

    def _take_assignment(self, name: str, value: Any) -> None:
        """Pass on or refuse an assignment that the next loop would not see by itself."""
        sampler = self._runtime.sampler
        if name == "seed":
            sampler.shared_seed.given = None if value is None else whole_number(value, "seed")
            self._is_seed_given = value is not None
        elif name == "batch_transform":
            check_transforms(self.dataset, value, None)
        elif name == "joint_transform":
            check_transforms(self.dataset, None, value)
        fixed = {"distributed": self.distributed, "generator": self.generator, "in_order": True}
        if self.sampler is sampler:
            fixed["shuffle"] = sampler.shuffle
        is_regrouped = name in ("batch_by", "per_class") and value is not getattr(self, name)
        if is_regrouped or (name in fixed and (value or None) != (fixed[name] or None)):
            raise UsageError(f"Assigning {name} would have no effect. Make a new DataLoader with {name}=.")

    def _seeded_sampler(
        self, dataset: Any, given: object, is_ours: bool, shuffle: Shuffle, generator: torch.Generator | None
    ) -> Sampler:
        """Return the `Sampler` that holds the loader's seed: `given` if it is one, or else a new one."""
        if isinstance(given, Sampler):
            sampler = given
            if len({self.seed, given.shared_seed.given} - {None}) > 1:
                raise UsageError("The loader and its sampler have different seeds. Pass only one.")
            if self.distributed is False and given.shared_seed.shard is None:
                raise UsageError(
                    "distributed=False, but s3stream.Sampler shards. Remove one of them, or give the sampler "
                    "num_replicas and rank."
                )
        elif self.distributed is False or not is_ours:
            sampler = self._sampler_class(dataset, 1, 0, shuffle)
        else:
            sampler = self._sampler_class(dataset, shuffle=shuffle)
        if self.seed is not None:
            sampler.seed = self.seed
        elif generator is not None:
            sampler.shared_seed.draw_from(generator)
        self._is_seed_given = sampler.shared_seed.given is not None
        return sampler
