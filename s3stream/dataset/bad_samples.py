"""What happens when an object is missing or cannot be decoded."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

from s3stream.errors import BadSampleError, S3StreamWarning, UsageError
from s3stream.stats import SharedCounters

T = TypeVar("T")

_TOPIC = "bad"


def check_policy(on_error: str, max_bad: float) -> None:
    if on_error not in ("raise", "replace"):
        raise UsageError(f'on_error must be "raise" or "replace", not {on_error!r}.')
    if not isinstance(max_bad, int | float) or not 0 <= max_bad <= 1:
        raise UsageError(f"max_bad is a fraction of the dataset, from 0 to 1, not {max_bad!r}.")


class BadSamples:
    def __init__(self, on_error: str, max_bad: float, length: int, counters: SharedCounters) -> None:
        self._replace = on_error == "replace"
        self._max_bad = max_bad
        self._length, self._counters = length, counters
        # A stride with no factor in common with the length visits every row. This one leaps far, since
        # bad objects come in runs, such as a deleted folder.
        self._stride = round(length * 0.618) or 1
        while math.gcd(self._stride, length or 1) != 1:
            self._stride += 1

    def read(self, wanted: int, read: Callable[[int], T]) -> tuple[int, T]:
        """The row that was read, `wanted` or a substitute that depends on nothing else, and the result."""
        row = wanted
        while True:
            try:
                result = read(row)
            except BadSampleError as error:
                self._record(row, error)
                row = (row + self._stride) % self._length
                if row == wanted:
                    raise type(error)(f"No sample of this dataset can be read. The last: {error}") from None
            else:
                if row != wanted:
                    self._counters.add("replaced")
                return row, result

    def note(self, row: int) -> bool:
        """True if no process had found it bad before."""
        return self._counters.note(_TOPIC, row)

    def rows(self) -> list[int]:
        return sorted(self._counters.noted(_TOPIC))

    def _record(self, row: int, error: BadSampleError) -> None:
        is_new = self.note(row)
        if not self._replace:
            raise type(error)(f'{error} To train past it, pass on_error="replace".') from error.__cause__
        count = len(self._counters.noted(_TOPIC))
        if count / self._length > self._max_bad:
            raise type(error)(
                f"{count:,} of {self._length:,} samples are bad, more than max_bad={self._max_bad:g}. "
                f"Mend them (`bad_keys()` lists them) or raise max_bad. The last: {error}"
            ) from None
        if is_new:
            warnings.warn(f"{error} Another sample takes its place.", S3StreamWarning, stacklevel=4)
