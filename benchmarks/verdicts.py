"""Staged cases for `s3stream doctor` and `diagnose`: is the verdict right, and the predicted speed?"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from statistics import median

import torch
from PIL import ImageFilter
from torchvision import transforms

from benchmarks import bucket, photos, report, training
from benchmarks.contenders import TRANSFORM, Job
from benchmarks.processes import Launcher
from s3stream import S3ImageDataset, diagnose
from s3stream.transforms import Normalize

BUCKETS = {
    "A near bucket": (list, 1, 30, "decode"),
    "A far bucket": (list, 1, 300, "network"),
    "Huge photos": (photos.huge, 1 / 10, 30, "decode"),
}
"""How the photos are made, their share of the keys, the latency and the limit."""
LOOPS = {
    "A near bucket": {"A slow transform": "transform", "A slow model": "model"},
    "A far bucket": {"A far bucket": "network"},
    "Huge photos": {"Huge photos": "decode"},
}
TOLERANCE = 0.25


def follow(code: str, later_seconds: float = 10) -> list[float]:
    """Images per second in the first epoch, the workers' start included, and in the epochs after it."""
    exec(code, names := {})
    rates = []
    with names["train"], names["loader"] as loader:
        for seconds in (0, later_seconds):
            started, count = time.perf_counter(), 0
            while not count or time.perf_counter() < started + seconds:
                count += sum(len(labels) for _, labels in loader)
            rates.append(count / (time.perf_counter() - started))
    return rates


def staged(case: str, job: Job) -> tuple[str, float, str]:
    """Under torch's DataLoader. But for the slow model, a step sleeps, as for a GPU at 2,000 images/s."""
    transform, batch_size = TRANSFORM, 16 if case in ("Huge photos", "A slow model") else 64
    if case == "A slow transform":
        transform = transforms.Compose([lambda image: image.filter(ImageFilter.GaussianBlur(3)), TRANSFORM])
    model, normalize = training.step_of("resnet18", "cpu", is_mixed=False), Normalize("imagenet")

    def step(batch: list[torch.Tensor]) -> None:
        model(normalize(batch[0]), batch[1]) if case == "A slow model" else time.sleep(batch_size / 2000)

    loader = torch.utils.data.DataLoader(
        S3ImageDataset(job.index, transform), batch_size, shuffle=True, num_workers=job.workers
    )
    print(found := diagnose(loader, step), file=sys.stderr)
    return found.limit, found.speedup, found.advice


def consult(launcher: Launcher, job: Job) -> dict:
    started, command = (
        time.perf_counter(),
        [sys.executable, "-m", "s3stream", "doctor", job.index, "--json", "--dir", job.cache],
    )
    said = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    seconds, (reached, _) = (
        time.perf_counter() - started,
        launcher.run("benchmarks.verdicts:follow", said["code"]),
    )
    shutil.rmtree(job.cache, ignore_errors=True)
    predicted = [said[part]["expected"] for part in ("first_epoch", "later_epochs")]
    print(said["limit"], predicted, reached, file=sys.stderr)
    return {
        "limit": said["limit"],
        "seconds": seconds,
        "predicted": predicted,
        "reached": reached,
        "said": said,
    }


def main() -> None:
    parser, cases = bucket.flags(__doc__, keys=4096), [case for each in LOOPS.values() for case in each]
    parser.add_argument("--buckets", nargs="+", choices=BUCKETS, default=list(BUCKETS))
    parser.add_argument("--cases", nargs="*", choices=cases, default=cases, help="for diagnose")
    arguments = parser.parse_args()
    repeats, doctors, diagnoses, raw = range(arguments.repeats), [], [], {}
    with Launcher() as launcher:
        for title in arguments.buckets:
            make, share, latency, limit = BUCKETS[title]
            keys = int(arguments.keys * share)
            with (
                bucket.laid_out(make(photos.load(arguments.images, keys)), keys) as scratch,
                bucket.served(scratch, latency),
            ):
                job = Job(bucket.SOURCE, scratch, 2, 64)
                runs = raw[title] = [consult(launcher, job) for _ in repeats]
                doctors.append(
                    [f"{title}, {latency} ms", _tally([run["limit"] for run in runs], limit), *_speeds(runs)]
                )
                for case, cause in LOOPS[title].items():
                    if case not in arguments.cases:
                        continue
                    limits, speedups, _ = zip(
                        *(launcher.run("benchmarks.verdicts:staged", case, job)[0] for _ in repeats),
                        strict=True,
                    )
                    diagnoses.append([case, _tally(limits, cause), f"{median(speedups):.1f}×"])
    columns = [
        "First epoch: predicted, reached",
        "Error (worst)",
        "Later: predicted, reached",
        "Error (worst)",
        "It took",
    ]
    tables = [
        report.table(["`s3stream doctor`", "Limit", *columns], doctors),
        report.table(["`diagnose`", "Limit", "With free data"], diagnoses),
    ]
    report.publish(arguments.out / "verdicts", [f"Median of {arguments.repeats}.", *tables], raw)


def _tally(limits: list[str], right: str) -> str:
    others = set(limits) - {right}
    return f"{right}, {limits.count(right)} of {len(limits)}" + f"; MISSED with {', '.join(others)}" * bool(
        others
    )


def _speeds(runs: list[dict]) -> list[str]:
    cells = []
    for part in (0, 1):
        predicted, reached = ([run[name][part] for run in runs] for name in ("predicted", "reached"))
        errors = [guess / truth - 1 for guess, truth in zip(predicted, reached, strict=True)]
        missed = " MISSED" * (abs(median(errors)) > TOLERANCE)
        cells += [
            f"{median(predicted):,.0f}, {median(reached):,.0f}",
            f"{median(errors):+.0%} ({max(errors, key=abs):+.0%}){missed}",
        ]
    return [*cells, f"{max(run['seconds'] for run in runs):.0f} s"]


if __name__ == "__main__":
    main()
