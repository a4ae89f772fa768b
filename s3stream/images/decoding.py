"""Decoding, chosen by content. Pillow defines the result; simplejpeg is a quicker way to the same pixels."""

from __future__ import annotations

import contextlib
import io
import math
import struct
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features

from s3stream.errors import DecodeError, UsageError
from s3stream.images.jpeg import UPRIGHT, Jpeg, Pixels

_MODES = ("RGB", "L", "RGBA", None)
# Other JPEG libraries smooth colour differently. Where Pillow has one, it decodes everything.
_SAME_JPEG_LIBRARY = bool(features.check_feature("libjpeg_turbo"))
_COMMON_SUBSAMPLINGS = {"444", "422", "420", "Gray"}


@dataclass(frozen=True)
class ImageDecoder:
    """Pillow's globals (`MAX_IMAGE_PIXELS`, `LOAD_TRUNCATED_IMAGES`) are obeyed and never set."""

    mode: str | None = "RGB"
    exif_transpose: bool = False

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise UsageError(f'mode must be "RGB", "L", "RGBA" or None (as stored), not {self.mode!r}.')

    def image(self, data: bytes) -> Image.Image:
        """What ImageFolder's loader gives."""
        try:
            image = Image.open(io.BytesIO(data))
            image.load()
            if self.exif_transpose:
                _turn_upright(image)
            if self.mode is None or (image.format == "JPEG" and image.mode == self.mode):
                return image  # `convert` would only copy it.
            return _to_eight_bits(image).convert(self.mode)
        except MemoryError:
            raise
        except UnidentifiedImageError:
            raise DecodeError(
                f"it is in no image format that Pillow knows; it begins {data[:12]!r}"
            ) from None
        except Exception as error:  # Pillow's readers report damage with many kinds of error.
            raise DecodeError(str(error).rstrip(".") or type(error).__name__) from error

    def pixels(self, data: bytes) -> Pixels:
        """The pixels of `image(data)`."""
        jpeg = self.open_jpeg(data)
        pixels = jpeg.decode() if jpeg else None
        return pixels_of(self.image(data)) if pixels is None else pixels

    def open_jpeg(self, data: bytes) -> Jpeg | None:
        """None for whatever is not an everyday JPEG on its way to RGB."""
        if self.mode != "RGB" or not _SAME_JPEG_LIBRARY or not data.startswith(b"\xff\xd8\xff"):
            return None
        try:
            height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
        except (ValueError, KeyError):
            return None
        if colours not in ("YCbCr", "Gray") or subsampling not in _COMMON_SUBSAMPLINGS:
            return None
        if height * width > (Image.MAX_IMAGE_PIXELS or math.inf):
            return None
        try:
            orientation = _orientation(Image.open(io.BytesIO(data))) if self.exif_transpose else 1
        except Exception:  # `image` will meet the same fault, and report it.
            return None
        return Jpeg(data, height, width, orientation)


def pixels_of(image: Image.Image) -> Pixels:
    """Grey gives one channel, RGBA four, and everything else three."""
    image = _to_eight_bits(image)
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    return np.atleast_3d(np.array(image))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's `convert` clips 16-bit grey to white. It holds some of it in its 32-bit mode, "I"."""
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
    if image.mode.startswith("I;16") or (
        image.mode == "I" and (image.format in ("PNG", "PPM") or bits == (16,))
    ):
        return Image.fromarray((np.asarray(image).clip(0) >> 8).astype(np.uint8))
    return image


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF data is common, and no reason to refuse good pixels."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return orientation if orientation in UPRIGHT else 1
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def _turn_upright(image: Image.Image) -> None:
    if _orientation(image) != 1:
        # It turns the pixels first, then rewrites the EXIF data, which fails on some cameras' tags.
        with contextlib.suppress(ValueError, TypeError, AttributeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
