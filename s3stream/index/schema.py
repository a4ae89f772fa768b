"""The index's columns, and how a table that has been through other tools gets them back."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.store import as_folder

VERSION = 1
UNLABELLED = -1
MAX_CLASSES = 10_000_000
MAX_ROWS = 200_000_000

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
SEVERAL_LABELS = {"labels": pa.large_list(pa.int64()), "class_names": pa.large_list(pa.large_string())}
COPY_OF = "copy_of"
"""The source that was indexed, where `source` is a copy of it."""
_OF_AN_OBJECT = ("source", "key", "size", "etag")
_BUILD_AGAIN = "Build it again with `s3stream index`"


class Conformed(NamedTuple):
    table: pa.Table
    """One chunk a column, in the types above, with the version and the classes in its metadata."""
    caveat: str
    """What the user should be told each time it is opened, if anything."""


def column_of(pair: str, column: str) -> str:
    return f"{pair}_{column}" if pair else column


def columns_of(pair: str) -> list[str]:
    return [column_of(pair, column) for column in _OF_AN_OBJECT]


def pairs_in(columns: list[str]) -> list[str]:
    names = [column.removesuffix("_etag") for column in columns if column.endswith("_etag")]
    return [name for name in names if name and set(columns_of(name)) <= set(columns)]


def is_list(kind: pa.DataType) -> bool:
    """Of any of Arrow's list types."""
    return "list" in str(kind).partition("<")[0]


def owners(lists: pa.Array) -> NDArray[np.int64]:
    """The row of each value of `lists.flatten()`."""
    return np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())


def has_several_labels(schema: pa.Schema) -> bool:
    return all(
        schema.names.count(name) == 1 and "list" in str(schema.field(name).type) for name in SEVERAL_LABELS
    )


def our_columns(columns: list[str]) -> dict[str, tuple[str, pa.DataType]]:
    """Those among them that hold an object or its label, each with its role and its type."""
    types = {**COLUMNS, COPY_OF: _REPEATED_TEXT}
    roles = {role: role for role in types}
    roles |= {column_of(pair, role): role for pair in pairs_in(columns) for role in (*_OF_AN_OBJECT, COPY_OF)}
    return {column: (role, types[role]) for column, role in roles.items() if column in columns}


def repeated_columns(columns: list[str]) -> list[str]:
    return [column for column, (_, kind) in our_columns(columns).items() if kind == _REPEATED_TEXT]


def repeated(text: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def label_columns(codes: pa.Array, classes: list[str]) -> dict[str, pa.Array]:
    """`codes` are null where there is no label."""
    return {
        "label": codes.cast(pa.int64()).fill_null(UNLABELLED),
        "class_name": pa.DictionaryArray.from_arrays(codes, pa.array(classes, pa.string())),
    }


def whole(column: pa.ChunkedArray) -> pa.Array:
    # `combine_chunks` would copy a single chunk too, out of the shared map.
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_table(frame: Any) -> pa.Table:
    """Of pandas, Polars or DuckDB."""
    if (
        not isinstance(frame, pa.Table)
        and not hasattr(frame, "__arrow_c_stream__")
        and not hasattr(frame, "iloc")
    ):
        raise UsageError(f"Expected a pyarrow Table or a DataFrame, not a {type(frame).__name__}.")
    try:
        if hasattr(frame, "iloc"):  # pandas' row labels are data only where they have a name.
            frame = pa.Table.from_pandas(
                frame.reset_index(drop=not any(frame.index.names)), preserve_index=False
            )
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UsageError(
            f"The DataFrame is no table of typed columns: {printable(str(error)[:300])}."
        ) from None
    for number, field in enumerate(table.schema):
        if "string_view" in str(field.type):  # Polars' text, from which Arrow cannot take rows.
            table = table.set_column(number, field.name, table[number].cast(_without_views(field.type)))
    return table


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), pa.string())
    if pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_views(field.type)) for field in kind])
    return pa.large_string() if kind == pa.string_view() else kind


def check_length(rows: int, name: str) -> None:
    if rows > MAX_ROWS:
        raise BadIndexError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit. Divide it.")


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
    check_length(len(table), name)
    table, ours = as_table(table), our_columns(table.column_names)
    if twice := [column for column in ours if table.column_names.count(column) > 1]:
        raise BadIndexError(f"{name} has several columns named '{printable(twice[0])}'. Drop all but one.")
    if has_several_labels(table.schema):
        ours |= {column: (column, kind) for column, kind in SEVERAL_LABELS.items()}
    for column, (role, kind) in ours.items():
        table = table.set_column(
            table.column_names.index(column), column, _cast(table, column, role, kind, name)
        )
        if role == "key":
            _refuse_rows(pc.equal(table[column], ""), f"an empty {column}", name)
        elif role == "size":
            _refuse_rows(pc.less(table[column], 0), f"a negative {column}", name)
        elif kind == _REPEATED_TEXT:
            try:
                table = _compacted(table, column, str if role == "class_name" else as_folder)
            except UsageError as error:
                raise BadIndexError(f"{name}: in the column '{printable(column)}', {error}") from None
    table = table.combine_chunks()
    _refuse_rows(pc.less(table["label"], UNLABELLED), "a label below -1", name)
    _refuse_rows(pc.greater_equal(table["label"], MAX_CLASSES), f"a label of {MAX_CLASSES:,} or more", name)
    classes, caveat = _classes(table, stated, name)
    return Conformed(with_classes(table, classes), caveat)


def _cast(table: pa.Table, column: str, role: str, kind: pa.DataType, name: str) -> pa.Array:
    values = table[column]
    try:
        if kind != _REPEATED_TEXT:
            values = values.cast(kind)
        elif values.type != kind:
            values = values.cast(pa.string()).dictionary_encode()
    except pa.ArrowException as error:
        wanted = "whole numbers" if role in ("size", "label", "labels") else "text"
        raise BadIndexError(
            f"{name}: the column '{column}' must hold {wanted} ({printable(str(error))}). Correct it."
        ) from None
    if role == "key" and not _is_text(table[column].type) and len(values):
        # A key read as a number has lost its leading zeros.
        raise BadIndexError(f"{name}: the column '{column}' holds {table[column].type}. Keep it as text.")
    if role == "etag":
        values = values.fill_null("")
    elif role in (*_OF_AN_OBJECT, "label") and values.null_count:
        _refuse_rows(values.is_null(), f"no {column}", name)
    return whole(values)


def _is_text(kind: pa.DataType) -> bool:
    return any(word in str(kind) for word in ("string", "binary"))


def _refuse_rows(wrong: pa.ChunkedArray, what: str, name: str) -> None:
    if pc.any(wrong).as_py():
        raise BadIndexError(
            f"{name}: row {pc.index(wrong, True).as_py()} has {what}. Correct or drop that row."
        )


def _compacted(table: pa.Table, column: str, tidy: Callable[[str], str]) -> pa.Table:
    """Its dictionary has each value in use once, in the rows' order, so that equal rows give equal tables."""
    values = whole(table[column])
    used = pc.unique(values.indices).drop_null()
    texts = [None if text is None else tidy(text) for text in values.dictionary.take(used).to_pylist()]
    distinct = pa.array(texts, pa.string()).dictionary_encode()
    codes = distinct.indices.take(pc.index_in(values.indices, used))
    compact = pa.DictionaryArray.from_arrays(codes, distinct.dictionary)
    return table.set_column(table.column_names.index(column), column, compact)


def _classes(table: pa.Table, stated: list[str] | None, name: str) -> tuple[list[str], str]:
    """The rows decide. The metadata only adds the classes that have no row."""
    pairs = _labels_with_names(table, name).group_by(["label", "class_name"], use_threads=False)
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


def _labels_with_names(table: pa.Table, name: str) -> pa.Table:
    if not has_several_labels(table.schema):
        return table.select(["label", "class_name"])
    labels, names = (whole(table[column]) for column in SEVERAL_LABELS)
    lengths = [each.value_lengths().fill_null(0) for each in (labels, names)]
    _refuse_rows(pc.not_equal(*lengths), "not as many `labels` as `class_names`", name)
    flat = labels.flatten()
    if len(flat) and (flat.null_count or not 0 <= pc.min(flat).as_py() <= pc.max(flat).as_py() < MAX_CLASSES):
        raise BadIndexError(
            f"{name}: `labels` must hold numbers from 0 to below {MAX_CLASSES:,}. Correct it."
        )
    return pa.table({"label": flat, "class_name": names.flatten()})


def _placeholder(label: int, taken: dict[str, int]) -> str:
    name = f"class_{label}"
    while name in taken:
        name += "_"
    return name
