"""One contender's epoch, and all contenders' in turn."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.processes import Launcher, interleaved
from benchmarks.report import Run
from benchmarks.slow_s3 import requests_so_far


def race(
    launcher: Launcher, names: Sequence[str], job: Job, repeats: int, counted: bool = True
) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for repeat, name in interleaved(names, repeats):
        environment = CONTENDERS[name].environment
        run, peak = launcher.run(
            "benchmarks.epoch:measure", name, job, repeat, counted, environment=environment
        )
        shutil.rmtree(job.cache, ignore_errors=True)
        runs[name].append(run._replace(peak_mb=peak / 1e6))
        print(f"{repeat + 1}/{repeats} {name}: {run}", file=sys.stderr)
    return runs


def measure(name: str, job: Job, seed: int, counted: bool) -> Run:
    contender = CONTENDERS[name]
    dataset = contender.make(job)
    if contender.is_warm:
        dataset.warm()
    os.sync()  # Or the epoch would share the machine with the writing of earlier files.
    requests = requests_so_far() if counted else 0
    loader, expected = loader_for(dataset, job, seed, int(contender.is_slow), contender.has_our_loader)
    cpu, started = _cpu_seconds(), time.perf_counter()
    images, first_batch = 0, 0.0
    for batch, _ in loader:
        first_batch = first_batch or time.perf_counter() - started
        assert batch.shape[1:] == (3, 224, 224) and batch.dtype == torch.uint8
        images += len(batch)
    seconds, cpu = time.perf_counter() - started, _cpu_seconds() - cpu
    assert images == expected
    requests = (requests_so_far() - requests) / images if counted else None
    return Run(images / seconds, first_batch, 1000 * cpu / images, requests, 0)


def loader_for(
    dataset: Dataset, job: Job, seed: int, slow_rounds: int, is_ours: bool, **options
) -> tuple[DataLoader, int]:
    """A shuffled epoch, and its images. With `slow_rounds` it is a tenth, or that many batches a worker."""
    torch.manual_seed(seed)
    rows = torch.randperm(job.keys).tolist()
    if is_ours:
        import s3stream

        # Its workers end with the epoch, like everyone else's.
        options |= {"shuffle": True, "seed": seed, "num_workers": job.workers, "persistent_workers": False}
        return s3stream.DataLoader(dataset, job.batch_size, **options), len(rows)
    if slow_rounds:
        rounds = max(1, job.workers) * job.batch_size  # Whole rounds, so that no worker idles at the end.
        rows = rows[: max(slow_rounds, round(len(rows) / 10 / rounds)) * rounds]
    sampler = None if isinstance(dataset, IterableDataset) else rows
    return DataLoader(dataset, job.batch_size, sampler=sampler, num_workers=job.workers), len(rows)


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # Workers count once they have ended.
