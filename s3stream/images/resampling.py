"""Resizes images of different shapes with antialiasing, from one flat tensor into another, on any device.

Each resize is a job: one row in a table of integers. A GPU runs the whole table with one kernel launch.
"""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from s3stream.errors import S3StreamWarning, printable
from s3stream.images.kernels import tables
from s3stream.images.kernels.library import load_kernels
from s3stream.images.kernels.tables import JOB, Jobs

__all__ = [
    "FILTERS",
    "JOB",
    "Jobs",
    "kernel_matches_pillow",
    "load_kernels",
    "resample_image",
    "resample_on_cpu",
    "resample_with_torch",
    "resampler_for",
    "runs_triton",
]

FILTERS = ("bilinear", "bicubic")

Resample = Callable[[torch.Tensor, torch.Tensor, Jobs, bool], None]
"""A function that takes the source, the target, the jobs, and whether the filter is bicubic."""

# This is enough for a photo of 24 megapixels. Only the part that is used takes up memory.
_SCRATCH_BYTES = 8 << 20
_CACHE_LINE = 64


class _Scratch:
    """Memory for the CPU's kernel to work in, which begins at a cache line."""

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size + _CACHE_LINE, np.uint8)
        start = self._memory.ctypes.data
        self.address = start + -start % _CACHE_LINE
        self.size = size


class _PerThread(threading.local):
    scratch: _Scratch | None = None


_per_thread = _PerThread()


@functools.cache
def resampler_for(device: torch.device) -> Resample:
    """Return the fastest function that crops and resizes images on `device`, the CPU or a CUDA GPU."""
    if device.type == "cpu":
        return _resample_tensors_on_cpu
    try:
        # Not every build of torch comes with Triton.
        from s3stream.images.kernels.gpu import resample_with_triton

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


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and resampler_for(device) is not resample_with_torch


def resample_on_cpu(
    source: NDArray[np.uint8],
    target: NDArray[Any],
    jobs: Jobs,
    is_cubic: bool,
    channels: int = 3,
    table: NDArray[Any] | None = None,
) -> None:
    """Crop and resize images from `source` into `target`, with exactly the installed Pillow's pixels.

    Both are flat, contiguous arrays. With a `table` of shape (channels, 256) and of the target's dtype,
    `table[channel][level]` is written in place of each level.

    Raises:
        ValueError: An array is of the wrong kind, or a job reaches outside one. Nothing has been written.
    """
    _check_arrays(source, target, jobs, channels, table)
    _run(source.ctypes.data, source.size, target, np.ascontiguousarray(jobs), is_cubic, channels, table)


def resample_image(
    pixels: NDArray[np.uint8],
    out: NDArray[Any],
    is_cubic: bool,
    resized: tuple[int, int],
    corner: tuple[int, int],
    flip: bool,
    table: NDArray[Any] | None = None,
) -> None:
    """Run one job, from an HWC array with any strides into a contiguous CHW array."""
    height, width, channels = pixels.shape
    _check_table(out, channels, table)
    if not (pixels.dtype == np.uint8 and out.flags.carray and len(out) == channels > 0):
        raise ValueError(f"Cannot resize {channels} channels of {pixels.dtype} into {out.dtype} {out.shape}.")
    # The source is all the memory from the array's lowest address to its highest.
    start, size = 0, 1
    for side, stride in zip(pixels.shape, pixels.strides, strict=True):
        reach = (side - 1) * abs(stride)
        size += reach
        if stride < 0:
            start += reach
    row_stride, column_stride, plane_stride = pixels.strides
    window = (start, plane_stride, row_stride, column_stride, height, width)
    job = np.array([(*window, *resized, *corner, flip, 0, *out.shape[1:])], JOB)
    _run(pixels.ctypes.data - start, size, out, job, is_cubic, channels, table)


def _run(
    source_address: int,
    source_size: int,
    target: NDArray[Any],
    jobs: Jobs,
    is_cubic: bool,
    channels: int,
    table: NDArray[Any] | None,
) -> None:
    table_address, table_size = (0, 0) if table is None else (table.ctypes.data, table.nbytes)
    if (scratch := _per_thread.scratch) is None:
        scratch = _per_thread.scratch = _Scratch(_SCRATCH_BYTES)
    while True:
        status = load_kernels().resample(
            source_address, source_size,
            target.ctypes.data, target.nbytes, target.itemsize,
            table_address, table_size,
            jobs.ctypes.data, jobs.size,
            scratch.address, scratch.size,
            channels, bool(is_cubic), _height_first_rule(),
        )  # fmt: skip
        if status <= tables.DONE:
            break
        scratch = _Scratch(status)  # A huge image's memory is not kept.
    if status == tables.CRASHED:
        raise IndexError("The resampling kernel reached outside an array. Please report this bug.")
    if status < 0:
        number = -1 - status
        fields = dict(zip(JOB.names or (), jobs.flat[number].item(), strict=True))
        raise ValueError(
            f"Job {number} is empty, or does not fit a source of {source_size} and a target of "
            f"{target.size} values in {channels} channels: {fields}."
        )


def _check_arrays(
    source: NDArray[Any], target: NDArray[Any], jobs: Jobs, channels: int, table: NDArray[Any] | None
) -> None:
    if source.dtype != np.uint8 or source.ndim != 1 or not source.flags.c_contiguous:
        raise ValueError("The source must be a flat, contiguous uint8 array.")
    if target.ndim != 1 or not target.flags.carray:
        raise ValueError("The target must be a flat, contiguous and aligned array that can be written.")
    if jobs.dtype != JOB:
        raise ValueError(f"The jobs must have the dtype JOB, not {jobs.dtype}.")
    if not 0 < channels < 2**31:
        raise ValueError(f"There must be at least one channel, not {channels}.")
    _check_table(target, channels, table)


def _check_table(target: NDArray[Any], channels: int, table: NDArray[Any] | None) -> None:
    if table is None:
        if target.dtype != np.uint8:
            raise ValueError(f"A target of {target.dtype} needs a table.")
    elif table.shape != (channels, 256) or table.dtype != target.dtype or not table.flags.c_contiguous:
        raise ValueError(f"The table must be a contiguous {channels} x 256 array of {target.dtype}.")
    elif table.dtype.kind not in "fiu" or table.itemsize > 8 or not table.flags.aligned:
        raise ValueError(f"The table must hold aligned numbers of at most 64 bits, not {table.dtype}.")


@functools.cache
def kernel_matches_pillow() -> bool:
    """Return whether the kernel gives the installed Pillow's pixels. Pillow-SIMD rounds otherwise."""
    noise = np.random.default_rng(0).integers(0, 256, (230, 61, 3), np.uint8)
    cases = [(noise[:47], (20, 33)), (noise, (40, 50)), (noise[:9], (31, 90)), (noise[:, :2], (100, 5))]
    for (pixels, size), name in itertools.product(cases, FILTERS):
        ours = np.empty((3, *size), np.uint8)
        resample_image(pixels, ours, name == "bicubic", size, (0, 0), False)
        theirs = Image.fromarray(pixels).resize(size[::-1], Image.Resampling[name.upper()])
        if not np.array_equal(ours.transpose(1, 2, 0), np.asarray(theirs)):
            return False
    return True


@functools.cache
def _height_first_rule() -> int:
    """Find out when the installed Pillow resizes the height before the width."""
    if _is_height_first(height=40, width=8):
        return tables.IF_IT_SHRINKS_MORE
    return tables.IF_TALL if _is_height_first(height=808, width=8) else tables.NEVER


def _is_height_first(height: int, width: int) -> bool:
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width), np.uint8))
    size, bilinear = (7, 30), Image.Resampling.BILINEAR
    shortened = image.resize((width, size[1]), bilinear)
    return image.resize(size, bilinear).tobytes() == shortened.resize(size, bilinear).tobytes()


def _resample_tensors_on_cpu(source: torch.Tensor, target: torch.Tensor, jobs: Jobs, is_cubic: bool) -> None:
    resample_on_cpu(source.numpy(), target.numpy(), jobs, is_cubic)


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
