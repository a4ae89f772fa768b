"""What a job's processes tell each other about a bucket: that it answers, and by which route."""

import dataclasses
import functools
import json
import time

import xxhash

from s3stream.stats import SharedCounters
from s3stream.store.options import S3Options
from s3stream.store.s3.route import BucketEndpoint

_shared_by_job = functools.cache(SharedCounters)


class BucketReachability:
    """Records whether a bucket has answered any worker of any dataset after the time `since`.

    Until it has, failures are raised within seconds. So a new worker, or a validation set that is first
    read hours into a run, waits for an outage to end, while a dataset that is created during one fails fast.
    """

    def __init__(self, route: BucketEndpoint, options: S3Options, since: float) -> None:
        self._configured_route, self._since = route, since
        self._name = xxhash.xxh3_64_hexdigest(ascii((route, options.profile, options.anonymous)).encode())
        self._shared = _shared_by_job()

    def record_answer(self, route: BucketEndpoint) -> None:
        self._shared.write_text(
            self._name, json.dumps({"at": time.time(), "route": dataclasses.asdict(route)})
        )

    def has_answered(self) -> bool:
        posted = self._shared.read_text(self._name)
        return bool(posted and json.loads(posted)["at"] >= self._since)

    def route(self) -> BucketEndpoint:
        """Return the last endpoint at which any worker reached the bucket, or else the configured one."""
        posted = self._shared.read_text(self._name)
        return BucketEndpoint(**json.loads(posted)["route"]) if posted else self._configured_route
