"""A decoded file with what is known about its decoding, and the way in which the cache keeps both."""

import functools
import json
from typing import Any, NamedTuple

from s3stream.images import serialization

_MAGIC = b"s3stream notes 1"
_LENGTH_BYTES = 4


class DecodedFile(NamedTuple):
    """The result of a `Preprocessor`."""

    value: Any
    full_shape: tuple[int, int] | None
    """The image's height and width before `short_side`, if that is set or there are boxes."""
    warnings: tuple[tuple[str, str], ...] | None
    """The topic and message of each warning. It is None for a cache entry that has no notes."""
    orientation: int = 1
    """The file's EXIF orientation. It is read only for a dataset with boxes."""

    def notes(self) -> bytes:
        """Return the bytes that follow the serialized value in a cache entry."""
        text = json.dumps([self.full_shape, self.warnings, self.orientation]).encode()
        return text + len(text).to_bytes(_LENGTH_BYTES, "little") + _MAGIC

    @classmethod
    def from_cache(cls, body: bytes | memoryview) -> "DecodedFile":
        value, end = serialization.unpack(body), -len(_MAGIC) - _LENGTH_BYTES
        tail = bytes(body[end:])
        if not tail.endswith(_MAGIC):
            return cls(value, None, None)
        length = int.from_bytes(tail[:_LENGTH_BYTES], "little")
        return cls(value, *_parse_notes(bytes(body[end - length : end])))


@functools.lru_cache(maxsize=1024)
def _parse_notes(text: bytes) -> tuple[Any, ...]:
    shape, warnings, *orientation = json.loads(text)
    return shape and tuple(shape), tuple(map(tuple, warnings)), *orientation
