"""The index's columns, and how a table that has been through other tools gets them back."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.store import as_folder

VERSION = 1
UNLABELLED = -1
MAX_CLASSES = 10_000_000

_METADATA_KEY = b"s3stream"
_REPEATED_TEXT = pa.dictionary(pa.int32(), pa.string())
COLUMNS = {
    "source": _REPEATED_TEXT,
    "key": pa.large_string(),
    "size": pa.int64(),
    "etag": pa.large_string(),
    "label": pa.int64(),
    "class_name": _REPEATED_TEXT,
}
_BUILD_AGAIN = "Build it again with `s3stream index`"


class Conformed(NamedTuple):
    table: pa.Table
    """One chunk a column, in the types above, with the version and the classes in its metadata."""
    caveat: str
    """What the user should be told each time it is opened, if anything."""


def with_classes(table: pa.Table, classes: list[str]) -> pa.Table:
    return table.replace_schema_metadata(
        {_METADATA_KEY: json.dumps({"version": VERSION, "classes": classes})}
    )


def stated_classes(schema: pa.Schema, name: str) -> list[str] | None:
    """The class list in the metadata, if there is one. Refuses a version that we do not know."""
    text = (schema.metadata or {}).get(_METADATA_KEY)
    if text is None:
        return None
    try:
        metadata = json.loads(text)
        if metadata["version"] > VERSION:
            raise BadIndexError(
                f"{name} has format version {metadata['version']}, and this s3stream reads up to version "
                f"{VERSION}. Upgrade s3stream, or build the index again."
            )
        classes = metadata["classes"]
        if not isinstance(classes, list) or not all(isinstance(each, str) for each in classes):
            raise TypeError
    except (ValueError, KeyError, TypeError):
        raise BadIndexError(f"{name} is damaged: its metadata is unreadable. {_BUILD_AGAIN}.") from None
    return classes


def conform(table: pa.Table, name: str) -> Conformed:
    """Check `table` and restore its types. `name` is how messages call it."""
    stated = stated_classes(table.schema, name)
    for column in COLUMNS:
        if (count := table.column_names.count(column)) != 1:
            raise BadIndexError(
                f"{name} is not an s3stream index: it has {count or 'no'} column{'s' * (count > 1)} named "
                f"'{column}'. An index has {', '.join(COLUMNS)}; this has "
                f"{printable(', '.join(table.column_names[:30]))}. Restore it, or run `s3stream index`."
            )
    for column, kind in COLUMNS.items():
        table = table.set_column(table.column_names.index(column), column, _cast(table, column, kind, name))
    table = table.combine_chunks()
    _refuse_rows(pc.equal(table["key"], ""), "an empty key", name)
    _refuse_rows(pc.less(table["size"], 0), "a negative size", name)
    _refuse_rows(pc.less(table["label"], UNLABELLED), "a label below -1", name)
    _refuse_rows(pc.greater_equal(table["label"], MAX_CLASSES), f"a label of {MAX_CLASSES:,} or more", name)
    try:
        table = _compacted(_compacted(table, "class_name"), "source", as_folder)
    except UsageError as error:
        raise BadIndexError(f"{name}: in the column 'source', {error}") from None
    classes, caveat = _classes(table, stated, name)
    return Conformed(with_classes(table, classes), caveat)


def _cast(table: pa.Table, column: str, kind: pa.DataType, name: str) -> pa.Array:
    values = table[column]
    try:
        if kind != _REPEATED_TEXT:
            values = values.cast(kind)
        elif values.type != kind:
            values = values.cast(pa.string()).dictionary_encode()
    except pa.ArrowException as error:
        wanted = "whole numbers" if kind == pa.int64() else "text"
        raise BadIndexError(
            f"{name}: the column '{column}' must hold {wanted} ({printable(str(error))}). Correct it."
        ) from None
    if column == "key" and not _is_text(table[column].type) and len(values):
        # A key read as a number has lost its leading zeros.
        raise BadIndexError(f"{name}: the column 'key' holds {table[column].type}. Keep it as text.")
    if column == "etag":
        values = values.fill_null("")
    elif column != "class_name" and values.null_count:
        _refuse_rows(values.is_null(), f"no {column}", name)
    return values.combine_chunks()


def _is_text(kind: pa.DataType) -> bool:
    return any(word in str(kind) for word in ("string", "binary"))


def _refuse_rows(wrong: pa.ChunkedArray, what: str, name: str) -> None:
    if pc.any(wrong).as_py():
        raise BadIndexError(
            f"{name}: row {pc.index(wrong, True).as_py()} has {what}. Correct or drop that row."
        )


def _compacted(table: pa.Table, column: str, tidy: Callable[[str], str] = str) -> pa.Table:
    """Its dictionary has each value in use once, in the rows' order, so that equal rows give equal tables."""
    values = table[column].combine_chunks()
    used = pc.unique(values.indices).drop_null()
    texts = [None if text is None else tidy(text) for text in values.dictionary.take(used).to_pylist()]
    distinct = pa.array(texts, pa.string()).dictionary_encode()
    codes = distinct.indices.take(pc.index_in(values.indices, used))
    compact = pa.DictionaryArray.from_arrays(codes, distinct.dictionary)
    return table.set_column(table.column_names.index(column), column, compact)


def _classes(table: pa.Table, stated: list[str] | None, name: str) -> tuple[list[str], str]:
    """The rows decide. The metadata only adds the classes that have no row."""
    pairs = table.select(["label", "class_name"]).group_by(["label", "class_name"], use_threads=False)
    named: dict[int, str] = {}
    labels: dict[str, int] = {}
    highest = UNLABELLED
    for label, class_name in zip(*pairs.aggregate([]).to_pydict().values(), strict=True):
        highest = max(highest, label)
        if label == UNLABELLED or class_name is None:
            continue
        if named.setdefault(label, class_name) != class_name:
            clash = f"label {label} is both '{named[label]}' and '{class_name}'"
        elif labels.setdefault(class_name, label) != label:
            clash = f"the class '{class_name}' has both label {labels[class_name]} and label {label}"
        else:
            continue
        raise BadIndexError(
            f"{name}: {printable(clash)}. Change `label` and `class_name` together, "
            "and build indexes that are to be joined with --classes-from."
        )
    if stated is not None and highest < len(stated) and all(stated[i] == each for i, each in named.items()):
        return stated, ""
    if highest == UNLABELLED:
        return [], ""
    classes = [named[i] if i in named else _placeholder(i, labels) for i in range(highest + 1)]
    absent = len(classes) - len(named)
    return classes, (
        f"{'has no class list' if stated is None else 'has a class list that its rows contradict'}, so its "
        f"{len(classes)} classes were read from the rows"
        + (f" ({absent} with no row got a placeholder name)" if absent else "")
        + ". Labels are unchanged, but trailing classes may be missing. "
        "To accept this list, open the index and `save` it."
    )


def _placeholder(label: int, taken: dict[str, int]) -> str:
    name = f"class_{label}"
    while name in taken:
        name += "_"
    return name
