"""Decodes one region of a JPEG with libturbojpeg 3, where that optional library is installed.

The library is called through ctypes, because no Python package exposes its partial decoding.
"""

import contextlib
import ctypes
import functools
import logging
import os
import sys
from ctypes import c_int, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

from s3stream.errors import printable

log = logging.getLogger("s3stream")

INSTALL_HINT = (
    "Install libturbojpeg 3 or later, for example with `conda install -c conda-forge libjpeg-turbo`. "
    "If it is in an unusual folder, set S3STREAM_TURBOJPEG to the path of the file libturbojpeg.so.0."
)

_FILE_NAMES = {"darwin": "libturbojpeg.0.dylib", "win32": "turbojpeg.dll"}
_TJINIT_DECOMPRESS, _TJPF_RGB = 1, 0
_BLOCK_WIDTH = 16  # The library can start only at the left edge of a block, and blocks are 8 or 16 px wide.
_MARGIN = 4  # Colours are smoothed between columns, so those at the edges of a partial decode are wrong.


class _TurboJpegRegion(ctypes.Structure):
    """The `tjregion` structure of libturbojpeg."""

    _fields_ = [("x", c_int), ("y", c_int), ("w", c_int), ("h", c_int)]


def is_available() -> bool:
    """Return whether libturbojpeg 3 is installed, and not switched off with `S3STREAM_TURBOJPEG=0`."""
    return _load_library(os.environ.get("S3STREAM_TURBOJPEG")) is not None


def decode_region(
    data: bytes, image_width: int, top: int, left: int, height: int, width: int
) -> NDArray[np.uint8] | None:
    """Decode a region of a baseline JPEG to RGB. Return None if libturbojpeg is missing, fails or warns."""
    library = _load_library(os.environ.get("S3STREAM_TURBOJPEG"))
    start = max(left - _MARGIN, 0) // _BLOCK_WIDTH * _BLOCK_WIDTH
    stop = min(left + width + _MARGIN, image_width)
    if library is None or height <= 0 or stop <= start:  # The library reads a size of 0 as "all the rest".
        return None
    pixels, data = np.empty((height, stop - start, 3), np.uint8), bytes(data)
    # A new handle is cheap. It is safe with threads and forks, and keeps no tables from an earlier file.
    handle = library.tj3Init(_TJINIT_DECOMPRESS)
    try:
        has_failed = (
            library.tj3DecompressHeader(handle, data, len(data))
            or library.tj3SetCroppingRegion(handle, _TurboJpegRegion(start, top, stop - start, height))
            or library.tj3Decompress8(handle, data, len(data), pixels.ctypes.data, 0, _TJPF_RGB)
        )
    finally:
        library.tj3Destroy(handle)
    return None if has_failed else pixels[:, left - start : left - start + width]


@functools.cache
def _load_library(setting: str | None) -> ctypes.CDLL | None:
    if setting == "0":
        return None
    for path in [setting] if setting else _usual_paths():
        with contextlib.suppress(OSError, AttributeError):  # Version 2 lacks these functions.
            library = ctypes.CDLL(path)
            library.tj3Init.restype = c_void_p
            library.tj3DecompressHeader.argtypes = [c_void_p, c_void_p, c_size_t]
            library.tj3SetCroppingRegion.argtypes = [c_void_p, _TurboJpegRegion]
            library.tj3Decompress8.argtypes = [c_void_p, c_void_p, c_size_t, c_void_p, c_int, c_int]
            library.tj3Destroy.argtypes = [c_void_p]
            log.info("Crops are decoded with %s.", printable(path))
            return library
    if setting:
        message = "S3STREAM_TURBOJPEG is %s, which is not a file of libturbojpeg 3, so it is ignored."
        log.warning(message, printable(setting))
    return None


def _usual_paths() -> list[str]:
    """Return the paths where libturbojpeg may be. It avoids `find_library`, which starts subprocesses."""
    name = _FILE_NAMES.get(sys.platform, "libturbojpeg.so.0")
    subfolder = "Library/bin" if sys.platform == "win32" else "lib"
    prefixes = [sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX"), "/opt/homebrew"]
    in_prefixes = [os.path.join(prefix, subfolder, name) for prefix in prefixes if prefix]
    # A bare name is looked up in the system's folders. libjpeg-turbo's own packages use the last path.
    return [*in_prefixes, name, f"/opt/libjpeg-turbo/lib64/{name}"]
