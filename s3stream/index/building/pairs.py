"""Pairs, which give each image a partner object, such as its mask."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import schema
from s3stream.index.building.inventory import S3InventoryReport
from s3stream.index.building.listing import Columns, list_objects, take_rows
from s3stream.index.building.selection import KeyFilter
from s3stream.index.building.summary import IndexBuildSummary, SkipReason, abbreviate_list
from s3stream.index.building.templates import KeyTemplate
from s3stream.store import StoreFactory, as_folder, beside, scheme_of

PairOption = Mapping[str, str] | str | Iterable[str] | None


class PartnerFileRule:
    """One `--pair NAME=TEMPLATE` option: the rule that finds each image's partner, such as its mask."""

    def __init__(self, name: str, template: str, source: str, label_columns: list[str]) -> None:
        taken = {*schema.COLUMNS, *schema.MULTI_LABEL_COLUMNS, "row", *label_columns}
        if not re.fullmatch(r"[^\W\d]\w*", name) or taken & {name, *schema.pair_columns(name)}:
            raise UsageError(f"A pair needs a plain name that no column has, such as mask, not {name!r}.")
        self.name, template = name, template.removeprefix("./")
        prefix = template[: template.partition("{")[0].rfind("/") + 1]  # The folders before the first field.
        self._template = KeyTemplate(template[len(prefix) :], "--pair", label_columns)
        if scheme_of(prefix) or prefix.startswith("/"):
            self._folders = [as_folder(prefix)]
        else:  # The partners' folder may be inside the source, or next to it.
            paths = [prefix, f"../{prefix}"] if prefix and not prefix.startswith("../") else [prefix]
            self._folders = [folder for path in paths if (folder := beside(source, path))]
        if not self._folders:
            raise UsageError(printable(f"The template '{template}' leads above the top of {source}."))
        subfolder, pattern = self._folders[0].removeprefix(source), self._template.pattern()
        is_inside = self._folders[0].startswith(source) and (subfolder or pattern)
        # Keys below the source that match this regular expression are partners, and so are not samples.
        self.pattern = re.escape(subfolder) + (pattern or ".*") if is_inside else None

    def attach(
        self, objects: Columns, lister: StoreFactory | S3InventoryReport, summary: IndexBuildSummary
    ) -> None:
        """Add columns for each image's paired file, such as a mask, to `objects`. Drop unpaired images."""
        for folder in self._folders:
            partners, _, folder_summary = list_objects(lister, folder, KeyFilter("*"))
            if folder_summary.listed:
                break
        expected_keys = self._template.fill(objects["key"], objects)
        matches = pc.index_in(expected_keys, partners["key"])
        if matches.null_count:
            row = pc.index(matches.is_null(), True).as_py()
            example = f"{objects['key'][row]}, whose {self.name} would be {folder}{expected_keys[row]}"
            if matches.null_count == len(matches):
                keys = abbreviate_list(partners["key"][:3].to_pylist())
                found = f"That folder has {keys}" if keys else f"{' or '.join(self._folders)} has no objects"
                message = f"No image has a partner. An example is {example}. {found}. Fix --pair."
                raise BadIndexError(printable(message))
            summary.skip(SkipReason.NO_PARTNER, example, matches.null_count)
            take_rows(objects, pc.indices_nonzero(matches.is_valid()))
        positions = matches.drop_null().to_numpy()
        if len(sharing := np.flatnonzero(np.bincount(positions)[positions] > 1)):
            one, other = objects["key"].filter(positions == positions[sharing[0]])[:2].to_pylist()
            summary.warnings.append(
                f"{len(sharing):,} images share their {self.name} with another, as {one} and {other} do. If "
                f"they should not, use {{path}} in the template, which keeps their folders."
            )
        take_rows(partners, positions)
        partners = {"source": schema.constant_column(folder, len(positions)), **partners}
        objects.update({schema.pair_column(self.name, column): values for column, values in partners.items()})
        summary.notes.append(("pair", f"{self.name}, in {folder}"))


def parse_pairs(option: PairOption, source: str, label_columns: list[str]) -> list[PartnerFileRule]:
    """Return a rule for each entry of `pair`, which is a {name: template} dict or NAME=TEMPLATE strings."""
    if isinstance(option, Mapping):
        texts = [f"{name}={template}" for name, template in option.items()]
    else:
        texts = [option] if isinstance(option, str) else [str(text) for text in option or ()]
    templates = dict(text.split("=", 1) for text in texts if "=" in text)
    if len(templates) != len(texts):
        raise UsageError("Write each pair as NAME=TEMPLATE with its own name, as in mask='masks/{stem}.png'.")
    return [PartnerFileRule(name, template, source, label_columns) for name, template in templates.items()]
