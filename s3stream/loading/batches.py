"""A position within an epoch, and the batches of our own order from any such position on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from s3stream.loading.order import CHUNK_POSITIONS, Nodes, SampleOrder
from s3stream.loading.sampler import Sampler, agreed_layout, epoch_order, order_of
from s3stream.loading.shuffling import key_of


class SamplerStateSnapshot(NamedTuple):
    """The pickled `state_dict` of a user's sampler, taken when it had given `batches` of the epoch."""

    batches: int
    state: bytes


class LoaderPosition(NamedTuple):
    """How far a loader has come: the epoch, and how much of it has been delivered."""

    epoch: int
    done: int = 0
    """In our order, this counts the whole job's samples. With a user's sampler, this rank's batches."""
    nodes: Nodes | None = None
    """The machines for which our order was made, once the epoch has begun."""
    snapshots: tuple[SamplerStateSnapshot, ...] = ()
    next_batch: str = ""
    """A digest of the next batch of a user's sampler, by which a resume checks that it is in step."""
    is_finished: bool = False
    """Whether a user's sampler has given its last batch."""
    cycle: int = 0
    """How often Lightning has started the loader again within this epoch."""

    @property
    def epoch_key(self) -> int:
        """The number that, with the seed, decides the order and the augmentation. Each cycle has its own."""
        return key_of("cycle", self.epoch, self.cycle) if self.cycle else self.epoch


class BatchIndices(NamedTuple):
    """The dataset indices of one batch, and the position that the loader reaches by delivering it."""

    indices: list[Any]
    positions: range
    """The samples' positions in the whole job's order, which seed their augmentation."""
    end: LoaderPosition


class BuiltinBatchSampler:
    """Cuts the order of one of our `Sampler`s into batches."""

    is_known_in_advance = True

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._set_epoch_calls = 0

    def __len__(self) -> int:
        return self._count(order_of(self.sampler).positions())

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def take_requested_epoch(self) -> int | None:
        """Return the epoch that was set on the sampler since the last call, if there is one."""
        seen, self._set_epoch_calls = self._set_epoch_calls, self.sampler.set_epoch_calls
        return self.sampler.epoch if seen != self._set_epoch_calls else None

    @property
    def follows_set_epoch(self) -> bool:
        return self.sampler.set_epoch_calls > 0

    @property
    def unpadded_shard(self) -> list[int] | None:
        """The rank and the number of ranks, if the ranks need not keep in step with each other."""
        sampler = self.sampler
        return None if sampler.pad or sampler.num_replicas == 1 else [sampler.rank, sampler.num_replicas]

    def epoch_start(self, start: LoaderPosition) -> LoaderPosition:
        return LoaderPosition(start.epoch, cycle=start.cycle)

    def position_after(self, epoch: int, batches: int) -> LoaderPosition:
        done = batches * self._batch_size * self.sampler.num_replicas
        return LoaderPosition(epoch, min(done, len(self.sampler.dataset)))

    def agree(self, start: LoaderPosition) -> Nodes:
        done = None if self.unpadded_shard else start.done
        must_match = start.epoch, done, self._batch_size, self._drop_last
        return agreed_layout(self.sampler, must_match)

    def from_position(self, start: LoaderPosition) -> Iterator[BatchIndices]:
        nodes = self.agree(start)
        if start.nodes is None or not start.done:
            start = start._replace(nodes=nodes)
        rows_at = epoch_order(self.sampler, start.epoch_key, start.nodes or ())
        return self._batches(order_of(self.sampler), rows_at, start)

    def _batches(
        self, order: SampleOrder, rows_at: Callable[[range], list[int]], start: LoaderPosition
    ) -> Iterator[BatchIndices]:
        size, done = self._batch_size, start.done
        positions = order.positions(done)
        positions = positions[: self._count(positions) * size]
        chunk_size = max(CHUNK_POSITIONS // size, 1) * size
        for first in range(0, len(positions), chunk_size):
            chunk = positions[first : first + chunk_size]
            rows = rows_at(chunk)
            for at in range(0, len(chunk), size):
                done = min(done + size * order.num_replicas, order.length)
                yield BatchIndices(rows[at : at + size], chunk[at : at + size], start._replace(done=done))

    def _count(self, positions: range) -> int:
        return (len(positions) + (0 if self._drop_last else self._batch_size - 1)) // self._batch_size
