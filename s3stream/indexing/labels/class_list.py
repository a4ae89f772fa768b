"""A text or JSON file that lists the classes in order, for --classes-from."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.files import remote
from s3stream.index.files.remote import Location
from s3stream.indexing.labels.column_roles import LABEL_NAMES
from s3stream.indexing.labels.layout import SAMPLE_ROWS, unquote
from s3stream.indexing.labels.table import normalise_name
from s3stream.indexing.labels.text_files import detect_separator, split_lines
from s3stream.indexing.summary import abbreviate_list, quote
from s3stream.indexing.user_files import decode_text, local_file
from s3stream.store import StoreFactory

CLASS_LIST_EXTENSIONS = (".txt", ".names", ".csv", ".tsv", ".json")

_MAX_BYTES = 256 << 20
_MAX_TITLE_LINES = 3
_HEADER_NAMES = LABEL_NAMES | {"id", "index", "name", "names", "classnames", "wnid", "synset", "description"}
_ID = re.compile(r"-?\d{1,18}", re.ASCII)

_Rows = list[list[str]]  # The fields of each class.


class GivenClasses(list[str]):
    """The class names of --classes-from."""

    may_grow = False
    """Whether classes that it lacks are added at its end, rather than refused."""

    def __init__(self, names: Iterable[str], ids: Sequence[int] = ()) -> None:
        super().__init__(names)
        self.ids = list(ids)
        """The numbers that a class list has given the first classes. Labels that are numbers mean those."""


class ClassList(GivenClasses):
    """The class names in a file. As a list, it holds the likeliest ones, which labels that are numbers get.

    In `n01440764 tench`, the name could be either field, or the whole line. `fit_classes` chooses.
    """

    def __init__(self, splits: list[_Rows], subject: str) -> None:
        """`splits` holds each way to split the file's lines into fields, the likeliest first."""
        self.subject = subject
        self.candidates: list[list[str]] = []
        given_ids: list[str] = []
        for rows in splits:
            columns = [list(column) for column in zip(*rows, strict=False) if all(column)]
            if len(columns) > 1 and (ids := next(filter(_are_ids, columns), None)):
                # Numbers that count the classes give their order, wherever their lines are.
                if _are_consecutive(ids):
                    order = np.argsort(list(map(int, ids)))
                    ids, *columns = ([column[i] for i in order] for column in (ids, *columns))
                if rows is splits[0]:
                    given_ids = ids
            self.candidates += sorted(columns, key=_are_ids)
        if not self.candidates:
            raise BadIndexError(f"{subject} has no name for some classes. Write one name on each line.")
        names = distinguish_names(self.candidates[0], given_ids or range(len(splits[0])))
        super().__init__(names, list(map(int, given_ids)))


def fit_classes(classes: list[str], names: set[str]) -> list[str]:
    """Return `classes` or, for a class list, the field of its lines that holds the most of `names`.

    If the classes may grow, the other `names` follow in sort order. Otherwise they are refused.
    """
    fitted = _best_field(classes, names) if isinstance(classes, ClassList) else classes
    unknown = names.difference(fitted)
    if not may_grow(classes):
        refuse_unknown_classes(unknown)
    return fitted + sorted(unknown)


def refuse_unknown_classes(unknown: set[str]) -> None:
    if unknown:
        raise BadIndexError(
            f"There are classes that --classes-from lacks: {abbreviate_list(sorted(unknown))}. Leave their "
            "images out with --exclude, use an index or a list that has them all, or pass --append-classes."
        )


def may_grow(classes: list[str]) -> bool:
    return isinstance(classes, GivenClasses) and classes.may_grow


def ids_of(classes: list[str] | None) -> list[int]:
    return classes.ids if isinstance(classes, GivenClasses) else []


def _best_field(classes: ClassList, names: set[str]) -> list[str]:
    best = max(classes.candidates, key=lambda candidate: len(names.intersection(candidate)))
    if repeated := [name for name, count in Counter(best).items() if count > 1 and name in names]:
        raise BadIndexError(f"{classes.subject} has {quote(repeated[0])} twice. Keep one of them.")
    return distinguish_names(best, range(len(best)))


def distinguish_names(names: list[str], ids: Iterable[object]) -> list[str]:
    """Add its id to each name that several classes share, as ImageNet's two `crane` classes do."""
    counts = Counter(names)
    return [
        f"{name} ({number})" if counts[name] > 1 else name for name, number in zip(names, ids, strict=True)
    ]


def read_class_list(location: Location, stores: StoreFactory) -> ClassList:
    """Read a file with a line, or a JSON entry, for each class."""
    subject = f"The class list {remote.describe(location)}"
    with local_file(location, stores, subject) as path:
        if path.stat().st_size > _MAX_BYTES:
            raise BadIndexError(f"{subject} has more than 256 MiB, which is the limit. Is it the right file?")
        text = decode_text(path.read_bytes(), subject).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise BadIndexError(f"{subject} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if text.count("\n") > schema.MAX_CLASSES:
        raise BadIndexError(f"{subject} has more than {schema.MAX_CLASSES:,} classes, which is the limit.")
    name = str(location).lower()
    if name.endswith(".json") or re.match(r"""\s*(\{|\[\s*["'])""", text):
        splits = [_json_rows(text, subject)]
    else:
        splits = _split_lines(_without_comments(text, subject), name.endswith((".csv", ".tsv")), subject)
    if not splits[0]:
        raise BadIndexError(f"{subject} is empty. Write one class on each line.")
    return ClassList(splits, subject)


def _are_ids(column: Sequence[str]) -> bool:
    return all(map(_ID.fullmatch, column)) and len(set(map(int, column))) == len(column)


def _are_consecutive(ids: list[str]) -> bool:
    return max(map(int, ids)) - min(map(int, ids)) < len(ids)


def _json_rows(text: str, subject: str) -> _Rows:
    """Read `["cat"]`, `{"cat": 0}`, `{"0": "cat"}` or `{"0": ["n01", "cat"]}`."""
    try:
        document = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        document = None
    entries = document if isinstance(document, tuple | list) else [None]
    if isinstance(document, tuple):
        entries = [[name, *value] if isinstance(value, list) else [name, value] for name, value in document]
    rows = [entry if isinstance(entry, list) else [entry] for entry in entries]
    # In {"classes": ["cat", "dog"]}, the one entry is not a class.
    is_wrapped = len(rows) == 1 and len(rows[0]) > 2
    if is_wrapped or not all(isinstance(field, str | int) for row in rows for field in row):
        raise BadIndexError(f'{subject} is not JSON like ["cat", "dog"] or {{"cat": 0, "dog": 1}}. Fix it.')
    return [[str(field).strip() for field in row] for row in rows]


def _without_comments(text: str, subject: str) -> list[str]:
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    if all(line.startswith("#") for line in lines):
        return lines
    has_comments = any(line.startswith("#") and " " in line for line in lines)
    lines = [line for line in lines if not (has_comments and re.fullmatch(r"#.* .*|#\W*", line))]
    marked = [line for line in lines if re.match(r"#\w", line)]
    if 0 < len(marked) < len(lines):
        raise BadIndexError(
            f"{subject} has {quote(marked[0])}, which could be a class or a comment. Put a space "
            "after the # of a comment, or write the classes as a JSON list."
        )
    return lines


def _split_lines(lines: list[str], is_csv: bool, subject: str) -> list[_Rows]:
    """Return the ways to split `lines` into fields, the likeliest first, without a title or a header."""
    if not (lines := [line for line in lines if line.strip(",;")]):  # A spreadsheet writes empty rows so.
        return [[]]
    whole = [[unquote(line)] for line in lines]
    rows = _cells(lines, is_csv, subject) or _ids_and_names(lines)
    if not rows:
        if (has_header := _names_columns(whole[0])) and not is_csv:
            raise _unclear_start(lines, subject)
        words = [line.split(maxsplit=1) for line in lines]
        return [whole[has_header:], words[has_header:]]
    first, *rest = rows
    columns = zip(first, zip(*rest, strict=False), strict=False)
    has_header = _names_columns(first) or any(
        _are_ids(ids) and not _ID.fullmatch(name) for name, ids in columns
    )
    rows = rows[has_header:]
    # No class can come before the one with the number 0, or above a header.
    is_clear = any("0" in row for row in rows) or _names_columns(first) or (has_header and is_csv)
    if len(rows) < len(lines) and not is_clear and not (has_header and "\t" in lines[0]):
        raise _unclear_start(lines, subject)
    return [rows, whole[len(lines) - len(rows) :]]


def _cells(lines: list[str], is_csv: bool, subject: str) -> _Rows:
    """Return the cells of a table below its title, or nothing if the lines are no table."""
    if (separator := detect_separator(lines[:SAMPLE_ROWS], None)) in (None, " ", "|"):
        return []
    try:
        rows = [
            [cell.strip() for cell in cells] for _, cells in split_lines(lines, separator, separator != "\t")
        ]
    except csv.Error:
        return []
    rows = [[re.sub(r"^(\d+)\.0+$", r"\1", cell) for cell in cells] for cells in rows]  # pandas writes 3.0.
    rows = list(itertools.dropwhile(lambda cells: sum(map(bool, cells)) < 2, rows))
    is_table = bool(rows) and min(map(len, rows)) > 1 and len(lines) - len(rows) <= _MAX_TITLE_LINES
    if is_csv and rows and not is_table:
        raise BadIndexError(f"{subject} has lines with several cells, and lines with one. Make them alike.")
    # In `n01440764 tench, Tinca tinca`, the comma is a part of the name.
    is_prose = not is_csv and separator == "," and any(" " in cells[0] for cells in rows)
    return rows if is_table and not is_prose else []


def _ids_and_names(lines: list[str]) -> _Rows:
    """Split lines such as `n01 tench` or `tench 0` below any title. `Grade 1` and `Audi 2012` stay whole."""
    for start in range(max(min(_MAX_TITLE_LINES, len(lines) - 2), 0) + 1):
        firsts = [[field.rstrip(":") for field in line.split(maxsplit=1)] for line in lines[start:]]
        lasts = [[field.rstrip(":") for field in line.rsplit(maxsplit=1)] for line in lines[start:]]
        if min(map(len, firsts)) < 2:
            continue
        skipped = _names_columns(firsts[0])
        ids = [id for id, _ in firsts[skipped:]]
        if (
            len(set(ids)) == len(ids)
            and all(re.search(r"\d", id) for id in ids)
            and (not start or _are_ids(ids))
        ):
            return firsts
        names, ids = {name for name, _ in lasts}, [id for _, id in lasts[skipped:]]
        if 2 * len(names) > len(lasts) and _are_ids(ids) and _are_consecutive(ids):
            return lasts
    return []


def _names_columns(row: list[str]) -> bool:
    return any(normalise_name(field) in _HEADER_NAMES for field in row) and not re.search(r"\d", "".join(row))


def _unclear_start(lines: list[str], subject: str) -> BadIndexError:
    return BadIndexError(
        f"{subject} starts with {quote(lines[0])}, which could be a class or a header. Remove a header, or "
        "write the classes as a JSON list."
    )
