"""Antialiased resizing of 8-bit images on the CPU."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from s3stream.errors import UsageError
from s3stream.images.jpeg import Pixels

_PILLOW_FILTERS = {constant.name.lower(): constant for constant in Image.Resampling}
# For these filters, torch's uint8 kernel matches Pillow's to within rounding, in a third of the time.
_TORCH_FILTERS = ("bilinear", "bicubic")
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# Resizing as RGBX has an overhead that small outputs do not repay, and the image must fit in the CPU's cache.
_RGBX_MIN_PIXELS, _RGBX_MAX_PIXELS = 160 * 160, 400 * 400

_RgbxImage = NDArray[np.uint32]
"""An image with one 32-bit integer per pixel: its red, green and blue bytes, and one byte that is ignored."""


class Box(NamedTuple):
    """A rectangle in an image, in pixels, in torchvision's order: top, left, height, width."""

    top: float
    left: float
    height: float
    width: float


def filter_name(interpolation: object) -> str:
    """Return the name of a filter, given as a name, an `InterpolationMode` or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    for name, constant in _PILLOW_FILTERS.items():
        if value == constant or str(value).lower().removesuffix("-exact") == name:
            return name
    raise UsageError(f"interpolation must be one of {', '.join(_PILLOW_FILTERS)}, not {interpolation!r}.")


def resize(pixels: Pixels, size: tuple[int, int], interpolation: str, box: Box | None = None) -> Pixels:
    """Resize an HWC image, or only the part of it inside `box`, to `size` (height, width)."""
    if box is None and pixels.shape[:2] == size:
        return pixels
    if box is None and interpolation in _TORCH_FILTERS:
        # torch is slower on a strided view, and refuses negative strides, so such views are copied first.
        packed = pixels.copy() if min(pixels.strides) < 0 else np.require(pixels, requirements=["C", "W"])
        batch = torch.from_numpy(packed)[None].permute(0, 3, 1, 2)
        resized: Pixels = interpolate(batch, size, mode=interpolation, antialias=True).numpy()[0]
        return resized.transpose(1, 2, 0)
    corners = box and (box.left, box.top, box.left + box.width, box.top + box.height)
    planes = [
        Image.fromarray(pixels[..., channel]).resize(size[::-1], _PILLOW_FILTERS[interpolation], corners)
        for channel in range(pixels.shape[2])
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=2)


def resize_into(pixels: Pixels, out: Pixels, interpolation: str, flip: bool = False) -> None:
    """Resize an HWC image to fill the CHW array `out`, mirrored left to right if `flip` is set.

    The values are exactly those that `resize` gives.
    """
    height, width, channels = pixels.shape
    _, new_height, new_width = out.shape
    is_rgbx_faster = (
        _HAS_AVX2
        and channels == 3
        and interpolation in _TORCH_FILTERS
        and new_height * new_width >= _RGBX_MIN_PIXELS
        and height * max(width, new_width) <= _RGBX_MAX_PIXELS
        and width != new_width
        and out.flags.c_contiguous
    )
    if not is_rgbx_faster:
        resized = resize(pixels, (new_height, new_width), interpolation)
        copy_to_planes(resized[:, ::-1] if flip else resized, out)
        return
    # torch resizes the width and then the height, and its AVX2 kernel for the height is much the faster one.
    # So the width is resized as the height of the transposed image. The arithmetic is the same.
    columns = _resize_height(_to_rgbx(pixels).T, new_width, interpolation)
    rows = _resize_height((columns[::-1] if flip else columns).T, new_height, interpolation)
    _rgbx_to_planes(rows, out)


def copy_to_planes(pixels: Pixels, out: Pixels) -> None:
    """Copy an HWC image into the CHW array `out`."""
    np.copyto(out, pixels.transpose(2, 0, 1))


def _to_rgbx(pixels: Pixels) -> _RgbxImage:
    """Copy an HWC RGB image to an HW uint32 array. Each value holds R, G, B and one byte to be ignored."""
    height, width, _ = pixels.shape
    padded = np.empty((height + 1, width, 3), np.uint8)  # The last pixel needs a byte after it too.
    padded[:height] = pixels
    return np.ndarray((height, width), np.uint32, padded, 0, (3 * width, 3))


def _resize_height(image: _RgbxImage, new_height: int, interpolation: str) -> _RgbxImage:
    height, width = image.shape
    channels_last = (4 * height * width, 1, 4 * width, 4)
    batch = torch.from_numpy(np.ndarray((1, 4, height, width), np.uint8, image.copy(), 0, channels_last))
    resized = interpolate(batch, (new_height, width), mode=interpolation, antialias=True).numpy()
    return np.ndarray((new_height, width), np.uint32, np.ascontiguousarray(resized.transpose(0, 2, 3, 1)))


def _rgbx_to_planes(image: _RgbxImage, out: Pixels) -> None:
    """Copy an RGBX image into the contiguous CHW array `out`, four times as fast as `copy_to_planes`."""
    # A cast to uint8 keeps an integer's first byte, and numpy vectorises it. Integers that start one and two
    # bytes later give green and blue. For the last pixel those would run past the end of the array.
    planes, last = out.reshape(3, -1), image.size - 1
    planes[:, :last] = np.ndarray((3, last), np.uint32, image, 0, (1, 4))
    planes[:, last] = np.ndarray(3, np.uint8, image, 4 * last)
