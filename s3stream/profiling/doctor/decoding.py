"""Timing one core on the user's own images, in each of the ways to a random crop."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from s3stream.errors import DecodeError
from s3stream.images import ImageDecoder
from s3stream.images.short_side import decode_to_short_side
from s3stream.profiling.doctor.figures import Decoding
from s3stream.transforms import RandomResizedCrop

_USUAL_CROP, _CROP_FRACTION, _SECONDS = 224, 0.875, 4.0


class _Image(NamedTuple):
    width: int
    height: int
    pillow: float
    fused: float
    shrinking: float
    from_pixels: float
    pixel_bytes: int


def measure(bodies: list[bytes], crop: int | None) -> Decoding | None:
    """None if most are no images."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a worker.
    try:
        return _measure(bodies, crop)
    finally:
        torch.set_num_threads(threads)


def _measure(bodies: list[bytes], crop: int | None) -> Decoding | None:
    deadline = time.perf_counter() + _SECONDS
    sides: list[int] = []
    for body in bodies:
        if len(sides) < 5 and (not sides or time.perf_counter() < deadline - _SECONDS * 3 / 4):
            try:
                sides.append(min(ImageDecoder().image(body).size))
            except DecodeError:
                continue
    if not sides:
        return None
    crop = crop or min(_USUAL_CROP, int(median(sides)))
    short_side, images, undecodable = round(crop / _CROP_FRACTION), list[_Image](), 0
    for body in bodies:
        if images and time.perf_counter() > deadline:
            break
        try:
            images.append(_timed(body, RandomResizedCrop(crop, flip=True), short_side))
        except DecodeError:
            undecodable += 1
    if undecodable > len(images):
        return None
    _, _, pillow, fused, shrinking, from_pixels, pixel_bytes = map(
        fmean, zip(*images[1:] or images, strict=True)
    )
    usual = sorted(images, key=lambda each: each.width * each.height)[len(images) // 2]
    times = pillow, fused, shrinking + from_pixels, from_pixels
    return Decoding(usual.width, usual.height, crop, short_side, *times, pixel_bytes, undecodable)


def _timed(body: bytes, crop: RandomResizedCrop, short_side: int) -> _Image:
    decoder = ImageDecoder()
    size, pillow = _stopped(_as_torchvision_does, body, crop)
    pixels, shrinking = _stopped(decode_to_short_side, body, decoder, short_side)
    fused, from_pixels = _stopped(crop.decode_and_crop, body, decoder)[1], _stopped(crop, pixels)[1]
    return _Image(size[0], size[1], pillow, fused, shrinking, from_pixels, pixels.nbytes)


def _as_torchvision_does(body: bytes, crop: RandomResizedCrop) -> tuple[int, int]:
    """The work of its `RandomResizedCrop` and `ToTensor`. Returns the image's size."""
    image = ImageDecoder().image(body)
    top, left, height, width = crop.choose_box(image.height, image.width)
    part = image.crop((left, top, left + width, top + height)).resize(crop.size, Image.Resampling.BILINEAR)
    torch.from_numpy(np.array(part)).permute(2, 0, 1).contiguous().float().div(255)
    return image.size


def _stopped(work: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started
