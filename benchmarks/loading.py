"""Measure s3stream beside a local disk and the other S3 loaders, and write a table and a chart."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import photos, report
from benchmarks.contenders import CONTENDERS, Job
from benchmarks.slow_s3 import BUCKET
from s3stream import Index, S3ImageDataset, build_index
from s3stream.demo.server import isolated_from_aws
from s3stream.store import as_folder


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--images", type=Path, help="a folder of photos to serve, in place of generated ones")
    where.add_argument("--bucket", metavar="URL", help="read the images under this real prefix instead")
    parser.add_argument("--keys", type=int, default=5120, help="images in an epoch")
    parser.add_argument("--repeats", type=int, default=5, help="epochs of each contender")
    parser.add_argument("--latency-ms", type=float, default=30, help="the server's median")
    parser.add_argument("--workers", type=int, default=2, help="DataLoader workers")
    parser.add_argument("--batch-size", type=int, default=64, help="images in a batch")
    parser.add_argument("--hedge-delay", type=float, default=0.15, help="litData's, in seconds")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="contenders")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="where results go")
    return parser.parse_args()


@contextlib.contextmanager
def simulated_bucket(arguments: argparse.Namespace, files: Path) -> Iterator[str]:
    photos.lay_out(photos.load(arguments.images, arguments.keys), arguments.keys, files / "train")
    command = [sys.executable, "-m", "benchmarks.slow_s3", files, "--latency-ms", str(arguments.latency_ms)]
    with isolated_from_aws(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["AWS_ENDPOINT_URL"] = server.stdout.readline().strip()
            yield f"s3://{BUCKET}/train/"
        finally:
            server.kill()


def index_and_copy(source: str, keys: int, path: Path, copy: Path) -> None:
    """Index an even spread of a real prefix, and download that part for ImageFolder."""
    table = build_index(source).table
    index = Index.from_table(table.take(list(range(0, len(table), max(1, len(table) // keys)))[:keys]))
    index.save(path)
    with S3ImageDataset(index, decoder=bytes) as dataset:
        dataset.prefetch(range(len(dataset)))
        for row, (data, label) in enumerate(dataset):
            (copy / str(label)).mkdir(parents=True, exist_ok=True)
            (copy / str(label) / f"{row}.jpg").write_bytes(data)


def memory_of(process: psutil.Process) -> int:
    """With its workers. Proportional sizes count shared pages once; only Linux has them."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def run_epoch(name: str, job: Job, seed: int, counted: bool) -> report.Run:
    command = [
        sys.executable,
        "-m",
        "benchmarks.epoch",
        name,
        json.dumps(dataclasses.asdict(job)),
        str(seed),
        str(counted),
    ]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=1)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, memory_of(process))
    shutil.rmtree(job.cache, ignore_errors=True)
    if process.returncode:
        raise SystemExit(f"{name} failed. Install the `bench` extra, or leave it out with --only.")
    figures = json.loads(output.splitlines()[-1])
    return report.Run(
        images_per_second=figures["images"] / figures["seconds"],
        first_batch_seconds=figures["first_batch"],
        cpu_ms=1000 * figures["cpu"] / figures["images"],
        requests=figures["requests"] / figures["images"] if counted else None,
        peak_mb=peak / 1e6,
    )


def main() -> None:
    arguments = parse()
    runs: dict[str, list[report.Run]] = {name: [] for name in CONTENDERS if name in arguments.only}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        index, local = scratch / "train.parquet", scratch / "files" / "train"
        if arguments.bucket:
            source, setting = as_folder(arguments.bucket), "a real bucket"
            index_and_copy(source, arguments.keys, index, local)
        else:
            source = stack.enter_context(simulated_bucket(arguments, local.parent))
            setting = f"simulated S3 at {arguments.latency_ms:g} ms"
            build_index(source, index)
        paths = map(str, (index, local, scratch, scratch / "cache"))
        job = Job(source, *paths, arguments.workers, arguments.batch_size, arguments.hedge_delay)
        setting += f", {len(Index.open(index)):,} keys, {job.workers} workers, batch {job.batch_size}"
        for repeat in range(arguments.repeats):
            # Interleaved, in an order that turns, so that a drifting machine favours no one.
            turn = repeat % len(runs)
            for name in [*runs][turn:] + [*runs][:turn]:
                runs[name].append(run_epoch(name, job, repeat, counted=not arguments.bucket))
                print(f"{repeat + 1}/{arguments.repeats} {name}: {runs[name][-1]}", file=sys.stderr)
    print(
        report.write(
            runs,
            f"{setting}, median of {arguments.repeats}",
            report.targets_for(arguments.latency_ms, arguments.batch_size),
            arguments.out,
        )
    )


if __name__ == "__main__":
    main()
