"""Makes Accelerate's `skip_first_batches`, with which transformers resumes, give our loader's own batches."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch


def stand_in_loader(loader: Any, count: int, skip: Callable[[int], None]) -> Any:
    """Return the torch loader from which `skip_first_batches(loader, count)` copies its settings.

    The copy does no work. Each of its "indices" is a finished batch of `loader`, which it passes on.
    `skip(count)` must make the next loop over `loader` start at that batch.
    """
    return torch.utils.data.DataLoader(
        _IdentityDataset(len(loader.dataset)),
        batch_sampler=_SkipPlaceholderSampler(loader, count, skip),
        collate_fn=operator.itemgetter(0),
        generator=torch.Generator(),  # Otherwise torch would draw from the global one.
    )


class _IdentityDataset(torch.utils.data.Dataset[Any]):
    """A dataset whose item is its index."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return index


class _SkipPlaceholderSampler:
    """Yields `count` empty batches for Accelerate to skip, and then the rest of a loader's epoch."""

    def __init__(self, loader: Any, count: int, skip: Callable[[int], None]) -> None:
        self._loader, self._count, self._skip = loader, count, skip

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        if self._count:
            self._skip(self._count)
        yield from ([] for _ in range(self._count))
        yield from ([batch] for batch in self._loader)
