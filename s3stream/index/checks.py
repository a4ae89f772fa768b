"""Holding an index against a new listing, and against its objects' bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from s3stream.errors import BadSampleError, ChangedObjectError, MissingObjectError
from s3stream.index.building import listing
from s3stream.index.building.selection import IMAGE_EXTENSIONS, Selection
from s3stream.index.index import Index
from s3stream.index.rows import Rows, parts_of
from s3stream.index.templates import part_of
from s3stream.machine import usable_cores
from s3stream.reader import Decoding, Reader
from s3stream.stats import SharedCounters
from s3stream.store import StoreFactory

FAULTS = ("missing", "changed", "undecodable")
_CHUNK = 64
_KINDS: dict[type, str] = {MissingObjectError: "missing", ChangedObjectError: "changed"}
_IMAGES = pa.array([each[1:] for each in IMAGE_EXTENSIONS], pa.large_string())


@dataclass
class Findings:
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


def compare(index: Index, access: StoreFactory, on_page: Callable[[int], object]) -> Findings:
    """An archived or emptied object counts as missing. New ones are those of a kind that the index has."""
    findings, parts = Findings(np.ones(len(index), bool)), list(parts_of(index).values())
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


def decode_all(
    index: Index, access: StoreFactory, findings: Findings, on_done: Callable[[int], object]
) -> None:
    """Of the rows that are sound so far. Files without an image's extension are passed over."""
    from s3stream.images import ImageDecoder  # Here, since it imports torch.

    for number, rows in enumerate(list(parts_of(index).values())):
        decoder = ImageDecoder(None if number else "RGB")
        is_image = pc.is_in(_extensions(rows.keys), _IMAGES).to_numpy(zero_copy_only=False)
        findings.not_images += int((findings.is_sound & ~is_image).sum())
        wanted, counters = np.flatnonzero(findings.is_sound & is_image), SharedCounters()
        stores = {source: access.store(source, counters) for source in rows.sources}
        with contextlib.closing(Reader(rows, stores, None)) as reader:
            _decode(reader, rows, wanted, decoder.image, findings, on_done)


def _decode(
    reader: Reader,
    rows: Rows,
    wanted: NDArray[np.int64],
    decode: Callable[[bytes], object],
    findings: Findings,
    on_done: Callable[[int], object],
) -> None:
    def fault_of(row: int) -> Exception | None:
        try:
            reader.take(row, Decoding(None, shortcut=decode))
        except (BadSampleError, ChangedObjectError) as error:
            return error
        return None

    cores = usable_cores()
    step = max(_CHUNK, 8 * cores)
    threads = ThreadPoolExecutor(cores)  # Pillow lets go of the GIL while it decodes.
    try:
        for start in range(0, len(wanted), step):
            chunk = wanted[start : start + step].tolist()
            with reader.batch(chunk):
                reader.prefetch(wanted[start + step : start + 2 * step].tolist())
                for row, fault in zip(chunk, threads.map(fault_of, chunk), strict=True):
                    if fault is not None:
                        kind = _KINDS.get(type(fault), "undecodable")
                        findings.add(kind, rows.source(row), rows.keys[row : row + 1])
                        findings.causes[rows.url(row)], findings.is_sound[row] = str(fault), False
            findings.decoded += len(chunk)
            on_done(findings.decoded)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        reader.drop_requests(awaited_too=True)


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
