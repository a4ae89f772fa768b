"""Recognising the steps whose work we know exactly. A program that uses them has imported their library."""

import functools
import sys
from collections.abc import Hashable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from s3stream import internals

OLD = "torchvision.transforms"
V2 = "torchvision.transforms.v2"
TIMM = "timm.data.transforms"

_RESIZING = ("interpolation", "antialias")
# A step with any other attribute has been changed by its user, or has gained an argument in a new version.
_ATTRIBUTES = {
    "Compose": ("transforms",),
    "RandomResizedCrop": ("size", "scale", "ratio", "_log_ratio", *_RESIZING),
    "RandomResizedCropAndInterpolation": ("size", "scale", "ratio", "interpolation"),
    "Resize": ("size", "max_size", *_RESIZING),
    "RandomResize": ("min_size", "max_size", *_RESIZING),
    "RandomShortestSize": ("min_size", "max_size", *_RESIZING),
    "ScaleJitter": ("target_size", "scale_range", *_RESIZING),
    "CenterCrop": ("size",),
    "RandomCrop": ("size", "padding", "pad_if_needed", "fill", "_fill", "padding_mode"),
    "RandomHorizontalFlip": ("p",),
    "RandomVerticalFlip": ("p",),
    "ToTensor": (),
    "MaybeToTensor": (),
    "PILToTensor": (),
    "MaybePILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
    "ToDtype": ("dtype", "scale"),
    "ConvertImageDtype": ("dtype",),
    "Normalize": ("mean", "std", "inplace"),
}
_PRESET_ATTRIBUTES = ("crop_size", "resize_size", "mean", "std", *_RESIZING)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class Step(NamedTuple):
    """One step of a recipe."""

    call: Any
    """The user's own object."""
    name: str = ""
    """The name of its class, if we know exactly what it does."""
    library: str = ""

    @property
    def title(self) -> str:
        return str(getattr(self.call, "__name__", type(self.call).__name__))

    def settings(self) -> Hashable:
        """Return a value that changes whenever a known step would do something else."""
        attributes = vars(self.call)
        return type(self.call), *(_frozen(attributes.get(name)) for name in _ATTRIBUTES[self.name])


def steps_of(transform: Any, gets_pil_image: bool) -> list[Step]:
    """Return the steps of a transform in order, with those of any `Compose` inside it in its place."""
    if (
        gets_pil_image
        and type(transform) is internals.classification_preset()
        and _is_plain_preset(transform)
    ):
        transform = _preset_as_compose(*(_frozen(getattr(transform, name)) for name in _PRESET_ATTRIBUTES))
    libraries = tuple(map(sys.modules.get, (OLD, V2, TIMM)))
    return list(_flattened(transform, _known_classes(libraries)))


def _flattened(transform: Any, classes: dict[type, tuple[str, str, frozenset[str]]]) -> Iterator[Step]:
    name, library, attributes = classes.get(type(transform), ("", "", frozenset()))
    if not (name and vars(transform).keys() <= attributes) or internals.has_hooks(transform):
        yield Step(transform)
    elif name == "Sequential" or (name == "Compose" and isinstance(transform.transforms, list | tuple)):
        for inner in transform if name == "Sequential" else transform.transforms:
            yield from _flattened(inner, classes)
    else:
        yield Step(transform, name, library)


@functools.cache
def _known_classes(libraries: tuple[ModuleType | None, ...]) -> dict[type, tuple[str, str, frozenset[str]]]:
    """Return the name, the library and the allowed attributes of each class. A subclass may do anything."""
    classes: dict[type, tuple[str, str, frozenset[str]]]
    classes = {torch.nn.Sequential: ("Sequential", OLD, _OF_EVERY_MODULE)}
    for library in filter(None, libraries):
        for name, attributes in _ATTRIBUTES.items():
            kind = getattr(library, name, None)
            is_timms_own = library.__name__ == TIMM and name == "ToTensor"  # It does not scale.
            if kind is not None and kind.__module__.startswith(library.__name__) and not is_timms_own:
                classes[kind] = name, library.__name__, _OF_EVERY_MODULE.union(attributes)
    return classes


def _is_plain_preset(preset: Any) -> bool:
    has_usual_attributes = vars(preset).keys() <= _OF_EVERY_MODULE.union(_PRESET_ATTRIBUTES)
    return has_usual_attributes and not internals.has_hooks(preset)


@functools.lru_cache(maxsize=16)
def _preset_as_compose(
    crop: Any, resize: Any, mean: Any, std: Any, interpolation: Any, antialias: Any
) -> Any:
    """Return the steps that `weights.transforms()` runs on a PIL image."""
    old = sys.modules[OLD]
    geometry = [old.Resize(resize, interpolation, antialias=antialias), old.CenterCrop(crop)]
    values = [old.PILToTensor(), old.ConvertImageDtype(torch.float), old.Normalize(mean, std)]
    return old.Compose(geometry + values)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor | np.ndarray):
        return _frozen(value.tolist())
    if isinstance(value, dict):
        return tuple(value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
