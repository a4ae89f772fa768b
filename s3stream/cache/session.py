"""The interface through which a dataset reads and fills the cache."""

import contextlib
import logging
import multiprocessing.util
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from filelock import Timeout

from s3stream.cache import entry, maintenance, policy
from s3stream.cache.dataset_entries import DatasetCacheEntrySpec
from s3stream.cache.entry import Allocator, Buffer, CacheKey, EntryBody
from s3stream.cache.folder import CacheTierFolder
from s3stream.cache.options import Cache
from s3stream.cache.tier import CacheTierWriter
from s3stream.cache.writer import BackgroundCacheWriter, CacheWriteRequest
from s3stream.errors import S3StreamWarning, printable
from s3stream.stats import SharedCounters

log = logging.getLogger("s3stream")

# Returns the entry body of an object's decoded pixels, or None if they cannot be serialized.
PixelSerializer = Callable[[], EntryBody | None]

RECENT_WRITES_TIMEOUT = 0.25
_FLUSH_TIMEOUT = 30.0
_PAUSE_AFTER_REJECTION = 1.0  # For this many seconds, no hits are copied to a tier that rejected a write.


@dataclass(slots=True)
class CacheHit:
    """An entry that was read from the cache."""

    body: Buffer  # Writable memory for pixels, and `bytes` for an object as it is stored.
    is_pixels: bool
    tier: CacheTierWriter | None  # None if the entry still waits to be written.
    needs_repair: bool = False  # Another entry of the same object was corrupt.


class CacheSession:
    """One process's access to the cache for one dataset. Cache failures become misses and warnings."""

    def __init__(self, cache: Cache, dataset: DatasetCacheEntrySpec, counters: SharedCounters) -> None:
        self._dataset, self._counters = dataset, counters
        self.keys, self.keeps_bytes = dataset.keys, dataset.keeps_bytes
        self.rejected = 0  # The number of objects that this process fetched and found no room for.
        self._smallest_pixels = 0  # The size of the smallest pixel entry that this process has made.
        self.ram = self.disk = None
        if cache.disk:
            self.disk = CacheTierWriter(CacheTierFolder.on_disk(cache.dir), cache.disk, dataset, self._warn)
        if cache.ram:
            self.ram = CacheTierWriter(CacheTierFolder.in_ram(cache.dir), cache.ram, dataset, self._warn)
            self.ram.is_ram, self.ram.backing = True, self.disk.folder if self.disk else None
        self.tiers = [tier for tier in (self.ram, self.disk) if tier]
        self._update_search_order()
        self._writer = BackgroundCacheWriter(self._write, self._reopen_tiers)
        # A worker process exits without running `atexit` functions, but it does run these finalizers.
        self._finalizer = multiprocessing.util.Finalize(None, self._close, exitpriority=10)

    def take_leases(self) -> None:
        """Mark the dataset as open until `close`, which protects its entries from eviction."""
        for tier in self.tiers:
            with self._errors_as_warnings(tier):
                tier.open()
        self._update_search_order()

    def expects_hit(self, keys: CacheKey) -> bool:
        """Return whether the cache has a file for the object. `read` can still find that it is unusable."""
        if keys.name in self._writer.queue:
            return True
        for tier, is_fallback in self._search_order:
            name = keys.data.name if is_fallback else keys.name
            if tier.folder.has(name) if tier.is_ram else entry.read_ahead(tier.folder.entry_path(name)):
                return True
        return False

    def read(self, keys: CacheKey, allocate: Allocator | None = None) -> CacheHit | None:
        """Return an object's decoded pixels from the cache, or else its encoded bytes, or None for a miss.

        Pixels are read into the start of `allocate(size)`, which is called once for each file that is tried.
        """
        allocate = allocate or _new_buffer
        if queued := self._writer.queue.get(keys.name):
            if queued.pixels is not None:
                return CacheHit(queued.pixels.copy_into(allocate(queued.pixels.size)), True, None)
            return CacheHit(queued.data or b"", False, None)
        needs_repair = False
        for tier, is_fallback in self._search_order:
            key = keys.data if is_fallback else keys
            try:
                if (body := entry.read(tier.folder.entry_path(key.name), key, allocate)) is not None:
                    return CacheHit(body, bool(key.recipe), tier, needs_repair)
            except FileNotFoundError:
                pass
            except (entry.CorruptCacheEntryError, OSError) as error:
                needs_repair, cause = True, getattr(error, "strerror", "it is damaged")
                self._warn(tier.folder, f"has an entry that cannot be used ({cause}), and replaces it")
        return None

    def record_hit(self, keys: CacheKey, hit: CacheHit, serialize: PixelSerializer | None) -> None:
        """Count a cache hit, and queue it for tiers that lack it. Call this before `hit.body` changes."""
        self._counters.add("ram_hits" if (hit.tier or self.tiers[0]).is_ram else "disk_hits")
        if hit.tier and (hit.needs_repair or self._should_copy(keys, hit.tier, hit.is_pixels)):
            body = bytes(hit.body)
            pixels: EntryBody | None
            if hit.is_pixels:
                pixels, data = EntryBody(body), None
            else:
                pixels, data = serialize and serialize(), body
            self._enqueue(CacheWriteRequest(keys, pixels, data, overwrite=hit.needs_repair))

    def add(self, keys: CacheKey, data: bytes, serialize: PixelSerializer | None) -> None:
        """Cache an object that has been fetched from the store and decoded without an error."""
        smallest = min(len(data), self._smallest_pixels) if serialize else len(data)
        if all(
            tier.is_too_full_for(smallest) and not tier.folder.can_serve(keys.name) for tier in self.tiers
        ):
            self.rejected += 1
        else:
            self._enqueue(CacheWriteRequest(keys, serialize and serialize(), data, overwrite=True))

    def is_warm(self, keys: CacheKey) -> bool:
        """Return whether the object is cached, and a read would not copy it to a tier or add its pixels."""
        for tier, is_fallback in self._search_order:
            key = keys.data if is_fallback else keys
            if entry.is_published(tier.folder.entry_path(key.name)):
                return not self._should_copy(keys, tier, bool(key.recipe))
        return False

    def wait_for_recent_writes(self) -> None:
        """Wait briefly for a batch's last entries to be written, as another worker may read them next."""
        self._writer.wait_for_new_entries(RECENT_WRITES_TIMEOUT)

    def flush(self) -> None:
        self._writer.flush(_FLUSH_TIMEOUT)

    def close(self) -> None:
        self._finalizer()

    def _close(self) -> None:
        self._writer.close(_FLUSH_TIMEOUT)
        leased_ram = self.ram.folder if self.ram and self.ram.lease else None
        for tier in self.tiers:
            tier.release_lease()
        if leased_ram:
            maintenance.free_unused_ram(leased_ram)

    def _update_search_order(self) -> None:
        """Set the order of cache lookups: decoded pixels (if used) in RAM and on disk, then encoded bytes."""
        trusted = [tier for tier in self.tiers if tier.folder.is_private()]
        # Reading pixels from the disk is quicker than decoding bytes from RAM.
        fallbacks = (False, True) if self._dataset.keeps_pixels else (False,)
        self._search_order = [(tier, is_fallback) for is_fallback in fallbacks for tier in trusted]

    def _should_copy(self, keys: CacheKey, source: CacheTierWriter, is_pixels: bool) -> bool:
        """Return whether to write a cache hit again: to a tier that lacks it, or as pixels if they fit."""
        for tier in self.tiers:
            wants_pixels = (
                not is_pixels
                and self._dataset.max_pixel_bytes(keys.size, tier.headroom) > self._smallest_pixels
            )
            if tier is source and not wants_pixels:
                continue
            is_paused = time.monotonic() < tier.last_rejection + _PAUSE_AFTER_REJECTION
            if not is_paused and (wants_pixels or tier.is_ram or not tier.folder.can_serve(keys.name)):
                return True
        return False

    def _enqueue(self, request: CacheWriteRequest) -> None:
        if request.pixels is not None:
            size = policy.footprint(request.pixels.size) - policy.BLOCK + 1
            self._smallest_pixels = min(self._smallest_pixels or size, size)
        if max(request.sizes) > entry.MAX_BODY_BYTES:
            self._warn(self.tiers[-1].folder, "skips an entry of more than 2 GB")
        elif not self._writer.add(request):
            self._warn(self.tiers[-1].folder, "has stopped taking writes")

    def _write(self, requests: list[CacheWriteRequest]) -> None:
        rejected = len(requests)
        for tier in reversed(self.tiers):  # The disk comes first, which makes the copy in RAM redundant.
            with self._errors_as_warnings(tier):
                rejected = min(rejected, tier.write(requests))
        self.rejected += rejected
        self._update_search_order()

    def _reopen_tiers(self) -> None:
        for tier in self.tiers:
            with self._errors_as_warnings(tier):
                tier.reopen_if_needed()

    @contextlib.contextmanager
    def _errors_as_warnings(self, tier: CacheTierWriter) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            tier.last_rejection = time.monotonic()
            log.debug("The cache in %s failed", printable(str(tier.folder.path)), exc_info=True)
            cause = getattr(error, "strerror", None) or repr(error)
            cause = "another process does not release its lock" if isinstance(error, Timeout) else cause
            self._warn(tier.folder, f"cannot be written ({cause})")

    def _warn(self, folder: CacheTierFolder, problem: str) -> None:
        """Warn of a problem with a cache tier, at most once per dataset and tier across all processes."""
        message = printable(
            f"The cache in {folder.path} {problem}. Objects that are not cached come from S3."
        )
        if self._counters.add_to_set(f"cache-{folder.path.name}"):
            try:
                warnings.warn(message, S3StreamWarning, stacklevel=1)
            except S3StreamWarning:  # A filter has made it an error, which must not end the writer's thread.
                log.warning("%s", message)


def _new_buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # Unlike a bytearray, it is not filled with zeros first.
