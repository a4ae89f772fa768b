"""Which object a label file's value means."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadIndexError, printable
from s3stream.index.templates import Template, literal_pattern, part_of

NONE = -1
_SAMPLE = 200
_SPLIT = re.compile("train|val|test|dev|eval", re.IGNORECASE)


def match(values: pa.Array, keys: pa.Array, source: str, template: Template | None) -> NDArray[np.int64]:
    """Each value's place among the keys. Each looser reading is tried only on what is left of both."""
    found, is_free = np.full(len(values), NONE), np.ones(len(keys), bool)

    def attempt(
        values: pa.Array, part: str, fold: Callable[[pa.Array], pa.Array] = lambda same: same
    ) -> None:
        rows, free = np.flatnonzero(found == NONE), np.flatnonzero(is_free)
        if not len(rows) or not len(free):
            return
        wanted, offered = fold(values.take(rows)), fold(part_of(keys.take(free), part))
        places = pc.index_in(wanted, offered).fill_null(NONE).to_numpy()
        hits = places != NONE
        found[rows[hits]] = free[places[hits]]
        is_free[found[rows[hits]]] = False
        if hits.any() and (part or fold is _folded):
            rivals = pc.index_in(offered, wanted).fill_null(NONE).to_numpy()
            for rival in np.flatnonzero((rivals != NONE) & is_free[free])[:1]:
                row = rows[rivals[rival]]
                raise _ambiguous(values[row].as_py(), keys[found[row]].as_py(), keys[free[rival]].as_py())

    if template:
        values = template.fill(_slashed(values), {})
    parts = ("",) if template else ("", "path")
    for part in parts:
        attempt(values, part)
    if (found == NONE).any():
        values = _below(_slashed(values), source)
    for fold in (lambda same: same, _folded):
        for part in parts:
            attempt(values, part, fold)
    # Where keys have matched whole, a namesake in another folder is another image.
    if not template and (found == NONE).all():
        for fold in (lambda same: same, _folded):
            for part in ("name", "stem"):
                attempt(values, part, fold)
    return found


def likeness(columns: dict[str, pa.Array], keys: pa.Array) -> dict[str, int]:
    """For each column, how many different ones of some of its values are named like an object."""
    samples = {name: _folded(_slashed(pc.unique(_spread(values)))) for name, values in columns.items()}
    shapes = {name: [part_of(each, "name"), part_of(each, "stem")] for name, each in samples.items()}
    stems = _folded(part_of(keys, "stem"))
    stems = stems.filter(
        pc.is_in(stems, pa.concat_arrays([each for both in shapes.values() for each in both]))
    )
    return {
        name: max(pc.sum(pc.is_in(each, stems)).as_py() or 0 for each in both)
        for name, both in shapes.items()
    }


def suggested_template(values: pa.Array, keys: pa.Array) -> str | None:
    """The one that leads from most of the values to one of the keys."""
    sample = _slashed(_spread(values.filter(pc.not_equal(values, ""))))
    candidates: dict[str, None] = {}
    # A folder that names a split is not to be dropped: the file may be another split's.
    is_split = any(_SPLIT.match(folder) for value in sample.to_pylist() for folder in value.split("/")[:-1])
    for part in ("",) if is_split else ("", "stem"):
        for value in part_of(sample, part).to_pylist()[:: len(sample) // 3 + 1]:
            shape = re.compile(rf"(.*)(?<![0-9])(0*){re.escape(value)}(?![0-9])(.*)", re.DOTALL)
            for key in keys.filter(pc.match_substring(keys, value))[:1000].to_pylist():
                if (found := shape.fullmatch(key)) and not re.search("[{}]", key) and len(candidates) < 100:
                    width = f":0{len(found[2] + value)}" if found[2] else ""
                    candidates[f"{found[1]}{{{part}{width}}}{found[3]}"] = None
    filled = {each: Template(each, "", []).fill(sample, {}) for each in candidates}
    if not filled:
        return None
    keys = keys.filter(pc.is_in(keys, pa.concat_arrays(list(filled.values()))))
    scores = {each: pc.sum(pc.is_in(made, keys)).as_py() for each, made in filled.items()}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > len(sample) / 2 else None


def _spread(values: pa.Array) -> pa.Array:
    return values.take(np.arange(0, len(values), len(values) // _SAMPLE + 1))


def _slashed(values: pa.Array) -> pa.Array:
    return pc.replace_substring(values, "\\", "/")


def _below(values: pa.Array, source: str) -> pa.Array:
    """Without `./`, and without a way that leads to the source's own folder, as in `D:/data/train/`."""
    folders = source[:-1].split("/")
    last = literal_pattern(folders[-1])
    ways = pc.extract_regex(values, rf"(?s)^(?P<way>(?:.*/)?{last}/)").flatten()[0]
    # Of `train/images/` and `val/images/`, only one leads to the source.
    scores = {
        way: _shared_ending(way[:-1].split("/"), folders) for way in pc.unique(ways).drop_null().to_pylist()
    }
    best = max(scores.values(), default=0)
    is_below = pc.is_in(ways, pa.array([way for way in scores if scores[way] == best > 0], ways.type))
    values = pc.if_else(
        is_below, pc.replace_substring_regex(values, rf"(?s)^(.*/)?{last}/", "", max_replacements=1), values
    )
    return pc.replace_substring_regex(values, r"^\.?/", "", max_replacements=1)


def _shared_ending(way: list[str], source: list[str]) -> int:
    """In folders. 0 where the two part at the names of different splits."""
    for count, (one, other) in enumerate(zip(reversed(way), reversed(source), strict=False)):
        if one != other:
            return 0 if _SPLIT.match(one) and _SPLIT.match(other) else count
    return min(len(way), len(source))


def _folded(values: pa.Array) -> pa.Array:
    """macOS spells accents in file names as separate characters."""
    return pc.utf8_lower(pc.utf8_normalize(values, "NFD"))


def _ambiguous(value: str, one: str, other: str) -> BadIndexError:
    one, other = sorted((one, other))
    before, found, after = one.rpartition(value)
    example = f", such as '{before}{{}}{after}'" if found else ""
    return BadIndexError(
        printable(
            f"'{value}' in the labels could be {one} or {other}. Say which with --key-template{example}, "
            "or leave the other out with --exclude."
        )
    )
