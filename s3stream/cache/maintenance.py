"""Looking at a tier and emptying it, beside running jobs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from s3stream.cache import entry, policy, roster
from s3stream.cache.folder import PATIENCE_SECONDS, Books, Folder
from s3stream.cache.roster import SHARDS

log = logging.getLogger("s3stream")


class FormUse(NamedTuple):
    form: str
    """Either "bytes" or "pixels", for programs."""
    description: str
    entries: int


class DatasetUse(NamedTuple):
    source: str
    objects: int
    forms: list[FormUse]
    """Empty where the budget left no room to list the dataset's objects."""
    is_open: bool
    last_used: float


class Usage(NamedTuple):
    entries: int
    bytes: int
    budget: int | None
    """The largest among the running jobs'."""


def usage(folder: Folder) -> Usage:
    if not folder.is_private():
        return Usage(0, 0, None)
    with _counted(folder) as books:
        budgets = [terms.budget for terms in books.leases.values()]
        return Usage(books.entries, books.used, max(budgets, default=None))


def datasets(folder: Folder) -> tuple[list[DatasetUse], int]:
    """The most recently used first, and how many entries none lists. A shared entry counts for each."""
    if not folder.is_private():
        return [], 0
    with _counted(folder) as books:
        opened, last_used = books.opened, books.rosters
    found = {}
    for name in [*sorted(opened & last_used.keys()), *books.closed]:
        if header := roster.header_of(folder.roster(name)):
            found[name] = header, dict.fromkeys(header.forms, 0)
    unlisted = 0
    for shard in SHARDS:
        names = entry.parse(folder.names(shard))
        by_any = np.zeros(len(names.forms), bool)
        for name, (_, counts) in found.items():
            listed = policy.listed_by(names, roster.members(folder.roster(name), shard))
            by_any |= listed
            for form in counts:
                counts[form] += int((names.forms[listed] == form).sum())
        unlisted += int((~by_any).sum())
    return [
        DatasetUse(
            header.title,
            header.rows,
            [
                FormUse("pixels" if form else "bytes", header.forms[form], count)
                for form, count in counts.items()
                if header.starts
            ],
            name in opened,
            last_used[name],
        )
        for name, (header, counts) in found.items()
    ], unlisted


def clear(folder: Folder) -> Usage:
    """Returns what was deleted. Running jobs keep their leases, and fill it again."""
    before = usage(folder)
    if folder.is_private():
        for shard in SHARDS:
            with folder.locked() as books:
                books.empty(shard)
        _remove_if_unused(folder)
    return before


def free_unused_ram(own: Folder | None = None) -> None:
    """Of any `dir`: after a crash, the next job of this user may be the only one to come by.

    A tier that is locked is in use, so only the one that this process has left is waited for.
    """
    for folder in Folder.all_in_ram():
        try:
            if folder.is_private():
                _remove_if_unused(folder, patience=2 if own and own.path == folder.path else 0.02)
        except OSError:
            log.debug("Could not free a RAM tier", exc_info=True)


def _remove_if_unused(folder: Folder, patience: float = PATIENCE_SECONDS) -> None:
    with folder.locked(patience) as books:
        books.call_the_roll(now=True)
        if books.leases:
            return
        for shard in SHARDS:
            books.empty(shard)
        for name in books.closed:
            books.delete_roster(name)
        books.save()
        folder.remove()


@contextlib.contextmanager
def _counted(folder: Folder) -> Iterator[Books]:
    while True:
        with folder.locked() as books:
            books.call_the_roll(now=True)
            if not books.uncounted:
                yield books
                return
            books.count(books.uncounted.pop())
