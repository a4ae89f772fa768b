"""Holding an index against a new listing, and against its objects' bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.index.building import listing
from s3stream.index.building.selection import IMAGE_EXTENSIONS, Selection
from s3stream.index.index import Index
from s3stream.index.rows import Rows, parts_of
from s3stream.index.templates import part_of
from s3stream.store import StoreFactory

FAULTS = ("missing", "changed", "undecodable")
_IMAGES = pa.array([each[1:] for each in IMAGE_EXTENSIONS], pa.large_string())


@dataclass
class CheckReport:
    is_sound: NDArray[np.bool_]
    """For each row: neither its object nor any partner is at fault."""
    urls: dict[str, list[pa.Array]] = field(default_factory=lambda: {kind: [] for kind in (*FAULTS, "new")})
    causes: dict[str, str] = field(default_factory=dict)
    """Of the undecodable ones."""
    decoded: int = 0
    not_images: int = 0

    def add(self, kind: str, source: str, keys: pa.Array) -> None:
        self.urls[kind].append(_urls(source, keys))

    def of(self, kind: str) -> pa.Array:
        """Sorted, and each once."""
        return pc.unique(pa.chunked_array(self.urls[kind], pa.large_string())).sort()


def compare(index: Index, access: StoreFactory, on_page: Callable[[int], object]) -> CheckReport:
    """An archived or emptied object counts as missing. New ones are those of a kind that the index has."""
    findings, parts = CheckReport(np.ones(len(index), bool)), list(parts_of(index).values())
    partners = []
    for source in dict.fromkeys(source for rows in parts for source in rows.sources):
        listed = listing.gather(listing.listing(access), source, Selection("*", None), on_page).objects
        for rows in [rows for rows in parts if source in rows.sources]:
            numbers = np.flatnonzero(rows.source_numbers == rows.sources.index(source))
            keys = rows.keys if len(numbers) == len(index) else rows.keys.take(numbers)
            places = pc.index_in(keys, listed["key"])
            is_missing = places.is_null().to_numpy(zero_copy_only=False)
            is_changed = _is_changed(rows, numbers, listed, places)
            findings.add("missing", source, keys.filter(is_missing))
            findings.add("changed", source, keys.filter(is_changed))
            findings.is_sound[numbers[is_missing | is_changed]] = False
            if rows is parts[0]:
                others = listed["key"].filter(pc.invert(pc.is_in(listed["key"], keys)))
                findings.add("new", source, others.filter(pc.is_in(_extensions(others), _kinds(keys))))
            else:
                partners.append(_urls(source, keys))
    new = findings.of("new")
    findings.urls["new"] = [new.filter(pc.invert(pc.is_in(new, pa.chunked_array(partners, new.type))))]
    return findings


def has_image_extension(keys: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(_extensions(keys), _IMAGES).to_numpy(zero_copy_only=False))


def _urls(source: str, keys: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(pa.scalar(source, keys.type), keys, pa.scalar("", keys.type))


def _is_changed(
    rows: Rows, numbers: NDArray[np.int64], listed: listing.Columns, places: pa.Array
) -> NDArray[np.bool_]:
    was, now = pc.utf8_trim(rows.etags.take(numbers), '"'), listed["etag"].take(places)
    is_comparable = pc.and_(
        pc.and_(pc.not_equal(was, ""), pc.not_equal(now, "")), pa.array(~rows.are_copies()[numbers])
    )
    differs = pc.or_(
        pc.not_equal(pa.array(rows.sizes[numbers]), listed["size"].take(places)),
        pc.and_(is_comparable, pc.not_equal(was, now)),
    )
    return np.asarray(differs.fill_null(False).to_numpy(zero_copy_only=False))


def _extensions(keys: pa.Array) -> pa.Array:
    return pc.utf8_lower(part_of(keys, "ext"))


def _kinds(keys: pa.Array) -> pa.Array:
    own = pc.unique(_extensions(keys))
    return pa.concat_arrays([own, _IMAGES]) if pc.any(pc.is_in(own, _IMAGES)).as_py() else own
