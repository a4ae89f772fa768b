"""Moving a sample's masks and boxes with the front of a `v2` recipe."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image

from s3stream import internals
from s3stream.images import CropGeometry, Pixels
from s3stream.images.resizing import kept_part, window_of
from s3stream.images.short_side import Shape, shape_of
from s3stream.transforms import v2_masks
from s3stream.transforms.batches import as_plain_tensor
from s3stream.transforms.geometry import Part, is_boxes, map_parts, parts_of
from s3stream.transforms.partners import is_mask_image
from s3stream.transforms.recipes import moves
from s3stream.transforms.recipes.forms import Form, tv_type
from s3stream.transforms.recipes.front import Front
from s3stream.transforms.recipes.levels import run_steps
from s3stream.transforms.watch import refuse_what_v2_leaves


def draw_and_move(front: Front, shape: Shape, target: Any) -> tuple[CropGeometry | None, Any]:
    """Draw the front's geometry, and return it with the moved target.

    If the image needs padding, the geometry is None and the generator is as it was.
    """
    is_simple = all(_is_simple(part.value, shape) for part in parts_of(target))
    if not is_simple:
        target = _move_by_real_steps(front, shape, target)
    try:
        geometry = front.draw_geometry(*shape)
    except moves.NeedsPadding:
        return None, _move_by_real_steps(front, shape, target) if is_simple else target
    if is_simple:
        target = map_parts(functools.partial(_move_mask, front, geometry), target)
    return geometry, target


def _is_simple(value: object, shape: Shape) -> bool:
    """Return whether a value is a mask of 8 bits that fits its image, or one that no step would touch."""
    if isinstance(value, Image.Image):
        return value.mode in ("L", "P") and shape_of(value) == shape
    return isinstance(value, int | float | str | None)


def _move_mask(front: Front, geometry: CropGeometry, part: Part) -> Any:
    if not isinstance(part.value, Image.Image):
        return part.value
    window = window_of(np.asarray(part.value), geometry)
    if front.resize:  # Which pixel is the nearest depends on torch's rounding, so the step itself resizes.
        cut = {"top": 0, "left": 0, "height": geometry.window_height, "width": geometry.window_width}
        size = {"size": [geometry.resized_height, geometry.resized_width]}
        drawn = cut if front.resize.name in moves.RESIZED_CUTS else size
        window = as_plain_tensor(internals.apply_step(front.resize.call, _as_mask(window), drawn)).numpy()[0]
    return _as_mask(kept_part(window, geometry, front.size_of(geometry)))


def _as_mask(array: Pixels) -> Any:
    return torch.from_numpy(array[None].copy()).as_subclass(tv_type("Mask"))


def _move_by_real_steps(front: Front, shape: Shape, target: Any) -> Any:
    """Run the steps beside an image that has no channels. The generator is left as it was."""

    def with_type(part: Part) -> Any:
        return v2_masks.with_type(part.value, [shape], False) if is_mask_image(part.value) else part.value

    state = torch.get_rng_state()
    image = Form.TV_IMAGE.of(moves.stand_in(shape, channels=0))
    boxes = list(filter(is_boxes, parts_of(target)))
    for step in front.steps:
        refuse_what_v2_leaves(step.call, image, boxes)
    _, target = run_steps([step.call for step in front.all_steps], image, map_parts(with_type, target))
    torch.set_rng_state(state)
    return target
