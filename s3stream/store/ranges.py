"""How one listing is shared among several listers, by ranges of keys. No I/O."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import os
import string
from dataclasses import dataclass

from s3stream.store.base import ListAgain

# A range wastes up to one request, on the page that crosses its end.
_FREE_SPLITS, _SPLITS_PER_PAGE = 4, 0.3
_FEWEST_PAGES = 6
_LOOK_BACK = 32
_BLOCK = 4096
_KINDS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)


@dataclass(eq=False)
class Range:
    """The keys above `after`, up to and including `until`."""

    after: str | None = None
    until: str | None = None
    last: str | None = None
    """The last key that was listed."""


class Ranges:
    """Each range follows the server's own tokens until it meets the very key with which the next one began.

    So the ranges add up to the serial listing, even on a server whose order is not what it seemed.
    """

    def __init__(self, listers: int) -> None:
        self._idle = listers - 1
        self._splits = 0
        self._ends: list[str] = []
        """The last key of each page so far, in order."""
        self._seams: dict[str, str | None] = {}

    def arrived(self, span: Range, keys: list[str], has_more: bool) -> tuple[int, list[Range]]:
        """How many of the page's keys are the range's own, and the ranges whose next page is wanted."""
        before = span.after if span.last is None else span.last
        if any(a >= b for a, b in itertools.pairwise(keys if before is None else [before, *keys])):
            if self._splits:
                raise ListAgain
            self._idle = 0
        if span.after is not None and span.last is None and (keys or not has_more):
            self._meet(span.after, keys[0] if keys else None)
        own = len(keys) if span.until is None else bisect.bisect_right(keys, span.until)
        if own < len(keys) or not has_more:
            if span.until is not None:
                self._meet(span.until, keys[own] if own < len(keys) else None)
            self._idle += 1
            return own, []
        if not keys:
            return 0, [span]
        sample = [span.last or keys[0], *keys[:: len(keys) // 16 + 1], keys[-1]]
        span.last, at = keys[-1], bisect.bisect(self._ends, keys[-1])
        earlier = self._ends[max(at - _LOOK_BACK, 0) : at]
        self._ends.insert(at, keys[-1])
        is_affordable = self._splits < _FREE_SPLITS + _SPLITS_PER_PAGE * len(self._ends)
        if self._idle > 0 and is_affordable and (point := split_point(sample, earlier, span.until)):
            self._idle, self._splits = self._idle - 1, self._splits + 1
            upper, span.until = Range(point, span.until), point
            return own, [span, upper]
        return own, [span]

    def _meet(self, point: str, key_above: str | None) -> None:
        if self._seams.setdefault(point, key_above) != key_above:
            raise ListAgain


def split_point(sample: list[str], earlier: list[str], until: str | None) -> str | None:
    """A guess at a key well between the page that `sample` spans and `until`. None if few pages seem left.

    Keys are read as numbers, each place having the digits that were seen there and others of their kind.
    """
    first, last = sample[0], sample[-1]
    width = len(os.path.commonprefix([first, last])) + 4  # noqa: RUF071 (these are no paths)
    seen = [*sample, *earlier[:1], until or last]
    places = [_digits(frozenset(_kin(key[at : at + 1]) for key in seen)) for at in range(width)]

    def number(key: str) -> int:
        total = 0
        for at, digits in enumerate(places):
            total = total * len(digits) + bisect.bisect_left(digits, key[at : at + 1])
        return total

    page = number(last) - number(first)
    room = (number(until) if until else math.prod(map(len, places))) - number(last)
    if page <= 0 or room < _FEWEST_PAGES * page:
        return None
    # One page says nothing of the gaps between folders, so the stride is taken over many.
    stride = max(page, (number(last) - number(earlier[0])) // len(earlier) if earlier else 0)
    # A vast room is mostly empty, as after a long shared prefix. Roots find its filled part in a few tries.
    rest, point = number(last) + min(room // 2, 8 * stride * math.isqrt(room // stride + 1)), ""
    for digits in reversed(places):
        rest, digit = divmod(rest, len(digits))
        point = digits[digit] and digits[digit] + point  # An empty digit is the end of a key.
    return point if last < point and (until is None or point < until) else None


def _kin(character: str) -> str | int:
    """The characters of its kind; beyond ASCII, the number of its block of Unicode."""
    if character.isascii():
        return next((kind for kind in _KINDS if character and character in kind), character)
    return ord(character) // _BLOCK


@functools.lru_cache(maxsize=64)
def _digits(kinds: frozenset[str | int]) -> list[str]:
    found: set[str] = set()
    for kind in kinds:
        if isinstance(kind, str):
            found.update(kind or [""])
        else:
            codes = range(kind * _BLOCK, (kind + 1) * _BLOCK)
            found.update(chr(code) for code in codes if code > 127 and not 0xD800 <= code < 0xE000)
    return sorted(found)
