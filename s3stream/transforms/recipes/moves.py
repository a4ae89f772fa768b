"""What each known crop, resize and flip does to the place of an image's pixels.

The libraries' own functions make the draws, so the generators go on exactly as they would.
"""

import random
from typing import Any

import numpy as np
import torch

from s3stream import internals
from s3stream.images import CropGeometry, filter_name
from s3stream.images.resizing import MIRROR, SECOND_FILTER, UPEND, WINDOW_SHIFT
from s3stream.images.short_side import Shape
from s3stream.transforms.recipes.known import TIMM, V2, Step

FLIPS = {"RandomHorizontalFlip": MIRROR, "RandomVerticalFlip": UPEND}
CUTS = ("CenterCrop", "RandomCrop")
RESIZED_CUTS = ("RandomResizedCrop", "RandomResizedCropAndInterpolation")
RESIZES = (*RESIZED_CUTS, "Resize", "RandomResize", "RandomShortestSize", "ScaleJitter")

_ONE_PIXEL = torch.zeros(1, dtype=torch.uint8, device="cpu")


class NeedsPadding(Exception):
    """The image is too small for a step, which would pad it or raise."""


class Placement:
    """Follows an image through cuts and flips, one resize, and more cuts and flips."""

    def __init__(self, height: int, width: int) -> None:
        self.shape = height, width
        self._top = self._left = 0
        self._flips = 0
        self._window: tuple[int, ...] = ()
        self._earlier_flags = 0

    def cut(self, top: int, left: int, height: int, width: int) -> None:
        below = self.shape[0] - top - height
        beside = self.shape[1] - left - width
        if min(top, left, below, beside) < 0 or min(height, width) < 1:
            raise NeedsPadding
        self._top += below if self._flips & UPEND else top
        self._left += beside if self._flips & MIRROR else left
        self.shape = height, width

    def flip(self, direction: int) -> None:
        self._flips ^= direction

    def resize(self, height: int, width: int, flags: int = 0) -> None:
        if min(height, width) < 1:
            raise NeedsPadding
        self._window = self._top, self._left, *self.shape, height, width
        self._earlier_flags = self._flips << WINDOW_SHIFT | flags
        self._top = self._left = self._flips = 0
        self.shape = height, width

    def geometry(self) -> CropGeometry:
        if not self._window:
            return CropGeometry(self._top, self._left, *self.shape, *self.shape, flip=self._flips)
        return CropGeometry._make((*self._window, self._top, self._left, self._earlier_flags | self._flips))


def move(step: Step, place: Placement) -> None:
    """Make a step's draws, and apply the result to `place`."""
    call, name = step.call, step.name
    height, width = place.shape
    if name in FLIPS:
        if torch.rand(1) < call.p:
            place.flip(FLIPS[name])
    elif name == "CenterCrop":
        rows, columns = output_size(step) or place.shape
        if rows > height or columns > width:
            raise NeedsPadding
        place.cut(round((height - rows) / 2), round((width - columns) / 2), rows, columns)
    elif name == "RandomCrop":
        if call.size[0] > height or call.size[1] > width:
            raise NeedsPadding
        place.cut(*_draw_cut(step, place.shape, call.size))
    elif name in RESIZED_CUTS:
        place.cut(*_draw_cut(step, place.shape, call.scale, call.ratio))
        is_chosen = step.library == TIMM and isinstance(call.interpolation, tuple | list)
        is_second = is_chosen and random.choice(call.interpolation) != call.interpolation[0]
        place.resize(call.size[0], call.size[1], SECOND_FILTER * is_second)
    elif name == "Resize":
        place.resize(*_resized(place.shape, call.size, call.max_size))
    else:
        drawn = internals.draw_step(call, stand_in(place.shape))
        place.resize(*_resized(place.shape, drawn["size"], None))


def obstacle(step: Step, is_tensor: bool) -> str:
    """Return why a known crop, resize or flip has to run as it is, or ""."""
    call = step.call
    if is_tensor and step.library != V2:
        return "it gets a tensor, and is not from v2"
    if step.name == "RandomCrop" and call.padding is not None:
        return "it pads"
    if step.name in (*CUTS, *RESIZED_CUTS, "Resize"):
        sides = _sides(call.size)
        is_whole = bool(sides) and all(isinstance(side, int | np.integer) and side > 0 for side in sides)
        if not is_whole or len(sides) > 2 or (len(sides) == 1 and step.name not in ("Resize", "CenterCrop")):
            return "its size is unusual"
        if getattr(call, "max_size", None) is not None and (len(sides) > 1 or call.max_size <= sides[0]):
            return "its max_size does not suit its size"
    if step.name not in RESIZES:
        return ""
    antialias = getattr(call, "antialias", True)
    if antialias is False or (is_tensor and antialias is not True):
        return "antialias is off"
    return "" if 0 < len(filters(step)) <= 2 else "its interpolation is unusual"


def filters(step: Step) -> list[str]:
    """Return the filter of a resize, or the ones among which it chooses."""
    given = step.call.interpolation
    try:
        return [filter_name(each) for each in (given if isinstance(given, tuple | list) else [given])]
    except ValueError:
        return []


def output_size(step: Step) -> Shape | None:
    """Return the height and width that a cut or a resize gives, or None if they depend on the image."""
    if step.name not in (*CUTS, *RESIZED_CUTS, "Resize"):
        return None
    sides = _sides(step.call.size)
    return None if step.name == "Resize" and len(sides) == 1 else (int(sides[0]), int(sides[-1]))


def smallest_size(step: Step) -> Shape:
    """Return a height and a width that a cut or a resize gives at least."""
    if step.name == "Resize" and step.call.max_size is None:
        sides = _sides(step.call.size)
        return sides[0], sides[-1]
    if step.name == "RandomResize":
        return step.call.min_size, step.call.min_size
    return output_size(step) or (0, 0)


def stand_in(shape: Shape, channels: int = 3) -> torch.Tensor:
    """Return an image that takes no memory, for code that asks only for its size."""
    return _ONE_PIXEL.expand(channels, *shape)


def _draw_cut(step: Step, shape: Shape, *settings: Any) -> tuple[int, int, int, int]:
    if step.library != V2:
        top, left, height, width = step.call.get_params(stand_in(shape), *settings)
        return top, left, height, width
    drawn = internals.draw_step(step.call, stand_in(shape))
    return drawn["top"], drawn["left"], drawn["height"], drawn["width"]


def _resized(shape: Shape, size: Any, max_size: int | None) -> Shape:
    """Return the shape that torchvision's `Resize` gives."""
    sides = _sides(size)
    if len(sides) == 2:
        return sides[0], sides[1]
    short = sides[0]
    long = int(short * max(shape) / min(shape))
    if max_size is not None and long > max_size:
        short, long = int(max_size * short / long), max_size
    return (long, short) if shape[1] <= shape[0] else (short, long)


def _sides(size: Any) -> list[Any]:
    return list(size) if isinstance(size, list | tuple) else [size]
