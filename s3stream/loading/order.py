"""An epoch's batches from any place on: in our order, or in that of the user's own sampler."""

from __future__ import annotations

import itertools
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from s3stream.errors import S3StreamWarning
from s3stream.loading import ranks
from s3stream.loading.sampler import CHUNK, Nodes, Sampler, as_array


class Place(NamedTuple):
    epoch: int
    done: int = 0
    """In our order, samples of the whole job. In the user's, batches of this rank."""
    nodes: Nodes | None = None
    """The machines that this epoch's order was made for, once it has begun."""
    sampler: bytes | None = None
    """A copy of the `state_dict` of the user's sampler."""
    replay: bool = False
    """That state does not move within an epoch, so the batches that are done must be skipped."""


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

    def batches(self, start: Place) -> Iterator[Batch]:
        nodes = self.sampler._agree()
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
        # Where its epoch cannot be seen, we might undo the user's own call.
        if getattr(self._counting, "epoch", epoch) != epoch:
            self.set_epoch(epoch)

    def between_epochs(self, epoch: int) -> Place:
        return Place(epoch, sampler=self._snapshot())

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
        if start.done and start.sampler is None:
            return  # Only an epoch whose every batch was delivered can be loaded so.
        before = start.sampler or self._snapshot()
        batches = itertools.islice(self._batches, start.done if start.replay else 0, None)
        for number, batch in enumerate(batches, start.done):
            indices, after = list(batch) if self._is_batched else [batch], self._snapshot()
            first = (number * world + rank) << 24  # Room for any batch's samples.
            place = Place(
                start.epoch, number + 1, sampler=after, replay=after is not None and after == before
            )
            yield Batch(indices, range(first, first + len(indices)), place)
            before = after

    def _snapshot(self) -> bytes | None:
        """Taken as each batch is drawn, since we draw far ahead of what is delivered."""
        return None if self.stateful is None else pickle.dumps(self.stateful.state_dict())


Order = OurOrder | UsersOrder
