"""The images that the benchmarks run on."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image

from s3stream.index.selection import IMAGE_EXTENSIONS

CLASSES = 100


def load(folder: Path | None, most: int) -> list[bytes]:
    """The images in `folder`, or else noise with about the shape and the file size of ImageNet's photos."""
    if folder is None:
        return [_noise(np.random.default_rng(seed)) for seed in range(min(most, 125))]
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_EXTENSIONS)
    if not paths:
        raise SystemExit(f"There are no images in {folder}.")
    return [path.read_bytes() for path in paths[:most]]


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
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=94, subsampling=0)
    return encoded.getvalue()
