"""`LabelFile`, which joins the rows of a label file to the listed objects."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.schema import RESERVED_NAMES, IntArray
from s3stream.indexing.folders import label_by_folder
from s3stream.indexing.labels import column_roles
from s3stream.indexing.labels.formats import LabelFileOptions, read_labels
from s3stream.indexing.labels.label_column import LabelColumn, to_index_columns
from s3stream.indexing.labels.several_files import find_label_files, join_tables
from s3stream.indexing.labels.table import LabelTable, as_text
from s3stream.indexing.listing import Columns, take_rows
from s3stream.indexing.paths import NO_MATCH, ImagePaths, paths_with_class_folders
from s3stream.indexing.summary import SkipReason, Summary, abbreviate_list
from s3stream.indexing.templates import KeyTemplate
from s3stream.indexing.user_files import home_of
from s3stream.store import StoreFactory


class RowsByImage:
    """Groups rows by the object that they name. The groups are in the order of their first rows."""

    def __init__(self, objects: IntArray) -> None:
        _, firsts, group = np.unique(objects, return_index=True, return_inverse=True)
        self._first_of_row = firsts[group]
        self.firsts: IntArray = np.sort(firsts)
        self.repeats: IntArray = np.flatnonzero(self._first_of_row != np.arange(len(objects)))

    def group_of_row(self) -> IntArray:
        return np.searchsorted(self.firsts, self._first_of_row)

    def first_difference(self, values: pa.Array) -> tuple[int, int] | None:
        """Return the first two rows of one image that differ in `values`, if there are any."""
        if not len(self.repeats):
            return None
        if pa.types.is_floating(values.type):  # NaN would differ from itself.
            values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
        originals = self._first_of_row[self.repeats]
        left, right = values.take(originals), values.take(self.repeats)
        if left.equals(right):
            return None
        i = next(i for i in range(len(left)) if not left[i : i + 1].equals(right[i : i + 1]))
        return int(originals[i]), int(self.repeats[i])

    def as_lists(self, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """Turn each column into a list for each image. The lists of one image are equally long.

        A row that is empty in all of `columns` adds nothing, so an image with no box gets empty lists.
        """
        rows = np.flatnonzero(np.logical_or.reduce(list(map(_is_filled, columns.values()))))
        groups = self.group_of_row()[rows]
        order = np.argsort(groups, kind="stable")
        offsets = np.searchsorted(groups[order], np.arange(len(self.firsts) + 1))
        return {
            name: pa.LargeListArray.from_arrays(offsets, v.take(rows[order])) for name, v in columns.items()
        }


def _is_filled(values: pa.Array) -> "np.typing.NDArray[np.bool_]":
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return np.asarray(pc.not_equal(values, "").fill_null(False))
    return ~np.asarray(values.is_null(nan_is_null=True))


def _without_comments(table: LabelTable) -> LabelTable:
    """Return the rows that are surely not comments, or all of them if there are none."""
    is_marked = table.starts_with("#")
    return table.take(np.flatnonzero(~is_marked)) if 0 < is_marked.sum() < len(is_marked) else table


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
        self._named = key, label if self._wants_labels else None
        files = find_label_files(labels, stores)
        self.locations = [file for file in files if isinstance(file, str)]
        self._homes = [home_of(file, stores) for file in self.locations]
        self._files = [read_labels(file, stores, options) for file in files]
        self.column_names: list[str] | None = None  # Some files' columns are known only after the listing.
        tables = [file for file in self._files if isinstance(file, LabelTable)]
        if len(tables) == len(files):
            self._load(tables)

    def attach(
        self,
        objects: Columns,
        images: ImagePaths,
        classes: list[str] | None,
        summary: Summary,
        class_depth: int | None = None,
    ) -> list[str] | None:
        """Keep the `objects` that the label file lists, in its order, and add its columns to them.

        Return the class names, or None if the folders of the objects should be the classes.
        """
        count = partial(images.count, template=self._template)
        if self._files:
            self._load([file if isinstance(file, LabelTable) else file(count) for file in self._files])
        key = self._key or column_roles.detect_key_column(_without_comments(self._table), self._label, count)
        matches = images.match(self._table.text(key), self._homes_of_rows(), self._template)
        matches = self._drop_comments(key, matches, images, summary)
        self._count_unmatched(key, matches, images, summary)
        table = self._table
        label = self._label or (column_roles.detect_label_column(table, key) if self._wants_labels else None)
        if label is None and self._separator:
            columns = table.describe_columns()
            raise UsageError(f"--label-separator needs a label column. {table.subject} has {columns}.")
        if label is not None and class_depth is not None:
            raise UsageError(
                "The label file gives the classes. Drop --class-depth, or add --label-column none."
            )
        rows, labels = np.flatnonzero(matches != NO_MATCH), None
        if label is not None:
            rows, labels, classes = self._read_labels(key, label, rows, classes, summary)
        groups = RowsByImage(matches[rows])
        take_rows(objects, matches[rows[groups.firsts]])
        if labels is not None and classes is not None:
            self._refuse_other_labels(key, rows, groups, labels)
            objects.update(to_index_columns(labels.take(groups.firsts), classes))
            note = f"labels from '{label}'"
        elif self._wants_labels or class_depth:
            paths = table.text(key).take(rows[groups.firsts])
            classes = self._label_by_own_folders(objects, paths, classes, summary, class_depth)
            note = (
                "classes from the folders" if classes is None else "classes from the folders in that column"
            )
        else:
            objects.update(to_index_columns(pa.nulls(len(groups.firsts), pa.int32()), []))
            note, classes = "no labels", []
        summary.notes.append(("labels", f"keys from the column '{key}', {note}"))
        self._copy_columns(objects, rows, groups, key, label, summary)
        return classes

    def _load(self, tables: list[LabelTable]) -> None:
        """Join the files' tables, and find the columns that the user named."""
        self._has_homes, self._files = len(self._homes) == len(tables), []
        self._table = table = join_tables(tables)
        if not len(table.row_numbers):
            raise BadIndexError(f"{table.subject} has no rows. Pass one with a row for each image.")
        key, label = self._named
        self._key = None if key is None else table.find_column(key, "--key-column")
        self._label = None if label is None else table.find_column(label, "--label-column")
        if self._key is not None and self._label is None and self._wants_labels:
            self._label = column_roles.detect_label_column(_without_comments(table), self._key)
        self.column_names = [name for name in table.columns if name not in RESERVED_NAMES]

    def _homes_of_rows(self) -> pa.Array | None:
        """Return the folder of each row's file, or None if some rows come from a DataFrame."""
        table = self._table
        files = np.zeros(len(table.row_numbers), np.int32) if table.file_of_row is None else table.file_of_row
        return pa.DictionaryArray.from_arrays(files, self._homes) if self._has_homes else None

    def _drop_comments(self, key: str, matches: IntArray, images: ImagePaths, summary: Summary) -> IntArray:
        """Drop the rows that start with #, unless that is a part of a name. Return the others' `matches`."""
        table = self._table
        is_marked = table.starts_with("#")
        if not is_marked.any():
            return matches
        is_comment = is_marked & (matches == NO_MATCH)
        if not is_marked.all():
            is_in_key = np.asarray(pc.match_substring(images.keys.take(matches.clip(0)), "#"))
            is_doubtful = is_marked & ~is_comment & ~is_in_key
            # A row that was commented out starts like the others, after its `# `. `# 1 grade` does not.
            name, first_cells = next(iter(table.columns.items()))
            bare = pc.utf8_ltrim(first_cells, "# ")
            is_usual = pc.or_(pc.is_in(bare, first_cells.filter(~is_marked)), pc.utf8_is_digit(bare))
            is_comment |= is_doubtful & table.starts_with("# ") & (np.asarray(is_usual) | (name == key))
            if len(doubtful := np.flatnonzero(is_doubtful & ~is_comment)):
                summary.warnings.append(
                    f"A row that starts with # ({table.describe_row(doubtful[0])}) names an image, and is "
                    "kept. If it is a comment, remove it."
                )
        if is_comment.all() or not is_comment.any():
            return matches
        first = table.describe_row(int(is_comment.argmax()))
        summary.notes.append(("labels", f"comments are skipped, such as {first}"))
        self._table = table.take(np.flatnonzero(~is_comment))
        return np.asarray(matches[~is_comment])

    def _read_labels(
        self, key: str, label: str, rows: IntArray, classes: list[str] | None, summary: Summary
    ) -> tuple[IntArray, pa.Array, list[str]]:
        """Return `(the rows that have a label, their class numbers, the class names)`."""
        table = self._table
        if classes is None and label == table.label:
            classes = table.classes
        labels, classes = LabelColumn(
            table, key, label, self._separator, summary, self._named[1] is not None
        ).read(rows, classes)
        if labels.null_count == len(rows):
            advice = "Pass another --label-column, or --label-column none."
            raise table.error(f"'{label}' is empty for these images. {advice}")
        is_empty = np.asarray(labels.is_null())
        if labels.null_count:
            summary.skip(SkipReason.EMPTY_LABEL, self._quote(key, rows[is_empty]), labels.null_count)
        return rows[~is_empty], labels.drop_null(), classes

    def _label_by_own_folders(
        self,
        objects: Columns,
        paths: pa.Array,
        classes: list[str] | None,
        summary: Summary,
        class_depth: int | None,
    ) -> list[str] | None:
        """Take the classes from the folders in the label file's `paths`, if a template has hidden them.

        Return None, and leave `objects` as they are, if their own folders should be the classes.
        """
        if not self._template or class_depth == 0:
            return None
        if (paths := paths_with_class_folders(paths, objects["key"], class_depth or 1)) is None:
            return None
        columns = {"key": paths}
        classes = label_by_folder(columns, set(), classes, summary, sort=False, class_depth=class_depth)
        objects.update(columns | {"key": objects["key"]})
        return classes

    def _count_unmatched(self, key: str, matches: IntArray, images: ImagePaths, summary: Summary) -> None:
        """Add the rows with no image, and the images with no row, to `summary`. Raise if no row has one."""
        keys, source = images.keys, images.source
        is_unmatched = np.ones(len(keys), bool)
        is_unmatched[matches[matches != NO_MATCH]] = False
        extra_rows, extra_keys = np.flatnonzero(matches == NO_MATCH), keys.filter(is_unmatched)
        examples, template = "", None
        if len(extra_keys):
            examples = abbreviate_list(extra_keys.take(pc.bottom_k_unstable(extra_keys, 3)).to_pylist())
            summary.skip(SkipReason.NO_ROW, examples, len(extra_keys))
            template = images.suggest_template(self._table.text(key), matches) if len(extra_rows) else None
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

    def _refuse_other_labels(self, key: str, rows: IntArray, groups: RowsByImage, labels: pa.Array) -> None:
        if difference := groups.first_difference(labels):
            earlier, later = rows[list(difference)]
            raise BadIndexError(
                f"{self._table.subject} gives {self._quote(key, np.array([earlier]))} another label in "
                f"{self._table.describe_row(later)}. Fix such rows, or put all of an image's labels in one "
                "row and pass --label-separator. If they are captions or boxes, pass --label-column none, "
                "which keeps them as lists. For detection, pass a COCO file with --boxes, not --labels."
            )

    def _copy_columns(
        self,
        objects: Columns,
        rows: IntArray,
        groups: RowsByImage,
        key: str,
        label: str | None,
        summary: Summary,
    ) -> None:
        """Add the table's columns to `objects`. One in which an image's rows differ becomes lists."""
        table, varying = self._table, {}
        for column, values in table.columns.items():
            if column in RESERVED_NAMES and column in (key, label):
                continue
            name, values = column_roles.name_in_index(column), values.take(rows)
            while name in objects:
                name += "_"
            typed, non_number = (values, None) if column == key else table.infer_type(values)
            objects[name] = typed.take(groups.firsts) if len(groups.repeats) else typed
            may_vary = column not in (key, label) and not column_roles.is_row_number(table, column)
            if may_vary and groups.first_difference(typed):
                varying[name] = typed
            if non_number is not None and column != label:
                cell = f"'{values[non_number].as_py()[:100]}' ({table.describe_row(rows[non_number])})"
                summary.warnings.append(f"The column '{column}' stays text, because {cell} is not a number.")
            if name != column:
                summary.warnings.append(f"The index has its own '{column}', so yours is target='{name}'.")
        repeats = self._quote(key, rows[groups.repeats])
        if varying:
            objects.update(groups.as_lists(varying))
            result = f"these columns hold a list for each image: {abbreviate_list(list(varying))}"
            if 10 * len(groups.repeats) < len(rows):  # So few repeats may be a mistake.
                summary.warnings.append(f"A few rows repeat an earlier key, such as {repeats}, so {result}.")
            else:
                summary.notes.append(("labels", f"images have several rows, so {result}"))
        elif len(groups.repeats):
            summary.skip(SkipReason.DUPLICATE_KEY, repeats, len(groups.repeats))

    def _quote(self, key: str, rows: IntArray) -> str:
        """Format the `key` column of the first three `rows` for a message, like `'a.jpg' (line 2)`."""
        examples = zip(as_text(self._table.columns[key].take(rows[:3])).to_pylist(), rows, strict=False)
        return abbreviate_list([f"'{text[:150]}' ({self._table.describe_row(i)})" for text, i in examples])
