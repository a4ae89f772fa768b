"""One process's share in one tier, for one dataset: its lease, and its writes. Reading needs neither."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from s3stream.cache import entry, eviction, policy, roster
from s3stream.cache.capacity import spare_disk
from s3stream.cache.entry import EntryBody, Key, Marks
from s3stream.cache.folder import EMPTY_BYTES, PATIENCE_SECONDS, Books, Folder
from s3stream.cache.leases import Lease, Terms
from s3stream.cache.options import format_size
from s3stream.cache.plan import EntryKeys, Plan

_TURN_SECONDS = 0.2
_SECONDS_TAKEN_FOR_FULL = 10.0
_CLOSED_ROSTERS = 64


class Offer(NamedTuple):
    slot: EntryKeys
    pixels: EntryBody | None
    data: bytes | None
    replaces: bool
    """Whatever lies under these names is of no use."""

    @property
    def sizes(self) -> tuple[int, int]:
        return self.pixels.size if self.pixels else 0, len(self.data or b"")


class _Grant(NamedTuple):
    key: Key
    body: EntryBody


class _Full(NamedTuple):
    room: int
    at: float
    stamp: int
    """Of the folder. It changes when a dataset opens or closes, and when the cache is cleared."""


class Tier:
    """Its methods raise OSError. `backing` is the tier below: what that holds is a spare copy here."""

    def __init__(
        self, folder: Folder, budget: int, plan: Plan, backing: Folder | None, complain: Callable[[str], None]
    ) -> None:
        self.folder, self._plan, self._backing, self._complain = folder, plan, backing, complain
        self.terms = Terms(plan.roster.name, budget, plan.demand)
        self.outlook = plan.outlook_alone(budget)
        """As last seen under the lock."""
        self.refused_at = -math.inf
        self._full: _Full | None = None
        self._joins_left = 0
        self.is_freed_with_its_users = False
        self.expects_lease = False
        """A lease on these terms should be there: this process's own, or its parent's."""
        self._lease: Lease | None = None
        self._patience = PATIENCE_SECONDS

    @property
    def has_lease(self) -> bool:
        return self._lease is not None

    def outlook_now(self) -> policy.Outlook:
        """Datasets that were opened after this one count too."""
        with contextlib.suppress(OSError):
            if self._lease and self._lease.path.exists():
                with self.folder.locked(1) as books:
                    self._limit(books)
        return self.outlook

    def is_too_full_for(self, size: int) -> bool:
        """Without the lock, for which the workers of a full cache would otherwise queue all epoch."""
        full = self._full
        if full is None or size <= full.room or time.monotonic() > full.at + _SECONDS_TAKEN_FOR_FULL:
            return False
        try:
            return os.stat(self.folder.path).st_mtime_ns == full.stamp
        except OSError:
            return False

    def join(self, tries: int = 3) -> None:
        self._joins_left = tries - 1
        header = roster.header_of(self._roster_path) if self.folder.is_private() else None
        marks = None if header and header.starts else self._marks()  # Slow, so not under the lock.
        with self.folder.locked(self._patience) as books:
            books.call_the_roll(now=True)
            self._take_lease(books)
            if marks is not None or self.terms.roster not in books.rosters:
                self._enrol(books, marks)
            os.utime(self._roster_path)
            for name in books.closed[_CLOSED_ROSTERS:]:
                books.delete_roster(name)
            self._limit(books)
        self._joins_left = 0

    def rejoin_if_need_be(self) -> None:
        """After a deletion, only once the folder is back: its owner may have wanted it gone."""
        if self._joins_left:
            self.join(self._joins_left)
        elif self._lease and not self._lease.path.exists() and self.folder.is_private():
            self.join()

    def leave(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.end()
            with contextlib.suppress(OSError):
                os.utime(self._roster_path)

    def put(self, offers: Iterable[Offer]) -> int:
        """Returns how many found no place, neither here nor below."""
        waiting, homeless = deque(offers), 0
        while waiting:
            patience, self._patience = self._patience, 0.1  # Once the lock seems stuck, we only knock.
            with self.folder.locked(patience) as books:
                self._patience = PATIENCE_SECONDS
                grants, refused = self._take_turn(books, waiting)
            homeless += refused
            for key, body in grants:
                with contextlib.suppress(FileNotFoundError):  # Cleared meanwhile.
                    entry.publish(self.folder.entry(key.name), key, body)
            if waiting and not grants:
                time.sleep(0.005)  # Others poll for the lock.
        return homeless

    def has(self, slot: EntryKeys) -> bool:
        return _holds(self.folder, (slot.pixels or slot.data).name)

    def _take_turn(self, books: Books, waiting: deque[Offer]) -> tuple[list[_Grant], int]:
        ends = time.monotonic() + _TURN_SECONDS
        self._stay(books)
        if books.uncounted:
            while books.uncounted and time.monotonic() < ends:
                books.count(books.uncounted.pop())
            return [], 0
        limit, grants, homeless = self._limit(books), [], 0
        # If the lock's file is deleted, two may hold "the" lock for a turn. Small turns keep that harmless.
        allowance = limit // 50
        while waiting and allowance >= 0 and time.monotonic() < ends:
            offer = waiting[0]
            grant = self._choose(offer)
            place = self._find_place(books, grant, limit) if grant else "none"
            if place == "later":
                continue
            waiting.popleft()
            if grant is None or place == "none":
                homeless += not self.has(offer.slot) and not self._is_backed(offer.slot)
            elif (
                place == "new" or offer.replaces or not entry.is_published(self.folder.entry(grant.key.name))
            ):
                grants.append(grant)
                allowance -= grant.body.size
        return grants, homeless

    def _find_place(self, books: Books, grant: _Grant, limit: int) -> Literal["new", "old", "later", "none"]:
        """Reserve a file, find one that is reserved, or take one step towards making room."""
        name = grant.key.name
        if self._is_reserved(books, grant):
            return "old"
        cost = books.cost(name, grant.body.size)
        fits = books.used + cost <= limit
        is_spare = (books.progress.crowded or not fits) and self._is_spare(name)
        if cost + EMPTY_BYTES > _budget(books):
            self._complain(
                f"has a budget of {format_size(_budget(books))}, and skips an entry of {format_size(cost)}"
            )
        elif is_spare and books.progress.crowded:
            pass
        elif fits:
            try:
                books.reserve(name, grant.body.size)
                if books.progress.crowded and self._is_superseded(entry.in_form(name, entry.BYTES)):
                    books.delete(entry.in_form(name, entry.BYTES))
                return "new"
            except OSError as error:  # A quota, or no inode is left. The turn's other entries still count.
                self._complain(f"cannot be written ({error.strerror})")
        # A little more than is needed, as each step lists a shard.
        elif eviction.step(books, limit - cost - limit // 256, None if is_spare else self._is_spare):
            return "later"
        else:
            if limit < _budget(books):
                self._complain("stops growing, as its disk is nearly full")
            if not is_spare:
                self._full = _Full(
                    limit - books.used, time.monotonic(), os.stat(self.folder.path).st_mtime_ns
                )
        self.refused_at = time.monotonic()
        return "none"

    def _choose(self, offer: Offer) -> _Grant | None:
        slot = offer.slot
        if slot.pixels and offer.pixels is not None:
            room = self._plan.room_for_pixels(slot.size, self.outlook)
            if policy.footprint(offer.pixels.size) <= room or self._is_backed(slot):
                return _Grant(slot.pixels, offer.pixels)
        return None if offer.data is None else _Grant(slot.data, EntryBody(offer.data))

    def _is_reserved(self, books: Books, grant: _Grant) -> bool:
        """By a process that was killed, or is writing the same right now; or for an entry now damaged."""
        name, size = grant.key.name, grant.body.size + entry.TRAILER_BYTES
        try:
            if os.lstat(self.folder.entry(name)).st_size == size:
                return True
        except FileNotFoundError:
            return False
        books.delete(name, at_most=size)
        books.doubt(name[0])
        return False

    def _is_backed(self, slot: EntryKeys) -> bool:
        return self._backing is not None and _holds(self._backing, (slot.pixels or slot.data).name)

    def _is_spare(self, name: str) -> bool:
        """Losing it would cost no GET. Of pixels and their bytes, one is spare."""
        as_bytes = entry.in_form(name, entry.BYTES)
        if self._is_superseded(as_bytes) if name == as_bytes else self._has_bytes_to_fall_back_on(as_bytes):
            return True
        return self._backing is not None and _holds(self._backing, name)

    def _is_superseded(self, as_bytes: str) -> bool:
        """These bytes are here beside their pixels, which are all that any open dataset needs."""
        return self._pixels_suffice and all(
            os.access(self.folder.entry(name), os.F_OK)
            for name in (as_bytes, entry.in_form(as_bytes, self._plan.form))
        )

    def _has_bytes_to_fall_back_on(self, as_bytes: str) -> bool:
        return not self._pixels_suffice and os.access(self.folder.entry(as_bytes), os.F_OK)

    @property
    def _pixels_suffice(self) -> bool:
        return self._plan.pixels is not None and self.outlook.recipes == 1

    def _limit(self, books: Books) -> int:
        limit = max(min(_budget(books), books.used + spare_disk(self.folder.path)), 0)
        demands = {terms.roster: terms.demand for terms in books.leases.values()}
        recipes = len({roster.forms_in(name) for name in demands})
        self.outlook = policy.Outlook(policy.surplus(limit, demands.values()), recipes)
        return limit

    def _stay(self, books: Books) -> None:
        """Workers live on their parent's lease, and take their own only if that has gone."""
        books.call_the_roll(now=False)
        if self.terms not in books.leases.values():
            if self.expects_lease:
                self._complain("was deleted, and starts empty again")
            elif self.is_freed_with_its_users and not self._joins_left:
                self._complain(
                    "is freed whenever the workers end, as the dataset was closed. Make a new dataset"
                )
            self._take_lease(books)
        if self.terms.roster not in books.rosters:
            self._enrol(books, self._marks())

    def _take_lease(self, books: Books) -> None:
        self.leave()
        self._lease, self.expects_lease = Lease(self.folder.path, self.terms), True
        books.leases[self._lease.path.name] = self.terms
        books.call_the_roll(now=False)

    def _marks(self) -> Marks | None:
        return self._plan.roster.marks() if 8 * self._plan.roster.rows <= self.terms.budget // 4 else None

    def _enrol(self, books: Books, marks: Marks | None) -> None:
        budget = _budget(books)
        # Closed datasets will make way at the first write, which they cannot without the marks.
        room = budget if books.closed else max(budget - books.used, 0) + max(budget // 50, policy.BLOCK)
        roster.write(
            self._roster_path, self._plan.roster, marks if 8 * self._plan.roster.rows <= room else None
        )
        books.count_roster(self.terms.roster)
        books.progress.swept = 0

    @property
    def _roster_path(self) -> Path:
        return self.folder.roster(self.terms.roster)


def _budget(books: Books) -> int:
    return max((terms.budget for terms in books.leases.values()), default=0)


def _holds(folder: Folder, name: str) -> bool:
    """That entry, or the bytes that it can be made from."""
    return any(os.access(folder.entry(each), os.F_OK) for each in {name, entry.in_form(name, entry.BYTES)})
