"""From the pages of a listing or an inventory to a table of the chosen objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import pyarrow as pa

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.building.selection import Selection
from s3stream.index.building.summary import Reason, Summary
from s3stream.store import ListAgain, Listed, StoreFactory

Columns = dict[str, pa.Array]
"""Not a table, so that a column can be replaced, and its memory freed, one at a time."""
Pages = Callable[[str, Callable[[str], bool]], Iterable[list[Listed]]]

_LISTED = ("key", "size", "etag")
_NO_CLASS = (Reason.EXCLUDED, Reason.NOT_INCLUDED, Reason.PARTNER, Reason.NOT_UTF8)


class Gathered(NamedTuple):
    objects: Columns
    folders: set[str]
    """Those on the first level that ImageFolder would see in a copy, if they were asked for."""
    summary: Summary


def listing(access: StoreFactory) -> Pages:
    stores = {}

    def pages(source: str, enters: Callable[[str], bool]) -> Iterable[list[Listed]]:
        if source not in stores:
            stores[source] = access.opened(source)
        with stores[source] as store:
            yield from store.pages(enters)

    return pages


def gather(
    pages: Pages,
    source: str,
    selection: Selection,
    on_page: Callable[[int], object] = lambda _: None,
    with_folders: bool = False,
) -> Gathered:
    """In no fixed order. `on_page` hears how many keys have been listed."""
    try:
        return _gather(pages(source, selection.enters), selection, on_page, with_folders)
    except ListAgain:
        pass
    return _gather(pages(source, selection.enters), selection, on_page, with_folders)


def reorder(columns: Columns, rows: object) -> None:
    for name in columns:
        columns[name] = columns[name].take(rows)
        pa.default_memory_pool().release_unused()


def _gather(
    pages: Iterable[list[Listed]], selection: Selection, on_page: Callable[[int], object], with_folders: bool
) -> Gathered:
    chunks: dict[str, list[pa.Array]] = {name: [pa.array([], schema.COLUMNS[name])] for name in _LISTED}
    folders, summary, rows = set(), Summary(), 0
    for page in pages:
        kept = []
        for listed in page:
            reason = selection.reason_against(listed)
            if reason is None:
                kept.append(listed)
            else:
                summary.leave_out(reason, listed.key)
            folder, slash, _ = listed.key.partition("/")
            if with_folders and folder and slash and reason not in _NO_CLASS:
                folders.add(folder)
        for name, values in zip(_LISTED, zip(*kept, strict=True), strict=False):
            chunks[name].append(pa.array(values, schema.COLUMNS[name]))
        if (rows := rows + len(kept)) > schema.MAX_ROWS:
            raise BadIndexError(f"There are more than {schema.MAX_ROWS:,} objects. Index them in parts.")
        summary.listed += len(page)
        on_page(summary.listed)
    summary.unmatched_globs = list(selection.unmatched)
    objects = {}
    for name in _LISTED:
        objects[name] = pa.concat_arrays(chunks.pop(name))
        pa.default_memory_pool().release_unused()
    return Gathered(objects, folders, summary)
