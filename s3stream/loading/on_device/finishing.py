"""The training process's side: decode a parcel, fill the GPU tier, and crop, all on the side stream."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.errors import S3StreamError
from s3stream.images.resampling import JOB, Jobs
from s3stream.loading.on_device.parcel import JPEG, PIXELS, Orders, Parcel
from s3stream.loading.on_device.setup import DeviceWork
from s3stream.loading.staging import Staged, Stager

Numbers = NDArray[np.int64]

MOST_DECODED_BYTES = 256 << 20
"""A batch of larger photos is decoded in several turns."""


class Finisher(Stager):
    def __init__(self, work: DeviceWork) -> None:
        super().__init__(work.device)
        self._work = work

    def send(self, batch: Any) -> Staged:
        if batch is None:  # Its run was called off.
            return super().send(batch)
        parcel, targets = batch
        staged = super().send([parcel.pixels, targets])
        with self.aside():
            images = torch.empty((len(parcel.orders), 3, *parcel.size), dtype=torch.uint8, device=self.device)
            _Batch(self._work, parcel, images.view(-1)).finish(staged.batch[0])
            done = self._stream.record_event() if self._stream is not None else None
        return Staged([images, staged.batch[1]], [images, *staged.sent[1:]], done)


@dataclasses.dataclass
class _Batch:
    """`places` are samples' numbers in the batch. `windows` are jobs that say only where each image lies."""

    work: DeviceWork
    parcel: Parcel
    images: torch.Tensor

    def finish(self, pixels: torch.Tensor) -> None:
        orders = self.parcel.orders
        self._is_shelved = np.zeros(len(orders), bool)
        self._shelves = [(shelf, orders["part"] == n) for n, shelf in enumerate(self.work.shelves) if shelf]
        for shelf, is_own in self._shelves:
            self._is_shelved[is_own] = shelf.holds(orders[is_own])  # Some since the worker looked.
        was_shelved = self._is_shelved.copy()
        places = np.flatnonzero((orders["kind"] == PIXELS) & ~was_shelved)
        self._take_in(pixels, _interleaved(orders[places]), places)
        for places in _turns(orders, np.flatnonzero((orders["kind"] == JPEG) & ~was_shelved)):
            self._decode(places)
        for shelf, is_own in self._shelves:
            places = np.flatnonzero(is_own & self._is_shelved)
            self._crop(shelf.memory, _based(orders[places], shelf.starts[orders["row"][places]]), places)
            is_new = is_own & self._is_shelved & ~was_shelved
            if self.images.is_cuda:
                stream = torch.cuda.current_stream()
                shelf.memory.record_stream(stream)
                if is_new.any():
                    stream.synchronize()  # Another loader may read them, on a stream of its own.
            shelf.publish(orders[is_new])

    def _decode(self, places: Numbers) -> None:
        assert self.work.codec is not None
        orders = self.parcel.orders[places]
        edges = np.stack([orders["start"], orders["start"] + orders["length"]], 1).flatten()
        shrinks = {number: each for number, each in enumerate(orders["shrink"].tolist()) if each > 1}
        planes = self.work.codec.planes(self.parcel.jpegs.tensor_split(edges.tolist())[1::2], shrinks)
        heights, widths = (-(-orders[side] // orders["shrink"]) for side in ("stored_height", "stored_width"))
        sizes = 3 * heights * widths
        if len(planes) != sizes.sum():
            raise S3StreamError(
                'The device decoded a JPEG at another size than its header has. Pass decode="cpu".'
            )
        windows = _planar(np.cumsum(sizes) - sizes, heights, widths)
        self._take_in(planes, _upright(windows, orders["orientation"]), places)

    def _take_in(self, source: torch.Tensor, windows: Jobs, places: Numbers) -> None:
        """Shelve them where there is room. Crop the others, by way of the same `short_side`."""
        orders = self.parcel.orders[places]
        for shelf, is_own in self._shelves:
            own = np.flatnonzero(is_own[places])
            own = own[shelf.reserve(orders[own])]
            self._shrink(source, windows[own], orders[own], shelf.memory, shelf.starts[orders["row"][own]])
            self._is_shelved[places[own]] = True
        is_left = ~self._is_shelved[places]
        is_large = is_left & (
            (windows["height"] != orders["base_height"]) | (windows["width"] != orders["base_width"])
        )
        self._crop(source, windows[is_left & ~is_large], places[is_left & ~is_large])
        if is_large.any():
            sizes = 3 * (orders["base_height"] * orders["base_width"])[is_large]
            smaller, starts = source.new_empty(int(sizes.sum())), np.cumsum(sizes) - sizes
            self._shrink(source, windows[is_large], orders[is_large], smaller, starts)
            self._crop(smaller, _based(orders[is_large], starts), places[is_large])

    def _shrink(
        self, source: torch.Tensor, windows: Jobs, orders: Orders, target: torch.Tensor, starts: Numbers
    ) -> None:
        jobs = windows.copy()
        jobs["target"] = starts
        jobs["rows"] = jobs["target_height"] = orders["base_height"]
        jobs["columns"] = jobs["target_width"] = orders["base_width"]
        self.work.resample(source, target, jobs, False)

    def _crop(self, source: torch.Tensor, windows: Jobs, places: Numbers) -> None:
        jobs, orders, (height, width) = windows.copy(), self.parcel.orders[places], self.parcel.size
        jobs["start"] += orders["window_top"] * jobs["row_step"] + orders["window_left"] * jobs["column_step"]
        for name in ("height", "width", "rows", "columns", "top", "left", "flip"):
            jobs[name] = orders[name]
        jobs["target"], jobs["target_height"], jobs["target_width"] = (
            places * 3 * height * width,
            height,
            width,
        )
        self.work.resample(source, self.images, jobs, self.parcel.is_cubic)


def _turns(orders: Orders, places: Numbers) -> Iterator[Numbers]:
    turn = np.cumsum(3 * (orders["stored_height"] * orders["stored_width"])[places]) // MOST_DECODED_BYTES
    return (places[turn == each] for each in np.unique(turn))


def _planar(starts: Numbers, heights: Numbers, widths: Numbers) -> Jobs:
    windows = np.zeros(len(starts), JOB)
    windows["start"], windows["height"], windows["width"] = starts, heights, widths
    windows["plane_step"], windows["row_step"], windows["column_step"] = heights * widths, widths, 1
    return windows


def _based(orders: Orders, starts: Numbers) -> Jobs:
    return _planar(starts, orders["base_height"], orders["base_width"])


def _interleaved(orders: Orders) -> Jobs:
    windows = _based(orders, orders["start"])
    windows["plane_step"], windows["row_step"], windows["column_step"] = 1, 3 * orders["base_width"], 3
    return windows


def _upright(stored: Jobs, orientations: Numbers) -> Jobs:
    """By EXIF's numbers. Only the steps change."""
    windows, is_sideways = stored.copy(), orientations >= 5
    for one, other in (("height", "width"), ("row_step", "column_step")):
        windows[one][is_sideways], windows[other][is_sideways] = (
            stored[other][is_sideways],
            stored[one][is_sideways],
        )
    for side, step, mirrored in (
        ("height", "row_step", (3, 4, 7, 8)),
        ("width", "column_step", (2, 3, 6, 7)),
    ):
        is_mirrored = np.isin(orientations, mirrored)
        windows["start"] += is_mirrored * (windows[side] - 1) * windows[step]
        windows[step][is_mirrored] *= -1
    return windows
