"""The images that the benchmarks run on."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from s3stream.index.building.selection import IMAGE_EXTENSIONS

CLASSES = 100


def load(folder: Path | None, most: int) -> list[bytes]:
    """The images in `folder`, or else noise with about the shape and the file size of ImageNet's photos."""
    if folder is None:
        return [_noise(np.random.default_rng(seed)) for seed in range(min(most, 125))]
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_EXTENSIONS)
    if not paths:
        raise SystemExit(f"There are no images in {folder}.")
    return [path.read_bytes() for path in paths[:most]]


def small(photos: list[bytes]) -> list[bytes]:
    """About 10 KB each."""
    return [_encoded(ImageOps.contain(_opened(each), (200, 200)), "JPEG", quality=85) for each in photos]


def huge(photos: list[bytes]) -> list[bytes]:
    """About 3 MB each, like a phone's 12 megapixels."""
    return [_encoded(each, "JPEG", quality=86) for each in _mosaics(photos, (4000, 3000))]


def two_k(photos: list[bytes]) -> list[bytes]:
    """PNGs of the size that super-resolution's training sets have."""
    return [_encoded(each, "PNG", compress_level=3) for each in _mosaics(photos, (2040, 1356))]


def lay_out(photos: list[bytes], keys: int, root: Path) -> None:
    """Class folders with `keys` files. A number after each image's end gives every file its own bytes."""
    for number in range(keys):
        path = root / f"class_{number % CLASSES:03d}" / f"{number:08d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photos[number % len(photos)] + b"%08d" % number)


def _noise(chance: np.random.Generator) -> bytes:
    size = (500, 375) if chance.random() < 0.75 else (375, 500)
    coarse = Image.fromarray(chance.integers(0, 256, (24, 24, 3), np.uint8)).resize(size)
    pixels = np.asarray(coarse) + chance.normal(0, 11, (*size[::-1], 1))
    return _encoded(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG", quality=94, subsampling=0)


def _mosaics(photos: list[bytes], size: tuple[int, int]) -> Iterator[Image.Image]:
    """Of photos side by side, since an enlarged one would be too smooth."""
    tiles = itertools.cycle([ImageOps.fit(_opened(each), (500, 375)) for each in photos])
    for _ in photos[:8]:
        mosaic = Image.new("RGB", size)
        for corner in itertools.product(range(0, size[0], 500), range(0, size[1], 375)):
            mosaic.paste(next(tiles), corner)
        yield mosaic


def _opened(photo: bytes) -> Image.Image:
    return Image.open(io.BytesIO(photo)).convert("RGB")


def _encoded(image: Image.Image, format: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
