"""The settings that suit the figures, and the code that has them. No I/O."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from s3stream.cache.policy import footprint
from s3stream.doctor import rates
from s3stream.doctor.figures import Figures
from s3stream.store import S3Options

_MOST_CONCURRENCY = 256  # More would meet the usual limit of 1,024 open files.
_SPARE = 1.2
"""A budget's room for a validation set, and for images that are larger than the sampled ones."""
_SMALLEST_BUDGET = 10**7


@dataclass(frozen=True)
class Settings:
    batch_size: int
    workers: int
    prefetch_factor: int
    concurrency: int
    crop: int | None
    short_side: int | None
    store: Literal["bytes", "pixels"]
    ram: int
    disk: int
    device: str | None
    stored_bytes: float
    """Of a row in the cache."""
    share_in_ram: float
    share_on_disk: float
    """Of the rows that RAM does not hold."""

    @property
    def share_cached(self) -> float:
        return min(self.share_in_ram + self.share_on_disk, 1)


def choose(figures: Figures, batch_size: int) -> Settings:
    data, images, host = figures.data, figures.decoding, figures.host
    workers, prefetch_factor = _within_shared_memory(figures, batch_size)
    # Shrinking changes what the model sees, so it has to pay well: in decoding, or through cached pixels.
    shrinks = images is not None and images.shrunk * 1.5 < images.fused
    decoded = rates.decoding(figures, workers, images.shrunk if images and shrinks else images.fused if images else 0)
    disk_room = host.disk.room - host.disk.held if host.disk else 0
    disk_speed = host.disk.read_speed if host.disk else 0
    keeps_pixels = images is not None and (
        images.pixel_bytes < data.mean_bytes
        or _need(figures, images.pixel_bytes) <= host.ram_room
        or (
            _need(figures, images.pixel_bytes) <= host.ram_room + disk_room
            and disk_speed / images.pixel_bytes > 1.5 * decoded
        )
    )
    stored = images.pixel_bytes if images and keeps_pixels else data.mean_bytes
    need = _need(figures, stored)
    if disk_speed / stored < min(decoded, rates.network(figures, workers, _MOST_CONCURRENCY)) / 2:
        disk_room = 0  # S3 is much the quicker.
    ram, disk = _budget(need, host.ram_room), _budget(need, disk_room)
    in_ram = min(ram / need, 1)
    wanted = 2 * decoded / max(workers, 1) * figures.network.mean_get
    concurrency = S3Options.concurrency
    while concurrency < min(wanted, _MOST_CONCURRENCY) and rates.network(
        figures, workers, 2 * concurrency
    ) > rates.network(figures, workers, concurrency):
        concurrency *= 2
    return Settings(
        batch_size=batch_size,
        workers=workers,
        prefetch_factor=prefetch_factor,
        concurrency=concurrency,
        crop=images.crop if images else None,
        short_side=images.short_side if images and (shrinks or keeps_pixels) else None,
        store="pixels" if keeps_pixels else "bytes",
        ram=ram,
        # A budget is for the whole machine, so a smaller one would evict what is there.
        disk=_rounded(disk + host.disk.held, up=True) if disk and host.disk else 0,
        device="cuda" if host.gpu else None,
        stored_bytes=stored,
        share_in_ram=in_ram,
        share_on_disk=min(disk / need, 1 - in_ram),
    )


def as_code(settings: Settings, figures: Figures, index: str, s3: S3Options, cache_dir: str | None) -> str:
    """`cache_dir` is the one that the user gave."""
    s3 = dataclasses.replace(s3, concurrency=settings.concurrency)
    options = {name: value for name, value in vars(s3).items() if value and value != getattr(S3Options, name)}
    budgets = {name: _spelt(size) for name, size in (("ram", settings.ram), ("disk", settings.disk)) if size}
    dataset = [repr(index)]
    loader = ["train", f"batch_size={settings.batch_size}", "shuffle=True"]
    lines = [f"from s3stream import {'Cache, ' * bool(budgets)}DataLoader, S3ImageDataset{', S3Options' * bool(options)}"]
    if settings.crop:
        lines.append("from s3stream.transforms import Normalize, RandomResizedCrop")
    lines.append("")
    dataset.append(f"RandomResizedCrop({settings.crop}, flip=True)" if settings.crop else "decoder=bytes")
    dataset += [f"short_side={settings.short_side}"] * bool(settings.short_side)
    if budgets:
        lines.append(f"cache = Cache({_keywords(**budgets, dir=cache_dir, store=settings.store)})")
        dataset.append("cache=cache")
    if options:
        lines.append(f"s3 = S3Options({_keywords(**options)})")
        dataset.append("s3=s3")
    loader += [f"num_workers={settings.workers}"] * (settings.workers != figures.host.workers)
    loader += ["prefetch_factor=1"] * (settings.prefetch_factor == 1 and settings.workers > 0)
    loader += [f"device={settings.device!r}"] * bool(settings.device)
    loader += ["batch_transform=Normalize('imagenet')"] * bool(settings.crop)
    return "\n".join([*lines, f"train = S3ImageDataset({', '.join(dataset)})", f"loader = DataLoader({', '.join(loader)})"])


def _within_shared_memory(figures: Figures, batch_size: int) -> tuple[int, int]:
    """The workers and `prefetch_factor` whose batches fit there. Too many die of a bus error."""
    host = figures.host
    if host.free_shm is None:
        return host.workers, 2
    # The loader holds two batches itself, and the training loop one.
    batches = int(0.8 * host.free_shm / (batch_size * rates.sample_bytes(figures))) - 3
    return (host.workers, 2) if batches >= 2 * host.workers else (min(max(batches, 0), host.workers), 1)


def _need(figures: Figures, stored: float) -> float:
    return figures.data.rows * footprint(int(stored)) + figures.data.partner_bytes


def _budget(need: float, room: int) -> int:
    budget = min(_rounded(max(_SPARE * need, _SMALLEST_BUDGET), up=True), _rounded(max(room, 0), up=False))
    return budget if budget >= _SMALLEST_BUDGET else 0


def _rounded(size: float, up: bool) -> int:
    """To two digits, and whole megabytes."""
    unit: int = 10 ** max(len(str(int(size))) - 2, 6)
    return (math.ceil if up else math.floor)(size / unit) * unit


def _spelt(size: int) -> str:
    return f"{size / 10**9:g}GB" if size >= 10**9 else f"{size // 10**6}MB"


def _keywords(**values: object) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
