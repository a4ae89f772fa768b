"""The parts of `s3stream check` that read files: decoding every image, and verifying a copy's members."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from s3stream.errors import BadSampleError, ChangedObjectError, MissingObjectError, S3StreamWarning, printable
from s3stream.index import Index
from s3stream.index.rows import ObjectLocations, rows_by_pair
from s3stream.indexing.check import CheckReport, image_rows
from s3stream.machine import usable_cores
from s3stream.reading import ObjectReader
from s3stream.reading.fetcher import ObjectFetcher
from s3stream.stats import SharedCounters
from s3stream.store import StoreFactory

_MIN_CHUNK_ROWS = 64
_KINDS: dict[type, str] = {MissingObjectError: "missing", ChangedObjectError: "changed"}


def verify_copied_members(
    index: Index, access: StoreFactory, report: CheckReport, on_done: Callable[[int], object]
) -> None:
    """Read the members of copied archives, and add those that are not the indexed files to `report`."""
    done = 0
    for rows in rows_by_pair(index).values():
        if rows.member_columns is None:
            continue
        wanted = np.flatnonzero(report.is_good & rows.are_copies())
        wanted = wanted[rows.member_columns.values("archive", wanted) >= 0]
        stores = {source: access.store(source, SharedCounters()) for source in rows.sources}
        with contextlib.ExitStack() as stack:
            for store in stores.values():
                stack.callback(store.close)
            fetcher = stack.enter_context(contextlib.closing(ObjectFetcher(rows, stores)))
            for start in range(0, len(wanted), _MIN_CHUNK_ROWS):
                chunk = wanted[start : start + _MIN_CHUNK_ROWS].tolist()
                for row, future in zip(chunk, fetcher.fetch(chunk), strict=True):
                    try:
                        future.result()
                    except (BadSampleError, ChangedObjectError) as error:
                        _add_failure(report, rows, row, error)
                done += len(chunk)
                on_done(done)


def _add_failure(report: CheckReport, rows: ObjectLocations, row: int, error: Exception) -> None:
    url = rows.url(row)
    report.urls[_KINDS.get(type(error), "undecodable")].append(pa.array([url], pa.large_string()))
    report.causes[url] = str(error)
    report.is_good[row] = False


def decode_all(
    index: Index, access: StoreFactory, report: CheckReport, on_done: Callable[[int], object]
) -> None:
    """Decode the images and paired files of the rows in `report.is_good`, and add failures to `report`.

    Files that are not images are skipped. Each warning that a dataset would give is given once.
    """
    for pair, rows in rows_by_pair(index).items():
        is_image = image_rows(index.table, pair)
        has_file = True if rows.is_absent is None else ~rows.is_absent
        report.not_images += int((report.is_good & has_file & ~is_image).sum())
        wanted, counters = np.flatnonzero(report.is_good & is_image), SharedCounters()
        stores = {source: access.store(source, counters) for source in rows.sources}
        with contextlib.closing(ObjectReader(rows, stores, None)) as reader:
            _decode(reader, rows, wanted, partial(_warnings_of, is_partner=bool(pair)), report, on_done)


def _warnings_of(data: bytes, is_partner: bool) -> list[str]:
    """Decode a file as a dataset does by default, and return the messages of its warnings."""
    from s3stream.images import ImageDecoder  # Here, since it imports torch.

    found: dict[str, str] = {}
    ImageDecoder(None if is_partner else "RGB", is_partner=is_partner, warn=found.__setitem__).image(data)
    return list(found.values())


def _decode(
    reader: ObjectReader,
    rows: ObjectLocations,
    wanted: NDArray[np.int64],
    decode: Callable[[bytes], list[str]],
    report: CheckReport,
    on_done: Callable[[int], object],
) -> None:
    def outcome_of(row: int) -> Exception | list[str]:
        try:
            return list(reader.read_one(row, decode))
        except (BadSampleError, ChangedObjectError) as error:
            return error

    counts, first_rows = Counter[str](), dict[str, int]()
    cores = usable_cores()
    step = max(_MIN_CHUNK_ROWS, 8 * cores)
    threads = ThreadPoolExecutor(cores)  # Pillow releases the GIL while it decodes.
    try:
        for start in range(0, len(wanted), step):
            chunk = wanted[start : start + step].tolist()
            with reader.batch(chunk):
                reader.prefetch(wanted[start + step : start + 2 * step].tolist())
                for row, outcome in zip(chunk, threads.map(outcome_of, chunk), strict=True):
                    if isinstance(outcome, Exception):
                        _add_failure(report, rows, row, outcome)
                        continue
                    for message in outcome:
                        counts[message] += 1
                        first_rows.setdefault(message, row)
            report.decoded += len(chunk)
            on_done(report.decoded)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        reader.cancel_requests(awaited_too=True)
    for message, row in first_rows.items():
        files = f"{counts[message]:,} of {len(wanted):,} files, such as {printable(rows.url(row))}"
        warnings.warn(f"{message} This applies to {files}.", S3StreamWarning, stacklevel=2)
