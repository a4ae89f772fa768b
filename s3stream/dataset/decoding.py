"""Runs a `Decoding` on one file, and keeps the result in a cache entry."""

import dataclasses
import enum
import json
import math
import os
import pickle
import random
import struct
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile
from torch.utils.data import get_worker_info

from s3stream.cache import EntryBody
from s3stream.dataset.spec import DecodeFunction, Decoding
from s3stream.errors import DecodeError, UsageError
from s3stream.fingerprint import code_digest
from s3stream.images import ImageDecoder, serialization
from s3stream.images.orientation import read_orientation
from s3stream.images.short_side import (
    Shape,
    decode_to_short_side,
    image_shape,
    shape_of,
    shrink_image,
    shrink_partner,
)
from s3stream.reading.reader import size_in_memory
from s3stream.stats import SharedCounters

# The full height and width, the orientation, whether cut files were tolerated, the digest of the user's
# code, and the length of the warnings before it.
_NOTES = struct.Struct("<IIB?16sI")
_SMALL_CODE_BYTES = 64 << 10


class Wanted(enum.Enum):
    """The form in which the next stage can take an image. The later ones save work."""

    IMAGE = enum.auto()
    PIXELS = enum.auto()
    """An array will do, in place of a PIL image."""
    JPEG = enum.auto()
    """A JPEG that is sure to decode will do too: the crop decodes its part, or the device all of it."""
    JPEG_OR_IMAGE = enum.auto()
    """Such a JPEG or a PIL image, either of which has the file's `info`."""
    ANY_JPEG = enum.auto()
    """Also a progressive one, because the crop chooses the scale at which it is decoded."""


class Decoded(NamedTuple):
    """A decoded file."""

    value: Any
    full_shape: Shape | None
    """The height and width before `short_side` and `preprocess`, if the file is an image."""
    orientation: int = 1
    """The file's EXIF orientation. It is read only for a dataset with boxes."""
    warnings: tuple[tuple[str, str], ...] = ()
    """The topic and message of each warning, which a job that finds the result cached must get too."""

    @property
    def nbytes(self) -> int:
        return size_in_memory(self.value)


class UserCode:
    """A digest of `decoder` and `preprocess`, which follows the user's edits but not their own counters."""

    def __init__(self, decoding: Decoding) -> None:
        self._functions = decoding.decoder, decoding.preprocess
        self._sources: dict[str, bytes] = {}
        self._last_seen = code_digest(self._functions)
        self.digest = self._last_seen.text
        self._checked_in = 0
        self._next_check = 0.0

    def before_use(self) -> None:
        is_new_process = self._checked_in != os.getpid()
        if is_new_process:
            self._sources = {}  # It imports the files as they are now.
        if is_new_process or self._is_watched():
            self._checked_in = os.getpid()
            before = self._last_seen
            self._look()
            if self._last_seen != before:
                self.digest = self._last_seen.text

    def after_use(self) -> None:
        if self._is_watched():
            self._look()

    def _is_watched(self) -> bool:
        """Nobody edits a worker's copy. Functions that hold a model get at most a hundredth of the time."""
        is_due = self._last_seen.size <= _SMALL_CODE_BYTES or time.monotonic() > self._next_check
        return is_due and get_worker_info() is None

    def _look(self) -> None:
        started = time.monotonic()
        self._last_seen = code_digest(self._functions, self._sources)
        self._next_check = started + 100 * (time.monotonic() - started)


class ColumnDecoder(NamedTuple):
    """The `Decoder` of one column's files."""

    decoding: Decoding
    wanted: Wanted
    code: bytes | None
    """The digest of the user's functions, or None if results are not cached."""
    counters: SharedCounters

    def decode(self, data: bytes) -> Decoded:
        decoding = self.decoding
        if self.wanted not in (Wanted.IMAGE, Wanted.PIXELS) and (jpeg := decoding.image.open_jpeg(data)):
            if checked := jpeg.checked():
                return Decoded(checked, jpeg.shape, self._orientation(data))
            if self.wanted is Wanted.ANY_JPEG and jpeg.decode(8) is not None:
                return Decoded(jpeg, jpeg.shape)
        warnings: dict[str, str] = {}
        value, shape = self._decode_and_shrink(
            data, dataclasses.replace(decoding.image, warn=warnings.__setitem__)
        )
        if decoding.has_boxes and shape is None:
            raise UsageError(
                f"Boxes need an image or an array, and the decoder gave a {type(value).__name__}."
            )
        if decoding.preprocess is not None:
            value = self._preprocess(value)
        return self._warned(Decoded(value, shape, self._orientation(data), tuple(warnings.items())))

    def to_entry(self, decoded: Decoded) -> EntryBody | None:
        warnings = json.dumps(decoded.warnings).encode() if decoded.warnings else b""
        height, width = decoded.full_shape or (0, 0)
        is_lenient = ImageFile.LOAD_TRUNCATED_IMAGES
        notes = warnings + _NOTES.pack(
            height, width, decoded.orientation, is_lenient, self.code, len(warnings)
        )
        if self.decoding.gives_array:  # No copy is needed, because no code that gets this array writes to it.
            return EntryBody(*serialization.pack_without_copy(decoded.value), notes)
        try:
            return EntryBody(serialization.pack(decoded.value), notes)
        except serialization.NotSerializableError as kind:
            self.counters.warn_once(
                "unpackable",
                f"The cache cannot keep a {kind}, so it keeps such objects' bytes. It takes PIL images, "
                "plain arrays and tensors, numbers and text, and tuples, lists and dicts of those.",
            )
            return None

    def from_entry(self, body: bytes | memoryview) -> Decoded | None:
        end = len(body) - _NOTES.size
        height, width, orientation, was_lenient, code, length = _NOTES.unpack_from(body, end)
        # Another job may have had other settings in Pillow, under which a bad file passes for a good one.
        is_too_large = height * width > 2 * (Image.MAX_IMAGE_PIXELS or math.inf)
        if code != self.code or (was_lenient and not ImageFile.LOAD_TRUNCATED_IMAGES):
            return None
        if is_too_large and self.decoding.decoder is None:
            return None
        value = serialization.unpack(body)
        shape = (height, width) if height else None
        if not length:
            return Decoded(value, shape, orientation)
        warnings = tuple(map(tuple, json.loads(bytes(body[end - length : end]))))
        return self._warned(Decoded(value, shape, orientation, warnings))

    def _orientation(self, data: bytes) -> int:
        return read_orientation(data) if self.decoding.has_boxes and not self.decoding.decoder else 1

    def _decode_and_shrink(self, data: bytes, image: ImageDecoder) -> tuple[Any, Shape | None]:
        """Return the file's value before `preprocess`, and its shape before `short_side`."""
        decoding, short_side = self.decoding, self.decoding.short_side
        if decoding.decoder is not None:
            value = _run_decoder(decoding.decoder, data)
        elif short_side and image.mode == "RGB":
            pixels, shape = decode_to_short_side(data, image, short_side)
            return pixels if decoding.gives_array else Image.fromarray(pixels), shape
        elif self.wanted not in (Wanted.IMAGE, Wanted.JPEG_OR_IMAGE):
            value = image.pixels(data)
        else:
            value = image.image(data)
        if not short_side:
            return value, image_shape(value)
        shrink = shrink_partner if decoding.is_partner else shrink_image
        return shrink(value, short_side), shape_of(value)

    def _preprocess(self, value: Any) -> Any:
        """Call `preprocess`. Until one call has passed, check that it draws no random numbers."""
        assert self.decoding.preprocess is not None
        if self.counters.read_set("checked-preprocess"):
            return self.decoding.preprocess(value)
        before = _generator_states()
        result = self.decoding.preprocess(value)
        if _generator_states() != before:
            raise UsageError(
                "preprocess draws random numbers. It runs out of order, and a cache would repeat one draw in "
                "every epoch. Move the random part to `transform`."
            )
        self.counters.add_to_set("checked-preprocess")
        return result

    def _warned(self, decoded: Decoded) -> Decoded:
        for topic, message in decoded.warnings:
            self.counters.warn_once(topic, message)
        return decoded


def _run_decoder(decoder: DecodeFunction, data: bytes) -> Any:
    try:
        return decoder(data)
    except (MemoryError, ImportError, NameError):  # These errors say nothing about the object.
        raise
    except Exception as error:
        raise DecodeError(f"the decoder raised {type(error).__name__}: {error}") from error


def _generator_states() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
