"""What one dataset may put in the cache, and under which names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from s3stream.cache import entry, policy, roster
from s3stream.cache.entry import Key, Marks
from s3stream.cache.options import Form, format_size
from s3stream.cache.roster import Roster


class Objects(Protocol):
    """A dataset's rows. An address names the endpoint, the bucket and the key."""

    title: str

    def fingerprint(self) -> str:
        """Changes with any address or ETag."""

    def sizes(self) -> NDArray[np.int64]: ...

    def identify(self, rows: Sequence[int]) -> Iterable[tuple[bytes, bytes, int]]:
        """Address, ETag and size."""

    def without_etag(self) -> int: ...

    def chunks(self) -> Iterator[tuple[Iterable[bytes], Iterable[bytes]]]:
        """All addresses and ETags."""


class PixelForm(NamedTuple):
    recipe: str
    """Everything that shapes the pixels."""
    description: str
    typical_bytes: int
    """0 where it cannot be told beforehand."""


class EntryKeys(NamedTuple):
    """Where a row may be found. `pixels` is None where the dataset keeps none."""

    pixels: Key | None
    data: Key
    size: int


class Plan:
    def __init__(self, objects: Objects, store: Form, pixels: PixelForm | None) -> None:
        self._objects, self._store = objects, store
        self.pixels = pixels
        self._typical = self.pixels.typical_bytes if self.pixels else 0
        sizes = objects.sizes()
        self._usual_size = int(np.median(sizes[:: len(sizes) // 10_000 + 1])) if len(sizes) else 0
        if store == "pixels" and self._typical:
            self.demand = policy.Demand(len(sizes) * policy.footprint(self._typical), len(sizes))
        else:
            self.demand = policy.demand(sizes, self._typical)
        self.form = entry.form_of(self.pixels.recipe) if self.pixels else entry.BYTES
        self._recipe = self.pixels.recipe.encode() if self.pixels else b""
        forms = {self.form: self.pixels.description} if self.pixels else {}
        if store != "pixels":
            forms[entry.BYTES] = "bytes"
        name = roster.name_of(objects.fingerprint(), list(forms))
        self.roster = Roster(name, objects.title, forms, len(sizes), self._marks)

    def keys(self, rows: Sequence[int]) -> list[EntryKeys | None]:
        """Return each row's keys, or None for a row with no ETag: nothing would tell its versions apart."""
        found: list[EntryKeys | None] = []
        for address, etag, size in self._objects.identify(rows):
            data = entry.key_of(address, etag, size)
            pixels = self.pixels and Key(entry.in_form(data.name, self.form), data.identity + self._recipe)
            found.append(EntryKeys(pixels, data, size) if etag else None)
        return found

    def outlook_alone(self, budget: int) -> policy.Outlook:
        return policy.Outlook(policy.surplus(budget, [self.demand]), recipes=1)

    def room_for_pixels(self, size: int, outlook: policy.Outlook) -> float:
        if self.pixels is None:
            return -math.inf
        return math.inf if self._store == "pixels" else policy.room_for_pixels(size, self._typical, outlook)

    def form_in_words(self, outlook: policy.Outlook) -> str:
        """For the usual row."""
        room = self.room_for_pixels(self._usual_size, outlook)
        if room < 0:
            return "bytes"
        # Nothing is known of a `preprocess`'s results, so a limit that they might meet is named.
        if self._typical or room > max(100 * self._usual_size, 10**7):
            return "pixels"
        return f"pixels (where a sample's take at most {format_size(int(room))})"

    def _marks(self) -> Marks:
        marks, filled = np.empty(self.roster.rows, np.uint64), 0
        for addresses, etags in self._objects.chunks():
            part = entry.marks_of(addresses, etags)
            marks[filled : filled + len(part)] = part
            filled += len(part)
        marks.sort()
        return marks
