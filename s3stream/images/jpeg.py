"""Everyday JPEGs through simplejpeg: whole, at a smaller scale, or only as far down as needed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height, width, channels. May be a view with any strides."""

_BASELINE_FRAME, _START_OF_SCAN, _END_OF_IMAGE = 0xC0, 0xDA, b"\xff\xd9"
_SKIPPED = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # Tables, restart interval, comment, metadata.
_METADATA = {0xFE, *range(0xE1, 0xEE), 0xEF}  # JFIF's and Adobe's segments say what the colours are.
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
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

    def decode_region(self, top: int, left: int, height: int, width: int) -> Pixels | None:
        """Return `decode()[top : top + height, left : left + width]`, decoding as little as possible."""
        pixels = self.decode_top(top + height)
        return None if pixels is None else pixels[top : top + height, left : left + width]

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

    def strip_metadata(self) -> StrippedJpeg | None:
        """For another decoder. None unless it is one whole baseline scan, with tables that libjpeg accepts.

        libjpeg has only warnings for such a file, so Pillow would not refuse it either.
        """
        data, segments = self.data, _segments(self.data)
        end = _MARKER_IN_SCAN.search(data, segments[-1].end) if segments else None
        if end is None or end[0] != _END_OF_IMAGE:
            return None
        head = data[:2] + b"".join(
            data[each.start : each.end] for each in segments if each.marker not in _METADATA
        )
        scan = memoryview(data)[segments[-1].end : end.end()]
        trial = (
            self._replace(data=head + _END_OF_IMAGE, orientation=1).decode_top(1)
            if self.stored_height > 3
            else None
        )
        return None if trial is None else StrippedJpeg((head, scan), self)


class StrippedJpeg(NamedTuple):
    parts: tuple[bytes, memoryview]
    """The file without its metadata, and so with no orientation."""
    whole: Jpeg


class _Segment(NamedTuple):
    marker: int
    start: int
    end: int


def largest_reduction(spare: float) -> int:
    """By which the decoder can reduce an image that is `spare` times as large as it needs to be."""
    return max(each for each in (1, 2, 4, 8) if each == 1 or each <= spare)


def _segments(data: bytes) -> list[_Segment]:
    """Up to the scan's header. Empty unless the file is one plain baseline scan."""
    at, frame, segments = 2, None, []
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        segments.append(_Segment(marker, at, end))
        if marker == _BASELINE_FRAME:
            frame = at
        elif marker == _START_OF_SCAN and frame is not None:
            is_only_scan = data[at + 4] == data[frame + 9] and data[end - 3 : end] == _WHOLE_SPECTRUM
            return segments if is_only_scan else []
        elif marker not in _SKIPPED:
            break
        at = end
    return []


def _height_offset(data: bytes) -> int | None:
    """Where the height is written, if the file is one plain baseline scan that was not cut short."""
    segments = _segments(data)
    if segments and data.rfind(_END_OF_IMAGE, segments[-1].end) > 0:
        return next(each.start + 5 for each in segments if each.marker == _BASELINE_FRAME)
    return None
