"""What the stores of one dataset have in common when their sources lie in the same bucket."""

import contextlib

from s3stream.process import ProcessLocal
from s3stream.stats import SharedCounters
from s3stream.store.http.tls import load_certificates
from s3stream.store.options import S3Options
from s3stream.store.retrier import Retrier, live_retrier
from s3stream.store.s3.client import S3AttemptSender
from s3stream.store.s3.route import find_route
from s3stream.store.s3.status import BucketReachability


class _OpenStores(set[int]):
    """The ids of the stores that use a bucket in this process."""

    def close(self) -> None:
        self.clear()


class S3Bucket:
    """A bucket's endpoint, and in each process the retrier that has its credentials and runs its requests."""

    def __init__(self, name: str, options: S3Options, counters: SharedCounters, since: float) -> None:
        self._options, self._counters = options, counters
        self.configured_route = route = find_route(name, options)
        self.status = BucketReachability(route, options, since)
        self._retrier: ProcessLocal[Retrier[S3AttemptSender]] = ProcessLocal()
        self._stores: ProcessLocal[_OpenStores] = ProcessLocal()
        if route.scheme == "https":
            with contextlib.suppress(OSError):  # The first request reports it.
                load_certificates(route.ca_bundle)  # Forked workers then inherit them.

    def open(self, store: object) -> Retrier[S3AttemptSender]:
        self._stores.get(_OpenStores).add(id(store))
        return live_retrier(self._retrier, self._make_retrier)

    def close(self, store: object) -> None:
        """Close the retrier, unless another store still uses it."""
        stores = self._stores.get(_OpenStores)
        stores.discard(id(store))
        if not stores:
            self._retrier.close()

    def _make_retrier(self) -> Retrier[S3AttemptSender]:
        sender = S3AttemptSender(self.status, self._options, self._counters)
        return Retrier(sender, self._options, self._counters)
