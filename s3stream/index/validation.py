"""The validation of an index's table, which other tools may have filtered, joined or given other types."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import class_names, object_columns, schema
from s3stream.index.schema import (
    MAX_CLASSES,
    MEMBER_COLUMNS,
    PLAIN,
    ROW_GROUP,
    UNLABELLED,
    ZIP,
    pair_column,
    refuse_rows,
)
from s3stream.store import as_folder

_LABEL_AND_NAME = pa.schema({"label": pa.int64(), "class_name": pa.large_string()})
# These columns are filled for one packing only, so a table without such rows may lack them.
_PACKING_OF = {"crc32": ZIP, "parquet_row": ROW_GROUP}
# Users have columns of their own called `offset` or `archive`, but not two of these.
_DISTINCTIVE_COLUMNS = ("archive_size", "packing", "parquet_row")


class ValidTable(NamedTuple):
    """An index's table in its standard form: one chunk per column, the schema's types, and a class list."""

    table: pa.Table
    warning: str  # If not empty, this is shown to the user each time the index is opened.


def validate(table: pa.Table, subject: str) -> ValidTable:
    """Validate an index table, and restore its column types and class list. `subject` names it in errors."""
    metadata, names = schema.read_metadata(table.schema, subject), table.column_names
    for name in schema.COLUMNS:
        if (count := names.count(name)) != 1:
            raise BadIndexError(
                f"{subject} is not an s3stream index: it has {count or 'no'} column{'s' * (count > 1)} named "
                f"'{name}'. An index has {', '.join(schema.COLUMNS)}; this has "
                f"{printable(', '.join(names[:30]))}. Restore the column. If the file holds images, "
                "run `s3stream index` on it."
            )
    schema.check_row_count(len(table), subject)
    table = _complete_member_columns(table, metadata.members, subject)
    names = table.column_names
    columns = schema.standard_columns(names)
    if repeated := [printable(name) for name in columns if names.count(name) > 1]:
        raise BadIndexError(f"{subject} has several columns named '{repeated[0]}'. Drop all but one.")
    if schema.is_multilabel(table.schema):
        columns |= {name: (name, dtype) for name, dtype in schema.MULTI_LABEL_COLUMNS.items()}
    for name, (role, dtype) in columns.items():
        table = table.set_column(names.index(name), name, _validate_column(table, name, role, dtype, subject))
    table = object_columns.validate_objects(table, subject).combine_chunks()
    _check_members(table, subject)
    labels = table["label"]
    refuse_rows(pc.less(labels, UNLABELLED), "a label below -1", subject)
    refuse_rows(pc.greater_equal(labels, MAX_CLASSES), f"a label of {MAX_CLASSES:,} or more", subject)
    classes, warning = _find_classes(table, metadata.classes, subject)
    ids = metadata.ids[: len(classes)] if classes == metadata.classes else []
    return ValidTable(schema.with_classes(table, classes, ids, metadata.earlier), warning)


def _validate_column(table: pa.Table, name: str, role: str, dtype: pa.DataType, subject: str) -> pa.Array:
    """Return the column `name`, validated and cast to `dtype`. `role` is its kind: "key" for `mask_key`."""
    values, original_type = table[name], table[name].type
    if pa.types.is_floating(original_type) and role in (*schema.MEMBER_COLUMNS, schema.CHECKSUM):
        values = _exact_floats(values, name, subject)
    try:
        if dtype != schema.DICTIONARY_TEXT:
            values = values.cast(dtype)
        elif original_type != dtype:
            values = values.cast(pa.string()).dictionary_encode()
    except pa.ArrowException as error:
        expected = "whole numbers" if dtype == pa.int64() or role == "labels" else "text"
        message = f"{subject}: the column '{name}' must hold {expected} ({error}). Fix it."
        raise BadIndexError(printable(message)) from None
    is_text = any(word in str(original_type) for word in ("string", "binary"))
    if role in ("key", "archive") and values.null_count < len(values) and not is_text:
        # A key that was read as a number has lost its leading zeros.
        raise BadIndexError(
            printable(f"{subject}: the column '{name}' holds {original_type}. Keep it as text.")
        )
    if role == "etag":
        values = values.fill_null("")
    elif role in (*schema.OBJECT_COLUMNS, "label") and values.null_count:
        refuse_rows(values.is_null(), f"no {name}", subject)
    values = schema.as_array(values)
    if name == "key":  # A pair's key is empty where an optional partner is absent.
        refuse_rows(pc.equal(values, ""), f"an empty {name}", subject)
    elif role == "size":
        refuse_rows(pc.less(values, 0), f"a negative {name}", subject)
    elif dtype == schema.DICTIONARY_TEXT:
        try:
            return _compact_dictionary(values, as_folder if role in ("source", schema.COPY_OF) else str)
        except UsageError as error:
            raise BadIndexError(f"{subject}: in the column '{printable(name)}', {error}") from None
    return values


def _compact_dictionary(values: pa.Array, normalise: Callable[[str], str]) -> pa.Array:
    """Normalise a DictionaryArray's values and keep the used ones in row order, so hashes are stable."""
    used = pc.unique(values.indices).drop_null()
    texts = [None if text is None else normalise(text) for text in values.dictionary.take(used).to_pylist()]
    distinct = pa.array(texts, pa.string()).dictionary_encode()
    indices = distinct.indices.take(pc.index_in(values.indices, used))
    return pa.DictionaryArray.from_arrays(indices, distinct.dictionary)


def _find_classes(table: pa.Table, stored: Sequence[str] | None, subject: str) -> tuple[Sequence[str], str]:
    """Return `(class names, warning or "")`. If `stored` is None or contradicts the rows, use their names."""
    distinct = _labels_and_names(table, subject).group_by(["label", "class_name"], use_threads=False)
    name_of: dict[int, str] = {}
    label_of: dict[str, int] = {}
    highest = UNLABELLED
    for label, name in zip(*distinct.aggregate([]).to_pydict().values(), strict=True):
        highest = max(highest, label)
        if label == UNLABELLED or name is None:
            continue
        if name_of.setdefault(label, name) != name:
            conflict = f"label {label} is both '{name_of[label]}' and '{name}'"
        elif label_of.setdefault(name, label) != label:
            conflict = f"the class '{name}' has both label {label_of[name]} and label {label}"
        else:
            continue
        raise BadIndexError(
            f"{subject}: {printable(conflict)}. Change `label` and `class_name` together. "
            "If you want to join indexes, build them with --classes-from."
        )
    if stored is not None and highest < len(stored) and all(stored[i] == name_of[i] for i in name_of):
        return class_names.shortest_form(stored, len(name_of)), ""
    if highest == UNLABELLED:
        return [], ""
    classes = class_names.shortest_form(class_names.with_placeholders(name_of, highest + 1), len(name_of))
    problem = "has no class list" if stored is None else "has a class list that its rows contradict"
    unnamed = len(classes) - len(name_of)
    placeholders = f" ({unnamed:,} with no row got a placeholder name)" if unnamed else ""
    return classes, (
        f"{problem}, so its {len(classes):,} classes were read from the rows{placeholders}. Labels are "
        "unchanged, but trailing classes may be missing. To accept this list, open the index and `save` it."
    )


def _labels_and_names(table: pa.Table, subject: str) -> pa.Table:
    """Return the `label` and `class_name` columns. A multi-label index gives one row for each label."""
    if object_columns.has_objects(table.column_names):
        return pa.concat_tables(
            [
                table.select(["label", "class_name"]).cast(_LABEL_AND_NAME),
                object_columns.labels_and_names(table),
            ]
        )
    if not schema.is_multilabel(table.schema):
        return table.select(["label", "class_name"])
    labels, names = (schema.as_array(table[column]) for column in schema.MULTI_LABEL_COLUMNS)
    lengths = [lists.value_lengths().fill_null(0) for lists in (labels, names)]
    refuse_rows(pc.not_equal(*lengths), "different numbers of `labels` and `class_names`", subject)
    flat = labels.flatten()
    if len(flat) and (flat.null_count or not 0 <= pc.min(flat).as_py() <= pc.max(flat).as_py() < MAX_CLASSES):
        raise BadIndexError(f"{subject}: `labels` must hold numbers from 0 to {MAX_CLASSES - 1:,}. Fix it.")
    return pa.table({"label": flat, "class_name": names.flatten()})


def _complete_member_columns(table: pa.Table, member_keys: list[str], subject: str) -> pa.Table:
    """Add the optional member columns that `table` lacks, and raise if it has lost a required one.

    `member_keys` holds the key columns that name archive members, according to the table's metadata.
    """
    names = table.column_names
    for pair in ["", *schema.pair_names(names)]:
        distinctive = sum(pair_column(pair, role) in names for role in _DISTINCTIVE_COLUMNS)
        if distinctive < 2 and pair_column(pair, "key") not in member_keys:
            continue
        for role, dtype in MEMBER_COLUMNS.items():
            if (name := pair_column(pair, role)) in names:
                continue
            if role not in _PACKING_OF:
                raise BadIndexError(
                    f"{subject} lists members of archives, but has no column named '{printable(name)}'. "
                    f"Keep all of {printable(', '.join(schema.member_columns(pair)))} when you edit it."
                )
            table = table.append_column(name, pa.nulls(len(table), dtype))
    return table


def _exact_floats(values: pa.ChunkedArray, name: str, subject: str) -> pa.ChunkedArray:
    """Return a column of floats with NaN as null. pandas makes floats of any integers that have nulls."""
    largest_exact = 2.0 ** {16: 11, 32: 24, 64: 53}[values.type.bit_width]
    floats = values.cast(pa.float64())
    if pc.any(pc.greater_equal(floats, largest_exact)).as_py():
        raise BadIndexError(
            f"{subject}: the column '{printable(name)}' has {values.type.bit_width}-bit floats, which have "
            "rounded its numbers. Keep it as 64-bit integers."
        )
    return pc.if_else(pc.is_nan(floats), None, floats)


def _check_members(table: pa.Table, subject: str) -> None:
    """Raise if a member could not be read as its row says. The columns must have their standard types."""
    for pair in ["", *schema.pair_names(table.column_names)]:
        if schema.has_members(table.column_names, pair):
            _check_pair(table, pair, subject)


def _check_pair(table: pa.Table, pair: str, subject: str) -> None:
    names = {role: pair_column(pair, role) for role in (*MEMBER_COLUMNS, "size")}
    values = {role: schema.as_array(table[name]) for role, name in names.items()}

    def refuse(is_wrong: pa.Array, problem: str) -> None:
        refuse_rows(is_wrong, problem.format_map(names), subject)

    def is_one_of(role: str, *texts: str) -> pa.Array:
        """Return a mask of the rows whose text is in `texts`, without decoding the dictionary for each."""
        return pc.is_in(values[role].dictionary, pa.array(texts)).take(values[role].indices)

    refuse(is_one_of("archive", ""), "an empty {archive}, which must be null for a loose object")
    is_known = is_one_of("packing", PLAIN, ZIP, ROW_GROUP)
    refuse(pc.invert(is_known), f"a {{packing}} other than '{PLAIN}', '{ZIP}' and '{ROW_GROUP}'")
    for role, dtype in MEMBER_COLUMNS.items():
        if packing := _PACKING_OF.get(role):
            is_needed, reason = is_one_of("packing", packing).fill_null(False), f"the {{packing}} '{packing}'"
        else:
            is_needed, reason = values["archive"].is_valid(), "a value in {archive}"
        is_filled = values[role].is_valid()
        refuse(pc.and_not(is_needed, is_filled), f"{reason}, but no {{{role}}}")
        refuse(pc.and_not(is_filled, is_needed), f"a value in {{{role}}}, which needs {reason}")
        if dtype == pa.int64():
            refuse(pc.less(values[role], 0), f"a negative {{{role}}}")
    room = pc.subtract(values["archive_size"], values["offset"])
    refuse(pc.greater(values["length"], room), "{offset} and {length} that reach past its {archive_size}")
    is_other_size = pc.and_(is_one_of("packing", PLAIN), pc.not_equal(values["length"], values["size"]))
    refuse(is_other_size, f"the {{packing}} '{PLAIN}', but its {{length}} differs from its {{size}}")
    refuse(pc.greater_equal(values["crc32"], 1 << 32), "a {crc32} of more than 32 bits")
