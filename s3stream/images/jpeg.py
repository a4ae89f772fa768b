"""Everyday JPEGs through simplejpeg: whole, at a smaller scale, or only as far down as needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height, width, channels. May be a view with any strides."""

_BASELINE_FRAME, _START_OF_SCAN, _END_OF_IMAGE = 0xC0, 0xDA, b"\xff\xd9"
_SKIPPED = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # Tables, restart interval, comment, metadata.
_WHOLE_SPECTRUM = b"\x00\x3f\x00"
UPRIGHT: dict[int, Callable[[Pixels], Pixels]] = {
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[:, ::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[::-1],
}
_SIDEWAYS = (5, 6, 7, 8)


class Jpeg(NamedTuple):
    """A JPEG of which only the header has been read."""

    data: bytes
    stored_height: int
    stored_width: int
    orientation: int

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width once upright."""
        shape = self.stored_height, self.stored_width
        return shape[::-1] if self.orientation in _SIDEWAYS else shape

    def decode(self, shrink: int = 1) -> Pixels | None:
        """At 1/`shrink` (1, 2, 4 or 8) of the size, rounded up. None if anything is amiss: Pillow decides."""
        height, width = -(-self.stored_height // shrink), -(-self.stored_width // shrink)
        smaller = {"min_height": height, "min_width": width} if shrink > 1 else {}
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, "RGB", **smaller)
        except ValueError:
            return None
        return UPRIGHT[self.orientation](pixels) if self.orientation in UPRIGHT else pixels

    def decode_top(self, rows: int) -> Pixels | None:
        """At least the first `rows` rows of `decode()`. The decoder gets a copy that claims no more."""
        rows += 2  # Colour is smoothed with that of the rows below.
        at = _height_offset(self.data) if rows < self.stored_height and self.orientation == 1 else None
        if at is None:
            return self.decode()
        shorter = bytearray(self.data)
        shorter[at : at + 2] = rows.to_bytes(2, "big")
        try:
            # The rest of the scan is now surplus, which is a warning. Pillow passes over warnings too.
            pixels: Pixels = simplejpeg.decode_jpeg(shorter, "RGB", strict=False)
        except ValueError:
            return None
        return pixels


def _height_offset(data: bytes) -> int | None:
    """Where the height is written, if the file is one plain baseline scan that was not cut short."""
    at, frame = 2, None
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker == _BASELINE_FRAME:
            frame = at
        elif marker == _START_OF_SCAN and frame is not None:
            is_only_scan = data[at + 4] == data[frame + 9] and data[end - 3 : end] == _WHOLE_SPECTRUM
            return frame + 5 if is_only_scan and data.rfind(_END_OF_IMAGE, end) > 0 else None
        elif marker not in _SKIPPED:
            break
        at = end
    return None
