"""Where the tiers lie, and how much room there is."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import psutil

from s3stream.machine import free_memory

SHARED_MEMORY = Path("/dev/shm")
_NOT_LOCAL = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "afs", "fuse.ss", "tmpfs")


def ram_home() -> Path:
    """Without /dev/shm the RAM tier is temporary files, which the system's own cache keeps in memory."""
    return SHARED_MEMORY if SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())


def is_remote(path: Path) -> bool:
    """Or in memory. There, half of the free space is no safe guess: it may be a cluster's, under a quota."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.lower().startswith(_NOT_LOCAL)


def spare_disk(path: Path) -> int:
    """What may be written at `path`, leaving some for checkpoints and logs. It can be negative."""
    total, _, free = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
    return free - min(total // 20, 1 << 30)


def ram_ceiling(held: int, share: float) -> tuple[int, str]:
    """The most that a RAM tier which holds `held` should, with `share` of the free memory; and the limit."""
    if SHARED_MEMORY.is_dir():
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
        # torch's workers hand over their batches through it, and die of a bus error when it is full.
        spare = free - min(max(2 << 30, total // 4), total * 7 // 8)
        place = f"{SHARED_MEMORY} (docker's --shm-size) beside torch's batches"
    else:
        spare, place = spare_disk(ram_home()), str(ram_home())
    return min(
        (max(held + spare, 0), place),
        (int(share * (held + free_memory())), "the free memory of this machine or container"),
    )
