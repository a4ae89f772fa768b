"""From what a label column says to classes and their numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, printable
from s3stream.index import schema
from s3stream.index.building.folders import refuse_unknown
from s3stream.index.labels.sheet import MISSING

# 1.000 and 1,000 may be a thousand.
_WHOLE = re.compile(r"([-+]?\d{1,30})(?:[.,](?:0{0,2}|0{4,}))?", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?", re.ASCII)
EMPTY = ("", "#N/A")
_CORRECT_THEM = "Correct the labels, or use an index that has them all."

_Codes = tuple[dict[str, int], list[str], list[str]]
"""Each text's number, the classes, and doubts."""


class Numbered(NamedTuple):
    codes: pa.Array
    """Null for an empty label."""
    classes: list[str]
    doubts: list[str]


def numbered(
    labels: pa.Array, classes: list[str] | None, where: Callable[[int], str], column: str
) -> Numbered:
    """Whole numbers keep their values, and names are numbered in order.

    `where` names a label's place, and `column` is the name that its column has in the index.
    """
    encoded = labels.dictionary_encode()
    texts: list[str] = encoded.dictionary.to_pylist()

    def example(text: str) -> str:
        return printable(f"'{text[:100]}' ({where(pc.index(labels, text).as_py())})")

    given = [text for text in texts if text.lower() not in MISSING]
    values = {text: int(match[1]) for text in given if (match := _WHOLE.fullmatch(text))}
    are_numbers = bool(given) and all(map(_NUMBER.fullmatch, given))
    if are_numbers and (odd := [text for text in given if values.get(text, -2) < schema.UNLABELLED]):
        raise BadIndexError(
            f"The label {example(odd[0])} is no whole number from 0 up, and so no class. To predict such "
            f"numbers, pass --label-column none, and give the dataset target={column!r}."
        )
    if are_numbers and max(values.values()) < schema.MAX_CLASSES:
        codes, classes, doubts = _by_value(values, classes, example)
    else:
        codes, classes, doubts = _by_name(
            {text for text in texts if text not in EMPTY}, values, classes, example
        )
    return Numbered(
        pa.array([codes.get(text) for text in texts], pa.int32()).take(encoded.indices), classes, doubts
    )


def _by_value(values: dict[str, int], classes: list[str] | None, example: Callable[[str], str]) -> _Codes:
    highest, doubts = max(values, key=values.__getitem__), []
    top, unlabelled = values[highest], [text for text, value in values.items() if value == schema.UNLABELLED]
    if unlabelled:
        doubts.append(f"The label {example(unlabelled[0])} keeps its value, which is that of no class.")
    if classes is None:
        if top > 1000 + 10 * len(values):
            doubts.append(
                f"The label {example(highest)} keeps its value, so there are {top + 1:,} classes, most of "
                "them empty."
            )
        return values, [str(number) for number in range(top + 1)], doubts
    if all(map(_WHOLE.fullmatch, classes)):  # Folders named 0, 1, 10, 2 are numbered in that order.
        numbers = {int(re.split("[.,]", name)[0]): number for number, name in enumerate(classes)}
        numbers.setdefault(schema.UNLABELLED, schema.UNLABELLED)
        refuse_unknown({text for text, value in values.items() if value not in numbers}, [], _CORRECT_THEM)
        return {text: numbers[value] for text, value in values.items()}, classes, doubts
    if set(values) <= set(classes):
        return {text: number for number, text in enumerate(classes)}, classes, doubts
    if top >= len(classes):
        raise BadIndexError(
            f"The label {example(highest)} is beyond the {len(classes):,} classes of --classes-from's index. "
            f"{_CORRECT_THEM}"
        )
    return values, classes, doubts


def _by_name(
    names: set[str], values: dict[str, int], classes: list[str] | None, example: Callable[[str], str]
) -> _Codes:
    """`values` has those of the names that are whole numbers."""
    doubts, words = [], sorted(names - values.keys())
    if values and not words and classes is None:
        highest = example(max(values, key=values.__getitem__))
        doubts.append(f"Labels as high as {highest} are taken for names, and numbered from 0.")
    elif len(values) > len(words) > 0:
        doubts.append(
            f"The labels are numbers, but for {example(words[0])}, so all are taken for names, and numbered "
            "from 0."
        )
    elif blank := [word for word in words if word.lower() in MISSING and word.lower() != "none"]:
        doubts.append(
            f"The label {example(blank[0])} is taken for a class. If it means none, empty that cell."
        )
    spellings: dict[str, str] = {}
    for name in words:
        if (first := spellings.setdefault(_spelling(name), name)) != name:
            doubts.append(
                f"The labels {example(first)} and {example(name)} are spelt nearly alike, and are two "
                "classes."
            )
            break
    classes = sorted(names) if classes is None else classes
    refuse_unknown(names, classes, _CORRECT_THEM)
    return {name: number for number, name in enumerate(classes) if name in names}, classes, doubts


def _spelling(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).rstrip(".,;")


def as_sets(rows: NDArray[np.int64], codes: pa.Array, length: int) -> pa.Array:
    """Each of `length` rows' codes, sorted and once each. `rows` says whose each code is."""
    values = codes.fill_null(schema.UNLABELLED).to_numpy()
    pairs = np.unique((rows * schema.MAX_CLASSES + values)[values >= 0])
    offsets = np.searchsorted(pairs, np.arange(length + 1) * schema.MAX_CLASSES)
    return pa.LargeListArray.from_arrays(offsets, pairs % schema.MAX_CLASSES)
