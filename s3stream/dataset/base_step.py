"""A sample is `transform(base(bytes))`. This is `base`: all that is the same in every epoch."""

from __future__ import annotations

import io
import json
import pickle
import random
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import PIL
import simplejpeg
import torch
from PIL import Image

from s3stream.cache import Cache, EntryBody, PixelForm
from s3stream.errors import DecodeError, UsageError
from s3stream.images import ImageDecoder, pixels_of, serialization
from s3stream.images.short_side import decode_to_short_side, shrink_image, shrink_mask
from s3stream.index.building.selection import IMAGE_EXTENSIONS
from s3stream.reader import Decoding, Packing
from s3stream.stats import SharedCounters
from s3stream.transforms.crops import fusable

# Raise this whenever the same settings come to give other pixels, or `packing` another layout.
_REVISION = 1


class BaseStep:
    def __init__(
        self,
        images: ImageDecoder,
        decoder: Callable[[bytes], Any] | None,
        short_side: int | None,
        preprocess: Callable[[Any], Any] | None,
        preprocess_key: str | None,
        counters: SharedCounters,
        is_partner: bool = False,
    ) -> None:
        if decoder is not None and images != ImageDecoder():
            raise UsageError(
                "mode and exif_transpose shape our own decoding, which decoder replaces. Drop them."
            )
        if short_side is not None and (
            not isinstance(short_side, Integral) or short_side is True or short_side < 1
        ):
            raise UsageError(f"short_side must be a whole number of pixels from 1 up, not {short_side!r}.")
        if preprocess_key is not None and not (isinstance(preprocess_key, str) and preprocess_key):
            raise UsageError(f'preprocess_key must be a name, such as "gray-v1", not {preprocess_key!r}.')
        if preprocess_key is not None and preprocess is None and decoder is None:
            raise UsageError("preprocess_key names a `preprocess` or a `decoder`, and there is neither.")
        self._images, self._decoder, self._preprocess, self._key = images, decoder, preprocess, preprocess_key
        self.short_side = short_side and int(short_side)
        self._counters, self._is_partner = counters, is_partner
        self._is_watched = False
        # Our crops take an array, which is also the quickest to shrink and to cache.
        self._gives_array = bool(short_side) and self.gives_plain_rgb

    def __call__(self, data: bytes) -> Any:
        if self._decoder is None and self.short_side and self._images.mode == "RGB":
            value = decode_to_short_side(data, self._images, self.short_side)
            if self._gives_array:
                return value
            value = Image.fromarray(value)
        else:
            value = self._images.image(data) if self._decoder is None else _decode(self._decoder, data)
            if self.short_side:
                value = (shrink_mask if self._is_partner else shrink_image)(value, self.short_side)
        return value if self._preprocess is None else self._run(self._preprocess, value)

    def for_partners(self, key: str) -> BaseStep:
        """For those named like `key`. They stay as they are stored, since their values may be classes."""
        decoder = None if key.lower().endswith(IMAGE_EXTENSIONS) else self._decoder
        name = self._key if decoder else None
        if decoder is None and key.lower().endswith(".npy"):
            decoder, name = _array_in, "npy"
        images = ImageDecoder() if decoder else ImageDecoder(None, self._images.exif_transpose)
        return BaseStep(images, decoder, self.short_side, None, name, self._counters, is_partner=True)

    def then(
        self, transform: Callable[[Any], Any] | None, keeps_pixels: bool
    ) -> tuple[Decoding, Callable[[Any], Any] | None]:
        """The quickest way to `transform(base(bytes))`: what the reader does, and what is left to do."""
        crop = fusable(transform)
        if keeps_pixels and crop and crop.reduced_decode:
            raise _reduced_decode_error()
        if crop and self._only_decodes and not keeps_pixels:
            # A reduced scale depends on a random draw, so then nothing can be decoded ahead.
            ahead = None if crop.reduced_decode else self._images.pixels
            return Decoding(ahead, crop, shortcut=partial(crop.decode_and_crop, decoder=self._images)), None
        finish = Image.fromarray if self._gives_array and not crop else None
        return Decoding(self, finish, packing=self.packing if keeps_pixels else None), transform

    def for_a_device(self, sends_jpegs: bool, keeps_pixels: bool) -> Decoding:
        """Gives RGB pixels at `short_side`, or a JPEG of which the device can make them."""
        if keeps_pixels:  # Without `short_side`, those are a PIL image's.
            return Decoding(self, None if self._gives_array else pixels_of, packing=self.packing)
        return Decoding(self._jpeg_or_rgb if sends_jpegs else self._rgb)

    @property
    def gives_plain_rgb(self) -> bool:
        return self._images.mode == "RGB" and self._decoder is None and self._preprocess is None

    def _rgb(self, data: bytes) -> Any:
        return self(data) if self.short_side else self._images.pixels(data)

    def _jpeg_or_rgb(self, data: bytes) -> Any:
        jpeg = self._images.open_jpeg(data)
        return (jpeg and jpeg.strip_metadata()) or self._rgb(data)

    @property
    def packing(self) -> Packing:
        return Packing(self._pack, serialization.unpack)

    def pixel_form(self, cache: Cache, transform: object) -> PixelForm | None:
        """None where the cache is to hold bytes alone."""
        crop, insists = fusable(transform), cache.store == "pixels"
        if cache.store == "bytes":
            return None
        if self._key is None and (self._preprocess or (insists and self._decoder)):
            raise UsageError(
                f"To cache what your {'preprocess' if self._preprocess else 'decoder'} returns, name it with "
                'preprocess_key="...", and change the name with the code. Or pass Cache(store="bytes").'
            )
        if crop and crop.reduced_decode:
            if insists:
                raise _reduced_decode_error()
            return None
        # Full-size pixels are several times the bytes, so a disk may read them slower than we decode.
        if not insists and not (self._key or (self.short_side and not self._decoder)):
            return None
        settings: dict[str, object] = {"short_side": self.short_side, "preprocess_key": self._key}
        if self._decoder is None:
            settings |= {"mode": self._images.mode, "exif_transpose": self._images.exif_transpose}
        else:
            settings["decoder"] = _name_of(self._decoder)
        if self._is_partner:
            settings["partner"] = True
        libraries = [PIL.__version__, simplejpeg.__version__] if self._decoder is None else []
        libraries += [PIL.__version__, torch.__version__.partition("+")[0]] if self.short_side else []
        recipe = json.dumps([_REVISION, settings, bool(self._preprocess), libraries], sort_keys=True)
        described = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
        channels = 1 if self._is_partner else len(self._images.mode or "RGB")
        typical = 0 if self._key or not self.short_side else self.short_side**2 * 4 // 3 * channels + 256
        return PixelForm(recipe, f"pixels ({described})", typical)

    def describe(self) -> list[str]:
        if self._decoder:
            lines = [f"decoder: {self._decoder!r}"]
        else:
            lines = [f"mode: {self._images.mode}" + ", upright by EXIF" * self._images.exif_transpose]
        lines += [f"short_side: {self.short_side}"] if self.short_side else []
        lines += [f"preprocess: {self._preprocess!r}"] if self._preprocess else []
        return lines + ([f"preprocess_key: {self._key!r}"] if self._key else [])

    def fuses_with(self, transform: object) -> bool:
        return fusable(transform) is not None and self._decoder is None and self._preprocess is None

    @property
    def remedy(self) -> str:
        return "Mend the decoder or the object" if self._decoder else "Mend it (or pass a `decoder`)"

    @property
    def _only_decodes(self) -> bool:
        return self._decoder is None and self._preprocess is None and not self.short_side

    def _run(self, preprocess: Callable[[Any], Any], value: Any) -> Any:
        if self._is_watched:
            return preprocess(value)
        self._is_watched, before = True, _generators()
        result = preprocess(value)
        if _generators() != before:
            self._counters.warn_once(
                "random",
                "preprocess seems to draw random numbers. It runs out of order, and a cache would repeat one "
                "draw in every epoch. Move the random part to `transform`.",
            )
        return result

    def _pack(self, value: Any) -> EntryBody | None:
        if self._gives_array:  # Only our crops and Pillow's `fromarray` see it, and both copy.
            return EntryBody(*serialization.pack_in_place(value))
        try:
            return EntryBody(serialization.pack(value))
        except serialization.NotSerializable as kind:
            self._counters.warn_once(
                "unpackable",
                f"The cache cannot keep a {kind}, so it keeps such objects' bytes. It takes PIL images, "
                "plain arrays and tensors, numbers and text, and tuples, lists and dicts of those.",
            )
            return None


def _decode(decoder: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decoder(data)
    except (MemoryError, ImportError, NameError):  # These say nothing about the object.
        raise
    except Exception as error:
        raise DecodeError(f"the decoder raised {type(error).__name__}: {error}") from error


def _array_in(data: bytes) -> Any:
    return np.load(io.BytesIO(data))


def _name_of(function: object) -> str:
    """Without its module, which is `__main__` in one script and imported in the next."""
    return getattr(function, "__qualname__", type(function).__qualname__)


def _generators() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _reduced_decode_error() -> UsageError:
    return UsageError(
        "reduced_decode=True decodes anew for each crop, so the cache cannot keep pixels. Drop it "
        '(short_side decodes at a reduced scale too), or pass Cache(store="bytes").'
    )
