"""The settings that suit the figures, and the code that has them. No I/O."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from s3stream.cache.policy import footprint
from s3stream.profiling.doctor import rates
from s3stream.profiling.doctor.figures import Figures
from s3stream.store import S3Options

_LONGEST_QUEUE_SECONDS = 5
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
        return round(self.share_in_ram + self.share_on_disk, 9)


def choose(figures: Figures, batch_size: int) -> Settings:
    data, images, host = figures.data, figures.decoding, figures.host
    workers, prefetch_factor = _within_shared_memory(figures, batch_size)
    # Shrinking changes what the model sees, so it has to pay well: in decoding, or through cached pixels.
    shrinks = images is not None and images.shrunk * 1.5 < images.fused
    decoded = rates.decoding(
        figures, workers, images.shrunk if images and shrinks else images.fused if images else 0
    )
    disk_room = host.disk.room if host.disk else 0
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
    concurrency = _concurrency(figures, workers, decoded)
    if disk_speed / stored < min(decoded, rates.network(figures, workers, concurrency)) / 2:
        disk_room = 0  # S3 is much the quicker.
    cacheable = 1 - data.without_etag / data.rows
    ram, disk = (_budget(need, room) if cacheable else 0 for room in (host.ram_room, disk_room))
    in_ram, on_disk = min(ram / need, cacheable), min(disk / need, cacheable)
    if disk and host.disk:  # A budget is for the whole machine, so a smaller one would evict what is there.
        disk = max(_budget(need + host.disk.held, disk_room), _rounded(host.disk.held, up=True))
    return Settings(
        batch_size=batch_size,
        workers=workers,
        prefetch_factor=prefetch_factor,
        concurrency=concurrency,
        crop=images.crop if images else None,
        short_side=images.short_side if images and (shrinks or keeps_pixels) else None,
        store="pixels" if keeps_pixels else "bytes",
        ram=ram,
        disk=disk,
        device="cuda" if host.gpu else None,
        stored_bytes=stored,
        share_in_ram=in_ram,
        share_on_disk=min(on_disk, cacheable - in_ram),
    )


def as_code(settings: Settings, figures: Figures, index: str, s3: S3Options, cache_dir: str | None) -> str:
    """`cache_dir` is the one that the user gave."""
    s3 = dataclasses.replace(s3, concurrency=settings.concurrency)
    options = {name: value for name, value in vars(s3).items() if value and value != getattr(S3Options, name)}
    budgets = {name: _spelt(size) for name, size in (("ram", settings.ram), ("disk", settings.disk)) if size}
    dataset = [repr(index)]
    loader = ["train", f"batch_size={settings.batch_size}", "shuffle=True"]
    lines = [
        f"from s3stream import {'Cache, ' * bool(budgets)}DataLoader, "
        f"S3ImageDataset{', S3Options' * bool(options)}"
    ]
    if not settings.crop:
        lines.append("")
        dataset.append("decoder=bytes")
    elif figures.data.pairs:  # Our crops take no partner.
        steps = f"v2.ToImage(), v2.RandomResizedCrop({settings.crop}), v2.RandomHorizontalFlip()"
        lines += ["from s3stream.transforms import Normalize", "from torchvision.transforms import v2", ""]
        lines.append(f"both = v2.Compose([{steps}])")
        dataset.append("transforms=both")
    else:
        lines += ["from s3stream.transforms import Normalize, RandomResizedCrop", ""]
        dataset.append(f"RandomResizedCrop({settings.crop}, flip=True)")
    if pairs := list(figures.data.pairs):
        dataset.append(f"target={pairs[0] if len(pairs) == 1 else pairs!r}")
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
    loader += ["batch_transform=Normalize('imagenet')"] * bool(settings.crop and settings.device)
    if settings.crop and not settings.device:
        lines.append("normalize = Normalize('imagenet')  # For your step: the loader gives uint8.")
    return "\n".join(
        [*lines, f"train = S3ImageDataset({', '.join(dataset)})", f"loader = DataLoader({', '.join(loader)})"]
    )


def _concurrency(figures: Figures, workers: int, decoded: float) -> int:
    """Twice what keeps the cores fed, as far as was tried. On a full link, few enough to finish in time."""
    concurrency, sharing = S3Options.concurrency, max(workers, 1)
    if rates.is_link_full(figures):
        most = _LONGEST_QUEUE_SECONDS * rates.network(figures, workers, concurrency) / sharing
        return min(concurrency, max(math.ceil(most), 2))
    while concurrency < min(
        2 * decoded / sharing * figures.network.mean_get, figures.network.levels[-1].concurrency
    ):
        concurrency *= 2
    return concurrency


def _within_shared_memory(figures: Figures, batch_size: int) -> tuple[int, int]:
    """The workers and `prefetch_factor` whose batches fit there. Too many die of a bus error."""
    host = figures.host
    if host.free_shm is None:
        return host.workers, 2
    # The loader holds two batches itself, and the training loop one.
    ranks = host.gpu.count if host.gpu else 1
    batches = int(0.8 * host.free_shm / ranks / (batch_size * rates.sample_bytes(figures))) - 3
    wanted = min(max(host.cores // ranks, 1), host.workers)
    return (host.workers, 2) if batches >= 2 * wanted else (min(max(batches, 0), wanted), 1)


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
