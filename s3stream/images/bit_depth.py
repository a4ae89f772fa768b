"""Maps images of more than 8 bits to 0-255. Pillow would clip them, or leave them nearly black."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from s3stream.errors import DecodeError, S3StreamWarning

ValueRange = tuple[float, float]
Warn = Callable[[str, str], None]
"""A function that takes a warning's topic and its message."""

BIT_DEPTH = "bit_depth"
"""The key in `Image.info` that keeps a grey image's depth through resizing and caching."""

_RANGE_WARNING = (
    "An image of more than 8 bits does not declare the range of its values, and comes out {}. Give the "
    "dataset that range, such as value_range=(0, 4095) for 12 bits, (0, 65535) for 16, or (0, 1) for floats."
)
_TAGS = ExifTags.Base
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_CHUNK_VALUES = 1 << 20


def warn_now(_topic: str, message: str) -> None:
    warnings.warn(message, S3StreamWarning, stacklevel=2)


class HighBitDepthHeader:
    """What the header of a file of more than 8 bits says. Make it before Pillow loads the pixels."""

    def __init__(self, image: Any, data: bytes) -> None:
        self._data, self._tiles, self._tags = data, list(image.tile), getattr(image, "tag_v2", {})
        self._maxval = _pnm_maxval(image)
        self.is_colour = not is_high_depth_grey(image)
        """Pillow keeps only the high byte of each value of a colour image."""
        if self.is_colour and self._tags and self._tiles[0][0] == "raw" and self._is_planar:
            # Pillow would read each value of an uncompressed plane as two pixels.
            order = "16L" if data.startswith(b"II") else "16B"
            image.tile = [_with_raw_mode(tile, f"{_raw_mode(tile)[0]};{order}") for tile in self._tiles]
            self._tiles = list(image.tile)

    @classmethod
    def of(cls, image: Any, data: bytes) -> "HighBitDepthHeader | None":
        """Return the description of an image that Pillow has opened, or None if it has 8 bits or fewer."""
        if image.format == "PNG":
            is_wide = data[24] == 16
        else:
            is_wide = _pnm_maxval(image) > 255 or _tiff_bits(image) == 16
        return cls(image, data) if is_wide or is_high_depth_grey(image) else None

    def record_depth(self, image: Image.Image) -> None:
        """Note a loaded grey image's depth in its `info`, unless its mode implies that depth."""
        if not self.is_colour and (bits := self._bits(image)) and (bits != 16 or image.mode == "I"):
            image.info[BIT_DEPTH] = bits

    def to_eight_bits(
        self,
        image: Image.Image,
        value_range: ValueRange | None,
        load_tiles: Callable[[list[Any]], Image.Image],
        warn: Warn,
    ) -> Image.Image:
        """Map the loaded image to 8 bits. `load_tiles` decodes the file again, with other Pillow tiles."""
        if 0 < self._maxval < 65535 and value_range is None:
            warn = _ignore  # Pillow has scaled the values by the declared maximum.
        if not self.is_colour:
            if value_range is None:
                return grey_to_eight_bits(image, warn)
            low, high = (bound * self._scale_by_pillow(image) for bound in value_range)
            return Image.fromarray(_rescale(np.asarray(image), low, high))
        declared = self._declared_bits(image)
        values = self._colour_values(image, load_tiles) if value_range or declared else None
        if values is None and value_range:
            raise DecodeError("Pillow reads only 8 of its 16 bits, which is too few to apply value_range")
        if values is not None and not value_range and declared and self._fits(values[..., :3], declared):
            value_range = 0, 2**declared - 1
        if values is None or value_range is None:
            if 0 < np.asarray(image)[..., :3].max() < 64:
                warn("value_range", _RANGE_WARNING.format("nearly black"))
            return image
        return Image.frombytes(image.mode, image.size, _rescale(values, *value_range).tobytes())

    @property
    def _is_planar(self) -> bool:
        return bool(self._tags.get(_TAGS.PlanarConfiguration) == 2)

    def _bits(self, image: Image.Image) -> int | None:
        declared = self._declared_bits(image)
        if declared and self._fits(np.asarray(image), declared):
            return declared
        return 12 if _tiff_bits(image) == 12 else _implied_bits(image)

    def _declared_bits(self, image: Image.Image) -> int | None:
        """Return the number of bits that the header says are in use. For floats from 0 to 1, it is 1."""
        if image.format == "PNG":
            bits = _png_significant_bits(self._data)
            return bits if 8 <= bits < 16 else None
        # Many writers put each image's own maximum in these tags. Only a full n-bit value states a depth.
        maximum = np.max(self._tags.get(_TAGS.SMaxSampleValue, self._tags.get(_TAGS.MaxSampleValue, 0)))
        depths = [1, *range(8, 17)] if image.mode == "F" else range(8, 17 if image.mode == "I" else 16)
        return next((bits for bits in depths if maximum == 2**bits - 1), None)

    def _fits(self, values: NDArray[Any], bits: int) -> bool:
        """Return whether the values are stored as numbers of this many bits."""
        low, high = _extremes(values)
        if low < 0 or high >= 2**bits or (values.dtype.kind == "f" and high > 2**bits - 1):
            return False
        # PNG's standard wants values stretched to 16 bits. In a dark image that leaves the low bits empty.
        return bool(self._tags) or bool((values & ((1 << 16 - bits) - 1)).max() > 1)

    def _scale_by_pillow(self, image: Image.Image) -> float:
        """Return the factor by which Pillow has multiplied a grey image's stored values."""
        if image.format == "JPEG2000":
            precision = self._data[self._data.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1
            return float(2 ** (16 - precision))
        return 65535 / self._maxval if self._maxval else 1

    def _colour_values(
        self, image: Image.Image, load_tiles: Callable[[list[Any]], Image.Image]
    ) -> NDArray[np.uint16] | None:
        """Return all 16 bits of a colour image, or None if Pillow cannot read the low bytes."""
        codec, _, offset, _ = first = self._tiles[0]
        if codec == "ppm":
            shape = image.height, image.width, 3
            return np.ndarray(shape, ">u2", self._data, offset).astype(np.uint16)
        bands, _, order = _raw_mode(first).partition(";")
        if bands == "LA":
            low = np.asarray(load_tiles([_with_raw_mode(first, "RGBA")]))[..., [1, 1, 1, 3]]
        elif order not in _OTHER_BYTE_ORDER or bands == "RGBa" or (codec == "libtiff" and self._is_planar):
            return None
        else:  # With the other byte order, the byte that Pillow keeps is the low one.
            other = _OTHER_BYTE_ORDER[order]
            tiles = [_with_raw_mode(tile, _raw_mode(tile).replace(order, other)) for tile in self._tiles]
            low = np.asarray(load_tiles(tiles))
        values = np.asarray(image).astype(np.uint16)
        values <<= 8
        values |= low
        return values


def is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def has_16_bits(image: Image.Image) -> bool:
    """Return whether a grey image holds integers of at most 16 bits."""
    return bool(_implied_bits(image)) or (image.mode == "I" and BIT_DEPTH in image.info)


def grey_to_eight_bits(image: Image.Image, warn: Warn) -> Image.Image:
    """Map a grey image of more than 8 bits by its depth, and warn if the result looks wrong."""
    values, bits = np.asarray(image), image.info.get(BIT_DEPTH)
    if bits is None and _tiff_bits(image) == 12:
        bits = 12
    if bits not in (None, 16):
        return Image.fromarray(_rescale(values, 0, 2**bits - 1))
    is_16_bit = bool(bits or _implied_bits(image))
    (low, high), white = _extremes(values), 65535 if is_16_bit else 255
    if low < 0 or high > white:
        warn("value_range", _RANGE_WARNING.format("clipped"))
    elif 0 < high < white / 4:
        warn("value_range", _RANGE_WARNING.format("nearly black"))
    if not is_16_bit:
        return image.convert("L")
    if image.mode == "F":
        return Image.fromarray(_rescale(values, 0, white))
    return Image.fromarray((values.clip(0, white) >> 8).astype(np.uint8))


def _implied_bits(image: Image.Image) -> int | None:
    # Pillow opens some 16-bit files in its 32-bit mode, "I".
    is_widened = image.mode == "I" and (image.format in ("PNG", "PPM") or _tiff_bits(image) == 16)
    return 16 if is_widened or image.mode.startswith("I;16") else None


def _rescale(values: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    """Map `low` to 0 and `high` to 255. It works in chunks, so that a large image needs no copy in floats."""
    result = np.empty(values.shape, np.uint8)
    source, target = values.reshape(-1), result.reshape(-1)
    for start in range(0, source.size, _CHUNK_VALUES):
        chunk = slice(start, start + _CHUNK_VALUES)
        clipped = np.fmin(np.fmax(source[chunk].astype(np.float64), low), high)  # NaN becomes `low`.
        target[chunk] = np.rint((clipped - low) * (255 / (high - low)))
    return result


def _extremes(values: NDArray[Any]) -> tuple[float, float]:
    """Return the smallest and the largest value, ignoring NaN."""
    return float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))


def _tiff_bits(image: Image.Image) -> int:
    return int(getattr(image, "tag_v2", {}).get(_TAGS.BitsPerSample, (0,))[0])


def _png_significant_bits(data: bytes) -> int:
    """Return the first number of a PNG's sBIT chunk, which Pillow does not read, or 0 if it has none."""
    start = 8
    while (kind := data[start + 4 : start + 8]) not in (b"sBIT", b"IDAT", b""):
        start += 12 + int.from_bytes(data[start : start + 4], "big")
    return data[start + 8] if kind == b"sBIT" else 0


def _pnm_maxval(image: Any) -> int:
    """Return the maximum in a PGM or PPM header if Pillow scales the values by it, and else 0."""
    if image.format != "PPM" or image.mode in ("1", "F") or image.tile[0][0] == "raw":
        return 0
    return int(image.tile[0][3][-1])


def _raw_mode(tile: Any) -> str:
    """Return Pillow's name for the layout of a tile's stored pixels, such as "RGB;16B"."""
    return str(tile[3] if isinstance(tile[3], str) else tile[3][0])


def _with_raw_mode(tile: Any, raw_mode: str) -> Any:
    fields = (*tile[:3], raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:]))
    return fields if type(tile) is tuple else type(tile)(*fields)  # Newer versions use a named tuple.


def _ignore(_topic: str, _message: str) -> None:
    pass
