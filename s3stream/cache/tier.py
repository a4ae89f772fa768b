"""Admission to a cache tier: which entries are written, and how room is made for them."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from s3stream.cache import entry, eviction, manifest, policy
from s3stream.cache.capacity import usable_disk_bytes
from s3stream.cache.dataset_entries import DatasetCacheEntrySpec
from s3stream.cache.entry import CacheKey, EntryBody, ObjectIds
from s3stream.cache.folder import LOCK_TIMEOUT, CacheTierFolder
from s3stream.cache.leases import CacheLease, CacheLeaseInfo
from s3stream.cache.metadata import EMPTY_TIER_BYTES, LockedCacheTier, lock_tier
from s3stream.cache.options import format_size
from s3stream.cache.writer import CacheWriteRequest

_MAX_SECONDS_LOCKED = 0.2
_SECONDS_ASSUMED_FULL = 10.0
_MAX_CLOSED_MANIFESTS = 64

_NewEntry = tuple[CacheKey, EntryBody]


class _FullTierSnapshot(NamedTuple):
    """The state of a cache tier when it last had no room for an entry."""

    free_bytes: int
    time: float
    folder_mtime: int  # It changes when a dataset opens or closes, and when the cache is cleared.


class CacheTierWriter:
    """Writes one dataset's entries to the RAM or disk tier, and holds the lease that stops their eviction.

    Reads do not use this class. Its methods can raise OSError. `warn` is called with the tier's folder and a
    description of a problem.
    """

    def __init__(
        self,
        folder: CacheTierFolder,
        budget: int,
        dataset: DatasetCacheEntrySpec,
        warn: Callable[[CacheTierFolder, str], None],
    ) -> None:
        self.folder, self._dataset, self._warn = folder, dataset, warn
        self.is_ram = False
        self.backing: CacheTierFolder | None = None
        """The tier below. What that holds is a redundant copy here."""
        self.headroom = policy.headroom(budget, [dataset.space])  # As last seen under the lock.
        self.last_rejection = -math.inf  # The time at which a write last failed or found no room.
        self.lease: CacheLease | None = None
        self.expects_lease = False  # This process or its parent has taken a lease, which should still exist.
        self._lease_info = CacheLeaseInfo(dataset.manifest_name, budget, dataset.space)
        self._manifest_path = folder.manifest_path(dataset.manifest_name)
        self._last_full: _FullTierSnapshot | None = None
        self._open_tries_left = 0
        self._lock_timeout = LOCK_TIMEOUT

    def open(self, tries: int = 3) -> None:
        """Register the dataset in this tier, by creating its lease and its manifest (its list of entries).

        This makes the first of `tries` attempts. If it fails, `reopen_if_needed` makes the others.
        """
        self._open_tries_left = tries - 1
        header = manifest.read_header(self._manifest_path) if self.folder.is_private() else None
        ids = None if header and header.offsets else self._object_ids()  # Slow, so not under the lock.
        with lock_tier(self.folder, self._lock_timeout) as metadata:
            metadata.check_leases(force=True)
            self._take_lease(metadata)
            if ids is not None or self._dataset.manifest_name not in metadata.manifests:
                self._write_manifest(metadata, ids)
            os.utime(self._manifest_path)
            for name in metadata.closed_manifests[_MAX_CLOSED_MANIFESTS:]:
                metadata.delete_manifest(name)
            self._update_limit(metadata)
        self._open_tries_left = 0

    def reopen_if_needed(self) -> None:
        """Retry a failed `open`, or open again if the dataset's lease file is gone but its folder is not."""
        if self._open_tries_left:
            self.open(self._open_tries_left)
        elif self.lease and not self.lease.path.exists() and self.folder.is_private():
            self.open()

    def release_lease(self) -> None:
        lease, self.lease = self.lease, None
        if lease:
            lease.release()
            with contextlib.suppress(OSError):
                os.utime(self._manifest_path)

    def current_headroom(self) -> policy.CacheHeadroom:
        """Return the tier's spare bytes per row once all datasets that are open now are fully cached."""
        with contextlib.suppress(OSError):
            if self.lease and self.lease.path.exists():
                with lock_tier(self.folder, timeout=1) as metadata:
                    self._update_limit(metadata)
        return self.headroom

    def is_too_full_for(self, size: int) -> bool:
        """Return whether a recent write found too little room for `size` bytes. It does not lock the tier."""
        full = self._last_full
        if full is None or size <= full.free_bytes or time.monotonic() > full.time + _SECONDS_ASSUMED_FULL:
            return False
        try:
            return os.stat(self.folder.path).st_mtime_ns == full.folder_mtime
        except OSError:
            return False

    def write(self, requests: Iterable[CacheWriteRequest]) -> int:
        """Write the entries that fit. Return how many objects remain uncached here and in the tier below."""
        waiting, rejected = deque(requests), 0
        while waiting:
            # After one timeout, later writes wait only briefly, until the lock is obtained again.
            timeout, self._lock_timeout = self._lock_timeout, 0.1
            with lock_tier(self.folder, timeout) as metadata:
                self._lock_timeout = LOCK_TIMEOUT
                admitted, newly_rejected = self._admit_some(metadata, waiting)
            rejected += newly_rejected
            for key, body in admitted:
                with contextlib.suppress(FileNotFoundError):  # The tier was cleared meanwhile.
                    entry.publish(self.folder.entry_path(key.name), key, body)
            if waiting and not admitted:
                time.sleep(0.005)  # Other processes poll for the lock, and need a chance to get it.
        return rejected

    def _admit_some(
        self, metadata: LockedCacheTier, waiting: deque[CacheWriteRequest]
    ) -> tuple[list[_NewEntry], int]:
        """Pop requests from `waiting` and reserve their files, holding the tier's lock only briefly.

        Return the (key, body) pairs to write, and how many objects were rejected and are not cached here or
        below.
        """
        deadline = time.monotonic() + _MAX_SECONDS_LOCKED
        self._ensure_registered(metadata)
        if metadata.uncounted_shards:
            while metadata.uncounted_shards and time.monotonic() < deadline:
                metadata.recount(metadata.uncounted_shards.pop())
            return [], 0
        limit = self._update_limit(metadata)
        admitted, rejected = [], 0
        # If the lock's file is deleted, two processes can hold the lock. A small quota keeps that harmless.
        quota = limit // 50
        while waiting and quota >= 0 and time.monotonic() < deadline:
            request = waiting[0]
            chosen = self._choose_form(request)
            outcome = self._reserve(metadata, *chosen, limit) if chosen else "rejected"
            if outcome == "retry":
                continue
            waiting.popleft()
            if chosen is None or outcome == "rejected":
                rejected += not (self.folder.can_serve(request.key.name) or self._is_backed(request.key.name))
                continue
            key, body = chosen
            if (
                outcome == "created"
                or request.overwrite
                or not entry.is_published(self.folder.entry_path(key.name))
            ):
                admitted.append(chosen)
                quota -= body.size
        return admitted, rejected

    def _choose_form(self, request: CacheWriteRequest) -> _NewEntry | None:
        key = request.key
        if key.recipe and request.pixels is not None:
            limit = self._dataset.max_pixel_bytes(key.size, self.headroom)
            if policy.footprint(request.pixels.size) <= limit or self._is_backed(key.name):
                return key, request.pixels
        return None if request.data is None else (key.data, EntryBody(request.data))

    def _reserve(
        self, metadata: LockedCacheTier, key: CacheKey, body: EntryBody, limit: int
    ) -> Literal["created", "exists", "retry", "rejected"]:
        """Try to create the empty file for a cache entry, keeping the tier within `limit` bytes.

        Returns:
            "created" if the file was made, "exists" if one of the right size was already there, "retry" if a
            step of eviction ran and the caller should call again, or "rejected" if the entry will not be
            stored.
        """
        if self._has_reusable_file(metadata, key.name, body.size + entry.TRAILER_BYTES):
            return "exists"
        needed, budget = metadata.space_for(key.name, body.size), metadata.budget
        fits = metadata.used_bytes + needed <= limit
        is_evicting_copies = metadata.eviction.is_evicting_copies
        is_copy = (is_evicting_copies or not fits) and self._is_redundant(key.name)
        if needed + EMPTY_TIER_BYTES > budget:
            problem = f"has a budget of {format_size(budget)}, and skips an entry of {format_size(needed)}"
            self._warn(self.folder, problem)
        elif is_copy and is_evicting_copies:
            pass
        elif fits:
            try:
                # Where free space sets the limit, the file must take its blocks now. Otherwise other writers
                # would count them as free until it is published, and together fill the disk.
                metadata.reserve(key.name, body.size, allocate_blocks=limit < budget)
                if is_evicting_copies and self._is_superseded(key.data.name):
                    metadata.delete(key.data.name)
                return "created"
            except OSError as error:  # A quota is reached, or no inode is left. Other entries still count.
                self._warn(self.folder, f"cannot be written ({error.strerror})")
        elif self._can_replace_bytes(key, metadata.used_bytes + needed - limit):
            metadata.delete(key.data.name)
            return "retry"
        # Evict a little more than is needed, because each step lists a shard.
        elif eviction.step(metadata, limit - needed - limit // 256, None if is_copy else self._is_redundant):
            return "retry"
        else:
            if limit < budget:
                self._warn(self.folder, "stops growing, as its disk is nearly full")
            if not is_copy:
                mtime = os.stat(self.folder.path).st_mtime_ns
                self._last_full = _FullTierSnapshot(limit - metadata.used_bytes, time.monotonic(), mtime)
        self.last_rejection = time.monotonic()
        return "rejected"

    def _has_reusable_file(self, metadata: LockedCacheTier, name: str, size: int) -> bool:
        """Return whether the entry's file exists with the right size. A file of another size is deleted."""
        try:
            if os.lstat(self.folder.entry_path(name)).st_size == size:
                return True  # It may be corrupt, left by a killed process, or being written by another one.
        except FileNotFoundError:
            return False
        metadata.delete(name, max_size=size)
        metadata.recount_later(name[0])
        return False

    def _can_replace_bytes(self, key: CacheKey, shortfall: int) -> bool:
        """Return whether the object has unneeded encoded bytes here, of at least `shortfall` in size."""
        frees_enough = bool(key.recipe) and shortfall <= policy.footprint(key.size)
        return frees_enough and self._pixels_suffice() and self.folder.has(key.data.name)

    def _is_backed(self, name: str) -> bool:
        return self.backing is not None and self.backing.can_serve(name)

    def _is_redundant(self, name: str) -> bool:
        """Return whether the cache entry `name` could be deleted without causing another download.

        That is so if the disk tier below has the object. If this tier has both its pixels and its encoded
        bytes, the bytes are redundant when all open datasets read those pixels. Otherwise the pixels are.
        """
        if name == (bytes_name := entry.with_form(name)):
            return self._is_superseded(name) or self._is_backed(name)
        return (not self._pixels_suffice() and self.folder.has(bytes_name)) or self._is_backed(name)

    def _is_superseded(self, bytes_name: str) -> bool:
        """Return whether this tier has both an object's bytes and the pixels that all open datasets read."""
        pixels_name = entry.with_form(bytes_name, self._dataset.form)
        return self._pixels_suffice() and self.folder.has(bytes_name) and self.folder.has(pixels_name)

    def _pixels_suffice(self) -> bool:
        """Return whether all open datasets cache the same decoded pixels, and so need no encoded bytes."""
        return self._dataset.keeps_pixels and self.headroom.recipes == 1

    def _update_limit(self, metadata: LockedCacheTier) -> int:
        """Return this RAM or disk tier's size limit in bytes: its budget, or less if free space is short.

        Also update `self.headroom`: the bytes per row to spare once all open datasets are fully cached.
        """
        limit = max(min(metadata.budget, metadata.used_bytes + usable_disk_bytes(self.folder.path)), 0)
        spaces = {lease.manifest_name: lease.space for lease in metadata.leases.values()}
        self.headroom = policy.headroom(limit, spaces.values(), len(set(map(manifest.forms_hash, spaces))))
        return limit

    def _ensure_registered(self, metadata: LockedCacheTier) -> None:
        """Create the dataset's lease and manifest files if missing. A worker relies on its parent's lease."""
        metadata.check_leases(force=False)
        if self._lease_info not in metadata.leases.values():
            if self.expects_lease:
                self._warn(self.folder, "was deleted, and starts empty again")
            elif self.is_ram and not self._open_tries_left:
                problem = "is freed whenever the workers end, as the dataset was closed. Make a new dataset"
                self._warn(self.folder, problem)
            self._take_lease(metadata)
        if self._dataset.manifest_name not in metadata.manifests:
            self._write_manifest(metadata, self._object_ids())

    def _take_lease(self, metadata: LockedCacheTier) -> None:
        self.release_lease()
        self.lease, self.expects_lease = CacheLease(self.folder.path, self._lease_info), True
        metadata.leases[self.lease.path.name] = self._lease_info
        metadata.check_leases(force=False)

    def _object_ids(self) -> ObjectIds | None:
        """Return the dataset's sorted object IDs, or None if they need over a quarter of the budget."""
        fits = 8 * self._dataset.manifest.rows <= self._lease_info.budget // 4
        return self._dataset.sorted_object_ids() if fits else None

    def _write_manifest(self, metadata: LockedCacheTier, ids: ObjectIds | None) -> None:
        room = budget = metadata.budget
        # Closed datasets make room at the first write, but only if this manifest has its IDs.
        if not metadata.closed_manifests:
            room = max(budget - metadata.used_bytes, 0) + max(budget // 50, policy.BLOCK)
        fits = ids is not None and ids.nbytes <= room
        manifest.write(self._manifest_path, self._dataset.manifest, ids if fits else None)
        metadata.count_manifest(self._dataset.manifest_name)
        metadata.eviction.shards_without_unused = 0
