"""`short_side`: torchvision's `Resize(short_side)`, except that nothing is enlarged."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from s3stream.errors import UsageError
from s3stream.images.decoding import ImageDecoder
from s3stream.images.jpeg import Pixels, largest_reduction
from s3stream.images.resizing import resize


def decode_to_short_side(data: bytes, decoder: ImageDecoder, short_side: int) -> Pixels:
    """A large JPEG is decoded at the smallest scale that is still large enough."""
    jpeg = decoder.open_jpeg(data)
    if jpeg is not None:
        shrink = largest_reduction(min(jpeg.shape) / short_side)
        if (pixels := jpeg.decode(shrink)) is not None:
            return resize(pixels, shape_at_short_side(*jpeg.shape, short_side), "bilinear")
    return _shrunk_array(np.array(decoder.image(data)), short_side)  # type: ignore[no-any-return]


def shrink_image(image: object, short_side: int) -> Any:
    """Of the same kind as `image`."""
    if isinstance(image, Image.Image):
        return _shrunk_image(image, short_side)
    if isinstance(image, np.ndarray) and _is_picture(image):
        return _shrunk_array(image, short_side)
    if isinstance(image, torch.Tensor) and image.ndim == 3 and image.dtype != torch.bfloat16:
        array = image.numpy(force=True).transpose(1, 2, 0)
        if _is_picture(array):
            return torch.from_numpy(_shrunk_array(array, short_side).transpose(2, 0, 1).copy())
    found = " ".join([type(image).__name__, *(str(getattr(image, name, "")) for name in ("dtype", "shape"))])
    raise UsageError(
        "short_side shrinks a PIL image, an HW or HWC array or a CHW tensor, of uint8 or floats and with up "
        f"to four channels. The decoder gave a {found.strip()}. Resize that in `preprocess` instead."
    )


def shrink_mask(mask: Any, short_side: int) -> Any:
    """To the size that `shrunk` gives, by picking pixels, so that no new value arises."""
    if isinstance(mask, Image.Image):
        return _tidied(
            mask.resize(
                shape_at_short_side(mask.height, mask.width, short_side)[::-1], Image.Resampling.NEAREST
            )
        )
    if not isinstance(mask, np.ndarray | torch.Tensor) or mask.ndim not in (2, 3):
        raise UsageError(
            f"short_side cannot shrink a partner that is a {type(mask).__name__}. Resize in `transforms`."
        )
    is_planar = isinstance(mask, torch.Tensor)
    sides = mask.shape[-2:] if is_planar else mask.shape[:2]
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(sides, shape_at_short_side(sides[0], sides[1], short_side), strict=True)
    )
    return mask[..., rows, :][..., columns] if is_planar else mask[rows][:, columns]


def shape_at_short_side(height: int, width: int, short_side: int) -> tuple[int, int]:
    short = min(height, width)
    return (
        (height * short_side // short, width * short_side // short) if short > short_side else (height, width)
    )


def _is_picture(array: Any) -> bool:
    is_smooth = array.dtype == np.uint8 or array.dtype.kind == "f"
    return bool(is_smooth and array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)))


def _shrunk_array(array: Any, short_side: int) -> Any:
    shape = shape_at_short_side(array.shape[0], array.shape[1], short_side)
    if shape == array.shape[:2]:
        return array
    planes = np.atleast_3d(array)
    if array.dtype == np.uint8:
        planes = resize(planes, shape, "bilinear")
    else:
        floats = torch.from_numpy(planes.astype(np.float64 if array.itemsize > 4 else np.float32))
        floats = interpolate(floats.permute(2, 0, 1)[None], shape, mode="bilinear", antialias=True)
        planes = floats[0].permute(1, 2, 0).numpy()
    return np.ascontiguousarray(planes, array.dtype).reshape(*shape, *array.shape[2:])


def _shrunk_image(image: Image.Image, short_side: int) -> Image.Image:
    """Pillow weights colours by their alpha, and does not blend a palette's numbers."""
    size = shape_at_short_side(image.height, image.width, short_side)[::-1]
    if image.mode.startswith("I;16"):  # Which not every Pillow can filter.
        wide = Image.fromarray(np.asarray(image).astype(np.int32)).resize(size, Image.Resampling.BILINEAR)
        return Image.fromarray(np.asarray(wide).astype(np.uint16))
    return _tidied(image.resize(size, Image.Resampling.BILINEAR))


def _tidied(smaller: Image.Image) -> Image.Image:
    smaller.info = {name: value for name, value in smaller.info.items() if name == "transparency"}
    return smaller
