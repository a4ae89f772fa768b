"""The members of all the archives as one table, each judged by the same filter as a listed object."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError
from s3stream.index import schema
from s3stream.index.schema import IntArray
from s3stream.indexing.archives.contents import (
    MEMBER_SCHEMA,
    STEM_AND_EXTENSION,
    ArchiveContents,
    ScanOptions,
    archive_error,
)
from s3stream.indexing.archives.parquet_columns import CopiedColumns
from s3stream.indexing.archives.scan_pool import ScanProgress, scan_archives
from s3stream.indexing.archives.sources import NamedArchives, stat_archive
from s3stream.indexing.listing import IGNORED_REASONS, Columns
from s3stream.indexing.selection import ARCHIVE_EXTENSIONS, KeyFilter, image_extensions
from s3stream.indexing.summary import SkipReason, Summary, abbreviate_list
from s3stream.store import ListedObject, ObjectRef, StoreFactory

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val(?=(?:id|idation)?(?![a-z]))|test(?![a-z]))")
_VERDICTS = [None, *SkipReason]  # A member's verdict is stored as its position in this list.
_VERDICT_NUMBERS = {reason: number for number, reason in enumerate(_VERDICTS)}
_TYPES = pa.schema(
    [
        *MEMBER_SCHEMA,
        ("archive_number", pa.int32()),
        ("verdict", pa.int8()),
        ("columns_row", pa.int64()),  # For a member of a Parquet file, this is its row in CopiedColumns.
    ]
)


@dataclass
class MemberTable:
    """Every member of the archives, in the archives' order, whether or not it will be a sample."""

    refs: list[ObjectRef]
    is_single: bool  # A member's key is its name alone.
    columns: Columns = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)  # The top-level folders that ImageFolder would see.
    parquet: CopiedColumns = field(default_factory=CopiedColumns)

    def __len__(self) -> int:
        return len(self.columns["name"])

    def has_verdict(self, *reasons: SkipReason | None) -> NDArray[np.bool_]:
        """Return a mask of the members that the filter skips for one of `reasons`, or accepts for None."""
        return np.isin(self.columns["verdict"].to_numpy(), [_VERDICT_NUMBERS[reason] for reason in reasons])

    def keys(self, rows: IntArray, names: pa.Array | None = None) -> pa.Array:
        """Return the keys of the members `rows`, or the keys that `names` would have in the same archives."""
        names = self.columns["name"].take(rows) if names is None else names
        if self.is_single:
            return names
        archives = pa.array([ref.key for ref in self.refs], names.type).take(self._archive_numbers(rows))
        return pc.binary_join_element_wise(archives, names, pa.scalar("/", names.type))

    def keys_with_members(self) -> list[str]:
        """Return the keys of the archives in which any member was found."""
        return [self.refs[number].key for number in pc.unique(self.columns["archive_number"]).to_pylist()]

    def index_columns(self, rows: IntArray) -> Columns:
        """Return the index's columns that say where the members `rows` lie, but for `source`."""
        numbers = self._archive_numbers(rows)
        columns = {
            "key": self.keys(rows),
            "size": self.columns["size"].take(rows),
            "etag": pa.array([ref.etag for ref in self.refs], schema.COLUMNS["etag"]).take(numbers),
            "archive": pa.DictionaryArray.from_arrays(
                numbers, pa.array([ref.key for ref in self.refs], pa.string())
            ),
            "archive_size": pa.array([ref.size for ref in self.refs], pa.int64()).take(numbers),
            **{name: self.columns[name].take(rows) for name in schema.MEMBER_COLUMNS if name in self.columns},
        }
        if (checksums := self.columns[schema.CHECKSUM]).null_count < len(checksums):
            columns[schema.CHECKSUM] = checksums.take(rows)
        return columns

    def count_skipped(self, rows: IntArray, summary: Summary, reason: SkipReason | None = None) -> None:
        """Count the members `rows` as skipped for `reason`, or else for the filter's reason to skip each."""
        verdicts = self.columns["verdict"].to_numpy()[rows]
        if reason:
            verdicts = np.full(len(rows), _VERDICT_NUMBERS[reason])
        for verdict in np.unique(verdicts):
            if skip_reason := _VERDICTS[verdict]:
                skipped = rows[verdicts == verdict]
                summary.skip(skip_reason, self.keys(skipped[:1])[0].as_py(), len(skipped))

    def _archive_numbers(self, rows: IntArray) -> pa.Array:
        return self.columns["archive_number"].take(rows)


def collect_members(
    stores: StoreFactory,
    named: NamedArchives,
    key_filter: KeyFilter,
    summary: Summary,
    options: ScanOptions,
    on_progress: ScanProgress = lambda *_: None,
) -> MemberTable:
    """Scan the archives that may hold wanted members, and return all their members."""
    members = MemberTable([], named.is_single)
    splits: dict[str, str] = {}
    for archive in named.archives:
        reason = None if named.is_single else key_filter.archive_skip_reason(archive.key)
        if reason or archive.archived:
            summary.skip(reason or SkipReason.ARCHIVED, archive.key)
        elif options.update and options.update.keeps(archive):
            key_filter.note_unseen_keys()
            splits = splits or splits_of([archive.key])
        else:
            members.refs.append(ObjectRef(archive.key, archive.size, archive.etag))
    chunks = {column.name: [pa.array([], column.type)] for column in _TYPES}
    formats, row_count = Counter[str](), 0
    with (
        stores.opened(named.folder) as store,
        contextlib.closing(scan_archives(store, named.folder, members.refs, options, on_progress)) as scans,
    ):
        for number, (ref, contents) in enumerate(scans):
            prefix = "" if members.is_single else f"{ref.key}/"
            if contents.format == "Parquet" and contents.columns is None:
                if contents.list_columns:
                    summary.skip(SkipReason.IMAGE_LISTS, f"{ref.key}, in '{contents.list_columns[0]}'")
                else:
                    summary.skip(SkipReason.NO_IMAGE_COLUMN, ref.key)
                continue
            formats[contents.format] += 1
            table = _without_duplicates(ref.key, contents)
            if (row_count := row_count + len(table)) > schema.MAX_ROWS:
                raise BadIndexError(f"There are more than {schema.MAX_ROWS:,} members. Index them in parts.")
            summary.merge(contents.summary, prefix)
            columns_rows = members.parquet.add(ref.key, contents, table["name"])
            table = table.append_column("archive_number", pa.array(np.full(len(table), number, np.int32)))
            table = table.append_column(
                "verdict", _judge(table, contents, prefix, key_filter, members.folders)
            )
            table = table.append_column("columns_row", columns_rows)
            if options.one_split and pc.min(table["verdict"]).as_py() == _VERDICT_NUMBERS[None]:
                splits |= splits_of([ref.key])
                if len(splits) > 1:
                    raise BadIndexError(describe_splits(splits) + " To take all, use a pattern such as '**'.")
            for name in chunks:
                chunks[name] += table[name].chunks
    for name in _TYPES.names:
        members.columns[name] = pa.concat_arrays(chunks.pop(name))
        pa.default_memory_pool().release_unused()
    summary.unmatched_globs = list(key_filter.unmatched_globs)
    if formats:
        files = ", ".join(f"{count:,} {name} file{'s' * (count > 1)}" for name, count in formats.items())
        summary.notes.insert(0, ("archives", f"{files}, with {row_count:,} members"))
    return members


def splits_of(keys: list[str]) -> dict[str, str]:
    """Return one of the archives `keys` for each split, such as "train", that their names mention."""
    return {match[1]: key for key in reversed(keys) if (match := _SPLIT_NAME.search(key.lower()))}


def describe_splits(splits: dict[str, str]) -> str:
    return (
        f"The archives {abbreviate_list(sorted(splits.values()))} seem to be different splits. To take one, "
        "end the source with a pattern such as 'train-*'."
    )


def members_below(folder: str, stores: StoreFactory) -> tuple[str, Columns] | None:
    """Return the source and the rows of the files in `folder`, if it lies in an archive: `masks.zip/a/`."""
    if not (match := re.match(r"(?is)(.*[^/]/)([^/]+\.(?:tar|zip))/", folder)):
        return None
    if not (archive := stat_archive(match[1], match[2], stores)):
        return None
    named = NamedArchives(match[1], [archive], is_single=False)
    members = collect_members(stores, named, KeyFilter("*", keeps_empty_text=True), Summary(), ScanOptions())
    is_below = np.asarray(pc.starts_with(members.columns["name"], folder[match.end() :]))
    return named.folder, members.index_columns(np.flatnonzero(is_below & members.has_verdict(None)))


def _without_duplicates(key: str, contents: ArchiveContents) -> pa.Table:
    """Return an archive's members. Of those that share a name only the last is kept, as in unpacking."""
    table = contents.take_members()
    codes = schema.as_array(table["name"]).dictionary_encode().indices.to_numpy()
    is_last = np.zeros(len(table), bool)
    is_last[len(table) - 1 - np.unique(codes[::-1], return_index=True)[1]] = True
    if is_last.all():
        return table
    replaced = table["name"].filter(~is_last)
    contents.summary.skip(SkipReason.REPLACED, replaced[0].as_py(), len(replaced))
    kept = table.filter(is_last)
    if contents.format == "tar":
        _refuse_ambiguous_partners(key, kept["name"].to_pylist(), set(replaced.to_pylist()))
    return kept


def _refuse_ambiguous_partners(key: str, names: list[str], repeated: set[str]) -> None:
    """Raise for two samples with one stem, such as `0.jpg` and `0.png`, that each brought a `0.cls`."""

    def stem_of(name: str) -> str:
        return re.sub(STEM_AND_EXTENSION, r"\1", name)

    extensions = image_extensions()
    partners = {stem_of(name): name for name in repeated if not name.lower().endswith(extensions)}
    images: dict[str, list[str]] = {}
    for name in names:
        if name.lower().endswith(extensions) and (stem := stem_of(name)) in partners:
            images.setdefault(stem, []).append(name)
    for stem, found in images.items():
        if len(found) > 1 and not repeated.issuperset(found):
            problem = (
                f"has {partners[stem]} more than once, so {found[0]} or {found[1]} could get the wrong one"
            )
            raise archive_error(key, f"{problem}. Pack it again, with another name for each sample.")


def _judge(
    table: pa.Table, contents: ArchiveContents, prefix: str, key_filter: KeyFilter, folders: set[str]
) -> pa.Array:
    """Return the filter's verdict on each member, and add the top-level folders that count to `folders`."""
    is_image = contents.format == "Parquet"

    def judge(name: str, size: int) -> int:
        reason = key_filter.skip_reason(ListedObject(prefix + name, size, "", False), name, is_image)
        if reason is SkipReason.NOT_AN_IMAGE and name.lower().endswith(ARCHIVE_EXTENSIONS):
            reason = SkipReason.INNER_ARCHIVE
        folder, slash, _ = name.partition("/")
        if slash and not is_image and reason not in IGNORED_REASONS:
            folders.add(folder)
        return _VERDICT_NUMBERS[reason]

    for name in contents.folders:
        judge(name, 0)
    batches = (batch.to_pydict().values() for batch in table.select(["name", "size"]).to_batches())
    return pa.array((verdict for batch in batches for verdict in map(judge, *batch)), pa.int8())
