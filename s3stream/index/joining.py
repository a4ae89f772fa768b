"""Joining the tables of several indexes into one, in which a label means the same class in every row."""

import itertools
import operator
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import S3StreamWarning, UsageError, printable
from s3stream.index import class_names, object_columns, schema
from s3stream.index.class_names import PLACEHOLDER_PREFIX

_NAMES_OF = {
    "label": "class_name",
    "labels": "class_names",
    object_columns.LABELS: object_columns.CLASS_NAMES,
}
_OBJECT_DEFAULTS = {
    object_columns.CROWDS: False,
    object_columns.DIFFICULT: False,
    object_columns.AREAS: np.nan,
}
_CONTENT_ROLES = ("size", "etag", "label")
_CHUNK_ROWS = 1 << 16


def join_tables(tables: list[pa.Table], keeps_first_labels: bool = False) -> pa.Table:
    """Return the rows of valid `tables`, one after another. A column that a table lacks is empty there."""
    if len({_kind_of(table) for table in tables}) > 1:
        kinds = " and ".join(sorted({_kind_of(table) for table in tables}))
        raise UsageError(f"The indexes have {kinds}, so they cannot be joined. Build them in the same way.")
    classes = _joined_classes(tables, keeps_first_labels)
    columns = list(dict.fromkeys(name for table in tables for name in table.column_names))
    parts = [_completed(_renumbered(table, classes), columns, bool(classes)) for table in tables]
    archives = {name for part in parts for name in _archives_of(part)}
    if len(archives) > 1:
        parts = list(map(_with_archive_in_keys, parts))
    try:
        joined = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        cause = printable(str(error)[:200])
        raise UsageError(f"The indexes' columns differ ({cause}). Convert or drop that column.") from None
    return schema.with_classes(joined, classes, _joined_ids(tables, classes))


def without_overlap(joined: pa.Table, parts: list[pa.Table]) -> pa.Table:
    """Drop the rows of `joined` whose image an earlier one of its `parts` has. Raise if those rows differ."""
    if not _may_overlap(parts):
        return joined
    in_full = _with_archive_in_keys(joined).combine_chunks()
    urls = _urls(in_full, "")
    images = urls.dictionary_encode().indices.to_numpy()
    first_rows = np.unique(images, return_index=True)[1][images]
    part_of_row = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    is_repeat = part_of_row != part_of_row[first_rows]
    if not len(repeats := np.flatnonzero(is_repeat)):
        return joined
    for start in range(0, len(repeats), _CHUNK_ROWS):
        rows = repeats[start : start + _CHUNK_ROWS]
        _check_alike(in_full.take(first_rows[rows]), in_full.take(rows))
    message = (
        f"{len(repeats):,} rows, such as {urls[repeats[0]]}, repeat an image of an earlier index and are "
        "left out. To repeat images on purpose, join the datasets with + instead."
    )
    warnings.warn(printable(message), S3StreamWarning, stacklevel=3)
    return joined.filter(~is_repeat)


def _kind_of(table: pa.Table) -> str:
    if object_columns.has_objects(table.column_names):
        return "boxes"
    return "lists of labels" if schema.is_multilabel(table.schema) else "one label or none for each image"


def _joined_classes(tables: list[pa.Table], keeps_first_labels: bool) -> Sequence[str]:
    """Return the classes that one index of all the rows would have, or else the first's and then others."""
    lists = [schema.class_names(table) for table in tables]
    longest = max(lists, key=len)
    if all(_starts_with(longest, classes) for classes in lists):
        return longest
    real = [{label: name for label, name in enumerate(each) if not _is_gap(label, name)} for each in lists]
    merged = {label: name for names in real for label, name in names.items()}
    if all(names.items() <= merged.items() for names in real) and len(set(merged.values())) == len(merged):
        return class_names.shortest_form(class_names.with_placeholders(merged, len(longest)), len(merged))
    names = [name for table, each in zip(tables, real, strict=True) for name in _needed(table, each)]
    are_sorted = all(list(classes) == sorted(classes) for classes in lists)
    if are_sorted and not keeps_first_labels and _kind_of(tables[0]) != "boxes":
        return sorted(set(names))
    return list(dict.fromkeys([*lists[0], *names]))


def _joined_ids(tables: list[pa.Table], classes: Sequence[str]) -> list[int]:
    """Return the first ids that belong to classes which have kept their labels."""
    for table in tables:
        if (ids := schema.class_ids(table)) and _starts_with(classes, schema.class_names(table)):
            return ids
    return []


def _starts_with(classes: Sequence[str], first: Sequence[str]) -> bool:
    return classes is first or all(map(operator.eq, classes, first))


def _is_gap(label: int, name: str) -> bool:
    return name == f"{PLACEHOLDER_PREFIX}{label}"


def _needed(table: pa.Table, real_names: dict[int, str]) -> list[str]:
    """Return a table's class names, less the placeholders that no row has."""
    classes, labels = schema.class_names(table), set(real_names)
    for name in _label_columns(table):
        labels.update(pc.unique(_flat(schema.as_array(table[name]))).to_pylist())
    return [classes[label] for label in sorted(labels - {schema.UNLABELLED})]


def _label_columns(table: pa.Table) -> list[str]:
    lists = {"boxes": [object_columns.LABELS], "lists of labels": ["labels"]}
    return ["label", *lists.get(_kind_of(table), [])]


def _flat(values: pa.Array) -> pa.Array:
    return values.flatten() if schema.is_list(values.type) else values


def _with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return lists as long as `lists`, which hold `items`."""
    return pa.LargeListArray.from_arrays(np.append(0, lists.value_lengths().fill_null(0)).cumsum(), items)


def _renumbered(table: pa.Table, classes: Sequence[str]) -> pa.Table:
    """Return `table` with the labels that its classes have in `classes`."""
    own = schema.class_names(table)
    if len(own) <= len(classes) and _starts_with(classes, own):
        return table
    label_of = {name: label for label, name in enumerate(classes)}
    # A placeholder that is gone has made way for the real name of the same label.
    new_labels = np.array([*(label_of.get(name, label) for label, name in enumerate(own)), schema.UNLABELLED])
    for name in _label_columns(table):
        values = schema.as_array(table[name])
        labels = pa.array(new_labels[_flat(values).to_numpy()])
        names = schema.names_of_labels(pc.if_else(pc.less(labels, 0), None, labels), classes)
        if schema.is_list(values.type):
            labels = _with_items(values, labels)
            names = _with_items(values, names.cast(pa.string()).cast(pa.large_string()))
        table = _replaced(_replaced(table, name, labels), _NAMES_OF[name], names)
    return table


def _completed(table: pa.Table, columns: list[str], has_classes: bool) -> pa.Table:
    """Add those `columns` that cannot be left null. Mark the rows if they lack a partner or a label."""
    lacks, all_rows = [], pa.repeat(True, len(table))
    for pair in schema.pair_names(columns):
        if pair not in schema.pair_names(table.column_names):
            lacks.append(pair)
            nothing = pa.repeat(pa.scalar("", pa.large_string()), len(table))
            empty = table["source"], nothing, pa.repeat(0, len(table)), nothing
            for name, values in zip(schema.pair_columns(pair), empty, strict=True):
                table = _replaced(table, name, values)
    if has_classes and not schema.class_names(table) and _label_columns(table) == ["label"]:
        lacks.append("label")
    for target in lacks:
        table = _replaced(table, schema.skip_column(target), all_rows)
    if object_columns.has_objects(table.column_names):
        labels = schema.as_array(table[object_columns.LABELS])
        for name, dtype in object_columns.ITEM_TYPES.items():
            if name in columns and name not in table.column_names:
                items = pa.repeat(pa.scalar(_OBJECT_DEFAULTS.get(name), dtype), len(labels.flatten()))
                table = table.append_column(name, _with_items(labels, items))
    return table


def _archives_of(table: pa.Table) -> list[str]:
    if not schema.has_members(table.column_names):
        return []
    return list(pc.unique(table["archive"]).drop_null().to_pylist())


def _with_archive_in_keys(table: pa.Table) -> pa.Table:
    """Start each member's key with its archive, which an index of a single archive leaves out."""
    if len(archives := _archives_of(table)) != 1:
        return table
    start, text = f"{archives[0]}/", pa.large_string()
    for pair in ["", *schema.pair_names(table.column_names)]:
        if schema.has_members(table.column_names, pair):
            keys = table[name := schema.pair_column(pair, "key")]
            is_inside = pc.equal(table[schema.pair_column(pair, "archive")].cast(pa.string()), archives[0])
            is_bare = pc.and_not(is_inside.fill_null(False), pc.starts_with(keys, start))
            whole = pc.binary_join_element_wise(pa.scalar(start, text), keys, pa.scalar("", text))
            table = _replaced(table, name, pc.if_else(is_bare, whole, keys))
    return table


def _replaced(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    if name not in table.column_names:
        return table.append_column(name, values)
    return table.set_column(table.column_names.index(name), name, values)


def _may_overlap(parts: list[pa.Table]) -> bool:
    """Return False if all folders and archives lie apart. Then no row's URL has to be made."""
    places = sorted(place for part in parts for place in _folders_and_archives(part))
    return any(inner.startswith(outer) for outer, inner in itertools.pairwise(places))


def _folders_and_archives(table: pa.Table) -> list[str]:
    names = ["source", "archive"] if schema.has_members(table.column_names) else ["source"]
    places = table.select(names).group_by(names).aggregate([]).to_pylist()
    return [place["source"] + (place.get("archive") or "") for place in places]


def _urls(table: pa.Table, pair: str) -> pa.Array:
    """Return the URL of each row's image, or of its partner in `pair`. An absent partner gives ""."""
    source, key = (
        schema.as_array(table[schema.pair_column(pair, role)].cast(pa.large_string()))
        for role in ("source", "key")
    )
    urls = pc.binary_join_element_wise(source, key, pa.scalar("", key.type))
    return pc.if_else(pc.equal(key, ""), key, urls)


def _check_alike(firsts: pa.Table, repeats: pa.Table) -> None:
    """Raise unless each row of `repeats` says the same of its image as that row of `firsts`."""
    names = firsts.column_names
    standard = schema.standard_columns(names)
    # How a file's place is written depends on the folder that was indexed, so URLs are compared instead.
    ignored = {name for name, (role, _) in standard.items() if role not in _CONTENT_ROLES}
    ignored.update(name for name in names if name.startswith(schema.skip_column("")))
    columns = {name: (firsts[name], repeats[name]) for name in names if name not in ignored}
    columns |= {pair: (_urls(firsts, pair), _urls(repeats, pair)) for pair in schema.pair_names(names)}
    for name, (ours, theirs) in columns.items():
        if (row := _first_difference(ours, theirs)) is not None:
            message = (
                f"Two indexes have {_urls(firsts, '')[row]}, but differ in its '{name}'. Leave it out of one "
                "with `without`. To keep both rows, join the datasets with + instead."
            )
            raise UsageError(printable(message))


def _first_difference(ours: pa.ChunkedArray, theirs: pa.ChunkedArray) -> int | None:
    if ours.equals(theirs):
        return None
    # Values are compared as text, because NaN differs from itself, inside lists too.
    values = zip(ours.to_pylist(), theirs.to_pylist(), strict=True)
    return next((row for row, (one, other) in enumerate(values) if str(one) != str(other)), None)
