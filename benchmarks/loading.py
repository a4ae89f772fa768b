"""Measure s3stream beside a local disk and the other S3 loaders, and write a table and a chart."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks import bucket, photos, report
from benchmarks.contenders import CONTENDERS, PACKED, Job
from benchmarks.epoch import race
from benchmarks.processes import Launcher
from s3stream import Index, S3ImageDataset, build_index
from s3stream.store import as_folder

TARGETS = [
    ("s3stream", "local", 0.85),
    ("s3stream", "litdata", 1.1),
    ("s3stream", "connector", 7),
    ("s3stream-crop", "local", 1.15),
    ("s3stream-loader", "local", 0.9),
    ("s3stream-256-ram", "local", 4),
    ("s3stream-disk", "local", 0.95),
    ("s3stream-fill", "s3stream", 0.9),
    ("s3stream-256-fill", "s3stream-256", 0.9),
]
SMALL_BATCH_TARGETS = [("s3stream-loader", "local", 0.9)]
FAR_TARGETS = [("s3stream-loader", "local", 0.85)]
MOST_REQUESTS = 1.05


def parse() -> argparse.Namespace:
    parser, names = (
        bucket.flags(__doc__, keys=5120, repeats=5),
        [name for name in CONTENDERS if name not in PACKED],
    )
    parser.add_argument("--bucket", metavar="URL", help="read the images under this real prefix instead")
    parser.add_argument("--workers", type=int, default=2, help="DataLoader workers")
    parser.add_argument("--batch-size", type=int, default=64, help="images in a batch")
    parser.add_argument("--hedge-delay", type=float, default=Job.hedge_delay, help="litData's, in seconds")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="contenders")
    return parser.parse_args()


def index_and_copy(source: str, keys: int, scratch: Path) -> None:
    """Index an even spread of a real prefix, and download that part for ImageFolder."""
    table = build_index(source).table
    index = Index.from_table(table.take(list(range(0, len(table), max(1, len(table) // keys)))[:keys]))
    index.save(scratch / "index")
    with S3ImageDataset(index, decoder=bytes) as dataset:
        dataset.prefetch(range(len(dataset)))
        for row, (data, label) in enumerate(dataset):
            folder = scratch / "files" / "train" / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{row}.jpg").write_bytes(data)


def verdicts(middle: dict[str, report.Run], job: Job, latency_ms: float) -> list[list[str]]:
    rows = []
    targets = FAR_TARGETS if latency_ms >= 150 else SMALL_BATCH_TARGETS if job.batch_size < 64 else TARGETS
    for ours, peer, least in targets:
        if ours in middle and peer in middle:
            ratio = middle[ours].images_per_second / middle[peer].images_per_second
            what = f"{CONTENDERS[ours].title}, against {CONTENDERS[peer].title}"
            rows.append((what, f"at least {least}×", f"{ratio:.2f}×", ratio >= least))
    if most := max(
        (run.requests or 0 for name, run in middle.items() if name.startswith("s3stream")), default=0
    ):
        rows.append(
            ("s3stream's GETs per image", f"at most {MOST_REQUESTS}", f"{most:.3f}", most <= MOST_REQUESTS)
        )
    return [[*cells, "met" if is_met else "MISSED"] for *cells, is_met in rows]


def main() -> None:
    arguments = parse()
    with contextlib.ExitStack() as stack:
        if arguments.bucket:
            source, setting = as_folder(arguments.bucket), "A real bucket"
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            index_and_copy(source, arguments.keys, scratch)
        else:
            source, setting = bucket.SOURCE, f"Simulated S3 at {arguments.latency_ms:g} ms"
            images = photos.load(arguments.images, arguments.keys)
            scratch = stack.enter_context(bucket.laid_out(images, arguments.keys))
            stack.enter_context(bucket.served(scratch, arguments.latency_ms))
        job = Job(source, scratch, arguments.workers, arguments.batch_size, arguments.hedge_delay)
        setting += f", {job.keys:,} keys, {job.workers} workers, batch {job.batch_size}"
        setting += f", median of {arguments.repeats}"
        runs = race(
            stack.enter_context(Launcher()), arguments.only, job, arguments.repeats, not arguments.bucket
        )
    middle = report.medians(runs)
    targets = report.table(["", "Target", "Measured", ""], verdicts(middle, job, arguments.latency_ms))
    chart = report.figure(setting, height=1.2 + 0.36 * len(runs))
    report.draw_speeds(chart.subplots(), middle)
    report.publish(arguments.out / "loading", [f"{setting}.", report.speeds(runs), targets], runs, chart)


if __name__ == "__main__":
    main()
