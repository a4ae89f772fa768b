"""torchvision's two crops, on arrays, with no PIL image in between."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from s3stream.errors import DecodeError, UsageError
from s3stream.images import Box, ImageDecoder, Pixels, filter_name, pixels_of, resize
from s3stream.images.jpeg import largest_reduction
from s3stream.stages import stage
from s3stream.transforms.batch_memory import new_image

Size = int | Sequence[int]
Then = Callable[[torch.Tensor], Any] | None


class Geometry(NamedTuple):
    """A window is resized to `rows` and `columns`, and the output begins at `top` and `left` in that."""

    window_top: int
    window_left: int
    height: int
    width: int
    rows: int
    columns: int
    top: int = 0
    left: int = 0
    flip: bool = False

    @classmethod
    def whole(cls, height: int, width: int) -> Geometry:
        return cls(0, 0, height, width, height, width)


class Crop(abc.ABC):
    """Chooses a region from an image's shape, then renders it. The dataset hands it arrays or bytes."""

    def __init__(self, size: Size, interpolation: object, then: Then, reduced_decode: bool) -> None:
        sides = list(size) if isinstance(size, Sequence) else [size]
        if len(sides) not in (1, 2) or not all(isinstance(side, Integral) and side > 0 for side in sides):
            raise UsageError(f"size must be a positive whole number or (height, width), not {size!r}.")
        if then is not None and not callable(then):
            raise UsageError(f"then must be one callable, not a {type(then).__name__}. Compose several.")
        self.size = (int(sides[0]), int(sides[-1]))
        self.interpolation = filter_name(interpolation)
        self.then = then
        self.reduced_decode = reduced_decode

    def __call__(self, image: Image.Image | torch.Tensor | Pixels) -> Any:
        """From a PIL image, a uint8 CHW tensor or a uint8 HWC array to a uint8 CHW tensor."""
        with stage("transform"):
            pixels = _as_pixels(image)
            return self._finish(self._render(pixels, self.choose_box(*pixels.shape[:2])))

    def decode_and_crop(self, data: bytes, decoder: ImageDecoder) -> Any:
        """Chooses the region from a JPEG's header, and then decodes no more than it needs."""
        jpeg = decoder.open_jpeg(data)
        if jpeg is None:
            return self(decoder.pixels(data))
        generator = torch.get_rng_state()
        box = self.choose_box(*jpeg.shape)
        # The smallest scale at which the region still has the output's resolution.
        spare = min(box.height / self.size[0], box.width / self.size[1]) if self.reduced_decode else 1
        shrink = largest_reduction(spare)
        pixels = jpeg.decode(shrink) if shrink > 1 else jpeg.decode_top(self._rows_needed(box, jpeg.shape[0]))
        if pixels is None:
            try:
                pixels = pixels_of(decoder.image(data))
            except DecodeError:
                torch.set_rng_state(generator)  # A substitute gets the crop that it gets on every other path.
                raise
        with stage("transform"):
            return self._finish(self._render(pixels, box, jpeg.shape if shrink > 1 else None))

    def _rows_needed(self, box: Box, height: int) -> int:
        """How many of the image's rows, from the top, `_render` reads."""
        return height

    @abc.abstractmethod
    def choose_box(self, height: int, width: int) -> Box:
        """The region that the output shows."""

    @abc.abstractmethod
    def _geometry(self, height: int, width: int) -> Geometry:
        """What `_choose` and `_render` would do, with the same random numbers, for a device to carry out."""

    @abc.abstractmethod
    def _render(self, pixels: Pixels, box: Box, full: tuple[int, int] | None = None) -> Pixels:
        """`full` is the shape that `box` was chosen from, where `pixels` may have been decoded smaller."""

    def _finish(self, pixels: Pixels) -> Any:
        # Stacking a batch of channels-last views costs several times as much as this copy.
        planes = pixels.transpose(2, 0, 1)
        if self.then is None and (place := new_image(planes.shape)) is not None:
            np.copyto(place.numpy(), planes)
            return place
        tensor = torch.from_numpy(planes.copy())
        return tensor if self.then is None else self.then(tensor)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={v!r}' for name, v in vars(self).items())})"


class RandomResizedCrop(Crop):
    """torchvision's `RandomResizedCrop`, and with `flip` its `RandomHorizontalFlip`.

    From a PIL image, a uint8 CHW tensor or a uint8 HWC array to a uint8 CHW tensor. `size`, `scale` and
    `ratio` are as there, and `interpolation` is a name, or torchvision's or Pillow's constant.

    It draws from torch's generator as they do, so the same seed gives the same crops. `then` gets the
    uint8 CHW tensor. `reduced_decode` lets a dataset decode large JPEGs at a smaller scale, which gives
    slightly different pixels.
    """

    def __init__(
        self,
        size: Size,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        flip: bool = False,
        interpolation: object = "bilinear",
        then: Then = None,
        reduced_decode: bool = False,
    ) -> None:
        super().__init__(size, interpolation, then, reduced_decode)
        if flip not in (True, False):
            raise UsageError(f"flip must be True (for half of the images) or False, not {flip!r}.")
        self.scale = _as_range(scale, "scale", may_be_zero=True)
        self.ratio = _as_range(ratio, "ratio", may_be_zero=False)
        self.flip = flip

    def choose_box(self, height: int, width: int) -> Box:
        log_ratio = _logarithms(*self.ratio)
        draw = torch.empty(1)
        for _ in range(10):
            area = height * width * draw.uniform_(*self.scale).item()
            ratio = draw.uniform_(*log_ratio).exp_().item()
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(torch.randint(height - rows + 1, (1,)))
                return Box(top, int(torch.randint(width - columns + 1, (1,))), rows, columns)
        rows = min(height, max(round(width / self.ratio[0]), 1))
        columns = min(width, max(round(height * self.ratio[1]), 1))
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)

    def _rows_needed(self, box: Box, height: int) -> int:
        return int(box.top + box.height)

    def _render(self, pixels: Pixels, box: Box, full: tuple[int, int] | None = None) -> Pixels:
        down, across = (pixels.shape[0] / full[0], pixels.shape[1] / full[1]) if full else (1, 1)
        rows = slice(round(box.top * down), round((box.top + box.height) * down))
        columns = slice(round(box.left * across), round((box.left + box.width) * across))
        resized = resize(pixels[rows, columns], self.size, self.interpolation)
        return resized[:, ::-1] if self._draw_flip() else resized

    def _geometry(self, height: int, width: int) -> Geometry:
        top, left, rows, columns = map(int, self.choose_box(height, width))
        return Geometry(top, left, rows, columns, *self.size, flip=self._draw_flip())

    def _draw_flip(self) -> bool:
        return self.flip and torch.rand(1).item() < 0.5


class CenterCrop(Crop):
    """torchvision's `Resize(round(size / crop_fraction))` followed by its `CenterCrop(size)`.

    Its input, its output and the other arguments are as for `RandomResizedCrop`.
    """

    def __init__(
        self,
        size: Size,
        *,
        crop_fraction: float = 0.875,
        interpolation: object = "bilinear",
        then: Then = None,
        reduced_decode: bool = False,
    ) -> None:
        super().__init__(size, interpolation, then, reduced_decode)
        if not isinstance(crop_fraction, int | float) or not 0 < crop_fraction <= 1:
            raise UsageError(f"crop_fraction must be above 0 and at most 1, not {crop_fraction!r}.")
        self.crop_fraction = crop_fraction

    def _layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The resized image's height and width, and the crop's top and left in it."""
        rows, columns = (round(side / self.crop_fraction) for side in self.size)
        if rows * width >= columns * height:
            columns = rows * width // height
        else:
            rows = columns * height // width
        return rows, columns, round((rows - self.size[0]) / 2), round((columns - self.size[1]) / 2)

    def choose_box(self, height: int, width: int) -> Box:
        return self._region(self._layout(height, width), height, width)

    def _geometry(self, height: int, width: int) -> Geometry:
        return Geometry(0, 0, height, width, *self._layout(height, width))

    def _region(self, layout: tuple[int, int, int, int], height: int, width: int) -> Box:
        """Where the crop lies in pixels of that height and width."""
        rows, columns, top, left = layout
        down, across = height / rows, width / columns
        return Box(top * down, left * across, self.size[0] * down, self.size[1] * across)

    def _render(self, pixels: Pixels, box: Box, full: tuple[int, int] | None = None) -> Pixels:
        height, width = pixels.shape[:2]
        rows, columns, top, left = layout = self._layout(*(full or (height, width)))
        if rows * columns <= 8 * math.prod(self.size):
            resized = resize(pixels, (rows, columns), self.interpolation)
            return resized[top : top + self.size[0], left : left + self.size[1]]
        # A long strip, resized whole, could take gigabytes.
        return resize(pixels, self.size, self.interpolation, self._region(layout, height, width))


def fusable(transform: object) -> Crop | None:
    """The transform, if it is one of our crops and no subclass expects a PIL image in its `__call__`."""
    return transform if isinstance(transform, Crop) and type(transform).__call__ is Crop.__call__ else None


@functools.lru_cache(maxsize=16)
def _logarithms(*ratios: float) -> list[float]:
    """In float32, as torchvision has them: a last bit of difference can round a side the other way."""
    return torch.tensor(ratios).log().tolist()


def _as_range(bounds: Sequence[float], name: str, *, may_be_zero: bool) -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= high < math.inf and (low > 0 or may_be_zero)):
        raise UsageError(f"{name} must be two positive numbers, the smaller first, not {bounds!r}.")
    return low, high


def _as_pixels(image: object) -> Pixels:
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.ndim in (2, 3) and image.size:
            return np.atleast_3d(image)
    elif isinstance(image, Image.Image):
        return pixels_of(image)
    elif isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and image.is_cpu:
        return _as_pixels(image.numpy().transpose(1, 2, 0))
    found = " ".join(str(getattr(image, name)) for name in ("dtype", "shape") if hasattr(image, name))
    raise UsageError(
        f"A crop takes a PIL image, a uint8 CHW tensor on the CPU or a uint8 HWC array, not a "
        f"{f'{type(image).__name__} {found}'.strip()}. Put the crop first, and later steps in `then`."
    )
