"""The picture that `preview` returns: a grid of samples with their targets."""

import colorsys
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from s3stream.errors import UsageError

MAX_SAMPLES = 1024
_SIDE, _GAP, _LINE = 160, 6, 14
_COLOURS = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 255) for number in range(1, 256))], np.uint8
)


def contact_sheet(samples: Iterable[tuple[Any, Any]], classes: Sequence[str]) -> Image.Image:
    """Draw the samples in a grid. Labels are shown by their names in `classes`, and masks beside images."""
    cells = [_cell(image, target, classes) for image, target in samples]
    width, height = max(cell.width for cell in cells) + _GAP, cells[0].height + _GAP
    columns = min(len(cells), math.ceil(math.sqrt(len(cells) * height / width)))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(cells) // columns) * height + _GAP), "white")
    for number, cell in enumerate(cells):
        sheet.paste(cell, (number % columns * width + _GAP, number // columns * height + _GAP))
    return sheet


def _cell(image: Any, target: Any, classes: Sequence[str]) -> Image.Image:
    pictures = [_thumbnail(array, is_mask=False) for array in _pictures(image)]
    if not pictures:
        raise UsageError(
            f"preview draws images, arrays and tensors, and a sample is a {type(image).__name__}."
        )
    pictures += [_thumbnail(array, is_mask=True) for array in _pictures(target)]
    cell = Image.new("RGB", (len(pictures) * _SIDE, _SIDE + _LINE), "white")
    for number, picture in enumerate(pictures):
        cell.paste(picture, (number * _SIDE + (_SIDE - picture.width) // 2, (_SIDE - picture.height) // 2))
    # Pillow's own font has only ASCII, so other characters are written as escapes.
    text = _caption(target, classes)[:200].encode("unicode_escape").decode()
    ImageDraw.Draw(cell).text((0, _SIDE + 1), text, fill="black")
    return cell


def _pictures(value: Any) -> Iterator[NDArray[Any]]:
    """Yield every image nested in `value`, as an array of shape (height, width, channels)."""
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _pictures(part)
        return
    if isinstance(value, Image.Image):
        value = np.asarray(value if len(value.getbands()) == 1 else value.convert("RGB"))
    elif isinstance(value, torch.Tensor) and value.ndim in (2, 3):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        value = value.transpose(1, 2, 0) if value.ndim == 3 else value
    if isinstance(value, np.ndarray) and value.ndim in (2, 3) and value.size and value.dtype.kind in "biuf":
        yield np.atleast_3d(value)


def _thumbnail(array: NDArray[Any], is_mask: bool) -> Image.Image:
    array = array[..., :3] if array.shape[2] >= 3 else array[..., :1]
    # A grey photo has more values than any mask has classes.
    if is_mask and array.shape[2] == 1 and array.dtype.kind != "f" and len(np.unique(array)) <= 64:
        array = _COLOURS[array[..., 0].astype(np.int64) % len(_COLOURS)]
    elif array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = min(array.min(), 0), max(array.max(), 1)
        array = ((array - low) * (255 / (high - low))).round().astype(np.uint8)
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(array, (*array.shape[:2], 3))))
    scale = _SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(
        size, Image.Resampling.NEAREST if is_mask or scale > 1 else Image.Resampling.BILINEAR
    )


def _caption(target: Any, classes: Sequence[str]) -> str:
    if target is None or (next(_pictures(target), None) is not None and not isinstance(target, tuple | list)):
        return ""
    if isinstance(target, tuple | list):
        return ", ".join(filter(None, (_caption(part, ()) for part in target)))
    if classes and isinstance(target, torch.Tensor) and target.shape == (len(classes),):
        return ", ".join(classes[label] for label in target.nonzero()[:, 0].tolist())
    if isinstance(target, int) and 0 <= target < len(classes) and classes[target] != str(target):
        return f"{target}: {classes[target]}"
    return str(target.tolist() if hasattr(target, "tolist") else target)
