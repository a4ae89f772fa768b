"""The summary that the user gets after an index is built."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from s3stream.errors import printable


class SkipReason(enum.Enum):
    """Why an object or a label file's row is not indexed. Messages put a count before the value."""

    EXCLUDED = "matched by --exclude"
    NOT_INCLUDED = "not matched by --include"
    FOLDER_MARKER = "folder markers"
    NOT_AN_IMAGE = "without an image extension"
    OTHER_FORMAT = "images in class folders that ImageFolder leaves out too (--include takes them)"
    PARTNER = "named like the files of --pair or --boxes"
    NOT_UTF8 = "with a name that is not UTF-8"
    EMPTY = "empty (zero bytes)"
    ARCHIVED = "archived (GLACIER or DEEP_ARCHIVE)"
    AT_ROOT = "outside the class folders"
    NO_ROW = "objects with no row in the labels"
    NO_OBJECT = "rows with no object"
    EMPTY_LABEL = "rows with an empty label"
    DUPLICATE_KEY = "rows that repeat an earlier key"
    NO_PARTNER = "with no partner"
    NOT_ANNOTATED = "images that the annotations do not mention"
    COCO_IMAGE_MISSING = "images of the COCO file that the source lacks"
    UNUSED_ANNOTATION = "annotation files with no image"
    UNPAIRED = "named like partners, but with no sample"
    SYSTEM_FILE = "left by an operating system"
    NOT_A_FILE = "devices or pipes"
    SPARSE = "sparse members, which do not lie in one piece (pack them without --sparse)"
    BROKEN_LINK = "links to no file in their archive"
    ZIP_LINK = "links in a zip file (pack it without --symlinks)"
    REPLACED = "replaced by a later member of the same name"
    COMPRESSED_TAR = "compressed tar files, which cannot be read at random"
    INNER_ARCHIVE = "archives inside an archive, which must be taken out of it first"
    NO_IMAGE_COLUMN = "Parquet files with no column of images"
    IMAGE_LISTS = "Parquet files whose nested bytes are not one image, or one list of images, in each row"
    NO_IMAGE_BYTES = "Parquet rows with no image bytes"


# The user asked for these, or ImageFolder would skip them too, so `build_index` does not warn about them.
_EXPECTED = (
    SkipReason.EXCLUDED,
    SkipReason.NOT_INCLUDED,
    SkipReason.FOLDER_MARKER,
    SkipReason.NOT_AN_IMAGE,
    SkipReason.OTHER_FORMAT,
    SkipReason.PARTNER,
    SkipReason.AT_ROOT,
    SkipReason.SYSTEM_FILE,
    SkipReason.NOT_A_FILE,
    SkipReason.NO_IMAGE_COLUMN,
)
_MAX_ARCHIVE_WARNINGS = 5


@dataclass
class Summary:
    """What happened while an index was built: what was skipped, what was detected, and what looks wrong."""

    listed: int = 0
    skipped: dict[SkipReason, tuple[int, str]] = field(default_factory=dict)  # A count and an example.
    empty_classes: list[str] = field(default_factory=list)
    unmatched_globs: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # A topic, and what was detected about it.
    warnings: list[str] = field(default_factory=list)

    def skip(self, reason: SkipReason, example: str, count: int = 1) -> None:
        # Pages arrive in no fixed order, so the smallest example is kept, to make the summary repeatable.
        total, smallest = self.skipped.get(reason, (0, example))
        self.skipped[reason] = (total + count, min(smallest, example))

    def merge(self, other: "Summary", prefix: str) -> None:
        """Add the summary of one archive. `prefix` turns the names of its members into keys."""
        for reason, (count, example) in other.skipped.items():
            self.skip(reason, prefix + example, count)
        self.notes += [note for note in other.notes if note not in self.notes]
        self.warnings += other.warnings[: max(0, _MAX_ARCHIVE_WARNINGS - len(self.warnings))]

    def glob_advice(self) -> str:
        return (
            f"No listed key matches {abbreviate_list(self.unmatched_globs)}. "
            "A glob must match the whole key below the prefix, with its folders and any archive's name."
        )

    def describe_skipped(self, reasons: Iterable[SkipReason] = SkipReason) -> list[str]:
        """Return a line for each of `reasons` that caused a skip, like "2 folder markers, such as cat/"."""
        counted = [(reason, *self.skipped[reason]) for reason in reasons if reason in self.skipped]
        return [
            f"{count:,} {reason.value}" + (f", such as {printable(example)}" if example else "")
            for reason, count, example in counted
        ]

    def as_warning(self, source: str) -> str:
        """Return the text of `build_index`'s warning about unexpected skips and other problems, or ""."""
        unexpected = [reason for reason in SkipReason if reason not in _EXPECTED]
        events = [f"left out {line}" for line in self.describe_skipped(unexpected)]
        if self.empty_classes:
            events.append(f"kept the labels of folders with no image: {abbreviate_list(self.empty_classes)}")
        opening = [f"Indexing {source} {'; '.join(events)}."] if events else []
        globs = [self.glob_advice()] if self.unmatched_globs else []
        return printable(" ".join(opening + self.warnings + globs))


def quote(text: str) -> str:
    """Return the start of a user's text in quotes, for a message."""
    return f"'{printable(text[:80])}'"


def abbreviate_list(names: Sequence[str], most: int = 5) -> str:
    """Join the first `most` names for a message, and say how many more there are."""
    shown = printable(", ".join(name[:200] for name in names[:most]))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
