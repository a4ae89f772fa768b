"""Decoded samples as bytes for the cache, and back. docs/cache-format.md describes the layout.

Not pickle: that would run whatever a file says, and its layout changes with the libraries' versions.
"""

from __future__ import annotations

import functools
import json
import math
import re
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.TiffImagePlugin import IFDRational

from s3stream.images.jpeg import Pixels

_ALIGNMENT = 64
_PIXEL_HEADER = re.compile(rb'\["array", "\|u1", \[(\d+), (\d+), 3\]\]')
_PLAIN = (type(None), bool, int, float, str)


class NotSerializable(Exception):
    """Names the part that would not come back as it is."""


def pack(value: object) -> bytes:
    blocks: list[Any] = []
    parts = [_head(_outline(value, blocks))]
    for block in blocks:
        parts += [block, bytes(-len(block) % _ALIGNMENT)]
    return b"".join(parts[:-1] if blocks else parts)


def pack_in_place(pixels: Pixels) -> tuple[bytes, memoryview]:
    """`pack(pixels)` in two parts, with no copy. Nothing may write to the array afterwards."""
    return _head_of_pixels(pixels.shape), np.ascontiguousarray(pixels).data.cast("B")


def unpack(body: bytes | memoryview) -> Any:
    """Arrays and tensors are views of `body`."""
    body = memoryview(body)
    if found := pixels_in(body):
        offset, height, width = found
        return np.ndarray((height, width, 3), np.uint8, body, offset)
    return _Unpacking(body).value()


def pixels_in(body: memoryview) -> tuple[int, int, int] | None:
    """Return the data's offset, the height and the width if `body` holds one HxWx3 uint8 array, else None.

    Only the first 64 bytes of `body` are read.
    """
    return _parse_pixel_header(body[:_ALIGNMENT].tobytes())


@functools.lru_cache(maxsize=4096)
def _parse_pixel_header(header: bytes) -> tuple[int, int, int] | None:
    match = _PIXEL_HEADER.match(header, 4)
    return (_ALIGNMENT, int(match[1]), int(match[2])) if match else None


def _head(outline: object) -> bytes:
    text = json.dumps(outline).encode()
    return len(text).to_bytes(4, "little") + text + bytes(-(4 + len(text)) % _ALIGNMENT)


@functools.lru_cache(maxsize=1024)
def _head_of_pixels(shape: tuple[int, ...]) -> bytes:
    return _head(["array", np.dtype(np.uint8).str, shape])


def _outline(value: Any, blocks: list[Any]) -> Any:
    """Exact types only, since a subclass would come back as its base."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (tuple, list):
        return [kind.__name__, *(_outline(each, blocks) for each in value)]
    if kind is dict:
        return ["dict", *(_outline(each, blocks) for pair in value.items() for each in pair)]
    if kind is bytes:
        blocks.append(value)
        return ["bytes", len(value)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        blocks.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape]
    if kind is torch.Tensor and _is_ordinary(value):
        flat = torch.empty(value.numel(), dtype=value.dtype)
        flat.view(value.shape).copy_(value)
        blocks.append(flat.view(torch.uint8).numpy().data)
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if isinstance(value, Image.Image) and not getattr(
        value, "is_animated", False
    ):  # Any with several frames.
        palette = value.palette and (value.palette.mode, bytes(value.getpalette(value.palette.mode) or ()))
        fields = (value.mode, value.size, value.tobytes(), palette, value.info, value.format)
        return ["image", *(_outline(each, blocks) for each in fields)]
    if kind is IFDRational:  # Pillow keeps resolutions so.
        return ["rational", _outline(value.numerator, blocks), _outline(value.denominator, blocks)]
    raise NotSerializable(f"{kind.__module__}.{kind.__qualname__}")


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu and tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    )


class _Unpacking:
    def __init__(self, body: memoryview) -> None:
        self._body, self._at = body, 0
        self._outline = json.loads(bytes(self._block(4 + int.from_bytes(body[:4], "little"))[4:]))

    def value(self) -> Any:
        return self._build(self._outline)

    def _block(self, size: int) -> memoryview:
        start, self._at = self._at, self._at + size + -size % _ALIGNMENT
        return self._body[start : start + size]

    def _array(self, dtype: np.dtype[Any], shape: list[int]) -> Any:
        return np.ndarray(shape, dtype, self._block(dtype.itemsize * math.prod(shape)))

    def _build(self, outline: Any) -> Any:
        match outline:
            case ["array", dtype, shape]:
                return self._array(np.dtype(dtype), shape)
            case ["scalar", dtype, shape]:
                return self._array(np.dtype(dtype), shape)[()]
            case ["tensor", name, shape]:
                dtype = getattr(torch, name)
                raw = self._array(np.dtype(np.uint8), [dtype.itemsize * math.prod(shape)])
                return (
                    torch.from_numpy(raw).view(dtype).view(shape)
                    if raw.size
                    else torch.empty(shape, dtype=dtype)
                )
            case ["bytes", size]:
                return bytes(self._block(size))
            case [kind, *parts]:
                return _MAKERS[kind]([self._build(part) for part in parts])
        return outline


def _image(fields: list[Any]) -> Image.Image:
    mode, size, data, palette, info, format = fields
    image = Image.frombytes(mode, size, data)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info, image.format = info, format
    return image


_MAKERS: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "rational": lambda parts: IFDRational(*parts),
    "image": _image,
}
