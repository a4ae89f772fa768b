"""Steps such as `ToTensor` and `Normalize`, which turn each 8-bit level into a value that never varies.

We run the real steps once, on an image of all 256 levels, and then only look values up. So no rounding of
theirs has to be imitated, on any device.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s3stream.images import Pixels
from s3stream.images.resampling import resample_image
from s3stream.transforms.batches import as_plain_tensor
from s3stream.transforms.recipes.forms import Form, as_user_gets_it, form_and_pixels, tv_type
from s3stream.transforms.recipes.known import Step

CONVERTERS = ("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage")
NAMES = (*CONVERTERS, "ToDtype", "ConvertImageDtype", "Normalize", "ToPureTensor")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_TABLES = 64


@dataclass(frozen=True, eq=False)
class Table:
    """What some steps make of each level of each channel."""

    values: torch.Tensor
    form: Form
    is_contiguous: bool
    """Whether the steps give a contiguous tensor, and not one with its channels last."""

    @functools.cached_property
    def bits(self) -> NDArray[Any] | None:
        """The values as the kernel takes them, or None if the steps change nothing."""
        levels = torch.arange(256, dtype=torch.uint8, device="cpu")
        is_identity = self.values.dtype == torch.uint8 and bool((self.values == levels).all())
        return None if is_identity else as_bits(self.values)


class Levels:
    """A run of such steps, as one quicker step.

    With `keeps_strides`, it gives its result the strides that the steps would, for a later step's sake.
    """

    def __init__(self, steps: Sequence[Step], keeps_strides: bool = False) -> None:
        self.steps = steps
        self._keeps_strides = keeps_strides

    def table(self, form: Form, channels: int = 3) -> Table | None:
        """Return the table for an image, or None if the steps give no tensor for it, or fail."""
        key = form, channels, torch.get_default_dtype(), *(step.settings() for step in self.steps)
        with contextlib.suppress(KeyError):
            return _tables[key]
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        return _tables.setdefault(key, self._make_table(form, channels))

    def find(self, image: Any) -> tuple[Pixels, Table] | None:
        """Return an image's pixels and its table, or None if the real steps have to run."""
        if (found := form_and_pixels(image)) is None:
            return None
        form, pixels = found
        table = self.table(form, pixels.shape[2])
        if table is None:
            return None
        is_contiguous = table.is_contiguous and (form is Form.PIL or image.is_contiguous())
        return (pixels, table) if is_contiguous or not self._keeps_strides else None

    def __call__(self, image: Any, *targets: Any) -> Any:
        if (found := self.find(image)) is None:
            return run_steps([step.call for step in self.steps], as_user_gets_it(image), *targets)
        pixels, table = found
        height, width, channels = pixels.shape
        out = torch.empty(channels, height, width, dtype=table.values.dtype, device="cpu")
        look_up(pixels, table.bits, as_bits(out))
        if not targets:
            return table.form.of(out)
        return table.form.of(out), run_on_target(self.steps, self._form_of(image), *targets)

    @staticmethod
    def _form_of(image: Any) -> Form:
        if not isinstance(image, torch.Tensor):
            return Form.PIL
        return Form.TENSOR if type(image) is torch.Tensor else Form.TV_IMAGE

    def _make_table(self, form: Form, channels: int) -> Table | None:
        try:
            result = run_steps([step.call for step in self.steps], _all_levels(form, channels))
        except Exception:  # The real steps will raise it again, for the user's own image.
            return None
        if not isinstance(result, torch.Tensor) or result.shape != (channels, 16, 16):
            return None
        if not result.is_cpu or result.requires_grad or result.element_size() not in _INTEGERS:
            return None
        values = as_plain_tensor(result).reshape(channels, 256).contiguous()
        return Table(values, self._form_of(result), result.is_contiguous())


_tables: dict[Hashable, Table | None] = {}
_cast_masks: dict[Hashable, torch.Tensor] = {}


@dataclass
class UnfinishedImages:
    """A batch that travels as uint8, a quarter of the size, with the table to apply on the device."""

    levels: torch.Tensor
    values: torch.Tensor

    def unpack(self) -> torch.Tensor:
        starts = torch.arange(0, self.values.numel(), 256, dtype=torch.int32, device=self.levels.device)
        places = self.levels + starts[:, None, None]
        return self.values.flatten().index_select(0, places.flatten()).view(places.shape)


def look_up(pixels: Pixels, bits: NDArray[Any] | None, out: NDArray[Any]) -> None:
    """Write an HWC image to the contiguous CHW array `out`, through a table's `bits`."""
    resample_image(pixels, out, False, (pixels.shape[0], pixels.shape[1]), (0, 0), False, bits)


def stack(
    images: Sequence[Pixels], table: Table | None, allocate: Callable[[int], torch.Tensor]
) -> torch.Tensor:
    """Return HWC images of one shape as an NCHW batch in memory from `allocate`, through any table."""
    height, width, channels = images[0].shape
    dtype = table.values.dtype if table else torch.uint8
    memory = allocate(len(images) * images[0].size * dtype.itemsize)
    batch = memory.view(dtype).view(-1, channels, height, width)
    for pixels, out in zip(images, as_bits(batch), strict=True):
        look_up(pixels, table.bits if table else None, out)
    return batch


def as_bits(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's memory as an array of integers, since numpy lacks some of torch's types."""
    return tensor.view(_INTEGERS[tensor.element_size()]).numpy()


def run_steps(steps: Sequence[Any], *inputs: Any) -> Any:
    """Call the steps in turn, as `Compose` does."""
    if len(inputs) > 1:
        for step in steps:
            inputs = step(*inputs)
        return inputs
    (image,) = inputs
    for step in steps:
        image = step(image)
    return image


def run_on_target(steps: Sequence[Step], form: Form, target: Any) -> Any:
    """Run `v2` steps that need nothing of the image. Its form still decides how they treat other tensors."""
    if isinstance(target, int | float | str):
        return target
    if type(target) is tv_type("Mask") and all(step.name in NAMES for step in steps):
        # These steps can only cast a mask, and calling them takes far longer than that.
        key = form, target.dtype, *(step.settings() for step in steps)
        if key not in _cast_masks:
            _cast_masks[key] = _run_on_target(
                steps, form, target.new_empty(0, 1, 1).as_subclass(type(target))
            )
        cast = _cast_masks[key]
        return as_plain_tensor(target).to(cast.dtype).as_subclass(type(cast))
    return _run_on_target(steps, form, target)


def _run_on_target(steps: Sequence[Step], form: Form, target: Any) -> Any:
    return run_steps([step.call for step in steps], _all_levels(form, 3), target)[1]


def _all_levels(form: Form, channels: int) -> Any:
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16).repeat(channels, 0)
    return form.of(torch.from_numpy(levels))
