"""The GPU tier: one block of memory that fills and then keeps what it has."""

from __future__ import annotations

import math
import threading
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.cache.options import format_size
from s3stream.dataset import S3ImageDataset
from s3stream.errors import UsageError
from s3stream.loading.on_device.parcel import Orders
from s3stream.transforms.batch_memory import new_bytes

Span = tuple[int, int]

NOWHERE = -1
_SIDE_BITS = 15

_arenas: weakref.WeakValueDictionary[object, Arena] = weakref.WeakValueDictionary()


class Arena:
    """Shared by this process's loaders with the same device and `Cache`, and freed with the last."""

    def __init__(self, device: torch.device, budget: int) -> None:
        try:
            with torch.inference_mode(False):
                self.memory = torch.empty(budget, dtype=torch.uint8, device=device)
        except RuntimeError:
            raise UsageError(
                f"There are not {format_size(budget)} free on {device}. Give the Cache a smaller gpu=."
            ) from None
        self.lock = threading.Lock()
        self.shelves: weakref.WeakValueDictionary[int, Shelf] = weakref.WeakValueDictionary()
        self.given_back: list[list[Span]] = [[(0, budget)]]
        """By shelves that were collected, on any thread."""
        self._free: list[Span] = []

    def take(self, size: int) -> int | None:
        """Where that many bytes begin. Under the lock."""
        if self.given_back:
            if self.memory.is_cuda:
                torch.cuda.synchronize(self.memory.device)  # Their last user's work may still be queued.
            spans, self._free = sorted(self._free + self.given_back.pop()), []
            for span in spans:
                _append(self._free, span)
        for number, (start, end) in enumerate(self._free):
            if start + size <= end:
                self._free[number] = start + size, end
                return start
        return self.take(size) if self.given_back else None


class Shelf:
    """One dataset's rows in an arena. Its room is free again once its last loader has gone."""

    def __init__(self, dataset: S3ImageDataset, arena: Arena) -> None:
        self._dataset, self._arena, self.memory = dataset, arena, arena.memory
        self.shapes = new_bytes(4 * len(dataset), shared=True).zero_().view(torch.int32)
        """For workers: 0 for a row that is not here. One word each, so none is read half written."""
        self.starts = np.full(len(dataset), NOWHERE)
        self._spans: list[Span] = []
        weakref.finalize(self, arena.given_back.append, self._spans)

    def holds(self, orders: Orders) -> NDArray[np.bool_]:
        return np.asarray(self.shapes.numpy()[orders["row"]] != 0)

    def reserve(self, orders: Orders) -> NDArray[np.bool_]:
        """Which of them get a place. A row that is being written, for any batch, gets no second."""
        is_placed = np.zeros(len(orders), bool)
        with self._arena.lock:
            for number, (row, *shape) in enumerate(orders[["row", "base_height", "base_width"]].tolist()):
                is_wanted, size = (
                    self.starts[row] == NOWHERE and max(shape) < 1 << _SIDE_BITS,
                    3 * math.prod(shape),
                )
                if is_wanted and (start := self._arena.take(size)) is not None:
                    self.starts[row], is_placed[number] = start, True
                    _append(self._spans, (start, start + size))
        return is_placed

    def publish(self, orders: Orders) -> None:
        """Once their pixels have been written."""
        self.shapes.numpy()[orders["row"]] = orders["base_height"] << _SIDE_BITS | orders["base_width"]


def shelf_of(dataset: S3ImageDataset, device: torch.device) -> Shelf | None:
    if (cache := dataset._gpu_cache) is None:
        return None
    key = device, cache.dir, cache.gpu
    arena = _arenas.get(key) or _arenas.setdefault(key, Arena(device, cache.gpu))
    return arena.shelves.get(id(dataset)) or arena.shelves.setdefault(id(dataset), Shelf(dataset, arena))


def _append(spans: list[Span], span: Span) -> None:
    if spans and spans[-1][1] == span[0]:
        span = spans.pop()[0], span[1]
    spans.append(span)


def shape_of(word: int) -> tuple[int, int]:
    return divmod(word, 1 << _SIDE_BITS)
