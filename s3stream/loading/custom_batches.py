"""The batches of a user's own sampler, and resuming it within an epoch."""

import itertools
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import xxhash

from s3stream import internals
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks
from s3stream.loading.batches import BatchIndices, BuiltinBatchSampler, LoaderPosition, SamplerStateSnapshot
from s3stream.loading.sampler import SHARDED_TWICE_BY_LIGHTNING
from s3stream.loading.user_samplers import gives_a_share, nested_samplers, says_it_shards

_POSITIONS_PER_BATCH = 1 << 24


class UserSamplerAdapter:
    """Takes batches from a user's sampler, which does its own shuffling and sharding.

    `batches` is what torch's loader would iterate, and `sampler` is the object that the user passed. Both
    are used only on the training thread.
    """

    is_known_in_advance = False

    def __init__(
        self, batches: Iterable[Any], is_batched: bool, sampler: Any, may_be_unsharded: bool
    ) -> None:
        self._batches, self._is_batched, self._may_be_unsharded = batches, is_batched, may_be_unsharded
        self._nested_samplers = nested = nested_samplers(sampler)
        self.is_stateful = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
        self._epoch_sampler: Any = next((item for item in nested if hasattr(item, "set_epoch")), None)
        self._last_seen_epoch = 0

    def __len__(self) -> int:
        if not isinstance(self._batches, Sized):
            raise TypeError("The loader has no length, as its sampler has none.")
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        if self._epoch_sampler is not None:
            self._epoch_sampler.set_epoch(epoch)
            self.take_requested_epoch()

    def take_requested_epoch(self) -> int | None:
        """Return the sampler's `epoch` if it has changed since the last call."""
        seen, epoch = self._last_seen_epoch, getattr(self._epoch_sampler, "epoch", 0)
        self._last_seen_epoch = epoch
        return epoch if seen != epoch and isinstance(epoch, int) else None

    @property
    def follows_set_epoch(self) -> bool:
        return self._epoch_sampler is not None

    @property
    def is_sharded(self) -> bool:
        return gives_a_share(self._nested_samplers[0])

    def epoch_start(self, start: LoaderPosition) -> LoaderPosition:
        return LoaderPosition(start.epoch, snapshots=self._snapshot(0), cycle=start.cycle)

    def position_after(self, epoch: int, batches: int) -> LoaderPosition:
        return LoaderPosition(epoch, batches)

    def restore(self, snapshot: SamplerStateSnapshot) -> None:
        self._nested_samplers[0].load_state_dict(pickle.loads(snapshot.state))

    def from_position(self, start: LoaderPosition) -> Iterator[BatchIndices]:
        world_size, rank = ranks.world_size(), ranks.rank()
        in_wrappers = map(internals.sampler_in_lightning_wrapper, self._nested_samplers)
        if world_size > 1 and any(map(gives_a_share, in_wrappers)):
            raise UsageError(SHARDED_TWICE_BY_LIGHTNING)
        knows_of_ranks = any(map(says_it_shards, self._nested_samplers))
        if world_size > 1 and not knows_of_ranks and not self._may_be_unsharded:
            self._may_be_unsharded = True
            warnings.warn(
                f"The loader does not shard your own sampler, so each of the {world_size} ranks reads all "
                "that it gives. Pass distributed=False if that is what you want.",
                S3StreamWarning,
                stacklevel=2,
            )
        if start.is_finished:
            return
        snapshots, batches = self._skip_to(start) if start.done else (self._snapshot(0), self._index_lists())
        done, indices = start.done, next(batches, None)
        if not start.done:
            snapshots += self._snapshot(1)
        while indices is not None:
            first = (done * world_size + rank) * _POSITIONS_PER_BATCH
            done, following = done + 1, next(batches, None)
            if following is None:
                end = LoaderPosition(start.epoch, done, snapshots=self._snapshot(done), is_finished=True)
            else:
                end = LoaderPosition(start.epoch, done, snapshots=snapshots, next_batch=_digest(following))
            yield BatchIndices(indices, range(first, first + len(indices)), end._replace(cycle=start.cycle))
            indices = following

    def _skip_to(
        self, position: LoaderPosition
    ) -> tuple[tuple[SamplerStateSnapshot, ...], Iterator[list[Any]]]:
        """Restore the user's sampler from a saved state, and skip to `position` without fetching data.

        Return the snapshot that worked, in a tuple, and an iterator over the remaining batches of indices.
        The snapshot from before the epoch suits a state that chooses the order, such as a generator's. The
        one from after the first batch suits a counter that is reset only when the epoch begins.
        """
        if not position.snapshots:  # The position is from `position_after`, and not from a saved state.
            return self._snapshot(0), itertools.islice(self._index_lists(), position.done, None)
        for snapshot in position.snapshots:
            self.restore(snapshot)
            batches = itertools.islice(self._index_lists(), position.done - snapshot.batches, None)
            if (first := next(batches, None)) is not None and _digest(first) == position.next_batch:
                return (snapshot,), itertools.chain([first], batches)
        raise UsageError(
            "Given its saved state, your sampler does not repeat the epoch that was interrupted. Put all "
            "that decides the order in its state_dict and keep the batch size, or start again with set_epoch."
        )

    def _index_lists(self) -> Iterator[list[Any]]:
        return (list(batch) if self._is_batched else [batch] for batch in self._batches)

    def _snapshot(self, batches: int) -> tuple[SamplerStateSnapshot, ...]:
        if not self.is_stateful:
            return ()
        return (SamplerStateSnapshot(batches, pickle.dumps(self._nested_samplers[0].state_dict())),)


Batches = BuiltinBatchSampler | UserSamplerAdapter


def _digest(indices: list[Any]) -> str:
    plain = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    return xxhash.xxh3_64_hexdigest(repr(plain).encode())
