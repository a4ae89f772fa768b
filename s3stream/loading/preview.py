"""Taking a batch apart again, to draw its samples."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch.utils.data import default_collate

from s3stream.dataset import DatasetView, preview
from s3stream.errors import UsageError
from s3stream.loading.settings import Settings
from s3stream.transforms.batches import image_key
from s3stream.transforms.geometry import parts_of
from s3stream.transforms.multi_crop import CropViews

_MAX_IMAGES_OF_A_RECORD = 8


def preview_settings(settings: Settings) -> Settings:
    """Return the settings for making one batch in this process, in a form that can be taken apart."""
    alone = dataclasses.replace(
        settings, num_workers=0, prefetch_factor=None, timeout=0, multiprocessing_context=None
    )
    has_records = any(part.records for part in DatasetView(settings.dataset).parts)
    if has_records and settings.collate_fn is not default_collate:
        # Once a collate_fn has joined all the images, nothing tells whose they are.
        return dataclasses.replace(
            alone, collate_fn=default_collate, batch_transform=None, joint_transform=None
        )
    return alone


def picture_of_batch(batch: Any, view: DatasetView) -> Image.Image:
    """Return a grid of the batch's images, with their targets."""
    for records in (part.records for part in view.parts):
        if records and isinstance(batch, Mapping) and records.column in batch:
            return _picture_of_records(batch, records.column)
    images, targets = _split(batch)
    if isinstance(images, CropViews) or _are_stacked_views(images):
        images = list(zip(*images, strict=True))
    if not isinstance(images, torch.Tensor | list | tuple):
        raise UsageError(
            f"preview draws images, arrays and tensors, and a batch has a {type(images).__name__}."
        )
    count = len(images)
    samples = [(images[n], _nth(targets, n, count)) for n in range(min(count, preview.MAX_SAMPLES))]
    names = [preview.label_names(part.dataset, part.reader) for part in view.parts if part.reader]
    return preview.contact_sheet(samples, names[0] if len(names) == 1 else ())


def _picture_of_records(batch: Mapping[str, Any], column: str) -> Image.Image:
    count = len(batch[column])
    others = tuple(values for name, values in batch.items() if name != column)
    samples = []
    for number, images in enumerate(batch[column][: preview.MAX_SAMPLES]):
        pictures = list(images[:_MAX_IMAGES_OF_A_RECORD]) or [_no_image()]
        # The keys of a conversation's turns would fill the caption.
        values = [part.value for part in parts_of(_nth(others, number, count))]
        samples.append((pictures, values))
    return preview.contact_sheet(samples, ())


def _no_image() -> Image.Image:
    tile = Image.new("RGB", (80, 80), "gainsboro")
    ImageDraw.Draw(tile).text((18, 34), "no image", fill="black")
    return tile


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = image_key(batch, "preview")
        others = [value for name, value in batch.items() if name != key]
        return batch[key], others[0] if len(others) == 1 else tuple(others)
    if isinstance(batch, list | tuple) and len(batch) == 2 and not isinstance(batch, CropViews):
        return batch[0], batch[1]
    return batch, None


def _are_stacked_views(images: Any) -> bool:
    return isinstance(images, list) and all(getattr(view, "ndim", 0) == 4 for view in images)


def _nth(targets: Any, number: int, count: int) -> Any:
    """Return one sample's part of collated targets. A tensor with no row for each sample is left out."""
    if isinstance(targets, Mapping):
        return {name: _nth(value, number, count) for name, value in targets.items()}
    if isinstance(targets, torch.Tensor):
        if not _has_length(targets, count):
            return None
        return targets[number].item() if targets.ndim == 1 else targets[number]
    if not isinstance(targets, list | tuple):
        return targets
    are_fields = len(targets) != count or all(_has_length(field, count) for field in targets)
    return tuple(_nth(field, number, count) for field in targets) if are_fields else targets[number]


def _has_length(field: object, count: int) -> bool:
    is_batch = isinstance(field, list | tuple) or (isinstance(field, torch.Tensor) and field.ndim > 0)
    return is_batch and len(field) == count  # type: ignore[arg-type]
