"""Keeps the fields of the target "objects" in step with each other while torchvision's transforms run."""

import contextlib
import importlib
from typing import Any

import torch

from s3stream.transforms import steps
from s3stream.transforms.batches import as_plain_tensor
from s3stream.transforms.geometry import is_tv_tensor

_PER_OBJECT = ("boxes", "labels", "iscrowd", "difficult", "area", "masks", "keypoints", "visibility")
"""The fields that have an entry for each object."""

_JUDGED_BY = {"SanitizeBoundingBoxes": "boxes", "SanitizeKeyPoints": "keypoints"}
"""The steps that remove objects, and the field by whose values they choose."""


def kept_in_step() -> contextlib.AbstractContextManager[None]:
    """Return a context in which torchvision's steps also do to objects what they would leave undone."""
    return steps.observed_by(_Follower())


class _Follower:
    def __init__(self) -> None:
        self._judged: torch.Tensor | None = None
        """The values that the running step chooses from, if it removes objects."""

    def before(self, step: Any, inputs: tuple[Any, ...]) -> None:
        if field := _JUDGED_BY.get(steps.torchvision_name(step)):
            self._judged = _objects_in(inputs, field).get(field)

    def after(self, step: Any, result: Any) -> None:
        name = steps.torchvision_name(step)
        if field := _JUDGED_BY.get(name):
            objects = _objects_in(result, field)
            if objects and self._judged is not None:
                _remove_alike(objects, self._judged, objects[field])
        elif name in steps.MOVES and name not in steps.FLIPS:
            _hide_outside(_objects_in(result, "keypoints", "visibility"))


def _objects_in(value: Any, *fields: str) -> dict[str, Any]:
    """Return the dict that has these tensors among a step's inputs or results, or else an empty one."""
    if isinstance(value, dict):
        if all(torch.is_tensor(value.get(field)) for field in fields):
            return value
        value = list(value.values())
    if isinstance(value, tuple | list):
        for inner in value:
            if objects := _objects_in(inner, *fields):
                return objects
    return {}


def _remove_alike(objects: dict[str, Any], before: torch.Tensor, after: torch.Tensor) -> None:
    """Remove from every field the objects that a step has removed. Equal values have had the same fate."""
    if len(before) == len(after):
        return
    survivors = set(_coordinates(after))
    kept = [number for number, each in enumerate(_coordinates(before)) if each in survivors]
    if len(kept) != len(after):
        return  # A subclass has also changed the values, so they do not tell which objects it kept.
    for field in _PER_OBJECT:
        values = objects.get(field)
        if not isinstance(values, torch.Tensor) or values.shape[:1] != before.shape[:1]:
            continue  # The field is absent, or the step has filtered it itself.
        remaining = values[kept]
        if is_tv_tensor(values):
            remaining = importlib.import_module("torchvision.tv_tensors").wrap(remaining, like=values)
        objects[field] = remaining


def _coordinates(values: torch.Tensor) -> list[tuple[float, ...]]:
    """Return the numbers of each object's box or points."""
    return list(map(tuple, as_plain_tensor(values).flatten(1).tolist()))


def _hide_outside(objects: dict[str, Any]) -> None:
    """Mark the points that have left the image as hidden. Later padding must not bring them back."""
    if not objects:
        return
    points, visibility = objects["keypoints"], objects["visibility"]
    if not is_tv_tensor(points, "KeyPoints") or points.shape[:-1] != visibility.shape:
        return
    height, width = points.canvas_size
    x, y = points.unbind(-1)
    objects["visibility"] = visibility * ((x > -1) & (x < width) & (y > -1) & (y < height))
