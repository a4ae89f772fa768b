"""Whether a loader's batches are finished on the device, and whether they can be."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Subset, default_collate

from s3stream.dataset import S3ImageDataset, nesting
from s3stream.dataset.routing import is_transparent
from s3stream.errors import UsageError
from s3stream.images.device_decoder import DeviceDecoder, library
from s3stream.images.resampling import FILTERS, resampler_for
from s3stream.loading.on_device.tier import shelf_of
from s3stream.loading.staging import numbered
from s3stream.transforms.crops import fusable


class DeviceWork:
    """What a loader holds on its device, from the first loop on, by when each rank has chosen its GPU."""

    def __init__(self, dataset: Any, decode: str, device: torch.device) -> None:
        device = numbered(device)
        self.device, self.resample = device, resampler_for(device)
        self.codec = None if decode == "cpu" else DeviceDecoder(device)
        self.shelves = [shelf_of(part, device) for part in nesting.our_datasets(dataset)]

    def close(self) -> None:
        self.shelves = []


def prepare_for_device(
    loader: torch.utils.data.DataLoader[Any], decode: str, device: torch.device | None
) -> bool:
    """Whether its batches are finished on the device. Raises if they cannot be. It starts no GPU."""
    parts = nesting.our_datasets(loader.dataset)
    if decode == "cpu" and not any(part._gpu_cache for part in parts):
        return False
    wish = "Cache(gpu=...)" if decode == "cpu" else f'decode="{decode}"'
    if device is None or device.type not in (("cuda",) if decode == "cuda" else ("cuda", "cpu")):
        choices = '"cuda"' if decode == "cuda" else '"cuda" or "cpu"'
        raise UsageError(
            f"{wish} needs the loader's device={choices}, not {device}. Pass that, or drop {wish}."
        )
    if obstacle := next(_obstacles(loader), None):
        raise UsageError(
            f"With {wish} images are cropped on the device, a batch at once. {obstacle}, or drop {wish}."
        )
    if decode != "cpu":
        library()
        for part in parts:
            part._images.keep_bytes_only()
    return True


def _obstacles(loader: torch.utils.data.DataLoader[Any]) -> Iterator[str]:
    if loader.batch_sampler is None or loader.collate_fn is not default_collate:
        yield "Give a batch_size and no collate_fn, whose work can go in batch_transform or your loop"
    crops = set()
    for part in _leaves(loader.dataset):
        if (
            not isinstance(part, S3ImageDataset)
            or type(part).__getitem__ is not S3ImageDataset.__getitem__
            or nesting.has_own_batching(part)
        ):
            yield f"A {type(part).__name__} would get no image to work on. Pass the S3ImageDataset itself"
        elif not part._images.base.gives_plain_rgb or part._partners or part.transforms:
            yield 'Use mode="RGB" with no decoder, preprocess, transforms or pair'
        elif (crop := fusable(part.transform)) is None or crop.then is not None:
            yield (
                "Make the dataset's transform a RandomResizedCrop or CenterCrop of s3stream.transforms, with "
                "no `then`, and move further steps to batch_transform, which gets the whole batch"
            )
        elif crop.interpolation not in FILTERS:
            yield f"Use the interpolation {' or '.join(FILTERS)}"
        else:
            crops.add((crop.size, crop.interpolation))
    if len(crops) > 1:
        yield "Give all the datasets' crops one size and interpolation"


def _leaves(dataset: Any) -> Iterator[Any]:
    if not is_transparent(dataset) or nesting.has_own_batching(dataset):
        yield dataset
    else:
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _leaves(part)
