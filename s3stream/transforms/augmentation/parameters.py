"""Drawing a parameter for each image on the CPU, and applying an operation to some images of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.errors import UsageError

Array = NDArray[Any]


def uniform(shape: int | tuple[int, ...], bounds: Sequence[float] | Array = (0, 1)) -> Array:
    """Draw numbers between the two bounds from torch's CPU generator, which the loader seeds."""
    fractions: Array = torch.rand(shape, dtype=torch.float64, device="cpu").numpy()
    return bounds[0] + (bounds[1] - bounds[0]) * fractions


def integers(count: int, end: int | Array) -> Array:
    """Draw `count` integers from 0 up to `end`, which is excluded."""
    return (uniform(count) * end).astype(np.int64)


def to_device(values: Array, images: torch.Tensor) -> torch.Tensor:
    """Copy `values` to the device of `images` without waiting for it. Floats become float32."""
    tensor = torch.from_numpy(np.array(values, np.float32 if values.dtype.kind == "f" else None, order="C"))
    if not images.is_cuda:
        return tensor.to(images.device)
    # A copy from pageable memory would wait for the kernels in the queue. torch reuses pinned memory
    # only once the copy from it has ended.
    with torch.cuda.device(images.device):
        return tensor.pin_memory().to(images.device, non_blocking=True)


def one_per_image(values: Array, images: torch.Tensor) -> torch.Tensor:
    """Return one value for each image on its device, in a shape that broadcasts over an NCHW batch."""
    return to_device(values.reshape(-1, 1, 1, 1), images)


def apply_where(
    is_chosen: Array, operation: Callable[..., torch.Tensor], images: torch.Tensor, *parameters: Array
) -> torch.Tensor:
    """Call `operation` once, with the chosen images and their parameters. It may overwrite `images`."""
    if not is_chosen.any():
        return images
    if is_chosen.all():
        return operation(images, *parameters)
    rows = to_device(np.flatnonzero(is_chosen), images)
    changed = operation(images.index_select(0, rows), *(values[is_chosen] for values in parameters))
    if (changed.shape[1:], changed.dtype) != (images.shape[1:], images.dtype):
        raise UsageError(
            "A step inside PerImage changed the size or the type of only some images, so they are no batch. "
            "Move that step out of RandomApply, or into the dataset's transform."
        )
    images[rows] = changed
    return images
