"""The choice between the tables that one label file could be. The one that names the most objects wins."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s3stream.errors import BadIndexError, UsageError
from s3stream.index.building.templates import KeyTemplate
from s3stream.index.labels.column_roles import possible_key_columns
from s3stream.index.labels.keys import NO_MATCH, keys_with_names, match_keys
from s3stream.index.labels.table import LabelFileReading


def with_columns(
    interpretations: list[LabelFileReading], key: str | int | None, label: str | int | None
) -> list[LabelFileReading]:
    """Return the interpretations that have the columns that the user named. Raise if none has."""
    fitting, errors = [], []
    for interpretation in interpretations:
        table = interpretation.sample
        try:
            key_name = None if key is None else table.find_column(key, "--key-column")
            label_name = None if label is None else table.find_column(label, "--label-column")
        except UsageError as error:
            errors.append((len(table.columns), error))
            continue
        contradicts = table.key is not None and (key_name not in (None, table.key) or label_name == table.key)
        fitting.append((contradicts, interpretation))
    if not fitting:  # The table with the most columns gives the most useful message.
        raise max(errors, key=lambda error: error[0])[1]
    return [each for contradicts, each in fitting if not contradicts] or [each for _, each in fitting]


def choose_interpretation(
    interpretations: list[LabelFileReading],
    named: tuple[str | int | None, str | int | None],
    keys: pa.Array,
    source: str,
    template: KeyTemplate | None,
) -> LabelFileReading:
    """Return the first interpretation that names the most `keys`. `named` has the key and label columns."""
    if len(interpretations) == 1:
        return interpretations[0]
    candidates = [_key_candidates(each, *named) for each in interpretations]
    keys = keys_with_names([values for columns in candidates for values in columns], keys, template)

    def count_objects(values: pa.Array) -> int:
        try:
            matches = match_keys(values, keys, source, template)
        except BadIndexError:  # A value fits two objects. That is reported if this interpretation is chosen.
            return len(keys_with_names([values], keys, template)) // 2
        return len(np.unique(matches[matches != NO_MATCH]))

    scores = [max(map(count_objects, columns), default=0) for columns in candidates]
    mappings = [i for i, each in enumerate(interpretations) if each.sample.key]
    if not max(scores):  # The error that follows should quote the values that look the most like paths.
        paths = {i: pc.match_substring_regex(candidates[i][0], r"[\d./]").true_count for i in mappings}
        return interpretations[max(mappings, key=paths.__getitem__, default=0)]
    if sum(scores[i] > max(scores) / 2 for i in mappings) > 1:
        raise UsageError(
            f"{interpretations[0].sample.subject} could map images to labels, or labels to images. Pass "
            "--key-column 1 if its names are the images, or --key-column 2 if its values are."
        )
    return interpretations[scores.index(max(scores))]


def _key_candidates(each: LabelFileReading, key: str | int | None, label: str | int | None) -> list[pa.Array]:
    """Return the distinct values of each column that may be the key column."""
    table = each.sample
    label_name = None if label is None else table.find_column(label, "--label-column")
    key_name = table.key if key is None else table.find_column(key, "--key-column")
    names = [key_name] if key_name else possible_key_columns(table, label_name)
    if len(names) > 20:  # In a table this wide, the key is near one end.
        names = names[:10] + names[-10:]
    return [pc.unique(table.text(name)) for name in names]
