"""The soak's images, and the digests of their pixels as Pillow decodes them."""

import io
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

SIDE, CLASSES = 64, 10


def make(count: int, digests: Path) -> dict[str, bytes]:
    """Return `count` image files by key, and save the digests of their pixels to `digests`.

    Every tenth is a PNG, and every key has characters that need quoting in a URL.
    """
    rng, objects, expected = np.random.default_rng(0), {}, []
    for number in range(count):
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((SIDE, SIDE))
        image.save(file := io.BytesIO(), "JPEG" if number % 10 else "PNG")
        objects[f"train/class {number % CLASSES}/é+%{number:08d}.jpg"] = file.getvalue()
        expected.append(digest(np.asarray(Image.open(file).convert("RGB")).transpose(2, 0, 1)))
    np.save(digests, np.array(expected, np.uint64))
    return objects


def number_of(key: str) -> int:
    return int(key[-12:-4])


def digest(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(pixels.tobytes())


def is_correct(pixels: np.ndarray, key: str, label: int, digests: np.ndarray) -> bool:
    return digest(pixels) == int(digests[number_of(key)]) and label == number_of(key) % CLASSES
