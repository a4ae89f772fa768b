"""Shrinks images for the `short_side` option. Unlike torchvision's `Resize`, it never enlarges them."""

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
    """Decode a file and shrink it. A large JPEG is decoded at the smallest scale that is large enough."""
    jpeg = decoder.open_jpeg(data)
    if jpeg is not None:
        shrink = largest_reduction(min(jpeg.shape) / short_side)
        if (pixels := jpeg.decode(shrink)) is not None:
            return resize(pixels, shape_at_short_side(*jpeg.shape, short_side), "bilinear")
    return _shrink_array(np.array(decoder.image(data)), short_side)  # type: ignore[no-any-return]


def shrink_image(image: object, short_side: int) -> Any:
    """Shrink a PIL image, an HW or HWC array or a CHW tensor, and return the same type."""
    if isinstance(image, Image.Image):
        return _shrink_pil_image(image, short_side)
    if isinstance(image, np.ndarray) and _is_resizable(image):
        return _shrink_array(image, short_side)
    if isinstance(image, torch.Tensor) and image.ndim == 3 and image.dtype != torch.bfloat16:
        array = image.numpy(force=True).transpose(1, 2, 0)
        if _is_resizable(array):
            return torch.from_numpy(_shrink_array(array, short_side).transpose(2, 0, 1).copy())
    found = " ".join([type(image).__name__, *(str(getattr(image, name, "")) for name in ("dtype", "shape"))])
    raise UsageError(
        "short_side shrinks a PIL image, an HW or HWC array or a CHW tensor, of uint8 or floats and with up "
        f"to four channels. The decoder gave a {found.strip()}. Resize that in `preprocess` instead."
    )


def shrink_mask(mask: Any, short_side: int) -> Any:
    """Shrink a segmentation mask to the size that `shrink_image` gives, with nearest-neighbour sampling."""
    if isinstance(mask, Image.Image):
        size = shape_at_short_side(mask.height, mask.width, short_side)[::-1]
        return _drop_metadata(mask.resize(size, Image.Resampling.NEAREST))
    if not isinstance(mask, np.ndarray | torch.Tensor) or mask.ndim not in (2, 3):
        raise UsageError(
            f"short_side cannot shrink a partner that is a {type(mask).__name__}. Resize in `transforms`."
        )
    is_channels_first = isinstance(mask, torch.Tensor)
    sides = mask.shape[-2:] if is_channels_first else mask.shape[:2]
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(sides, shape_at_short_side(sides[0], sides[1], short_side), strict=True)
    )
    return mask[..., rows, :][..., columns] if is_channels_first else mask[rows][:, columns]


def shape_at_short_side(height: int, width: int, short_side: int) -> tuple[int, int]:
    """Return an image's height and width after it is shrunk to `short_side`."""
    shorter = min(height, width)
    if shorter <= short_side:
        return height, width
    return height * short_side // shorter, width * short_side // shorter


def _is_resizable(array: Any) -> bool:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    return bool(array.size and has_image_shape and (array.dtype == np.uint8 or array.dtype.kind == "f"))


def _shrink_array(array: Any, short_side: int) -> Any:
    shape = shape_at_short_side(array.shape[0], array.shape[1], short_side)
    if shape == array.shape[:2]:
        return array
    pixels = np.atleast_3d(array)
    if array.dtype == np.uint8:
        pixels = resize(pixels, shape, "bilinear")
    else:
        floats = torch.from_numpy(pixels.astype(np.float64 if array.itemsize > 4 else np.float32))
        floats = interpolate(floats.permute(2, 0, 1)[None], shape, mode="bilinear", antialias=True)
        pixels = floats[0].permute(1, 2, 0).numpy()
    return np.ascontiguousarray(pixels, array.dtype).reshape(*shape, *array.shape[2:])


def _shrink_pil_image(image: Image.Image, short_side: int) -> Image.Image:
    """Shrink an image with Pillow, which weights colours by their alpha and never blends palette indices."""
    size = shape_at_short_side(image.height, image.width, short_side)[::-1]
    if image.mode.startswith("I;16"):  # Older versions of Pillow cannot resize these modes.
        wide = Image.fromarray(np.asarray(image).astype(np.int32)).resize(size, Image.Resampling.BILINEAR)
        return Image.fromarray(np.asarray(wide).astype(np.uint16))
    return _drop_metadata(image.resize(size, Image.Resampling.BILINEAR))


def _drop_metadata(image: Image.Image) -> Image.Image:
    image.info = {name: value for name, value in image.info.items() if name == "transparency"}
    return image
