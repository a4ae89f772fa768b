"""An epoch's batches from any place on: in our order, or in that of the user's own sampler."""

from __future__ import annotations

import itertools
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import xxhash
from torch.utils.data import DistributedSampler

from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks
from s3stream.loading.sampler import CHUNK, Nodes, Sampler, as_array


class Snapshot(NamedTuple):
    """A copy of the `state_dict` of the user's sampler, when it had given so many of the epoch's batches."""

    batches: int
    state: bytes


class Place(NamedTuple):
    epoch: int
    done: int = 0
    """In our order, samples of the whole job. In the user's, batches of this rank."""
    nodes: Nodes | None = None
    """The machines that our order was made for, once the epoch has begun."""
    snapshots: tuple[Snapshot, ...] = ()
    next_batch: str = ""
    """A digest of the next batch of the user's sampler, by which to know that place again."""
    is_finished: bool = False
    """The user's sampler has no more."""


class Batch(NamedTuple):
    indices: list[Any]
    positions: range
    """In the whole job's order. They seed the augmentation."""
    after: Place


class OurOrder:
    is_foreseeable = True

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._epochs_set = 0

    def __len__(self) -> int:
        return self._count(self.sampler._positions(0))

    def epoch_asked_for(self) -> int | None:
        """If `set_epoch` was called since the last look."""
        seen, self._epochs_set = self._epochs_set, self.sampler._epochs_set
        return self.sampler.epoch if seen != self._epochs_set else None

    def begin(self, epoch: int) -> None:
        self.sampler.epoch = epoch

    def between_epochs(self, epoch: int) -> Place:
        return Place(epoch)

    def agree(self, start: Place) -> Nodes:
        return self.sampler._agree((start.epoch, start.done, self._batch_size, self._drop_last))

    def signature(self) -> object:
        """Batches that were drawn ahead hold only while this does."""
        return self.sampler._positions(0), self.sampler.seed

    def batches(self, start: Place) -> Iterator[Batch]:
        nodes = self.agree(start)
        return self._batches(start._replace(nodes=nodes) if start.nodes is None or not start.done else start)

    def _batches(self, start: Place) -> Iterator[Batch]:
        sampler, size = self.sampler, self._batch_size
        positions = sampler._positions(start.done)
        positions = positions[: self._count(positions) * size]
        stride, chunk = size * sampler.num_replicas, max(CHUNK // size, 1) * size
        for first in range(0, len(positions), chunk):
            part = positions[first : first + chunk]
            rows = sampler._rows(as_array(part), start.epoch, start.nodes or ()).tolist()
            for at in range(0, len(part), size):
                done = min(start.done + ((first + at) // size + 1) * stride, len(sampler.dataset))
                yield Batch(rows[at : at + size], part[at : at + size], start._replace(done=done))

    def _count(self, positions: range) -> int:
        return (len(positions) + (0 if self._drop_last else self._batch_size - 1)) // self._batch_size


class UsersOrder:
    """It owns its randomness and its sharding. It is only ever called on the training thread."""

    is_foreseeable = False

    def __init__(self, batches: Iterable[Any], is_batched: bool, own: object, may_be_unsharded: bool) -> None:
        self._batches, self._is_batched, self._may_be_unsharded = batches, is_batched, may_be_unsharded
        self._chain = [own]
        while len(self._chain) < 4 and (inner := getattr(self._chain[-1], "sampler", None)) is not None:
            self._chain.append(inner)
        self.stateful: Any = own if hasattr(own, "state_dict") and hasattr(own, "load_state_dict") else None
        self._counting: Any = next((each for each in self._chain if hasattr(each, "set_epoch")), None)
        self._last_epoch = 0

    def __len__(self) -> int:
        if not isinstance(self._batches, Sized):
            raise TypeError("The loader has no length, as its sampler has none.")
        return len(self._batches)

    def epoch_asked_for(self) -> int | None:
        seen, self._last_epoch = self._last_epoch, getattr(self._counting, "epoch", 0)
        return self._last_epoch if seen != self._last_epoch and isinstance(self._last_epoch, int) else None

    def set_epoch(self, epoch: int) -> None:
        if self._counting is not None:
            self._counting.set_epoch(epoch)
            self.epoch_asked_for()

    def begin(self, epoch: int) -> None:
        """Its epoch is the user's to set, as under torch's loader."""

    def between_epochs(self, epoch: int) -> Place:
        return Place(epoch, snapshots=self._snapshot(0))

    def signature(self) -> object:
        return None

    def restore(self, snapshot: Snapshot) -> None:
        self.stateful.load_state_dict(pickle.loads(snapshot.state))

    def batches(self, start: Place) -> Iterator[Batch]:
        world, rank = ranks.world_size(), ranks.rank()
        is_sharded = any(
            isinstance(each, DistributedSampler) or hasattr(each, "rank") for each in self._chain
        )
        if world > 1 and not is_sharded and not self._may_be_unsharded:
            self._may_be_unsharded = True
            warnings.warn(
                f"The loader does not shard your own sampler, so each of the {world} ranks reads all that it "
                "gives. Pass distributed=False if that is meant.",
                S3StreamWarning,
                stacklevel=2,
            )
        if start.is_finished:
            return
        snapshots, batches = self._find(start) if start.done else (self._snapshot(0), self._lists())
        number, indices = start.done, next(batches, None)
        if not start.done:
            snapshots += self._snapshot(1)
        while indices is not None:
            first = (number * world + rank) << 24  # Room for any batch's samples.
            number, following = number + 1, next(batches, None)
            if following is None:
                place = Place(start.epoch, number, snapshots=self._snapshot(number), is_finished=True)
            else:
                place = Place(start.epoch, number, snapshots=snapshots, next_batch=_digest(following))
            yield Batch(indices, range(first, first + len(indices)), place)
            indices = following

    def _find(self, place: Place) -> tuple[tuple[Snapshot, ...], Iterator[list[Any]]]:
        """Run the sampler from a snapshot up to the place, which fetches nothing.

        The one from before the epoch suits a state that picks the order, such as a generator's. The one from
        after the first batch suits a counter that is reset only as the epoch begins.
        """
        for snapshot in place.snapshots:
            self.restore(snapshot)
            batches = itertools.islice(self._lists(), place.done - snapshot.batches, None)
            if (first := next(batches, None)) is not None and _digest(first) == place.next_batch:
                return (snapshot,), itertools.chain([first], batches)
        raise UsageError(
            "Given its saved state, your sampler does not repeat the epoch that was interrupted. Have its "
            "state_dict cover all that picks the order, and keep the batch size; or start anew with "
            "set_epoch."
        )

    def _lists(self) -> Iterator[list[Any]]:
        return (list(batch) if self._is_batched else [batch] for batch in self._batches)

    def _snapshot(self, batches: int) -> tuple[Snapshot, ...]:
        return () if self.stateful is None else (Snapshot(batches, pickle.dumps(self.stateful.state_dict())),)


def _digest(indices: list[Any]) -> str:
    plain = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    return xxhash.xxh3_64_hexdigest(repr(plain).encode())


Order = OurOrder | UsersOrder
