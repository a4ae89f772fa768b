"""Choosing the store that serves a URL or a path."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from s3stream.errors import UsageError
from s3stream.stats import SharedCounters
from s3stream.store.fsspec.store import FsspecStore
from s3stream.store.options import S3Options
from s3stream.store.protocol import ObjectStore
from s3stream.store.s3.bucket import S3Bucket
from s3stream.store.s3.store import S3Store
from s3stream.store.urls import as_folder, scheme_of
from s3stream.store.web.hugging_face import HuggingFaceHub
from s3stream.store.web.plain import PlainWebServer
from s3stream.store.web.service import WebService
from s3stream.store.web.services import service_for
from s3stream.store.web.store import WebStore


@dataclass(frozen=True)
class StoreFactory:
    """Creates stores from the `s3` and `filesystem` arguments. A filesystem serves its protocol's URLs."""

    s3: S3Options | None = None
    filesystem: Any = None
    _buckets: dict[object, dict[str, S3Bucket]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.s3, S3Options | None):
            raise UsageError(f"s3 must be an S3Options, not a {type(self.s3).__name__}.")
        if self.filesystem is not None and not hasattr(self.filesystem, "unstrip_protocol"):
            raise UsageError(f"filesystem must be one of fsspec's, not a {type(self.filesystem).__name__}.")

    def source(self, location: object) -> str:
        """Return the user's URL or folder as an index stores it: absolute, and ending in a slash."""
        text = os.fspath(location) if isinstance(location, os.PathLike) else location
        if not isinstance(text, str) or not text:
            raise UsageError(f"The source must be a URL or a folder, not {location!r}.")
        if not scheme_of(text):
            if self.filesystem is not None and not self._filesystem_serves("file"):
                text = self.filesystem.unstrip_protocol(text)
            else:
                text = Path(os.path.abspath(os.path.expanduser(text))).as_posix()
        return as_folder(text)

    def pinned(self, source: str) -> str:
        """Return `source` with its current commit, if it names a Hugging Face dataset's branch or tag."""
        if self._service_for(source) is not HuggingFaceHub:
            return source
        if (hub := HuggingFaceHub(source, self.s3 or S3Options())).is_pinned:
            return source
        with contextlib.closing(WebStore(hub, SharedCounters())) as store:
            return store.ask(hub.commit_target(), hub.parse_pinned_source).result()

    def version_reader(self, source: str) -> Callable[[str], str] | None:
        """Return a function from an ETag to the version in it, or None if `source`'s ETags are versions."""
        service = self._service_for(source)
        return service(source, self.s3 or S3Options()).version_in if service else None

    def store(self, source: str, counters: SharedCounters, since: float | None = None) -> ObjectStore:
        """Return a store for `source`. Stores with the same bucket and `counters` share one client."""
        use_filesystem = self._filesystem_serves(scheme_of(source) or "file")
        if scheme_of(source) == "s3" and not use_filesystem:
            return S3Store(source, self.s3, counters, since, self._buckets.setdefault((counters, since), {}))
        if service := self._service_for(source):
            return WebStore(service(source, self.s3 or S3Options()), counters, since)
        return FsspecStore(
            source, self.filesystem if use_filesystem else None, self.s3 or S3Options(), counters
        )

    def opened(self, source: str) -> contextlib.closing[ObjectStore]:
        """Return a context manager that gives a store for `source`, with its own counters, and closes it."""
        # A copy of the factory makes it, so that this one does not keep its counters alive.
        return contextlib.closing(replace(self).store(source, SharedCounters()))

    @contextlib.contextmanager
    def file(self, url: str) -> Iterator[tuple[ObjectStore, str]]:
        """Open the store for the folder that holds a file. Yield the store and the file's key in it."""
        folder, _, key = as_folder(url)[:-1].rpartition("/")
        if url.endswith("/") or folder.endswith(":/"):
            raise UsageError(f"{as_folder(url)!r} is a folder. Name a file in it.")
        with self.opened(f"{folder}/") as store:
            yield store, self.key_of(f"{folder}/", key)

    def key_of(self, folder: str, typed: str) -> str:
        """Return the key that a user means by the end of a URL. A web address has escapes such as `%20`."""
        return unquote(typed) if self._service_for(folder) is PlainWebServer else typed

    def _service_for(self, source: str) -> type[WebService] | None:
        return None if self._filesystem_serves(scheme_of(source)) else service_for(source)

    def _filesystem_serves(self, scheme: str) -> bool:
        protocol = getattr(self.filesystem, "protocol", ())
        return scheme in ([protocol] if isinstance(protocol, str) else protocol)
