"""Follows one call of a user's transform on a sample or a batch that has masks or boxes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from s3stream.errors import UsageError
from s3stream.images.short_side import Shape
from s3stream.transforms import steps, v2_masks
from s3stream.transforms.crops import Crop
from s3stream.transforms.geometry import (
    Part,
    count_planes,
    geometry_in,
    is_boxes,
    is_picture,
    is_tv_tensor,
    map_parts,
    parts_of,
    picture_shape,
)
from s3stream.transforms.multi_crop import MultiCrop
from s3stream.transforms.partners import MaskImage, PartnerImage, has_one_band
from s3stream.transforms.steps import Move

REMEDY = "Give the image and its target to one v2 transform, in the dataset's `transforms`."


class _Swap(NamedTuple):
    """The masks whose type was changed for one call of a step, by their places among its inputs."""

    step: object
    originals: dict[int, Any]
    image_place: int
    shapes: set[Shape]


class Watch:
    """Notes the steps that move an image or a target alone, and types the masks of those that get both."""

    def __init__(self, images: Any, geometry: list[Part], is_joint: bool, gets_masks: bool = False) -> None:
        self.moves: list[Move] = []
        self.resizes = 0
        self._image = parts_of(images)[0].value
        self._has_named_mask = any(isinstance(part.value, MaskImage) for part in geometry)
        self._is_joint, self._gets_masks = is_joint, gets_masks
        self._function: object = None
        self._swaps: list[_Swap] = []
        self._trusted: object = None
        """A running pipeline whose inner steps need no look, which saves time on every sample."""

    def run(self, function: Callable[..., Any] | None, *inputs: Any) -> Any:
        if function is None:
            return inputs[0]
        self._function = function
        with steps.observed_by(self):
            return function(*inputs)

    def before(self, step: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._trusted is not None:
            return None
        parts = parts_of(inputs)
        images = _images_among(parts) if self._is_joint else []
        geometry = geometry_in(inputs, images)
        geometry = [part for part in geometry if not any(part.value is image for image in images)]
        if geometry or len(images) > 1:
            return self._type_masks(step, inputs, parts, images, geometry) if steps.is_v2(step) else None
        for part in parts:
            if is_picture(part.value) or is_tv_tensor(part.value):
                self._note(step, part.value)
                break
        return None

    def after(self, step: Any, result: Any) -> Any:
        """Give the user's code its masks back in the form in which it passed them."""
        if step is self._trusted:
            self._trusted = None
        if not self._swaps or self._swaps[-1].step is not step:
            return None
        swap, values = self._swaps.pop(), [part.value for part in parts_of(result)]
        if len(values) <= max(swap.image_place, *swap.originals):
            return None
        # A pipeline that makes a tensor of the image is meant to make one of the mask as well.
        keeps_form = isinstance(values[swap.image_place], Image.Image) and step is not self._function
        for place, original in swap.originals.items():
            if is_tv_tensor(values[place]) and (keeps_form or isinstance(original, torch.Tensor)):
                values[place] = v2_masks.as_before(values[place], original, swap.shapes)
        return _with_parts(result, values)

    def _note(self, step: Any, value: Any) -> None:
        if self._gets_masks and steps.blends(step) and _has_untyped_classes(value):
            raise UsageError(
                f"{steps.torchvision_name(step)} in `target_transform` would blend the mask's class numbers. "
                f"Give it interpolation=InterpolationMode.NEAREST. Or: {REMEDY}"
            )
        if self._is_joint and count_planes(value) > max(count_planes(self._image), 3 * _count(self._image)):
            return  # The user has stacked the image and its mask, so that they move as one.
        if steps.torchvision_name(step) in steps.RESIZES:
            self.resizes += 1
        elif move := _move_of(step, picture_shape(value)):
            self.moves.append(move)

    def _type_masks(
        self, step: Any, inputs: tuple[Any, ...], parts: list[Part], images: list[Any], geometry: list[Part]
    ) -> tuple[Any, ...] | None:
        refuse_what_v2_leaves(step, images[0], geometry)
        if (
            steps.keeps_types(step)
            and not isinstance(images[0], np.ndarray)
            and not _has_plain_boxes(geometry)
        ):
            self._trusted = step
        untyped = [part for part in geometry if v2_masks.needs_type(part.value)]
        masks = {id(part.value) for part in untyped if not is_boxes(part)}
        if not masks:
            return None
        values, shapes = [part.value for part in parts], set(map(picture_shape, images))
        originals = {place: value for place, value in enumerate(values) if id(value) in masks}
        # Beside a `tv_tensors.Image`, v2 would no longer take a plain tensor for an image.
        may_be_photo = not self._has_named_mask and type(images[0]) is not torch.Tensor
        for place, mask in originals.items():
            values[place] = v2_masks.with_type(mask, shapes, may_be_photo)
        image_place = next(place for place, value in enumerate(values) if value is images[0])
        self._swaps.append(_Swap(step, originals, image_place, shapes))
        typed: tuple[Any, ...] = _with_parts(inputs, values)
        return typed


def refuse_what_v2_leaves(step: Any, image: Any, geometry: list[Part]) -> None:
    name = steps.torchvision_name(step)
    if name in steps.MIXES and geometry:
        raise UsageError(f"{name} cannot mix masks or boxes. Leave them out of the batch, or remove {name}.")
    if name not in steps.MOVES and name not in steps.RESIZES:
        return
    if isinstance(image, np.ndarray):
        raise UsageError(f"{name} would move masks or boxes, and not an array. Put v2.ToImage() before it.")
    if _has_plain_boxes(geometry):
        raise UsageError(
            f"{name} would move the image and not its boxes, which are not tv_tensors.BoundingBoxes. Move "
            "them in the dataset's `transforms`, before any ToPureTensor."
        )


def _has_plain_boxes(geometry: list[Part]) -> bool:
    return any(not is_tv_tensor(part.value) and is_boxes(part) for part in geometry)


def _move_of(step: Any, shape: Shape) -> Move | None:
    if isinstance(step, Crop | MultiCrop) or (
        hasattr(type(step), "may_move_pixels") and step.may_move_pixels()
    ):
        return Move(type(step).__name__, draw=steps.generator_state())
    return steps.move_of(step, shape)


def _images_among(parts: list[Part]) -> list[Any]:
    """Return the inputs that `v2` takes for images, without the partners."""
    pictures = [
        part.value
        for part in parts
        if is_picture(part.value) and not is_boxes(part)
        if not isinstance(part.value, PartnerImage) and not is_tv_tensor(part.value, "Mask")
    ]
    # A mask that the user has rebuilt, as with `Image.fromarray`, is known only by its one channel.
    pictures[1:] = [value for value in pictures[1:] if not has_one_band(value)]
    typed = [value for value in pictures if isinstance(value, Image.Image) or is_tv_tensor(value)]
    return typed or pictures[:1]


def _with_parts(nesting: Any, values: list[Any]) -> Any:
    remaining = iter(values)
    return map_parts(lambda _: next(remaining), nesting)


def _count(images: Any) -> int:
    return len(images) if getattr(images, "ndim", 3) > 3 else 1


def _has_untyped_classes(value: object) -> bool:
    """Return whether a mask has lost the type that keeps it from being blended, and is not one of greys."""
    if isinstance(value, Image.Image):
        return not isinstance(value, MaskImage) and value.mode not in ("1", "P")
    if not isinstance(value, torch.Tensor) or is_tv_tensor(value, "Mask"):
        return False
    return not value.is_floating_point() or bool(value.max() > 1)
