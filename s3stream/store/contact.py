"""What a job's processes tell each other about a bucket: that it answers, and by which route."""

from __future__ import annotations

import dataclasses
import functools
import json
import time

import xxhash

from s3stream.stats import SharedCounters
from s3stream.store.options import S3Options
from s3stream.store.route import Route

_job_ledger = functools.cache(SharedCounters)


class Contact:
    """A success from `since` on, in any worker of any dataset, ends the short patience of first contact.

    So a new worker, or a validation set that is first read hours into a run, sits out an outage, while
    a dataset that is made during one still fails fast.
    """

    def __init__(self, route: Route, options: S3Options, since: float) -> None:
        self._configured, self._since = route, since
        self._name = xxhash.xxh3_64_hexdigest(ascii((route, options.profile, options.anonymous)).encode())
        self._counters = _job_ledger()

    def record(self, route: Route) -> None:
        self._counters.post(self._name, json.dumps({"at": time.time(), "route": dataclasses.asdict(route)}))

    def is_made(self) -> bool:
        posted = self._counters.posted(self._name)
        return bool(posted and json.loads(posted)["at"] >= self._since)

    def route(self) -> Route:
        """The last that worked, so that a wrong region is corrected once and not by each worker."""
        posted = self._counters.posted(self._name)
        return Route(**json.loads(posted)["route"]) if posted else self._configured
