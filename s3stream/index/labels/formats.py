"""The readers of label files: text, JSON, Parquet and Excel. A file's content tells which one to use."""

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
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from s3stream.errors import BadIndexError, printable
from s3stream.index import remote, schema
from s3stream.index.building.summary import abbreviate_list
from s3stream.index.labels import layout
from s3stream.index.labels.table import LabelFileTable, unique_names
from s3stream.store import StoreFactory

_MAX_JSON_FIELDS = 1000  # Each field becomes a column as long as the file.
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_labels(
    labels: Any, stores: StoreFactory, named: set[str], label_separator: str | None
) -> LabelFileTable:
    """Read a label file or DataFrame. Column names that the user gave (`named`) help find the header."""
    if not isinstance(labels, str | os.PathLike):
        return _from_arrow(schema.to_arrow(labels), "The table of labels")
    subject = f"The label file {remote.describe(labels)}"
    with remote.local_file(labels, stores, subject) as path:
        with open(path, "rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return _read_parquet(path, subject)
        if magic in _WORKBOOK_MAGIC:
            return _read_workbook(path, subject, named)
        opener: Any = gzip.open if magic.startswith(b"\x1f\x8b") else open
        try:
            with opener(path, "rt", encoding="utf-8-sig", newline="") as text, _allow_long_cells():
                return _read_text(text, subject, named, label_separator)
        except UnicodeDecodeError:
            advice = "Save it as UTF-8 (in Excel, 'CSV UTF-8')."
            raise BadIndexError(f"{subject} is not UTF-8 text. {advice}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise BadIndexError(f"{subject} is truncated or damaged. Download it again.") from None


def _from_arrow(table: pa.Table, subject: str) -> LabelFileTable:
    schema.check_row_count(len(table), subject)
    columns = dict(zip(unique_names(table.column_names), map(schema.as_array, table.columns), strict=True))
    return LabelFileTable(subject, columns, np.arange(len(table)))


def _read_parquet(path: Path, subject: str) -> LabelFileTable:
    try:
        with pq.ParquetFile(path) as file:
            schema.check_row_count(file.metadata.num_rows, subject)
            table = schema.to_arrow(file.read())
    except (pa.ArrowException, OSError) as error:
        cause = printable(str(error)[:200])
        raise BadIndexError(f"{subject} is damaged ({cause}). Write it again.") from None
    columns = [name for name in table.column_names if name != "__index_level_0__"]  # pandas' row numbers.
    return _from_arrow(table.select(columns), subject)


def _read_workbook(path: Path, subject: str, named: set[str]) -> LabelFileTable:
    try:
        with open(path, "rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in visible}
    except CalamineError as error:
        raise BadIndexError(
            f"{subject} is not a readable workbook ({printable(str(error)[:200])}). If it is a zip archive, "
            "unpack it. If it has a password, save it without one."
        ) from None

    def rows(name: str) -> Iterator[layout.NumberedRow]:
        return ((number, list(map(_cell_text, cells))) for number, cells in enumerate(sheets[name], 1))

    names = [name for name in sheets if layout.has_known_header(rows(name))]
    names = names or [name for name in sheets if sheets[name]]
    if len(names) > 1:
        advice = "Save only the one with the labels."
        raise BadIndexError(f"{subject} has several sheets: {abbreviate_list(names)}. {advice}")
    return layout.build_table(rows(names[0]) if names else [], subject, "row", named)


def _cell_text(value: object) -> str:
    # A spreadsheet stores 7 as 7.0.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_text(file: IO[str], subject: str, named: set[str], label_separator: str | None) -> LabelFileTable:
    first_lines = list(itertools.islice((line for line in file if line.strip()), layout.SAMPLE_ROWS))
    if any("\0" in line for line in first_lines):  # This is binary data, or UTF-16 with no byte-order mark.
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "")
    if "".join(first_lines[:2]).lstrip().removeprefix("[").lstrip().startswith("{"):
        file.seek(0)
        return _read_json(file, subject, is_array=first_lines[0].lstrip().startswith("["))
    separator = layout.detect_separator(first_lines, label_separator)
    # Spreadsheets quote the cells of tab-separated files, but many programs treat quotes as ordinary text.
    for quoted in (True, False) if separator == "\t" else (True,):
        file.seek(0)
        if separator is None or separator == " ":
            rows = layout.split_plain_lines(file, separator, label_separator)
        else:
            rows = layout.split_csv_lines(file, separator, quoted)
        try:
            table = layout.build_table(rows, subject, "line", named)
        except csv.Error as error:
            line = error.args[0]
        else:
            table.has_decimal_commas = separator == ";"
            return table
    raise BadIndexError(f"{subject}: a quote in line {line} is not closed, or has text after it. Fix it.")


def _read_json(file: IO[str], subject: str, is_array: bool) -> LabelFileTable:
    """Read JSON Lines, or one JSON array of objects."""
    columns: dict[str, list[Any]] = {}
    row_numbers, number = list[int](), 0
    try:
        entries: Any = json.load(file) if is_array else file
        for number, entry in enumerate(entries, 1):
            if not is_array and not entry.strip():
                continue
            for field, value in (entry if is_array else json.loads(entry)).items():
                values = columns.setdefault(field, [])
                values += [None] * (len(row_numbers) - len(values)) + [value]
                if len(columns) > _MAX_JSON_FIELDS:
                    raise BadIndexError(
                        f"{subject} has more than {_MAX_JSON_FIELDS:,} fields. Write one object for each "
                        'image, such as {"file_name": "a.jpg", "label": "cat"}.'
                    )
            row_numbers.append(number)
            schema.check_row_count(len(row_numbers), subject)
    except (json.JSONDecodeError, AttributeError, RecursionError) as error:
        line = getattr(error, "lineno", number) if is_array else number
        message = f"{subject}: line {line} is not a complete JSON object. Write one object on each line."
        raise BadIndexError(message) from None
    arrays = [_json_column(values + [None] * (len(row_numbers) - len(values))) for values in columns.values()]
    named = dict(zip(unique_names(list(columns)), arrays, strict=True))
    return LabelFileTable(subject, named, np.array(row_numbers), "entry" if is_array else "line")


def _json_column(values: list[Any]) -> pa.Array:
    """Convert JSON values to an Arrow array. Values of mixed types become text."""
    if not all(isinstance(value, str | None) for value in values):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    texts = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    return pa.array(texts, pa.large_string())


@contextlib.contextmanager
def _allow_long_cells() -> Iterator[None]:
    """Raise the csv module's global limit on a cell's length, which run-length encoded masks exceed."""
    previous = csv.field_size_limit(1 << 28)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
