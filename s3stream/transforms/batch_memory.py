"""A batch's memory, into which our crops write their results, so that nothing is left to stack."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np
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

    def take_in(self, sample: Any) -> Any:
        """Another transform's (image, ...), if the image is a channels-last view, as `PILToTensor` gives.

        numpy turns that into planes in a third of torch's time, and now it is still in the processor's cache.
        """
        image: Any = sample[0] if type(sample) is tuple and sample else None
        is_plain = type(image) is torch.Tensor and image.is_cpu and image.layout == torch.strided
        if not is_plain or image.dtype != torch.uint8 or image.is_contiguous():
            return sample
        if (place := self._next_row(image.shape)) is None:
            return sample
        np.copyto(place.numpy(), image.numpy())
        return (place, *sample[1:])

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
            self.batch = new_bytes(whole.numel(), self._shared).view(whole)
        if len(self._given) == self._count or self.batch.shape[1:] != shape:
            return None
        self._given.append(self.batch[len(self._given)])
        return self._given[-1]


def new_bytes(count: int, shared: bool) -> torch.Tensor:
    """As torch's own collation does it: `share_memory_` would fill one block and copy it to another."""
    make = torch.UntypedStorage._new_shared if shared and count else torch.UntypedStorage
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(make(count))


def new_image(shape: tuple[int, ...]) -> torch.Tensor | None:
    """Uninitialised uint8 memory in the batch that is being made, if there is one and the shape fits."""
    memory = _current.get()
    return None if memory is None else memory._next_row(shape)
