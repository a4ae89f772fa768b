"""Where the table lies in lines of text or in a spreadsheet's cells: its separator, its header, its rows."""

from __future__ import annotations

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
from s3stream.index.labels.names import KEY_NAMES, LABEL_NAMES
from s3stream.index.labels.sheet import Sheet, distinct_names, plain

Row = tuple[int, list[str]]
"""Its number, and its cells."""

LOOKED_AT = 200
MAX_COLUMNS = 20_000
_CHUNK_CELLS = 1 << 18
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_EXTENSION = "|".join(map(re.escape, IMAGE_EXTENSIONS))
_UP_TO_EXTENSION = re.compile(rf"(.*?(?:{_EXTENSION}))(?:\s+(.*))?", re.IGNORECASE)


def separator_of(lines: list[str], label_separator: str | None) -> str | None:
    """The one that cuts the most lines alike. A space stands for any white space; None is a single column."""
    lines = [line for line in lines if line.strip()]
    # Where it would do as well, what parts the labels is not what parts the columns.
    scores = {mark: _alike(lines, mark) for mark in sorted("\t;,|", key=lambda each: each == label_separator)}
    best = max(scores, key=scores.__getitem__)
    words = [_words(line, True) for line in lines]
    spaced = sum(len(each) > 1 for each in words)
    # In `a.jpg cat|dog` a space comes before any mark.
    is_list = sum(
        len(each) > 1 and _is_file(each[0]) and best not in each[0] and not each[1].startswith(best)
        for each in words
    )
    if is_list > len(lines) / 2 and scores["\t"] <= len(lines) / 2:
        return " "
    if scores[best] >= len(lines) / 2 or scores[best] > len(lines) / 4 >= spaced - scores[best]:
        return best
    return " " if spaced > len(lines) / 2 else None


def rows_of(
    lines: Iterable[str], separator: str | None, label_separator: str | None, quoted: bool
) -> Iterator[Row]:
    """Raises `csv.Error` with the line's number."""
    if separator is None or separator == " ":
        lines = iter(lines)
        top = list(itertools.islice(lines, LOOKED_AT))
        width = _usual_width([_words(line, label_separator == " ") for line in top if line.strip()] or [[]])
        for number, line in enumerate(itertools.chain(top, lines), 1):
            cells = [line.strip()] if separator is None else _words(line, label_separator == " ")
            if number < 10 and width > 2 >= len(cells) and not _has_file(cells):
                words = line.split()  # A header. CelebA's has no name for the keys.
                cells = (
                    {width: words, width - 1: ["image_id", *words]}.get(len(words), cells)
                    if len(words) > 1
                    else cells
                )
            yield (
                number,
                [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells],
            )
        return
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, number = (
        csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting),
        1,
    )
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise csv.Error(number) from None


def has_known_header(rows: Iterable[Row]) -> bool:
    return any(_known_names(cells, set(), []) for _, cells in itertools.islice(_filled(rows), 30))


def tabulate(rows: Iterable[Row], name: str, unit: str, named: set[str]) -> Sheet:
    """`named` are the columns that the user gave, which mark the header."""
    filled = _filled(rows)
    top = list(itertools.islice(filled, LOOKED_AT))
    if not top:
        raise BadIndexError(f"{name} is empty. Give a file with a row for each image.")
    start, has_header = _first_row([cells for _, cells in top], {plain(each) for each in named})
    header = top[start][1] if has_header else []
    width = len(header) if has_header else _usual_width([cells for _, cells in top[start:]])
    if width > MAX_COLUMNS:
        raise BadIndexError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Drop some.")
    body = (row for row in itertools.chain(top[start + has_header :], filled) if row[1] != header)
    chunks, places, count = (
        [[pa.array([], pa.large_string())] for _ in range(width)],
        [np.zeros(0, np.int64)],
        0,
    )
    while part := list(itertools.islice(body, _CHUNK_CELLS // width)):
        for number, cells in part:
            if len(cells) != width:
                if any(cells[width:]):
                    raise BadIndexError(
                        f"{name}: {unit} {number} has {len(cells)} cells, and the others have {width}. "
                        "Put quotes round a value that holds the separator, or name each column in a header."
                    )
                cells[:] = (cells + [""] * width)[:width]
        schema.check_length(count := count + len(part), name)
        places.append(np.array([number for number, _ in part]))
        for chunk, values in zip(chunks, zip(*(cells for _, cells in part), strict=True), strict=True):
            chunk.append(pa.array(values, pa.large_string()))
    titles = header or [""] * width
    columns = {
        column: values
        for column, title, chunk in zip(distinct_names(titles), titles, chunks, strict=True)
        if _has_text(values := pa.concat_arrays(chunk)) or title
    }
    return Sheet(name, columns, np.concatenate(places), unit, is_text=True, has_header=has_header)


def _has_text(values: pa.Array) -> bool:
    return bool(len(values.buffers()[2] or b""))


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    for number, cells in rows:
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells


def _alike(lines: list[str], mark: str) -> int:
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=mark, skipinitialspace=True))
    except csv.Error:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _words(line: str, keeps_the_rest: bool) -> list[str]:
    """Of `path label`, where either may have spaces of its own."""
    line = line.strip()
    if match := _UP_TO_EXTENSION.fullmatch(line):
        key, rest = match[1], match[2] or ""
    else:
        words = line.split()
        # The key takes in any word with a slash. Numbers at the end are no part of it.
        own = max((number for number, word in enumerate(words) if "/" in word or "\\" in word), default=0) + 1
        key, rest = " ".join(words[:own]), " ".join(words[own:])
    if not keeps_the_rest and all(_NUMBER.fullmatch(word) for word in rest.split()):
        return [key, *rest.split()]
    return [key, rest] if rest else [key]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def _first_row(rows: list[list[str]], named: set[str]) -> tuple[int, bool]:
    """Below any title, and whether it is a header."""
    needed = min(_usual_width([list(filter(None, cells)) for cells in rows]), 2)
    full = [n for n, cells in enumerate(rows[:30]) if sum(map(bool, cells)) >= needed or _has_file(cells)]
    before_data = list(itertools.takewhile(lambda n: not _has_file(rows[n]), full))
    scores = {n: _known_names(rows[n], named, rows[n + 1 :]) for n in before_data}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__), True
    wordy = [n for n in before_data if not any(_NUMBER.fullmatch(cell) or "/" in cell for cell in rows[n])]
    for number in reversed(wordy):
        if _is_header(rows[number], [rows[n] for n in full if n < number], rows[number + 1 :]):
            return number, True
    width = _usual_width(rows)
    return next((n for n in full if _has_file(rows[n]) or len(rows[n]) == width), 0), False


def _known_names(cells: list[str], named: set[str], below: list[list[str]]) -> int:
    """A name that comes again in its column is a value, as `photo` may be."""
    values = {(at, cell) for row in below if row != cells for at, cell in enumerate(row)}
    names = KEY_NAMES | LABEL_NAMES | {name for name in named if not name.isdecimal()}
    known = [plain(cell) in names and (at, cell) not in values for at, cell in enumerate(cells) if cell]
    first = next(filter(None, cells))
    is_data = not known[0] and (_is_keylike(first) or any(map(_NUMBER.fullmatch, cells)))
    return 0 if is_data or _has_file(cells) else sum(known)


def _is_header(cells: list[str], above: list[list[str]], below: list[list[str]]) -> bool:
    """It has a word above keys or numbers, none of it comes again as a label, and no data precede it."""
    columns = [[row[at] for row in below if at < len(row)] for at in range(len(cells))]
    keylike = [at for at, column in enumerate(columns) if sum(map(_is_keylike, column)) > len(column) / 2]
    return (
        any(cells[at] and not re.fullmatch(r".*\d.*|.*\.\w+", cells[at]) for at in keylike)
        and not any(cell and cell in column for cell, column in zip(cells, columns, strict=True))
        and not any(len(row) == len(cells) and all(_is_keylike(row[at]) for at in keylike) for row in above)
    )


def _is_keylike(cell: str) -> bool:
    return bool(re.search(r"[\d./\\]", cell))


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_EXTENSIONS)


def _has_file(cells: list[str]) -> bool:
    return any(map(_is_file, cells))
