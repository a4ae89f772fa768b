"""The S3 store: blocking calls and futures in front of the asynchronous client."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Future

from s3stream.errors import UnreachableError, UsageError, printable
from s3stream.process import PerProcess
from s3stream.stats import Ledger
from s3stream.store.base import Listed, ObjectRef
from s3stream.store.client import Client
from s3stream.store.contact import Contact
from s3stream.store.location import split_url
from s3stream.store.options import S3Options
from s3stream.store.pool import acquire_pool
from s3stream.store.route import find_route


class _Session:
    def __init__(self, contact: Contact, options: S3Options, ledger: Ledger) -> None:
        ledger.add("requests", 0)  # Opens this process's record here, so that the loop never waits for it.
        self.pool = acquire_pool()
        self.client = Client(contact, options, self.pool.gate(options.concurrency), ledger)

    def close(self) -> None:
        self.pool.release(self, self.client.close)


class S3Store:
    """The objects under `source`, a URL that ends in a slash. Making one contacts nothing.

    Any success from the time `since` on (by default, now) counts as first contact.
    """

    def __init__(
        self, source: str, options: S3Options | None, ledger: Ledger, since: float | None = None
    ) -> None:
        if not isinstance(options, S3Options | None):
            raise UsageError(f"s3 must be an S3Options, not a {type(options).__name__}.")
        self._source = source
        bucket, self._prefix = split_url(source)
        self._options = options or S3Options()
        route = find_route(bucket, self._options)
        self.address = f"{route.service} {bucket}/{self._prefix}"
        self._contact = Contact(route, self._options, since or time.time())
        self._ledger = ledger
        self._session: PerProcess[_Session] = PerProcess()

    def get(self, ref: ObjectRef) -> Future[bytes]:
        session = self._open()
        return session.pool.submit(
            session, session.client.get, ObjectRef(self._prefix + ref.key, ref.size, ref.etag)
        )

    def pages(self) -> Iterator[list[Listed]]:
        session = self._open()
        coming = session.pool.submit(session, session.client.list_page, self._prefix, None)
        tokens: set[str] = set()
        try:
            while True:
                objects, token = coming.result()
                if token is None:
                    yield objects
                    return
                if token in tokens:
                    raise UnreachableError(
                        f"Cannot list {printable(self._source)}: the server repeats a page without end. "
                        "It must support ListObjectsV2."
                    )
                tokens.add(token)
                coming = session.pool.submit(session, session.client.list_page, self._prefix, token)
                yield objects
        finally:
            coming.cancel()

    def close(self) -> None:
        self._session.close()

    def _open(self) -> _Session:
        session = self._session.get(self._make_session)
        if session.pool.ended:
            self._session.close()
            session = self._session.get(self._make_session)
        return session

    def _make_session(self) -> _Session:
        return _Session(self._contact, self._options, self._ledger)
