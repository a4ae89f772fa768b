"""The forms in which a worker can hand over a batch, and the assembler of batches cropped on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from s3stream.dataset.packed_views import ViewSizesLayout
from s3stream.dataset.routing import DatasetRowsInBatch
from s3stream.dataset.sample_layout import SampleLayout
from s3stream.generators import seed_torch
from s3stream.transforms import crop_steps
from s3stream.transforms.multi_crop import crops_of

Allocate = Callable[[int], torch.Tensor]
"""A function that returns an uninitialised, flat uint8 tensor of the given size."""


class BatchReadContext(NamedTuple):
    """The indices of one batch, with everything that is needed to read it."""

    indices: Sequence[Any]
    is_batched: bool
    """It is False if the loader has no batch size, and so asks for one item at a time."""
    seeds: Sequence[int]
    """The seed of each sample's augmentation."""
    seed_generators: Callable[[int], None]
    """Seeds every global generator. It is called before a user's code runs on a sample."""
    allocate: Allocate
    raise_if_cancelled: Callable[[], None]


class ImagesAndTargets(NamedTuple):
    """A batch whose images are already in one block of memory, and whose targets are yet to be collated."""

    images: Any
    targets: Sequence[Any]
    layout: SampleLayout


class BatchAssembler(Protocol):
    """Writes the images of one batch straight into the batch's memory, in any order."""

    def start(self, group: DatasetRowsInBatch) -> Callable[[int, int], None]:
        """Return `write(position, row)`, which reads a row of `group` into that position of the batch."""

    def finish(self) -> ImagesAndTargets: ...


class BatchForm:
    """The base class of the ways in which a worker hands over a batch.

    By itself it hands over a list of samples, which suits any dataset, transform and `collate_fn`.
    """

    def rows_to_fetch(self, group: DatasetRowsInBatch) -> DatasetRowsInBatch:
        """Return `group` with only the rows to fetch (not those cached on the GPU), and their reader."""
        return group

    def new_assembler(
        self, groups: list[DatasetRowsInBatch], request: BatchReadContext
    ) -> BatchAssembler | None:
        """Return a `BatchAssembler` for this batch, or None if it must be read as a list of samples."""
        return None


class CpuCroppedTensorForm(BatchForm):
    """Hands over a batch as one tensor of images cropped on the CPU, if no user code runs on its samples."""

    def new_assembler(
        self, groups: list[DatasetRowsInBatch], request: BatchReadContext
    ) -> BatchAssembler | None:
        if not all(only_crops(group) and group.dataset.target_transform is None for group in groups):
            return None
        crop_layout, *others = {ViewSizesLayout.of(group.dataset.transform) for group in groups}
        layout = shared_layout(groups)
        return CroppedBatchAssembler(request, crop_layout, layout) if layout and not others else None


class CroppedBatchAssembler:
    """Resizes each image's crops directly into their places in the batch's memory."""

    def __init__(self, request: BatchReadContext, crop_layout: ViewSizesLayout, layout: SampleLayout) -> None:
        self._memory = request.allocate(crop_layout.offsets(len(request.indices))[-1])
        self._targets: dict[int, Any] = {}
        self._seeds, self._crop_layout, self._layout = request.seeds, crop_layout, layout

    def start(self, group: DatasetRowsInBatch) -> Callable[[int, int], None]:
        reader, crops = group.reader, crops_of(group.dataset.transform)
        assert reader is not None
        column, views = reader.images, [view.numpy() for view in self._crop_layout.split(self._memory)]
        # A single crop is drawn while the image is read, so that only its part of a JPEG is decoded.
        is_list = self._crop_layout.is_list
        plan = (
            column.preprocessor.pixels_plan(column.caches_pixels) if is_list else reader.crop_plan(crops[0])
        )
        read_image = partial(column.read, plan)

        def write(position: int, row: int) -> None:
            seed_torch(self._seeds[position])
            row, (image, partners) = reader.read(row, read_image)
            for number, drawn in enumerate(crop_steps.draw_each(crops, image) if is_list else [image]):
                crop_steps.render(crops[number], drawn, views[number][position])
            self._targets[position] = reader.targets.of(row, partners)

        return write

    def finish(self) -> ImagesAndTargets:
        memory, written = self._memory, sorted(self._targets)
        if len(written) < len(self._seeds):  # Some samples were skipped.
            kept = torch.cat([view[written].flatten() for view in self._crop_layout.split(memory)])
            memory = memory[: len(kept)].copy_(kept)
        images = self._crop_layout.images(memory)
        return ImagesAndTargets(images, tuple(map(self._targets.get, written)), self._layout)


def shared_layout(groups: list[DatasetRowsInBatch]) -> SampleLayout | None:
    """Return the layout of the groups' items, or None if they are not all put together in the same way."""
    first, *others = (group.reader.targets.layout for group in groups if group.reader)
    return first if all(first.is_like(other) for other in others) else None


def only_crops(group: DatasetRowsInBatch) -> bool:
    """Return whether RGB decoding and our crops are the dataset's only steps for an image."""
    reader, dataset = group.reader, group.dataset
    if (
        not (reader and reader.images.preprocessor.gives_plain_rgb)
        or reader.has_geometry
        or dataset.transforms
    ):
        return False
    crops = crops_of(dataset.transform)
    return bool(crops) and all(crop.then is None for crop in crops)
