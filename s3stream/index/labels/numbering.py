"""From what a label column says to classes and their numbers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, printable
from s3stream.index import schema
from s3stream.index.folders import refuse_unknown
from s3stream.index.labels.sheet import MISSING

# 1.000 and 1,000 may be a thousand.
_WHOLE = re.compile(r"([-+]?\d{1,30})(?:[.,](?:0{0,2}|0{4,}))?", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?", re.ASCII)


class Numbered(NamedTuple):
    codes: pa.Array
    """Null for an empty label."""
    classes: list[str]
    doubts: list[str]


def numbered(labels: pa.Array, classes: list[str] | None, where: Callable[[int], str]) -> Numbered:
    """Whole numbers keep their values, and names are numbered in order. `where` names a label's place."""
    encoded = labels.dictionary_encode()
    texts: list[str] = encoded.dictionary.to_pylist()

    def example(text: str) -> str:
        return printable(f"'{text[:100]}' ({where(pc.index(labels, text).as_py())})")

    given = [text for text in texts if text.lower() not in MISSING]
    words = [text for text in given if not _NUMBER.fullmatch(text)]
    values = {text: int(match[1]) for text in given if (match := _WHOLE.fullmatch(text))}
    doubts = []
    if given and not words and (odd := [text for text in given if values.get(text, -2) < schema.UNLABELLED]):
        raise BadIndexError(
            f"The label {example(odd[0])} is no whole number from 0 up, and so no class. To predict such "
            "numbers, pass --label-column none, and give the column as the dataset's target=."
        )
    are_names = classes is not None and not set(texts).difference(classes, [""])
    if given and not words and not are_names and max(values.values()) < schema.MAX_CLASSES:
        top = max(values.values())
        if classes is not None and top >= len(classes):
            raise BadIndexError(
                f"The label {example(max(values, key=values.__getitem__))} is beyond the {len(classes):,} "
                "classes of --classes-from's index. Correct it, or use an index that has them all."
            )
        codes, classes = values, classes or [str(number) for number in range(top + 1)]
        if unlabelled := [text for text, value in values.items() if value == schema.UNLABELLED]:
            doubts.append(f"The label {example(unlabelled[0])} keeps its value, which is that of no class.")
    else:
        names = {text for text in texts if text not in ("", "#N/A")}
        if values and not words and not are_names:
            doubts.append(
                f"Labels of {schema.MAX_CLASSES:,} or more, such as "
                f"{example(max(values, key=values.__getitem__))}, are taken for names, and numbered from 0."
            )
        elif len(values) > len(words) > 0:
            doubts.append(
                f"The labels are numbers, but for {example(words[0])}, so all are taken for names, and "
                "numbered from 0."
            )
        spellings: dict[str, str] = {}
        for name in sorted(names):
            if (first := spellings.setdefault(name.casefold(), name)) != name:
                doubts.append(
                    f"The labels {example(first)} and {example(name)} differ only in case, and are two "
                    "classes."
                )
                break
        classes = sorted(names) if classes is None else classes
        refuse_unknown(names, classes, "Correct them, or use an index that has them all.")
        codes = {name: number for number, name in enumerate(classes) if name in names}
    return Numbered(
        pa.array([codes.get(text) for text in texts], pa.int32()).take(encoded.indices), classes, doubts
    )


def as_sets(rows: NDArray[np.int64], codes: pa.Array, length: int) -> pa.Array:
    """Each of `length` rows' codes, sorted and once each. `rows` says whose each code is."""
    values = codes.fill_null(schema.UNLABELLED).to_numpy()
    pairs = np.unique((rows * schema.MAX_CLASSES + values)[values >= 0])
    offsets = np.searchsorted(pairs, np.arange(length + 1) * schema.MAX_CLASSES)
    return pa.LargeListArray.from_arrays(offsets, pairs % schema.MAX_CLASSES)
