"""Reading a label file, whose content tells its format."""

from __future__ import annotations

import contextlib
import csv
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine

from s3stream.errors import BadIndexError, printable
from s3stream.index import remote, schema
from s3stream.index.building.summary import abbreviate_list
from s3stream.index.labels import layout
from s3stream.index.labels.sheet import Sheet, distinct_names
from s3stream.store import StoreFactory

_MOST_FIELDS = 1000  # Each is padded to the length of the file.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_sheet(labels: Any, access: StoreFactory, named: set[str], label_separator: str | None) -> Sheet:
    """`named` are the columns that the user gave."""
    if not isinstance(labels, str | os.PathLike):
        return _typed_sheet(schema.as_table(labels), "The table of labels", first=0)
    name = f"The label file {remote.shown(labels)}"
    with remote.borrowed(labels, access, name) as path:
        with open(path, "rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return _parquet(path, name)
        if magic in _WORKBOOKS:
            return _workbook(path, name, named)
        opener: Any = gzip.open if magic.startswith(b"\x1f\x8b") else open
        try:
            with opener(path, "rt", encoding="utf-8-sig", newline="") as text, _long_cells():
                return _text(text, name, named, label_separator)
        except UnicodeDecodeError:
            raise BadIndexError(
                f"{name} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise BadIndexError(f"{name} is cut short or damaged. Fetch it again.") from None


def _typed_sheet(table: pa.Table, name: str, first: int) -> Sheet:
    schema.check_length(len(table), name)
    columns = dict(zip(distinct_names(table.column_names), map(schema.whole, table.columns), strict=True))
    return Sheet(name, columns, np.arange(first, first + len(table)))


def _parquet(path: Path, name: str) -> Sheet:
    try:
        with pq.ParquetFile(path) as file:
            schema.check_length(file.metadata.num_rows, name)
            table = schema.as_table(file.read())
    except (pa.ArrowException, OSError) as error:
        raise BadIndexError(f"{name} is damaged ({printable(str(error)[:200])}). Write it again.") from None
    return _typed_sheet(
        table.select([each for each in table.column_names if each != "__index_level_0__"]), name, first=0
    )


def _workbook(path: Path, name: str, named: set[str]) -> Sheet:
    try:
        with open(path, "rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        visible = [
            each.name
            for each in book.sheets_metadata
            if each.visible == python_calamine.SheetVisibleEnum.Visible
        ]
        sheets = {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in visible}
    except python_calamine.CalamineError as error:
        raise BadIndexError(
            f"{name} is no workbook that can be read ({printable(str(error)[:200])}). If it is a zip "
            "archive, unpack it; if it has a password, save it without."
        ) from None

    def rows(title: str) -> Iterator[layout.Row]:
        return ((number, [_cell(each) for each in cells]) for number, cells in enumerate(sheets[title], 1))

    titles = [title for title in sheets if layout.has_known_header(rows(title))] or [
        t for t in sheets if sheets[t]
    ]
    if len(titles) > 1:
        raise BadIndexError(
            f"{name} has several sheets: {abbreviate_list(titles)}. Save the one with the labels alone."
        )
    return layout.tabulate(rows(titles[0]) if titles else [], name, "row", named)


def _cell(value: object) -> str:
    """A spreadsheet holds 7 as 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _text(file: IO[str], name: str, named: set[str], label_separator: str | None) -> Sheet:
    top = list(itertools.islice((line for line in file if line.strip()), layout.LOOKED_AT))
    if any("\0" in line for line in top):
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "")
    if "".join(top[:2]).lstrip().removeprefix("[").lstrip().startswith("{"):
        file.seek(0)
        return _json(file, name, is_array=top[0].lstrip().startswith("["))
    separator = layout.separator_of(top, label_separator)
    # Programs write tab-separated text with no regard for quotes, and spreadsheets with.
    for quoted in (True, False) if separator == "\t" else (True,):
        file.seek(0)
        try:
            sheet = layout.tabulate(
                layout.rows_of(file, separator, label_separator, quoted), name, "line", named
            )
        except csv.Error as error:
            line = error.args[0]
        else:
            sheet.has_decimal_commas = separator == ";"
            return sheet
    raise BadIndexError(
        f"{name}: a quote in line {line} is not closed, or has text after it. Mend that line."
    )


def _json(file: IO[str], name: str, is_array: bool) -> Sheet:
    columns: dict[str, list[Any]] = {}
    places, number = list[int](), 0
    try:
        entries: Any = json.load(file) if is_array else file
        for number, entry in enumerate(entries, 1):
            if not is_array and not entry.strip():
                continue
            for column, value in (entry if is_array else json.loads(entry)).items():
                values = columns.setdefault(column, [])
                values += [*[None] * (len(places) - len(values)), value]
                if len(columns) > _MOST_FIELDS:
                    raise BadIndexError(
                        f"{name} has more than {_MOST_FIELDS:,} fields. Give each image an object like "
                        f'{{"file_name": "a.jpg", "label": "cat"}}.'
                    )
            places.append(number)
            schema.check_length(len(places), name)
    except (json.JSONDecodeError, AttributeError, RecursionError) as error:
        line = getattr(error, "lineno", number) if is_array else number
        raise BadIndexError(
            f"{name}: line {line} is no whole JSON object. Write one for each image, each on a line."
        ) from None
    arrays = [_array(values + [None] * (len(places) - len(values))) for values in columns.values()]
    named = dict(zip(distinct_names(list(columns)), arrays, strict=True))
    return Sheet(name, named, np.array(places), "entry" if is_array else "line")


def _array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, pa.large_string() if all(isinstance(v, str | None) for v in values) else None)
    except (pa.ArrowException, OverflowError):  # Of mixed kinds.
        return pa.array(
            [v if isinstance(v, str | None) else json.dumps(v) for v in values], pa.large_string()
        )


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Run-length masks outgrow the module's limit, which is global."""
    before = csv.field_size_limit(1 << 28)
    try:
        yield
    finally:
        csv.field_size_limit(before)
