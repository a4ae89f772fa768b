"""The targets "original_size" and "crop_offset", on which a model like SDXL is conditioned."""

import numpy as np
import torch

from s3stream.dataset.canvas.canvas import Geometries, OnGpu, Sample
from s3stream.dataset.reader import SampleReader
from s3stream.dataset.spec import ReadSpec
from s3stream.dataset.targets.lookup import CROP_OFFSET, ORIGINAL_SIZE
from s3stream.errors import UsageError
from s3stream.images import CropGeometry
from s3stream.transforms.buckets import CoveringCrop


def check(spec: ReadSpec, reader: SampleReader) -> None:
    """Raise if the index or the transform lacks what buckets and these targets need."""
    if spec.buckets and not reader.has_sizes:
        raise UsageError(
            "BucketCrop needs each image's size, which this index lacks. Build it with `s3stream index "
            "--sizes`, or with build_index(source, sizes=True)."
        )
    if ORIGINAL_SIZE in reader.targets.measured and reader.gpu_cache and not reader.has_sizes:
        raise UsageError(
            f'With Cache(gpu=...), the target "{ORIGINAL_SIZE}" comes from the index, which has no sizes. '
            "Build it with `s3stream index --sizes`, or with build_index(source, sizes=True)."
        )
    if CROP_OFFSET in reader.targets.measured and not spec.buckets:
        raise UsageError(
            f'The target "{CROP_OFFSET}" needs a BucketCrop as the transform, or as its first step. For one '
            "size, use BucketCrop([(512, 512)])."
        )


def add_original_size(reader: SampleReader, sample: Sample) -> None:
    shape = sample.full_shape
    if isinstance(sample.image, OnGpu):
        heights, widths = reader.shapes([sample.row])
        shape = heights.item(), widths.item()
        if not all(shape):
            raise UsageError(
                f'With Cache(gpu=...), the target "{ORIGINAL_SIZE}" comes from the index, whose row '
                f"{sample.row} has no size. Build the index again with --sizes, or leave that row out."
            )
    if shape is None:
        raise UsageError(f'The target "{ORIGINAL_SIZE}" needs images, which the decoder does not give.')
    sample.partners[ORIGINAL_SIZE] = _as_tensor(shape)


def add_crop_offsets(spec: ReadSpec, run: list[Sample], drawn: Geometries) -> None:
    [crop] = spec.crops
    assert isinstance(crop, CoveringCrop)
    for sample, [geometry] in zip(run, drawn.tolist(), strict=True):
        sample.partners[CROP_OFFSET] = _as_tensor(crop.offset(CropGeometry(*geometry)))


def _as_tensor(pair: tuple[int, int]) -> torch.Tensor:
    return torch.from_numpy(np.array(pair, np.int64))
