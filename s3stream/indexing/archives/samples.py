"""`ArchiveSamples`, which turns the members of archives into rows like those of listed objects."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.index import schema
from s3stream.indexing.archives import member_labels
from s3stream.indexing.archives.contents import ScanOptions
from s3stream.indexing.archives.groups import LABEL_EXTENSION, group_members
from s3stream.indexing.archives.member_table import MemberTable, describe_splits, splits_of
from s3stream.indexing.columns.sizes import SIZE_COLUMNS
from s3stream.indexing.labels.column_roles import LABEL_NAMES
from s3stream.indexing.labels.table import normalise_name
from s3stream.indexing.listing import Columns, concat_rows, take_rows
from s3stream.indexing.summary import Summary, abbreviate_list
from s3stream.indexing.templates import key_part

# These columns follow the rows until they are labelled. No user's column has such a name.
_MEMBER_ROW, _CLS = "\0member", "\0cls"


class ArchiveSamples:
    """The samples in a source's archives, with their partners, their columns and their labels."""

    def __init__(self, members: MemberTable, source: str, summary: Summary) -> None:
        self.members, self._source, self._summary = members, source, summary
        self._names_in_index: dict[str, str] = {}  # A column is renamed if the index has its name.

    def join(self, loose: Columns, options: ScanOptions) -> Columns:
        """Return the rows of the `loose` objects, and after them those of the archives' samples."""
        members, summary = self.members, self._summary
        rows, partners = group_members(members, summary, options.update.partners if options.update else set())
        objects = {**members.index_columns(rows), _MEMBER_ROW: pa.array(rows)}
        for extension, partner_rows in partners.items():
            if extension.endswith(f".{LABEL_EXTENSION}"):
                objects[_CLS + extension] = members.columns["text"].take(partner_rows)
        if (label_rows := partners.pop(LABEL_EXTENSION, None)) is not None:
            objects[_CLS] = members.columns["text"].take(label_rows)
        names = {}
        for extension, partner_rows in partners.items():
            name = names[extension] = _free_name(extension, objects)
            columns = {"source": schema.constant_column(self._source, len(rows))}
            columns |= members.index_columns(partner_rows)
            objects |= {schema.pair_column(name, column): values for column, values in columns.items()}
        if names:
            grouping = ", ".join(f".{extension} is target={name!r}" for extension, name in names.items())
            summary.notes.append(("grouping", f"members that share a name are a sample: {grouping}"))
        self._add_columns(objects, members.parquet.take(members.columns["columns_row"].take(rows), summary))
        if options.sizes:
            objects |= {name: members.columns[name].take(rows) for name in SIZE_COLUMNS}
        described = sorted((extension for extension in names if f".{extension}".endswith(".json")), key=len)
        if options.json_fields and described:
            picked = members.columns["text"].take(partners[described[0]])
            keys = objects[schema.pair_column(names[described[0]], "key")]
            self._add_columns(objects, options.json_fields.columns(picked, keys, summary))
        if len(loose["key"]):
            take_rows(loose, pc.sort_indices(loose["key"]))
            objects = concat_rows(loose, objects)
        for name in names.values():
            source, key, size, _ = schema.pair_columns(name)
            member_labels.mark_lacking(objects, name, objects[key].is_null(), summary)
            objects[source] = schema.constant_column(self._source, len(objects[key]))
            objects[key], objects[size] = objects[key].fill_null(""), objects[size].fill_null(0)
        return objects

    def label(self, objects: Columns, request: member_labels.LabellingOptions) -> list[str]:
        """Label `objects` by their .cls members, a Parquet column or their folders. Return the classes."""
        summary, parquet = self._summary, self.members.parquet
        if request.wants_no_labels:
            return member_labels.leave_unlabelled(objects)
        if request.class_depth is None:
            columns = {column: objects[name] for column, name in self._names_in_index.items()}
            if request.column in self._label_members(objects):
                return self._label_by_member(objects, str(request.column), request)
            if chosen := member_labels.choose_label_column(
                columns, parquet.class_names, request.column, summary
            ):
                name = self._names_in_index[chosen]
                values = objects.pop(name) if chosen == "label" else objects[name]
                names = parquet.class_names.get(chosen)
                return member_labels.label_by_values(objects, values, chosen, names, request, summary)
            if only := self._only_label_member(objects):
                return self._label_by_member(objects, only, request)
        classes = member_labels.label_by_inner_folder(
            objects, objects[_MEMBER_ROW], self.members, request, summary
        )
        if not classes:
            self._warn_about_unused_labels(objects)
        return classes

    def finish(self, objects: Columns) -> None:
        """Remove the columns that were only needed for labelling, and complete the summary."""
        if len(splits := splits_of(pc.unique(objects["archive"]).drop_null().to_pylist())) > 1:
            self._summary.warnings.append(f"{describe_splits(splits)} They are all in this index.")
        for name in [name for name in objects if name.startswith(_CLS) and name != _CLS]:
            del objects[name]  # Those members are a pair too.
        objects.pop(_MEMBER_ROW)
        if _CLS in objects:  # Something else gave the labels.
            name = self._names_in_index[LABEL_EXTENSION] = _free_name(LABEL_EXTENSION, objects)
            objects[name] = objects.pop(_CLS)
            member_labels.mark_lacking(objects, name, objects[name].is_null(), self._summary)
        copied = {column: name for column, name in self._names_in_index.items() if name in objects}
        names = [name if name == column else f"{column} as {name}" for column, name in copied.items()]
        if names:
            self._summary.notes.append(("columns", abbreviate_list(names, 20)))

    def find_partners(self, objects: Columns, fill: Callable[[pa.Array], pa.Array]) -> pa.Array:
        """Return the row in `members` of each object's partner, or null. `fill` gives a partner's key.

        The template may spell keys, names in the image's own archive, or names in any archive.
        """
        members, own_rows = self.members, objects[_MEMBER_ROW]
        is_text = np.asarray(pc.ends_with(members.columns["name"], ".txt", ignore_case=True))
        rows = np.flatnonzero((members.columns["size"].to_numpy() > 0) | is_text)  # A caption may be empty.
        keys, names = members.keys(rows), self.inner_names(objects)
        expected = fill(names)
        attempts = [(fill(objects["key"]), keys), (expected, keys), (members.keys(own_rows, expected), keys)]
        candidates = members.columns["name"].take(rows)
        if _are_distinct(names) and _are_distinct(candidates.filter(pc.is_in(candidates, expected))):
            attempts.append((expected, candidates))
        found = (pa.array(rows).take(pc.index_in(*attempt)) for attempt in attempts)
        others = (pc.if_else(pc.equal(row, own_rows).fill_null(False), None, row) for row in found)
        return min(others, key=lambda partner_rows: partner_rows.null_count)

    def inner_names(self, objects: Columns) -> pa.Array:
        """Return each row's name inside its archive. A loose object has its key."""
        return pc.coalesce(self.members.columns["name"].take(objects[_MEMBER_ROW]), objects["key"])

    def spellings(self, objects: Columns) -> list[pa.Array]:
        """Return the ways to name the rows: as they would be unpacked, unless two would clash, and by key."""
        names = self.inner_names(objects)
        return [names, objects["key"]] if _are_distinct(names) else [objects["key"]]

    def _label_by_member(
        self, objects: Columns, extension: str, request: member_labels.LabellingOptions
    ) -> list[str]:
        self._summary.notes.append(("labels", f"from each sample's .{extension} member"))
        values = objects.pop(_CLS if extension == LABEL_EXTENSION else _CLS + extension)
        return member_labels.label_by_values(objects, values, extension, None, request, self._summary)

    def _label_members(self, objects: Columns) -> list[str]:
        """Return the extensions of the members that hold labels: `cls`, and any such as `output.cls`."""
        return [name.removeprefix(_CLS) or LABEL_EXTENSION for name in objects if name.startswith(_CLS)]

    def _only_label_member(self, objects: Columns) -> str | None:
        if _CLS in objects:
            return None if self._has_stray_labels(objects) else LABEL_EXTENSION
        extensions = self._label_members(objects)
        return extensions[0] if len(extensions) == 1 else None

    def _warn_about_unused_labels(self, objects: Columns) -> None:
        """Say what to pass if the samples have no classes, but a column or a partner is named like one."""
        columns = {
            column: name
            for column, name in self._names_in_index.items()
            if normalise_name(column) in LABEL_NAMES and not schema.is_score_column(name, objects[name].type)
        }
        partners = [
            name
            for name in schema.pair_names(list(objects))
            if normalise_name(name.partition(".")[0]) in LABEL_NAMES and name.endswith(("_", ".txt", ".json"))
        ]
        if choices := [*self._label_members(objects), *columns]:
            advice = f"For classes, pass --label-column {choices[0]}."
        elif choices := partners:
            advice = f"To read it, give the dataset target={choices[0]!r}."
        else:
            return
        self._summary.warnings.append(
            f"Every label is -1, because {abbreviate_list(choices)} is not taken for the label. {advice} "
            "If you want no labels, pass --label-column none."
        )

    def _has_stray_labels(self, objects: Columns) -> bool:
        """Return whether most samples have no .cls member, and lie in folders that can be their classes."""
        labels = objects[_CLS].filter(objects[_MEMBER_ROW].is_valid())
        if 2 * labels.null_count <= len(labels):
            return False
        return bool(pc.count_distinct(key_part(self.inner_names(objects), "dir")).as_py() > 1)

    def _add_columns(self, objects: Columns, columns: Columns) -> None:
        for column, values in columns.items():
            name = self._names_in_index[column] = _free_name(column, objects)
            objects[name] = values


def _are_distinct(texts: pa.Array) -> bool:
    return bool(pc.count_distinct(texts).as_py() == len(texts))


def _free_name(name: str, objects: Columns) -> str:
    return schema.free_name(name, {*objects, schema.CHECKSUM})
