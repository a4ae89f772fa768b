"""Measure images per second for s3stream, local files and the other S3 loaders, as a table and a chart."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks.harness import bucket, cases, epoch, photos, report
from benchmarks.harness.contenders import CONTENDERS, FROM_SHARDS, ON_DEVICE, Job
from benchmarks.harness.processes import Launcher
from s3stream import Index, S3ImageDataset, build_index

# A target is a contender, its peer, and the least ratio of their speeds. All are stated for plain HTTP.
TARGETS = [
    ("s3stream", "local", 0.85),
    ("s3stream", "litdata", 1.1),
    ("s3stream", "connector", 7),
    ("s3stream-loader", "local", 0.9),
    ("s3stream-crop", "local", 1.15),
    ("s3stream-crop-turbojpeg", "local", 1.8),
    ("s3stream-256-ram", "local", 4),
    ("s3stream-256-ram-loader", "local", 6.5),
    ("s3stream-disk", "local", 0.95),
    ("s3stream-fill", "s3stream", 0.9),
    ("s3stream-256-fill", "s3stream-256", 0.9),
]
SMALL_BATCH_TARGETS = [("s3stream-loader", "local", 0.9)]
HIGH_LATENCY_TARGETS = [("s3stream", "litdata", 1.1), ("s3stream-loader", "local", 0.85)]
MAX_REQUESTS_PER_IMAGE = 1.05


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = bucket.argument_parser(__doc__, keys=5120, repeats=5)
    names = [name for name in CONTENDERS if name not in [*ON_DEVICE, *FROM_SHARDS, "s3stream-segmentation"]]
    cases.add_flags(parser, names, ["https"])
    parser.add_argument("--bucket", metavar="URL", help="read the images under this real prefix instead")
    parser.add_argument(
        "--hedge-delay", type=float, default=Job.hedge_delay, help="litData's hedge delay, in seconds"
    )
    arguments = parser.parse_args(argv)
    if arguments.bucket and arguments.schemes != ["https"]:
        parser.error("--schemes is for the simulated S3. With --bucket, the endpoint decides.")
    return arguments


def index_and_download(source: str, keys: int, scratch: Path) -> None:
    """Index `keys` images that are spread evenly over a real prefix, and download them for ImageFolder."""
    table = build_index(source).table
    index = Index.from_table(table.take(list(range(0, len(table), max(1, len(table) // keys)))[:keys]))
    index.save(scratch / "index")
    with S3ImageDataset(index, decoder=bytes) as dataset:
        dataset.prefetch(range(len(dataset)))
        for row, (data, label) in enumerate(dataset):
            folder = scratch / "files" / "train" / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{row}.jpg").write_bytes(data)


def target_table(by_name: dict[str, epoch.EpochResult], batch_size: int, latency_ms: float) -> str:
    """Return a table of the targets that apply to this batch size and latency, each with its verdict."""
    targets = SMALL_BATCH_TARGETS if batch_size < 64 else TARGETS
    rows = []
    for name, peer, least in HIGH_LATENCY_TARGETS if latency_ms >= 150 else targets:
        if name in by_name and peer in by_name:
            ratio = by_name[name].images_per_second / by_name[peer].images_per_second
            title = f"{CONTENDERS[name].title}, against {CONTENDERS[peer].title}"
            rows.append([title, f"at least {least}×", f"{ratio:.2f}×", report.verdict(ratio >= least)])
    ours = [result.requests or 0 for name, result in by_name.items() if name.startswith("s3stream")]
    if most := max(ours, default=0):
        verdict = report.verdict(most <= MAX_REQUESTS_PER_IMAGE)
        rows.append(
            ["s3stream's GETs per image", f"at most {MAX_REQUESTS_PER_IMAGE}", f"{most:.3f}", verdict]
        )
    return report.table(["", "Target", "Measured", ""], rows)


def baseline_table(runs: dict[str, list], baseline: dict[str, list]) -> str:
    """Return a table that compares each row's speed with that of the other checkout."""
    rows = []
    for name in (name for name in baseline if name in runs):
        before, now = baseline[name], runs[name]
        ratio = report.median_of(now).images_per_second / report.median_of(before).images_per_second
        speeds = epoch.speed_range(before), epoch.speed_range(now)
        rows.append([CONTENDERS[name].title, *speeds, f"{ratio:.2f}×"])
    return report.table(["Images/s (range)", "Baseline", "This checkout", "Speed-up"], rows)


def run(arguments: argparse.Namespace, launcher: Launcher) -> None:
    schemes = [scheme for scheme in cases.SCHEMES if scheme in arguments.schemes]
    with contextlib.ExitStack() as stack:
        if arguments.bucket:
            source, setting, endpoints = f"{arguments.bucket.rstrip('/')}/", "A real bucket", None
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            index_and_download(source, arguments.keys, scratch)
        else:
            source = bucket.SOURCE
            setting = f"Simulated S3 at {arguments.latency_ms:g} ms over {cases.SCHEMES[schemes[0]]}"
            images = photos.load(arguments.images, arguments.keys)
            scratch = stack.enter_context(bucket.temporary_image_folder(images, arguments.keys))
            endpoints = stack.enter_context(bucket.endpoints(scratch, arguments.latency_ms, schemes))
        sizes = arguments.workers, arguments.batch_size
        job = Job(source, scratch, *sizes, arguments.hedge_delay, is_simulated=not arguments.bucket)
        results = epoch.measure_cases(
            launcher, cases.from_flags(arguments), job, arguments.repeats, endpoints
        )
    setting += f", {job.keys:,} keys, {job.workers} workers, batch {job.batch_size}"
    setting += f", median of {arguments.repeats}"
    reference = cases.reference_scheme(schemes)
    headline, compared = results.over(schemes[0]), results.over(reference)
    paragraphs = [
        f"{setting}.",
        epoch.speed_table(headline, plain_http=compared if len(schemes) > 1 else None),
        f"The targets are stated for plain HTTP. These figures are over {cases.SCHEMES[reference]}.",
        target_table(report.medians(compared), job.batch_size, arguments.latency_ms),
    ]
    if baseline := results.of_baseline():
        paragraphs.append(f"Against {arguments.baseline}, over {cases.SCHEMES[reference]}:")
        paragraphs.append(baseline_table(compared, baseline))
    chart = report.figure(setting, height=1.2 + 0.36 * len(headline))
    epoch.draw_speeds(chart.subplots(), report.medians(headline))
    report.publish(arguments.out / "loading", paragraphs, results.as_json(), chart)
    results.exit_if_failed()


if __name__ == "__main__":
    with Launcher() as launcher:
        run(parse_arguments(), launcher)
