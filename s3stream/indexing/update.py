"""The `--update` option, which grows an earlier index."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import UsageError, printable
from s3stream.index import Index, object_columns, schema, sizes
from s3stream.index.joining import join_tables
from s3stream.index.rows import ObjectLocations
from s3stream.indexing.columns.sizes import SIZE_COLUMNS
from s3stream.indexing.listing import Columns
from s3stream.indexing.selection import KeyFilter
from s3stream.indexing.summary import Summary, abbreviate_list
from s3stream.indexing.templates import escape_for_arrow, join_texts, remove_pattern
from s3stream.store import VERSION_MARK, ListedObject

_COMMIT = re.compile(r"(?<=.)@[0-9a-f]{40}/")
_SAME_OPTIONS = "Pass the options that the earlier index was built with."


class Update:
    """An earlier index of `source`, whose unchanged rows keep their order and their classes.

    With `rereads`, other files than its own decide a row's values, so every row is made again.
    With `relabels`, a label file is among them, and may have been corrected.
    """

    def __init__(self, old: Index, source: str, key_filter: KeyFilter, rereads: bool, relabels: bool) -> None:
        self._old, self._rereads, self._relabels = old, rereads, relabels
        self._table = table = _at_commit(old.table, source)
        self._is_here = np.asarray(pc.equal(table["source"].cast(pa.string()), source))
        if len(old) and not self._is_here.any():
            problem = f"The index in --update lists {table['source'][0]}, and not {source}"
            raise UsageError(printable(f"{problem}. To join indexes of two sources, use Index.concat."))
        self._known: set[tuple[object, ...]] = set()
        self.unscanned: list[str] = []  # The keys of the archives whose rows are kept without a scan.
        if schema.has_members(table.column_names) and not rereads:
            roles = ["archive", "archive_size", "etag"]
            archives = table.select(roles).filter(self._is_here).group_by(roles).aggregate([])
            earlier = zip(*(archives[role].to_pylist() for role in roles), strict=True)
            narrowed = self._archives_with_unwanted_rows(key_filter)
            self._known = {(key, size, etag) for key, size, etag in earlier if key not in narrowed}

    @property
    def partners(self) -> set[str]:
        """The extensions that were partners, as they then are in a shard too small to show it."""
        return {name.rstrip("_") for name in schema.pair_names(self._table.column_names)}

    @property
    def inner_names(self) -> list[str]:
        """Some of the members' names, enough to show which folder they all share."""
        if not self._known:
            return []
        members = self._table.select(["key", "archive"]).filter(self._is_here)
        ends = members.group_by("archive").aggregate([("key", "min"), ("key", "max")]).to_pylist()
        return [
            end[name].removeprefix(f"{end['archive']}/") for end in ends for name in ("key_min", "key_max")
        ]

    def keeps(self, archive: ListedObject) -> bool:
        """Return whether an archive is unchanged, so that its rows are kept without a scan."""
        if is_known := bool(archive.etag) and (archive.key, archive.size, archive.etag) in self._known:
            self.unscanned.append(archive.key)
        return is_known

    def lend_sizes(self, objects: Columns) -> None:
        """Give the unchanged `objects` the sizes that they had, so that their headers are not fetched."""
        if sizes.ORIENTATION in self._table.column_names:
            old_rows = pc.index_in(_identities(pa.table(objects), self._rereads), self._identities())
            for name, own_name in zip(sizes.COLUMNS, SIZE_COLUMNS, strict=True):
                earlier = schema.as_array(self._table[name]).take(old_rows).cast(pa.int32())
                objects[own_name] = pc.coalesce(objects.get(own_name, earlier), earlier)

    def merge(self, fresh: pa.Table | None, summary: Summary) -> pa.Table:
        """Return the rows that are still there, and after them those of `fresh` that are new."""
        old = self._table
        is_kept = ~self._is_here | self._in_unscanned_archives()
        parts, order, added = [old], np.arange(len(old)), np.zeros(0, np.int64)
        if fresh is not None:
            fresh_rows = pc.index_in(self._identities(), _identities(fresh, self._rereads))
            is_found = np.asarray(fresh_rows.is_valid())
            found = fresh_rows.drop_null().to_numpy()
            self._check_alike(fresh, old.filter(is_found), fresh.take(found), summary)
            if self._rereads:
                parts.append(_with_own_columns(fresh.take(found), old.filter(is_found)))
                order[is_found] = len(old) + np.arange(len(found))
            is_kept |= is_found
            parts.append(fresh.take(added := np.setdiff1d(np.arange(len(fresh)), found)))
        joined = join_tables(parts, keeps_first_labels=True).combine_chunks()
        rows = np.append(order[is_kept], np.arange(len(joined) - len(added), len(joined)))
        summary.notes.append(("update", f"{is_kept.sum():,} rows are kept, and {len(added):,} are new"))
        if not is_kept.all():
            summary.warnings.append(
                f"{np.count_nonzero(~is_kept):,} rows of the earlier index, such as "
                f"{old['key'][int(is_kept.argmin())]}, are changed, gone or left out, "
                "so later rows have moved up."
            )
        earlier = [*schema.earlier_versions(old), ObjectLocations(self._old).fingerprint()]
        return schema.with_classes(
            joined.take(rows), schema.class_names(joined), schema.class_ids(joined), earlier
        )

    def _archives_with_unwanted_rows(self, key_filter: KeyFilter) -> set[str]:
        """Return the archives that are scanned again, as the globs now leave out some of their rows."""
        archives: set[str] = set()
        if key_filter.has_globs:
            for rows in self._table.select(["key", "archive"]).filter(self._is_here).to_batches(1 << 16):
                pairs = zip(rows["key"].to_pylist(), rows["archive"].to_pylist(), strict=True)
                archives.update(archive for key, archive in pairs if key_filter.glob_skip_reason(key))
        return archives

    def _identities(self) -> pa.Array:
        return pc.if_else(self._is_here, _identities(self._table, self._rereads), None)

    def _in_unscanned_archives(self) -> NDArray[np.bool_]:
        if not self.unscanned:
            return np.zeros(len(self._table), bool)
        return np.asarray(pc.is_in(self._table["archive"].cast(pa.string()), pa.array(self.unscanned)))

    def _check_alike(self, fresh: pa.Table, before: pa.Table, now: pa.Table, summary: Summary) -> None:
        """Raise if the new rows seem to be labelled in another way. `before` and `now` are the same rows."""
        has_classes = [bool(schema.class_names(table)) for table in (self._table, fresh)]
        names = (table["class_name"].cast(pa.string()) for table in (before, now))
        differing = pc.sum(pc.not_equal(*names), min_count=0).as_py()
        if has_classes[0] != has_classes[1] or (not self._relabels and 2 * differing > len(before)):
            raise UsageError(
                f"The images are not labelled as they are in the index in --update. {_SAME_OPTIONS}"
            )
        standard = schema.standard_columns(self._table.column_names)
        lacking = [name for name in self._table.column_names if name not in (*standard, *fresh.column_names)]
        lacking = [name for name in lacking if not name.startswith(schema.skip_column(""))]
        lacking += set(schema.pair_names(self._table.column_names)) - set(
            schema.pair_names(fresh.column_names)
        )
        if lacking and len(fresh) > len(now):
            summary.warnings.append(f"The new rows have no {abbreviate_list(lacking)}. {_SAME_OPTIONS}")


def classes_to_keep(old: Index) -> Sequence[str]:
    """Return the classes whose labels new rows must get. Labels that are their own names need no list."""
    classes = schema.class_names(old.table)
    return [] if all(name == str(label) for label, name in enumerate(classes)) else classes


def _identities(table: pa.Table, without_versions: bool) -> pa.Array:
    """Return a text for each row, which changes if its file does."""
    key, size, etag = (
        schema.as_array(table[name]).cast(pa.large_string()) for name in ("key", "size", "etag")
    )
    etag = remove_pattern(etag, f"(?s){escape_for_arrow(VERSION_MARK)}.*") if without_versions else etag
    return join_texts(key, "\0", size, "\0", etag)


def _with_own_columns(now: pa.Table, before: pa.Table) -> pa.Table:
    """Add the columns that only the earlier index has, such as the user's own, to the rows made again."""
    for name in before.column_names:
        if name not in now.column_names and name not in object_columns.TYPES:
            now = now.append_column(name, before[name])
    return now


def _at_commit(table: pa.Table, source: str) -> pa.Table:
    """Move a Hugging Face dataset's rows to the commit in `source`. Their ETags show what has changed."""
    for pair in ["", *schema.pair_names(table.column_names)]:
        name = schema.pair_column(pair, "source")
        values = schema.as_array(table[name])
        is_same = (
            _COMMIT.sub("/", each) == _COMMIT.sub("/", source) for each in values.dictionary.to_pylist()
        )
        folders = pc.if_else(pa.array(is_same, pa.bool_()), source, values.dictionary)
        moved = pa.DictionaryArray.from_arrays(values.indices, folders)
        table = table.set_column(table.column_names.index(name), name, moved)
    return table
