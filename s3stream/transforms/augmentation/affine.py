"""torchvision's affine warp, on a uint8 NCHW batch with a matrix for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import grid_sample, pad
from torchvision import tv_tensors

from s3stream.errors import UsageError
from s3stream.images import filter_name
from s3stream.transforms.augmentation.parameters import Array, to_device

Numbers = Array | float


def inverse_matrices(
    images: torch.Tensor,
    angle: Array,
    translate: Sequence[Numbers] = (0, 0),
    scale: Numbers = 1,
    shear: Sequence[Numbers] = (0, 0),
    center: Sequence[Numbers] | None = None,
) -> Array:
    """Return the (N, 2, 3) matrices that map each output pixel to its source, from the image's middle.

    The arguments are those of torchvision's `affine`, with a value for each image.
    """
    height, width = images.shape[2:]
    x, y = (0, 0) if center is None else (center[0] - width / 2, center[1] - height / 2)
    turn, shear_x, shear_y = np.radians(angle), np.radians(shear[0]), np.radians(shear[1])
    a, c = np.cos(turn - shear_y) / np.cos(shear_y), np.sin(turn - shear_y) / np.cos(shear_y)
    b, d = -a * np.tan(shear_x) - np.sin(turn), np.cos(turn) - c * np.tan(shear_x)
    rows = [
        [from_x, from_y, origin - from_x * (x + translate[0]) - from_y * (y + translate[1])]
        for from_x, from_y, origin in ((d / scale, -b / scale, x), (-c / scale, a / scale, y))
    ]
    return np.array(rows).transpose(2, 0, 1)


def warp(transform: Any, images: torch.Tensor, matrices: Array) -> torch.Tensor:
    """Warp each image by its matrix, with the `interpolation` and the `fill` of torchvision's `transform`."""
    mode, fill = interpolation_of(transform), transform.fill
    if isinstance(fill, dict):
        fill = fill.get(torch.Tensor, fill.get(tv_tensors.Image, fill.get("others")))
    pixels, grid = images.float(), _sampling_grid(images, matrices)
    if fill is None:
        return grid_sample(pixels, grid, mode, align_corners=False).round_().to(torch.uint8)
    # A further channel of ones shows how much of each output pixel comes from inside the image.
    warped = grid_sample(pad(pixels, [0, 0, 0, 0, 0, 1], value=1), grid, mode, align_corners=False)
    color = to_device(np.array(fill, float).reshape(-1, 1, 1), images)
    return (warped[:, :-1] - color).mul_(warped[:, -1:]).add_(color).round_().to(torch.uint8)


def interpolation_of(transform: Any) -> str:
    """Return the name of a transform's interpolation, and raise if torchvision lacks it for tensors."""
    if (name := filter_name(transform.interpolation)) not in ("nearest", "bilinear"):
        raise UsageError(
            f"{type(transform).__name__} has the interpolation {name}, which torchvision offers only for PIL "
            "images. Inside PerImage, use nearest or bilinear."
        )
    return name


def _sampling_grid(images: torch.Tensor, matrices: Array) -> torch.Tensor:
    height, width = images.shape[2:]
    scaled = matrices.astype(np.float32) / np.array([[width / 2], [height / 2]], np.float32)
    from_x, from_y, origin = to_device(scaled[:, None, None], images).unbind(-1)
    x, y = (to_device(np.arange(side) - (side - 1) / 2, images) for side in (width, height))
    # This is no matrix product, because TF32 would then move the pixels.
    return torch.addcmul(x[:, None] * from_x, y[:, None, None], from_y).add_(origin)
