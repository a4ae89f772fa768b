"""The folder of one cache tier."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from s3stream.cache import entry, manifest
from s3stream.cache.capacity import ram_tier_parent

LOCK_TIMEOUT = 10.0
_LOCK_FILE, _METADATA_FILE = "lock", "books"
_USER = os.getuid() if hasattr(os, "getuid") else None
_PREFIX = f"s3stream-v{entry.VERSION}-{'user' if _USER is None else _USER}"


class CacheTierFolder:
    """The folder that holds one cache tier's files. It is private to this user, and may not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path / _LOCK_FILE)
        self._prefix = os.path.join(path, "")

    @classmethod
    def on_disk(cls, dir: Path) -> "CacheTierFolder":
        return cls(dir / _PREFIX)

    @classmethod
    def in_ram(cls, dir: Path) -> "CacheTierFolder":
        return cls(ram_tier_parent() / f"{_PREFIX}-{xxhash.xxh3_64_hexdigest(os.fsencode(dir))}")

    @classmethod
    def all_in_ram(cls) -> list["CacheTierFolder"]:
        return [cls(path) for path in ram_tier_parent().glob(f"{_PREFIX}-{'[0-9a-f]' * 16}")]

    def entry_path(self, name: str) -> str:
        """Return the path of an entry's file."""
        return f"{self._prefix}{name[0]}{os.sep}{name}"

    def manifest_path(self, name: str) -> Path:
        return self.path / f"{name}{manifest.SUFFIX}"

    def has(self, name: str) -> bool:
        return os.access(self.entry_path(name), os.F_OK)

    def can_serve(self, name: str) -> bool:
        """Return whether this tier has the cache entry `name`, or the same object's encoded bytes."""
        return self.has(name) or self.has(entry.with_form(name))

    def entry_names(self, shard: str) -> list[str]:
        """Return the names of the cache entries in the subdirectory `shard`, ignoring other files."""
        if (self.path / shard).is_symlink():
            return []
        try:
            with os.scandir(self.path / shard) as files:
                names = [file.name for file in files if file.is_file(follow_symlinks=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name for name in names if name[0] == shard and entry.NAME.fullmatch(name)]

    def is_private(self) -> bool:
        """Return whether the folder exists, is not a symbolic link, and belongs to the current user."""
        try:
            status = os.lstat(self.path)
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) and _USER in (None, status.st_uid)

    @contextlib.contextmanager
    def locked(self, timeout: float = LOCK_TIMEOUT) -> Iterator[BinaryIO]:
        """Create and lock the tier's folder, and yield its open metadata file. A timeout raises OSError."""
        with contextlib.ExitStack() as stack:
            for tries_left in (2, 1, 0):  # Another job may remove a RAM tier's folder at this very moment.
                try:
                    self._create()
                    stack.enter_context(self._lock.acquire(timeout=timeout, poll_interval=0.003))
                    descriptor = os.open(self.path / _METADATA_FILE, os.O_RDWR | os.O_CREAT, 0o600)
                    break
                except FileNotFoundError:
                    stack.close()
                    if not tries_left:
                        raise
            yield stack.enter_context(open(descriptor, "r+b", buffering=0))

    def _create(self) -> None:
        """Create the folder if it is missing, and make it accessible only to the current user."""
        if not self.is_private():
            parent = self.path.parent
            with contextlib.suppress(FileExistsError):
                parent.mkdir(parents=True)
                # Below a shared folder such as /tmp, other users of the same `dir` need a folder in it too.
                if parent.parent.stat().st_mode & 0o1002 == 0o1002:
                    parent.chmod(0o1777)
            self.path.mkdir(mode=0o700, exist_ok=True)
            if not self.is_private() and os.path.lexists(self.path):
                raise PermissionError(0, "it is a link, or belongs to another user")
        if _USER is not None and self.path.stat().st_mode & 0o077:
            self.path.chmod(0o700)

    def remove(self) -> None:
        """Delete the tier's metadata and lock files, then its folder if empty. Errors are ignored."""
        with contextlib.suppress(OSError):
            for name in (_METADATA_FILE, _LOCK_FILE):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()
