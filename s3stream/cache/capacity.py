"""How much memory and disk space the cache can use on this machine."""

import shutil
import tempfile
from pathlib import Path

import psutil

from s3stream.machine import free_memory

SHARED_MEMORY = Path("/dev/shm")
_NOT_LOCAL = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "afs", "fuse.ss", "tmpfs")


def ram_tier_parent() -> Path:
    """Return the parent folder of RAM tiers: /dev/shm, or else the temporary folder, which the OS caches."""
    return SHARED_MEMORY if SHARED_MEMORY.is_dir() else Path(tempfile.gettempdir())


def is_remote(path: Path) -> bool:
    """Return whether `path` is on a network mount or in memory, where its free space may not be ours."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.lower().startswith(_NOT_LOCAL)


def usable_disk_bytes(path: Path) -> int:
    """Return the free bytes at `path`, less a reserve for checkpoints and logs. It can be negative."""
    total, _, free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists()))
    return free - min(total // 20, 1 << 30)


def ram_ceiling(used: int, share: float) -> tuple[int, str]:
    """Return the largest safe budget for a RAM tier, and a description of what limits it.

    The tier holds `used` bytes now, and may take the fraction `share` of the free memory.
    """
    if SHARED_MEMORY.is_dir():
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
        # Workers send their batches through /dev/shm, and die of a bus error when it is full.
        spare = free - min(max(2 << 30, total // 4), total * 7 // 8)
        location = f"{SHARED_MEMORY} (docker's --shm-size) beside torch's batches"
    else:
        spare, location = usable_disk_bytes(ram_tier_parent()), str(ram_tier_parent())
    return min(
        (max(used + spare, 0), location),
        (int(share * (used + free_memory())), "the free memory of this machine or container"),
    )
