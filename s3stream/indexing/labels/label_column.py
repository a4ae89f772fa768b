"""A label file's label column, which holds one label or several for each row."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, printable
from s3stream.index import schema
from s3stream.index.schema import MAX_CLASSES, IntArray
from s3stream.indexing.labels.classes import LabelEncoder
from s3stream.indexing.labels.column_roles import IMAGENET_LABELS, LABEL_NAMES, name_in_index
from s3stream.indexing.labels.table import LabelTable, as_text, normalise_name
from s3stream.indexing.listing import Columns
from s3stream.indexing.summary import Summary, quote

_MIN_ROWS_FOR_IDS = 20


@dataclass
class LabelColumn:
    """Parses the label column of a label file into class numbers, and warns about likely mistakes."""

    table: LabelTable
    key: str  # The name of the key column.
    name: str
    separator: str | None  # The text between the labels of a row that has several.
    summary: Summary
    is_chosen: bool  # The user has named the column with --label-column.

    def read(self, rows: IntArray, classes: list[str] | None) -> tuple[pa.Array, list[str]]:
        """Return the class numbers of `rows`, and the class names. `classes` comes from --classes-from.

        An empty label gives null. In a multi-label column, each row gives a list of class numbers.
        """
        other_rows = self._other_rows(rows) if classes is None else rows[:0]  # Given classes fix the numbers.
        if self.separator is not None or schema.is_list(self.table.columns[self.name].type):
            return self._read_lists(rows, other_rows, classes)
        all_texts = self.table.text(self.name)
        if normalise_name(self.name) == IMAGENET_LABELS:
            all_texts = pc.replace_substring_regex(all_texts, r"(?s)\s.*", "")
        encoder = self._encoder(all_texts.take(rows), rows, classes, all_texts.take(other_rows))
        self._doubt_single_classes(encoder, rows)
        return encoder.encode()

    def _read_lists(
        self, rows: IntArray, other_rows: IntArray, classes: list[str] | None
    ) -> tuple[pa.Array, list[str]]:
        table, column = self.table, self.table.columns[self.name]
        if schema.is_list(column.type):
            all_lists = column
        else:
            all_lists = pc.split_pattern(_remove_brackets(table.text(self.name)), self.separator)
        lists = all_lists.take(rows)
        texts = self._texts_in(lists)
        if schema.is_list(column.type) and _is_one_hot(lists, texts):
            raise table.error(
                f"'{self.name}' holds vectors of 0 and 1, not lists of classes. Pass --label-column none, "
                f"and give the dataset target={name_in_index(self.name)!r}."
            )
        positions = schema.list_rows(lists)
        elsewhere = self._texts_in(all_lists.take(other_rows))
        encoder = self._encoder(texts, rows[positions], classes, elsewhere)
        labels, names = encoder.encode()
        all_differ = pc.count_distinct(texts).as_py() == len(texts) > len(rows) > 2
        if all_differ and pc.all(pc.match_substring(texts, " ")).as_py():
            advice = "For captions, pass --label-column none."
            encoder.doubt(f"Each text in '{self.name}' is a class of its own.", advice)
        lists = _group_by_row(positions, labels, len(rows))
        if len(unlabelled := rows[lists.value_lengths().to_numpy() == 0]):
            note = f"{len(unlabelled):,} rows have no label, such as {table.describe_row(unlabelled[0])}"
            self.summary.notes.append(("labels", note))
        return lists, names

    def _texts_in(self, lists: pa.Array) -> pa.Array:
        try:
            return pc.utf8_trim_whitespace(as_text(pc.list_flatten(lists)))
        except pa.ArrowException:
            raise self.table.error(f"'{self.name}' holds no labels. Pass another --label-column.") from None

    def _other_rows(self, rows: IntArray) -> IntArray:
        """Return the rows that may have an image in another split: all the others, less a sheet's footer."""
        others = np.setdiff1d(np.arange(len(self.table.row_numbers)), rows, assume_unique=True)
        if not len(others):
            return others
        is_word = ~np.asarray(pc.match_substring_regex(self.table.text(self.key), r"[\d./]"))
        start = max(rows.max(initial=-1), np.flatnonzero(~is_word).max(initial=-1)) + 1
        is_footer = others >= start
        if is_word[:start].any():  # Keys here may look like `Total`, so only a sum gives a footer away.
            is_footer &= self._are_sums(others)
        return np.asarray(others[~is_footer])

    def _are_sums(self, rows: IntArray) -> NDArray[np.bool_]:
        if schema.is_list(self.table.columns[self.name].type):
            return np.zeros(len(rows), bool)
        return np.asarray(pc.match_substring_regex(self.table.text(self.name).take(rows), r"^\d"))

    def _encoder(
        self, texts: pa.Array, rows: IntArray, classes: list[str] | None, elsewhere: pa.Array
    ) -> LabelEncoder:
        describe = self.table.describe_row
        others = set(pc.unique(elsewhere).drop_null().to_pylist())
        return LabelEncoder(
            texts, classes, self.name, lambda i: describe(rows[i]), self.summary, self.is_chosen, others
        )

    def _doubt_single_classes(self, encoder: LabelEncoder, rows: IntArray) -> None:
        texts, name = encoder.labels, normalise_name(self.name)
        spaced = " " if name == "tags" else r"^\d+( \d+)+$"
        for pattern, separator in {r"\|": "|", r"\S;\S": ";", r"^\[.*\]$": ",", spaced: " "}.items():
            if (first := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
                label = f"{quote(texts[first].as_py())} ({self.table.describe_row(rows[first])})"
                advice = f"If it is several, pass --label-separator '{separator}'."
                encoder.doubt(f"{label} is treated as one class.", advice)
                return
        if not self.is_chosen and encoder.classes is None and (problem := describe_ids(texts, self.name)):
            if name not in LABEL_NAMES:
                raise BadIndexError(printable(problem))
            encoder.warn(problem)
        elif self.table.is_spaced and not self.table.has_header and pc.count_distinct(texts).as_py() > 1:
            word_counts = pc.unique(pc.count_substring_regex(texts, r"\S+")).to_pylist()
            if len(word_counts) == 1 and word_counts[0] > 1:
                encoder.warn(
                    f"Every label has {word_counts[0]} words, like {quote(texts[0].as_py())}. If those are "
                    "columns, add a first line that names them, such as 'path label split'."
                )


def describe_ids(values: pa.Array, column: str) -> str:
    """Return a message if every value differs, as ids and captions do, or else ""."""
    if len(values) < _MIN_ROWS_FOR_IDS or pc.count_distinct(as_text(values)).as_py() < len(values):
        return ""
    return (
        f"Every value in '{column}' differs, so each row would be a class. If it holds ids or captions, pass "
        f"--label-column none, or another column. If it holds classes, pass --label-column '{column}'."
    )


def to_index_columns(labels: pa.Array, classes: list[str]) -> Columns:
    """Convert class numbers and names from `LabelColumn.read` to the index's label columns."""
    if not schema.is_list(labels.type):
        return schema.label_columns(pc.if_else(pc.less(labels, 0), None, labels), classes)
    names = schema.names_of_labels(labels.flatten(), classes).cast(pa.string()).cast(pa.large_string())
    lists = {"labels": labels, "class_names": pa.LargeListArray.from_arrays(labels.offsets, names)}
    return schema.label_columns(pa.nulls(len(labels), pa.int32()), classes) | lists


def _group_by_row(rows: IntArray, labels: pa.Array, row_count: int) -> pa.Array:
    """Group flat `labels` into a sorted list without duplicates per row. `labels[i]` belongs to `rows[i]`."""
    values = labels.fill_null(schema.UNLABELLED).to_numpy()
    combined = np.unique((rows * MAX_CLASSES + values)[values >= 0])
    offsets = np.searchsorted(combined, np.arange(row_count + 1) * MAX_CLASSES)
    return pa.LargeListArray.from_arrays(offsets, combined % MAX_CLASSES)


def _remove_brackets(texts: pa.Array) -> pa.Array:
    """Turn `['a', 'b']`, which is how pandas writes a list, into `a,b`."""
    inner = pc.replace_substring_regex(texts, r"""^\[['"]?|['"]?\]$""", "")
    inner = pc.replace_substring_regex(inner, r"""['"], ?['"]""", ",")
    return pc.if_else(pc.match_substring_regex(texts, r"^\[.*\]$"), inner, texts)


def _is_one_hot(lists: pa.Array, texts: pa.Array) -> bool:
    lengths = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
    is_matrix = len(lengths) == 1 and lengths[0] > 1
    return is_matrix and set(pc.unique(texts).to_pylist()) <= {"0", "1", "true", "false"}
