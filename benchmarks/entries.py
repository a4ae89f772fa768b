"""What a million cache entries cost beside a thousand: opening, a read, and a worker's own memory."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader

from benchmarks.processes import own_memory
from s3stream import Cache, Index, S3ImageDataset
from s3stream.demo.server import isolated_from_aws

BODY_BYTES = 3000


def _index(rows: int) -> Index:
    numbers = range(rows)
    columns = {
        "source": ["s3://data/train/"] * rows,
        "key": [f"n{n % 1000:08d}/n{n % 1000:08d}_{n}.JPEG" for n in numbers],
        "size": np.full(rows, BODY_BYTES),
        "etag": [f"{n:032x}" for n in numbers],
        "label": np.full(rows, -1),
        "class_name": pa.nulls(rows, pa.string()),
    }
    return Index.from_table(pa.table(columns))


def _open(folder: Path, index: Index, cached: bool = True) -> S3ImageDataset:
    cache = Cache(disk=8192 * len(index) + 10**7, dir=folder) if cached else None
    return S3ImageDataset(index, decoder=len, cache=cache)


def fill(folder: Path, rows: int) -> float:
    """Through the cache's own writer, with made-up bodies in place of GETs. Returns the seconds."""
    folder.mkdir()
    _index(rows).save(folder / "index")
    with _open(folder, Index.open(folder / "index")) as dataset:
        started, session = time.perf_counter(), dataset._images.open_cache()
        for row in range(rows):
            session.keep(session.slot(row), b"%*d" % (BODY_BYTES, row), None)
        session.flush()
        return time.perf_counter() - started


def measure(folder: Path, seed: int, reads: int = 50_000) -> dict[str, float]:
    index = Index.open(folder / "index")
    _open(folder, index, cached=False)  # The AWS SDK loads once, with a cache or without.
    started = time.perf_counter()
    dataset = _open(folder, index)
    opening = time.perf_counter() - started
    batches = np.random.default_rng(seed).integers(len(index), size=(reads // 500, 500))
    before, *_, after = DataLoader(dataset, batch_sampler=batches, num_workers=1, collate_fn=own_memory)
    chance = np.random.default_rng(seed + 1000)
    scattered = _read(dataset, chance.integers(len(index), size=reads))
    # As many different entries at either size, so that the system's caches favour neither.
    rows = chance.permutation(len(index))[:1000]
    _read(dataset, rows)
    from_memory = _read(dataset, np.resize(rows, reads))
    from_device = median(_read(dataset, rows, from_device=True) for _ in range(5))
    assert (dataset.stats().disk_hits, dataset.stats().requests) == (3 * reads + 6 * len(rows), 0)
    figures = {"open": opening, "memory": from_memory, "device": from_device, "scattered": scattered}
    return figures | {"heap": after / 1e6, "growth": (after - before) / 1e6}


def _read(dataset: S3ImageDataset, rows: np.ndarray, from_device: bool = False) -> float:
    """Microseconds for each row."""
    session = dataset._images.open_cache()
    for row in rows if from_device else ():
        with open(session.disk.folder.entry(session.slot(row).data.name), "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    batches = [rows[start : start + 50].tolist() for start in range(0, len(rows), 50)]
    started = time.perf_counter()
    for batch in batches:
        dataset.__getitems__(batch)
    return (time.perf_counter() - started) / len(rows) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000, help="it needs 4.2 kB of disk for each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(Path(arguments.measure[0]), int(arguments.measure[1]))))
        return
    with tempfile.TemporaryDirectory() as scratch, isolated_from_aws():
        os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", XDG_CACHE_HOME=scratch)
        runs: dict[int, list[dict[str, float]]] = {1000: [], arguments.entries: []}
        written = {rows: fill(Path(scratch, str(rows)), rows) / rows * 1e6 for rows in runs}
        os.sync()
        for seed in range(arguments.repeats):
            for rows, figures in runs.items():
                command = [sys.executable, "-m", __spec__.name, "--measure", f"{scratch}/{rows}", str(seed)]
                figures.append(json.loads(subprocess.check_output(command)))
        _report(runs, written)  # Before the folder is deleted, which takes minutes.


def _report(runs: dict[int, list[dict[str, float]]], written: dict[int, float]) -> None:
    reads = {"memory": "A read, from memory", "device": "From the device", "scattered": "Of any row"}
    print(
        f"| Entries | Opening | {' | '.join(reads.values())} | A write | Worker's own memory | Its growth |"
    )
    print("|--:" * 8 + "|")
    for rows, figures in runs.items():
        mid = {name: median(each[name] for each in figures) for name in figures[0]}
        micros = " | ".join(f"{each:.0f} µs" for each in (*map(mid.get, reads), written[rows]))
        print(
            f"| {rows:,} | {mid['open']:.2f} s | {micros} | {mid['heap']:.0f} MB | {mid['growth']:.1f} MB |"
        )
    sys.stdout.flush()


if __name__ == "__main__":
    main()
