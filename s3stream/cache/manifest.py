"""A manifest is a file that lists the entries that one dataset reads. Eviction keeps the listed entries."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from s3stream.cache.entry import SHARDS, ObjectIds

SUFFIX = ".roster"


class CacheManifestHeader(NamedTuple):
    """The header of a cache manifest file. It describes the dataset whose object IDs the file lists."""

    title: str
    forms: dict[int, str]  # The number and the description of each form that the dataset reads.
    rows: int
    offsets: tuple[int, ...] = ()  # Where in the file each shard's IDs start and end. Empty without IDs.


class DatasetKeepListShard(NamedTuple):
    """The part of a manifest that lists the entries in one of the cache's 16 subdirectories."""

    forms: list[int] | None  # None if the manifest cannot be read.
    object_ids: ObjectIds | None  # None if they did not fit: the dataset may then read any entry in `forms`.


def name_of(fingerprint: str, forms: list[int]) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(part.encode()) for part in (fingerprint, repr(sorted(forms))))


def forms_hash(name: str) -> str:
    """Return the part of a manifest's name that hashes which formats (bytes, pixels) its dataset caches."""
    return name[16:]


def write(path: Path, manifest: CacheManifestHeader, ids: ObjectIds | None) -> None:
    counts = [] if ids is None else [0, *np.bincount((ids >> np.uint64(60)).astype(int), minlength=16)]
    shards = np.cumsum(counts).tolist()
    header = {"title": manifest.title, "forms": manifest.forms, "rows": manifest.rows, "shards": shards}
    try:
        with open(path, "wb") as file:
            file.write(json.dumps(header).encode() + b"\n")
            if ids is not None:
                file.write(ids.astype("<u8", copy=False).data)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def read_header(path: Path) -> CacheManifestHeader | None:
    """Return a manifest's header, or None if the file is missing, corrupt or still being written."""
    try:
        with open(path, "rb") as file:
            line = file.readline(1 << 20)
            size = os.fstat(file.fileno()).st_size
        header = json.loads(line)
        offsets = [len(line) + 8 * int(count) for count in header["shards"]]
        if size != (offsets[len(SHARDS)] if offsets else len(line)) or offsets != sorted(offsets):
            return None
        forms = {int(form): str(description) for form, description in header["forms"].items()}
        return CacheManifestHeader(str(header["title"]), forms, int(header["rows"]), tuple(offsets))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def read_shard(path: Path, shard: str) -> DatasetKeepListShard:
    header = read_header(path)
    if header is None or not header.offsets:
        return DatasetKeepListShard(list(header.forms) if header else None, None)
    start, end = header.offsets[SHARDS.index(shard) :][:2]
    return DatasetKeepListShard(
        list(header.forms), np.fromfile(path, "<u8", (end - start) // 8, offset=start)
    )
