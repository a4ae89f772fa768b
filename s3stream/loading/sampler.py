"""One order for the whole job, of which each rank takes every nth position."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sized
from numbers import Integral
from typing import Any, Literal

import numpy as np
from torch.utils.data import DistributedSampler

from s3stream.dataset import nesting
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import generators, ranks, shuffling
from s3stream.loading.shuffling import Numbers

CHUNK = 4096
"""Positions that are worked out at once."""

Nodes = tuple[int, ...]

_DIFFERENCES = (
    "seeds. Give all the same",
    "datasets. Seed any random_split alike",
    "epochs, states or batch sizes. Give all the same",
)


class Sampler(DistributedSampler[int]):
    """torch's `DistributedSampler`, with no list of all rows, and resumable on any number of ranks.

    Args:
        num_replicas, rank: By default those of the process group at the time of use, or 1 and 0 without one.
        seed: By default the loader's, or one that is drawn and shared by all ranks.
        drop_last: Give each rank the same count by leaving out a few samples, not by repeating a few.
        pad: False gives each sample exactly once, so some ranks get one fewer. For validation.
        locality: "node" keeps each sample on one machine, so that each machine's cache needs only its share.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        *,
        pad: bool = True,
        locality: Literal["node"] | None = None,
    ) -> None:
        # Not torch's constructor, which needs the process group at once.
        if not isinstance(dataset, Sized):
            raise UsageError(f"The dataset must have a length, and a {type(dataset).__name__} has none.")
        if (num_replicas, rank) != (None, None) and not (
            isinstance(num_replicas, int) and isinstance(rank, int) and 0 <= rank < num_replicas
        ):
            raise UsageError(
                f"Give num_replicas and a rank below it, or neither; not {num_replicas!r} and {rank!r}."
            )
        if locality not in (None, "node"):
            raise UsageError(f'locality must be "node" or None, not {locality!r}.')
        if drop_last and not pad:
            raise UsageError("pad=False gives every sample, and drop_last=True leaves some out. Choose one.")
        self.dataset: Any = dataset
        self.shuffle, self.drop_last, self.pad, self.locality = bool(shuffle), drop_last, pad, locality
        self.epoch = 0
        self._shard = None if num_replicas is None or rank is None else (num_replicas, rank)
        self._given_seed = None if seed is None else whole_number(seed, "seed")
        self._drawn_seed = generators.new_seed()
        self._fallback_seed = self._epochs_set = 0
        self._nodes: Nodes | None = None
        """None until the ranks have agreed."""

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._shard[0] if self._shard else ranks.world_size()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._shard[1] if self._shard else ranks.rank()

    @property
    def seed(self) -> int:
        if self._given_seed is not None:
            return self._given_seed
        # Ranks that will not meet in `_agree` must still have one seed.
        return self._fallback_seed if self.num_replicas > 1 and not self._must_agree else self._drawn_seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._given_seed = whole_number(seed, "seed")

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._positions(0).stop

    def set_epoch(self, epoch: int) -> None:
        """Needed under torch's loader. Ours moves on by itself."""
        self.epoch = whole_number(epoch, "The epoch")
        self._epochs_set += 1

    def __len__(self) -> int:
        return len(self._positions(0))

    def __iter__(self) -> Iterator[int]:
        return self._stream(self._positions(0), self.epoch)

    def _stream(self, positions: range, epoch: int) -> Iterator[int]:
        nodes = self._agree()
        for start in range(0, len(positions), CHUNK):
            yield from self._rows(as_array(positions[start : start + CHUNK]), epoch, nodes).tolist()

    def _positions(self, done: int) -> range:
        """This rank's, once the job has had the first `done` of the epoch."""
        left, world = max(len(self.dataset) - done, 0), self.num_replicas
        if self.pad:
            left += -(left % world) if self.drop_last else -left % world
        return range(done + self.rank, done + left, world)

    def _rows(self, positions: Numbers, epoch: int, nodes: Nodes) -> Numbers:
        if not self.shuffle:
            return positions % len(self.dataset)
        if nodes:
            return shuffling.shuffled_by_node(positions, len(self.dataset), self.seed, epoch, nodes)
        return shuffling.shuffled(positions, len(self.dataset), self.seed, epoch)

    @property
    def _must_agree(self) -> bool:
        return self.shuffle and ranks.world_size() == self.num_replicas > 1 and self.rank == ranks.rank()

    def _agree(self, start: object = None) -> Nodes:
        """Share the seed, and check that all ranks shuffle the same thing. Returns their machines."""
        if self._nodes is not None:
            return self._nodes
        if self._must_agree:
            alike = self._given_seed, nesting.fingerprint(self.dataset), start
            seeds, names, *compared = zip(
                *ranks.gather((self.seed, ranks.node_of(self.rank), *alike)), strict=True
            )
            for values, difference in zip(compared, _DIFFERENCES, strict=True):
                if len(set(values)) > 1:
                    raise UsageError(
                        f"The ranks would overlap, as they have different {difference}, or pass "
                        "distributed=False to the loader if each is to read all of its own dataset."
                    )
            self._drawn_seed = seeds[0]
        else:
            if self._shard is None and not ranks.in_group() and ranks.launched_size() > 1:
                warnings.warn(
                    f"WORLD_SIZE is {ranks.launched_size()}, but there is no process group yet, so this rank "
                    "reads the whole dataset. Call torch.distributed.init_process_group first, or pass "
                    "distributed=False.",
                    S3StreamWarning,
                    stacklevel=2,
                )
            if self.num_replicas == 1:
                return ()  # A group may yet be started.
            names = tuple(map(ranks.node_of, range(self.num_replicas)))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self._nodes = tuple(map(numbers.__getitem__, names)) if self.locality and len(numbers) > 1 else ()
        return self._nodes


class Unsharded:
    """What a framework finds in `loader.batch_sampler`, and builds a loader of its own on.

    Accelerate's `prepare` shards that itself, so it is the whole job's order. With several ranks nobody else
    may have it, since we cannot tell whether they will shard it.
    """

    def __init__(self, sampler: Sampler, refusal: str) -> None:
        self._sampler, self._refusal = sampler, refusal
        self.will_be_sharded = False

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._sampler.dataset)

    def __iter__(self) -> Iterator[int]:
        if self._refusal:
            raise UsageError(self._refusal)
        if self._sampler.num_replicas > 1 and not self.will_be_sharded:
            raise UsageError(
                "Another loader is being built on this one's batch_sampler, and would lose its sharding. "
                "Build it on loader.sampler. In place of Accelerate's skip_first_batches, use "
                "load_state_dict."
            )
        return self._sampler._stream(range(len(self)), self._sampler.epoch)


def as_array(positions: range) -> Numbers:
    return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)


def whole_number(value: object, name: str) -> int:
    if not isinstance(value, Integral):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    return int(value)
