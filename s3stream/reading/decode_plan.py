"""The functions with which a reader turns an object's bytes into a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

from s3stream.cache import CacheEntryWriteParts


class DecodeSteps(NamedTuple):
    """The steps that turn an object's bytes into a value. The value is `finish(decode(data))`."""

    decode: Callable[[bytes], Any] | None
    """The deterministic step. It may run early, while the reader waits for another row."""
    finish: Callable[[Any], Any] | None = None
    """The step that may draw random numbers. It runs only when the row is asked for."""
    fused: Callable[[bytes], Any] | None = None
    """A faster way to do both steps at once. It is used unless the row was decoded early."""
    serialize: Callable[[Any], CacheEntryWriteParts | None] | None = None
    """Turns the result of `decode` into a cache entry. It is None if the cache keeps only bytes."""
    deserialize: Callable[[bytes | memoryview], Any] | None = None
    allocate: Callable[[int], memoryview] | None = None
    """Returns the memory into which cached pixels of the given size are read."""
