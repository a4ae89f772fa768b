"""Resizes images of different shapes with antialiasing, from one flat tensor into another, on any device.

Each resize is a job: one row in a table of integers. A GPU runs the whole table with one kernel launch.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.errors import S3StreamWarning, printable

FILTERS = ("bilinear", "bicubic")

_WINDOW = ("start", "plane_stride", "row_stride", "column_stride", "height", "width")
_RESIZED = ("resized_height", "resized_width", "top", "left", "flip")
JOB = np.dtype(
    [(name, np.int64) for name in (*_WINDOW, *_RESIZED, "target", "target_height", "target_width")]
)
"""The fields of a resize job.

The input is a 3 x `height` x `width` view of the source tensor, at offset `start`, with the three given
strides. It is resized to `resized_height` x `resized_width`. The target-sized crop at (`top`, `left`)
is mirrored if `flip` is set, and written to the target tensor as a CHW image at offset `target`.
"""

Jobs = NDArray[Any]
Resample = Callable[[torch.Tensor, torch.Tensor, Jobs, bool], None]
"""A function that takes the source, the target, the jobs, and whether the filter is bicubic."""


@functools.cache
def resampler_for(device: torch.device) -> Resample:
    """Return the fastest function that crops and resizes images on `device`: with Triton, or else torch."""
    if device.type != "cuda":
        return resample_with_torch
    try:
        from s3stream.images.kernel import resample_with_triton  # Not every build of torch comes with Triton.

        pixel = torch.zeros(3, dtype=torch.uint8, device=device)
        copy_one_pixel = np.array([(0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1)], JOB)
        with torch.cuda.device(device):
            resample_with_triton(pixel, pixel.clone(), copy_one_pixel, False)
    except Exception as error:  # Triton also needs a C compiler, and a GPU that it supports.
        cause = printable(f"{type(error).__name__}: {error}"[:300])
        message = f"Triton cannot run ({cause}), so images are cropped one by one, which is much slower."
        warnings.warn(message, S3StreamWarning, stacklevel=2)
        return resample_with_torch
    return resample_with_triton


def resample_with_torch(source: torch.Tensor, target: torch.Tensor, jobs: Jobs, is_cubic: bool) -> None:
    """Crop and resize images from `source` into `target` one at a time, as matrix products in plain torch."""
    for job in jobs.tolist():
        start, *steps, height, width, rows, columns, top, left, flip, offset, out_height, out_width = job
        vertical = _weights(height, rows, top, out_height, is_cubic, source.device)
        horizontal = _weights(width, columns, left, out_width, is_cubic, source.device)
        # A tensor cannot have negative strides, so the weights are reversed instead.
        if steps[1] < 0:
            start, vertical = start + (height - 1) * steps[1], vertical.flip(1)
        if steps[2] < 0:
            start, horizontal = start + (width - 1) * steps[2], horizontal.flip(1)
        window = source[start:].as_strided((3, height, width), [abs(step) for step in steps])
        with torch.autocast(source.device.type, enabled=False):
            resized = vertical @ window.float() @ (horizontal.flip(0) if flip else horizontal).T
        target[offset : offset + 3 * out_height * out_width] = resized.add_(0.5).clamp_(0, 255).flatten()


def _weights(
    size: int, resized: int, first: int, count: int, is_cubic: bool, device: torch.device
) -> torch.Tensor:
    """Return Pillow's (`count`, `size`) weights to resize an axis to `resized`, from output `first` on."""
    scale, options = size / resized, dict[str, Any](dtype=torch.float32, device=device)
    centres = (torch.arange(first, first + count, **options) + 0.5) * scale
    x = ((torch.arange(size, **options) + 0.5 - centres[:, None]) / max(scale, 1)).abs_()
    if is_cubic:
        far = (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    else:
        weights = (1 - x).clamp_(min=0)
    return weights / weights.sum(1, keepdim=True)
