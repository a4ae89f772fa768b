"""The contents of a label file, in one form for every file format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.schema import IntArray
from s3stream.indexing.summary import abbreviate_list

MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")

CountImages = Callable[[pa.Array], int]
"""It returns how many of the listed images some texts name."""

_INTEGER = r"-?(0|[1-9]\d{0,17})"  # A number with a leading zero is an id, and stays text.
_NUMBER_TYPES = {_INTEGER: pa.int64(), rf"({_INTEGER}(\.\d*)?|-?\.\d+)([eE][-+]?\d+)?": pa.float64()}


@dataclass
class LabelTable:
    """The columns of a label file or DataFrame, with each row's line number for error messages."""

    subject: str  # What messages call the table, such as "The label file train.csv".
    columns: dict[str, pa.Array]
    row_numbers: IntArray  # These are the numbers that the user's editor shows.
    row_unit: str = "row"  # Or "line", or "entry".
    is_text: bool = False  # The file stores no types, so every cell was read as text.
    has_header: bool = True
    has_decimal_commas: bool = False
    is_spaced: bool = False  # Spaces separate the fields, and may be inside them too.
    key: str | None = None  # The key column, if the file's format says which it is.
    label: str | None = None  # The label column, likewise.
    classes: list[str] | None = None  # The classes of that column, if the file lists them.
    # If the table joins several files, these give each file's row unit and name, and each row's file.
    files: list[tuple[str, str]] = field(default_factory=list)
    file_of_row: IntArray | None = None

    def take(self, rows: IntArray) -> "LabelTable":
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        files = None if self.file_of_row is None else self.file_of_row[rows]
        return replace(self, columns=columns, row_numbers=self.row_numbers[rows], file_of_row=files)

    def describe_row(self, row: int) -> str:
        if self.file_of_row is None:
            return f"{self.row_unit} {self.row_numbers[row]}"
        unit, name = self.files[self.file_of_row[row]]
        return f"{unit} {self.row_numbers[row]} of {name}"

    def describe_columns(self) -> str:
        return abbreviate_list(list(self.columns), 40)

    def error(self, problem: str) -> BadIndexError:
        return BadIndexError(printable(f"{self.subject}: {problem}"))

    def find_column(self, name_or_number: str | int, flag: str) -> str:
        """Return a column's exact name, given its 1-based number or its name in any case or punctuation."""
        text, names = str(name_or_number), list(self.columns)
        if text in names:
            return text
        if similar := [name for name in names if normalise_name(name) == normalise_name(text)]:
            return similar[0]
        if text.isdecimal() and 1 <= int(text) <= len(names):
            return names[int(text) - 1]
        raise UsageError(
            f"{self.subject} has no column '{printable(text)}'. It has {self.describe_columns()}. "
            f"Pass one of these names to {flag}, or the column's number, counted from 1."
        )

    def text(self, column: str, rows: int | None = None) -> pa.Array:
        """Return a column, or its first `rows`, as trimmed text. A missing value gives ""."""
        values = self.columns[column][:rows]
        try:
            return pc.utf8_trim_whitespace(as_text(values))
        except pa.ArrowException:
            raise self.error(f"'{column}' holds {values.type}, not text. Choose another column.") from None

    def starts_with(self, text: str) -> NDArray[np.bool_]:
        """Return a mask of the lines of a text file that start with `text`."""
        first = next(iter(self.columns.values()), None)
        if not self.is_text or first is None or first.type != pa.large_string():
            return np.zeros(len(self.row_numbers), bool)
        return np.asarray(pc.starts_with(first, text).fill_null(False))

    def infer_type(self, values: pa.Array) -> tuple[pa.Array, int | None]:
        """Return `(values, position)`, with untyped text cast to booleans or numbers if all cells allow it.

        `position` is that of the first non-number in a column that is mostly numbers. Otherwise it is None.
        """
        if not self.is_text or values.type != pa.large_string():
            return values, None
        is_missing = pc.is_in(pc.utf8_lower(values), pa.array(MISSING_MARKERS, values.type))
        cells = pc.if_else(is_missing, pa.scalar(None, values.type), values)
        if all_match(cells, "(?i)^(true|false)$"):
            return cells.cast(pa.bool_()), None
        if self.has_decimal_commas and not _has_thousands_points(cells):
            cells = pc.replace_substring(cells, ",", ".")
        for pattern, dtype in _NUMBER_TYPES.items():
            if all_match(cells, f"^{pattern}$"):
                return cells.cast(dtype), None
        if (
            2 * pc.match_substring_regex(cells, "^-?[0-9.,][0-9.,\u00a0\u202f]*$").true_count
            <= is_missing.false_count
        ):
            return values, None
        first = pc.index(pc.match_substring_regex(cells, r"^-?\d*\.?\d*$"), False).as_py()
        return values, first if first >= 0 else None


PendingTable = Callable[[CountImages], LabelTable]
"""A file that only the listing can show how to read."""


def _has_thousands_points(cells: pa.Array) -> bool:
    """Return whether the cells are like `4,5` and `1.200`, where the point is no decimal point."""
    with_points = cells.filter(pc.match_substring(cells, "."))
    has_commas = pc.match_substring(cells, ",").true_count > 0
    return has_commas and all_match(with_points, r"^-?[1-9]\d{0,2}\.\d{3}$")


def as_text(values: pa.Array) -> pa.Array:
    """Cast values to text. Nulls and NaNs become "", and a column of whole floats loses its `.0`."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
        if pc.all(pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))).as_py():
            values = values.cast(pa.int64())
    return values.cast(pa.large_string()).fill_null("")


def all_match(texts: pa.Array, pattern: str) -> bool:
    """Return whether there are texts that are not null, and all of them match a regular expression."""
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())


def normalise_name(column: str) -> str:
    """Drop letter case, spaces and punctuation from a column's name, so that `Image Id` equals `image_id`."""
    return re.sub(r"[\W_]", "", column.casefold())


def unique_names(header: list[str]) -> list[str]:
    """Return the header's names, with the column's number added to those that are empty or repeated."""
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        name = name.strip() or f"column_{number}"
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)
