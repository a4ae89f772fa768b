"""The S3 store: blocking calls and futures in front of the client on the event loop."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from s3stream.process import ProcessLocal
from s3stream.stats import SharedCounters
from s3stream.store.completion import MAX_LISTERS
from s3stream.store.http.tls import load_certificates
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject, ObjectRef, RestartListing, TimedDownload
from s3stream.store.retrier import Retrier, live_retrier
from s3stream.store.s3 import transfer
from s3stream.store.s3.client import S3AttemptSender
from s3stream.store.s3.listing import list_in_parallel
from s3stream.store.s3.operations import (
    GetObjectRequest,
    ListObjectsRequest,
    StatObjectRequest,
    TimedGetObjectRequest,
)
from s3stream.store.s3.pages import ListingPage
from s3stream.store.s3.route import find_route
from s3stream.store.s3.status import BucketReachability
from s3stream.store.urls import split_url


class S3Store:
    """The S3 objects under `source`, a URL that ends in a slash. Creating the store sends no request.

    Failures are retried for long only if the bucket has answered after the time `since` (by default, now).
    """

    def __init__(
        self, source: str, options: S3Options | None, counters: SharedCounters, since: float | None = None
    ) -> None:
        self._source, self._options, self._counters = source, options or S3Options(), counters
        bucket, self._prefix = split_url(source)
        route = find_route(bucket, self._options)
        self.address = f"{route.service} {bucket}/{self._prefix}"
        self.configured_region = route.region
        self._status = BucketReachability(route, self._options, since or time.time())
        # A directory bucket lists its keys in no order, so its listing cannot be split into ranges.
        self._listers = 1 if route.is_directory_bucket else min(MAX_LISTERS, self._options.concurrency)
        self._retrier: ProcessLocal[Retrier[S3AttemptSender]] = ProcessLocal()
        if route.scheme == "https":
            with contextlib.suppress(OSError):  # The first request reports it.
                load_certificates(route.ca_bundle)  # Forked workers then inherit them.

    @property
    def bucket_region(self) -> str | None:
        """The bucket's region, valid once S3 has answered. None if the server would accept any region."""
        route = self._status.route()
        names_region = route.region in route.host or not self._options.anonymous
        is_verified = route.service.startswith("aws") and names_region
        return route.region if is_verified or route.region != self.configured_region else None

    def cache_address(self, etag: str) -> str:
        return self.address

    def get(self, ref: ObjectRef) -> Future[bytes]:
        return self.get_many([ref])[0]

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        retrier = self._open()
        return retrier.submit_many([GetObjectRequest(retrier.client, self._prefix, ref) for ref in refs])

    def timed_get(self, ref: ObjectRef) -> Future[TimedDownload]:
        retrier = self._open()
        return retrier.submit(TimedGetObjectRequest(retrier.client, self._prefix, ref))

    def list_page(self, token: str | None, after: str | None) -> Future[ListingPage]:
        """Start fetching the page for a continuation token, or else the page that follows a key."""
        retrier = self._open()
        return retrier.submit(ListObjectsRequest(retrier.client, self._prefix, token, after))

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[ListedObject]]:
        try:
            yield from list_in_parallel(self.list_page, self._listers, self._source)
        except RestartListing:
            self._listers = 1
            raise

    def stat(self, key: str) -> ObjectRef:
        retrier = self._open()
        return ObjectRef(key, *retrier.submit(StatObjectRequest(retrier.client, self._prefix + key)).result())

    def download(self, key: str, path: Path) -> None:
        transfer.download(self._status.route(), self._options, self._prefix + key, path)

    def upload(self, path: Path, key: str) -> None:
        transfer.upload(self._status.route(), self._options, self._prefix + key, path)

    def close(self) -> None:
        self._retrier.close()

    def _open(self) -> Retrier[S3AttemptSender]:
        return live_retrier(self._retrier, self._make_retrier)

    def _make_retrier(self) -> Retrier[S3AttemptSender]:
        return Retrier(
            S3AttemptSender(self._status, self._options, self._counters), self._options, self._counters
        )
