"""The layout of a text file or a spreadsheet: its separator, its header, and where its data starts."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.building.selection import IMAGE_EXTENSIONS
from s3stream.index.labels.column_roles import KEY_NAMES, LABEL_NAMES
from s3stream.index.labels.table import LabelFileTable, normalise_name, unique_names

NumberedRow = tuple[int, list[str]]  # A row's number in the file, and its cells.

SAMPLE_ROWS = 200  # The layout is detected from this many rows at the top of the file.
_MAX_HEADER_ROW = 30
_MAX_COLUMNS = 20_000
_CELLS_PER_CHUNK = 1 << 18
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_EXTENSION = "|".join(map(re.escape, IMAGE_EXTENSIONS))
_FILE_AND_REST = re.compile(rf"(.*?(?:{_EXTENSION}))(?:\s+(.*))?", re.IGNORECASE)


def detect_separator(lines: list[str], label_separator: str | None) -> str | None:
    """Return the separator that splits the most of these non-empty lines into the same number of cells.

    A space stands for any white space, and None means that there is only one column.
    """
    # The label separator is tried last, so that it loses a tie.
    candidates = sorted("\t;,|", key=lambda separator: separator == label_separator)
    scores = {separator: _count_equal_widths(lines, separator) for separator in candidates}
    best, half = max(scores, key=scores.__getitem__), len(lines) / 2
    spaced = [cells for line in lines if len(cells := _split_on_spaces(line, keep_rest=True)) > 1]
    # In `a.jpg cat|dog`, a space ends the file name before any other separator appears.
    list_lines = sum(_is_image(key) and best not in key and not rest.startswith(best) for key, rest in spaced)
    if list_lines > half >= scores["\t"]:
        return " "
    if scores[best] >= half or scores[best] > half / 2 >= len(spaced) - scores[best]:
        return best
    return " " if len(spaced) > half else None


def split_plain_lines(
    lines: Iterator[str], separator: str | None, label_separator: str | None
) -> Iterator[NumberedRow]:
    """Yield the rows of a file that has only one column, or white space between its columns."""
    keep_rest, first_lines = label_separator == " ", list(itertools.islice(lines, SAMPLE_ROWS))
    width = _usual_width([_split_on_spaces(line, keep_rest) for line in first_lines if line.strip()] or [[]])
    for number, line in enumerate(itertools.chain(first_lines, lines), 1):
        cells = [line.strip()] if separator is None else _split_on_spaces(line, keep_rest)
        if number < 10 and width > 2 >= len(cells) and not _has_image(cells):  # This may be a header.
            words = line.split()
            if len(words) == width:
                cells = words
            elif len(words) == width - 1:  # CelebA's header has no name for the key column.
                cells = ["image_id", *words]
        yield number, [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells]


def split_csv_lines(lines: Iterable[str], separator: str, quoted: bool) -> Iterator[NumberedRow]:
    """Yield the rows of a CSV or TSV file. A bad quote raises `csv.Error` with the line's number."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise csv.Error(number) from None


def has_known_header(rows: Iterable[NumberedRow]) -> bool:
    """Return whether a row near the top has a usual column name, such as `id` or `label`."""
    first_rows = itertools.islice(_non_empty(rows), _MAX_HEADER_ROW)
    return any(_count_known_names(cells, set(), []) for _, cells in first_rows)


def build_table(rows: Iterable[NumberedRow], subject: str, row_unit: str, named: set[str]) -> LabelFileTable:
    """Find the header, and collect the rows below it into columns. `named` holds the user's column names."""
    rows = _non_empty(rows)
    first_rows = list(itertools.islice(rows, SAMPLE_ROWS))
    if not first_rows:
        raise BadIndexError(f"{subject} is empty. Pass a file with a row for each image.")
    sample = [cells for _, cells in first_rows]
    start, has_header = _find_start(sample, set(map(normalise_name, named)))
    header = sample[start] if has_header else [""] * _usual_width(sample[start:])
    if (width := len(header)) > _MAX_COLUMNS:
        raise BadIndexError(f"{subject} has {width:,} columns, but the limit is {_MAX_COLUMNS:,}. Drop some.")
    # Files that were concatenated repeat their header.
    body = (row for row in itertools.chain(first_rows[start:], rows) if row[1] != header)
    column_chunks = [[pa.array([], pa.large_string())] for _ in header]
    row_numbers, row_count = [np.zeros(0, np.int64)], 0
    while chunk := list(itertools.islice(body, _CELLS_PER_CHUNK // width)):
        for number, cells in chunk:
            if len(cells) != width:
                if any(cells[width:]):
                    raise BadIndexError(
                        f"{subject}: {row_unit} {number} has {len(cells)} cells, but other rows have "
                        f"{width}. Quote values that hold the separator, or name each column in a header."
                    )
                cells[:] = (cells + [""] * width)[:width]
        schema.check_row_count(row_count := row_count + len(chunk), subject)
        row_numbers.append(np.array([number for number, _ in chunk]))
        for chunks, values in zip(column_chunks, zip(*(row[1] for row in chunk), strict=True), strict=True):
            chunks.append(pa.array(values, pa.large_string()))
    columns = {}
    for name, title, chunks in zip(unique_names(header), header, column_chunks, strict=True):
        values = pa.concat_arrays(chunks)
        if title or _has_text(values):  # A spare separator makes a column with neither.
            columns[name] = values
    return LabelFileTable(subject, columns, np.concatenate(row_numbers), row_unit, True, has_header)


def _has_text(values: pa.Array) -> bool:
    return bool(len(values.buffers()[2] or b""))


def _non_empty(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    for number, cells in rows:
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _count_equal_widths(lines: list[str], separator: str) -> int:
    """Split `lines` at `separator`, and return how many have the most common cell count above one."""
    try:
        widths = Counter(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
    except csv.Error:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _split_on_spaces(line: str, keep_rest: bool) -> list[str]:
    """Split a `path label` line into cells. Both the path and the label may contain spaces.

    If only numbers follow the path, each becomes a cell of its own, unless `keep_rest` is true.
    """
    line = line.strip()
    if match := _FILE_AND_REST.fullmatch(line):
        key, rest = match[1], match[2] or ""
    else:  # The key ends with the last word that has a slash, or else it is the first word.
        words = line.split()
        end = max((i for i, word in enumerate(words) if "/" in word or "\\" in word), default=0) + 1
        key, rest = " ".join(words[:end]), " ".join(words[end:])
    if not keep_rest and all(_NUMBER.fullmatch(word) for word in rest.split()):
        return [key, *rest.split()]
    return [key, rest] if rest else [key]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def _find_start(rows: list[list[str]], named: set[str]) -> tuple[int, bool]:
    """Return `(position, is_header)` of the table's first row, skipping any title lines above the table."""
    min_cells = min(_usual_width([list(filter(None, cells)) for cells in rows]), 2)
    top = rows[:_MAX_HEADER_ROW]
    full = [i for i, cells in enumerate(top) if sum(map(bool, cells)) >= min_cells or _has_image(cells)]
    above_data = list(itertools.takewhile(lambda i: not _has_image(rows[i]), full))
    scores = {i: _count_known_names(rows[i], named, rows[i + 1 :]) for i in above_data}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__), True
    for start in reversed(above_data):
        if _looks_like_header(rows[start], [rows[i] for i in full if i < start], rows[start + 1 :]):
            return start, True
    width = _usual_width(rows)
    return next((i for i in full if _has_image(rows[i]) or len(rows[i]) == width), 0), False


def _count_known_names(cells: list[str], named: set[str], below: list[list[str]]) -> int:
    """Count the `cells` that are known column names and do not recur `below`. A row of data counts as 0."""
    values = {(i, cell) for row in below if row != cells for i, cell in enumerate(row)}
    names = KEY_NAMES | LABEL_NAMES | {name for name in named if not name.isdecimal()}
    filled = [(i, cell) for i, cell in enumerate(cells) if cell]
    is_known = [normalise_name(cell) in names and (i, cell) not in values for i, cell in filled]
    is_data = not is_known[0] and (_looks_like_key(filled[0][1]) or any(map(_NUMBER.fullmatch, cells)))
    return 0 if is_data or _has_image(cells) else sum(is_known)


def _looks_like_header(cells: list[str], above: list[list[str]], below: list[list[str]]) -> bool:
    """Guess from the rows around it whether `cells` is a header, although it has no known column name."""
    if any(_NUMBER.fullmatch(cell) or "/" in cell for cell in cells):
        return False
    columns = [[row[i] for row in below if i < len(row)] for i in range(len(cells))]
    keyed = [i for i, column in enumerate(columns) if sum(map(_looks_like_key, column)) > len(column) / 2]
    has_word_above_keys = any(cells[i] and not re.fullmatch(r".*\d.*|.*\.\w+", cells[i]) for i in keyed)
    recurs_as_value = any(cell and cell in column for cell, column in zip(cells, columns, strict=True))
    follows_data = any(all(_looks_like_key(row[i]) for i in keyed) for row in above if len(row) == len(cells))
    return has_word_above_keys and not recurs_as_value and not follows_data


def _looks_like_key(cell: str) -> bool:
    return bool(re.search(r"[\d./\\]", cell))


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_EXTENSIONS)


def _has_image(cells: list[str]) -> bool:
    return any(map(_is_image, cells))
