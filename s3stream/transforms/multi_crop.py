"""Several crops of each image from one decoding, as self-supervised recipes need."""

from collections.abc import Sequence

import torch
from PIL import Image

from s3stream.errors import UsageError
from s3stream.images import Pixels
from s3stream.stages import stage
from s3stream.transforms.crops import Crop, as_crop, as_pixels
from s3stream.transforms.steps import announce_step
from s3stream.transforms.views import Views


class CropViews(Views):
    """The list that `MultiCrop` returns. Collation keeps its type, by which the loader knows the views."""


class MultiCrop:
    """Gives a list of views of an image, one for each crop. As a dataset's `transform`, it decodes once.

    A batch's images are then a list with one tensor for each view. The loader applies its `batch_transform`
    to each view, or takes a list with one transform for each.

    Args:
        crops: The `RandomResizedCrop` or `CenterCrop` of each view. A crop that is repeated draws anew.

    Example:
        >>> MultiCrop([RandomResizedCrop(224, scale=(0.4, 1))] * 2 + [RandomResizedCrop(96)] * 8)
    """

    def __init__(self, crops: Sequence[Crop]) -> None:
        are_crops = isinstance(crops, Sequence) and all(as_crop(crop) and all(crop.size) for crop in crops)
        if not are_crops or not crops:
            raise UsageError(
                "MultiCrop takes a list of s3stream.transforms' RandomResizedCrop or CenterCrop, not "
                f"{crops!r}. Put further steps in the loader's batch_transform, inside PerImage."
            )
        if any(crop.reduced_decode for crop in crops):
            raise UsageError(
                "MultiCrop decodes once for all its crops, so none can have reduced_decode=True. Give the "
                "dataset a short_side, which decodes at a reduced scale too."
            )
        self.crops = tuple(crops)

    def __call__(self, image: Image.Image | torch.Tensor | Pixels) -> CropViews:
        """Crop a PIL image, a uint8 CHW tensor or an HWC array to a list of uint8 CHW tensors."""
        announce_step(self, image)
        with stage("transform"):
            pixels = as_pixels(image)
            drawn = [crop.draw_geometry(*pixels.shape[:2]) for crop in self.crops]
            return CropViews(crop.apply(pixels, each) for crop, each in zip(self.crops, drawn, strict=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.crops)!r})"


def as_multi_crop(transform: object) -> MultiCrop | None:
    """Return `transform` if it is a `MultiCrop` that does not override `__call__`, and otherwise None."""
    if isinstance(transform, MultiCrop) and type(transform).__call__ is MultiCrop.__call__:
        return transform
    return None


def crops_of(transform: object) -> tuple[Crop, ...]:
    """Return the crops of a `MultiCrop`, a single crop by itself, or nothing for any other transform."""
    if multi_crop := as_multi_crop(transform):
        return multi_crop.crops
    return (crop,) if (crop := as_crop(transform)) else ()
