"""The files through which the workers of one loader share what they fetch.

A piece is a file that appears whole, by a rename. It starts with the size at which it is used up, and each
reader appends a byte for each part that it has taken. An empty *claim* beside it says that a worker is still
fetching it. Nothing is locked, so a worker may die at any point.
"""

import contextlib
import errno
import io
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

ReadAt = Callable[[int, int], bytes]
"""Returns the bytes of a piece at an offset and of a length."""

CLAIM_SECONDS = 5.0
"""A claim that has not been renewed for this long is void, as its worker has died or is stuck."""
IDLE_SECONDS = 300.0
"""A piece that nobody has read for this long is deleted."""
_ABANDONED_SECONDS = 3600.0
_RESERVE_BYTES = 1 << 30  # torch's workers die of a bus error if they find /dev/shm full.
_MEASURE_SECONDS = 0.1
_BYTES_BETWEEN_MEASURES = 4 << 20
_HEADER_BYTES = 8
_FOR_TAKING = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)


class _SparingFile(io.FileIO):
    """A new file that stops growing before it takes the reserve.

    A piece may unpack to far more than was downloaded, and other processes fill the same space meanwhile.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, "x")
        self._folder = os.path.dirname(path)
        self._allowance = _BYTES_BETWEEN_MEASURES

    def write(self, data: Any) -> int:
        if not self._allowance:
            if shutil.disk_usage(self._folder).free < _RESERVE_BYTES + _BYTES_BETWEEN_MEASURES:
                raise OSError(errno.ENOSPC, "under 1 GiB would stay free")
            self._allowance = _BYTES_BETWEEN_MEASURES
        written = super().write(memoryview(data)[: self._allowance])
        self._allowance -= written
        return written


class ShelfFolder:
    """One loader's folder, inside the dataset's own `parent`."""

    def __init__(self, parent: Path, loader: str) -> None:
        self.path = parent / f"shelf-{loader}"
        self._prefix = f"{self.path}{os.sep}"
        self._is_private = False
        self.free_bytes = self._measure_room()
        """As `has_room` last measured it."""
        self._measured_at = time.monotonic()
        _remove_abandoned(parent.parent)

    def has_room(self, size: int) -> bool:
        if time.monotonic() > self._measured_at + _MEASURE_SECONDS:
            self._measured_at = time.monotonic()
            self.free_bytes = self._measure_room()
        return self.free_bytes > size + _RESERVE_BYTES

    def claim(self, name: str) -> bool:
        """Tell the others that this process fetches a piece. Return False if one has or fetches it already.

        If the folder cannot be written, it raises `OSError`.
        """
        path = self._prefix + name
        if os.path.exists(path):
            return False
        try:
            self._create(f"{path}.claim").close()
        except FileExistsError:
            return False
        if os.path.exists(path):  # It was published just now.
            self.release(name)
            return False
        return True

    def renew(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(f"{self._prefix}{name}.claim")

    def release(self, name: str) -> None:
        _remove(f"{self._prefix}{name}.claim")

    def is_claimed(self, name: str) -> bool:
        """Return whether a living worker fetches the piece. A void claim is removed."""
        try:
            age = time.time() - os.stat(f"{self._prefix}{name}.claim").st_mtime
        except OSError:
            return False
        if abs(age) > CLAIM_SECONDS:  # The age is negative if the clock was set back.
            self.release(name)
            return False
        return True

    def publish(self, name: str, write: Callable[[BinaryIO], int]) -> int:
        """Store a piece, and return its size. `write` returns how many parts will be taken from it."""
        temporary = f"{self._prefix}{name}.{secrets.token_hex(8)}"
        try:
            with io.BufferedWriter(self._create(temporary)) as file:
                file.seek(_HEADER_BYTES)
                uses = write(file)
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                file.write((size + uses).to_bytes(_HEADER_BYTES, "little"))
            os.replace(temporary, self._prefix + name)
        except BaseException:
            _remove(temporary)
            raise
        return size

    @contextlib.contextmanager
    def taking(self, name: str, uses: int) -> Iterator[ReadAt]:
        """Open a piece to take this many parts, or raise `OSError`. The last taker deletes it."""
        if not self._is_private:
            raise PermissionError(self.path)
        descriptor = os.open(self._prefix + name, _FOR_TAKING)
        is_used_up = False
        try:
            used_up_at = int.from_bytes(os.read(descriptor, _HEADER_BYTES), "little")
            yield partial(_read_at, descriptor)
            with contextlib.suppress(OSError):
                os.write(descriptor, bytes(uses))
                is_used_up = os.lseek(descriptor, 0, os.SEEK_END) >= used_up_at
        finally:
            os.close(descriptor)
        if is_used_up:
            _remove(self._prefix + name)

    def trim(self, limit: int) -> None:
        """Delete the idle pieces, and then those that were read longest ago until the rest fit."""
        files = []
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path) if self._is_private else ():
                with contextlib.suppress(OSError):
                    status = os.stat(self._prefix + name)
                    files.append((status.st_mtime, status.st_size, name))
        held = 0
        for used_at, size, name in sorted(files, reverse=True):
            is_piece = "." not in name
            held += size * is_piece
            if (is_piece and held > limit) or time.time() - used_at > IDLE_SECONDS:
                _remove(self._prefix + name)

    def remove(self) -> None:
        if self._is_private:
            shutil.rmtree(self.path, ignore_errors=True)

    def _measure_room(self) -> int:
        # The folder can go, if the dataset is a pickled copy and the original is collected.
        self._is_private = _make_private(self.path.parent)
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self.path.parent).free if self._is_private else 0
        return 0

    def _create(self, path: str) -> _SparingFile:
        try:
            return _SparingFile(path)
        except FileNotFoundError:  # This is the first file, or a worker that ended has removed the folder.
            self.path.mkdir(exist_ok=True)
            return _SparingFile(path)


def _read_at(descriptor: int, offset: int, length: int) -> bytes:
    os.lseek(descriptor, _HEADER_BYTES + offset, os.SEEK_SET)
    data = os.read(descriptor, length)
    if len(data) != length:
        raise OSError("A shared file is too short.")
    return data


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _make_private(folder: Path) -> bool:
    """Make the folder if it is missing, and return whether no other user can reach into it."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    if not hasattr(os, "getuid"):
        return True  # Windows gives each user a temporary folder of their own.
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _remove_abandoned(root: Path) -> None:
    """Delete what killed jobs have left. Age is the only sign, as they may have run in another container."""
    with contextlib.suppress(OSError):
        for folder in root.glob("s3stream-*/shelf-*"):
            if not folder.parent.is_symlink() and time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
