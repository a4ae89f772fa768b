"""How our DataLoader feeds a training loop: its waiting, its memory and its start."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks import bucket, photos
from benchmarks.contenders import TRANSFORM
from benchmarks.processes import apart, heap_of
from s3stream import DataLoader, Index, S3ImageDataset
from s3stream.transforms import RandomResizedCrop

BATCH, WORKERS = 64, 2


def _loader(index: Path, transform: Callable = TRANSFORM) -> DataLoader:
    # A process that was spawned would spawn its workers too.
    start = multiprocessing.get_all_start_methods()[0]
    dataset = S3ImageDataset(index, transform)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, multiprocessing_context=start)


def _heap_mb() -> float:
    return heap_of(psutil.Process()) / 1e6


def waiting(index: Path, epochs: int) -> float:
    """`wait_fraction` with a step that sleeps 1.25 times as long as a batch takes to load."""
    with _loader(index) as loader:
        sum(1 for _ in loader)
        started = time.perf_counter()
        batches = sum(1 for _ in range(2) for _ in loader)
        step = 1.25 * (time.perf_counter() - started) / batches
    with _loader(index) as loader:
        for _ in itertools.chain.from_iterable(itertools.repeat(loader, epochs)):
            time.sleep(step)
        return loader.stats().wait_fraction


def memory_by_epoch(index: Path, epochs: int) -> list[float]:
    with _loader(index, RandomResizedCrop(224, flip=True)) as loader:
        after_each = []
        for _ in range(epochs):
            sum(1 for _ in loader)
            after_each.append(_heap_mb())
        return after_each


def start_and_memory(index: Path, batches: int) -> tuple[float, float, float]:
    """Seconds to make the dataset and the loader, seconds from there to the first batch, and MB later on."""
    started = time.perf_counter()
    with _loader(index, RandomResizedCrop(224, flip=True)) as loader:
        made, loop = time.perf_counter(), iter(loader)
        next(loop)
        first = time.perf_counter()
        sum(1 for _ in itertools.islice(loop, batches))
        return made - started, first - made, _heap_mb()


def _repeat_rows(index: Path, rows: int, path: Path) -> None:
    table = Index.open(index).table
    Index.from_table(table.take(np.arange(rows) % len(table))).save(path)
    Index.open(path)  # Makes the mapped copy, as a machine does once.


def main() -> None:
    parser = bucket.flags(__doc__, keys=1280, has_chart=False)
    parser.add_argument("--epochs", type=int, default=20, help="over which memory is followed")
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the large index")
    arguments = parser.parse_args()
    images, repeats = photos.load(arguments.images, arguments.keys), range(arguments.repeats)
    with (
        bucket.laid_out(images, arguments.keys) as scratch,
        bucket.served(scratch, arguments.latency_ms) as index,
    ):
        fractions = sorted(apart(waiting, index, 5) for _ in repeats)
        print(
            f"wait_fraction: {median(fractions):.2%} ({fractions[0]:.2%} to {fractions[-1]:.2%}); target 2%"
        )
        memory = apart(memory_by_epoch, index, arguments.epochs)
        print(f"memory after each epoch, in MB: {' '.join(f'{each:.0f}' for each in memory)}")
        sizes = {rows: scratch / str(rows) for rows in (arguments.rows // 10, arguments.rows)}
        for rows, path in sizes.items():
            apart(_repeat_rows, index, rows, path)
        runs = [{rows: apart(start_and_memory, path, 40) for rows, path in sizes.items()} for _ in repeats]
        for rows in sizes:
            made, first, heap = map(median, zip(*(run[rows] for run in runs), strict=True))
            print(
                f"{rows:,} rows: made in {made:.2f} s, first batch {first:.2f} s later (target 3 s), "
                f"{heap:.0f} MB"
            )


if __name__ == "__main__":
    main()
