"""A worker's side: fetch what the device lacks, draw the crops, and pack it all into a parcel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from s3stream.dataset import S3ImageDataset, nesting
from s3stream.dataset.routing import Routed, route, step_into
from s3stream.images.jpeg import StrippedJpeg, largest_reduction
from s3stream.images.short_side import shape_at_short_side
from s3stream.index.index import as_row
from s3stream.loading.making import BatchMaker
from s3stream.loading.on_device.parcel import JPEG, ORDER, PIXELS, RESIDENT, Parcel
from s3stream.loading.on_device.tier import shape_of
from s3stream.transforms.batch_memory import BatchMemory, new_bytes
from s3stream.transforms.crops import Crop, Geometry


class _Sample(NamedTuple):
    order: tuple[int, ...]
    body: Sequence[bytes | memoryview]
    target: Any


class ParcelMaker(BatchMaker):
    """`shapes` has each part's rows in the GPU tier, if it has one."""

    def __init__(self, *arguments: Any, sends_jpegs: bool, shapes: list[torch.Tensor | None]) -> None:
        super().__init__(*arguments)
        self._parts, self._shapes = nesting.our_datasets(self._dataset), shapes
        self._sends_jpegs, self._writes_in_place = sends_jpegs, False

    def _route(self, indices: list[Any]) -> Routed:
        def lacking(part: Any, rows: list[int]) -> list[int]:
            shapes = self._shapes[self._parts.index(part)]
            return rows if shapes is None else np.asarray(rows)[shapes.numpy()[rows] == 0].tolist()

        return route(self._dataset, indices).narrowed(lacking)

    def _sample(self, index: Any) -> _Sample:
        part = self._dataset
        while not isinstance(part, S3ImageDataset):
            part, index = step_into(part, as_row(index, len(part)))
        number, crop = self._parts.index(part), part.transform
        assert isinstance(crop, Crop)
        row, source = part._bad.read(as_row(index, len(part)), partial(self._source, number))
        body: Sequence[bytes | memoryview] = ()
        geometry, orientation, shrink = None, 1, 1
        if isinstance(source, StrippedJpeg):
            kind, body, stored, orientation = JPEG, source.parts, source.whole[1:3], source.whole.orientation
            short_side = part._images.base.short_side
            shrink = largest_reduction(min(stored) / short_side) if short_side else 1
            base = shape_at_short_side(*source.whole.shape, short_side) if short_side else source.whole.shape
        elif isinstance(source, np.ndarray):
            if self._shapes[number] is None:  # Nothing will keep them, and a batch of whole images is large.
                source, geometry = (
                    crop._render(source, crop.choose_box(*source.shape[:2])),
                    Geometry.whole(*crop.size),
                )
            kind, body = PIXELS, [np.ascontiguousarray(source).data.cast("B")]
            stored = base = source.shape[:2]
        else:
            kind, stored, base = RESIDENT, source, source
        order = (
            kind,
            number,
            row,
            0,
            sum(map(len, body)),
            *stored,
            orientation,
            shrink,
            *base,
            *(geometry or crop._geometry(*base)),
        )
        target = part._targets.of(row, {})
        return _Sample(
            order, body, target if part.target_transform is None else part.target_transform(target)
        )

    def _source(self, number: int, row: int) -> Any:
        """A shape, if the row is in the GPU tier. Else a JPEG or pixels."""
        part, shapes = self._parts[number], self._shapes[number]
        if shapes is not None and (word := int(shapes.numpy()[row])):
            part._counters.add("gpu_hits")
            return shape_of(word)
        return part._images.read(row, part._images.steps_for_a_device(self._sends_jpegs))

    def _collated(self, samples: list[Any], memory: BatchMemory | None) -> Any:
        orders, buffers = np.array([each.order for each in samples], ORDER), []
        for kind in (JPEG, PIXELS):
            numbers = np.flatnonzero(orders["kind"] == kind)
            ends = np.cumsum(orders["length"][numbers])
            orders["start"][numbers] = ends - orders["length"][numbers]
            buffers.append(new_bytes(int(ends[-1]) if len(ends) else 0, shared=get_worker_info() is not None))
            room, at = buffers[-1].numpy().data, 0
            for piece in (piece for number in numbers for piece in samples[number].body):
                room[at : (at := at + len(piece))] = piece
        crop = self._parts[0].transform
        assert isinstance(crop, Crop)
        parcel = Parcel(orders, buffers[0], buffers[1], crop.size, crop.interpolation == "bicubic")
        return [parcel, default_collate([each.target for each in samples])]
