"""Indexing beside boto3's paginator, and what ten times the keys cost in time and memory."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import boto3

from benchmarks import bucket
from benchmarks.catalogue import LAYOUTS
from benchmarks.processes import own_memory
from benchmarks.slow_s3 import BUCKET, requests_so_far
from s3stream import Index


def catalogue(page_ms: float) -> contextlib.AbstractContextManager[None]:
    return bucket.server("benchmarks.catalogue", "--page-ms", page_ms)


def index(layout: str, keys: int, output: Path) -> dict[str, float]:
    """The whole command, from its start until the file is written."""
    command = [sys.executable, "-m", "s3stream", "index", f"s3://{BUCKET}/{layout}/{keys}/", "-o", output]
    requests, started = requests_so_far(), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        report = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - started
    assert f" {keys:,}\n" in report, report
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "requests": requests_so_far() - requests, "peak": peak / 1e9}


def beside_boto3(
    layout: str, keys: int, repeats: int, output: Path
) -> tuple[list[dict[str, float]], float, int]:
    """Our runs, and boto3's seconds and requests. It lists the keys once, in legs between our runs."""
    pages = iter(
        boto3.Session()
        .client("s3")
        .get_paginator("list_objects_v2")
        .paginate(Bucket=BUCKET, Prefix=f"{layout}/{keys}/")
    )
    ours, paces, requests = [], [], 0
    for _ in range(repeats):
        ours.append(index(layout, keys, output))
        started = time.perf_counter()
        sizes = [len(page["Contents"]) for page in itertools.islice(pages, -(-keys // 1000 // repeats))]
        paces.append((time.perf_counter() - started) / sum(sizes))
        requests += len(sizes)
    return ours, median(paces) * keys, requests


def in_use(path: Path) -> dict[str, float]:
    """Opening the index, and the memory of a worker that has looked up rows all over it."""
    import numpy as np
    from torch.utils.data import DataLoader

    from s3stream import S3ImageDataset

    started = time.perf_counter()
    opened = Index.open(path)
    figures = {"open": time.perf_counter() - started}
    samples = S3ImageDataset(opened).samples
    rows = np.random.default_rng(0).integers(len(samples), size=(20, 5000))
    for method in ("fork", "spawn"):
        loader = DataLoader(
            samples, batch_sampler=rows, num_workers=1, collate_fn=own_memory, multiprocessing_context=method
        )
        figures[method] = list(loader)[-1] / 1e6
    return figures


def _middle(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(each[name] for each in runs) for name in runs[0]}


def _speed(arguments: argparse.Namespace, scratch: Path) -> None:
    print("| Layout | boto3 | s3stream | Faster by | Requests, of boto3's |\n|---" + "|--:" * 4 + "|")
    for layout in arguments.layouts:
        ours, seconds, requests = beside_boto3(layout, arguments.keys, arguments.repeats, scratch / "index")
        mid = _middle(ours)
        ratios = f"{seconds / mid['seconds']:.1f}× | {mid['requests'] / requests:.2f}×"
        print(f"| {layout} | {seconds:.0f} s | {mid['seconds']:.1f} s | {ratios} |", flush=True)


def _scale(arguments: argparse.Namespace, scratch: Path) -> None:
    runs: dict[int, list[dict[str, float]]] = {
        keys: [] for keys in (1000, arguments.keys, 10 * arguments.keys)
    }
    for _, keys in itertools.product(range(arguments.repeats), runs):
        figures, path = index("classes", keys, scratch / "index"), scratch / "index"
        subprocess.run([sys.executable, "-m", "s3stream", "info", path], check=True, capture_output=True)
        command = [sys.executable, "-m", __spec__.name, "--in-use", path]
        runs[keys].append(figures | json.loads(subprocess.check_output(command)))
    print("| Keys | Indexing | Its peak memory | Opening again | A worker's own memory, forked | Spawned |")
    print("|--:" * 6 + "|")
    for keys, mid in zip(runs, map(_middle, runs.values()), strict=True):
        print(
            f"| {keys:,} | {mid['seconds']:.1f} s | {mid['peak']:.2f} GB | {mid['open']:.2f} s "
            f"| {mid['fork']:.0f} MB | {mid['spawn']:.0f} MB |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--page-ms", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["classes", "flat"])
    parser.add_argument("--only", choices=["speed", "scale"])
    parser.add_argument("--in-use", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_use:
        print(json.dumps(in_use(arguments.in_use)))
        return
    with tempfile.TemporaryDirectory() as scratch, catalogue(arguments.page_ms):
        os.environ["XDG_CACHE_HOME"] = scratch
        for name, part in (("speed", _speed), ("scale", _scale)):
            if arguments.only in (None, name):
                part(arguments, Path(scratch))


if __name__ == "__main__":
    main()
