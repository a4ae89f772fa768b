"""Super-resolution: patches from 2K images, with the costly preprocessing cached in a budget or in a dict."""

from __future__ import annotations

import shutil
import sys
import time
from statistics import median

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks import bucket, photos, report
from benchmarks.contenders import Job
from benchmarks.processes import Launcher, interleaved, memory_of
from s3stream import Cache, DataLoader, S3ImageDataset
from s3stream.cache import maintenance
from s3stream.cache.folder import Folder

SCALE, PATCH, RAM = 4, 48, "300MB"
WAYS = {"none": "No cache", "dict": "A dict in each worker", "ours": f'`Cache(ram="{RAM}", disk=...)`'}


def low_and_high(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    low = image.resize((image.width // SCALE, image.height // SCALE), Image.Resampling.BICUBIC)
    return np.asarray(low), np.asarray(image)


def patch_pair(pair: tuple[np.ndarray, np.ndarray]) -> list[torch.Tensor]:
    top, left = (int(torch.randint(side - PATCH + 1, ())) for side in pair[0].shape[:2])
    return [
        torch.tensor(each[top * scale : (top + PATCH) * scale, left * scale : (left + PATCH) * scale])
        for each, scale in zip(pair, (1, SCALE), strict=True)
    ]


class Remembering(torch.utils.data.Dataset):
    """What people write, given our concurrent fetching for what it lacks."""

    def __init__(self, inner: S3ImageDataset) -> None:
        self.inner, self.kept = inner, {}

    def __len__(self) -> int:
        return len(self.inner)

    def prefetch(self, rows: list[int]) -> None:
        self.inner.prefetch([row for row in rows if row not in self.kept])

    def __getitem__(self, row: int):
        if row not in self.kept:
            self.kept[row] = self.inner[row]
        return patch_pair(self.kept[row][0]), self.kept[row][1]


def train(way: str, job: Job, seed: int, epochs: int) -> list[tuple[float, float]]:
    """After each epoch, its patches per second and the megabytes in use, the RAM tier's included."""
    cache = Cache(ram=RAM, disk=12_000_000 * job.keys, dir=job.cache) if way == "ours" else None
    options = {"preprocess": low_and_high, "preprocess_key": "x4", "cache": cache}
    dataset = S3ImageDataset(job.index, None if way == "dict" else patch_pair, **options)
    dataset, figures = Remembering(dataset) if way == "dict" else dataset, []
    with DataLoader(dataset, job.batch_size, shuffle=True, seed=seed, num_workers=job.workers) as loader:
        for _ in range(epochs):
            started = time.perf_counter()
            rate = sum(len(high) for (_, high), _ in loader) / (time.perf_counter() - started)
            in_tier = maintenance.usage(Folder.in_ram(cache.dir)).bytes if cache else 0
            figures.append((rate, (memory_of(psutil.Process()) + in_tier) / 1e6))
    return figures


def main() -> None:
    parser = bucket.flags(__doc__, keys=256)
    parser.add_argument("--epochs", type=int, default=6, help="of each way with a cache; without one, two")
    arguments = parser.parse_args()
    runs: dict[tuple[str, int], list] = {
        (way, keys): [] for way in WAYS for keys in (arguments.keys // 4, arguments.keys)
    }
    images = photos.two_k(photos.load(arguments.images, arguments.keys))
    with Launcher() as launcher:
        for keys in (arguments.keys // 4, arguments.keys):
            with bucket.laid_out(images, keys) as scratch, bucket.served(scratch, arguments.latency_ms):
                job = Job(bucket.SOURCE, scratch, 2, 8)
                for repeat, way in interleaved(list(WAYS), arguments.repeats):
                    epochs = 2 if way == "none" else arguments.epochs
                    runs[way, keys].append(
                        launcher.run("benchmarks.patches:train", way, job, repeat, epochs)[0]
                    )
                    shutil.rmtree(job.cache, ignore_errors=True)
                    print(
                        f"{repeat + 1}/{arguments.repeats} {way}, {keys} images: {runs[way, keys][-1][-1]}",
                        file=sys.stderr,
                    )
    setting = (
        f"Simulated S3 at {arguments.latency_ms:g} ms, 2 workers, batch 8, median of {arguments.repeats}"
    )
    report.publish(arguments.out / "patches", *shown(setting, runs))


def shown(setting: str, runs: dict[tuple[str, int], list]) -> tuple:
    chart, rows, most = report.figure(setting, height=3.6), [], max(keys for _, keys in runs)
    axes, colours = chart.subplots(), {"none": report.OTHERS, "dict": "#d1495b", "ours": report.OURS}
    for (way, keys), each in runs.items():
        rates, sizes = (
            [median(epoch[part] for epoch in epochs) for epochs in zip(*each, strict=True)] for part in (0, 1)
        )
        rows.append(
            [
                WAYS[way],
                str(keys),
                f"{rates[0]:,.0f}",
                f"{rates[-1]:,.0f}",
                f"{sizes[0]:,.0f}",
                f"{sizes[-1]:,.0f}",
            ]
        )
        style, label = "o-" if keys == most else "o:", f"{WAYS[way].strip('`')}, {keys} images"
        axes.plot(range(1, len(sizes) + 1), sizes, style, color=colours[way], label=label)
    axes.set(xlabel="epoch", ylabel="memory in MB", ylim=(0, None))
    chart.legend(loc="outside right center", frameon=False, fontsize=8)
    header = ["", "Images", "Patches/s, first epoch", "Last epoch", "MB after the first", "After the last"]
    return [f"{setting}.", report.table(header, rows)], list(runs.items()), chart


if __name__ == "__main__":
    main()
