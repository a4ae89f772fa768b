"""Making room, a step at a time, so that the lock is never held for long.

First go the entries that no dataset lists, and overwritten versions. Then the closed dataset that was
used longest ago is forgotten, which leaves its entries unlisted. Last go spare copies. How far that has
come is in the books, so a tier that is full of open datasets says so at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from s3stream.cache import entry, policy, roster
from s3stream.cache.folder import Books
from s3stream.cache.roster import SHARDS


def step(books: Books, down_to: int, is_spare: Callable[[str], bool] | None) -> bool:
    """Towards `down_to` bytes. False once nothing more may go. Without `is_spare`, copies stay."""
    progress = books.progress
    if progress.doubted:
        books.count(progress.doubted[0])
    elif progress.swept < len(SHARDS):
        swept = progress.swept
        if _delete(books, _unwanted(books, SHARDS[swept]), down_to):
            progress.swept = swept + 1
    elif books.closed:
        books.delete_roster(books.closed[-1])
    elif is_spare and progress.thinned < len(SHARDS):
        progress.crowded = True
        finished = _delete(books, filter(is_spare, books.folder.names(SHARDS[progress.thinned])), down_to)
        progress.thinned += finished
    else:
        return False
    return True


def _unwanted(books: Books, shard: str) -> Iterable[str]:
    names = books.folder.names(shard)
    if len(names) != books.entries_in(shard):
        books.doubt(shard)
    if not names:
        return names
    members = {
        name: roster.members(books.folder.roster(name), shard) for name in {*books.opened, *books.rosters}
    }
    opened, closed = ([members[name] for name in group] for group in (books.opened, books.closed))
    for name in [name for name in books.rosters if members[name].forms is None]:
        books.delete_roster(name)  # It is damaged. If it is open, its dataset writes it again.
    return itertools.compress(names, policy.unwanted(entry.parse(names), opened, closed))


def _delete(books: Books, names: Iterable[str], down_to: int) -> bool:
    """True if none of them is left."""
    for name in names:
        if books.used <= down_to:
            return False
        books.delete(name)
    return True
