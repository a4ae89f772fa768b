"""s3stream on loose files against WebDataset and MosaicML Streaming on shards, with the repacking apart."""

from __future__ import annotations

from pathlib import Path

from benchmarks import bucket, photos, report
from benchmarks.contenders import CONTENDERS, PACKED, Job
from benchmarks.epoch import race
from benchmarks.processes import Launcher


def main() -> None:
    parser = bucket.flags(__doc__, keys=5120)
    parser.add_argument("--formats", nargs="+", choices=PACKED, default=PACKED)
    parser.add_argument(
        "--latencies", nargs="+", type=float, help="for 110 KB; by default the usual one and 150"
    )
    arguments = parser.parse_args()
    names, usual = (
        ["local", *arguments.formats, "s3stream-loader"],
        photos.load(arguments.images, arguments.keys),
    )
    title = f"Simulated S3, {arguments.keys:,} keys, 2 workers, batch 64, median of {arguments.repeats}"
    paragraphs, runs = [f"{title}."], {}
    sizes = {
        "110 KB": (usual, arguments.latencies or (arguments.latency_ms, 150)),
        "10 KB": (photos.small(usual), (arguments.latency_ms,)),
    }
    with Launcher() as launcher:
        for size, (images, latencies) in sizes.items():
            with bucket.laid_out(images, arguments.keys) as scratch:
                paragraphs.append(
                    f"Repacking {size} objects: {_repack(launcher, arguments.formats, scratch / 'files')}."
                )
                for latency in latencies:
                    with bucket.served(scratch, latency):
                        raced = race(launcher, names, Job(bucket.SOURCE, scratch, 2, 64), arguments.repeats)
                    runs[setting := f"{size} at {latency:g} ms"] = raced
                    paragraphs += [f"{setting}:", report.speeds(raced)]
    chart = report.figure(title, width=11, height=2.8)
    for panel, setting in zip(chart.subplots(1, len(runs), sharey=True), runs, strict=True):
        report.draw_speeds(panel, report.medians(runs[setting]))
        panel.set_title(setting, fontsize=10)
    report.publish(arguments.out / "packed", paragraphs, runs, chart)


def _repack(launcher: Launcher, formats: list[str], files: Path) -> str:
    said = []
    for name in formats:
        seconds, _ = launcher.run(
            "benchmarks.shards:repack", name, files, environment=CONTENDERS[name].environment
        )
        size = sum(path.stat().st_size for path in (files / name).iterdir())
        said.append(f"{CONTENDERS[name].title} {seconds:.1f} s for {size / 1e6:.0f} MB")
    return "; ".join(said)


if __name__ == "__main__":
    main()
