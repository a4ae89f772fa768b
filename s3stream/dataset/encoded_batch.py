"""What a worker sends in place of a batch's images when the device crops them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.dataset.packed_views import ViewSizesLayout
from s3stream.dataset.sample_layout import SampleLayout
from s3stream.transforms.crop_steps import CropGeometry

JPEG, PIXELS, ON_GPU = range(3)
"""Where a sample's image is: in the batch's JPEGs, in the batch's pixels, or already in the GPU tier."""

_LOCATION = ("kind", "dataset", "row", "start", "length")
_JPEG_HEADER = ("stored_height", "stored_width", "orientation", "reduction")
DESCRIPTOR = np.dtype([(name, np.int64) for name in (*_LOCATION, *_JPEG_HEADER, "height", "width")])
"""One sample: where its image is, and its shape once upright and at `short_side`."""
GEOMETRY = np.dtype([(name, np.int64) for name in CropGeometry._fields])

SampleDescriptors = NDArray[Any]

MAX_GPU_CACHE_SIDE = 1 << 15
"""The GPU tier tells workers a row's shape as the one number `height * MAX_GPU_CACHE_SIDE + width`."""


@dataclass
class EncodedBatch:
    """A batch's uncropped images, each as JPEG bytes or as pixels, with a record of where each one lies."""

    descriptors: SampleDescriptors
    jpegs: torch.Tensor
    pixels: torch.Tensor
    geometries: NDArray[Any]
    """The `GEOMETRY` of each crop, with a row for each sample and a column for each view."""
    crop_layout: ViewSizesLayout
    is_bicubic: tuple[bool, ...]
    """The filter of each view."""
    layout: SampleLayout
    """It puts the crops and the targets together, once the device has made the crops."""
