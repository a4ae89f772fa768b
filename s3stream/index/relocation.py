"""The relocation of an index to a copy of its data, for `Index.open(source=...)`."""

import os

import pyarrow as pa

from s3stream.errors import UsageError, printable
from s3stream.index import schema
from s3stream.store import beside


def shared_folder(sources: list[str]) -> str:
    """Return the deepest folder that contains all of `sources`."""
    prefix = os.path.commonprefix(sources)  # noqa: RUF071 (the next line cuts it back to a folder)
    return prefix[: prefix.rfind("/") + 1]


def relocate(table: pa.Table, new_root: str) -> pa.Table:
    """Return `table` with its sources' common folder replaced by `new_root`. Paired files move with it."""
    root = shared_folder(schema.as_array(table["source"]).dictionary.to_pylist())
    if root.endswith("://") or (len(table) and not root):
        raise UsageError("source= replaces the folder that all rows share, but they are in several buckets.")
    new_root = _folder_of_archive(table, new_root)
    for pair in ["", *schema.pair_names(table.column_names)]:
        column, copy_of = schema.pair_column(pair, "source"), schema.pair_column(pair, schema.COPY_OF)
        old = schema.as_array(table[column])
        folders = [_relocate_folder(folder, root, new_root) for folder in old.dictionary.to_pylist()]
        new = pa.DictionaryArray.from_arrays(old.indices, pa.array(folders, pa.string()), safe=False)
        table = table.set_column(table.column_names.index(column), column, new)
        if copy_of not in table.column_names:
            table = table.append_column(copy_of, old)
    return table


def _folder_of_archive(table: pa.Table, location: str) -> str:
    """Return the folder above `location` if that names the index's only archive, and else `location`."""
    if schema.has_members(table.column_names):
        archives = schema.as_array(table["archive"]).dictionary
        if len(archives) == 1 and location.endswith(f"/{archives[0]}/"):
            return location.removesuffix(f"{archives[0]}/")
    return location


def _relocate_folder(folder: str, root: str, new_root: str) -> str:
    shared = shared_folder([folder, root])
    if not shared or shared.endswith("://"):
        return folder
    relative = "../" * root[len(shared) :].count("/") + folder[len(shared) :]
    if (relocated := beside(new_root, relative)) is None:
        message = f"The partners are in {relative}, relative to the images, but {new_root} has no such path."
        raise UsageError(printable(message))
    return relocated
