"""One process's use of the cache for one dataset. Whatever goes wrong here is a miss and one warning."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing.util
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from filelock import Timeout

from s3stream.cache import entry, maintenance, policy
from s3stream.cache.entry import Allocator, Body, EntryBody
from s3stream.cache.folder import Folder
from s3stream.cache.options import Cache
from s3stream.cache.plan import EntryKeys, Plan
from s3stream.cache.tier import Offer, Tier
from s3stream.cache.writer import Writer
from s3stream.errors import S3StreamWarning, printable
from s3stream.stats import SharedCounters

log = logging.getLogger("s3stream")

Pack = Callable[[], EntryBody | None]

_FLUSH_SECONDS = 30.0
_SECONDS_AFTER_A_REFUSAL = 1.0


class CacheHit(NamedTuple):
    body: Body
    """`bytes` for an object as it is stored; writable memory of its own for pixels."""
    is_pixels: bool
    tier: Tier | None
    """None while it is still queued."""
    after_damage: bool = False


class CacheSession:
    def __init__(self, cache: Cache, plan: Plan, counters: SharedCounters) -> None:
        self._plan, self._counters = plan, counters
        self.keys = plan.keys
        self.rejected = 0
        """Objects that this process fetched and found no room for."""
        self.disk = self._tier(Folder.on_disk(cache.dir), cache.disk, None)
        self.ram = self._tier(Folder.in_ram(cache.dir), cache.ram, self.disk.folder if self.disk else None)
        if self.ram:
            self.ram.is_freed_with_its_users = True
        self._smallest_pixels = 0
        """Of those that this process has packed."""
        self.tiers = [tier for tier in (self.ram, self.disk) if tier]
        self._trusted: list[Tier] = []
        self._check_ownership()
        self._writer = Writer(self._write, self._look_after_leases)
        # A worker ends without running `atexit`, but it does run these.
        self._at_exit = multiprocessing.util.Finalize(None, self._close, exitpriority=10)

    def join(self) -> None:
        """Mark the dataset as open, until `close`."""
        for tier in self.tiers:
            with self._forgiving(tier):
                tier.join()
        self._check_ownership()

    def expects_hit(self, keys: EntryKeys) -> bool:
        if self._writer.queued(keys.data.name):
            return True
        for tier, key in self._places(keys):
            path = tier.folder.entry(key.name)
            if os.access(path, os.F_OK) if tier is self.ram else entry.read_ahead(path):
                return True
        return False

    def read(self, keys: EntryKeys, allocate: Allocator | None = None) -> CacheHit | None:
        allocate = allocate or entry.new_buffer
        if queued := self._writer.queued(keys.data.name):
            if queued.pixels is not None:
                return CacheHit(queued.pixels.copy_into(allocate(queued.pixels.size)), True, None)
            return CacheHit(queued.data or b"", False, None)
        damaged = False
        for tier, key in self._places(keys):
            try:
                body = entry.read(tier.folder.entry(key.name), key, allocate if key is keys.pixels else None)
            except FileNotFoundError:
                continue
            except (entry.Damaged, OSError) as error:
                damaged, cause = True, "it is damaged" if isinstance(error, entry.Damaged) else error.strerror
                self._complain(tier.folder, f"has an entry that cannot be used ({cause}), and replaces it")
                continue
            if body is not None:
                return CacheHit(body, key is keys.pixels, tier, damaged)
        return None

    def record_hit(self, keys: EntryKeys, hit: CacheHit, serialize: Pack | None) -> None:
        """Count the hit, and copy it to any tier that would gain by it. `pack` gives the pixels of bytes."""
        self._counters.add("ram_hits" if (hit.tier or self.tiers[0]) is self.ram else "disk_hits")
        if hit.tier and (hit.after_damage or any(self._would_gain(tier, keys, hit) for tier in self.tiers)):
            body = bytes(hit.body)
            pixels, data = (EntryBody(body), None) if hit.is_pixels else (serialize and serialize(), body)
            self._add(Offer(keys, pixels, data, hit.after_damage))

    def add(self, keys: EntryKeys, data: bytes, serialize: Pack | None) -> None:
        """What has come from the store, and has been decoded."""
        least = min(len(data), self._smallest_pixels) if serialize else len(data)
        if all(tier.is_too_full_for(least) and not tier.has(keys) for tier in self.tiers):
            self.rejected += 1
        else:
            self._add(Offer(keys, serialize and serialize(), data, True))

    keep = add

    def slot(self, row: int) -> EntryKeys | None:
        return self.keys([row])[0]

    def is_warm(self, keys: EntryKeys) -> bool:
        """Reading the row would add nothing to the cache."""
        for tier, key in self._places(keys):
            if entry.is_published(tier.folder.entry(key.name)):
                hit = CacheHit(b"", key is keys.pixels, tier)
                return not any(self._would_gain(each, keys, hit) for each in self.tiers)
        return False

    def wait_for_recent_writes(self) -> None:
        self._writer.settle()

    def flush(self) -> None:
        self._writer.flush(_FLUSH_SECONDS)

    def close(self) -> None:
        self._at_exit()

    def _close(self) -> None:
        self._writer.close(_FLUSH_SECONDS)
        leased_ram = self.ram.folder if self.ram and self.ram.has_lease else None
        for tier in self.tiers:
            tier.leave()
        if leased_ram:
            maintenance.free_unused_ram(leased_ram)

    def _tier(self, folder: Folder, budget: int, backing: Folder | None) -> Tier | None:
        return Tier(folder, budget, self._plan, backing, partial(self._complain, folder)) if budget else None

    def _places(self, keys: EntryKeys) -> list[tuple[Tier, entry.Key]]:
        """Pixels from the disk come quicker than bytes from RAM can be decoded."""
        return [(tier, key) for key in (keys.pixels, keys.data) if key for tier in self._trusted]

    def _would_gain(self, tier: Tier, keys: EntryKeys, hit: CacheHit) -> bool:
        if time.monotonic() < tier.refused_at + _SECONDS_AFTER_A_REFUSAL:
            return False
        if not hit.is_pixels and self._plan.room_for_pixels(keys.size, tier.outlook) > self._smallest_pixels:
            return True
        return tier is not hit.tier and (tier is self.ram or not tier.has(keys))

    def _add(self, offer: Offer) -> None:
        if offer.pixels is not None:
            size = policy.footprint(offer.pixels.size) - policy.BLOCK + 1
            self._smallest_pixels = min(self._smallest_pixels or size, size)
        if max(offer.sizes) > entry.MOST_BYTES:
            self._complain(self.tiers[-1].folder, "skips an entry of more than 2 GB")
        elif not self._writer.add(offer):
            self._complain(self.tiers[-1].folder, "has stopped taking writes")

    def _write(self, offers: list[Offer]) -> None:
        homeless = len(offers)
        for tier in reversed(self.tiers):  # The disk first, as that makes the copy in RAM a spare one.
            with self._forgiving(tier):
                homeless = min(homeless, tier.put(offers))
        self.rejected += homeless
        self._check_ownership()

    def _look_after_leases(self) -> None:
        for tier in self.tiers:
            with self._forgiving(tier):
                tier.rejoin_if_need_be()

    def _check_ownership(self) -> None:
        self._trusted = [tier for tier in self.tiers if tier.folder.is_private()]

    @contextlib.contextmanager
    def _forgiving(self, tier: Tier) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            tier.refused_at = time.monotonic()
            log.debug("The cache in %s failed", printable(str(tier.folder.path)), exc_info=True)
            cause = getattr(error, "strerror", None) or repr(error)
            cause = "another process does not give up its lock" if isinstance(error, Timeout) else cause
            self._complain(tier.folder, f"cannot be written ({cause})")

    def _complain(self, folder: Folder, what: str) -> None:
        message = printable(f"The cache in {folder.path} {what}. What it lacks comes from S3.")
        if self._counters.note(f"cache-{folder.path.name}"):
            try:
                warnings.warn(message, S3StreamWarning, stacklevel=1)
            except S3StreamWarning:  # A filter has made it an error, and this may be the writer's thread.
                log.warning("%s", message)
