"""Timing GETs: the first byte and its tail, throughput against concurrency, and the regions."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import queue
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from statistics import fmean, median

import botocore.session
import numpy as np
from botocore.utils import BadIMDSRequestError, IMDSRegionProvider

from s3stream.errors import BadSampleError, ChangedObjectError, UnreachableError, printable
from s3stream.index.rows import Rows
from s3stream.machine import most_connections
from s3stream.profiling.doctor.figures import Level, Network
from s3stream.stats import SharedCounters
from s3stream.store import S3Options, S3Store, Store, StoreFactory, Timed

FIRST_TRIES = 5
_GETS = {1: 16, 4: 32, 16: 208, 64: 384, 256: 1280}
_MOST_BYTES_A_LEVEL, _SECONDS_A_LEVEL = 500_000_000, 3.0
_SECONDS_FOR_THE_FIRST = 20
_KEPT_BODIES, _KEPT_BYTES = 48, 100_000_000
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


def gets_by_concurrency(mean_bytes: float) -> dict[int, int]:
    """Fewer of large objects. A level needs some rounds, as its first and last are not steady."""
    most = int(_MOST_BYTES_A_LEVEL // mean_bytes)
    return {
        level: max(min(gets, most), 1)
        for level, gets in _GETS.items()
        if level == 1 or level <= min(most / 4, most_connections())
    }


class Prober(contextlib.ExitStack):
    """It reads the rows of `order`, again and again if they are few."""

    def __init__(self, rows: Rows, order: Sequence[int], s3: S3Options) -> None:
        super().__init__()
        self._rows, self._order, self._profile = rows, itertools.cycle(order), s3.profile
        self._access, self._counters = (
            StoreFactory(dataclasses.replace(s3, concurrency=max(_GETS))),
            SharedCounters(),
        )
        self._stores: dict[str, Store] = {}
        self._stale: set[int] = set()
        self.bodies: list[bytes] = []
        """Some of those that arrived, to decode."""

    def first_contact(self) -> None:
        """Raises whatever keeps us from the data."""
        for left in reversed(range(FIRST_TRIES)):
            try:
                self._first = self._request(row := next(self._order)).result(_SECONDS_FOR_THE_FIRST)
            except concurrent.futures.TimeoutError:
                raise UnreachableError(
                    f"{printable(self._rows.url(row))}, of {self._rows.size(row):,} bytes, did not arrive in "
                    f"{_SECONDS_FOR_THE_FIRST} s. Check the network, or train nearer to the bucket."
                ) from None
            except (BadSampleError, ChangedObjectError):
                self._stale.add(row)
                if not left:
                    raise
            else:
                self.bodies.append(self._first.body)
                return

    def measure(self, plan: dict[int, int], batch: int) -> Network:
        """`batch` is how many GETs a batch has in flight."""
        levels: list[Level] = []
        unloaded: list[Timed] = []
        for concurrency, gets in plan.items():
            level, timings = self._run(concurrency, gets)
            if not timings:  # They share a link that is too slow for any to finish.
                levels += [level] * bool(levels)
                break
            levels.append(level)
            if not unloaded or _usual(timings) < 1.5 * _usual(unloaded):
                unloaded += timings
            if concurrency >= 16 and level.objects_per_second < 1.2 * levels[-2].objects_per_second:
                break
        unloaded, levels = unloaded or [self._first], levels or [Level(1, 1 / self._first.whole, 0)]
        wholes, best = (
            [each.whole for each in unloaded],
            max(levels, key=lambda each: each.objects_per_second),
        )
        first_bytes = np.percentile([each.first_byte for each in unloaded], list(_PERCENTILES.values()))
        regions = (store.bucket_region for store in self._stores.values() if isinstance(store, S3Store))
        region = next(filter(None, regions), None)
        return Network(
            first_byte=dict(zip(_PERCENTILES, first_bytes.tolist(), strict=True)),
            mean_get=fmean(wholes),
            slowest_get=float(np.quantile(wholes, batch / (batch + 1))),
            cpu_per_get=best.cpu_share / best.objects_per_second,
            levels=levels,
            stale=len(self._stale),
            bucket_region=region,
            own_region=region and _own_region(self._profile),
        )

    def _run(self, concurrency: int, gets: int) -> tuple[Level, list[Timed]]:
        started, cpu = time.perf_counter(), time.process_time()
        arrivals = list(self._arrivals(concurrency, gets, started + _SECONDS_A_LEVEL))
        seconds = time.perf_counter() - started
        # The first round opens the connections, and in the last ever fewer are in flight.
        steady = arrivals[concurrency - 1 : gets - concurrency + 1]
        if len(steady) > concurrency:
            rate, timings = (len(steady) - 1) / (steady[-1][0] - steady[0][0]), arrivals[concurrency:]
        else:
            rate, timings = len(arrivals) / seconds, arrivals
        cpu_share = (time.process_time() - cpu) / max(len(arrivals), 1) * rate
        return Level(concurrency, rate, cpu_share), [timed for _, timed in timings]

    def _arrivals(self, concurrency: int, gets: int, deadline: float) -> Iterator[tuple[float, Timed]]:
        ended: queue.SimpleQueue[Future[Timed]] = queue.SimpleQueue()
        flying: dict[Future[Timed], int] = {}
        rows = itertools.islice(self._order, gets)
        try:
            while time.perf_counter() < deadline:
                for row in itertools.islice(rows, concurrency - len(flying)):
                    flying[future := self._request(row)] = row
                    future.add_done_callback(ended.put)
                if not flying:
                    return
                try:
                    row = flying.pop(future := ended.get(timeout=max(deadline - time.perf_counter(), 0)))
                    timed = future.result()
                except queue.Empty:
                    return
                except (BadSampleError, ChangedObjectError):
                    self._stale.add(row)
                    continue
                if len(self.bodies) < _KEPT_BODIES and sum(map(len, self.bodies)) < _KEPT_BYTES:
                    self.bodies.append(timed.body)
                yield time.perf_counter(), timed._replace(body=b"")
        finally:
            for future in flying:
                future.cancel()

    def _request(self, row: int) -> Future[Timed]:
        if (source := self._rows.source(row)) not in self._stores:
            self._stores[source] = self.enter_context(
                contextlib.closing(self._access.store(source, self._counters))
            )
        return self._stores[source].timed_get(self._rows.ref(row))


def _own_region(profile: str | None) -> str | None:
    """Other clouds answer at the same address, and a Local Zone's name goes on after its region's."""
    try:
        zone = IMDSRegionProvider(botocore.session.Session(profile=profile)).provide()
    except BadIMDSRequestError:
        return None
    return match[0] if (match := re.match(r"[a-z]{2,4}(-[a-z]+)+-\d+", zone or "")) else None


def _usual(timings: list[Timed]) -> float:
    return median(each.whole for each in timings)
