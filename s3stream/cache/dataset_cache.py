"""A dataset's cache as it travels to the workers, and the budgets that it really gets."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing.context
import multiprocessing.util
import os
import warnings
from pathlib import Path
from typing import Any

from s3stream.cache import capacity, maintenance
from s3stream.cache.folder import Folder
from s3stream.cache.options import Cache, folder, format_size
from s3stream.cache.plan import Objects, PixelForm, Plan
from s3stream.cache.session import CacheSession
from s3stream.errors import S3StreamWarning, UsageError, printable
from s3stream.process import PerProcess
from s3stream.stats import SharedCounters

log = logging.getLogger("s3stream")

SMALLEST_BUDGET = 32 << 10  # An empty tier's own files take half of it.


class DatasetCache:
    def __init__(
        self, cache: Cache, objects: Objects, pixels: PixelForm | None, counters: SharedCounters
    ) -> None:
        self._cache, self._counters = cache, counters
        if count := objects.without_etag():
            warnings.warn(
                f"{count:,} rows have no ETag, so nothing would show that they were overwritten, and they "
                "are not cached. Build the index with `s3stream index`.",
                S3StreamWarning,
                stacklevel=3,
            )
        self._plan = Plan(objects, cache.store, pixels)
        self._session: PerProcess[CacheSession] = PerProcess()
        self._leased_by: tuple[int, list[bool]] | None = None

    @property
    def keeps_pixels(self) -> bool:
        return self._plan.pixels is not None

    def open(self, *, in_worker: bool) -> CacheSession:
        """The training process holds the lease, so the dataset stays open while its workers come and go."""
        return self._session.get(self._borrow if in_worker else self._join)

    def close(self) -> None:
        self._leased_by = None
        self._session.close()

    def describe(self) -> str:
        session, parts = self._session.peek(), []
        for name, budget in (("ram", self._cache.ram), ("disk", self._cache.disk)):
            if budget:
                tier = session and getattr(session, name)
                outlook = tier.outlook_now() if tier else self._plan.outlook_alone(budget)
                where = "of RAM" if name == "ram" else "of disk"
                parts.append((self._plan.form_in_words(outlook), f"in {format_size(budget)} {where}"))
        text = ", ".join(" ".join(part) for part in parts)
        if len(parts) == 2 and parts[0][0] == "bytes" and self.keeps_pixels:
            text += " (decoded copies where RAM has room to spare)"
        return text

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), multiprocessing.context.get_spawning_popen() is not None

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        """A copy is open like a new dataset, unless it goes to a child, whose parent holds the lease."""
        attributes, is_for_child = state
        vars(self).update(attributes)
        if not is_for_child:
            self.open(in_worker=False)

    def _join(self) -> CacheSession:
        session = CacheSession(self._cache, self._plan, self._counters)
        session.join()
        self._leased_by = os.getpid(), [tier.has_lease for tier in session.tiers]
        _free_ram_at_exit(os.getpid())
        return session

    def _borrow(self) -> CacheSession:
        session = CacheSession(self._cache, self._plan, self._counters)
        parent = multiprocessing.parent_process()
        if parent and self._leased_by and self._leased_by[0] == parent.pid:
            for tier, leased in zip(session.tiers, self._leased_by[1], strict=True):
                tier.expects_lease = leased
        return session


@functools.cache
def _free_ram_at_exit(_pid: int) -> None:
    # A negative priority runs once the workers are dead, which may have held leases of their own.
    multiprocessing.util.Finalize(None, maintenance.free_unused_ram, exitpriority=-10)


def resolve_budgets(cache: object) -> Cache | None:
    """The `cache` argument, with the budgets that this machine can bear. None without RAM and disk."""
    if cache is None or cache is False:
        return None
    maintenance.free_unused_ram()
    if cache is True:
        is_remote = capacity.is_remote(home := folder(None))
        cache = Cache(ram=safe_ram(home), disk=0 if is_remote else safe_disk(home))
        why = " There is no disk tier, as that folder is on no local disk." * is_remote
        log.info("cache=True chose %s.%s", printable(repr(cache)), why)
    elif not isinstance(cache, Cache):
        raise UsageError(f'cache must be True, None or a Cache, such as Cache(ram="16GB"), not {cache!r}.')
    else:
        cache = _bearable(cache)
    ram, disk = (budget if budget >= SMALLEST_BUDGET else 0 for budget in (cache.ram, cache.disk))
    return Cache(ram=ram, disk=disk, dir=cache.dir, store=cache.store) if ram or disk else None


def safe_ram(dir: Path) -> int:
    return _ram_ceiling(dir, 0.5)[0]


def safe_disk(dir: Path) -> int:
    """Half of the room, and never so little that what is there would be evicted."""
    held = held_in(Folder.on_disk(dir))
    try:
        return max(held, (held + capacity.spare_disk(dir)) // 2)
    except OSError:
        return held


def _bearable(cache: Cache) -> Cache:
    ceiling, limit = _ram_ceiling(cache.dir, 0.8) if cache.ram else (0, "")
    if not (cache.ram or cache.disk or cache.gpu):
        message = "The Cache has no budget, so nothing is cached. Give it ram= or disk=, or pass cache=None."
        warnings.warn(message, S3StreamWarning, stacklevel=4)
    elif tiny := [budget for budget in (cache.ram, cache.disk, cache.gpu) if 0 < budget < SMALLEST_BUDGET]:
        message = f'A cache budget of {tiny[0]:,} bytes holds nothing. Give a size such as "16GB".'
        warnings.warn(message, S3StreamWarning, stacklevel=4)
    elif cache.ram > ceiling:
        message = f"The RAM cache gets {format_size(ceiling)}, not {format_size(cache.ram)}: no more fits in {limit}."
        warnings.warn(message, S3StreamWarning, stacklevel=4)
    return Cache(ram=min(cache.ram, ceiling), disk=cache.disk, dir=cache.dir, store=cache.store)


def _ram_ceiling(dir: Path, share: float) -> tuple[int, str]:
    return capacity.ram_ceiling(held_in(Folder.in_ram(dir)), share)


def held_in(tier: Folder) -> int:
    with contextlib.suppress(OSError):  # Joining will meet the same fault, and report it.
        return maintenance.usage(tier).bytes
    return 0
