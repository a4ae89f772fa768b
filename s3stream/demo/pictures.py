"""The demo's images, as pairs of key and bytes."""

from __future__ import annotations

import io
import os
import random
from pathlib import Path

from PIL import Image, ImageDraw

from s3stream.errors import UsageError, printable
from s3stream.index.building.selection import IMAGE_EXTENSIONS

# What moto can take in and serve a few times over within the demo's minute.
_MOST_FILES, _MOST_BYTES = 384, 60_000_000
_SHAPES = {
    "circle": (220, 60, 50),
    "square": (50, 170, 80),
    "triangle": (60, 90, 220),
    "wedge": (230, 200, 50),
}


def generated() -> dict[str, bytes]:
    """A coloured shape on a speckled background, of one class in four."""
    chance = random.Random(0)
    pictures = {}
    for number in range(_MOST_FILES):
        shape, colour = list(_SHAPES.items())[number % len(_SHAPES)]
        image = Image.frombytes("RGB", (16, 12), chance.randbytes(16 * 12 * 3)).resize((256, 192))
        x, y, radius = chance.randint(100, 156), chance.randint(80, 112), chance.randint(55, 80)
        bounds, draw = (x - radius, y - radius, x + radius, y + radius), ImageDraw.Draw(image)
        if shape in ("circle", "wedge"):
            draw.pieslice(bounds, 0, 360 if shape == "circle" else 270, fill=colour)
        else:
            draw.regular_polygon((x, y, radius), 4 if shape == "square" else 3, number, fill=colour)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=90)
        pictures[f"{shape}/{number:04d}.jpg"] = encoded.getvalue()
    return pictures


def from_folder(folder: Path) -> tuple[dict[str, bytes], int]:
    """A random part of a large folder, and how many images it has in all."""
    paths = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.lower().endswith(IMAGE_EXTENSIONS)
    )
    pictures, room = {}, _MOST_BYTES
    for path in random.Random(0).sample(paths, min(len(paths), _MOST_FILES)):
        try:
            if 0 < (size := path.stat().st_size) <= room:
                key = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace")
                pictures[key] = path.read_bytes()
                room -= size
        except OSError as error:
            raise UsageError(
                f"Cannot read {printable(str(path))}: {error.strerror}. Mend or remove it."
            ) from None
    if not pictures:
        raise UsageError(
            f"There are no images of up to 60 MB in {printable(str(folder))}. "
            f"Give a folder with {', '.join(IMAGE_EXTENSIONS)} files, or none for generated ones."
        )
    return pictures, len(paths)
