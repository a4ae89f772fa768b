"""What the advice needs to know of the loader, its dataset and the machine."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import default_collate

from s3stream.cache.dataset_cache import safe_disk, safe_ram
from s3stream.cache.options import folder
from s3stream.loading import DataLoader
from s3stream.profiling import probe
from s3stream.profiling.diagnosis.advice import Setup
from s3stream.profiling.probe import tensors_in


def setup_of(loader: Any, batch: Any, is_prefetched: bool) -> Setup:
    parts, is_ours = (
        [probe.dataset_facts(part) for part in probe.s3_datasets(loader.dataset)],
        isinstance(loader, DataLoader),
    )
    room = safe_ram(folder(None)) + safe_disk(folder(None))
    stored = sum(part.stored_bytes for part in parts)
    largest = max(tensors_in(batch), key=lambda tensor: tensor.numel(), default=None)
    short_side = (
        round(min(largest.shape[-2:]) / 0.875)
        if largest is not None and largest.ndim == 4 and min(largest.shape[-2:]) > 4
        else 0
    )
    is_converted_late = is_ours and loader.batch_transform is not None
    return Setup(
        workers=loader.num_workers,
        cores=probe.workers_per_rank(),
        is_our_loader=is_ours,
        is_our_dataset=bool(parts),
        is_persistent=loader.persistent_workers,
        is_serial=any(part.was_read_serially for part in parts),
        has_cache=any(part.has_cache for part in parts),
        has_pixel_cache=any(part.caches_pixels for part in parts),
        has_decoder=any(part.has_custom_decoder for part in parts),
        is_fused=bool(parts) and all(part.has_plain_crop for part in parts),
        has_own_collate=loader.batch_sampler is not None and loader.collate_fn is not default_collate,
        sends_floats=largest is not None
        and largest.is_floating_point()
        and not (is_converted_late or is_prefetched),
        has_gpu=torch.cuda.is_available(),
        is_prefetched=is_prefetched or (is_ours and loader.device is not None),
        transforms_on_cpu=is_converted_late and largest is not None and largest.is_cpu,
        decodes_on_gpu=is_ours and loader.decode != "cpu",
        room_for_bytes=min(room / max(stored, 1), 1),
        room_for_pixels=min(room / max(len(loader.dataset) * 4 * (short_side or 256) ** 2, 1), 1),
        short_side=short_side,
    )
