"""Joining a label file's rows to the listed objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import schema
from s3stream.index.gathering import Columns, reorder
from s3stream.index.labels import matching, numbering, roles
from s3stream.index.labels.formats import read_sheet
from s3stream.index.labels.names import FIRST_WORD_ONLY
from s3stream.index.labels.sheet import as_text, plain
from s3stream.index.summary import Reason, Summary, some_of
from s3stream.index.templates import Template
from s3stream.store import Access

Numbers = NDArray[np.int64]

_OURS = {*schema.COLUMNS, *schema.SEVERAL_LABELS, schema.COPY_OF, "row"}


class LabelOptions(NamedTuple):
    key_column: str | int | None = None
    label_column: str | int | None = None
    key_template: str | None = None
    label_separator: str | None = None


class Labels:
    """Making it reads the file, and refuses all that can be refused without the listing."""

    def __init__(self, labels: Any, options: LabelOptions, access: Access) -> None:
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
        return [name for name in self._sheet.columns if name not in _OURS]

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
        ours: Columns = {}
        if label is not None:
            is_numbered_anew = classes is None
            ours, classes = self._labels(label, rows, classes, summary)
            if is_numbered_anew and "label" in ours:
                self._doubt_absent_classes(label, found, classes, summary)
            if "labels" not in ours and len(
                empty := rows[ours["label"].is_null().to_numpy(zero_copy_only=False)]
            ):
                if len(empty) == len(rows):
                    raise BadIndexError(
                        printable(f"{sheet.name}: '{label}' is empty. Give another --label-column, or none.")
                    )
                summary.leave_out(Reason.EMPTY_LABEL, self._examples(key, empty), len(empty))
                rows, ours = np.setdiff1d(rows, empty), {"label": ours["label"].drop_null()}
        firsts = self._without_repeats(key, rows, found[rows], ours, summary)
        reorder(ours, firsts)
        rows = rows[firsts]
        reorder(objects, found[rows])
        if label is not None or not self._takes_labels:
            classes = classes if label is not None and classes else []
            objects.update(_our_columns(ours, classes, len(rows)))
        self._keep_columns(objects, rows, key, label, summary)
        said = (
            f"labels from '{label}'"
            if label
            else "classes from the folders"
            if self._takes_labels
            else "no labels"
        )
        summary.choices.append(("labels", f"keys from the column '{key}', {said}"))
        return classes if label is not None or not self._takes_labels else None

    def _keep_columns(
        self, objects: Columns, rows: Numbers, key: str, label: str | None, summary: Summary
    ) -> None:
        for column, values in self._sheet.columns.items():
            if column in _OURS and column in (key, label):
                continue
            name = column
            while name in objects or name in _OURS:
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

    def _doubt_absent_classes(self, label: str, found: Numbers, classes: list[str], summary: Summary) -> None:
        """One file often labels the training and the validation set."""
        if len(classes) and classes[-1] != str(len(classes) - 1) and plain(label) != FIRST_WORD_ONLY:
            others = pc.unique(self._sheet.text(label).filter(found == matching.NONE)).to_pylist()
            if absent := sorted(set(others).difference(classes, [""])):
                summary.doubts.append(
                    f"Only rows with no object have the labels {some_of(absent)}, which get no number. If "
                    "this is a part of a dataset, pass --classes-from."
                )

    def _match(self, key: str, keys: pa.Array, source: str, summary: Summary) -> Numbers:
        values = self._sheet.text(key)
        found = matching.match(values, keys, source, self._template)
        is_unused = np.ones(len(keys), bool)
        is_unused[found[found != matching.NONE]] = False
        lost, unused = np.flatnonzero(found == matching.NONE), keys.filter(is_unused)
        examples = some_of(unused.take(pc.bottom_k_unstable(unused, 3)).to_pylist()) if len(unused) else ""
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

    def _labels(
        self, label: str, rows: Numbers, classes: list[str] | None, summary: Summary
    ) -> tuple[Columns, list[str]]:
        """Of those rows: `label`, which is null where it is empty, or `labels`."""
        sheet, owners = self._sheet, np.arange(len(rows))
        is_list = "list" in str(sheet.columns[label].type).partition("<")[0]
        texts = (sheet.columns[label] if is_list else sheet.text(label)).take(rows)
        if is_several := is_list or self._separator is not None:
            lists = texts if is_list else pc.split_pattern(_without_brackets(texts), self._separator)
            owners = np.repeat(owners, pc.list_value_length(lists).fill_null(0).to_numpy())
            try:
                texts = pc.utf8_trim_whitespace(as_text(pc.list_flatten(lists)))
            except pa.ArrowException:
                raise BadIndexError(
                    printable(f"{sheet.name}: '{label}' holds no labels. Give another --label-column.")
                ) from None
            if is_list and _is_one_hot(lists, texts):
                raise BadIndexError(
                    printable(
                        f"{sheet.name}: '{label}' holds vectors of 0 and 1, not lists of classes. Pass "
                        "--label-column none, and give the dataset "
                        f"target={label + '_' * (label in _OURS)!r}."
                    )
                )
        elif plain(label) == FIRST_WORD_ONLY:
            texts = pc.replace_substring_regex(texts, r"(?s)\s.*", "")
        else:
            self._doubt_single_labels(label, texts, rows, summary)
        codes, classes, doubts = numbering.numbered(
            texts, classes, lambda at: sheet.place(rows[owners[at]]), label + "_" * (label in _OURS)
        )
        summary.doubts += doubts
        if not is_several:
            return {"label": codes}, classes
        sets = numbering.as_sets(owners, codes, len(rows))
        if len(bare := rows[sets.value_lengths().to_numpy() == 0]):
            summary.choices.append(
                ("labels", f"{len(bare):,} rows have none, such as {sheet.place(bare[0])}")
            )
        return {"labels": sets}, classes

    def _doubt_single_labels(self, label: str, texts: pa.Array, rows: Numbers, summary: Summary) -> None:
        hints = {r"\|": "|", r"^\[.*\]$": ",", r"^\d+( \d+)+$" if plain(label) != "tags" else " ": " "}
        for pattern, separator in hints.items():
            if (at := pc.index(pc.match_substring_regex(texts, pattern), True).as_py()) >= 0:
                summary.doubts.append(
                    f"'{texts[at]}' ({self._sheet.place(rows[at])}) is taken for one class. If it is "
                    f"several, pass --label-separator '{separator}'."
                )
                return
        if len(texts) >= 20 and pc.count_distinct(texts).as_py() == len(texts):
            summary.doubts.append(
                f"Each row has a class of its own. If '{label}' holds none, pass --label-column none."
            )

    def _without_repeats(
        self, key: str, rows: Numbers, objects: Numbers, ours: Columns, summary: Summary
    ) -> Numbers:
        """The places, among `rows`, of each object's first row."""
        _, firsts, group = np.unique(objects, return_index=True, return_inverse=True)
        repeats = np.flatnonzero(firsts[group] != np.arange(len(rows)))
        if len(repeats):
            earlier, later = firsts[group[repeats]], repeats
            for values in ours.values():
                if (at := _first_difference(values, earlier, later)) is not None:
                    raise BadIndexError(
                        f"{self._sheet.name} gives {self._examples(key, rows[earlier[at : at + 1]])} another "
                        f"label in {self._sheet.place(rows[later[at]])}. Correct such rows, or put an "
                        "image's several labels in one row and pass --label-separator."
                    )
            for name, values in () if ours else self._sheet.columns.items():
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
        return some_of(
            [f"'{value[:150]}' ({self._sheet.place(row)})" for value, row in zip(values, rows, strict=False)]
        )


def _first_difference(values: pa.Array, these: Numbers, those: Numbers) -> int | None:
    pairs = zip(values.take(these), values.take(those), strict=True)
    return next((at for at, (one, other) in enumerate(pairs) if one.as_py() != other.as_py()), None)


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


def _our_columns(found: Columns, classes: list[str], length: int) -> Columns:
    codes = found.get("label", pa.nulls(length, pa.int32()))
    columns = schema.label_columns(pc.if_else(pc.less(codes, 0), pa.scalar(None, codes.type), codes), classes)
    if (sets := found.get("labels")) is not None:
        names = pa.array(classes, pa.large_string()).take(sets.flatten())
        columns |= {"labels": sets, "class_names": pa.LargeListArray.from_arrays(sets.offsets, names)}
    return columns
