"""A batch's memory, into which our crops write their results, so that nothing is left to stack."""

from __future__ import annotations

from contextvars import ContextVar

import torch

_current: ContextVar[BatchMemory | None] = ContextVar("batch_memory", default=None)


class BatchMemory:
    """Within the block, `new_image` hands out its rows in turn."""

    def __init__(self, count: int, shared: bool) -> None:
        self._count, self._shared = count, shared
        self.batch: torch.Tensor | None = None
        self._given: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def holds(self, images: list[object]) -> bool:
        """They are its rows, all of them and in order, so `batch` is what stacking them would give."""
        if self.batch is None or not len(images) == len(self._given) == self._count:
            return False
        first, size = self.batch[0], self.batch[0].numel()
        return all(
            image is row
            and (row.shape, row.stride(), row.data_ptr())
            == (first.shape, first.stride(), first.data_ptr() + n * size)
            for n, (image, row) in enumerate(zip(images, self._given, strict=True))
        )

    def _next_row(self, shape: tuple[int, ...]) -> torch.Tensor | None:
        if self.batch is None:
            whole = torch.Size((self._count, *shape))
            # As torch's own collation does it: `share_memory_` would fill one block and copy it to another.
            make = torch.UntypedStorage._new_shared if self._shared else torch.UntypedStorage
            self.batch = torch.empty(0, dtype=torch.uint8).set_(make(whole.numel())).view(whole)
        if len(self._given) == self._count or self.batch.shape[1:] != shape:
            return None
        self._given.append(self.batch[len(self._given)])
        return self._given[-1]


def new_image(shape: tuple[int, ...]) -> torch.Tensor | None:
    """Uninitialised uint8 memory in the batch that is being made, if there is one and the shape fits."""
    memory = _current.get()
    return None if memory is None else memory._next_row(shape)
