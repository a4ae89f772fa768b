"""Local files against S3 by worker count, latency and object size, with the peers."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks import bucket, photos, report
from benchmarks.contenders import CONTENDERS, Job
from benchmarks.epoch import race
from benchmarks.processes import Launcher

COLOURS = {
    "local": report.LOCAL,
    "boto3": "#d1495b",
    "connector": "#edae49",
    "s3fs": "#8d6a9f",
    "litdata": "#3a9d5d",
    "s3stream": "#79b8ff",
    "s3stream-loader": report.OURS,
}
SIZES = {"10 KB": (photos.small, 2), "110 KB": (list, 1), "3 MB": (photos.huge, 1 / 10)}
"""How each is made of the photos, and its share of the keys."""


class Setting(NamedTuple):
    workers: int = 2
    latency_ms: float = 30
    size: str = "110 KB"


def axes_around(usual: Setting) -> dict[str, dict[str, Setting]]:
    return {
        "Workers": {str(each): usual._replace(workers=each) for each in (1, 2, 4, 8)},
        "Latency": {f"{each} ms": usual._replace(latency_ms=each) for each in (0, 30, 150)},
        "Object size": {each: usual._replace(size=each) for each in SIZES},
    }


def main() -> None:
    parser = bucket.flags(__doc__, keys=2048)
    parser.add_argument("--only", nargs="+", choices=COLOURS, default=list(COLOURS), help="contenders")
    arguments = parser.parse_args()
    axes, runs = axes_around(Setting(latency_ms=arguments.latency_ms)), {}
    with Launcher() as launcher:
        for setting in dict.fromkeys(each for axis in axes.values() for each in axis.values()):
            (make, share), batch_size = SIZES[setting.size], 16 if setting.size == "3 MB" else 64
            keys = max(int(arguments.keys * share * min(setting.workers / 2, 1)) // 32, 1) * 32
            images = make(photos.load(arguments.images, keys))
            with bucket.laid_out(images, keys) as scratch, bucket.served(scratch, setting.latency_ms):
                job = Job(bucket.SOURCE, scratch, setting.workers, batch_size)
                runs[setting] = race(launcher, arguments.only, job, arguments.repeats)
    title = f"Simulated S3. Unless varied: 2 workers, {arguments.latency_ms:g} ms, 110 KB"
    title += f". Median of {arguments.repeats}"
    report.publish(arguments.out / "sweeps", *shown(title, axes, runs))


def shown(title: str, axes: dict[str, dict[str, Setting]], runs: dict[Setting, dict]) -> tuple:
    chart, paragraphs = report.figure(title, width=11, height=4.2), [f"{title}."]
    for panel, (topic, settings) in zip(chart.subplots(1, len(axes), sharey=True), axes.items(), strict=True):
        columns, rows = [report.medians(runs[each]) for each in settings.values()], []
        for name in columns[0]:
            rates = [column[name].images_per_second for column in columns]
            bases = [column.get("local", column[name]).images_per_second for column in columns]
            ratios = [rate / base for rate, base in zip(rates, bases, strict=True)]
            cells = (
                [f"{rate:,.0f}/s" for rate in rates]
                if name == "local"
                else [f"{ratio:.2f}×" for ratio in ratios]
            )
            rows.append([CONTENDERS[name].title, *cells])
            panel.plot(list(settings), ratios, "o-", color=COLOURS[name], label=rows[-1][0].replace("`", ""))
        paragraphs.append(report.table([topic, *settings], rows))
        panel.set_xlabel(topic)
    chart.axes[0].set(ylabel="speed, of local files'", ylim=(0, None))
    chart.legend(
        *chart.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return paragraphs, list(runs.items()), chart


if __name__ == "__main__":
    main()
