"""Eviction, in small steps, so that a tier's lock is never held for long.

1. Unused entries go: those that no manifest lists, and versions that were overwritten.
2. The manifest of the least recently used closed dataset goes, which makes its entries unused.
3. Redundant copies go: those whose loss costs no GET.

The progress is saved in the tier's metadata, so a tier that is full of open datasets says so at once.
"""

import itertools
from collections.abc import Callable, Iterable

from s3stream.cache import entry, manifest, policy
from s3stream.cache.entry import SHARDS
from s3stream.cache.metadata import LockedCacheTier


def step(metadata: LockedCacheTier, target_bytes: int, is_redundant: Callable[[str], bool] | None) -> bool:
    """Evict one step towards a tier size of `target_bytes`. Return False if nothing more can be evicted.

    `is_redundant(name)` tells whether an entry's object is also cached elsewhere. If it is None, such entries
    stay.
    """
    state = metadata.eviction
    if state.shards_to_recount:
        metadata.recount(state.shards_to_recount[0])
    elif (done := state.shards_without_unused) < len(SHARDS):
        if _delete(metadata, _unused_entries(metadata, SHARDS[done]), target_bytes):
            state.shards_without_unused = done + 1
    elif closed := metadata.closed_manifests:
        metadata.delete_manifest(closed[-1])
    elif is_redundant and (done := state.shards_without_copies) < len(SHARDS):
        state.is_evicting_copies = True
        if _delete(metadata, filter(is_redundant, metadata.folder.entry_names(SHARDS[done])), target_bytes):
            state.shards_without_copies = done + 1
    else:
        return False
    return True


def _unused_entries(metadata: LockedCacheTier, shard: str) -> Iterable[str]:
    names = metadata.folder.entry_names(shard)
    if len(names) != metadata.entries_in(shard):
        metadata.recount_later(shard)
    if not names:
        return names

    def read(name: str) -> manifest.DatasetKeepListShard:
        listed = manifest.read_shard(metadata.folder.manifest_path(name), shard)
        if listed.forms is None and name in metadata.manifests:
            metadata.delete_manifest(name)  # It is corrupt. An open dataset writes its manifest again.
        return listed

    opened, closed = list(map(read, metadata.open_manifests)), list(map(read, metadata.closed_manifests))
    return itertools.compress(names, policy.unused(entry.parse_names(names), opened, closed))


def _delete(metadata: LockedCacheTier, names: Iterable[str], target_bytes: int) -> bool:
    """Delete the entries in `names` until the tier fits `target_bytes`. Return whether all were deleted."""
    for name in names:
        if metadata.used_bytes <= target_bytes:
            return False
        metadata.delete(name)
    return True
