"""Arrow copies of indexes, which all processes on a machine share by memory map.

A copy is named after its content and can always be made again, so this folder is safe to delete.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import platformdirs
import pyarrow as pa
import xxhash
from filelock import FileLock

from s3stream.index.files import replacing
from s3stream.index.schema import Conformed

# Raise this when the copy's layout or `conform` changes, so that older copies are passed over.
_LAYOUT = 2
_KEPT_SECONDS = 30 * 24 * 3600
_KEPT_BYTES = 8 << 30
_CHECKSUM_BYTES = 32  # In hexadecimal, after the Arrow file's end.
_CAVEAT = b"s3stream.caveat"


def file_digest(file: BinaryIO) -> str:
    return _digest(iter(lambda: file.read(1 << 20), b""))


def table_digest(table: pa.Table) -> str:
    sink = _Digesting()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.digest.hexdigest()


def find(digest: str, *, verify: bool) -> Conformed | None:
    """The copy, if there is a sound one. `verify` reads all of it, which workers leave to their parent."""
    path = _path(digest)
    try:
        with pa.memory_map(str(path)) as source:
            whole = source.read_buffer()
        content = whole.slice(0, max(whole.size - _CHECKSUM_BYTES, 0))
        if verify and _digest([content]).encode() != whole.slice(content.size).to_pybytes():
            return None
        table = pa.ipc.open_file(content).read_all()
        table.validate()
    except (OSError, pa.ArrowException):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    metadata = dict(table.schema.metadata)
    caveat = metadata.pop(_CAVEAT).decode()
    return Conformed(table.replace_schema_metadata(metadata), caveat)


def find_or_make(digest: str, make: Callable[[], Conformed]) -> Conformed | None:
    """None where no copy can be written. Of several ranks that start together, one does the work."""
    if found := find(digest, verify=True):
        return found
    path = _path(digest)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_name("lock"), timeout=300):
            if found := find(digest, verify=True):
                return found
            table, caveat = make()
            table = table.replace_schema_metadata({**table.schema.metadata, _CAVEAT: caveat})
            _drop_unused(path.parent)
            with replacing(path) as file:
                with pa.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table)
                file.seek(0)
                file.write(file_digest(file).encode())
    except OSError:
        return None
    return find(digest, verify=False)


def exists(digest: str) -> bool:
    return os.path.exists(_path(digest))


def home() -> Path:
    return platformdirs.user_cache_path("s3stream", appauthor=False) / "indexes"


def _path(digest: str) -> Path:
    return home() / f"{digest}.{_LAYOUT}.arrow"


def _drop_unused(folder: Path) -> None:
    """A process that has one mapped keeps it, and makes it again for its workers."""
    found, total = [], 0
    for path in [*folder.glob("*.arrow"), *folder.glob("*.parquet"), *folder.glob(".*.draft*")]:
        with contextlib.suppress(OSError):
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
        total, age = total + status.st_size, time.time() - status.st_mtime
        if age > _KEPT_SECONDS or (total > _KEPT_BYTES and age > 600):
            with contextlib.suppress(OSError):
                path.unlink()


def _digest(blocks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


class _Digesting:
    """A file that keeps only a digest, so that a large table is not held twice."""

    closed = False

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()
        self.write = self.digest.update
