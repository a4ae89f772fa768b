"""A dataset's handle on the cache, and the budgets that this machine allows it."""

import contextlib
import functools
import logging
import multiprocessing.context
import multiprocessing.util
import os
import warnings
from pathlib import Path
from typing import Any

from s3stream.cache import capacity, maintenance, policy
from s3stream.cache.dataset_entries import CacheableRowsProtocol, DatasetCacheEntrySpec, PixelForm
from s3stream.cache.folder import CacheTierFolder
from s3stream.cache.options import Cache, format_size, resolve_dir
from s3stream.cache.session import CacheSession
from s3stream.errors import S3StreamWarning, UsageError, printable
from s3stream.process import ProcessLocal
from s3stream.stats import SharedCounters

log = logging.getLogger("s3stream")

SMALLEST_BUDGET = 32 << 10  # An empty tier's own files take half of it.


class DatasetCache:
    """One dataset's picklable handle on the cache. Each process opens its own `CacheSession` from it."""

    def __init__(
        self,
        cache: Cache,
        objects: CacheableRowsProtocol,
        pixels: PixelForm | None,
        counters: SharedCounters,
    ) -> None:
        self._cache, self._counters, self.keeps_pixels = cache, counters, pixels is not None
        if count := objects.without_etag():
            message = (
                f"{count:,} rows have no ETag and are not cached, because the cache could not tell if they "
                "were overwritten. Build the index with `s3stream index`."
            )
            warnings.warn(message, S3StreamWarning, stacklevel=3)
        self._has_default_dir = cache.dir == resolve_dir(None)
        self._entries = DatasetCacheEntrySpec(objects, cache.store, pixels)
        self._session: ProcessLocal[CacheSession] = ProcessLocal()
        self._lease_holder: tuple[int, list[bool]] | None = None  # Its pid, and which tiers it has leased.

    @property
    def budgets(self) -> Cache:
        return self._cache

    def open(self, *, in_worker: bool) -> CacheSession:
        """Return this process's `CacheSession`. Outside a worker, it protects the dataset from eviction."""
        return self._session.get(self._open_in_worker if in_worker else self._open_with_leases)

    def close(self) -> None:
        self._lease_holder = None
        self._session.close()

    def describe(self) -> str:
        """Return a text such as "pixels in 4.0 GB of RAM, bytes in 200.0 GB of disk"."""
        session, parts = self._session.peek(), []
        for name, budget in (("RAM", self._cache.ram), ("disk", self._cache.disk)):
            if budget:
                tier = session and (session.ram if name == "RAM" else session.disk)
                headroom = tier.current_headroom() if tier else policy.headroom(budget, [self._entries.space])
                parts.append(f"{self._entries.describe_form(headroom)} in {format_size(budget)} of {name}")
        has_copies = len(parts) == 2 and parts[0].startswith("bytes") and self.keeps_pixels
        return ", ".join(parts) + (" (decoded copies where RAM has room to spare)" if has_copies else "")

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), multiprocessing.context.get_spawning_popen() is not None

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        """Unpickle and open a cache session, except in a child process, whose parent has one open."""
        attributes, is_for_child = state
        vars(self).update(attributes)
        if not is_for_child:  # This may be another machine, with another home folder and less memory.
            cache = self._cache
            dir = resolve_dir(None) if self._has_default_dir else cache.dir
            ram = _check_budgets(Cache(ram=cache.ram, dir=dir))[0]
            ram = ram if ram >= SMALLEST_BUDGET else 0
            self._cache = Cache(ram=ram, disk=cache.disk, dir=dir, store=cache.store)
            self.open(in_worker=False)

    def _open_with_leases(self) -> CacheSession:
        session = CacheSession(self._cache, self._entries, self._counters)
        session.take_leases()
        self._lease_holder = os.getpid(), [tier.lease is not None for tier in session.tiers]
        _free_ram_at_exit(os.getpid())
        return session

    def _open_in_worker(self) -> CacheSession:
        session = CacheSession(self._cache, self._entries, self._counters)
        parent = multiprocessing.parent_process()
        if parent and self._lease_holder and self._lease_holder[0] == parent.pid:
            for tier, is_leased in zip(session.tiers, self._lease_holder[1], strict=True):
                tier.expects_lease = is_leased
        return session


@functools.cache
def _free_ram_at_exit(_pid: int) -> None:
    # With a negative priority it runs after the workers have ended, which may hold leases of their own.
    multiprocessing.util.Finalize(None, maintenance.free_unused_ram, exitpriority=-10)


def resolve_budgets(cache: object) -> Cache | None:
    """Return a dataset's `cache` argument as a `Cache` that fits this machine, or None if no RAM or disk."""
    if cache is None or cache is False:
        return None
    maintenance.free_unused_ram()
    if cache is True:
        is_remote = capacity.is_remote(dir := resolve_dir(None))
        cache = Cache(ram=default_ram_budget(dir), disk=0 if is_remote else default_disk_budget(dir))
        remark = " There is no disk tier, because that folder is not on a local disk." if is_remote else ""
        log.info("cache=True chose %s.%s", printable(repr(cache)), remark)
        ram = cache.ram
    elif isinstance(cache, Cache):
        ram, warning = _check_budgets(cache)
        if warning:
            warnings.warn(warning, S3StreamWarning, stacklevel=3)
    else:
        raise UsageError(f'cache must be True, None or a Cache, such as Cache(ram="16GB"), not {cache!r}.')
    ram, disk = (budget if budget >= SMALLEST_BUDGET else 0 for budget in (ram, cache.disk))
    return Cache(ram=ram, disk=disk, dir=cache.dir, store=cache.store) if ram or disk else None


def default_ram_budget(dir: Path) -> int:
    """Return the default RAM budget: half of the free memory, within what /dev/shm has room for."""
    return capacity.ram_ceiling(used_bytes_of(CacheTierFolder.in_ram(dir)), 0.5)[0]


def default_disk_budget(dir: Path) -> int:
    """Return the default disk budget: half of the available space, but at least what is cached already."""
    used = used_bytes_of(CacheTierFolder.on_disk(dir))
    with contextlib.suppress(OSError):
        return max(used, (used + capacity.usable_disk_bytes(dir)) // 2)
    return used


def used_bytes_of(tier: CacheTierFolder) -> int:
    """Return the bytes that a cache tier uses, or 0 if its folder cannot be read."""
    with contextlib.suppress(OSError):
        return maintenance.usage(tier).bytes
    return 0


def _check_budgets(cache: Cache) -> tuple[int, str | None]:
    """Return the RAM budget that fits this machine, and the warning that the user's budgets need, if any."""
    ceiling, limit = 0, ""
    if cache.ram:
        ceiling, limit = capacity.ram_ceiling(used_bytes_of(CacheTierFolder.in_ram(cache.dir)), 0.8)
    budgets = [budget for budget in (cache.ram, cache.disk, cache.gpu) if budget]
    warning = None
    if not budgets:
        warning = "The Cache has no budget, so nothing is cached. Give it ram= or disk=, or pass cache=None."
    elif min(budgets) < SMALLEST_BUDGET:
        warning = f'A cache budget of {min(budgets):,} bytes holds nothing. Give a size such as "16GB".'
    elif cache.ram > ceiling:
        sizes = f"{format_size(ceiling)}, not {format_size(cache.ram)}"
        warning = f"The RAM cache gets {sizes}: no more fits in {limit}."
    return min(cache.ram, ceiling), warning
