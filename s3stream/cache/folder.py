"""A tier's folder, and the books that say how full it is.

The files are the truth, and the books only save counting them. Files are made and deleted under one lock,
so a shard whose time stamp differs from the books' was changed behind them, and is counted again.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from s3stream.cache import entry, leases, roster
from s3stream.cache.capacity import ram_home
from s3stream.cache.policy import BLOCK

PATIENCE_SECONDS = 10.0
EMPTY_BYTES = 3 * BLOCK
"""The folder, its parent and the books."""
_LOCK, _BOOKS = "lock", "books"
_SECONDS_BETWEEN_ROLL_CALLS = 2.0
_USER = os.getuid() if hasattr(os, "getuid") else None
_PREFIX = f"s3stream-v{entry.VERSION}-{'user' if _USER is None else _USER}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = os.path.join(path, "")
        self._lock = FileLock(path / _LOCK)

    @classmethod
    def on_disk(cls, dir: Path) -> Folder:
        return cls(dir / _PREFIX)

    @classmethod
    def in_ram(cls, dir: Path) -> Folder:
        return cls(ram_home() / f"{_PREFIX}-{xxhash.xxh3_64_hexdigest(os.fsencode(dir))}")

    @classmethod
    def all_in_ram(cls) -> list[Folder]:
        return [cls(path) for path in ram_home().glob(f"{_PREFIX}-{'[0-9a-f]' * 16}")]

    def entry(self, name: str) -> str:
        return f"{self._entries}{name[0]}{os.sep}{name}"

    def roster(self, name: str) -> Path:
        return self.path / f"{name}{roster.SUFFIX}"

    def names(self, shard: str) -> list[str]:
        """Of our entries. Whatever else lies there is never counted, and never deleted."""
        if (self.path / shard).is_symlink():
            return []
        try:
            with os.scandir(self.path / shard) as files:
                return [
                    file.name
                    for file in files
                    if entry.NAME.fullmatch(file.name)
                    and file.name[0] == shard
                    and file.is_file(follow_symlinks=False)
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_private(self) -> bool:
        """It is there, and no other user could have put an entry in it."""
        try:
            found = os.lstat(self.path)
        except OSError:
            return False
        return stat.S_ISDIR(found.st_mode) and _USER in (None, found.st_uid)

    @contextlib.contextmanager
    def locked(self, patience: float = PATIENCE_SECONDS) -> Iterator[Books]:
        """Makes the folder if need be. Raises OSError, which covers a lock that is not given up in time."""
        with contextlib.ExitStack() as stack:
            for tries_left in (2, 1, 0):  # Another job may free a RAM tier just as we come to it.
                try:
                    self._make()
                    stack.enter_context(self._lock.acquire(timeout=patience, poll_interval=0.003))
                    opened = os.open(self.path / _BOOKS, os.O_RDWR | os.O_CREAT, 0o600)
                    break
                except FileNotFoundError:
                    stack.close()
                    if not tries_left:
                        raise
            file = stack.enter_context(open(opened, "r+b", buffering=0))
            books = Books(self, file)
            try:
                yield books
            except OSError:
                with contextlib.suppress(OSError):
                    books.save()
                raise
            books.save()

    def remove(self) -> None:
        """Once it has been emptied."""
        with contextlib.suppress(OSError):
            for name in (_BOOKS, _LOCK):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()

    def _make(self) -> None:
        if not self.is_private():
            parent = self.path.parent
            with contextlib.suppress(FileExistsError):
                parent.mkdir(parents=True)
                # In a place like /tmp, the next user who names the same `dir` needs a folder in it too.
                if parent.parent.stat().st_mode & 0o1002 == 0o1002:
                    parent.chmod(0o1777)
            self.path.mkdir(mode=0o700, exist_ok=True)
            if not self.is_private() and os.path.lexists(self.path):
                raise PermissionError(0, "it is a link, or belongs to another user")
        if _USER is not None and self.path.stat().st_mode & 0o077:
            self.path.chmod(0o700)


@dataclass
class Progress:
    """How far the search for entries to evict has come, since the open datasets last changed."""

    opened: str = ""
    swept: int = 0
    """Shards that hold nothing unwanted."""
    crowded: bool = False
    """Spare copies have had to make way."""
    thinned: int = 0
    """Shards that hold no spare copy."""
    roll_called_at: float = 0.0
    doubted: str = ""
    """Shards whose count may be too high."""


@dataclass
class _Tally:
    entries: int = 0
    size: int = 0
    stamp: int = 0


class Books:
    """The folder's state, for whoever holds the lock."""

    def __init__(self, folder: Folder, file: BinaryIO) -> None:
        self.folder, self._file = folder, file
        self._text = file.read(BLOCK)
        self._tallies, self.progress = _parse(self._text)
        self._touched: set[str] = set()
        self.leases: dict[str, leases.Terms] = {}
        self.rosters: dict[str, float] = {}
        """Each with the time of its last use."""
        self.uncounted: list[str] = []
        self._overheads = {"": EMPTY_BYTES}
        block = os.statvfs(folder.path).f_frsize if hasattr(os, "statvfs") else BLOCK
        # ZFS and network file systems state their largest record there, not their smallest.
        self._block = block if BLOCK <= block <= 1 << 16 else BLOCK
        self._survey()

    @property
    def used(self) -> int:
        return sum(self._overheads.values()) + sum(tally.size for tally in self._tallies.values())

    @property
    def entries(self) -> int:
        return sum(tally.entries for tally in self._tallies.values())

    @property
    def opened(self) -> set[str]:
        return {terms.roster for terms in self.leases.values()}

    @property
    def closed(self) -> list[str]:
        """The most recently used first."""
        return sorted(self.rosters.keys() - self.opened, key=self.rosters.__getitem__, reverse=True)

    def entries_in(self, shard: str) -> int:
        return self._tallies.get(shard, _Tally()).entries

    def cost(self, name: str, body_bytes: int) -> int:
        """Of a new entry."""
        return self._rounded(body_bytes + entry.TRAILER_BYTES) + BLOCK * (name[0] not in self._tallies)

    def reserve(self, name: str, body_bytes: int) -> None:
        self._touch(name[0])
        if name[0] not in self._tallies:
            (self.folder.path / name[0]).mkdir(mode=0o700)
            self._tallies[name[0]], self._overheads[name[0]] = _Tally(), BLOCK
        entry.reserve(self.folder.entry(name), body_bytes)
        self._count_in(name[0], 1, body_bytes + entry.TRAILER_BYTES)

    def delete(self, name: str, at_most: int = 1 << 62) -> None:
        """`at_most` is for a file whose size has changed since it was counted."""
        self._touch(name[0])
        path = self.folder.entry(name)
        try:
            size = os.lstat(path).st_size
            os.unlink(path)
        except FileNotFoundError:
            self.doubt(name[0])
        else:
            self._count_in(name[0], -1, min(size, at_most))

    def empty(self, shard: str) -> None:
        if shard in self._overheads:
            self._touch(shard)
            for name in self.folder.names(shard):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.folder.entry(name))
            self._tallies[shard] = _Tally()

    def doubt(self, shard: str) -> None:
        self.progress.doubted = "".join(sorted({*self.progress.doubted, shard}))

    def count(self, shard: str) -> None:
        self._touch(shard)
        self.progress.doubted = self.progress.doubted.replace(shard, "")
        self.progress.swept = self.progress.thinned = 0
        if shard in self._overheads:
            self._tallies[shard] = _Tally()
            for name in self.folder.names(shard):
                with contextlib.suppress(FileNotFoundError):
                    self._count_in(shard, 1, os.lstat(self.folder.entry(name)).st_size)

    def count_roster(self, name: str) -> None:
        found = self.folder.roster(name).stat()
        self.rosters[name], self._overheads[name] = found.st_mtime, self._rounded(found.st_size)

    def delete_roster(self, name: str) -> None:
        self.folder.roster(name).unlink(missing_ok=True)
        del self.rosters[name], self._overheads[name]
        self.progress.swept = 0

    def call_the_roll(self, *, now: bool) -> None:
        """Forget the leases of processes that died. Unless `now`, only if nobody has just done so."""
        if now or not 0 <= time.time() - self.progress.roll_called_at < _SECONDS_BETWEEN_ROLL_CALLS:
            self.progress.roll_called_at = time.time()
            for name in [name for name in self.leases if leases.remove_if_abandoned(self.folder.path / name)]:
                del self.leases[name]
        opened = xxhash.xxh3_64_hexdigest(repr(sorted(set(self.leases.values()))).encode())
        if opened != self.progress.opened:
            self.progress = Progress(
                opened, roll_called_at=self.progress.roll_called_at, doubted=self.progress.doubted
            )

    def save(self) -> None:
        for shard in self._touched & self._tallies.keys():
            path = self.folder.path / shard
            with contextlib.suppress(OSError):
                if not self._tallies[shard].entries:
                    path.rmdir()  # A folder never shrinks.
            with contextlib.suppress(FileNotFoundError):
                self._tallies[shard].stamp = path.stat().st_mtime_ns
        said = json.dumps([{shard: vars(each) for shard, each in self._tallies.items()}, vars(self.progress)])
        text = f"{xxhash.xxh3_64_hexdigest(said.encode())}{said}".encode().ljust(BLOCK)
        if self._touched or text != self._text:
            self._file.seek(0)
            self._file.write(text)

    def _survey(self) -> None:
        stamps = {}
        with os.scandir(self.folder.path) as files:
            for file in files:
                stem = file.name.removesuffix(roster.SUFFIX)
                if terms := leases.terms_of(file.name):
                    self.leases[file.name] = terms
                elif stem != file.name and entry.NAME.fullmatch(stem):
                    self.count_roster(stem)
                elif len(stem) == 1 and stem in roster.SHARDS and file.is_dir(follow_symlinks=False):
                    found = os.lstat(file.path)
                    stamps[stem], self._overheads[stem] = found.st_mtime_ns, self._rounded(found.st_size)
        self._tallies = {
            shard: each for shard, each in self._tallies.items() if each.stamp == stamps.get(shard)
        }
        self.uncounted = sorted(stamps.keys() - self._tallies.keys())

    def _touch(self, shard: str) -> None:
        if not self._touched:
            # Spoilt until they are saved, so that a kill in between leads to a recount.
            self._file.seek(0)
            self._file.write(b"?")
        self._touched.add(shard)

    def _count_in(self, shard: str, entries: int, file_bytes: int) -> None:
        tally = self._tallies[shard]
        tally.entries += entries
        tally.size += entries * self._rounded(file_bytes)

    def _rounded(self, size: int) -> int:
        return -(-size // self._block) * self._block


def _parse(text: bytes) -> tuple[dict[str, _Tally], Progress]:
    checksum, said = text[:16], text[16:].rstrip()
    with contextlib.suppress(TypeError):  # Another release keeps other books.
        if checksum == xxhash.xxh3_64_hexdigest(said).encode():
            tallies, progress = json.loads(said)
            return {shard: _Tally(**each) for shard, each in tallies.items()}, Progress(**progress)
    return {}, Progress()
