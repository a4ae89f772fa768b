"""This machine: its cores, Pillow, memory, the cache's disk and the way to the GPU."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL
import torch
from PIL import features

from s3stream.cache import capacity, dataset_cache
from s3stream.cache.folder import Folder
from s3stream.machine import free_memory, usable_cores
from s3stream.profiling.doctor.figures import Disk, Gpu, Host
from s3stream.profiling.probe import workers_per_rank

_FILE_BYTES, _MOST_FILES, _FILES_A_TURN, _DISK_SECONDS = 1 << 18, 512, 64, 1.0
_COPY_BYTES, _COPIES = 64 << 20, 4


def measure(cache_dir: Path) -> Host:
    disk, why_no_disk = _disk(cache_dir)
    return Host(
        cores=usable_cores(),
        workers=workers_per_rank(),
        pillow=PIL.__version__,
        is_simd=".post" in PIL.__version__,
        has_turbo=bool(features.check_feature("libjpeg_turbo")),
        free_memory=free_memory(),
        ram_room=dataset_cache.safe_ram(cache_dir),
        free_shm=shutil.disk_usage(capacity.SHARED_MEMORY).free if capacity.SHARED_MEMORY.is_dir() else None,
        cache_dir=str(cache_dir),
        disk=disk,
        why_no_disk=why_no_disk,
        gpu=_gpu() if torch.cuda.is_available() else None,
    )


@contextlib.contextmanager
def scratch_beside(cache_dir: Path) -> Iterator[Path]:
    """A folder on the cache's disk that goes with the block. The cache's own is neither made nor touched."""
    nearest = next(each for each in (cache_dir, *cache_dir.parents) if each.exists())
    with tempfile.TemporaryDirectory(
        prefix=".s3stream-doctor-", dir=nearest, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)


def _disk(cache_dir: Path) -> tuple[Disk | None, str]:
    if capacity.is_remote(cache_dir):
        return None, "it is on no local disk"
    held, safe = dataset_cache.held_in(Folder.on_disk(cache_dir)), dataset_cache.safe_disk(cache_dir)
    try:
        if capacity.spare_disk(cache_dir) < _FILE_BYTES * _MOST_FILES:
            return None, "its disk is full"
        with scratch_beside(cache_dir) as folder, ThreadPoolExecutor(8) as threads:
            return Disk(held, safe, *_speeds(folder, threads)), ""
    except OSError as error:
        return None, f"it cannot be written ({error.strerror})"


def _speeds(folder: Path, threads: ThreadPoolExecutor) -> tuple[float, float]:
    """Of writing and reading files like the cache's, past the system's own cache where it lets us."""
    data, paths = os.urandom(_FILE_BYTES), list[Path]()

    def sync(path: Path) -> Path:
        with open(path, "r+b", buffering=0) as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return path

    started = time.perf_counter()
    while len(paths) < _MOST_FILES and time.perf_counter() < started + _DISK_SECONDS:
        turn = [folder / str(len(paths) + number) for number in range(_FILES_A_TURN)]
        list(threads.map(lambda path: path.write_bytes(data), turn))
        paths += threads.map(sync, turn)
    written = time.perf_counter()
    size = sum(map(len, threads.map(Path.read_bytes, paths)))
    return size / (written - started), size / (time.perf_counter() - written)


def _gpu() -> Gpu:
    def speed(is_pinned: bool) -> float:
        source = torch.zeros(_COPY_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
        for copies in (1, _COPIES):
            started = time.perf_counter()
            for _ in range(copies):
                source.to("cuda", non_blocking=is_pinned)
            torch.cuda.synchronize()
        return _COPIES * _COPY_BYTES / (time.perf_counter() - started)

    return Gpu(torch.cuda.get_device_name(), speed(False), speed(True), torch.cuda.device_count())
