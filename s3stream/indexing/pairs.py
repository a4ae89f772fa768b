"""Pairs, which give each image a partner object, such as its mask."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import schema
from s3stream.index.relocation import shared_folder
from s3stream.indexing.archives.member_table import members_below
from s3stream.indexing.archives.samples import ArchiveSamples
from s3stream.indexing.inventory import Inventory
from s3stream.indexing.listing import Columns, list_objects, take_rows
from s3stream.indexing.selection import KeyFilter
from s3stream.indexing.summary import SkipReason, Summary, abbreviate_list
from s3stream.indexing.templates import KeyTemplate, escape_for_arrow, join_texts, remove_pattern
from s3stream.store import StoreFactory, as_folder, at_commit_of, beside, scheme_of

PairOption = Mapping[str, str] | str | Iterable[str] | None


class FoundPartners(NamedTuple):
    """The files among which a pair's partners were looked for."""

    folder: str  # This says where, for messages.
    source: str  # The keys in `columns` are relative to this.
    columns: Columns
    matches: pa.Array  # For each image, this is its partner's row in `columns`, or null.
    archived: bool = False  # Some files in the folder are in GLACIER, and so are not among `columns`.


class PairRule:
    """One `--pair NAME=TEMPLATE` option: the rule that finds each image's partner, such as its mask."""

    def __init__(
        self,
        name: str,
        template: str,
        source: str,
        label_columns: list[str] | None,
        is_optional: bool,
        in_archive: bool,
    ) -> None:
        taken = {*schema.COLUMNS, *schema.MULTI_LABEL_COLUMNS, "row", *(label_columns or ())}
        if not re.fullmatch(r"[^\W\d]\w*", name) or taken & {name, *schema.pair_columns(name)}:
            raise UsageError(f"A pair needs a plain name that no column has, such as mask, not {name!r}.")
        self._source, self._is_optional = source, is_optional
        self.name, template = name, template.removeprefix("./")
        prefix = template[: template.partition("{")[0].rfind("/") + 1]  # The folders before the first field.
        self._template = KeyTemplate(template[len(prefix) :], "--pair", label_columns)
        self._paths = []  # These are the partners' folders relative to the images', if the template is.
        if scheme_of(prefix) or prefix.startswith("/"):
            self._folders = [at_commit_of(source, as_folder(prefix))]
        else:  # The partners' folder may be inside the source, or next to it.
            self._paths = [prefix, f"../{prefix}"] if prefix and not prefix.startswith("../") else [prefix]
            self._folders = [folder for path in self._paths if (folder := beside(source, path))]
        self._too_high = UsageError(printable(f"The template '{template}' leads above the top of {source}."))
        if not (self._folders or in_archive):
            raise self._too_high
        first, pattern = next(iter(self._folders), ""), self._template.pattern()
        subfolder = first.removeprefix(source)
        is_inside = first.startswith(source) and (subfolder or pattern)
        # Keys below the source that match this regular expression are partners, and so are not samples.
        self.pattern = re.escape(subfolder) + (pattern or ".*") if is_inside else None

    def attach(
        self,
        objects: Columns,
        lister: StoreFactory | Inventory,
        summary: Summary,
        stores: StoreFactory,
        samples: ArchiveSamples | None,
    ) -> None:
        """Add columns for each image's paired file, such as a mask, to `objects`.

        An image with no partner is dropped, unless the pair is optional. Then the partner's key is empty.
        """
        if not objects.keys().isdisjoint(schema.pair_columns(self.name)):
            raise UsageError(f"The archives already give a column the name {self.name!r}. Rename the pair.")
        folder, source, partners, matches, _ = self.find(objects, lister, stores, samples)
        if matches.null_count:
            row = pc.index(matches.is_null(), True).as_py()
            expected = self._template.fill(objects["key"], objects)[row]
            example = f"{objects['key'][row]}, whose {self.name} would be {folder}{expected}"
            if matches.null_count == len(matches):
                keys = abbreviate_list(partners["key"][:3].to_pylist())
                found = f"That folder has {keys}" if keys else f"{' or '.join(self._folders)} has no objects"
                message = f"No image has a partner. An example is {example}. {found}."
                if not self._is_optional:
                    raise BadIndexError(printable(f"{message} Fix --pair."))
                summary.warnings.append(f"{message} Is --optional-pair right?")
            if self._is_optional:
                summary.notes.append(("pair", f"{matches.null_count:,} images have no {self.name}"))
            else:
                summary.skip(SkipReason.NO_PARTNER, example, matches.null_count)
                take_rows(objects, pc.indices_nonzero(matches.is_valid()))
                matches = matches.drop_null()
        positions = matches.drop_null().to_numpy()
        if len(sharing := np.flatnonzero(np.bincount(positions)[positions] > 1)):
            one, other = objects["key"].filter(pc.equal(matches, positions[sharing[0]]))[:2].to_pylist()
            problem = (
                f"{len(sharing):,} images share their {self.name} with another, as {one} and {other} do."
            )
            if self._template.drops_folders() and one.rpartition("/")[0] != other.rpartition("/")[0]:
                raise BadIndexError(
                    f"{printable(problem)} Use {{path}} in the template, which keeps their folders. If they "
                    "are to share it, index each folder by itself, and join the indexes with Index.concat."
                )
            summary.warnings.append(problem)
        take_rows(partners, matches)
        partners |= {name: partners[name].fill_null(empty) for name, empty in (("key", ""), ("size", 0))}
        partners = {"source": schema.constant_column(source, len(matches)), **partners}
        objects.update({schema.pair_column(self.name, column): values for column, values in partners.items()})
        summary.notes.append(("pair", f"{self.name}, in {folder}"))

    def find(
        self,
        objects: Columns,
        lister: StoreFactory | Inventory,
        stores: StoreFactory,
        samples: ArchiveSamples | None,
    ) -> FoundPartners:
        """Look for each image's partner in the source's own archives, and else in the template's folder."""
        members = self._match_members(objects, samples) if samples else None
        return members or self._match_objects(objects, lister, stores, samples)

    def _match_members(self, objects: Columns, samples: ArchiveSamples) -> FoundPartners | None:
        """Look for the partners in the source's own archives. Return None if no image has one there."""
        for images_folder, folder in self._inner_folders(samples.inner_names(objects)):
            fill = partial(self._fill_below, objects, images_folder, folder)
            rows = samples.find_partners(objects, fill).dictionary_encode()
            if len(rows.dictionary):
                partners = samples.members.index_columns(rows.dictionary)
                return FoundPartners(folder or "the archives", self._source, partners, rows.indices)
        return None

    def _inner_folders(self, names: pa.Array) -> Iterator[tuple[str, str]]:
        """Yield each folder in the archives that could stand for the source, with its partners' folder.

        So the template for an unpacked `train/images` also fits the archive, with --include 'train/images/*'.
        """
        if self._folders and self._folders[0].startswith(self._source):
            yield "", self._folders[0].removeprefix(self._source)
        shared = shared_folder([name or "" for name in pc.min_max(names).as_py().values()])
        while shared:
            yield from (
                (shared, folder[1:]) for path in self._paths if (folder := beside(f"/{shared}", path))
            )
            shared = shared_folder([shared[:-1]])

    def _fill_below(self, objects: Columns, images_folder: str, folder: str, keys: pa.Array) -> pa.Array:
        relative = remove_pattern(keys, f"^{escape_for_arrow(images_folder)}")
        return join_texts(folder, self._template.fill(relative, objects))

    def _match_objects(
        self,
        objects: Columns,
        lister: StoreFactory | Inventory,
        stores: StoreFactory,
        samples: ArchiveSamples | None,
    ) -> FoundPartners:
        """Look for the partners in their folder, which may be an archive, as `masks.zip/` is."""
        if not self._folders:
            raise self._too_high
        for folder in self._folders:
            partners, _, folder_summary, _ = list_objects(
                lister, folder, KeyFilter("*", keeps_empty_text=True)
            )
            source, names = folder, partners["key"]
            if folder_summary.listed:
                break
            if archived := members_below(folder, stores):
                source, partners = archived
                names = pc.utf8_slice_codeunits(partners["key"], len(folder) - len(source))
                break
        spellings = samples.spellings(objects) if samples else [objects["key"]]
        attempts = (pc.index_in(self._template.fill(keys, objects), names) for keys in spellings)
        matches = min(attempts, key=lambda rows: rows.null_count)
        return FoundPartners(folder, source, partners, matches, SkipReason.ARCHIVED in folder_summary.skipped)


def parse_pairs(
    required: PairOption, optional: PairOption, source: str, label_columns: list[str] | None, in_archive: bool
) -> list[PairRule]:
    """Return a rule for each pair. Each option is a {name: template} dict, or NAME=TEMPLATE strings."""
    texts = [(text, False) for text in _as_texts(required)] + [(text, True) for text in _as_texts(optional)]
    if len({text.partition("=")[0] for text, _ in texts if "=" in text}) != len(texts):
        raise UsageError("Write each pair as NAME=TEMPLATE with its own name, as in mask='masks/{stem}.png'.")
    return [
        PairRule(*text.partition("=")[::2], source, label_columns, is_optional, in_archive)
        for text, is_optional in texts
    ]


def _as_texts(option: PairOption) -> list[str]:
    if isinstance(option, Mapping):
        return [f"{name}={template}" for name, template in option.items()]
    return [option] if isinstance(option, str) else [str(text) for text in option or ()]
