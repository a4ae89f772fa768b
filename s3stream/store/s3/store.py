"""The S3 store: blocking calls and futures in front of the client on the event loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from s3stream.stats import SharedCounters
from s3stream.store.completion import MAX_LISTERS
from s3stream.store.options import S3Options
from s3stream.store.protocol import ListedObject, ObjectRef, RestartListing, TimedDownload
from s3stream.store.s3 import transfer
from s3stream.store.s3.bucket import S3Bucket
from s3stream.store.s3.listing import list_in_parallel
from s3stream.store.s3.operations import (
    GetObjectRequest,
    ListObjectsRequest,
    StatObjectRequest,
    TimedGetObjectRequest,
)
from s3stream.store.s3.pages import ListingPage
from s3stream.store.urls import split_url


class S3Store:
    """The S3 objects under `source`, a URL that ends in a slash. Creating the store sends no request.

    Failures are retried for long only if the bucket has answered after the time `since` (by default, now).
    Stores that are given the same `buckets` share one client for each bucket.
    """

    def __init__(
        self,
        source: str,
        options: S3Options | None,
        counters: SharedCounters,
        since: float | None = None,
        buckets: dict[str, S3Bucket] | None = None,
    ) -> None:
        self._source, self._options = source, options or S3Options()
        name, self._prefix = split_url(source)
        buckets = {} if buckets is None else buckets
        if name not in buckets:
            buckets[name] = S3Bucket(name, self._options, counters, since or time.time())
        self._bucket = buckets[name]
        route = self._bucket.configured_route
        self.address = f"{route.service} {name}/{self._prefix}"
        self.configured_region = route.region
        # A directory bucket lists its keys in no order, so its listing cannot be split into ranges.
        self._listers = 1 if route.is_directory_bucket else min(MAX_LISTERS, self._options.concurrency)

    @property
    def bucket_region(self) -> str | None:
        """The bucket's region, valid once S3 has answered. None if the server would accept any region."""
        route = self._bucket.status.route()
        names_region = route.region in route.host or not self._options.anonymous
        is_verified = route.service.startswith("aws") and names_region
        return route.region if is_verified or route.region != self.configured_region else None

    def cache_address(self, etag: str | None) -> str:
        return self.address

    def get(self, ref: ObjectRef) -> Future[bytes]:
        return self.get_many([ref])[0]

    def get_many(self, refs: Sequence[ObjectRef]) -> list[Future[bytes]]:
        retrier = self._bucket.open(self)
        return retrier.submit_many([GetObjectRequest(retrier.client, self._prefix, ref) for ref in refs])

    def timed_get(self, ref: ObjectRef) -> Future[TimedDownload]:
        retrier = self._bucket.open(self)
        return retrier.submit(TimedGetObjectRequest(retrier.client, self._prefix, ref))

    def list_page(self, token: str | None, after: str | None) -> Future[ListingPage]:
        """Start fetching the page for a continuation token, or else the page that follows a key."""
        retrier = self._bucket.open(self)
        return retrier.submit(ListObjectsRequest(retrier.client, self._prefix, token, after))

    def pages(self, enters: Callable[[str], bool] = bool) -> Iterator[list[ListedObject]]:
        try:
            yield from list_in_parallel(self.list_page, self._listers, self._source)
        except RestartListing:
            self._listers = 1
            raise

    def stat(self, key: str) -> ObjectRef:
        retrier = self._bucket.open(self)
        return ObjectRef(key, *retrier.submit(StatObjectRequest(retrier.client, self._prefix + key)).result())

    def download(self, key: str, path: Path) -> None:
        transfer.download(self._bucket.status.route(), self._options, self._prefix + key, path)

    def upload(self, path: Path, key: str) -> None:
        transfer.upload(self._bucket.status.route(), self._options, self._prefix + key, path)

    def close(self) -> None:
        self._bucket.close(self)
