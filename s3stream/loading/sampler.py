"""The public sampler, which gives an `SampleOrder` the interface of torch's `DistributedSampler`."""

import copy
from collections.abc import Callable, Iterator, Sized
from functools import partial
from numbers import Integral
from typing import Any, Literal

from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from s3stream import internals
from s3stream.dataset.block_indices import silence_row_group_warning
from s3stream.errors import UsageError
from s3stream.loading import ranks
from s3stream.loading.block_shuffle import BlockShuffle
from s3stream.loading.order import CHUNK_POSITIONS, Nodes, SampleOrder, Shuffle
from s3stream.loading.shuffle_seed import SharedShuffleSeed
from s3stream.loading.weighted_order import WeightedOrder
from s3stream.loading.weights import row_weights

SHARDED_TWICE_BY_ACCELERATE = (
    "The data would be sharded twice, by the sampler and by Accelerate, and rows would be lost. Leave the "
    "loader out of `prepare`, or give `prepare` one that has shuffle=True and no sampler that shards."
)
SHARDED_TWICE_BY_LIGHTNING = (
    "The data would be sharded twice, by the sampler and by Lightning, and rows would be lost. Pass "
    "use_distributed_sampler=False to Lightning's Trainer, or to Fabric's setup_dataloaders."
)


class Sampler(DistributedSampler[int]):
    """A `DistributedSampler` that keeps no list of all rows, and can resume on any number of ranks.

    It works under torch's DataLoader too, where you call `set_epoch` before each epoch.

    Args:
        num_replicas: The number of ranks. The default is the process group's at the time of use, or 1.
        rank: This process's rank. The default is the process group's at the time of use, or 0.
        shuffle: True is a full shuffle. "blocks" mixes runs of neighbouring rows, so that one GET serves
            many samples of an archive.
        seed: The seed of the shuffle. The default is the loader's, or one that all ranks draw together.
        drop_last: Give each rank the same number of samples by leaving a few out, not by repeating a few.
        pad: If False, each sample comes exactly once, so some ranks get one fewer. Use it for validation.
        locality: "node" keeps each sample on one machine, so that each machine caches only its share.
            Machines are told apart by torchrun's variables, or else by their host names.
        weights: Draw some rows more often than others. Give a weight for each row, "balanced" for an equal
            share of each class, or a share for each dataset of a `ConcatDataset`. An epoch keeps the
            dataset's length, and never has a row of weight 0. With "balanced", a row with several labels
            gets a part of each one's share, and unlabelled rows count as one more class. All ranks must give
            the same weights. They need a full shuffle, with padding and without `locality`.
    """

    _weighted_order: WeightedOrder | None = None

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: Shuffle = True,
        seed: int | None = None,
        drop_last: bool = False,
        *,
        pad: bool = True,
        locality: Literal["node"] | None = None,
        weights: ArrayLike | Literal["balanced"] | None = None,
    ) -> None:
        # torch's constructor is not called, because it needs the process group at once.
        if not isinstance(dataset, Sized):
            raise UsageError(f"The dataset must have a length, and a {type(dataset).__name__} has none.")
        if (num_replicas, rank) != (None, None) and not (
            isinstance(num_replicas, int) and isinstance(rank, int) and 0 <= rank < num_replicas
        ):
            raise UsageError(
                f"Give num_replicas and a rank below it, or neither; not {num_replicas!r} and {rank!r}."
            )
        if isinstance(shuffle, str) and shuffle != "blocks":
            raise UsageError(f'shuffle must be True, False or "blocks", not {shuffle!r}.')
        if locality not in (None, "node"):
            raise UsageError(f'locality must be "node" or None, not {locality!r}.')
        if drop_last and not pad:
            raise UsageError("pad=False gives every sample, and drop_last=True leaves some out. Choose one.")
        if weights is not None:
            _check_suits_weights(shuffle, pad, locality)
            self._weighted_order = WeightedOrder(row_weights(dataset, weights))
        self.dataset: Any = dataset
        self.shuffle: Shuffle = "blocks" if shuffle == "blocks" else bool(shuffle)  # type: ignore[assignment]
        self.drop_last, self.pad, self.locality = drop_last, pad, locality
        if self.shuffle == "blocks":
            silence_row_group_warning(dataset)
        self.epoch = self.set_epoch_calls = 0
        shard = None if num_replicas is None or rank is None else (num_replicas, rank)
        self._shared_seed = SharedShuffleSeed(None if seed is None else whole_number(seed, "seed"), shard)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return shard[0] if (shard := self._shared_seed.shard) else ranks.world_size()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return shard[1] if (shard := self._shared_seed.shard) else ranks.rank()

    @property
    def seed(self) -> int:
        return self._shared_seed.seed(self)

    @seed.setter
    def seed(self, seed: int) -> None:
        self._shared_seed.given_seed = whole_number(seed, "seed")

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return order_of(self).positions().stop

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. torch's loader needs this call, and ours advances by itself."""
        self.epoch = whole_number(epoch, "The epoch")
        self.set_epoch_calls += 1

    def __copy__(self) -> "Sampler":
        other = object.__new__(type(self))
        vars(other).update(vars(self), _shared_seed=copy.copy(self._shared_seed))
        return other

    def __len__(self) -> int:
        return len(order_of(self).positions())

    def __iter__(self) -> Iterator[int]:
        if self.num_replicas > 1:
            if internals.is_called_by_accelerate_shard() or internals.is_called_by_accelerate_dispatcher():
                raise UsageError(SHARDED_TWICE_BY_ACCELERATE)
            if internals.is_called_by_lightning_shard():
                raise UsageError(SHARDED_TWICE_BY_LIGHTNING)
        return _rows_at(self, order_of(self).positions(), self.epoch)


class SamplerForAccelerate:
    """The unsharded sampler inside `loader.batch_sampler`, on which Accelerate builds its own loader.

    Accelerate's `prepare` shards it. With several ranks, iterating it in any other way raises, because every
    rank could then read the whole dataset.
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
                "Build it on loader.sampler."
            )
        if (epoch := internals.accelerate_epoch()) is not None:
            self._sampler.epoch = epoch  # After `skip_first_batches`, Accelerate's `set_epoch` stops short.
        is_alone = internals.is_called_by_accelerate_dispatcher()
        return _rows_at(self._sampler, range(len(self)), self._sampler.epoch, is_alone)


def order_of(sampler: Sampler) -> SampleOrder:
    """Return the `SampleOrder` for the sampler's current settings, dataset length and process group."""
    layout, length = (sampler.num_replicas, sampler.rank), len(sampler.dataset)
    return SampleOrder(length, sampler.shuffle, sampler.seed, *layout, sampler.pad, sampler.drop_last)


def agreed_layout(sampler: Sampler, must_match: object = None) -> Nodes:
    """Agree on the seed with the other ranks, and return the layout of ranks that the order depends on."""
    nodes = shared_seed_of(sampler).agree(sampler, (must_match, weights_digest(sampler)))
    return nodes or ((0,) * sampler.num_replicas if sampler.shuffle == "blocks" else ())


def epoch_order(
    sampler: Sampler, epoch: int, nodes: Nodes, ranks_per_lane: int = 1
) -> Callable[[range], list[int]]:
    """Return the function that gives the dataset's indices at a range of positions in one epoch."""
    if weighted := weighted_order_of(sampler):
        return partial(weighted.rows, seed=sampler.seed, epoch=epoch)
    if sampler.shuffle == "blocks":
        return BlockShuffle(sampler.dataset, sampler.seed, epoch, nodes or (0,), ranks_per_lane).rows
    return partial(order_of(sampler).rows, epoch=epoch, nodes=nodes)


def shared_seed_of(sampler: Sampler) -> SharedShuffleSeed:
    return sampler._shared_seed  # noqa: SLF001


def weighted_order_of(sampler: Sampler) -> WeightedOrder | None:
    """Return the order that the sampler's weights give, or None if it has no weights."""
    order = sampler._weighted_order  # noqa: SLF001
    if order and len(order) != len(sampler.dataset):
        raise UsageError("The dataset's length has changed since it was given weights. Make a new Sampler.")
    return order


def weights_digest(sampler: Sampler) -> str | None:
    return order.digest if (order := weighted_order_of(sampler)) else None


def whole_number(value: object, name: str) -> int:
    if not isinstance(value, Integral):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def _check_suits_weights(shuffle: Shuffle, pad: bool, locality: str | None) -> None:
    for contradicts, argument in (
        (not shuffle, "shuffle=False reads the rows in order"),
        (shuffle == "blocks", 'shuffle="blocks" reads runs of neighbouring rows'),
        (not pad, "pad=False gives each row exactly once"),
        (locality, 'locality="node" gives each machine a fixed share of the rows'),
    ):
        if contradicts:
            raise UsageError(f"weights draw rows at random, and {argument}. Choose one.")


def _rows_at(sampler: Sampler, positions: range, epoch: int, is_alone: bool = False) -> Iterator[int]:
    """Yield the rows at `positions`. If `is_alone`, no other rank iterates, so none can be asked."""
    nodes, ranks_per_lane = () if is_alone else agreed_layout(sampler), 1
    if sampler.shuffle == "blocks" and positions.step < len(nodes):
        nodes, ranks_per_lane = (), len(nodes)  # Accelerate deals out whole batches of one order.
    rows = epoch_order(sampler, epoch, nodes, ranks_per_lane)  # The agreement may have changed the seed.
    for start in range(0, len(positions), CHUNK_POSITIONS):
        yield from rows(positions[start : start + CHUNK_POSITIONS])
