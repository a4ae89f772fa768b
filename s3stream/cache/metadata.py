"""A tier's metadata: how full the tier is, which datasets use it, and how far eviction has come.

The entry files are the source of truth, and the metadata file only saves counting them. Files are created
and deleted under one lock, so a shard with another mtime than the recorded one was changed from outside.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from xxhash import xxh3_64_hexdigest

from s3stream.cache import entry, leases, manifest
from s3stream.cache.folder import LOCK_TIMEOUT, CacheTierFolder
from s3stream.cache.policy import BLOCK

EMPTY_TIER_BYTES = 3 * BLOCK  # The folder, its parent and the metadata file.
_LEASE_CHECK_INTERVAL = 2.0
# The JSON keys under which the fields of EvictionState are stored, in the same order.
_EVICTION_KEYS = ("opened", "swept", "crowded", "thinned", "roll_called_at", "doubted")


@dataclass
class EvictionState:
    """The progress of a tier's search for entries to evict. It restarts when a dataset opens or closes."""

    leases_hash: str = ""
    shards_without_unused: int = 0  # This many shards, from the first, hold no unused entry.
    is_evicting_copies: bool = False  # The tier is so full that redundant copies are evicted.
    shards_without_copies: int = 0  # This many shards, from the first, hold no redundant copy.
    leases_checked_at: float = 0.0
    shards_to_recount: str = ""  # The counts of these shards may be too high.


@dataclass
class CacheShardUsage:
    """The number and total bytes of the entries in a cache subdirectory, when its mtime was `stamp`."""

    entries: int = 0
    size: int = 0
    stamp: int = 0


class LockedCacheTier:
    """The state of a cache tier while its lock is held. Entries are created and deleted only through it."""

    def __init__(self, folder: CacheTierFolder, file: BinaryIO) -> None:
        self.folder, self._file = folder, file
        self._stored = file.read(BLOCK)
        self._changed_shards: set[str] = set()
        self.leases: dict[str, leases.CacheLeaseInfo] = {}  # By file name.
        self.manifests: dict[str, float] = {}  # The time at which each was last used.
        self._overheads = {"": EMPTY_TIER_BYTES}  # The space that each manifest and shard directory takes.
        block = os.statvfs(folder.path).f_frsize if hasattr(os, "statvfs") else BLOCK
        # ZFS and network file systems report their largest record size there, not their smallest.
        self._block = block if BLOCK <= block <= 1 << 16 else BLOCK
        recorded, self.eviction = _parse(self._stored)
        mtimes = self._scan_folder()
        self._shards = {shard: usage for shard, usage in recorded.items() if usage.stamp == mtimes.get(shard)}
        self.uncounted_shards = sorted(mtimes.keys() - self._shards.keys())

    @property
    def used_bytes(self) -> int:
        return sum(self._overheads.values()) + sum(usage.size for usage in self._shards.values())

    @property
    def entries(self) -> int:
        return sum(usage.entries for usage in self._shards.values())

    @property
    def budget(self) -> int:
        """The tier's budget in bytes: the largest that any open dataset asks for, or 0 if none is open."""
        return max((lease.budget for lease in self.leases.values()), default=0)

    @property
    def open_manifests(self) -> set[str]:
        return {lease.manifest_name for lease in self.leases.values()}

    @property
    def closed_manifests(self) -> list[str]:
        """The names of closed datasets' manifests (lists of cache entries), most recently used first."""
        closed = self.manifests.keys() - self.open_manifests
        return sorted(closed, key=self.manifests.__getitem__, reverse=True)

    def entries_in(self, shard: str) -> int:
        return self._shards.get(shard, CacheShardUsage()).entries

    def space_for(self, name: str, body_bytes: int) -> int:
        """Return how many bytes a new cache entry would add, including its subdirectory if that is new."""
        return self._round_up(body_bytes + entry.TRAILER_BYTES) + BLOCK * (name[0] not in self._shards)

    def reserve(self, name: str, body_bytes: int, *, allocate_blocks: bool) -> None:
        self._begin_change(shard := name[0])
        if shard not in self._shards:
            (self.folder.path / shard).mkdir(mode=0o700)
            self._shards[shard], self._overheads[shard] = CacheShardUsage(), BLOCK
        entry.reserve(self.folder.entry_path(name), body_bytes, allocate_blocks=allocate_blocks)
        self._count(shard, +1, body_bytes + entry.TRAILER_BYTES)

    def delete(self, name: str, max_size: int = 1 << 62) -> None:
        """Delete a cache entry, and subtract its file's size, at most `max_size`, from the tier's usage."""
        self._begin_change(shard := name[0])
        try:
            size = os.lstat(path := self.folder.entry_path(name)).st_size
            os.unlink(path)
        except FileNotFoundError:
            self.recount_later(shard)
        else:
            self._count(shard, -1, min(size, max_size))

    def clear(self, shard: str) -> None:
        if shard in self._overheads:
            self._begin_change(shard)
            for name in self.folder.entry_names(shard):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.folder.entry_path(name))
            self._shards[shard] = CacheShardUsage()

    def recount_later(self, shard: str) -> None:
        self.eviction.shards_to_recount = "".join(sorted({*self.eviction.shards_to_recount, shard}))

    def recount(self, shard: str) -> None:
        self._begin_change(shard)
        self.eviction.shards_to_recount = self.eviction.shards_to_recount.replace(shard, "")
        self.eviction.shards_without_unused = self.eviction.shards_without_copies = 0
        if shard in self._overheads:
            self._shards[shard] = CacheShardUsage()
            for name in self.folder.entry_names(shard):
                with contextlib.suppress(FileNotFoundError):
                    self._count(shard, +1, os.lstat(self.folder.entry_path(name)).st_size)

    def count_manifest(self, name: str) -> None:
        status = self.folder.manifest_path(name).stat()
        self.manifests[name], self._overheads[name] = status.st_mtime, self._round_up(status.st_size)

    def delete_manifest(self, name: str) -> None:
        self.folder.manifest_path(name).unlink(missing_ok=True)
        del self.manifests[name], self._overheads[name]
        self.eviction.shards_without_unused = 0

    def check_leases(self, *, force: bool) -> None:
        """Delete dead processes' lease files. Restart the eviction search if the open datasets changed.

        Without `force`, the files are not checked if that was done in the last two seconds.
        """
        state = self.eviction
        if force or not 0 <= time.time() - state.leases_checked_at < _LEASE_CHECK_INTERVAL:
            state.leases_checked_at = time.time()
            for name in list(self.leases):
                if leases.remove_if_stale(self.folder.path / name):
                    del self.leases[name]
        leases_hash = xxh3_64_hexdigest(" ".join(sorted(set(map(str, self.leases.values())))).encode())
        if leases_hash != state.leases_hash:  # A dataset has opened or closed, so eviction starts over.
            state.leases_hash, state.is_evicting_copies = leases_hash, False
            state.shards_without_unused = state.shards_without_copies = 0

    def save(self) -> None:
        for shard in self._changed_shards & self._shards.keys():
            path = self.folder.path / shard
            with contextlib.suppress(OSError):
                if not self._shards[shard].entries:
                    path.rmdir()  # A directory keeps its size when its files are deleted.
            with contextlib.suppress(FileNotFoundError):
                self._shards[shard].stamp = path.stat().st_mtime_ns
        state = dict(zip(_EVICTION_KEYS, vars(self.eviction).values(), strict=True))
        text = json.dumps([self._shards, state], default=vars).encode()
        stored = (xxh3_64_hexdigest(text).encode() + text).ljust(BLOCK)
        if self._changed_shards or stored != self._stored:
            self._file.seek(0)
            self._file.write(stored)

    def _scan_folder(self) -> dict[str, int]:
        """Load the tier's leases and manifests, and return the mtime in ns of each entry subdirectory."""
        mtimes = {}
        with os.scandir(self.folder.path) as files:
            for file in files:
                stem = file.name.removesuffix(manifest.SUFFIX)
                if lease := leases.parse_file_name(file.name):
                    self.leases[file.name] = lease
                elif stem != file.name and entry.NAME.fullmatch(stem):
                    self.count_manifest(stem)
                elif len(stem) == 1 and stem in entry.SHARDS and file.is_dir(follow_symlinks=False):
                    status = os.lstat(file.path)
                    mtimes[stem], self._overheads[stem] = status.st_mtime_ns, self._round_up(status.st_size)
        return mtimes

    def _begin_change(self, shard: str) -> None:
        if not self._changed_shards:
            # Break the checksum until `save`, so that a kill in between leads to a recount.
            self._file.seek(0)
            self._file.write(b"?")
        self._changed_shards.add(shard)

    def _count(self, shard: str, sign: int, file_bytes: int) -> None:
        self._shards[shard].entries += sign
        self._shards[shard].size += sign * self._round_up(file_bytes)

    def _round_up(self, size: int) -> int:
        return -(-size // self._block) * self._block


@contextlib.contextmanager
def lock_tier(folder: CacheTierFolder, timeout: float = LOCK_TIMEOUT) -> Iterator[LockedCacheTier]:
    """Lock a tier and yield its metadata, which is saved at the end."""
    with folder.locked(timeout) as file:
        metadata = LockedCacheTier(folder, file)
        try:
            yield metadata
        except OSError:
            with contextlib.suppress(OSError):
                metadata.save()
            raise
        metadata.save()


def _parse(stored: bytes) -> tuple[dict[str, CacheShardUsage], EvictionState]:
    checksum, text = stored[:16], stored[16:].rstrip()
    with contextlib.suppress(TypeError, KeyError):  # Another release may store other fields.
        if checksum == xxh3_64_hexdigest(text).encode():
            shards, state = json.loads(text)
            usages = {shard: CacheShardUsage(**fields) for shard, fields in shards.items()}
            return usages, EvictionState(*(state[key] for key in _EVICTION_KEYS))
    return {}, EvictionState()
