"""The target "objects": an image's boxes, labels, masks and keypoints, in the delivered image's pixels."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from s3stream.dataset.targets.masks import draw_mask, import_pycocotools
from s3stream.errors import DecodeError, S3StreamWarning, UsageError, printable
from s3stream.images.orientation import RotationAndFlip
from s3stream.images.short_side import Shape, image_shape, shape_at_short_side, shrink_partner
from s3stream.index import Index, schema
from s3stream.index import object_columns as columns
from s3stream.stats import SharedCounters

CROP_WITHOUT_BOXES = (
    "s3stream's crops would move the image and not its boxes. Pass torchvision's v2 transforms, such as "
    "v2.RandomResizedCrop, in `transforms`."
)


class ObjectLookup:
    """Looks up a row's objects in the index, and moves them as `short_side` and `exif_transpose` move pixels.

    `are_upright` is the dataset's argument `boxes_upright`.
    """

    def __init__(
        self,
        index: Index,
        counters: SharedCounters,
        short_side: int | None,
        exif_transpose: bool,
        with_masks: bool,
        are_upright: bool | None,
    ) -> None:
        self._arguments = index, counters, short_side, exif_transpose, with_masks, are_upright
        self._index, self._counters, self._short_side = index, counters, short_side
        self._exif_transpose, self._with_masks, self._are_upright = exif_transpose, with_masks, are_upright
        names = [name for name in (*columns.TYPES, columns.IMAGE_ID) if name in index.table.column_names]
        self._columns = {name: schema.as_array(index.table[name]) for name in names}
        self._has_keypoints = columns.KEYPOINTS in self._columns
        _tv_tensors()  # Forked workers then need not import it.

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectLookup, self._arguments

    def check_masks(self) -> None:
        """Raise if masks are wanted and there are none. Warn if some objects have none."""
        if not self._with_masks:
            return
        import_pycocotools()
        if (lists := self._columns.get(columns.MASKS)) is None:
            raise UsageError("masks=True needs polygons or run-length masks, and this index has only boxes.")
        if missing := (masks := lists.flatten()).null_count:
            key = self._index.key(schema.list_rows(lists)[pc.index(masks.is_null(), True).as_py()])
            message = f"{missing:,} objects have no segmentation, so images such as {key} are bad samples."
            warnings.warn(printable(message), S3StreamWarning, stacklevel=3)

    def of(self, row: int, image: object, full_shape: Shape, orientation: int) -> dict[str, Any]:
        """Return the objects of a row. `full_shape` is that of its `image` before `short_side`."""
        shape = shape_at_short_side(*full_shape, self._short_side) if self._short_side else full_shape
        if (actual := image_shape(image)) not in (None, shape):
            raise UsageError(
                f"preprocess has changed an image's height and width from {shape} to {actual}, so its boxes "
                "no longer fit. Use short_side, or resize both in `transforms`."
            )
        are_fractions = self._value(columns.ARE_FRACTIONS, row)
        turn = self._choose_turn(row, full_shape, orientation, are_fractions)
        annotated_shape = turn.shape(full_shape)
        units = annotated_shape[::-1] if are_fractions else (1, 1)
        scale = np.array([shape[1] / full_shape[1], shape[0] / full_shape[0]] * 2, np.float32)
        boxes = self._columns[columns.BOXES][row].values.flatten().to_numpy().reshape(-1, 4)
        boxes = turn.boxes(boxes * np.array(units * 2, np.float32), full_shape) * scale

        objects = {"boxes": torch.from_numpy(boxes), "labels": self._tensor(columns.LABELS, row, np.int64)}
        if columns.IMAGE_ID in self._columns:
            objects["image_id"] = self._value(columns.IMAGE_ID, row)
        if columns.CROWDS in self._columns:
            objects["iscrowd"] = self._tensor(columns.CROWDS, row, np.int64)
        if columns.DIFFICULT in self._columns:
            objects["difficult"] = self._tensor(columns.DIFFICULT, row, np.int64)
        if columns.AREAS in self._columns:
            objects["area"] = self._tensor(columns.AREAS, row, np.float32) * float(scale[0] * scale[1])
        if self._with_masks:
            objects["masks"] = torch.from_numpy(self._masks(row, turn, annotated_shape, units, shape))
        if self._has_keypoints:
            points = self._points(row)
            places = turn.points(points[..., :2] * np.array(units, np.float32), full_shape) * scale[:2]
            objects["keypoints"] = torch.from_numpy(places)
            objects["visibility"] = torch.from_numpy(np.ceil(points[..., 2]).astype(np.int64))
        if tv_tensors := _tv_tensors():
            objects["boxes"] = tv_tensors.BoundingBoxes(objects["boxes"], format="XYXY", canvas_size=shape)
            if self._with_masks:
                objects["masks"] = tv_tensors.Mask(objects["masks"])
            if self._has_keypoints and can_mark_keypoints():
                objects["keypoints"] = tv_tensors.KeyPoints(objects["keypoints"], canvas_size=shape)
        return objects

    def check_counts(self, row: int, target: Any) -> None:
        """Warn if the user's steps have left a target with other numbers of boxes and of keypoints."""
        has_both = self._has_keypoints and isinstance(target, dict) and {"boxes", "keypoints"} <= set(target)
        if has_both and len(target["boxes"]) != len(target["keypoints"]):
            advice = "Remove the same objects from `boxes`, `keypoints` and `visibility`."
            self._warn(row, "keypoints", f"has lost boxes or keypoints in `transforms`. {advice}")

    def _points(self, row: int) -> NDArray[np.float32]:
        """Return the x, y and visibility of each object's keypoints."""
        lists = self._columns[columns.KEYPOINTS]
        count = len(lists.values[0]) // 3 if len(lists.values) else 0
        objects = lists[row].values or lists.values[:0]
        points: NDArray[np.float32] = objects.flatten().to_numpy().reshape(len(objects), count, 3)
        return points

    def _value(self, name: str, row: int) -> Any:
        return self._columns[name][row].as_py() if name in self._columns else None

    def _tensor(self, name: str, row: int, dtype: type) -> torch.Tensor:
        values = self._columns[name][row].values or pa.array([], pa.int64())
        return torch.from_numpy(values.to_numpy(zero_copy_only=False).astype(dtype))

    def _choose_turn(
        self, row: int, full_shape: Shape, orientation: int, are_fractions: bool
    ) -> RotationAndFlip:
        """Return the turn that leads from the image as it was annotated to the image as it was decoded."""
        upright = RotationAndFlip.to_upright(orientation)
        stored_shape = upright.shape(full_shape) if self._exif_transpose else full_shape
        declared = self._value(columns.HEIGHT, row), self._value(columns.WIDTH, row)
        is_upright = self._are_upright
        if is_upright is None:  # YOLO's tools always show photos upright. The other formats state a size.
            is_upright = are_fractions or declared == upright.shape(stored_shape) != stored_shape
            if is_upright and not are_fractions:
                advice = "Photos that are square or upside down cannot show that, so pass boxes_upright=True."
                self._warn(row, "upright", f"was annotated upright, as its stated size shows. {advice}")
        height, width = upright.shape(stored_shape) if is_upright else stored_shape
        # Some tools show a photo upright and state its stored size. Only the user can know that.
        fitting = (
            [(height, width)] if self._are_upright is None else [stored_shape, upright.shape(stored_shape)]
        )
        if None not in declared and declared not in fitting:
            message = (
                f"{self._index.key(row)} is {width}x{height}, but its annotations state "
                f"{declared[1]}x{declared[0]}. Was it resized or turned? If its boxes do fit, drop the "
                f"index's columns {columns.WIDTH} and {columns.HEIGHT}."
            )
            raise DecodeError(printable(message))
        if is_upright == self._exif_transpose:
            return RotationAndFlip()
        return upright if self._exif_transpose else upright.inverse()

    def _masks(
        self, row: int, turn: RotationAndFlip, annotated: Shape, units: Shape, shape: Shape
    ) -> NDArray[np.uint8]:
        texts = self._value(columns.MASKS, row) or []
        masks = np.zeros((len(texts), *shape), np.uint8)
        for number, text in enumerate(texts):
            try:
                mask = None if text is None else draw_mask(text, annotated, units)
            except ValueError as error:
                message = f"A mask of {self._index.key(row)} cannot be drawn: {error}. Fix the annotations."
                raise DecodeError(printable(message)) from None
            if mask is None:
                message = f"An object in {self._index.key(row)} has no segmentation. Fix the annotations."
                raise DecodeError(printable(message))
            mask = turn.mask(mask)
            masks[number] = mask if mask.shape == shape else shrink_partner(mask, min(shape), mask.shape)
        return masks

    def _warn(self, row: int, topic: str, problem: str) -> None:
        self._counters.warn_once(topic, printable(f"{self._index.key(row)} {problem}"))


def can_mark_keypoints() -> bool:
    """Return whether torchvision has a type for keypoints, by which its transforms know to move them."""
    return hasattr(_tv_tensors(), "KeyPoints")


@functools.cache
def _tv_tensors() -> ModuleType | None:
    try:
        return importlib.import_module("torchvision.tv_tensors")
    except ImportError:
        return None
