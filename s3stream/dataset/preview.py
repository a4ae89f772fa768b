"""The picture that `preview` returns: a grid of samples with their targets."""

import colorsys
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from s3stream.dataset.reader import SampleReader
from s3stream.errors import BadSampleError, UsageError
from s3stream.index import schema

MAX_SAMPLES = 1024
_SIDE, _GAP, _LINE = 160, 6, 14
_SIDE_WITH_BOXES, _LETTER_WIDTH, _MAX_LINES = 320, 6, 4
_COLOURS = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 255) for number in range(1, 256))], np.uint8
)


def contact_sheet(samples: Iterable[tuple[Any, Any]], classes: Sequence[str]) -> Image.Image:
    """Draw the samples in a grid, with boxes on images and masks beside them. `classes` names the labels."""
    cells = [_cell(image, target, classes) for image, target in samples]
    if not cells:
        raise BadSampleError('on_error="skip" left out each sample that preview picked. See bad_keys().')
    width, height = max(cell.width for cell in cells) + _GAP, max(cell.height for cell in cells) + _GAP
    columns = min(len(cells), math.ceil(math.sqrt(len(cells) * height / width)))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(cells) // columns) * height + _GAP), "white")
    for number, cell in enumerate(cells):
        sheet.paste(cell, (number % columns * width + _GAP, number // columns * height + _GAP))
    return sheet


def class_names(dataset: Any, reader: SampleReader) -> Sequence[str]:
    """Return `dataset.classes`, without building that list if only the index defines it. It can be huge."""
    owners = [kind for kind in type(dataset).__mro__ if "classes" in vars(kind)]
    is_from_index = "classes" not in vars(dataset) and len(owners) == 1
    return schema.class_names(reader.index.table) if is_from_index else dataset.classes


def label_names(dataset: Any, reader: SampleReader) -> Sequence[str]:
    """Return the names of the whole numbers among a dataset's targets, if they are its labels."""
    are_labels = reader.targets.names == ["label"] and dataset.target_transform is None
    return class_names(dataset, reader) if are_labels or reader.objects else ()


def _cell(image: Any, target: Any, classes: Sequence[str]) -> Image.Image:
    objects = next(filter(_is_objects, target if isinstance(target, tuple | list) else [target]), None)
    side = _SIDE if objects is None else _SIDE_WITH_BOXES
    arrays = list(_pictures(image))
    if not arrays:
        raise UsageError(
            f"preview draws images, arrays and tensors, and a sample is a {type(image).__name__}."
        )
    pictures = [_thumbnail(array, side, is_mask=False) for array in arrays]
    if objects is not None:
        scale = side / max(arrays[0].shape[:2])
        _draw_boxes(pictures[0], objects, scale, classes)
        _draw_keypoints(pictures[0], objects, scale)
    pictures += [_thumbnail(array, side, is_mask=True) for array in _pictures(target)]
    width = len(pictures) * side
    lines = textwrap.wrap(_as_ascii(_caption(target, classes)), width // _LETTER_WIDTH, max_lines=_MAX_LINES)
    cell = Image.new("RGB", (width, side + _LINE * max(len(lines), 1)), "white")
    for number, picture in enumerate(pictures):
        cell.paste(picture, (number * side + (side - picture.width) // 2, (side - picture.height) // 2))
    for number, line in enumerate(lines):
        ImageDraw.Draw(cell).text((0, side + 1 + number * _LINE), line, fill="black")
    return cell


def _as_ascii(text: str) -> str:
    """Write other characters as escapes, because Pillow's own font has only ASCII."""
    return text[:200].encode("unicode_escape").decode()


def _is_objects(value: Any) -> bool:
    boxes = value.get("boxes") if isinstance(value, Mapping) else None
    return isinstance(boxes, torch.Tensor) and boxes.shape[1:] == (4,) and "labels" in value


def _class_name(label: int, classes: Sequence[str]) -> str:
    return classes[label] if 0 <= label < len(classes) else str(label)


def _draw_boxes(
    picture: Image.Image, objects: Mapping[str, Any], scale: float, classes: Sequence[str]
) -> None:
    draw = ImageDraw.Draw(picture)
    boxes = objects["boxes"].numpy(force=True) * scale
    layout = getattr(getattr(objects["boxes"], "format", None), "name", "XYXY")  # A transform may change it.
    if layout == "CXCYWH":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if layout != "XYXY":
        boxes[:, 2:] += boxes[:, :2]
    for (left, top, right, bottom), label in zip(boxes.tolist(), map(int, objects["labels"]), strict=False):
        colour = tuple(_COLOURS[1 + label % (len(_COLOURS) - 1)].tolist())
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)
        draw.text((left + 3, top + 2), _as_ascii(_class_name(label, classes)), fill=colour)


def _draw_keypoints(picture: Image.Image, objects: Mapping[str, Any], scale: float) -> None:
    """Draw the marked points. Each number has its own colour, so that swapped sides show."""
    if not isinstance(points := objects.get("keypoints"), torch.Tensor) or points.ndim != 3:
        return
    places = (points.numpy(force=True)[..., :2] + 0.5) * scale
    visibility = np.asarray(objects.get("visibility", ()))
    is_marked = visibility > 0 if visibility.shape == places.shape[:2] else np.ones(places.shape[:2], bool)
    draw = ImageDraw.Draw(picture)
    for number, (x, y) in zip(is_marked.nonzero()[1].tolist(), places[is_marked].tolist(), strict=True):
        colour = tuple(_COLOURS[1 + number % (len(_COLOURS) - 1)].tolist())
        draw.ellipse((x - 3, y - 3, x + 3, y + 3), fill=colour, outline="white")


def _pictures(value: Any) -> Iterator[NDArray[Any]]:
    """Yield every image nested in `value`, as an array of shape (height, width, channels)."""
    if _is_objects(value):  # All its masks make one picture, with a colour for each.
        if (masks := value.get("masks")) is not None:
            numbers = np.zeros(masks.shape[1:], np.uint8)
            for number, mask in enumerate(np.asarray(masks)):
                numbers[mask != 0] = 1 + number % (len(_COLOURS) - 1)
            yield _COLOURS[numbers]
        return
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


def _thumbnail(array: NDArray[Any], side: int, is_mask: bool) -> Image.Image:
    array = array[..., :3] if array.shape[2] >= 3 else array[..., :1]
    # A grey photo has more values than any mask has classes.
    if is_mask and array.shape[2] == 1 and array.dtype.kind != "f" and len(np.unique(array)) <= 64:
        array = _COLOURS[array[..., 0].astype(np.int64) % len(_COLOURS)]
    elif array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = min(array.min(), 0), max(array.max(), 1)
        array = ((array - low) * (255 / (high - low))).round().astype(np.uint8)
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(array, (*array.shape[:2], 3))))
    scale = side / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(
        size, Image.Resampling.NEAREST if is_mask or scale > 1 else Image.Resampling.BILINEAR
    )


def _caption(target: Any, classes: Sequence[str]) -> str:
    if _is_objects(target):
        counts = Counter(_class_name(int(label), classes) for label in target["labels"])
        return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "no objects"
    if target is None or (next(_pictures(target), None) is not None and not isinstance(target, tuple | list)):
        return ""
    if isinstance(target, tuple | list):
        return ", ".join(
            filter(None, (_caption(part, classes if _is_objects(part) else ()) for part in target))
        )
    if classes and isinstance(target, torch.Tensor) and target.shape == (len(classes),):
        return ", ".join(classes[label] for label in target.nonzero()[:, 0].tolist())
    if isinstance(target, int) and 0 <= target < len(classes) and classes[target] != str(target):
        return f"{target}: {classes[target]}"
    return str(target.tolist() if hasattr(target, "tolist") else target)
