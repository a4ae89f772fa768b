"""The soak's images, and the digests of their pixels as Pillow decodes them."""

import io
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

SIDE, CLASSES, SOURCES = 64, 10, 40
LARGE_BYTES, _DISTINCT_LARGE_FILES = 20_000_000, 3


def make(count: int, digests: Path) -> dict[str, bytes]:
    """Return `count` image files by key, and save the digests of their pixels to `digests`.

    They lie under `SOURCES` prefixes. Every tenth is a PNG, and every key needs quoting in a URL.
    """
    files = _image_files(count)
    np.save(digests, _digests_of(files))
    return {_key(f"day{number // CLASSES % SOURCES:02d}", number): file for number, file in enumerate(files)}


def make_large(count: int, digests: Path) -> dict[str, bytes]:
    """Like `make`, for images under one prefix that are padded to `LARGE_BYTES`. A few files take turns."""
    files = [file.ljust(LARGE_BYTES, b"\0") for file in _image_files(_DISTINCT_LARGE_FILES)]
    np.save(digests, np.resize(_digests_of(files), count))
    return {_key("large", number): files[number % len(files)] for number in range(count)}


def number_of(key: str) -> int:
    return int(key[-12:-4])


def digest(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(pixels.tobytes())


def is_correct(pixels: np.ndarray, key: str, label: int, digests: np.ndarray) -> bool:
    return digest(pixels) == int(digests[number_of(key)]) and label == number_of(key) % CLASSES


def _key(prefix: str, number: int) -> str:
    return f"{prefix}/class {number % CLASSES}/é+%{number:08d}.jpg"


def _image_files(count: int) -> list[bytes]:
    rng, files = np.random.default_rng(0), []
    for number in range(count):
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((SIDE, SIDE))
        image.save(file := io.BytesIO(), "JPEG" if number % 10 else "PNG")
        files.append(file.getvalue())
    return files


def _digests_of(files: list[bytes]) -> np.ndarray:
    images = (Image.open(io.BytesIO(file)).convert("RGB") for file in files)
    return np.array([digest(np.asarray(image).transpose(2, 0, 1)) for image in images], np.uint64)
