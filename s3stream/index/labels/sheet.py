"""A label file once it is read, whatever its format."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.building.summary import abbreviate_list

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
"""What people write for a number that they lack."""


@dataclass
class Sheet:
    name: str
    """How messages call it."""
    columns: dict[str, pa.Array]
    places: NDArray[np.int64]
    """Each row's number, as the user's editor shows it."""
    unit: str = "row"
    is_text: bool = False
    """Its cells have no types of their own."""
    has_header: bool = True
    has_decimal_commas: bool = False

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def column_list(self) -> str:
        return abbreviate_list(list(self.columns), 40)

    def find(self, wanted: str | int, flag: str) -> str:
        """By its name, in any case, or by its number from 1."""
        text, names = str(wanted), list(self.columns)
        if found := [name for name in names if name == text] or [n for n in names if plain(n) == plain(text)]:
            return found[0]
        if text.isdecimal() and 1 <= int(text) <= len(names):
            return names[int(text) - 1]
        raise UsageError(
            f"{self.name} has no column '{printable(text)}'. It has {self.column_list()}. "
            f"Give one of them, or its number from 1, in {flag}."
        )

    def text(self, column: str) -> pa.Array:
        """Trimmed, and empty for none."""
        try:
            return pc.utf8_trim_whitespace(as_text(self.columns[column]))
        except pa.ArrowException:
            kind = self.columns[column].type
            raise BadIndexError(
                printable(f"{self.name}: '{column}' holds {kind}, not text. Choose another column.")
            ) from None

    def typed(self, values: pa.Array) -> pa.Array:
        """Some of a column's cells, as numbers or truths if all are. A leading zero marks an id."""
        if not self.is_text:
            return values
        is_missing = _are_missing(values)
        numbers = pc.if_else(is_missing, pa.scalar(None, values.type), values)
        if pc.all(pc.match_substring_regex(numbers, "(?i)^(true|false)$")).as_py():
            return numbers.cast(pa.bool_())
        if self.has_decimal_commas:
            numbers = pc.replace_substring(numbers, ",", ".")
        whole = r"-?(0|[1-9]\d{0,17})"
        for pattern, kind in (
            (whole, pa.int64()),
            (rf"({whole}(\.\d*)?|-?\.\d+)([eE][-+]?\d+)?", pa.float64()),
        ):
            if pc.all(pc.match_substring_regex(numbers, f"^{pattern}$")).as_py():
                return numbers.cast(kind)
        return values

    def odd_one_among_numbers(self, values: pa.Array) -> int | None:
        """Of cells that `typed` left as text, though most look like numbers: the first that is none."""
        if not self.is_text or not pa.types.is_large_string(values.type):
            return None
        is_missing = _are_missing(values)
        if (
            2 * pc.sum(pc.match_substring_regex(values, r"^-?[\d.,]+$")).as_py()
            <= pc.sum(pc.invert(is_missing)).as_py()
        ):
            return None
        is_number = pc.match_substring_regex(
            values, r"^-?\d*[.,]?\d*$" if self.has_decimal_commas else r"^-?\d*\.?\d*$"
        )
        first: int = pc.index(pc.or_(is_number, is_missing), False).as_py()
        return first if first >= 0 else None


def as_text(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
        if pc.all(pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))).as_py():
            values = values.cast(pa.int64())
    return values.cast(pa.large_string()).fill_null("")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def distinct_names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        name = name.strip() or f"column_{number}"
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


def _are_missing(values: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(values), pa.array(MISSING, values.type))
