"""The label column: one label a row, or several, and what about it may not be as meant."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, printable
from s3stream.index import schema
from s3stream.index.building.listing import Columns
from s3stream.index.building.summary import Summary, abbreviate_list
from s3stream.index.labels import numbering
from s3stream.index.labels.names import FIRST_WORD_ONLY, kept_as
from s3stream.index.labels.sheet import Sheet, as_text, plain

Numbers = NDArray[np.int64]


@dataclass
class LabelColumn:
    sheet: Sheet
    name: str
    separator: str | None
    summary: Summary

    def read(self, rows: Numbers, classes: list[str] | None) -> tuple[pa.Array, list[str]]:
        """Those rows' codes, null where a label is empty, or a list of codes for each; and the classes."""
        sheet = self.sheet
        if self.separator is not None or is_list(sheet.columns[self.name]):
            owners, texts = self._several(rows)
            codes, classes = self._numbered(texts, rows[owners], classes)
            sets = numbering.as_sets(owners, codes, len(rows))
            if len(bare := rows[sets.value_lengths().to_numpy() == 0]):
                said = f"{len(bare):,} rows have none, such as {sheet.place(bare[0])}"
                self.summary.choices.append(("labels", said))
            return sets, classes
        texts = sheet.text(self.name)
        if plain(self.name) == FIRST_WORD_ONLY:
            texts = pc.replace_substring_regex(texts, r"(?s)\s.*", "")
        taken = texts.take(rows)
        self._doubt_that_they_are_single(taken, rows)
        codes, named = self._numbered(taken, rows, classes)
        if classes is None and named and named[-1] != str(len(named) - 1):
            self._doubt_absent_classes(texts, named)
        return codes, named

    def _several(self, rows: Numbers) -> tuple[Numbers, pa.Array]:
        """All the labels, each with its row's place among `rows`."""
        sheet, lists = self.sheet, self.sheet.columns[self.name]
        if has_lists := is_list(lists):
            lists = lists.take(rows)
        else:
            lists = pc.split_pattern(_without_brackets(sheet.text(self.name).take(rows)), self.separator)
        try:
            texts = pc.utf8_trim_whitespace(as_text(pc.list_flatten(lists)))
        except pa.ArrowException:
            fault = "holds no labels. Give another --label-column."
            raise BadIndexError(printable(f"{sheet.name}: '{self.name}' {fault}")) from None
        if has_lists and _is_one_hot(lists, texts):
            raise BadIndexError(
                printable(
                    f"{sheet.name}: '{self.name}' holds vectors of 0 and 1, not lists of classes. Pass "
                    f"--label-column none, and give the dataset target={kept_as(self.name)!r}."
                )
            )
        return schema.owners(lists), texts

    def _numbered(
        self, texts: pa.Array, rows: Numbers, classes: list[str] | None
    ) -> tuple[pa.Array, list[str]]:
        found = numbering.numbered(texts, classes, lambda at: self.sheet.place(rows[at]), kept_as(self.name))
        self.summary.doubts += found.doubts
        return found.codes, found.classes

    def _doubt_that_they_are_single(self, texts: pa.Array, rows: Numbers) -> None:
        spaced = " " if plain(self.name) == "tags" else r"^\d+( \d+)+$"
        for pattern, separator in {r"\|": "|", r"^\[.*\]$": ",", spaced: " "}.items():
            if (at := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
                self.summary.doubts.append(
                    f"'{texts[at]}' ({self.sheet.place(rows[at])}) is taken for one class. If it is "
                    f"several, pass --label-separator '{separator}'."
                )
                return
        if len(texts) >= 20 and pc.count_distinct(texts).as_py() == len(texts):
            self.summary.doubts.append(
                f"Each row has a class of its own. If '{self.name}' holds none, pass --label-column none."
            )

    def _doubt_absent_classes(self, texts: pa.Array, classes: list[str]) -> None:
        """One file often labels the training and the validation set."""
        if absent := sorted(set(pc.unique(texts).to_pylist()).difference(classes, numbering.EMPTY)):
            self.summary.doubts.append(
                f"Only rows with no object have the labels {abbreviate_list(absent)}, which get no number. If "
                "this is a part of a dataset, pass --classes-from."
            )


def is_list(values: pa.Array) -> bool:
    return schema.is_list(values.type)


def index_columns(labels: pa.Array, classes: list[str]) -> Columns:
    """For what `read` gave."""
    if not is_list(labels):
        return schema.label_columns(
            pc.if_else(pc.less(labels, 0), pa.scalar(None, labels.type), labels), classes
        )
    names = pa.array(classes, pa.large_string()).take(labels.flatten())
    several = {"labels": labels, "class_names": pa.LargeListArray.from_arrays(labels.offsets, names)}
    return schema.label_columns(pa.nulls(len(labels), pa.int32()), classes) | several


def _without_brackets(texts: pa.Array) -> pa.Array:
    """pandas writes a list as `['a', 'b']`."""
    bare = pc.replace_substring_regex(texts, r"""^\[['"]?|['"]?\]$""", "")
    bare = pc.replace_substring_regex(bare, r"""['"], ?['"]""", ",")
    return pc.if_else(pc.match_substring_regex(texts, r"^\[.*\]$"), bare, texts)


def _is_one_hot(lists: pa.Array, texts: pa.Array) -> bool:
    lengths = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
    return (
        len(lengths) == 1
        and lengths[0] > 1
        and set(pc.unique(texts).to_pylist()) <= {"0", "1", "true", "false"}
    )
