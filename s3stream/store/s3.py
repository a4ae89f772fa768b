"""The S3 store: blocking calls and futures in front of the asynchronous client."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from s3stream.process import PerProcess
from s3stream.stats import SharedCounters
from s3stream.store import listing
from s3stream.store.base import ListAgain, Listed, ObjectRef, Timed
from s3stream.store.client import Client
from s3stream.store.contact import Contact
from s3stream.store.location import split_url
from s3stream.store.options import S3Options
from s3stream.store.pool import acquire_pool, with_live_pool
from s3stream.store.route import find_route
from s3stream.store.transfer import sdk_client

# A download follows a `stat`, so the endpoint is known to be right, and an outage is worth a few minutes.
_DOWNLOAD_ATTEMPTS, _UPLOAD_ATTEMPTS = 15, 4


class _Session:
    def __init__(self, contact: Contact, options: S3Options, counters: SharedCounters) -> None:
        counters.add("requests", 0)  # Opens this process's record here, so that the loop never waits for it.
        self.pool = acquire_pool()
        self.client = Client(contact, options, self.pool.gate(options.concurrency), counters)

    def close(self) -> None:
        self.pool.release(self, self.client.close)


class S3Store:
    """The objects under `source`, a URL that ends in a slash. Making one contacts nothing.

    Any success from the time `since` on (by default, now) counts as first contact.
    """

    def __init__(
        self, source: str, options: S3Options | None, counters: SharedCounters, since: float | None = None
    ) -> None:
        self._source = source
        bucket, self._prefix = split_url(source)
        self._options = options or S3Options()
        route = find_route(bucket, self._options)
        self.address = f"{route.service} {bucket}/{self._prefix}"
        self.configured_region = route.region
        self._contact = Contact(route, self._options, since or time.time())
        self._counters = counters
        # A directory bucket lists in no order.
        self._listers = (
            1 if route.is_directory_bucket else min(listing.MOST_LISTERS, self._options.concurrency)
        )
        self._session: PerProcess[_Session] = PerProcess()

    @property
    def bucket_region(self) -> str | None:
        """Once it has answered. None where any region would have been accepted."""
        route = self._contact.route()
        is_checked = route.service.startswith("aws") and (
            route.region in route.host or not self._options.anonymous
        )
        return route.region if is_checked or route.region != self.configured_region else None

    def get(self, ref: ObjectRef) -> Future[bytes]:
        session = self._open()
        return session.pool.submit(session, session.client.get, self._in_bucket(ref))

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        session = self._open()
        return session.pool.submit_many(
            session, session.client.get, [(self._in_bucket(ref),) for ref in refs]
        )

    def timed_get(self, ref: ObjectRef) -> Future[Timed]:
        session = self._open()
        return session.pool.submit(session, session.client.timed_get, self._in_bucket(ref))

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[Listed]]:
        session = self._open()
        ask = partial(session.pool.submit, session, session.client.list_page, self._prefix)
        try:
            yield from listing.pages(ask, self._listers, self._source)
        except ListAgain:
            self._listers = 1
            raise

    def stat(self, key: str) -> ObjectRef:
        session = self._open()
        return (
            session.pool.submit(session, session.client.stat, self._prefix + key).result()._replace(key=key)
        )

    def download(self, key: str, path: Path) -> None:
        route = self._contact.route()
        with sdk_client(route, self._options, f"read {self._source}{key}", _DOWNLOAD_ATTEMPTS) as (
            client,
            arguments,
        ):
            client.download_file(route.bucket, self._prefix + key, str(path), arguments)

    def upload(self, path: Path, key: str) -> None:
        route = self._contact.route()
        with (
            sdk_client(route, self._options, f"write {self._source}{key}", _UPLOAD_ATTEMPTS) as (
                client,
                arguments,
            ),
            open(path, "rb") as file,
        ):
            client.upload_fileobj(file, route.bucket, self._prefix + key, arguments)

    def close(self) -> None:
        self._session.close()

    def _in_bucket(self, ref: ObjectRef) -> ObjectRef:
        return ObjectRef(self._prefix + ref.key, ref.size, ref.etag)

    def _open(self) -> _Session:
        return with_live_pool(self._session, self._make_session)

    def _make_session(self) -> _Session:
        return _Session(self._contact, self._options, self._counters)
