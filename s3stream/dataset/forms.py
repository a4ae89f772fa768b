"""The forms in which a worker can hand over a batch, and the assembler of batches cropped on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from s3stream.dataset.routing import DatasetRowsInBatch
from s3stream.dataset.sample_layout import SampleLayout
from s3stream.generators import seed_torch
from s3stream.transforms import crop_steps
from s3stream.transforms.crops import BaseCrop, as_crop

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


class CpuCropsBatchForm(BatchForm):
    """Hands over a batch as one tensor of images cropped on the CPU, if no user code runs on its samples."""

    def new_assembler(
        self, groups: list[DatasetRowsInBatch], request: BatchReadContext
    ) -> BatchAssembler | None:
        crops = [plain_crop(group) for group in groups]
        if not all(crops) or any(group.dataset.target_transform is not None for group in groups):
            return None
        sizes = {crop.size for crop in crops if crop}
        layout = shared_layout(groups)
        return CroppedBatchAssembler(request, sizes.pop(), layout) if layout and len(sizes) == 1 else None


class CroppedBatchAssembler:
    """Resizes each image's crop directly into its place in the batch's tensor."""

    def __init__(self, request: BatchReadContext, size: tuple[int, int], layout: SampleLayout) -> None:
        shape = torch.Size((len(request.indices), 3, *size))
        self._images = request.allocate(shape.numel()).view(shape)
        self._targets: dict[int, Any] = {}
        self._seeds, self._layout = request.seeds, layout

    def start(self, group: DatasetRowsInBatch) -> Callable[[int, int], None]:
        reader, crop, images = group.reader, group.dataset.transform, self._images.numpy()
        assert reader is not None
        read_image = partial(reader.images.read, reader.crop_plan(crop))

        def write(position: int, row: int) -> None:
            seed_torch(self._seeds[position])
            row, (drawn, partners) = reader.read(row, read_image)
            crop_steps.render(crop, drawn, images[position])
            self._targets[position] = reader.targets.of(row, partners)

        return write

    def finish(self) -> ImagesAndTargets:
        images, written = self._images, sorted(self._targets)
        if len(written) < len(images):  # Some samples were skipped.
            images = images[: len(written)].copy_(images[written])
        return ImagesAndTargets(images, tuple(map(self._targets.get, written)), self._layout)


def shared_layout(groups: list[DatasetRowsInBatch]) -> SampleLayout | None:
    """Return the layout of the groups' items, or None if they are not all put together in the same way."""
    first, *others = (group.reader.targets.layout for group in groups if group.reader)
    return first if all(first.is_like(other) for other in others) else None


def plain_crop(group: DatasetRowsInBatch) -> BaseCrop | None:
    """Return the dataset's crop transform if RGB decoding and that crop are its only steps, else None."""
    reader, dataset = group.reader, group.dataset
    if (
        not (reader and reader.images.preprocessor.gives_plain_rgb)
        or reader.has_geometry
        or dataset.transforms
    ):
        return None
    crop = as_crop(dataset.transform)
    return crop if crop and crop.then is None else None
