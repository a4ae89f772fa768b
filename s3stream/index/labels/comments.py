"""Comment lines in a label file. A key or a label may start with # too, so the listing has to decide."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.index.building.summary import IndexBuildSummary
from s3stream.index.building.templates import KeyTemplate
from s3stream.index.labels.keys import NO_MATCH, match_keys
from s3stream.index.labels.table import LabelFileTable


def without_comments(table: LabelFileTable) -> LabelFileTable:
    """Return the rows that are surely not comments, or all of them if there are none."""
    is_marked = _starts_with(table, "#")
    return table.take(np.flatnonzero(~is_marked)) if 0 < is_marked.sum() < len(is_marked) else table


def drop_comments(
    table: LabelFileTable,
    key: str,
    keys: pa.Array,
    source: str,
    template: KeyTemplate | None,
    summary: IndexBuildSummary,
) -> LabelFileTable:
    """Drop the rows that start with # and whose `key` column names no object."""
    is_marked = _starts_with(table, "#")
    if not is_marked.any():
        return table
    matches = match_keys(table.text(key), keys, source, template)
    is_comment = is_marked & (matches == NO_MATCH)
    if is_comment.all():
        return table  # The error for a file that names no object says more.
    # A row that was commented out still names its object, if the # is not a part of the key.
    is_doubtful = is_marked & ~is_comment
    if key == next(iter(table.columns)):
        is_doubtful[is_doubtful] = ~np.asarray(pc.match_substring(keys.take(matches[is_doubtful]), "#"))
        is_comment |= is_doubtful & _starts_with(table, "# ")
    else:
        is_comment |= is_doubtful & _starts_with(table, "# ") & _is_usual_without_mark(table, is_marked)
    if len(doubtful := np.flatnonzero(is_doubtful & ~is_comment)) and not is_marked.all():
        summary.warnings.append(
            f"A row that starts with # ({table.describe_row(doubtful[0])}) names an image, and is kept. "
            "If it is a comment, remove it."
        )
    if len(comments := np.flatnonzero(is_comment)):
        summary.notes.append(("labels", f"comments are skipped, such as {table.describe_row(comments[0])}"))
    return table.take(np.flatnonzero(~is_comment))


def _is_usual_without_mark(table: LabelFileTable, is_marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the rows whose first cell, less its #, is a number or another row's value, unlike `# 1 grade`."""
    first = next(iter(table.columns.values()))
    bare = pc.utf8_ltrim(first, "# ")
    is_usual = pc.or_(pc.is_in(bare, first.filter(~is_marked)), pc.utf8_is_digit(bare))
    return np.asarray(is_usual.fill_null(False))


def _starts_with(table: LabelFileTable, text: str) -> NDArray[np.bool_]:
    first = next(iter(table.columns.values()), None)
    if not table.is_text or first is None or first.type != pa.large_string():
        return np.zeros(len(table.row_numbers), bool)
    return np.asarray(pc.starts_with(first, text).fill_null(False))
