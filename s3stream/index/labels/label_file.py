"""`LabelFile`, which joins the rows of a label file to the listed objects."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.building.listing import Columns, take_rows
from s3stream.index.building.summary import IndexBuildSummary, SkipReason, abbreviate_list
from s3stream.index.building.templates import KeyTemplate
from s3stream.index.labels import column_roles
from s3stream.index.labels.formats import read_labels
from s3stream.index.labels.keys import NO_MATCH, match_keys, suggest_template
from s3stream.index.labels.label_column import LabelColumnParser, to_index_columns
from s3stream.index.labels.table import as_text
from s3stream.index.schema import IntArray
from s3stream.store import StoreFactory


class LabelFileOptions(NamedTuple):
    """The arguments of `build_index` that say how to read a label file."""

    key_column: str | int | None = None
    label_column: str | int | None = None
    key_template: str | None = None
    label_separator: str | None = None


class LabelFile:
    """A label file or DataFrame, whose rows give labels and extra columns to the listed objects.

    The constructor reads the file and makes every check that needs no listing, so a bad file fails early.
    """

    def __init__(self, labels: Any, options: LabelFileOptions, stores: StoreFactory) -> None:
        key, label, template, self._separator = options
        if self._separator is not None and not (isinstance(self._separator, str) and self._separator):
            raise UsageError("--label-separator takes the text between a row's labels, such as '|'.")
        self._template = None if template is None else KeyTemplate(template, "--key-template", [])
        self._wants_labels = label is None or str(label).lower() != "none"
        label = label if self._wants_labels else None
        named = {column for column in (key, label) if isinstance(column, str)}
        self._table = table = read_labels(labels, stores, named, self._separator)
        if not len(table.row_numbers):
            raise BadIndexError(f"{table.subject} has no rows. Pass one with a row for each image.")
        self._key = None if key is None else table.find_column(key, "--key-column")
        self._label = None if label is None else table.find_column(label, "--label-column")
        if self._key is not None and self._label is None and self._wants_labels:
            self._label = column_roles.detect_label_column(table, self._key)
        self.column_names = [name for name in table.columns if name not in column_roles.RESERVED_NAMES]

    def attach(
        self, objects: Columns, source: str, classes: list[str] | None, summary: IndexBuildSummary
    ) -> list[str] | None:
        """Keep the `objects` that the label file lists, in its order, and add its columns to them.

        Return the class names, or None if the file has no label column and the folders should be the classes.
        """
        table, keys = self._table, objects["key"]
        key = self._key or column_roles.detect_key_column(table, self._label, keys, self._template)
        label = self._label or (column_roles.detect_label_column(table, key) if self._wants_labels else None)
        if label is None and self._separator:
            columns = table.describe_columns()
            raise UsageError(f"--label-separator needs a label column. {table.subject} has {columns}.")
        matches = self._match_objects(key, keys, source, summary)
        rows = np.flatnonzero(matches != NO_MATCH)
        labels = pa.nulls(len(rows), pa.int32())
        if label is None:
            note, classes = ("classes from the folders", None) if self._wants_labels else ("no labels", [])
        else:
            note = f"labels from '{label}'"
            labels, classes = LabelColumnParser(table, label, self._separator, summary).read(rows, classes)
            if labels.null_count == len(rows):
                raise table.error(f"'{label}' is empty. Pass another --label-column, or --label-column none.")
            if labels.null_count:
                is_empty = np.asarray(labels.is_null())
                summary.skip(SkipReason.EMPTY_LABEL, self._quote(key, rows[is_empty]), labels.null_count)
                rows, labels = rows[~is_empty], labels.drop_null()
        kept = self._drop_duplicates(key, rows, matches[rows], None if label is None else labels, summary)
        rows, labels = rows[kept], labels.take(kept)
        take_rows(objects, matches[rows])
        if classes is not None:
            objects.update(to_index_columns(labels, classes))
        self._copy_columns(objects, rows, key, label, summary)
        summary.notes.append(("labels", f"keys from the column '{key}', {note}"))
        return classes

    def _match_objects(self, key: str, keys: pa.Array, source: str, summary: IndexBuildSummary) -> IntArray:
        """Return each row's position in `keys`, or NO_MATCH. Add unmatched rows and keys to `summary`."""
        values = self._table.text(key)
        matches = match_keys(values, keys, source, self._template)
        is_unmatched = np.ones(len(keys), bool)
        is_unmatched[matches[matches != NO_MATCH]] = False
        extra_rows, extra_keys = np.flatnonzero(matches == NO_MATCH), keys.filter(is_unmatched)
        examples, template = "", None
        if len(extra_keys):
            examples = abbreviate_list(extra_keys.take(pc.bottom_k_unstable(extra_keys, 3)).to_pylist())
            summary.skip(SkipReason.NO_ROW, examples, len(extra_keys))
            template = suggest_template(values.take(extra_rows), extra_keys) if len(extra_rows) else None
        if len(extra_rows) == len(matches):
            advice = "Check SOURCE, --key-column and --key-template"
            if template:
                advice = f"Try --key-template '{template}'"
            message = (
                f"{self._table.subject} names no object. Its column '{key}' has "
                f"{self._quote(key, extra_rows)}, but the keys under {source} are like {examples}. {advice}."
            )
            raise BadIndexError(printable(message))
        if len(extra_rows):
            summary.skip(SkipReason.NO_OBJECT, self._quote(key, extra_rows), len(extra_rows))
        if template:
            summary.warnings.append(f"Rows with no object would find one with --key-template '{template}'.")
        return matches

    def _drop_duplicates(
        self, key: str, rows: IntArray, objects: IntArray, labels: pa.Array | None, summary: IndexBuildSummary
    ) -> IntArray:
        """Return the positions in `rows` to keep: the first for each object. Raise if its labels conflict."""
        table = self._table
        _, firsts, group = np.unique(objects, return_index=True, return_inverse=True)
        duplicates = np.flatnonzero(firsts[group] != np.arange(len(rows)))
        if not len(duplicates):
            return np.sort(firsts)
        originals = firsts[group[duplicates]]
        earlier, later = rows[originals], rows[duplicates]
        if labels is None:
            for name, values in table.columns.items():
                if name != key and (i := _first_difference(values, earlier, later)) is not None:
                    summary.warnings.append(
                        f"{self._quote(key, earlier[i : i + 1])} has another '{name}' in "
                        f"{table.describe_row(later[i])}. Only the first of an image's rows is kept."
                    )
                    break
        elif (i := _first_difference(labels, originals, duplicates)) is not None:
            raise BadIndexError(
                f"{table.subject} gives {self._quote(key, earlier[i : i + 1])} another label in "
                f"{table.describe_row(later[i])}. Fix such rows, or put all of an image's labels in one row "
                "and pass --label-separator."
            )
        summary.skip(SkipReason.DUPLICATE_KEY, self._quote(key, later), len(later))
        return np.sort(firsts)

    def _copy_columns(
        self, objects: Columns, rows: IntArray, key: str, label: str | None, summary: IndexBuildSummary
    ) -> None:
        for column, values in self._table.columns.items():
            if column in column_roles.RESERVED_NAMES and column in (key, label):
                continue
            name, values = column_roles.name_in_index(column), values.take(rows)
            while name in objects:
                name += "_"
            objects[name], non_number = (values, None) if column == key else self._table.infer_type(values)
            if non_number is not None and column != label:
                cell = f"'{values[non_number].as_py()[:100]}' ({self._table.describe_row(rows[non_number])})"
                summary.warnings.append(f"The column '{column}' stays text, because {cell} is not a number.")
            if name != column:
                summary.warnings.append(f"The index has its own '{column}', so yours is target='{name}'.")

    def _quote(self, key: str, rows: IntArray) -> str:
        """Format the `key` column of the first three `rows` for a message, like `'a.jpg' (line 2)`."""
        examples = zip(as_text(self._table.columns[key].take(rows[:3])).to_pylist(), rows, strict=False)
        return abbreviate_list([f"'{text[:150]}' ({self._table.describe_row(i)})" for text, i in examples])


def _first_difference(values: pa.Array, left: IntArray, right: IntArray) -> int | None:
    """Return the first `i` at which `values[left[i]]` differs from `values[right[i]]`, if there is one."""
    pairs = zip(values.take(left), values.take(right), strict=True)
    return next((i for i, (one, other) in enumerate(pairs) if one.as_py() != other.as_py()), None)
