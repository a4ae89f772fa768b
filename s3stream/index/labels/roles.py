"""Which column holds the keys, and which the labels."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import UsageError
from s3stream.index.building.selection import IMAGE_EXTENSIONS
from s3stream.index.building.summary import abbreviate_list
from s3stream.index.labels import matching
from s3stream.index.labels.names import IMAGE_NAMES, KEY_NAMES, LABEL_NAMES
from s3stream.index.labels.sheet import Sheet, plain
from s3stream.index.templates import Template

_FILE = f"(?i)[.]({'|'.join(each[1:] for each in IMAGE_EXTENSIONS)})$"
_KINDS_OF_KEY = ("string", "int", "uint", "double", "large_string", "dictionary")


def key_column(sheet: Sheet, label: str | None, keys: pa.Array, template: Template | None) -> str:
    """Of those that can be meant, the one whose values name the objects."""
    names = [
        n for n, values in sheet.columns.items() if n != label and str(values.type).startswith(_KINDS_OF_KEY)
    ]
    if len(names) > 1:
        texts = {name: sheet.text(name) for name in names}
        # Serial numbers and labels match 1.jpg and 2.jpg by chance, so what a column is comes first.
        files = [name for name in names if pc.any(pc.match_substring_regex(texts[name][:100], _FILE)).as_py()]
        if files:
            names = [name for name in names if name in files or not _are_numbers(texts[name])]
        names = [name for name in names if plain(name) not in LABEL_NAMES] or names
        if any(plain(name) in IMAGE_NAMES for name in names):
            names = [name for name in names if plain(name) in IMAGE_NAMES or not _are_numbers(texts[name])]
        values = {name: template.fill(texts[name], {}) if template else texts[name] for name in names}
        scores = matching.likeness(values, keys)
        if best := max(scores.values()):
            names = [name for name in names if scores[name] > best / 2]
        names = [name for name in names if name in files] or names
        names = [name for name in names if plain(name) in KEY_NAMES] or names
    if len(names) == 1 or (names and not sheet.has_header):
        return names[0]
    raise UsageError(
        f"{sheet.name} has the columns {sheet.column_list()}. Say which one names the images with "
        "--key-column"
        + (f": {abbreviate_list(names)} might." if 1 < len(names) < len(sheet.columns) else ".")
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


def _are_numbers(texts: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts[:100], r"^\d*$")).as_py())
