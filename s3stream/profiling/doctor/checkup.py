"""The doctor's round: which objects it reads, and the probes in their order, within a minute."""

from __future__ import annotations

import dataclasses
import math
import time
from pathlib import Path

import numpy as np

from s3stream import errors
from s3stream.index import Index
from s3stream.index.addresses import Addresses
from s3stream.index.rows import Rows
from s3stream.index.statistics import figures_of
from s3stream.machine import usable_cores
from s3stream.profiling.doctor import network
from s3stream.profiling.doctor.figures import Data, Figures, Trial
from s3stream.profiling.doctor.settings import Settings, choose
from s3stream.profiling.doctor.verdict import Verdict, judge
from s3stream.store import S3Options

_SECONDS = 54.0
"""Of the minute. The rest is for starting and for ending the workers."""
_RETRY_SECONDS = 5.0
_TRIAL_ROWS, _TRIAL_BYTES = 2500, 10**9
"""For each core, but for no more than:"""
_TRIAL_CORES = 16

_STEPS: list[tuple[type[errors.S3StreamError], str]] = [
    (errors.UnknownHostError, "name"),
    (errors.BucketError, "name"),
    (errors.TlsError, "TLS"),
    (errors.CredentialsError, "credentials"),
    (errors.AccessError, "permission"),
    (errors.UnreachableError, "connection"),
    (errors.BadSampleError, "objects"),
    (errors.ChangedObjectError, "objects"),
    (errors.BadIndexError, "index"),
]


def failed_step(error: errors.S3StreamError) -> str:
    return next((step for kind, step in _STEPS if isinstance(error, kind)), "settings")


@dataclasses.dataclass(frozen=True)
class Findings:
    figures: Figures
    settings: Settings
    trial: Trial | None
    verdict: Verdict


class Checkup:
    """Making one contacts nothing."""

    def __init__(self, index: Index, s3: S3Options) -> None:
        if not len(index):
            raise errors.BadIndexError("The index has no rows, so there is nothing to measure. Index again.")
        self._deadline = time.perf_counter() + _SECONDS
        self._index, self._s3 = index, dataclasses.replace(s3, retry_for=_RETRY_SECONDS)
        self._rows, about = Rows(index), figures_of(index)
        epoch = about["epoch"]
        self._data = Data(
            len(index),
            about["bytes"],
            epoch["objects"],
            epoch["bytes"] - about["bytes"],
            epoch["s3_requests"],
            Addresses(self._rows, self._rows.sources).without_etag(),
            tuple(about["pairs"]),
        )
        self._gets = network.gets_by_concurrency(self._data.mean_bytes)
        probed = network.FIRST_TRIES + sum(self._gets.values())
        tried = min(usable_cores(), _TRIAL_CORES) * min(_TRIAL_ROWS, _TRIAL_BYTES / self._data.mean_bytes)
        tried = min(math.ceil(tried), len(index))
        # Other rows for the trial than for the probes, where there are enough, as a server has caches too.
        rows = np.random.default_rng().choice(len(index), min(probed + tried, len(index)), replace=False)
        self._probed, self._tried = rows[:probed].tolist(), rows[-tried:]
        self.most_gets = probed + math.ceil(1.05 * tried) + usable_cores()
        """With hedges. Only a failing request or a bad object adds to it."""
        self.most_bytes = round(self.most_gets * self._data.mean_bytes)

    def run(self, batch_size: int, crop: int | None, cache_dir: Path) -> Findings:
        with network.Prober(self._rows, self._probed, self._s3) as prober:
            prober.first_contact()
            reached = prober.measure(self._gets, min(batch_size, S3Options.concurrency))
        from s3stream.profiling.doctor import (
            decoding,
            host,
            trial,
        )  # Only now, as they import torch, which takes seconds.

        figures = Figures(self._data, reached, decoding.measure(prober.bodies, crop), host.measure(cache_dir))
        settings = choose(figures, batch_size)
        guess, seconds = (
            judge(figures, settings, ""),
            self._deadline - time.perf_counter(),
        )
        tried = trial.run(self._index.select(self._tried), settings, self._s3, cache_dir, guess, seconds)
        return Findings(
            figures, settings, tried if isinstance(tried, Trial) else None, judge(figures, settings, tried)
        )
