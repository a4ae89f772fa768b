"""One entry: its name, and its file. docs/cache-format.md describes both."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128

VERSION = 1
BYTES = 0
"""The form of an object as it is stored. Any other number stands for a recipe for pixels."""
MOST_BYTES = (1 << 31) - (1 << 20)
"""What one `read` can return."""
NAME = re.compile(r"[0-9a-f]{32}")
VERSION_BITS = 24
"""The low bits of a mark tell an object's versions apart. The others tell objects apart."""

_MAGIC = b"s3c%d" % VERSION
TRAILER_BYTES = len(_MAGIC) + 16
_VERSION_MASK = (1 << VERSION_BITS) - 1
# Neither a link nor a pipe in an entry's place may lead us elsewhere, or keep us waiting.
_CAREFULLY = sum(getattr(os, flag, 0) for flag in ("O_BINARY", "O_NOFOLLOW", "O_NONBLOCK"))
_HAS_READV = hasattr(os, "readv")

Marks = NDArray[np.uint64]
Body = bytes | memoryview
Allocator = Callable[[int], memoryview]


class Damaged(Exception):
    """The file is not what was written."""


class EntryBody:
    """A body on its way into a file, left in parts so that an image need not be copied to join its header."""

    def __init__(self, *parts: Body) -> None:
        self.parts, self.size = parts, sum(map(len, parts))

    def copy_into(self, buffer: memoryview) -> memoryview:
        """Join the parts at the start of `buffer`, and return that slice of it."""
        end = 0
        for part in self.parts:
            buffer[end : end + len(part)] = part
            end += len(part)
        return buffer[:end]


class Key(NamedTuple):
    name: str
    identity: bytes
    """All that the name is a digest of. The checksum covers it, so two equal names cannot swap bodies."""


class Names(NamedTuple):
    """Many names, taken apart."""

    marks: Marks
    forms: NDArray[np.uint32]


def form_of(recipe: str) -> int:
    return xxh3_64_intdigest(recipe.encode()) % 0xFFFF_FFFF + 1


def key_of(address: bytes, etag: bytes, size: int) -> Key:
    """Return the key of an object's bytes."""
    where, version = xxh3_64_hexdigest(address), xxh3_64_hexdigest(etag)
    name = f"{where[:10]}{version[10:]}00000000{where[10:]}{version[:2]}"
    return Key(name, b"%d %d %d %b%b" % (size, len(address), len(etag), address, etag))


def marks_of(addresses: Iterable[bytes], etags: Iterable[bytes]) -> Marks:
    """What `key_of` begins each name with."""
    where = np.fromiter(map(xxh3_64_intdigest, addresses), np.uint64)
    version = np.fromiter(map(xxh3_64_intdigest, etags), np.uint64)
    return where & ~np.uint64(_VERSION_MASK) | version & np.uint64(_VERSION_MASK)


def parse(names: Sequence[str]) -> Names:
    fields = np.frombuffer(bytes.fromhex("".join(names)), ">u8,>u4,>u4")
    return Names(fields["f0"].astype(np.uint64), fields["f1"].astype(np.uint32))


def in_form(name: str, form: int) -> str:
    """The name of the same object in another form."""
    return f"{name[:16]}{form:08x}{name[24:]}"


def reserve(path: str, body_bytes: int) -> None:
    """Make the file at its full size. It is no entry until `publish` has written its last bytes."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _CAREFULLY, 0o600)
    try:
        os.ftruncate(file, body_bytes + TRAILER_BYTES)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(file)


def publish(path: str, key: Key, body: EntryBody) -> None:
    """Fill a reserved file. It makes none, so it cannot bring back one that was evicted meanwhile."""
    file = os.open(path, os.O_WRONLY | _CAREFULLY)
    try:
        for part in (*body.parts, _trailer(key, *body.parts)):
            written = os.write(file, part)
            while written < len(part):
                written += os.write(file, memoryview(part)[written:])
    finally:
        os.close(file)


def new_buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def read(path: str, key: Key, allocate: Allocator | None) -> Body | None:
    """Return the body, or None if it is not published yet. It is `bytes`, or lies in `allocate`'s memory."""
    file = os.open(path, os.O_RDONLY | _CAREFULLY)
    try:
        size = os.fstat(file).st_size
        if not size:
            return None
        if not 0 <= (body_size := size - TRAILER_BYTES) <= MOST_BYTES:
            raise Damaged
        body: Body
        if allocate:
            buffer = allocate(size)[:size]
            count = (
                os.readv(file, (buffer,)) if _HAS_READV else io.FileIO(file, closefd=False).readinto(buffer)
            )
            body, trailer = buffer[:body_size], buffer[body_size:count].tobytes()
        else:
            body, trailer = os.read(file, body_size), os.read(file, TRAILER_BYTES)
    finally:
        os.close(file)
    if trailer == _trailer(key, body):
        return body
    if any(trailer):
        raise Damaged
    return None


def is_published(path: str) -> bool:
    """Without reading or checking the body."""
    try:
        with io.FileIO(os.open(path, os.O_RDONLY | _CAREFULLY)) as file:
            file.seek(-TRAILER_BYTES, os.SEEK_END)
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_ahead(path: str) -> bool:
    """Whether the file is there. The system starts to read it, so that a batch waits for the disk once."""
    try:
        file = os.open(path, os.O_RDONLY | _CAREFULLY)
        try:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(file)
    except OSError:
        return False
    return True


def _trailer(key: Key, *parts: Body) -> bytes:
    checksum = xxh3_128(key.identity)
    for part in parts:
        checksum.update(part)
    return _MAGIC + checksum.digest()
