"""`find_contents`, which finds the rows of a source: its loose objects, or the samples in its archives."""

from collections.abc import Callable
from typing import NamedTuple

from s3stream.index.building.archives.member_table import collect_members
from s3stream.index.building.archives.samples import SamplesInArchives
from s3stream.index.building.archives.scan_pool import ScanProgress
from s3stream.index.building.archives.sources import NamedArchives, choose_archives
from s3stream.index.building.inventory import S3InventoryReport
from s3stream.index.building.listing import Columns, list_objects, no_objects
from s3stream.index.building.selection import KeyFilter
from s3stream.index.building.summary import IndexBuildSummary
from s3stream.store import StoreFactory


class SourceContents(NamedTuple):
    """The rows that a source gives, still without labels."""

    objects: Columns
    folders: set[str]  # The top-level folders that ImageFolder would see, if requested.
    summary: IndexBuildSummary
    samples: SamplesInArchives | None  # This is None if no archive was looked into.


def find_contents(
    source: str | NamedArchives,
    key_filter: KeyFilter,
    stores: StoreFactory,
    inventory: S3InventoryReport | None,
    with_folders: bool,
    on_page: Callable[[int], object],
    on_scan: ScanProgress,
) -> SourceContents:
    """List a folder, and scan those of its archives that hold samples. Named archives need no listing."""
    if isinstance(source, str):
        listing = list_objects(inventory or stores, source, key_filter, on_page, with_folders)
        loose, folders, summary, _ = listing
        source = NamedArchives(source, choose_archives(listing, source, key_filter), is_single=False)
        if not source.archives:
            return SourceContents(loose, folders, summary, None)
    else:
        loose, folders, summary = no_objects(), set(), IndexBuildSummary(listed=len(source.archives))
    members = collect_members(stores, source, key_filter, summary, on_scan)
    # A folder is no class just because it holds archives, or lies beside them.
    holders = {archive.key.partition("/")[0] for archive in source.archives}
    folders = members.folders | (folders - holders if len(loose["key"]) else set())
    samples = SamplesInArchives(members, source.folder, summary)
    return SourceContents(samples.join(loose), folders if with_folders else set(), summary, samples)
