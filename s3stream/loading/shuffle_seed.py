"""The seed of a sampler, and the check that all ranks shuffle the same thing with it."""

import warnings
from collections import Counter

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
    "epochs, states or batch sizes. Give all the same",
)

_seeds_drawn: Counter[str] = Counter()


class SharedShuffleSeed:
    """What the ranks of a job must agree on before they shuffle: the seed, and each rank's machine.

    `shard` is the `(num_replicas, rank)` that the user gave. Without it, the process group says.
    """

    def __init__(self, seed: int | None, shard: tuple[int, int] | None) -> None:
        self.given_seed, self.shard = seed, shard
        self.drawn_seed = _draw_seed()
        self.fallback_seed = 0
        """The seed of several ranks that never communicate, and so cannot share a drawn one."""
        self.nodes: Nodes | None = None
        """It is None until the ranks have agreed."""

    def layout(self) -> tuple[int, int]:
        """Return the number of ranks, and this process's rank."""
        return self.shard or (ranks.world_size(), ranks.rank())

    def seed(self, shuffle: bool) -> int:
        if self.given_seed is not None:
            return self.given_seed
        is_isolated = self.layout()[0] > 1 and not self._communicates(shuffle)
        return self.fallback_seed if is_isolated else self.drawn_seed

    def reach(self, dataset: object, shuffle: bool, keeps_locality: bool, start: object) -> Nodes:
        """Share rank 0's seed, and raise if the ranks' datasets or `start` differ. Return their machines."""
        if self.nodes is not None:
            return self.nodes
        num_replicas, rank = self.layout()
        if self._communicates(shuffle):
            must_match = self.given_seed, SampleSource(dataset).digest(), start
            gathered = ranks.gather((self.seed(shuffle), ranks.node_of(rank), *must_match))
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
            if num_replicas == 1:
                return ()  # Nothing is recorded, because a process group may yet be started.
            names = tuple(map(ranks.node_of, range(num_replicas)))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.nodes = tuple(numbers[name] for name in names) if keeps_locality and len(numbers) > 1 else ()
        return self.nodes

    def _communicates(self, shuffle: bool) -> bool:
        return shuffle and ranks.world_size() > 1 and self.layout() == (ranks.world_size(), ranks.rank())


def _draw_seed() -> int:
    """Return a new seed that follows from `torch.manual_seed`, without advancing torch's generator."""
    state = xxhash.xxh3_64_hexdigest(torch.get_rng_state().numpy().data)
    _seeds_drawn[state] += 1
    return key_of(state, _seeds_drawn[state]) >> 11  # 53 bits survive any JSON reader.
