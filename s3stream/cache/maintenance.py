"""Functions that inspect or clear a cache tier. They are safe to call while jobs use the tier."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from s3stream.cache import entry, manifest, policy
from s3stream.cache.folder import LOCK_TIMEOUT, CacheTierFolder
from s3stream.cache.metadata import LockedCacheTier, lock_tier

log = logging.getLogger("s3stream")


class CacheUsageByFormat(NamedTuple):
    """The number of cache entries that a dataset has in one format: encoded bytes or decoded pixels."""

    form: str  # Either "bytes" or "pixels".
    description: str
    entries: int


class DatasetCacheUsage(NamedTuple):
    """What a cache tier holds for one dataset."""

    source: str
    objects: int
    forms: list[CacheUsageByFormat]  # Empty if the budget left no room to list the dataset's objects.
    is_open: bool
    last_used: float


class CacheTierUsage(NamedTuple):
    """How full a cache tier is."""

    entries: int
    bytes: int
    budget: int | None  # The largest budget among the running jobs.


def usage(folder: CacheTierFolder) -> CacheTierUsage:
    if not folder.is_private():
        return CacheTierUsage(0, 0, None)
    with _lock_and_count(folder) as metadata:
        return CacheTierUsage(metadata.entries, metadata.used_bytes, metadata.budget or None)


def datasets(folder: CacheTierFolder) -> tuple[list[DatasetCacheUsage], int]:
    """Return each dataset's usage of a cache tier, and the number of entries that belong to no dataset.

    An entry that several datasets share is counted for all of them.
    """
    if not folder.is_private():
        return [], 0
    with _lock_and_count(folder) as metadata:
        opened, last_used = metadata.open_manifests, metadata.manifests
    names = [*sorted(opened & last_used.keys()), *metadata.closed_manifests]
    headers = {name: header for name in names if (header := manifest.read_header(folder.manifest_path(name)))}
    counts = {name: dict.fromkeys(header.forms, 0) for name, header in headers.items() if header.offsets}
    unlisted = 0
    for shard in entry.SHARDS:
        entries = entry.parse_names(folder.entry_names(shard))
        listed_by_any = np.zeros(len(entries.forms), bool)
        for name, count_by_form in counts.items():
            listed = policy.listed_by(entries, manifest.read_shard(folder.manifest_path(name), shard))
            listed_by_any |= listed
            for form in count_by_form:
                count_by_form[form] += int((entries.forms[listed] == form).sum())
        unlisted += int((~listed_by_any).sum())
    usages = []
    for name, header in headers.items():
        forms = [
            CacheUsageByFormat("pixels" if form else "bytes", header.forms[form], count)
            for form, count in counts.get(name, {}).items()
        ]
        usages.append(DatasetCacheUsage(header.title, header.rows, forms, name in opened, last_used[name]))
    return usages, unlisted


def clear(folder: CacheTierFolder) -> CacheTierUsage:
    """Delete all of a cache tier's entries, and return its earlier usage. Running jobs refill the tier."""
    before = usage(folder)
    if folder.is_private():
        for shard in entry.SHARDS:
            with lock_tier(folder) as metadata:
                metadata.clear(shard)
        _remove_if_unused(folder, LOCK_TIMEOUT)
    return before


def free_unused_ram(just_closed: CacheTierFolder | None = None) -> None:
    """Delete this user's RAM cache folders that no process has open, including those that a killed job left.

    Folders that another process has locked are skipped. Only for `just_closed`, the folder that this process
    has just stopped using, does it wait up to two seconds for the lock.
    """
    for folder in CacheTierFolder.all_in_ram():
        try:
            if folder.is_private():
                _remove_if_unused(folder, 2 if just_closed and just_closed.path == folder.path else 0.02)
        except OSError:
            log.debug("Could not free a RAM tier", exc_info=True)


def _remove_if_unused(folder: CacheTierFolder, timeout: float) -> None:
    with lock_tier(folder, timeout) as metadata:
        metadata.check_leases(force=True)
        if metadata.leases:
            return
        for shard in entry.SHARDS:
            metadata.clear(shard)
        for name in metadata.closed_manifests:
            metadata.delete_manifest(name)
        metadata.save()
        folder.remove()


@contextlib.contextmanager
def _lock_and_count(folder: CacheTierFolder) -> Iterator[LockedCacheTier]:
    """Lock a cache tier, and yield its metadata once its usage is counted. It unlocks between counts."""
    while True:
        with lock_tier(folder) as metadata:
            metadata.check_leases(force=True)
            if not metadata.uncounted_shards:
                yield metadata
                return
            metadata.recount(metadata.uncounted_shards.pop())
