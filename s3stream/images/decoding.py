"""Decodes image files of any format. Pillow defines the pixels, which the faster decoders must match."""

import contextlib
import io
import math
import struct
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features

from s3stream.errors import DecodeError, UsageError
from s3stream.images.jpeg import ORIENTATIONS, Pixels, UndecodedJpeg

_MODES = ("RGB", "L", "RGBA", None)
# Other JPEG libraries smooth colour differently. If Pillow was built on one, Pillow decodes everything.
_PILLOW_USES_LIBJPEG_TURBO = bool(features.check_feature("libjpeg_turbo"))
_COMMON_SUBSAMPLINGS = {"444", "422", "420", "Gray"}


@dataclass(frozen=True)
class ImageDecoder:
    """Decodes an image file's bytes to a PIL image or an array. The format is detected from the content.

    It obeys Pillow's global settings (`MAX_IMAGE_PIXELS`, `LOAD_TRUNCATED_IMAGES`) and never changes them.
    """

    mode: str | None = "RGB"
    exif_transpose: bool = False

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise UsageError(f'mode must be "RGB", "L", "RGBA" or None (as stored), not {self.mode!r}.')

    def image(self, data: bytes) -> Image.Image:
        """Decode a file to a PIL image, as ImageFolder's loader does. Raise `DecodeError` if that fails."""
        try:
            image = Image.open(io.BytesIO(data))
            image.load()
            if self.exif_transpose:
                _apply_orientation(image)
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
        """Decode a file to an HWC array, with the same pixels as `image(data)`."""
        jpeg = self.open_jpeg(data)
        pixels = jpeg.decode() if jpeg else None
        return pixels_of(self.image(data)) if pixels is None else pixels

    def open_jpeg(self, data: bytes) -> UndecodedJpeg | None:
        """Read the header of a JPEG that is to be decoded to RGB. Return None if the file needs Pillow."""
        if self.mode != "RGB" or not _PILLOW_USES_LIBJPEG_TURBO or not data.startswith(b"\xff\xd8\xff"):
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
        except Exception:  # `image` will get the same error, and report it.
            return None
        return UndecodedJpeg(data, height, width, orientation)


def pixels_of(image: Image.Image) -> Pixels:
    """Return a PIL image as a uint8 HWC array, with one channel for grey, four for RGBA, and else three."""
    image = _to_eight_bits(image)
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    return np.atleast_3d(np.array(image))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit grey image to 8 bits. Pillow's `convert` would clip it to white."""
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
    # Pillow opens some 16-bit files in its 32-bit mode, "I".
    is_widened = image.mode == "I" and (image.format in ("PNG", "PPM") or bits == (16,))
    if is_widened or image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image).clip(0) >> 8).astype(np.uint8))
    return image


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the EXIF data is damaged. That is common, and harms no pixels."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return orientation if orientation in ORIENTATIONS else 1
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def _apply_orientation(image: Image.Image) -> None:
    if _orientation(image) != 1:
        # Pillow rotates the pixels first. Then it rewrites the EXIF data, which fails on some cameras' tags.
        with contextlib.suppress(ValueError, TypeError, AttributeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
