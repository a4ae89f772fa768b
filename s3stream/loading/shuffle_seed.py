"""The seed of a sampler, and the check that all ranks shuffle the same thing with it."""

import warnings
from collections import Counter
from typing import Any

import torch
import xxhash

from s3stream.dataset import SampleSource
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading import ranks
from s3stream.loading.order import Nodes
from s3stream.loading.shuffling import key_of

_DIFFERENCES = (
    "seeds. Give all the same",
    "datasets. Seed any random_split alike",
    "shuffles, weights, epochs, states or batch sizes. Give all the same",
)

_seeds_drawn: Counter[str] = Counter()


class SharedShuffleSeed:
    """Owns a sampler's seed, and shares it among the ranks of a job before they shuffle.

    `shard` is the `(num_replicas, rank)` that the user gave. Without it, the process group says.
    """

    def __init__(self, seed: int | None, shard: tuple[int, int] | None) -> None:
        self.given_seed, self.shard = seed, shard
        self.drawn_seed = _draw_seed()
        self.fallback_seed = 0
        """The seed of several ranks that never communicate, and so cannot share a drawn one."""
        self.nodes: Nodes | None = None
        """It is None until the ranks have agreed."""

    def seed(self, sampler: Any) -> int:
        if self.given_seed is not None:
            return self.given_seed
        is_isolated = sampler.num_replicas > 1 and not _communicates(sampler)
        return self.fallback_seed if is_isolated else self.drawn_seed

    def agree(self, sampler: Any, start: object = None) -> Nodes:
        """Share rank 0's seed, and return which machine each rank is on.

        Raise if the ranks differ in their given seed, their dataset or the position `start`.
        """
        if self.nodes is not None:
            return self.nodes
        if _communicates(sampler):
            must_match = self.given_seed, SampleSource(sampler.dataset).digest(), (start, sampler.shuffle)
            gathered = ranks.gather((sampler.seed, ranks.node_of(sampler.rank), *must_match))
            seeds, names, *compared = zip(*gathered, strict=True)
            for values, difference in zip(compared, _DIFFERENCES, strict=True):
                if len(set(values)) > 1:
                    raise UsageError(
                        f"The ranks would overlap, as they have different {difference}, or pass "
                        "distributed=False to the loader if each is to read all of its own dataset."
                    )
            self.drawn_seed = seeds[0]
        else:
            if self.shard is None and not ranks.in_group() and ranks.launched_size() > 1:
                warnings.warn(
                    f"WORLD_SIZE is {ranks.launched_size()}, but there is no process group yet, so this rank "
                    "reads the whole dataset. Call torch.distributed.init_process_group first, or pass "
                    "distributed=False.",
                    S3StreamWarning,
                    stacklevel=2,
                )
            if sampler.num_replicas == 1:
                return ()  # Nothing is recorded, because a process group may yet be started.
            names = tuple(map(ranks.node_of, range(sampler.num_replicas)))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.nodes = tuple(numbers[name] for name in names) if sampler.locality and len(numbers) > 1 else ()
        return self.nodes


def _communicates(sampler: Any) -> bool:
    """Return whether the ranks must communicate: the sampler shuffles, and shards over the whole group."""
    is_whole_group = (sampler.num_replicas, sampler.rank) == (ranks.world_size(), ranks.rank())
    return bool(sampler.shuffle and ranks.world_size() > 1 and is_whole_group)


def _draw_seed() -> int:
    """Return a new seed that follows from `torch.manual_seed`, without advancing torch's generator."""
    state = xxhash.xxh3_64_hexdigest(torch.get_rng_state().numpy().data)
    _seeds_drawn[state] += 1
    return key_of(state, _seeds_drawn[state]) >> 11  # 53 bits survive any JSON reader.
