"""The public wrapper that applies torchvision's transforms to a batch, with a draw for each image."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from s3stream.errors import S3StreamWarning, UsageError
from s3stream.transforms.batches import as_plain_tensor, image_key, map_images
from s3stream.transforms.geometry import geometry_in
from s3stream.transforms.normalize import Normalize
from s3stream.transforms.steps import torchvision_name

_MOVE_TOGETHER = (
    "Transform images together with their masks or boxes in the dataset's `transforms`, and keep only "
    "changes of colour in PerImage."
)


class PerImage(torch.nn.Module):
    """Applies a torchvision `v2` transform to a uint8 NCHW batch, as if each image had been passed alone.

    It runs on the batch's device, with a number of calls that does not grow with the batch, and it never
    waits for the GPU. It draws from torch's generators, but a seed does not give torchvision's draws.
    A transform that it cannot apply to a whole batch runs image by image, with a warning. In a dict, it
    changes only the images.

    Args:
        transform: One of torchvision's `v2` transforms, or a `v2.Compose` of several.

    Example:
        >>> recipe = PerImage(v2.Compose([v2.TrivialAugmentWide(), v2.RandomErasing(0.1)]))
        >>> loader = DataLoader(train, 256, device="cuda", batch_transform=recipe)
    """

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        super().__init__()
        if not callable(transform) or isinstance(transform, type):
            raise UsageError(
                f"PerImage takes one transform, such as v2.RandAugment(), not {transform!r}. Join several "
                "with v2.Compose."
            )
        if not find_spec("torchvision"):
            raise UsageError("PerImage needs torchvision. Install it with `pip install torchvision`.")
        from s3stream.transforms.augmentation import recipe  # torchvision is optional, and slow to import.

        recipe.check(transform)
        self.transform = transform
        self._warned_of: set[str] = set()

    def forward(self, images: Any, *others: object) -> Any:
        from s3stream.transforms.augmentation import recipe

        if isinstance(images, Mapping) and not others:
            return self._apply_in_dict(images)
        if others or isinstance(images, tuple | list) or recipe.is_annotation(images):
            raise UsageError(f"PerImage takes one tensor: the images of a batch, alone. {_MOVE_TOGETHER}")
        _check_batch(images)
        batch = as_plain_tensor(images).clone(memory_format=torch.contiguous_format)
        if not batch.numel():
            return batch
        with torch.autocast("cuda" if batch.is_cuda else "cpu", enabled=False):
            return recipe.run(self.transform, batch, self._warn_once)

    def may_move_pixels(self) -> bool:
        """Return whether a step moves pixels, or is one that we do not know."""
        from s3stream.transforms.augmentation import recipe

        return recipe.may_move_pixels(self.transform)

    def _apply_in_dict(self, batch: Mapping[Any, Any]) -> Any:
        key = image_key(batch, "PerImage")
        targets = {name: value for name, value in batch.items() if name != key}
        if geometry_in(targets, batch[key]) and self.may_move_pixels():
            raise UsageError(
                "The batch's targets hold masks or boxes, and PerImage has a step that may move the images "
                f"without them. {_MOVE_TOGETHER}"
            )
        return map_images(self.forward, batch, "PerImage")

    def _warn_once(self, name: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            message = f"PerImage cannot apply {name} to a whole batch. It runs image by image, which is slow."
            warnings.warn(message, S3StreamWarning, stacklevel=2)


def apply_to_views(transforms: Sequence[Callable[[Any], Any]], views: Sequence[Any]) -> list[Any]:
    """Apply each transform to its view's batch. Views of one shape share a call of the same `PerImage`.

    Its calls do not grow with the batch, so DINO's ten views then cost as much as three.
    """
    groups: dict[object, list[int]] = {}
    for number, (transform, view) in enumerate(zip(transforms, views, strict=True)):
        can_share = type(view) is torch.Tensor and view.ndim == 4 and _may_join_batches(transform)
        key = (id(transform), view.shape, view.dtype, view.device) if can_share else number
        groups.setdefault(key, []).append(number)
    results = list(views)
    for numbers in groups.values():
        first = numbers[0]
        if len(numbers) == 1:
            results[first] = transforms[first](views[first])
            continue
        joined = transforms[first](torch.cat([views[number] for number in numbers]))
        for number, result in zip(numbers, joined.tensor_split(len(numbers)), strict=True):
            results[number] = result
    return results


def _may_join_batches(transform: object) -> bool:
    """Return whether `transform` has a `PerImage`, and no step that could treat a batch as a whole."""
    kinds = set(map(type, _steps_in_order(transform)))
    return PerImage in kinds and kinds <= {PerImage, Normalize}


def _steps_in_order(transform: Any) -> list[Any]:
    if type(transform) is torch.nn.Sequential:
        inner = list(transform)
    elif torchvision_name(transform) == "Compose":
        inner = transform.transforms
    else:
        return [transform]
    return [step for each in inner for step in _steps_in_order(each)]


def _check_batch(images: object) -> None:
    if not isinstance(images, torch.Tensor) or images.ndim != 4:
        found = f"shape {tuple(images.shape)}" if isinstance(images, torch.Tensor) else type(images).__name__
        raise UsageError(
            f"PerImage takes a batch of the shape (N, C, H, W), and was given: {found}. Make it the "
            "batch_transform of a loader that has a batch_size. For a single image, use the transform itself."
        )
    if images.dtype != torch.uint8:
        raise UsageError(
            f"PerImage takes uint8 images, not {images.dtype}. Put it before Normalize, and remove ToTensor "
            "and ToDtype from the dataset's transform."
        )
    if images.shape[1] > 4 and images.shape[3] in (1, 3):
        raise UsageError(
            f"PerImage takes (N, C, H, W), and {tuple(images.shape)} seems to have its channels last. Pass "
            "images.permute(0, 3, 1, 2)."
        )
