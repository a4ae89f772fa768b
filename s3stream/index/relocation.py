"""Pointing an index at a copy of its data."""

from __future__ import annotations

import os

import pyarrow as pa

from s3stream.errors import UsageError, printable
from s3stream.index import schema
from s3stream.store import beside


def shared_folder(sources: list[str]) -> str:
    shared = os.path.commonprefix(sources)  # noqa: RUF071 (cut back to a folder below)
    return shared[: shared.rfind("/") + 1]


def relocated(table: pa.Table, source: str) -> pa.Table:
    """`source` takes the place of the folder that the rows share. Partners keep their way from there."""
    root = shared_folder(schema.whole(table["source"]).dictionary.to_pylist())
    if root.endswith("://") or (len(table) and not root):
        raise UsageError("source= replaces the folder that all rows share, and these lie in several buckets.")
    for pair in ["", *schema.pairs_in(table.column_names)]:
        column, origin = schema.column_of(pair, "source"), schema.column_of(pair, schema.COPY_OF)
        old = schema.whole(table[column])
        moved = pa.array([_moved(each, root, source) for each in old.dictionary.to_pylist()], pa.string())
        new = pa.DictionaryArray.from_arrays(old.indices, moved, safe=False)
        table = table.set_column(table.column_names.index(column), column, new)
        if origin not in table.column_names:
            table = table.append_column(origin, old)
    return table


def _moved(folder: str, root: str, source: str) -> str:
    shared = shared_folder([folder, root])
    if not shared or shared.endswith("://"):
        return folder
    way = "../" * root[len(shared) :].count("/") + folder[len(shared) :]
    if (moved := beside(source, way)) is None:
        raise UsageError(
            printable(f"The partners lie in {way} from the images, and {source} has no such place.")
        )
    return moved
