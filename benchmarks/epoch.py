"""One contender's epoch, in a process of its own. Prints its figures as JSON."""

from __future__ import annotations

import json
import os
import sys
import time

import torch
from torch.utils.data import DataLoader

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.slow_s3 import requests_so_far


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # Workers count once they have ended.


def main(name: str, job: Job, seed: int, counted: bool) -> None:
    contender = CONTENDERS[name]
    dataset = contender.make(job)
    if contender.is_warm:
        dataset.warm()
    if hasattr(os, "sync"):
        os.sync()  # Or the epoch would share the machine with the writing of earlier files.
    requests = requests_so_far() if counted else 0
    torch.manual_seed(seed)
    rows = torch.randperm(len(dataset)).tolist()
    if contender.is_slow:
        rounds = max(1, job.workers) * job.batch_size  # Whole rounds, so that no worker idles at the end.
        rows = rows[: max(1, round(len(rows) / 10 / rounds)) * rounds]
    loader = DataLoader(dataset, batch_size=job.batch_size, sampler=rows, num_workers=job.workers)
    if contender.has_our_loader:
        import s3stream

        # Its workers end with the epoch, like everyone else's.
        options = {"shuffle": True, "seed": seed, "num_workers": job.workers, "persistent_workers": False}
        loader = s3stream.DataLoader(dataset, job.batch_size, **options)
    cpu, started = _cpu_seconds(), time.perf_counter()
    images, first_batch = 0, 0.0
    for batch, _ in loader:
        first_batch = first_batch or time.perf_counter() - started
        assert batch.shape[1:] == (3, 224, 224) and batch.dtype == torch.uint8
        images += len(batch)
    seconds = time.perf_counter() - started
    assert images == len(rows)
    figures = {"images": images, "seconds": seconds, "first_batch": first_batch, "cpu": _cpu_seconds() - cpu}
    print(json.dumps({**figures, "requests": requests_so_far() - requests if counted else None}))


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])), int(sys.argv[3]), sys.argv[4] == "True")
