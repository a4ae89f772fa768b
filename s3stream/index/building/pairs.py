"""Finding each image's partner, such as its mask."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError, printable
from s3stream.index import schema
from s3stream.index.building.listing import Columns, Pages, gather, reorder
from s3stream.index.building.selection import Selection
from s3stream.index.building.summary import Reason, Summary, abbreviate_list
from s3stream.index.templates import Template
from s3stream.store import as_folder, beside, scheme_of

PairOption = Mapping[str, str] | str | Iterable[str] | None


class Pair:
    def __init__(self, name: str, template: str, source: str, columns: list[str]) -> None:
        taken = {*schema.COLUMNS, *schema.SEVERAL_LABELS, "row", *columns}
        if not re.fullmatch(r"[^\W\d]\w*", name) or taken & {name, *schema.columns_of(name)}:
            raise UsageError(f"A pair needs a plain name that no column has, such as mask, not {name!r}.")
        self.name, template = name, template.removeprefix("./")
        fixed = template[: template.partition("{")[0].rfind("/") + 1]
        self._template = Template(template[len(fixed) :], "--pair", columns)
        if scheme_of(fixed) or fixed.startswith("/"):
            self._folders = [as_folder(fixed)]
        else:
            # Masks lie in a folder within the source, or in one next to it.
            places = [fixed, f"../{fixed}"] if fixed and not fixed.startswith("../") else [fixed]
            self._folders = [folder for place in places if (folder := beside(source, place))]
        if not self._folders:
            raise UsageError(printable(f"The template '{template}' leads above the top of {source}."))
        inner, pattern = self._folders[0].removeprefix(source), self._template.pattern()
        is_within = self._folders[0].startswith(source) and (inner or pattern)
        self.pattern = re.escape(inner) + (pattern or ".*") if is_within else None
        """Of the keys below the source that are partners, and so no samples."""

    def attach(self, objects: Columns, pages: Pages, summary: Summary) -> None:
        """Adds the partners' columns, and drops the rows that have none."""
        for folder in self._folders:
            partners, _, listed = gather(pages, folder, Selection("*", None))
            if listed.listed:
                break
        wanted = self._template.fill(objects["key"], objects)
        found = pc.index_in(wanted, partners["key"])
        lone = pc.indices_nonzero(found.is_null())
        if len(lone):
            first = lone[0].as_py()
            example = f"{objects['key'][first]}, whose {self.name} would be {folder}{wanted[first]}"
            if len(lone) == len(found):
                there = (
                    abbreviate_list(partners["key"][:3].to_pylist())
                    or f"nothing, in {' or '.join(self._folders)}"
                )
                raise BadIndexError(
                    printable(f"No image has a partner, such as {example}. There is {there}. Correct --pair.")
                )
            summary.leave_out(Reason.NO_PARTNER, example, len(lone))
            reorder(objects, pc.indices_nonzero(found.is_valid()))
        places = found.drop_null().to_numpy()
        if len(shared := np.flatnonzero(np.bincount(places)[places] > 1)):
            one, other = objects["key"].take(np.flatnonzero(places == places[shared[0]])[:2]).to_pylist()
            summary.doubts.append(
                f"{len(shared):,} images share their {self.name} with another, as {one} and {other} do. If "
                f"they should not, use {{path}} in the template, which keeps their folders."
            )
        reorder(partners, places)
        partners = {"source": schema.repeated(folder, len(partners["key"])), **partners}
        objects.update({schema.column_of(self.name, column): values for column, values in partners.items()})
        summary.choices.append(("pair", f"{self.name}, in {folder}"))


def parse_pairs(option: PairOption, source: str, columns: list[str]) -> list[Pair]:
    """From a dict, or from the command line's NAME=TEMPLATE."""
    if isinstance(option, Mapping):
        texts = [f"{name}={template}" for name, template in option.items()]
    else:
        texts = [option] if isinstance(option, str) else [str(each) for each in option or ()]
    named = dict(text.split("=", 1) for text in texts if "=" in text)
    if len(named) != len(texts):
        raise UsageError(
            "Write each pair as NAME=TEMPLATE, such as mask='masks/{stem}.png', and each name once."
        )
    return [Pair(name, template, source, columns) for name, template in named.items()]
