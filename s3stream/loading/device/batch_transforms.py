"""The last steps before the training loop: unpacking the views, `batch_transform` and `joint_transform`."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from s3stream.dataset import DatasetView
from s3stream.dataset.canvas.views import PackedViews
from s3stream.errors import S3StreamWarning, UsageError
from s3stream.loading.tensors import same_type
from s3stream.stages import stage
from s3stream.transforms.alignment import apply_to_images, apply_together
from s3stream.transforms.batches import as_plain_tensor, image_keys
from s3stream.transforms.geometry import Part, geometry_in, is_tv_tensor, map_parts
from s3stream.transforms.multi_crop import CropViews, MultiCrop
from s3stream.transforms.per_image import PerImage, apply_to_views
from s3stream.transforms.recipes.levels import UnfinishedImages
from s3stream.transforms.steps import FLIPS, MIXES, POLICIES, WARPS, nested_transforms, torchvision_name

BatchTransform = Callable[[Any], Any] | Sequence[Callable[[Any], Any]]

_PACKED = PackedViews, UnfinishedImages

# These are meant to draw for each image. Others, such as RandomResize, may well be meant for a whole batch.
_DRAWS_FOR_EACH_IMAGE = (*POLICIES, *FLIPS, *WARPS, "ColorJitter", "RandomErasing", "RandomGrayscale")


def check_transforms(dataset: Any, batch_transform: object, joint_transform: object) -> None:
    """Raise if the loader's `batch_transform` or `joint_transform` cannot work."""
    if joint_transform is not None and not callable(joint_transform):
        raise UsageError(
            "joint_transform must be one callable. Join several with v2.RandomChoice or Compose."
        )
    if any(isinstance(step, PerImage) for step in nested_transforms(joint_transform)):
        raise UsageError("PerImage takes the images alone. Pass it as batch_transform, not joint_transform.")
    _warn_of_shared_draws(batch_transform)
    if batch_transform is None or callable(batch_transform):
        return
    transforms = [part.dataset.transform for part in DatasetView(dataset).parts if part.reader]
    counts = {len(transform.crops) for transform in transforms if isinstance(transform, MultiCrop)}
    if not (counts and isinstance(batch_transform, list | tuple) and all(map(callable, batch_transform))):
        raise UsageError(
            "batch_transform must be one callable, or a list of one for each view of the dataset's "
            "MultiCrop. Join steps with v2.Compose."
        )
    for count in counts:
        _check_one_for_each_view(batch_transform, count)


def _warn_of_shared_draws(batch_transform: object) -> None:
    steps = batch_transform if isinstance(batch_transform, list | tuple) else [batch_transform]
    names = [name for step in steps for name in _torchvision_names(step) if name in _DRAWS_FOR_EACH_IMAGE]
    if names:
        message = f"{names[0]} in batch_transform draws once for a whole batch. Wrap it in PerImage."
        warnings.warn(message, S3StreamWarning, stacklevel=4)


def unpack(batch: Any) -> Any:
    """Return `batch` with its images as the user gets them, if they have travelled in another form."""
    if isinstance(batch, _PACKED):
        return batch.unpack()
    if isinstance(batch, list) and batch and isinstance(batch[0], _PACKED):
        return [batch[0].unpack(), *batch[1:]]
    if isinstance(batch, dict) and any(isinstance(value, _PACKED) for value in batch.values()):
        return {name: unpack(value) for name, value in batch.items()}
    return batch


def apply_batch_transform(transform: BatchTransform, batch: Any) -> Any:
    """Transform the first item of a tuple or a list, such as (images, labels), or else the whole batch."""
    with stage("batch_transform"):
        transform_images = partial(_transform_images, transform)
        if isinstance(batch, CropViews):
            # It keeps its type, so that no view is later taken for the targets.
            return CropViews(transform_images(batch))
        if isinstance(batch, Mapping):
            return _apply_to_dict(transform_images, batch, "batch_transform")
        if not (isinstance(batch, tuple | list) and batch):
            return transform_images(batch)
        if mixing := set(MIXES).intersection(_torchvision_names(transform)):
            raise UsageError(f"{min(mixing)} needs the labels too. Pass it as joint_transform.")
        images, *targets = batch
        if geometry := geometry_in(tuple(targets), images):
            images = apply_to_images(transform_images, images, geometry, "batch_transform")
        else:
            images = transform_images(images)
        return same_type(batch, [images, *targets])


def apply_joint_transform(transform: Callable[..., Any], batch: Any) -> Any:
    """Call `transform` with the images and the targets, or with a whole dict."""
    with stage("batch_transform"):
        if isinstance(batch, Mapping):
            return _apply_to_dict(transform, batch, "joint_transform")
        if isinstance(batch, CropViews) or not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise UsageError(
                "joint_transform needs batches of (images, targets), or dicts. For the images alone, use "
                "batch_transform."
            )
        has_mixup = "MixUp" in _torchvision_names(transform)
        if isinstance(batch[0], torch.Tensor) and batch[0].dtype == torch.uint8 and has_mixup:
            raise UsageError('MixUp needs floats. End batch_transform with Normalize("imagenet").')
        result = _apply_to_pair(transform, *batch)
        if not (isinstance(result, tuple | list) and len(result) >= 2):
            raise UsageError(
                f"joint_transform must return images and targets, not a {type(result).__name__}."
            )
        return same_type(batch, list(result)) if len(result) == 2 else result


def _apply_to_pair(transform: Callable[..., Any], images: Any, targets: Any) -> Any:
    geometry = geometry_in(targets, images)
    if not geometry:
        return transform(images, targets)
    if not isinstance(images, list):
        return apply_together(transform, (images, targets), images, geometry, "joint_transform")
    images = map_parts(_with_image_type, images)
    result = apply_together(transform, (images, targets), images, geometry, "joint_transform")
    return map_parts(_without_image_type, result)


def _apply_to_dict(transform: Callable[[Any], Any], batch: Mapping[Any, Any], where: str) -> Any:
    keys = image_keys(batch, any_type=True)
    key = next((key for key in keys if "mask" not in str(key)), None)
    targets = {name: value for name, value in batch.items() if name != key}
    geometry = geometry_in(targets, batch.get(key))
    if not geometry:
        return transform(batch)
    images = batch[key]
    if key == next(iter(batch)) and not isinstance(images, list):
        return apply_together(transform, (batch,), images, geometry, where)
    typed = map_parts(lambda part: _with_image_type(part) if part.key == key else part.value, batch)
    return map_parts(_without_image_type, apply_together(transform, (typed,), images, geometry, where))


def _with_image_type(part: Part) -> Any:
    """Give an image torchvision's type. Of plain tensors, `v2` takes only the very first for an image."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    return tv_tensors.Image(part.value) if tv_tensors and type(part.value) is torch.Tensor else part.value


def _without_image_type(part: Part) -> Any:
    return as_plain_tensor(part.value) if is_tv_tensor(part.value, "Image") else part.value


def _transform_images(transform: BatchTransform, images: Any) -> Any:
    if isinstance(images, dict) and any(isinstance(value, CropViews) for value in images.values()):
        return {
            name: _transform_images(transform, value) if isinstance(value, CropViews) else value
            for name, value in images.items()
        }
    if callable(transform):
        if isinstance(images, CropViews):
            return apply_to_views([transform] * len(images), images)
        return transform(images)
    _check_one_for_each_view(transform, len(images) if isinstance(images, list | tuple) else 0)
    return apply_to_views(transform, images)


def _check_one_for_each_view(transforms: Sequence[object], views: int) -> None:
    if len(transforms) != views:
        raise UsageError(
            f"batch_transform is a list of {len(transforms)}, and the number of views is {views}. Give one "
            "transform for each view of the MultiCrop, or a single one for all."
        )


def _torchvision_names(transform: object) -> list[str]:
    """Return the class names of torchvision's transforms in `transform`, apart from those in a `PerImage`."""
    return [name for name in map(torchvision_name, nested_transforms(transform)) if name]
