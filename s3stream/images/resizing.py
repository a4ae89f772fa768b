"""Antialiased resizing of 8-bit pixels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from s3stream.errors import UsageError
from s3stream.images.jpeg import Pixels

_FILTERS = {each.name.lower(): each for each in Image.Resampling}
# For these, torch's vectorised uint8 kernel follows Pillow's to within rounding, in a third of the time.
_TORCH_FILTERS = ("bilinear", "bicubic")


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float


def filter_name(interpolation: object) -> str:
    """From a name, torchvision's `InterpolationMode` or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    for name, constant in _FILTERS.items():
        if value == constant or str(value).lower().removesuffix("-exact") == name:
            return name
    raise UsageError(f"interpolation must be one of {', '.join(_FILTERS)}, not {interpolation!r}.")


def resize(pixels: Pixels, size: tuple[int, int], interpolation: str, box: Box | None = None) -> Pixels:
    """To `size` (height, width). With `box`, only that part of what resizing the whole would give."""
    if box is None and pixels.shape[:2] == size:
        return pixels
    if box is None and interpolation in _TORCH_FILTERS:
        # Packed first: on a strided view the kernel takes a slower route, and it refuses reversed ones.
        batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        resized: Pixels = interpolate(batch, size, mode=interpolation, antialias=True)[0].numpy()
        return resized.transpose(1, 2, 0)
    corners = box and (box.left, box.top, box.left + box.width, box.top + box.height)
    planes = [
        Image.fromarray(pixels[..., channel]).resize(size[::-1], _FILTERS[interpolation], corners)
        for channel in range(pixels.shape[2])
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=2)


def resize_into(pixels: Pixels, out: Pixels, interpolation: str, flip: bool = False) -> None:
    """Resize HWC `pixels` to fill the contiguous CHW array `out`, mirrored left to right if `flip` is set."""
    resized = resize(pixels, out.shape[1:], interpolation)
    copy_to_planes(resized[:, ::-1] if flip else resized, out)


def copy_to_planes(pixels: Pixels, out: Pixels) -> None:
    """Copy HWC `pixels` into the contiguous CHW array `out`."""
    np.copyto(out, pixels.transpose(2, 0, 1))
