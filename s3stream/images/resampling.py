"""Antialiased resizing of many images of different shapes, from one flat buffer into another, on any device.

A job is one row of numbers, so a batch needs no Python call for each image where there is a kernel.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.errors import S3StreamWarning, printable

FILTERS = ("bilinear", "bicubic")

_WINDOW = ("start", "plane_step", "row_step", "column_step", "height", "width")
_RESIZED = ("rows", "columns", "top", "left", "flip")
JOB = np.dtype(
    [(name, np.int64) for name in (*_WINDOW, *_RESIZED, "target", "target_height", "target_width")]
)
"""Resize a window of three planes to `rows` and `columns`, and write the part from `top` and `left` on."""

Jobs = NDArray[Any]
Resample = Callable[[torch.Tensor, torch.Tensor, Jobs, bool], None]
"""Takes the source, the target, the jobs, and whether the filter is bicubic."""


@functools.cache
def resampler_for(device: torch.device) -> Resample:
    if device.type != "cuda":
        return one_by_one
    try:
        from s3stream.images.kernel import all_at_once  # Here, as not every torch brings Triton.

        pixel = torch.zeros(3, dtype=torch.uint8, device=device)
        with torch.cuda.device(device):
            all_at_once(
                pixel, pixel.clone(), np.array([(0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1)], JOB), False
            )
    except Exception as error:  # Triton also needs a C compiler, and a GPU that it knows.
        cause = printable(f"{type(error).__name__}: {error}"[:300])
        message = f"Triton cannot run ({cause}), so images are cropped one by one, which is much slower."
        warnings.warn(message, S3StreamWarning, stacklevel=2)
        return one_by_one
    return all_at_once


def one_by_one(source: torch.Tensor, target: torch.Tensor, jobs: Jobs, is_cubic: bool) -> None:
    for start, *steps, height, width, rows, columns, top, left, flip, at, high, wide in jobs.tolist():
        down = _weights(height, rows, top, high, is_cubic, source.device)
        across = _weights(width, columns, left, wide, is_cubic, source.device)
        # A tensor cannot step backwards, so the weights do.
        if steps[1] < 0:
            start, down = start + (height - 1) * steps[1], down.flip(1)
        if steps[2] < 0:
            start, across = start + (width - 1) * steps[2], across.flip(1)
        window = source[start:].as_strided((3, height, width), [abs(step) for step in steps])
        with torch.autocast(source.device.type, enabled=False):
            resized = down @ window.float() @ (across.flip(0) if flip else across).T
        target[at : at + 3 * high * wide] = resized.add_(0.5).clamp_(0, 255).flatten()


def _weights(
    size: int, resized: int, first: int, count: int, is_cubic: bool, device: torch.device
) -> torch.Tensor:
    """Pillow's filters: each output's share of each input."""
    scale, options = size / resized, dict[str, Any](dtype=torch.float32, device=device)
    centres = (torch.arange(first, first + count, **options) + 0.5) * scale
    x = ((torch.arange(size, **options) + 0.5 - centres[:, None]) / max(scale, 1)).abs_()
    if is_cubic:
        weights = torch.where(
            x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
        )
    else:
        weights = (1 - x).clamp_(min=0)
    return weights / weights.sum(1, keepdim=True)
