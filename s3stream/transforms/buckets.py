"""Crops to one of several sizes, so that each image keeps about its own aspect ratio."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.errors import UsageError
from s3stream.images import CropGeometry, Pixels
from s3stream.images.resizing import MIRROR
from s3stream.transforms.crops import CenterCrop, Crop, Then

Integers = NDArray[np.integer[Any]]
Sizes = tuple[tuple[int, int], ...]


class BucketCrop(Crop):
    """Resizes each image to cover the size that is nearest to its aspect ratio, and crops it to that size.

    As a dataset's `transform`, or the first step of it, it needs an index that was built with `--sizes`.
    `s3stream.DataLoader` then makes each batch of one size. An image of unknown size counts as square.
    The side that overhangs is rounded down when the image is resized, as by torchvision's `Resize`.
    Its input, its output and its other arguments are those of `RandomResizedCrop`.

    Args:
        sizes: Each bucket's height and width, such as `bucket_sizes(1024)`. Of several with one aspect ratio,
            an image gets the largest for which it need not be enlarged, or else the smallest.
        random: Crop at a random place, and not at the centre.
    """

    def __init__(
        self,
        sizes: Iterable[Sequence[int]],
        *,
        random: bool = False,
        flip: bool = False,
        interpolation: object = "bilinear",
        then: Then = None,
        reduced_decode: bool = False,
    ) -> None:
        super().__init__(1, interpolation, then, reduced_decode)
        for name, value in (("random", random), ("flip", flip)):
            if value not in (True, False):
                raise UsageError(f"{name} must be True or False, not {value!r}.")
        self.size = (0, 0)  # It depends on the image.
        self.sizes = _checked(sizes)
        self.random = random
        self.flip = flip

    def apply(self, pixels: Pixels, geometry: CropGeometry) -> Any:
        return self._for_shape(*pixels.shape[:2]).apply(pixels, geometry)

    def draw_geometry(self, height: int, width: int) -> CropGeometry:
        return self._for_shape(height, width).draw_geometry(height, width)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "size")
        return f"{type(self).__name__}({settings})"

    # The next two serve the dataset. They have no docstrings, which would put them in the API.

    def buckets_of(self, heights: Integers, widths: Integers) -> Integers:
        # Return the position in `sizes` of each image's size.
        return _ladder(tuple(map(tuple, self.sizes))).choose(heights, widths)

    def for_bucket(self, number: int) -> "CoveringCrop":
        return CoveringCrop(self, self.sizes[number])

    def _for_shape(self, height: int, width: int) -> "CoveringCrop":
        return self.for_bucket(self.buckets_of(np.array([height]), np.array([width])).item())


class CoveringCrop(CenterCrop):
    """What a `BucketCrop` does to the images of one bucket."""

    def __init__(self, of: BucketCrop, size: tuple[int, int]) -> None:
        super().__init__(
            size,
            crop_fraction=1,
            interpolation=of.interpolation,
            then=of.then,
            reduced_decode=of.reduced_decode,
        )
        self._is_random = of.random
        self._may_flip = of.flip

    def draw_geometry(self, height: int, width: int) -> CropGeometry:
        geometry = super().draw_geometry(height, width)
        if self._is_random:
            top = torch.randint(geometry.resized_height - self.size[0] + 1, (), device="cpu")
            left = torch.randint(geometry.resized_width - self.size[1] + 1, (), device="cpu")
            geometry = geometry._replace(top=int(top), left=int(left))
        if self._may_flip and torch.rand((), device="cpu") < 0.5:
            geometry = geometry._replace(flip=MIRROR)
        return geometry

    def offset(self, geometry: CropGeometry) -> tuple[int, int]:
        """Return the crop's top and left in the resized image, which is mirrored if the crop is."""
        if geometry.flip & MIRROR:
            return geometry.top, geometry.resized_width - self.size[1] - geometry.left
        return geometry.top, geometry.left


def bucket_sizes(side: int, step: int = 64, max_ratio: float = 2) -> list[tuple[int, int]]:
    """Return the usual sizes for a `BucketCrop`, which have as many pixels as fit in `side` x `side`.

    Args:
        step: Every height and width is a multiple of this.
        max_ratio: The longer side is at most this many times the shorter.
    """
    are_whole = isinstance(side, Integral) and isinstance(step, Integral)
    if not (are_whole and 0 < step <= side and max_ratio >= 1):
        raise UsageError(
            "bucket_sizes needs whole numbers, a step from 1 to the side, and a max_ratio of at least 1. It "
            f"got side={side!r}, step={step!r} and max_ratio={max_ratio!r}."
        )
    tallest = {side * side // short // step * step: short for short in range(step, side + 1, step)}
    tall = {(long, short) for long, short in tallest.items() if long <= max_ratio * short}
    tall.add((side // step * step,) * 2)
    return sorted(tall | {(short, long) for long, short in tall}, key=lambda size: size[1] / size[0])


class _Ladder:
    """Some sizes in the order of their aspect ratios, with the borders between those."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        by_ratio: dict[float, list[int]] = {}
        for number, (height, width) in sorted(enumerate(sizes), key=lambda pair: math.prod(pair[1])):
            by_ratio.setdefault(width / height, []).append(number)
        ratios = np.array(sorted(by_ratio))
        self._borders = np.sqrt(ratios[:-1] * ratios[1:])
        self._rungs = [by_ratio[ratio] for ratio in ratios.tolist()]
        self._smallest = np.array([rung[0] for rung in self._rungs], np.min_scalar_type(len(sizes)))

    def choose(self, heights: Integers, widths: Integers) -> Integers:
        ratios = np.divide(widths, heights, out=np.ones(len(widths)), where=(heights > 0) & (widths > 0))
        numbers = self._smallest[np.searchsorted(self._borders, ratios)]
        for rung in self._rungs:
            for smaller, larger in itertools.pairwise(rung):
                height, width = self._sizes[larger]
                numbers[(numbers == smaller) & (heights >= height) & (widths >= width)] = larger
        return numbers


@functools.lru_cache(maxsize=16)
def _ladder(sizes: Sizes) -> _Ladder:
    return _Ladder(sizes)


def _checked(sizes: Any) -> Sizes:
    try:
        pairs = [(height, width) for height, width in sizes]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(isinstance(side, Integral) and int(side) > 0 for pair in pairs for side in pair):
        raise UsageError(
            f"sizes must be a list of (height, width), such as bucket_sizes(512), not {sizes!r}."
        )
    return tuple(dict.fromkeys((int(height), int(width)) for height, width in pairs))
