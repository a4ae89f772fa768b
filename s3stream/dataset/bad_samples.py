"""The `on_error` policy: what happens when an object is missing or cannot be decoded."""

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

from s3stream.errors import BadSampleError, S3StreamWarning, UsageError
from s3stream.stats import SharedCounters

T = TypeVar("T")

_BAD_ROWS = "bad"


def check_error_policy(on_error: str, max_bad: float) -> None:
    if on_error not in ("raise", "replace"):
        raise UsageError(f'on_error must be "raise" or "replace", not {on_error!r}.')
    if not isinstance(max_bad, int | float) or not 0 <= max_bad <= 1:
        raise UsageError(f"max_bad is a fraction of the dataset, from 0 to 1, not {max_bad!r}.")


class BadSamplePolicy:
    """Applies `on_error` to a missing or undecodable sample: raises, or reads another row in its place.

    It also records the bad rows that any process finds.
    """

    def __init__(self, on_error: str, max_bad: float, length: int, counters: SharedCounters) -> None:
        self._replace = on_error == "replace"
        self._max_bad = max_bad
        self._length, self._counters = length, counters
        # A stride that shares no factor with the length visits every row. This one is long, because bad
        # objects come in runs, such as a deleted folder.
        self._stride = round(length * 0.618) or 1
        while math.gcd(self._stride, length or 1) != 1:
            self._stride += 1

    def read(self, wanted: int, read_row: Callable[[int], T]) -> tuple[int, T]:
        """Return `(row, read_row(row))` for `wanted` or, if that row is bad, for a fixed substitute."""
        row = wanted
        while True:
            try:
                result = read_row(row)
            except BadSampleError as error:
                self._raise_or_warn(row, error)
                row = (row + self._stride) % self._length
                if row == wanted:
                    raise type(error)(f"No sample of this dataset can be read. The last: {error}") from None
            else:
                if row != wanted:
                    self._counters.add("replaced")
                return row, result

    def record(self, row: int) -> bool:
        """Record a row as bad. Return True if no process had recorded it before."""
        return self._counters.add_to_set(_BAD_ROWS, row)

    def rows(self) -> list[int]:
        return sorted(self._counters.read_set(_BAD_ROWS))

    def _raise_or_warn(self, row: int, error: BadSampleError) -> None:
        is_new = self.record(row)
        if not self._replace:
            raise type(error)(f'{error} To train past it, pass on_error="replace".') from error.__cause__
        count = len(self._counters.read_set(_BAD_ROWS))
        if count / self._length > self._max_bad:
            raise type(error)(
                f"{count:,} of {self._length:,} samples are bad, more than max_bad={self._max_bad:g}. "
                f"Fix them (`bad_keys()` lists them) or raise max_bad. The last: {error}"
            ) from None
        if is_new:
            warnings.warn(f"{error} Another sample takes its place.", S3StreamWarning, stacklevel=5)
