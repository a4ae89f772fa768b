"""Joining a label file's rows to the listed objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.building.listing import Columns, reorder
from s3stream.index.building.summary import Reason, Summary, abbreviate_list
from s3stream.index.labels import matching, roles
from s3stream.index.labels.column import LabelColumn, index_columns
from s3stream.index.labels.formats import read_sheet
from s3stream.index.labels.names import OURS, kept_as
from s3stream.index.labels.sheet import as_text
from s3stream.index.templates import Template
from s3stream.store import StoreFactory

Numbers = NDArray[np.int64]


class LabelOptions(NamedTuple):
    key_column: str | int | None = None
    label_column: str | int | None = None
    key_template: str | None = None
    label_separator: str | None = None


class Labels:
    """Making it reads the file, and refuses all that can be refused without the listing."""

    def __init__(self, labels: Any, options: LabelOptions, access: StoreFactory) -> None:
        key, label, template, self._separator = options
        if self._separator is not None and not (isinstance(self._separator, str) and self._separator):
            raise UsageError("--label-separator is the text between a row's labels, such as '|'.")
        self._template = None if template is None else Template(template, "--key-template", [])
        self._takes_labels = str(label).lower() != "none" or label is None
        named = {each for each in (key, label if self._takes_labels else None) if isinstance(each, str)}
        self._sheet = sheet = read_sheet(labels, access, named, self._separator)
        if not len(sheet.places):
            raise BadIndexError(f"{sheet.name} has no rows. Give one with a row for each image.")
        self._key = None if key is None else sheet.find(key, "--key-column")
        self._label = (
            sheet.find(label, "--label-column") if label is not None and self._takes_labels else None
        )
        if self._key is not None and self._label is None and self._takes_labels:
            self._label = roles.label_column(sheet, self._key)

    @property
    def columns(self) -> list[str]:
        return [name for name in self._sheet.columns if name not in OURS]

    def attach(
        self, objects: Columns, source: str, classes: list[str] | None, summary: Summary
    ) -> list[str] | None:
        """Leaves in `objects` those that have a row, in the rows' order, with the file's columns.

        Returns the classes, or None for a plain list of keys, whose folders are the classes.
        """
        sheet, keys = self._sheet, objects["key"]
        key = self._key or roles.key_column(sheet, self._label, keys, self._template)
        label = self._label or (roles.label_column(sheet, key) if self._takes_labels else None)
        if label is None and self._separator:
            raise UsageError(
                f"--label-separator needs a label column. {sheet.name} has {sheet.column_list()}."
            )
        found = self._match(key, keys, source, summary)
        rows = np.flatnonzero(found != matching.NONE)
        labels = pa.nulls(len(rows), pa.int32())
        if label is not None:
            labels, classes = LabelColumn(sheet, label, self._separator, summary).read(rows, classes)
            if labels.null_count == len(rows):
                raise BadIndexError(
                    printable(f"{sheet.name}: '{label}' is empty. Give another --label-column, or none.")
                )
            if labels.null_count:
                is_empty = labels.is_null().to_numpy(zero_copy_only=False)
                summary.leave_out(Reason.EMPTY_LABEL, self._examples(key, rows[is_empty]), labels.null_count)
                rows, labels = rows[~is_empty], labels.drop_null()
        firsts = self._without_repeats(key, rows, found[rows], None if label is None else labels, summary)
        rows, labels = rows[firsts], labels.take(firsts)
        reorder(objects, found[rows])
        if label is not None:
            said = f"labels from '{label}'"
        else:
            said, classes = ("classes from the folders", None) if self._takes_labels else ("no labels", [])
        if classes is not None:
            objects.update(index_columns(labels, classes))
        self._keep_columns(objects, rows, key, label, summary)
        summary.choices.append(("labels", f"keys from the column '{key}', {said}"))
        return classes

    def _keep_columns(
        self, objects: Columns, rows: Numbers, key: str, label: str | None, summary: Summary
    ) -> None:
        for column, values in self._sheet.columns.items():
            if column in OURS and column in (key, label):
                continue
            name = kept_as(column)
            while name in objects:
                name += "_"
            objects[name] = values.take(rows) if column == key else self._sheet.typed(values.take(rows))
            if (
                column not in (key, label)
                and (odd := self._sheet.odd_one_among_numbers(objects[name])) is not None
            ):
                cell = f"'{objects[name][odd].as_py()[:100]}' ({self._sheet.place(rows[odd])})"
                summary.doubts.append(f"The column '{column}' stays text, as {cell} is no plain number.")
            if name != column:
                summary.doubts.append(f"The index has a '{column}' of its own, so yours is target='{name}'.")

    def _match(self, key: str, keys: pa.Array, source: str, summary: Summary) -> Numbers:
        values = self._sheet.text(key)
        found = matching.match(values, keys, source, self._template)
        is_unused = np.ones(len(keys), bool)
        is_unused[found[found != matching.NONE]] = False
        lost, unused = np.flatnonzero(found == matching.NONE), keys.filter(is_unused)
        examples = (
            abbreviate_list(unused.take(pc.bottom_k_unstable(unused, 3)).to_pylist()) if len(unused) else ""
        )
        template = (
            matching.suggested_template(values.take(lost), unused) if len(lost) and len(unused) else None
        )
        if len(lost) == len(found):
            advice = (
                f"Try --key-template '{template}'."
                if template
                else "Check SOURCE, --key-column and --key-template."
            )
            raise BadIndexError(
                printable(
                    f"{self._sheet.name} names no object. Its column '{key}' has "
                    f"{self._examples(key, lost)}, and the keys under {source} are like {examples}. {advice}"
                )
            )
        if len(lost):
            summary.leave_out(Reason.NO_OBJECT, self._examples(key, lost), len(lost))
        if len(unused):
            summary.leave_out(Reason.NO_ROW, examples, len(unused))
        if template:
            summary.doubts.append(f"Rows with no object would find one with --key-template '{template}'.")
        return found

    def _without_repeats(
        self, key: str, rows: Numbers, objects: Numbers, labels: pa.Array | None, summary: Summary
    ) -> Numbers:
        """The places, among `rows`, of each object's first row."""
        _, firsts, group = np.unique(objects, return_index=True, return_inverse=True)
        repeats = np.flatnonzero(firsts[group] != np.arange(len(rows)))
        if len(repeats):
            earlier, later = firsts[group[repeats]], repeats
            if labels is not None and (at := _first_difference(labels, earlier, later)) is not None:
                raise BadIndexError(
                    f"{self._sheet.name} gives {self._examples(key, rows[earlier[at : at + 1]])} another "
                    f"label in {self._sheet.place(rows[later[at]])}. Correct such rows, or put an "
                    "image's several labels in one row and pass --label-separator."
                )
            for name, values in self._sheet.columns.items() if labels is None else ():
                if name != key and (at := _first_difference(values, rows[earlier], rows[later])) is not None:
                    summary.doubts.append(
                        f"{self._examples(key, rows[earlier[at : at + 1]])} has another '{name}' in "
                        f"{self._sheet.place(rows[later[at]])}. Only the first of an image's rows is kept."
                    )
                    break
            summary.leave_out(Reason.REPEATED, self._examples(key, rows[repeats]), len(repeats))
        return np.sort(firsts)

    def _examples(self, key: str, rows: Numbers) -> str:
        values = as_text(self._sheet.columns[key].take(rows[:3])).to_pylist()
        return abbreviate_list(
            [f"'{value[:150]}' ({self._sheet.place(row)})" for value, row in zip(values, rows, strict=False)]
        )


def _first_difference(values: pa.Array, these: Numbers, those: Numbers) -> int | None:
    pairs = zip(values.take(these), values.take(those), strict=True)
    return next((at for at, (one, other) in enumerate(pairs) if one.as_py() != other.as_py()), None)
