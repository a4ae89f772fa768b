"""A position within an epoch, and the batches of our own order from any such position on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from s3stream.loading.order.grouped_order import GroupedOrder, Leg, Plan
from s3stream.loading.order.groups import Grouping
from s3stream.loading.order.sample_order import CHUNK_POSITIONS, Nodes, SampleOrder
from s3stream.loading.order.sampler import Sampler, epoch_order
from s3stream.loading.order.shuffling import key_of
from s3stream.loading.order.weighted_order import WeightedOrder


class Snapshot(NamedTuple):
    """The pickled `state_dict` of a user's sampler, taken when it had given `batches` of the epoch."""

    batches: int
    state: bytes


class Position(NamedTuple):
    """How far a loader has come: the epoch, and how much of it has been delivered."""

    epoch: int
    done: int = 0
    """In our order, this counts the whole job's samples. With a user's sampler, this rank's batches."""
    nodes: Nodes | None = None
    """The machines for which our order was made, once the epoch has begun."""
    snapshots: tuple[Snapshot, ...] = ()
    next_batch: str = ""
    """A digest of the next batch of a user's sampler, by which a resume checks that it is in step."""
    is_finished: bool = False
    """Whether a user's sampler or a grouped order has given this rank's last batch."""
    cycle: int = 0
    """Which pass this is, of an epoch that has several."""
    first: int = 0
    """Which of the remaining batches comes before the others, so that a look shows a new one."""
    legs: tuple[Leg, ...] = ()
    """How a grouped order was batched up to here, once the epoch has begun."""

    @property
    def epoch_key(self) -> int:
        """The number that, with the seed, decides the order and the augmentation. Each cycle has its own."""
        return key_of("cycle", self.epoch, self.cycle) if self.cycle else self.epoch


class BatchIndices(NamedTuple):
    """The dataset indices of one batch, and the position that the loader reaches by delivering it."""

    indices: list[Any]
    positions: range
    """The samples' positions in the whole job's order, which seed their augmentation."""
    end: Position


class OwnBatches:
    """Cuts the order of one of our `Sampler`s into batches."""

    is_known_in_advance = True

    def __init__(self, sampler: Sampler, batching: BatchSampler | None, grouping: Grouping) -> None:
        self.sampler = sampler
        self.grouping = grouping
        self._batching = batching
        self._epoch_requests = 0
        self.refresh()

    def refresh(self) -> None:
        """Take in what the user has changed, which then holds for a whole loop."""
        self._batch_size, self._drop_last = self._current_batching()
        self.weighted = self.sampler.weighted_order()
        self.grouped = self.grouping.order(self.sampler)
        len(self)  # A batch size that does not suit the groups raises now.

    def __len__(self) -> int:
        return self._cutter(*self._current_batching()).count(Position(0))

    def signature(self) -> object:
        """Return a value that changes if the batches from a given position do."""
        weights = self.weighted.digest if self.weighted else None
        return self.sampler.order(), self.sampler.locality, weights, self._batching_digest()

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        self.take_requested_epoch()

    def take_requested_epoch(self) -> int | None:
        """Return the epoch that was set on the sampler since the last call, if there is one."""
        if self._epoch_requests == self.sampler.epoch_requests:
            return None
        self._epoch_requests = self.sampler.epoch_requests
        return self.sampler.epoch

    @property
    def follows_set_epoch(self) -> bool:
        return self.sampler.epoch_requests > 0

    @property
    def has_equal_steps(self) -> bool:
        """Whether there are several ranks, which must take the same number of steps."""
        return self.sampler.num_replicas > 1 and self.sampler.pad

    @property
    def unpadded_shard(self) -> list[int] | None:
        """The rank and the number of ranks, if the ranks need not keep in step with each other."""
        sampler = self.sampler
        return None if sampler.pad or sampler.num_replicas == 1 else [sampler.rank, sampler.num_replicas]

    def epoch_start(self, start: Position) -> Position:
        return Position(start.epoch, cycle=start.cycle)

    def position_after(self, batches: int, start: Position) -> Position:
        """Return the position after this many batches of the pass that `start` is in."""
        return self._cutter(*self._current_batching()).after(batches, self.epoch_start(start))

    def makes_a_step(self, rows: int) -> bool:
        """Return whether this many rows at the end of an epoch give another batch, or are all dropped."""
        size, drop_last = self._current_batching()
        own_rows = len(self.sampler.order()._replace(length=max(rows, 0)).positions())
        return own_rows >= (size if drop_last else 1)

    def is_batched_as(self, leg: Leg) -> bool:
        """Return whether a grouped order would go on with the batches of this leg."""
        return leg == _leg(self.sampler.order(), *self._current_batching())._replace(start=leg.start)

    def varied(self, start: Position, number: int) -> Position:
        """Return a start that loses nothing after `start`, with another first batch for each number."""
        if not self.sampler.shuffle:
            return start._replace(cycle=start.cycle + number)
        left = self._cutter(*self._current_batching()).count(start)
        if number < left:
            return start._replace(first=number)
        cycles, first = divmod(number - left, max(len(self), 1))
        return Position(start.epoch, cycle=start.cycle + cycles + 1, first=first)

    def agree(self, start: Position) -> Nodes:
        done = None if self.unpadded_shard else start.done
        return self.sampler.agree(self.weighted, (start.epoch, done, self._batching_digest()))

    def from_position(self, start: Position) -> Iterator[BatchIndices]:
        nodes = self.agree(start)
        if start.nodes is None or not start.done:
            start = start._replace(nodes=nodes)
        cutter = self._cutter(self._batch_size, self._drop_last)
        if not start.first:
            return cutter.cut(start)
        plain = start._replace(first=0)
        early = next(cutter.cut(cutter.after(start.first, plain)))
        return _with_one_early(early, start.first, cutter.cut(plain), plain)

    def _current_batching(self) -> tuple[int, bool]:
        if self._batching is None:
            return 1, False
        return self._batching.batch_size, self._batching.drop_last

    def _batching_digest(self) -> object:
        return self._batch_size, self._drop_last, self.grouped.digest if self.grouped else None

    def _cutter(self, size: int, drop_last: bool) -> "_RowCutter | _GroupCutter":
        grouped = self.grouped
        if grouped and len(grouped) != len(self.sampler.dataset):
            grouped = self.grouping.order(self.sampler)
        if grouped:
            return _GroupCutter(self.sampler, grouped, size, drop_last)
        return _RowCutter(self.sampler, self.weighted, size, drop_last)


class _RowCutter:
    """Cuts an order of single rows, of which each rank takes every nth."""

    def __init__(self, sampler: Sampler, weighted: WeightedOrder | None, size: int, drop_last: bool) -> None:
        self._sampler = sampler
        self._order = sampler.order()
        self._weighted = weighted
        self._size = size
        self._drop_last = drop_last

    def count(self, start: Position) -> int:
        """Return how many batches this rank has from `start` on."""
        rows = len(self._order.positions(start.done))
        return rows // self._size if self._drop_last else -(-rows // self._size)

    def after(self, steps: int, start: Position) -> Position:
        done = start.done + steps * self._size * self._order.num_replicas
        return start._replace(done=min(done, self._order.length))

    def cut(self, start: Position) -> Iterator[BatchIndices]:
        size = self._size
        rows_at = epoch_order(self._sampler, self._weighted, start.epoch_key, start.nodes or ())
        positions = self._order.positions(start.done)[: self.count(start) * size]
        chunk_size = max(CHUNK_POSITIONS // size, 1) * size
        end = start
        for first in range(0, len(positions), chunk_size):
            chunk = positions[first : first + chunk_size]
            rows = rows_at(chunk)
            for at in range(0, len(chunk), size):
                end = self.after(1, end)
                yield BatchIndices(rows[at : at + size], chunk[at : at + size], end)


class _GroupCutter:
    """Deals out the batches of a grouped order, of which each rank takes every nth."""

    def __init__(self, sampler: Sampler, grouped: GroupedOrder, size: int, drop_last: bool) -> None:
        self._order = sampler.order()
        self._grouped = grouped
        self._leg = _leg(self._order, size, drop_last)

    def count(self, start: Position) -> int:
        """Return how many batches this rank has from `start` on."""
        if start.done:
            return len(self._own_batches(self._plan(start), start))
        return len(range(self._order.rank, self._grouped.count(self._leg), self._order.num_replicas))

    def after(self, steps: int, start: Position) -> Position:
        plan = self._plan(start)
        return self._before(plan.batches_before(start.done) + steps * self._order.num_replicas, plan, start)

    def cut(self, start: Position) -> Iterator[BatchIndices]:
        plan = self._plan(start)
        batches = self._own_batches(plan, start)
        chunk_size = max(CHUNK_POSITIONS // self._leg.batch_size, 1)
        for first in range(0, len(batches), chunk_size):
            chunk = batches[first : first + chunk_size]
            for number, rows in zip(chunk, self._grouped.rows(plan, chunk, self._key(start)), strict=True):
                positions = range(*plan.bounds[number : number + 2].tolist())
                next_step = number - self._order.rank + self._order.num_replicas
                yield BatchIndices(rows, positions, self._before(next_step, plan, start))

    def _key(self, start: Position) -> int | None:
        return key_of("groups", self._order.seed, start.epoch_key) if self._order.shuffle else None

    def _legs(self, start: Position) -> tuple[Leg, ...]:
        if start.legs and start.legs[-1]._replace(start=0) == self._leg:
            return start.legs
        return (*start.legs, self._leg._replace(start=start.done))

    def _plan(self, start: Position) -> Plan:
        return self._grouped.plan(self._legs(start), self._key(start))

    def _own_batches(self, plan: Plan, start: Position) -> range:
        if start.is_finished:
            return range(0)
        first = plan.batches_before(start.done) + self._order.rank
        return range(first, len(plan.lengths), self._order.num_replicas)

    def _before(self, batch: int, plan: Plan, start: Position) -> Position:
        done = plan.bounds.item(min(batch, len(plan.lengths)))
        if not done:
            return start._replace(done=0, legs=())
        is_finished = batch + self._order.rank >= len(plan.lengths)
        return start._replace(done=done, legs=self._legs(start), is_finished=is_finished)


def _leg(order: SampleOrder, size: int, drop_last: bool) -> Leg:
    return Leg(0, size, order.num_replicas if order.pad else 1, drop_last or order.drop_last)


def _with_one_early(
    early: BatchIndices, early_number: int, batches: Iterator[BatchIndices], start: Position
) -> Iterator[BatchIndices]:
    """Yield `early`, and then the others. A position counts only the batches that came without a gap."""
    yield early._replace(end=start)
    for number, batch in enumerate(batches):
        if number + 1 == early_number:
            yield batch._replace(end=early.end)
        elif number != early_number:
            yield batch
