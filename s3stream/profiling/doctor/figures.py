"""What the probes find. Times are in seconds and sizes in bytes. `--json` prints these under their names."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Data:
    rows: int
    bytes: int
    """Of the rows' own objects."""
    objects: int
    partner_bytes: int
    """These two count masks and other partners."""
    s3_requests: int
    without_etag: int = 0
    """Such rows are never cached."""
    pairs: tuple[str, ...] = ()

    @property
    def mean_bytes(self) -> float:
        return max(self.bytes / self.rows, 1)


@dataclass(frozen=True)
class Level:
    """Of one process."""

    concurrency: int
    objects_per_second: float
    cpu_share: float


@dataclass(frozen=True)
class Network:
    first_byte: dict[str, float]
    """By percentile. These and the next two are of requests that did not queue behind each other."""
    mean_get: float
    slowest_get: float
    """Among those that a batch has in flight."""
    cpu_per_get: float
    levels: list[Level]
    stale: int
    """Objects that were missing or changed."""
    bucket_region: str | None
    own_region: str | None


@dataclass(frozen=True)
class Decoding:
    """One core's time for an image, each way ending in a random crop."""

    width: int
    height: int
    crop: int
    short_side: int
    pillow: float
    fused: float
    shrunk: float
    from_pixels: float
    pixel_bytes: float
    undecodable: int


@dataclass(frozen=True)
class Disk:
    held: int
    room: int
    """With what the cache holds already."""
    write_speed: float
    read_speed: float


@dataclass(frozen=True)
class Gpu:
    name: str
    pageable_speed: float
    pinned_speed: float
    count: int = 1


@dataclass(frozen=True)
class Host:
    cores: int
    workers: int
    """What `num_workers="auto"` gives."""
    pillow: str
    is_simd: bool
    has_turbo: bool
    free_memory: int
    ram_room: int
    free_shm: int | None
    cache_dir: str
    disk: Disk | None
    why_no_disk: str
    gpu: Gpu | None


@dataclass(frozen=True)
class Figures:
    data: Data
    network: Network
    decoding: Decoding | None
    """None where the objects are no images."""
    host: Host


@dataclass(frozen=True)
class Trial:
    """Samples per second under the recommended settings."""

    cold: float
    warm: float | None
    network_share: float
    """Of the workers' time, while it was cold."""
    start_seconds: float = 0
    """What is lost until the workers run, and look far enough ahead."""
