"""A short run of the recommended settings, with real workers and a cache that is thrown away."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from s3stream.cache import Cache
from s3stream.dataset import S3ImageDataset
from s3stream.errors import S3StreamError, S3StreamWarning
from s3stream.index import Index
from s3stream.loading import DataLoader
from s3stream.profiling import probe
from s3stream.profiling.diagnosis.timing import Timer
from s3stream.profiling.doctor.figures import Trial
from s3stream.profiling.doctor.host import scratch_beside
from s3stream.profiling.doctor.settings import Settings
from s3stream.profiling.doctor.verdict import Verdict
from s3stream.store import S3Options
from s3stream.transforms import Normalize, RandomResizedCrop

_COLD_SECONDS, _WARM_SECONDS = 8.0, 4.0
_FEWEST_ROUNDS, _SECONDS_A_BATCH = 8, 0.4


class _Batches:
    """A batch sampler whose rows and size change between loops, so that the same workers serve both."""

    rows: Iterator[int]
    size: int

    def __iter__(self) -> Iterator[list[int]]:
        return iter(lambda: list(itertools.islice(self.rows, self.size)), [])


def run(
    index: Index, settings: Settings, s3: S3Options, cache_dir: Path, guess: Verdict, seconds: float
) -> Trial | str:
    """Each of the index's rows is fetched at most once. Text says why it failed."""
    if seconds < _COLD_SECONDS:
        return "The measurements used up the minute."
    patience = seconds / 2  # For the workers to start, or for a last batch that never comes.
    deadline = time.perf_counter() + seconds - patience
    workers, batches = max(settings.workers, 1), _Batches()

    def batch_size(samples_a_round: float) -> int:
        """Smaller than the user's where too few of those would arrive in the time."""
        return max(int(min(settings.batch_size, samples_a_round / workers)), 1)

    batches.rows = iter(range(len(index)))
    batches.size = batch_size(min(guess.first_epoch.expected * _SECONDS_A_BATCH, len(index) / _FEWEST_ROUNDS))
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", S3StreamWarning)
            folder = stack.enter_context(
                scratch_beside(cache_dir if settings.disk else Path(tempfile.gettempdir()))
            )
            dataset = stack.enter_context(_dataset(index, settings, s3, folder))
            loader = stack.enter_context(_loader(dataset, settings, batches, patience))
            cold, seen, network_share, start = _rate(loader, _COLD_SECONDS, deadline)
            fitting = min(seen, int(max(settings.ram, settings.disk) / settings.stored_bytes / 2))
            if not _are_cached(dataset, fitting) or time.perf_counter() + 1 > deadline:
                return Trial(cold, None, network_share, start)
            batches.rows = itertools.cycle(range(fitting))
            batches.size = min(batch_size(guess.later_epochs.expected * _SECONDS_A_BATCH), fitting)
            return Trial(cold, _rate(loader, _WARM_SECONDS, deadline)[0], network_share, start)
    except (S3StreamError, RuntimeError, OSError) as error:  # torch's time-out is a RuntimeError.
        last_line = str(error).strip().rpartition("\n")[2]
        return f"Their trial failed: {last_line[:400].rstrip('.')}."


def _are_cached(dataset: S3ImageDataset, rows: int) -> bool:
    """Or going round them would make GETs without bound."""
    until = time.perf_counter() + 1
    while rows and time.perf_counter() < until:  # The workers may still be writing.
        if probe.are_cached(dataset, range(rows)):
            return True
        time.sleep(0.1)
    return False


def _dataset(index: Index, settings: Settings, s3: S3Options, folder: Path) -> S3ImageDataset:
    has_cache = settings.ram or settings.disk
    return S3ImageDataset(
        index,
        RandomResizedCrop(settings.crop, flip=True) if settings.crop else None,
        decoder=None if settings.crop else bytes,
        short_side=settings.short_side,
        cache=Cache(ram=settings.ram, disk=settings.disk, dir=folder, store=settings.store)
        if has_cache
        else None,
        on_error="replace",
        max_bad=0.1,
        s3=dataclasses.replace(s3, concurrency=settings.concurrency),
    )


def _loader(dataset: S3ImageDataset, settings: Settings, batches: _Batches, patience: float) -> DataLoader:
    make = partial(DataLoader, prefetch_factor=settings.prefetch_factor, timeout=patience)
    loader = (make if settings.workers else DataLoader)(
        dataset,
        batch_sampler=batches,
        num_workers=settings.workers,
        device=settings.device,
        batch_transform=Normalize("imagenet") if settings.crop and settings.device else None,
        distributed=False,
    )
    probe.set_timer(loader, Timer(dataset))
    return loader


def _rate(loader: DataLoader, seconds: float, deadline: float) -> tuple[float, int, float, float]:
    """The steady samples per second, the samples, the network's share of the work, and the seconds lost."""
    arrivals, seen, spent = [(time.perf_counter(), 0)], 0, Counter[str]()
    for (_, labels), stopwatch in probe.timed_batches(loader):
        seen += len(labels)
        arrivals.append((now := time.perf_counter(), seen))
        if now > min(arrivals[1][0] + seconds, deadline):
            break
        if len(arrivals) > 2 * loader.num_workers:
            spent.update(stopwatch.seconds)
    # Workers deliver in bursts, so whole rounds are timed. The first quarter of them is the start.
    rounds = arrivals[:: max(loader.num_workers, 1)]
    (began, before), (ended, after) = (
        (rounds[len(rounds) // 4], rounds[-1]) if len(rounds) > 1 else (arrivals[0], arrivals[-1])
    )
    rate = (after - before) / (ended - began)
    start = max(began - arrivals[0][0] - before / rate, 0)
    return rate, seen, spent["network"] / (sum(spent.values()) or 1), start
