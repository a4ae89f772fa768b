"""From a listing to an index with ImageFolder's classes and order."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, S3StreamWarning, UsageError, printable
from s3stream.index import files, schema
from s3stream.index.index import Index
from s3stream.index.selection import IMAGE_EXTENSIONS, Globs, Reason, Selection
from s3stream.stats import Ledger
from s3stream.store import Listed, S3Options, S3Store, as_folder

Location = str | os.PathLike[str]

_LISTED = pa.schema({name: schema.COLUMNS[name] for name in ("key", "size", "etag")})


@dataclass
class Summary:
    """What a listing held besides the rows."""

    listed: int = 0
    left_out: dict[Reason, tuple[int, str]] = field(default_factory=dict)
    """How many, and the first of them."""
    empty_classes: list[str] = field(default_factory=list)
    unmatched_globs: list[str] = field(default_factory=list)

    def leave_out(self, reason: Reason, key: str, count: int = 1) -> None:
        before, example = self.left_out.get(reason, (0, key))
        self.left_out[reason] = (before + count, example)

    def glob_advice(self) -> str:
        return (
            f"No key matches {some_of(self.unmatched_globs)}. "
            "A glob must match the whole key below the prefix, as 'cat/*' does."
        )

    def explain(self, reasons: Iterable[Reason] = Reason) -> list[str]:
        counted = [(reason, *self.left_out[reason]) for reason in reasons if reason in self.left_out]
        return [
            f"{count:,} {reason.value}" + (f", such as {printable(example)}" if example else "")
            for reason, count, example in counted
        ]


def build_index(
    source: str,
    output: Location | None = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    classes_from: Index | Location | None = None,
    s3: S3Options | None = None,
) -> Index:
    """List `source` (`s3://bucket/prefix`), and write the index to `output` if one is given.

    `include` and `exclude` are globs over the keys below the source. `classes_from` takes the classes of
    another index, so that a split which lacks a class keeps the same labels.
    """
    index, summary = index_source(source, output, Selection(include, exclude), classes_from, s3)
    # Only what a local ImageFolder would have treated otherwise.
    surprises = [f"left out {line}" for line in summary.explain([Reason.EMPTY, Reason.ARCHIVED])]
    if summary.empty_classes:
        surprises.append(f"kept the labels of folders with no image: {some_of(summary.empty_classes)}")
    if surprises:
        warnings.warn(f"Indexing {printable(source)} {'; '.join(surprises)}.", S3StreamWarning, stacklevel=2)
    return index


def index_source(
    source: str,
    output: Location | None,
    selection: Selection,
    classes_from: Index | Location | None,
    s3: S3Options | None,
    on_page: Callable[[Summary], None] = lambda _: None,
) -> tuple[Index, Summary]:
    """`build_index`, with the progress and the summary that the command line shows."""
    source = as_folder(str(source))
    if output is not None:
        files.check_writable(files.local_path(output))
    classes = None if classes_from is None else _classes_of(classes_from)
    summary = Summary()
    store = S3Store(source, s3, Ledger())
    try:
        table, folders = _gather(store.pages(), selection, summary, on_page)
    finally:
        store.close()
    summary.unmatched_globs = list(selection.unmatched)
    if not table.num_rows:
        raise BadIndexError(_why_empty(source, summary))
    index = Index.from_table(_label(table, source, folders, classes, summary))
    if output is not None:
        index.save(output)
    return index, summary


def some_of(names: list[str]) -> str:
    return printable(", ".join(names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _classes_of(other: Index | Location) -> list[str]:
    if classes := (other if isinstance(other, Index) else Index.open(other)).classes:
        return classes
    raise UsageError("The index in --classes-from has no classes. Give the index of the training set.")


def _gather(
    pages: Iterable[list[Listed]], selection: Selection, summary: Summary, on_page: Callable[[Summary], None]
) -> tuple[pa.Table, set[str]]:
    """The chosen objects, and the first-level folders that ImageFolder would see in a copy."""
    batches, folders = [], set()
    for page in pages:
        kept = []
        for listed in page:
            reason = selection.reason_against(listed)
            if reason is None:
                kept.append(listed)
            else:
                summary.leave_out(reason, listed.key)
            folder, slash, _ = listed.key.partition("/")
            if folder and slash and reason not in (Reason.EXCLUDED, Reason.NOT_INCLUDED):
                folders.add(folder)
        if kept:
            batches.append(pa.record_batch(list(zip(*kept, strict=True))[:3], schema=_LISTED))
        summary.listed += len(page)
        on_page(summary)
    return pa.Table.from_batches(batches, _LISTED), folders


def _label(
    table: pa.Table, source: str, folders: set[str], classes: list[str] | None, summary: Summary
) -> pa.Table:
    in_folder = pc.greater(pc.find_substring(table["key"], "/"), 0)
    if pc.any(in_folder).as_py():
        if len(at_root := table["key"].filter(pc.invert(in_folder))):
            summary.leave_out(Reason.AT_ROOT, at_root[0].as_py(), len(at_root))
            table = table.filter(in_folder)
        first = pc.list_element(pc.split_pattern(table["key"], "/", max_splits=1), 0)
        filled = set(pc.unique(first).to_pylist())
        if classes is None:
            classes, summary.empty_classes = sorted(folders), sorted(folders - filled)
        elif unknown := sorted(filled.difference(classes)):
            raise BadIndexError(
                f"{printable(source)} has classes that --classes-from's index lacks: {some_of(unknown)}. "
                "Leave them out with --exclude 'NAME/*', or use an index that has them all."
            )
        codes = pc.index_in(first, pa.array(classes, first.type)).combine_chunks()
        # S3 lists cat-big/ before cat/, and c/a/b.jpg before c/z.jpg. ImageFolder has both the other way.
        directory = pc.list_element(pc.split_pattern(table["key"], "/", max_splits=1, reverse=True), 0)
        by = pa.table({"class": first, "directory": directory, "key": table["key"]})
        order = pc.sort_indices(by, [(name, "ascending") for name in by.column_names])
        codes = codes.take(order)
    elif classes is not None:
        raise BadIndexError(
            f"{printable(source)} has no class folders to label. Index it without --classes-from."
        )
    else:
        classes, order, codes = [], pc.sort_indices(table["key"]), pa.nulls(len(table), pa.int32())
    table = table.take(order)
    columns = {
        "source": pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [source]),
        **{name: table[name] for name in table.column_names},
        "label": codes.fill_null(schema.UNLABELLED),
        "class_name": pa.DictionaryArray.from_arrays(codes, pa.array(classes, pa.string())),
    }
    return schema.with_classes(pa.table(columns), classes)


def _why_empty(source: str, summary: Summary) -> str:
    if not summary.listed:
        return (
            f"There are no objects under {printable(source)}. Check the prefix: it names a folder, "
            "takes no wildcard, and letter case matters."
        )
    advice = f"Images end in {', '.join(IMAGE_EXTENSIONS)}; take other files with, say, --include '*.npy'."
    return (
        f"There are no images under {printable(source)}. Left out: {'; '.join(summary.explain())}. "
        f"{summary.glob_advice() if summary.unmatched_globs else advice}"
    )
