"""The tuning ladder: from a GET in `__getitem__` to cached pixels, one change a row."""

from __future__ import annotations

import dataclasses
import os
import shutil
import sys
import time
from statistics import median
from typing import NamedTuple

import torch
from torchvision import transforms

from benchmarks import bucket, contenders, photos, report, training
from benchmarks.contenders import Job
from benchmarks.epoch import loader_for
from benchmarks.processes import Launcher, interleaved
from s3stream.machine import usable_cores
from s3stream.transforms import Normalize


class Rung(NamedTuple):
    workers_a_core: int = 1
    is_concurrent: bool = False
    environment: str = ""
    sends_bytes: bool = False
    has_our_loader: bool = False
    crop: bool = False
    tier: str = ""
    short_side: int | None = None
    is_mixed: bool = False
    batch_size: int = 64


CHANGES = {
    "A GET in `__getitem__`, a worker a core": {},
    "Four workers a core": {"workers_a_core": 4},
    "Concurrent fetch: S3ImageDataset": {"is_concurrent": True},
    "A worker a core again": {"workers_a_core": 1},
    "Pillow-SIMD": {"environment": "simd"},
    "uint8 transfer, `Normalize` on the device": {"sends_bytes": True},
    "Prefetch to the device: our DataLoader": {"has_our_loader": True},
    "Fused crop": {"crop": True},
    "Disk cache, warm": {"tier": "disk"},
    "Pixel cache in RAM, warm, `short_side=256`": {"tier": "ram", "short_side": 256},
}
MODEL_CHANGES = {"Mixed precision": {"is_mixed": True}, "Batch 256": {"batch_size": 256}}


def rungs(with_model: bool) -> dict[str, Rung]:
    rung = Rung()
    return {
        title: (rung := rung._replace(**change))
        for title, change in (CHANGES | MODEL_CHANGES if with_model else CHANGES).items()
    }


def climb(settings: dict, job: Job, seed: int, device: str, model: str) -> tuple[float, float]:
    """Images per second that reach the device as normalised floats, and the model's busy share."""
    rung, normalize = Rung(**settings), Normalize("imagenet")
    job = dataclasses.replace(job, workers=job.workers * rung.workers_a_core, batch_size=rung.batch_size)
    if rung.is_concurrent:
        dataset = contenders.ours(job, crop=rung.crop, tier=rung.tier, short_side=rung.short_side)
    else:
        dataset = contenders.Boto3(job)
    if not rung.sends_bytes:
        floats = [transforms.ToTensor(), transforms.Normalize(normalize.mean, normalize.std)]
        dataset.transform = transforms.Compose([*contenders.TRANSFORM.transforms[:-1], *floats])
    if rung.tier:
        dataset.warm()
    os.sync()
    options = {"device": device, "batch_transform": normalize} if rung.has_our_loader else {}
    loader, _ = loader_for(dataset, job, seed, 0 if rung.is_concurrent else 3, rung.has_our_loader, **options)
    step = training.step_of(model, device, rung.is_mixed)
    alone = training.seconds_alone(step, job.batch_size, device) if model != "none" else 0
    started, count = time.perf_counter(), 0
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        step(normalize(images) if images.dtype == torch.uint8 else images, labels)
        count += len(labels)
    training.finish(device)
    rate = count / (time.perf_counter() - started)
    return rate, rate * alone / job.batch_size


def main() -> None:
    parser, has_gpu = bucket.flags(__doc__, keys=4096), torch.cuda.is_available()
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--model", choices=training.MODELS, default="resnet50" if has_gpu else "none")
    arguments = parser.parse_args()
    ladder = rungs(arguments.model != "none")
    runs: dict[str, list[tuple[float, float]]] = {title: [] for title in ladder}
    with (
        bucket.laid_out(photos.load(arguments.images, arguments.keys), arguments.keys) as scratch,
        bucket.served(scratch, arguments.latency_ms),
        Launcher() as launcher,
    ):
        job = Job(bucket.SOURCE, scratch, usable_cores(), 64)
        for repeat, title in interleaved(list(ladder), arguments.repeats):
            rung = ladder[title]
            given = rung._asdict(), job, repeat, arguments.device, arguments.model
            runs[title].append(
                launcher.run("benchmarks.ladder:climb", *given, environment=rung.environment)[0]
            )
            shutil.rmtree(job.cache, ignore_errors=True)
            print(
                f"{repeat + 1}/{arguments.repeats} {title}: {runs[title][-1][0]:.0f} images/s",
                file=sys.stderr,
            )
    setting = (
        f"Simulated S3 at {arguments.latency_ms:g} ms, {arguments.keys:,} keys, device {arguments.device}, "
        f"model {arguments.model}, median of {arguments.repeats}"
    )
    report.publish(arguments.out / "ladder", *shown(setting, runs))


def shown(setting: str, runs: dict[str, list[tuple[float, float]]]) -> tuple:
    rows, bars, rates = [], [], []
    for title, each in runs.items():
        speeds, shares = zip(*each, strict=True)
        rates.append(rate := median(speeds))
        gains = [f"{rate / rates[-2:][0]:.2f}×", f"{rate / rates[0]:.1f}×"]
        rows.append([title, report.with_range(speeds), *gains, *[f"{median(shares):.0%}"] * any(shares)])
        bars.append((title, rate, gains[1], report.OURS))
    header = ["", "Images/s (range)", "Of the row above", "Of the first", "Model busy"][: len(rows[0])]
    chart = report.figure(setting, height=1.2 + 0.34 * len(rows))
    report.draw_bars(chart.subplots(), bars)
    return [f"{setting}.", report.table(header, rows)], runs, chart


if __name__ == "__main__":
    main()
