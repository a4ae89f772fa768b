"""The comparison of an index with a new listing of its sources, for `s3stream check`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.index.building.listing import list_objects
from s3stream.index.building.selection import IMAGE_EXTENSIONS, KeyFilter
from s3stream.index.building.templates import key_part
from s3stream.index.index import Index
from s3stream.index.rows import ObjectLocations, rows_by_pair
from s3stream.index.schema import IntArray
from s3stream.store import StoreFactory

_IMAGE_EXTENSIONS = pa.array([extension[1:] for extension in IMAGE_EXTENSIONS], pa.large_string())


class IndexCheckReport:
    """The result of `s3stream check`: which objects are missing, changed, undecodable or new."""

    def __init__(self, row_count: int) -> None:
        self.is_good = np.ones(row_count, bool)  # A row is sound if its object and its partners are good.
        self.urls: dict[str, list[pa.Array]] = {"missing": [], "changed": [], "undecodable": [], "new": []}
        self.causes: dict[str, str] = {}  # The error message for each URL that failed with --decode.
        self.decoded = 0
        self.not_images = 0  # This counts the objects that --decode skipped.

    def add(self, kind: str, source: str, keys: pa.Array) -> None:
        self.urls[kind].append(_urls(source, keys))

    def sorted_urls(self, kind: str) -> pa.Array:
        """Return the sorted, distinct URLs of the objects whose status is `kind`, such as "missing"."""
        return pc.unique(pa.chunked_array(self.urls[kind], pa.large_string())).sort()


def compare_with_listing(
    index: Index, stores: StoreFactory, on_page: Callable[[int], object]
) -> IndexCheckReport:
    """List the index's sources again, and report the objects that are missing, changed or new.

    An archived or empty object counts as missing. An object is new only if the index has files of its type.
    """
    report, partner_urls = IndexCheckReport(len(index)), []
    parts = [(pair, rows, rows.are_copies()) for pair, rows in rows_by_pair(index).items()]
    for source in dict.fromkeys(source for _, rows, _ in parts for source in rows.sources):
        listed = list_objects(stores, source, KeyFilter("*"), on_page).objects
        for pair, rows, is_copy in parts:
            if source not in rows.sources:
                continue
            numbers = np.flatnonzero(rows.source_numbers == rows.sources.index(source))
            keys = rows.keys if len(numbers) == len(index) else rows.keys.take(numbers)
            positions = pc.index_in(keys, listed["key"])
            sizes, etags = listed["size"].take(positions), listed["etag"].take(positions)
            is_missing = positions.is_null().to_numpy(zero_copy_only=False)
            is_changed = _is_changed(rows, numbers, sizes, etags, is_copy[numbers])
            report.add("missing", source, keys.filter(is_missing))
            report.add("changed", source, keys.filter(is_changed))
            report.is_good[numbers[is_missing | is_changed]] = False
            if pair:
                partner_urls.append(_urls(source, keys))
            else:
                report.add("new", source, _new_keys(listed["key"], keys))
    new = report.sorted_urls("new")
    report.urls["new"] = [new.filter(pc.invert(pc.is_in(new, pa.chunked_array(partner_urls, new.type))))]
    return report


def has_image_extension(keys: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(_extensions(keys), _IMAGE_EXTENSIONS))


def _is_changed(
    rows: ObjectLocations, numbers: IntArray, sizes: pa.Array, etags: pa.Array, is_copy: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a mask of the rows `numbers` whose listed size or ETag differs from the one in the index.

    Where `is_copy` is true, only sizes are compared, because a copied object has an ETag of its own.
    """
    indexed_etags = pc.utf8_trim(rows.etags.take(numbers), '"')
    have_etags = pc.and_(pc.not_equal(indexed_etags, ""), pc.not_equal(etags, ""))
    etag_differs = pc.and_(pc.and_(have_etags, pa.array(~is_copy)), pc.not_equal(indexed_etags, etags))
    size_differs = pc.not_equal(pa.array(rows.sizes[numbers]), sizes)
    return np.asarray(pc.or_(size_differs, etag_differs).fill_null(False))


def _new_keys(listed: pa.Array, indexed: pa.Array) -> pa.Array:
    """Return the `listed` keys that are not in `indexed`, but have a file extension that occurs there.

    All image extensions count as the same one.
    """
    extensions = pc.unique(_extensions(indexed))
    if pc.any(pc.is_in(extensions, _IMAGE_EXTENSIONS)).as_py():
        extensions = pa.concat_arrays([extensions, _IMAGE_EXTENSIONS])
    others = listed.filter(pc.invert(pc.is_in(listed, indexed)))
    return others.filter(pc.is_in(_extensions(others), extensions))


def _urls(source: str, keys: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(pa.scalar(source, keys.type), keys, pa.scalar("", keys.type))


def _extensions(keys: pa.Array) -> pa.Array:
    return pc.utf8_lower(key_part(keys, "ext"))
