"""Leases, which tell other processes that a dataset is open, so that they do not evict its entries."""

import contextlib
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from s3stream.cache.policy import CacheSpaceNeeded

_FILE_NAME = re.compile(r"([0-9a-f]{32})-(\d+)-(\d+)-(\d+)-[0-9a-f]{16}\.lease")


class CacheLeaseInfo(NamedTuple):
    """An open dataset's manifest name, cache budget and needed space, as stored in its lease file's name.

    They are not in the file's content, because Windows cannot read a locked file.
    """

    manifest_name: str
    budget: int
    space: CacheSpaceNeeded

    def __str__(self) -> str:
        return f"{self.manifest_name}-{self.budget}-{self.space.size}-{self.space.rows}"


class CacheLease:
    """A locked file that marks a dataset as open. The OS unlocks it when the process ends, even by a kill."""

    def __init__(self, folder: Path, info: CacheLeaseInfo) -> None:
        self.path = folder / f"{info}-{secrets.token_hex(8)}.lease"
        self._lock = FileLock(self.path, timeout=0, thread_local=False)
        self._lock.acquire()

    def release(self) -> None:
        self._lock.release()
        with contextlib.suppress(OSError):
            self.path.unlink()


def parse_file_name(name: str) -> CacheLeaseInfo | None:
    if not (match := _FILE_NAME.fullmatch(name)):
        return None
    manifest_name, budget, size, rows = match.groups()
    return CacheLeaseInfo(manifest_name, int(budget), CacheSpaceNeeded(int(size), int(rows)))


def remove_if_stale(path: Path) -> bool:
    """Delete a lease's file if no process has it locked, and return whether it was deleted."""
    try:
        with FileLock(path, timeout=0):
            pass
    except Timeout:
        return False
    path.unlink(missing_ok=True)
    return True
