"""The index's columns, their Arrow types, and its metadata. docs/index-format.md describes them."""

import json
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index.class_names import NumberedClasses

IntArray = NDArray[np.int64]

VERSION = 2  # This is the newest format. An index with no archive member is written as version 1.
UNLABELLED = -1
MAX_CLASSES = 10_000_000
MAX_ROWS = 200_000_000

DICTIONARY_TEXT = pa.dictionary(pa.int32(), pa.string())
COLUMNS = {
    "source": DICTIONARY_TEXT,
    "key": pa.large_string(),
    "size": pa.int64(),
    "etag": pa.large_string(),
    "label": pa.int64(),
    "class_name": DICTIONARY_TEXT,
}
MULTI_LABEL_COLUMNS = {"labels": pa.large_list(pa.int64()), "class_names": pa.large_list(pa.large_string())}
OBJECT_COLUMNS = ("source", "key", "size", "etag")  # Each pair has these too, as `mask_key` and so on.
MEMBER_COLUMNS = {  # These say where in its archive a member lies. They are null for a loose object.
    "archive": DICTIONARY_TEXT,
    "archive_size": pa.int64(),
    "offset": pa.int64(),
    "length": pa.int64(),
    "packing": DICTIONARY_TEXT,
    "crc32": pa.int64(),
    "parquet_row": pa.int64(),
}
PLAIN, ZIP, ROW_GROUP = "plain", "zip", "row_group"  # The values of `packing`.
COPY_OF = "copy_of"  # This column holds the source that was indexed, if `source` is a copy of it.
CHECKSUM = "member_checksum"  # This column is optional, and only a copy is tested against it.
RESERVED_NAMES = {*COLUMNS, *MULTI_LABEL_COLUMNS, COPY_OF, "row"}
_METADATA_KEY = b"s3stream"


def pair_column(pair: str, column: str) -> str:
    """Return the name of a paired file's column, such as `mask_key`, or `column` itself if `pair` is ""."""
    return f"{pair}_{column}" if pair else column


def pair_columns(pair: str) -> list[str]:
    return [pair_column(pair, column) for column in OBJECT_COLUMNS]


def pair_names(columns: list[str]) -> list[str]:
    """Return each pair name, such as `mask`, that has source, key, size and ETag columns in `columns`."""
    names = [column.removesuffix("_etag") for column in columns if column.endswith("_etag")]
    return [name for name in names if name and set(pair_columns(name)) <= set(columns)]


def skip_column(target: str) -> str:
    """Return the name of the column that marks the rows which a dataset with this target leaves out."""
    return f"skip_for_{target}"


def free_name(name: str, taken: Collection[str]) -> str:
    """Add underscores to the name of a user's column or pair, until neither `taken` nor the index has it."""
    while name in RESERVED_NAMES or any(column in taken for column in (name, *pair_columns(name))):
        name += "_"
    return name


def is_score_column(name: str, dtype: pa.DataType) -> bool:
    """Return whether a column is a user's `label` of numbers that are no classes.

    In an index with no classes, `target="label"` gives that column, and not -1.
    """
    is_number = pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype)
    return name == "label_" and bool(is_number)


def member_columns(pair: str = "") -> list[str]:
    return [pair_column(pair, column) for column in MEMBER_COLUMNS]


def has_members(columns: list[str], pair: str = "") -> bool:
    """Return whether the images, or the paired files `pair`, have the columns of archive members.

    Any of the rows, or even all, may still be loose objects. Their `archive` is null.
    """
    return set(member_columns(pair)) <= set(columns)


def is_multilabel(schema: pa.Schema) -> bool:
    names = MULTI_LABEL_COLUMNS
    return all(schema.names.count(name) == 1 and "list" in str(schema.field(name).type) for name in names)


def standard_columns(columns: list[str]) -> dict[str, tuple[str, pa.DataType]]:
    """Return `{name: (role, dtype)}` for the standard index columns. The role of `mask_key` is "key"."""
    types = {**COLUMNS, COPY_OF: DICTIONARY_TEXT, **MEMBER_COLUMNS, CHECKSUM: pa.int64()}
    roles = {role: role for role in COLUMNS}
    for pair in ["", *pair_names(columns)]:
        members = (*MEMBER_COLUMNS, CHECKSUM) if has_members(columns, pair) else ()
        roles |= {pair_column(pair, role): role for role in (*OBJECT_COLUMNS, COPY_OF, *members)}
    return {column: (role, types[role]) for column, role in roles.items() if column in columns}


def dictionary_columns(columns: list[str]) -> list[str]:
    """Return the names in `columns` that an index holds as Arrow dictionary arrays."""
    return [name for name, (_, dtype) in standard_columns(columns).items() if dtype == DICTIONARY_TEXT]


def constant_column(text: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def label_columns(labels: pa.Array, classes: list[str]) -> dict[str, pa.Array]:
    """Build an index's `label` and `class_name` columns from class numbers, which are null if unlabelled."""
    return {
        "label": labels.cast(pa.int64()).fill_null(UNLABELLED),
        "class_name": names_of_labels(labels, classes),
    }


def names_of_labels(labels: pa.Array, classes: Sequence[str]) -> pa.Array:
    """Return each label's class name, as a dictionary array of only the classes that occur."""
    encoded = labels.dictionary_encode()
    names = pa.array([classes[label] for label in encoded.dictionary.to_pylist()], pa.string())
    return pa.DictionaryArray.from_arrays(encoded.indices, names)


def check_row_count(rows: int, subject: str) -> None:
    if rows > MAX_ROWS:
        raise BadIndexError(f"{subject} has more than {MAX_ROWS:,} rows, which is the limit. Split it up.")


def refuse_rows(is_wrong: pa.ChunkedArray, problem: str, subject: str) -> None:
    """Raise an error that names the first row for which `is_wrong` is true. Null counts as false."""
    if pc.any(is_wrong).as_py():
        row = pc.index(is_wrong, True).as_py()
        raise BadIndexError(f"{subject}: row {row} has {printable(problem)}. Fix or drop that row.")


def with_classes(
    table: pa.Table, classes: Sequence[str], ids: Sequence[int] = (), earlier: Sequence[str] = ()
) -> pa.Table:
    """Return `table` with the format version and these fields of `Metadata` as its metadata."""
    names = table.column_names
    member_keys = [
        pair_column(pair, "key")
        for pair in ["", *pair_names(names)]
        if has_members(names, pair)
        and table[names.index(pair_column(pair, "archive"))].null_count < len(table)
    ]
    metadata: dict[str, Any] = {"version": 1, "classes": classes}
    if isinstance(classes, NumberedClasses):
        metadata |= {"classes": [], "numbered_classes": vars(classes)}
    if list(ids) != list(range(len(ids))):
        metadata["class_ids"] = list(ids)
    if earlier:
        metadata["earlier"] = list(dict.fromkeys(earlier))
    if member_keys:
        metadata |= {"version": 2, "members": member_keys}
    return table.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})


class Metadata(NamedTuple):
    """What an index's metadata says. Other tools may have dropped it, or left it out of date."""

    classes: Sequence[str] | None
    ids: list[int]  # The numbers that label files have for the first classes, if those are not their labels.
    members: list[str]  # The key columns, such as `key` and `mask_key`, that name archive members.
    earlier: list[str]  # The fingerprints of the indexes that `--update` has grown into this one.


def read_metadata(schema: pa.Schema, subject: str) -> Metadata:
    """Parse an index's metadata. Raise if it is damaged or too new."""
    if (text := (schema.metadata or {}).get(_METADATA_KEY)) is None:
        return Metadata(None, [], [], [])
    try:
        metadata = json.loads(text)
        if metadata["version"] > VERSION:
            raise BadIndexError(
                f"{subject} has format version {metadata['version']}, but this s3stream reads only up to "
                f"version {VERSION}. Upgrade s3stream, or build the index again."
            )
        classes: Sequence[str] = _texts(metadata["classes"])
        if numbered := metadata.get("numbered_classes"):
            if not 0 <= (length := int(numbered["length"])) <= MAX_CLASSES:
                raise ValueError
            prefix, *names = _texts([numbered["prefix"], *numbered["names"].values()])
            classes = NumberedClasses(
                length, prefix, dict(zip(map(int, numbered["names"]), names, strict=True))
            )
        ids = list(map(operator.index, metadata.get("class_ids", [])))
        members = _texts(metadata.get("members", []))
        return Metadata(classes, ids, members, _texts(metadata.get("earlier", [])))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        message = f"{subject} is damaged: its metadata is unreadable. Build it again with `s3stream index`."
        raise BadIndexError(message) from None


def class_names(table: pa.Table) -> Sequence[str]:
    """Return a validated index's class names. Unlike `Index.classes`, this need not build a list."""
    return read_metadata(table.schema, "The index").classes or []


def class_ids(table: pa.Table) -> list[int]:
    return read_metadata(table.schema, "The index").ids


def earlier_versions(table: pa.Table) -> list[str]:
    return read_metadata(table.schema, "The index").earlier


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list) or not set(map(type, values)) <= {str}:
        raise TypeError
    return values


def is_list(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is any of Arrow's list types."""
    return "list" in str(dtype).partition("<")[0]


def list_rows(lists: pa.Array) -> IntArray:
    """Return, for each value of `lists.flatten()`, the position in `lists` of the list that holds it."""
    return np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())


def check_column(name: str, names: list[str], subject: str) -> None:
    """Raise if the column that a user has named is not among `names`, and say which there are."""
    if name not in names:
        listed = ", ".join(names)[:1000]
        raise UsageError(printable(f"{subject} has no column {name!r}. Its columns are: {listed}."))


def column_of(table: pa.Table, name: str, subject: str) -> pa.ChunkedArray:
    check_column(name, table.column_names, subject)
    return table.column(table.column_names.index(name))


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. Unlike `combine_chunks`, this leaves a single chunk in its memory map."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_arrow(frame: Any) -> pa.Table:
    """Convert a table of pyarrow, pandas, Polars or DuckDB to a pyarrow table."""
    is_pandas = hasattr(frame, "iloc")
    if not (is_pandas or isinstance(frame, pa.Table) or hasattr(frame, "__arrow_c_stream__")):
        raise UsageError(f"Expected a pyarrow Table or a DataFrame, not a {type(frame).__name__}.")
    try:
        if is_pandas:  # A pandas row index counts as data only if it has a name.
            frame = frame.reset_index(drop=not any(frame.index.names))
            frame = pa.Table.from_pandas(frame, preserve_index=False)
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    except (pa.ArrowException, ValueError, TypeError) as error:
        cause = printable(str(error)[:300])
        raise UsageError(f"The DataFrame cannot be converted to typed columns: {cause}.") from None
    for number, field in enumerate(table.schema):
        if "string_view" in str(field.type):  # Polars uses this type, which Arrow's `take` does not support.
            table = table.set_column(number, field.name, table[number].cast(_without_views(field.type)))
    return table


def _without_views(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):
        return DICTIONARY_TEXT
    if pa.types.is_large_list(dtype):
        return pa.large_list(_without_views(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([(field.name, _without_views(field.type)) for field in dtype])
    return pa.large_string() if dtype == pa.string_view() else dtype
