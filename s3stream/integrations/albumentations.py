"""Albumentations' pipelines, which take named arrays and have random generators of their own."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import get_worker_info

from s3stream.dataset.spec import ReadSpec
from s3stream.dataset.substitutes import is_in_our_loader
from s3stream.errors import UsageError
from s3stream.fingerprint import reachable
from s3stream.images.short_side import Shape, possible_shapes, shape_of
from s3stream.transforms.batches import as_plain_tensor
from s3stream.transforms.geometry import Part, is_tv_tensor, map_parts
from s3stream.transforms.partners import is_mask_image
from s3stream.transforms.steps import announce_step, nested_transforms


class AlbumentationsPipeline:
    """A pipeline as a function of the image alone."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline

    def moving_step(self) -> str | None:
        moving = sys.modules["albumentations"].DualTransform
        steps = nested_transforms(self._pipeline)
        return next((type(step).__name__ for step in steps if isinstance(step, moving)), None)

    def may_move_pixels(self) -> bool:
        return self.moving_step() is not None

    def __call__(self, image: Any) -> Any:
        announce_step(self, image)  # Only the sample shows whether an array beside it lines up.
        return _call(self._pipeline, image)["image"]


def adapted(spec: ReadSpec, transform: Any, transforms: Any, has_geometry: bool) -> ReadSpec:
    """Return `spec` with a plain function in the place of a pipeline."""
    if not _classes():
        return spec
    if get_worker_info() and not is_in_our_loader():
        _seed_torchs_worker(os.getpid())
    spec = spec._replace(find_seeders=functools.partial(seeders, transform))
    if isinstance(transform, _classes()):
        function = AlbumentationsPipeline(transform)
        if has_geometry and (name := function.moving_step()):
            raise UsageError(
                f"{name} in `transform` would move the image, and not its masks or boxes. Pass the pipeline "
                "as `transforms`."
            )
        spec = spec._replace(transform=function, recipe=None)
    if isinstance(transforms, _classes()):
        spec = spec._replace(transforms=functools.partial(_on_sample, transforms))
    return spec


def seeders(holder: object) -> list[Callable[[int], None]]:
    """Return a function that seeds each pipeline that `holder` can reach, as inside a user's function."""
    found = reachable(holder, _classes()) if _classes() else []
    # Before version 1.4.21, the pipelines use the global generators.
    return [pipeline.set_random_seed for pipeline in found if hasattr(pipeline, "set_random_seed")]


def _classes() -> tuple[type, ...]:
    module = sys.modules.get("albumentations")
    return (module.BaseCompose, module.BasicTransform) if module else ()


@functools.cache
def _seed_torchs_worker(_pid: int) -> None:
    """Each worker has a copy of a pipeline's generator, so all would make the same draws in every epoch."""
    worker = get_worker_info()
    assert worker is not None
    for number, seed in enumerate(seeders(worker.dataset)):
        seed(worker.seed + (number << 32))


def _call(pipeline: Any, image: Any, **named: Any) -> Any:
    return pipeline(image=np.array(image), **named)


def _on_sample(pipeline: Any, image: Any, target: Any) -> tuple[Any, Any]:
    if isinstance(target, Mapping) and "boxes" in target:
        return _on_objects(pipeline, image, target)
    masks: list[NDArray[Any]] = []

    def lines_up(part: Part) -> bool:
        value = part.value
        if part.key == "boxes" or (isinstance(value, Image.Image) and not is_mask_image(value)):
            raise UsageError(
                'An Albumentations pipeline gets masks, or the target "objects" alone. For boxes beside '
                "other targets, or for a second photo, call it from a function of your own."
            )
        return is_mask_image(value) or shape_of(image) in possible_shapes(value)

    def collect(part: Part) -> None:
        if lines_up(part):
            masks.append(np.array(part.value))

    map_parts(collect, target)
    if len(masks) > 1:
        result = _call(pipeline, image, masks=np.stack(masks))
        moved = iter(result["masks"])
    else:
        result = _call(pipeline, image, **({"mask": masks[0]} if masks else {}))
        moved = iter([result.get("mask")])
    return result["image"], map_parts(lambda part: next(moved) if lines_up(part) else part.value, target)


def _on_objects(pipeline: Any, image: Any, objects: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The boxes come back as XYXY, whatever the pipeline's format. A dropped box takes its object along."""
    processor = getattr(pipeline, "processors", {}).get("bboxes")
    if processor is None:
        raise UsageError('For boxes, give the A.Compose bbox_params=A.BboxParams("pascal_voc").')
    if "keypoints" in objects:
        raise UsageError("An Albumentations pipeline does not get keypoints. Use torchvision's v2 for those.")
    convert = sys.modules["albumentations.core.bbox_utils"]
    height, width = shape_of(image)
    corners = (as_plain_tensor(objects["boxes"]).numpy() / np.array([width, height] * 2)).clip(0, 1)
    numbers = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(1))
    boxes = np.column_stack([corners[numbers], numbers]).astype(np.float32)
    layout = processor.params.format
    boxes = _converted(convert.convert_bboxes_from_albumentations, boxes, layout, (height, width))
    named: dict[str, Any] = {
        name: objects["labels"][numbers].tolist() for name in processor.params.label_fields or ()
    }
    if len(objects.get("masks", ())):
        named["masks"] = as_plain_tensor(objects["masks"]).numpy()
    result = _call(pipeline, image, bboxes=boxes, **named)

    shape = shape_of(result["image"])
    boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
    boxes = _converted(convert.convert_bboxes_to_albumentations, boxes, layout, shape)
    corners = boxes[:, :4] * np.array(shape[::-1] * 2, np.float32)
    has_area = (corners[:, 2:] > corners[:, :2]).all(1)  # A crop can leave a sliver that rounds to nothing.
    kept = torch.from_numpy(boxes[has_area, 4].round().astype(np.int64))
    moved = {name: value[kept] if torch.is_tensor(value) else value for name, value in objects.items()}
    moved["boxes"] = torch.from_numpy(corners[has_area])
    if "masks" in objects:
        masks = result.get("masks", np.zeros((0, *shape), np.uint8))
        if not torch.is_tensor(masks):
            masks = torch.from_numpy(np.ascontiguousarray(masks))
        moved["masks"] = masks[kept]
    if is_tv_tensor(objects["boxes"]):
        tv_tensors = sys.modules["torchvision.tv_tensors"]
        moved["boxes"] = tv_tensors.BoundingBoxes(moved["boxes"], format="XYXY", canvas_size=shape)
        if "masks" in moved:
            moved["masks"] = tv_tensors.Mask(moved["masks"])
    return result["image"], moved


def _converted(convert: Any, boxes: NDArray[np.float32], layout: str, shape: Shape) -> NDArray[np.float32]:
    """Convert boxes between Albumentations' own layout and another."""
    if layout == "albumentations":
        return boxes
    if _takes_two_sides(convert):
        converted = convert(list(map(tuple, boxes.tolist())), layout, *shape)
    else:
        converted = convert(boxes, layout, shape)
    return np.asarray(converted, np.float32).reshape(-1, 5)


@functools.cache
def _takes_two_sides(convert: Any) -> bool:
    """Return whether this is an older version's function, which takes tuples, and rows and columns apart."""
    return "rows" in inspect.signature(convert).parameters
