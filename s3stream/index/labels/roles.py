"""Which column holds the keys, and which the labels."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import UsageError
from s3stream.index.labels import matching
from s3stream.index.labels.names import KEY_NAMES, LABEL_NAMES
from s3stream.index.labels.sheet import Sheet, plain
from s3stream.index.summary import some_of
from s3stream.index.templates import Template

_KINDS_OF_KEY = ("string", "int", "uint", "double", "large_string", "dictionary")


def key_column(sheet: Sheet, label: str | None, keys: pa.Array, template: Template | None) -> str:
    """The one whose values name the objects. Where several or none do, its name decides."""
    names = [
        n for n, values in sheet.columns.items() if n != label and str(values.type).startswith(_KINDS_OF_KEY)
    ]
    if len(names) > 1:
        texts = {name: sheet.text(name) for name in names}
        scores = matching.likeness(
            {n: template.fill(t, {}) for n, t in texts.items()} if template else texts, keys
        )
        if best := max(scores.values()):
            names = [name for name in names if scores[name] > best / 2]
        for is_likely in (
            lambda name: pc.all(pc.match_substring_regex(texts[name][:100], r"\.[A-Za-z]\w*$|^$")).as_py(),
            lambda name: plain(name) in KEY_NAMES,
            lambda name: plain(name) not in LABEL_NAMES,
        ):
            names = list(filter(is_likely, names)) or names
    if len(names) == 1 or (names and not sheet.has_header):
        return names[0]
    raise UsageError(
        f"{sheet.name} has the columns {sheet.column_list()}. Say which one names the images with "
        "--key-column" + (f": {some_of(names)} might." if 1 < len(names) < len(sheet.columns) else ".")
    )


def label_column(sheet: Sheet, key: str) -> str | None:
    """None for a plain list of keys."""
    others = [name for name in sheet.columns if name != key]
    if sheet.has_header:  # pandas writes its row numbers under no name.
        others = [name for name in others if not name.startswith(("column_", "Unnamed: "))]
    likely = [name for name in others if plain(name) in LABEL_NAMES] or others
    if len(likely) > 1:
        raise UsageError(
            f"{sheet.name} has the columns {sheet.column_list()}. Say which one holds the labels with "
            "--label-column. With --label-column none they are all kept, for the dataset's target=."
        )
    return likely[0] if likely else None
