"""What indexing found besides the rows."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from s3stream.errors import printable


class Reason(enum.Enum):
    EXCLUDED = "matched by --exclude"
    NOT_INCLUDED = "not matched by --include"
    MARKER = "folder markers"
    NOT_AN_IMAGE = "without an image extension"
    PARTNER = "named like the partners of --pair"
    NOT_UTF8 = "with a name that is not UTF-8"
    EMPTY = "empty (zero bytes)"
    ARCHIVED = "archived (GLACIER or DEEP_ARCHIVE)"
    AT_ROOT = "outside the class folders"
    NO_ROW = "objects with no row in the labels"
    NO_OBJECT = "rows with no object"
    EMPTY_LABEL = "rows with an empty label"
    REPEATED = "rows that repeat an earlier key"
    NO_PARTNER = "with no partner"


_EXPECTED = (
    Reason.EXCLUDED,
    Reason.NOT_INCLUDED,
    Reason.MARKER,
    Reason.NOT_AN_IMAGE,
    Reason.PARTNER,
    Reason.AT_ROOT,
)


@dataclass
class Summary:
    listed: int = 0
    left_out: dict[Reason, tuple[int, str]] = field(default_factory=dict)
    """How many, and examples."""
    empty_classes: list[str] = field(default_factory=list)
    unmatched_globs: list[str] = field(default_factory=list)
    choices: list[tuple[str, str]] = field(default_factory=list)
    """What was worked out for the user, such as a label file's columns, each with its topic."""
    doubts: list[str] = field(default_factory=list)
    """Sentences on what may not be as the user meant it."""

    def leave_out(self, reason: Reason, example: str, count: int = 1) -> None:
        before, first = self.left_out.get(reason, (0, example))
        self.left_out[reason] = (before + count, min(first, example))  # Pages come in no fixed order.

    def glob_advice(self) -> str:
        return (
            f"No key matches {abbreviate_list(self.unmatched_globs)}. "
            "A glob must match the whole key below the prefix, as 'cat/*' does."
        )

    def explain(self, reasons: Iterable[Reason] = Reason) -> list[str]:
        counted = [(reason, *self.left_out[reason]) for reason in reasons if reason in self.left_out]
        return [
            f"{count:,} {reason.value}" + (f", such as {printable(example)}" if example else "")
            for reason, count, example in counted
        ]

    def surprises(self) -> list[str]:
        """For a program, which shows no summary: what neither the user nor ImageFolder would have done."""
        found = [
            f"left out {line}" for line in self.explain(each for each in Reason if each not in _EXPECTED)
        ]
        if self.empty_classes:
            found.append(f"kept the labels of folders with no image: {abbreviate_list(self.empty_classes)}")
        return found


def abbreviate_list(names: list[str], most: int = 5) -> str:
    shown = printable(", ".join(name[:200] for name in names[:most]))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
