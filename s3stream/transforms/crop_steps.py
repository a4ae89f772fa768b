"""The steps of a crop, which the dataset runs separately: drawing it, decoding, and resizing.

They are functions, because methods could clash with the attributes of a user's subclass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from s3stream.errors import DecodeError, UsageError
from s3stream.images import Box, ImageDecoder, Pixels, copy_to_planes, pixels_of, resize, resize_into
from s3stream.images.jpeg import largest_reduction
from s3stream.stages import stage

if TYPE_CHECKING:
    from s3stream.transforms.crops import BaseImageCrop


class CropGeometry(NamedTuple):
    """How to crop: cut `window_*` from the image, resize it, take the output at (`top`, `left`), flip."""

    window_top: int
    window_left: int
    window_height: int
    window_width: int
    resized_height: int
    resized_width: int
    top: int = 0
    left: int = 0
    flip: bool = False


class PixelsWithCropGeometry(NamedTuple):
    """Decoded pixels, not yet cropped or resized, and the position and size of the crop chosen for them."""

    pixels: Pixels
    geometry: CropGeometry


def draw(crop: BaseImageCrop, image: Image.Image | torch.Tensor | Pixels) -> PixelsWithCropGeometry:
    """Choose where to crop a decoded image, and return its uncropped pixels with that geometry."""
    with stage("transform"):
        pixels = _as_pixels(image)
        return PixelsWithCropGeometry(pixels, crop.draw_geometry(*pixels.shape[:2]))


def draw_each(
    crops: Sequence[BaseImageCrop], image: Image.Image | torch.Tensor | Pixels
) -> list[PixelsWithCropGeometry]:
    """Call `draw` for each crop in order, and convert the image to pixels only once."""
    with stage("transform"):
        pixels = _as_pixels(image)
        return [PixelsWithCropGeometry(pixels, crop.draw_geometry(*pixels.shape[:2])) for crop in crops]


def decode_and_draw(crop: BaseImageCrop, decoder: ImageDecoder, data: bytes) -> PixelsWithCropGeometry:
    """Choose where to crop an encoded image, and decode it. Of a JPEG, decode only what the crop needs."""
    jpeg = decoder.open_jpeg(data)
    if jpeg is None:
        return draw(crop, decoder.pixels(data))
    generator_state = torch.get_rng_state()
    geometry = crop.draw_geometry(*jpeg.shape)
    top, left, height, width = geometry[:4]
    # This is the smallest scale at which the window still has the output's resolution.
    surplus = min(height / geometry.resized_height, width / geometry.resized_width)
    if crop.reduced_decode and (reduction := largest_reduction(surplus)) > 1:
        if (pixels := jpeg.decode(reduction)) is not None:
            y_scale, x_scale = pixels.shape[0] / jpeg.shape[0], pixels.shape[1] / jpeg.shape[1]
            rows = slice(round(top * y_scale), round((top + height) * y_scale))
            pixels = pixels[rows, round(left * x_scale) : round((left + width) * x_scale)]
    else:
        pixels = jpeg.decode_region(top, left, height, width)
    if pixels is not None:
        return PixelsWithCropGeometry(pixels, CropGeometry._make((0, 0, *pixels.shape[:2], *geometry[4:])))
    try:
        return PixelsWithCropGeometry(pixels_of(decoder.image(data)), geometry)
    except DecodeError:
        torch.set_rng_state(generator_state)  # A substitute must get the same crop on every path.
        raise


def render(crop: BaseImageCrop, drawn: PixelsWithCropGeometry, out: Pixels) -> None:
    """Crop and resize `drawn.pixels` as `drawn.geometry` says, into `out`, a contiguous CHW array."""
    window_top, window_left, height, width, rows, columns, top, left, flip = drawn.geometry
    window = drawn.pixels[window_top : window_top + height, window_left : window_left + width]
    out_height, out_width = out.shape[1:]
    with stage("transform"):
        if (rows, columns) == (out_height, out_width):
            resize_into(window, out, crop.interpolation, flip)
        elif rows * columns <= 8 * out_height * out_width:
            resized = resize(window, (rows, columns), crop.interpolation)
            copy_to_planes(resized[top : top + out_height, left : left + out_width], out)
        else:  # A long strip could take gigabytes if all of it were resized.
            y_scale, x_scale = height / rows, width / columns
            box = Box(top * y_scale, left * x_scale, out_height * y_scale, out_width * x_scale)
            copy_to_planes(resize(window, (out_height, out_width), crop.interpolation, box), out)


def to_tensor(crop: BaseImageCrop, drawn: PixelsWithCropGeometry) -> Any:
    """Crop and resize `drawn` into a new uint8 CHW tensor. Return it, or `crop.then(tensor)` if set."""
    out = np.empty((drawn.pixels.shape[2], *crop.size), np.uint8)
    render(crop, drawn, out)
    with stage("transform"):
        return torch.from_numpy(out) if crop.then is None else crop.then(torch.from_numpy(out))


def _as_pixels(image: object) -> Pixels:
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.ndim in (2, 3) and image.size:
            return image if image.ndim == 3 else image[..., None]
    elif isinstance(image, Image.Image):
        return pixels_of(image)
    elif isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and image.is_cpu:
        return _as_pixels(image.numpy().transpose(1, 2, 0))
    found = " ".join(str(getattr(image, name)) for name in ("dtype", "shape") if hasattr(image, name))
    raise UsageError(
        f"A crop takes a PIL image, a uint8 CHW tensor on the CPU or a uint8 HWC array, not a "
        f"{f'{type(image).__name__} {found}'.strip()}. Put the crop first, and later steps in `then`."
    )
