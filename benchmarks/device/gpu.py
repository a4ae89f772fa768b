"""Measure how fast each way of loading trains a model on a GPU, from a few CPU cores.

All our feeds run torchvision's usual recipe for ImageNet, unchanged, and DALI does the same steps.
"""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import psutil
import torch
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.harness import bucket, photos, report, training
from benchmarks.harness.processes import interleaved, run_in_new_interpreter
from s3stream import Cache, DataLoader, S3ImageDataset
from s3stream.images import ImageDecoder
from s3stream.images.device_decoder import DeviceDecoder
from s3stream.transforms.augmentation.recipe import classic_recipe
from s3stream.transforms.normalize import IMAGENET

FEEDS = {
    "resident": "Resident data",
    "cpu": "Cold, decoding on the CPU",
    "device": "Cold, decoding on the GPU",
    "ram": "256 px pixels from RAM",
    "crop": '256 px pixels from RAM, `crop="device"`',
    "tier": "256 px pixels from the GPU tier",
    "dali": "DALI, from local files",
}
"""The ways of feeding the model. Resident data is one batch that stays on the GPU, so it needs no loading."""
LOADER_OPTIONS = {"device": {"decode": "device"}, "crop": {"crop": "device"}, "tier": {"decode": "device"}}
CACHE_TIERS = {"ram": "ram", "crop": "ram", "tier": "gpu"}
# A target is a model, a feed, the feed to compare it with, and the least ratio of their speeds.
TARGETS = [
    ("resnet50", "ram", "resident", 0.95),
    ("resnet50", "device", "resident", 0.9),
    ("resnet18", "crop", "resident", 0.95),
    ("resnet18", "tier", "resident", 0.95),
    ("none", "device", "cpu", 4),
]

Runs = dict[tuple[str, str], list[float]]
"""The images per second of each run that succeeded, by model and feed."""


class GpuJob(NamedTuple):
    """What all the runs share. `local` is the folder of images that DALI reads."""

    index: Path
    local: Path
    cache: Path
    device: str
    batch_size: int
    epochs: int

    def cache_in(self, tier: str) -> Cache:
        """Return a cache that holds all the images at 256 px in this tier."""
        budget = 400_000 * len(S3ImageDataset(self.index)) + 10**7
        return Cache(**{tier: budget}, dir=self.cache)


class DaliLoader:
    """Yields one epoch of images and labels for each loop, from a pipeline with a reader named "files"."""

    def __init__(self, pipeline: object) -> None:
        from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

        options = {"reader_name": "files", "last_batch_policy": LastBatchPolicy.DROP, "auto_reset": True}
        self._batches = DALIGenericIterator(pipeline, ["images", "labels"], **options)

    def __iter__(self) -> Iterator:
        for (batch,) in self._batches:
            yield batch["images"], batch["labels"][:, 0].long()


def dali_pipeline(job: GpuJob) -> object:
    """Return the pipeline with the settings of NVIDIA's ResNet-50 example."""
    from nvidia.dali import fn, pipeline_def, types

    means, stds = ([255 * value for value in values] for values in IMAGENET)

    @pipeline_def(batch_size=job.batch_size, num_threads=len(os.sched_getaffinity(0)), device_id=0)
    def pipeline():
        jpegs, labels = fn.readers.file(file_root=str(job.local), random_shuffle=True, name="files")
        images = fn.decoders.image_random_crop(
            jpegs,
            device="mixed",
            output_type=types.RGB,
            random_area=[0.08, 1.0],
            preallocate_width_hint=5980,
            preallocate_height_hint=6430,
        )
        images = fn.resize(images, size=[224, 224])
        images = fn.crop_mirror_normalize(images, mean=means, std=stds, mirror=fn.random.coin_flip())
        return images, labels.gpu()

    return pipeline()


def _our_loader(feed: str, job: GpuJob) -> DataLoader:
    caching = {"short_side": 256, "cache": job.cache_in(CACHE_TIERS[feed])} if feed in CACHE_TIERS else {}
    dataset = S3ImageDataset(job.index, classic_recipe(224), **caching)
    options = LOADER_OPTIONS.get(feed, {})
    return DataLoader(dataset, job.batch_size, shuffle=True, drop_last=True, device=job.device, **options)


def resident_epoch(loader: DataLoader) -> list:
    """Return an epoch that repeats the loader's first batch, and close the loader."""
    with loader:
        return [next(iter(loader))] * len(loader)


def training_speed(batches: Iterable, model: str, job: GpuJob) -> float:
    """Return the images per second, after an untimed epoch that starts workers and fills caches."""
    step = training.make_step(model, job.device, mixed_precision=True)

    def train(epochs: int) -> float:
        started = time.perf_counter()
        count = 0
        for _ in range(epochs):
            for images, labels in batches:
                step(images, labels)
                count += len(labels)
        training.synchronize(job.device)
        return count / (time.perf_counter() - started)

    train(1)
    return train(job.epochs)


def images_per_second(feed: str, model: str, cores: list[int], job: GpuJob) -> float:
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(1)
    if feed == "dali":
        return training_speed(DaliLoader(dali_pipeline(job)), model, job)
    if feed == "resident":
        return training_speed(resident_epoch(_our_loader(feed, job)), model, job)
    with _our_loader(feed, job) as loader:
        return training_speed(loader, model, job)


def mean_pixel_difference(files: list[bytes], device: str) -> float:
    """Return the mean difference between the device's pixels and Pillow's, in levels out of 255."""
    on_device = DeviceDecoder(torch.device(device))
    on_cpu = ImageDecoder()
    differences = []
    for data in files:
        jpeg = on_cpu.open_jpeg(data)
        if jpeg and (checked := jpeg.checked()):
            bare = bytearray(checked.baseline.header) + checked.baseline.scan
            ours = on_device.decode([torch.frombuffer(bare, dtype=torch.uint8)]).cpu()
            theirs = pil_to_tensor(on_cpu.image(data)).flatten()
            differences.append((ours.float() - theirs).abs().mean().item())
    return mean(differences)


def speed_table(runs: Runs) -> str:
    rows = []
    for (model, feed), rates in runs.items():
        speed = report.with_range(rates) if rates else "FAILED"
        ratios = [_ratio(runs, model, feed, peer) for peer in ("resident", "dali")]
        rows.append([FEEDS[feed], model, speed, *(f"{ratio:.2f}×" if ratio else "" for ratio in ratios)])
    return report.table(["", "Model", "Images/s (range)", "Against resident", "Against DALI"], rows)


def target_table(runs: Runs) -> str:
    rows = []
    for model, feed, peer, least in TARGETS:
        if ratio := _ratio(runs, model, feed, peer):
            title = f"{FEEDS[feed]}; against: {FEEDS[peer]}"
            rows.append([title, model, f"at least {least}×", f"{ratio:.2f}×", report.verdict(ratio >= least)])
    return report.table(["", "Model", "Target", "Measured", ""], rows)


def _ratio(runs: Runs, model: str, feed: str, peer: str) -> float | None:
    ours, theirs = runs.get((model, feed)), runs.get((model, peer))
    return median(ours) / median(theirs) if ours and theirs else None


def _measure(arguments: argparse.Namespace, cores: list[int], server_core: int) -> Runs:
    cases = itertools.product(arguments.models, arguments.feeds)
    runs: Runs = {case: [] for case in cases if case != ("none", "resident")}
    files = photos.load(arguments.images, arguments.keys)
    with (
        bucket.temporary_image_folder(files, arguments.keys) as scratch,
        bucket.simulated_s3(scratch, arguments.latency_ms) as index,
    ):
        for server in psutil.Process().children():
            server.cpu_affinity([server_core])
        paths = index, scratch / "files" / "train", scratch / "cache"
        job = GpuJob(*paths, arguments.device, arguments.batch_size, arguments.epochs)
        for _, (model, feed) in interleaved(list(runs), arguments.repeats):
            try:
                rate = run_in_new_interpreter(images_per_second, feed, model, cores, job)
                runs[model, feed].append(rate)
                outcome = f"{rate:,.0f} images/s"
            except Exception as error:  # The other rows are still worth having.
                outcome = f"FAILED with {error!r}"
            print(f"{FEEDS[feed]}, model {model}: {outcome}", file=sys.stderr)
    return runs


def main() -> None:
    parser = bucket.argument_parser(__doc__, keys=10_240)
    parser.add_argument("--cores", type=int, default=4, help="the cores that feed the GPU")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2, help="timed epochs in each run")
    parser.add_argument("--feeds", nargs="+", choices=FEEDS, default=["resident", "ram", "device", "dali"])
    parser.add_argument("--models", nargs="+", choices=training.MODELS, default=["resnet50"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch finds none.")
    usable = sorted(os.sched_getaffinity(0))
    cores, server_core = usable[: arguments.cores], usable[-1]
    runs = _measure(arguments, cores, server_core)
    if arguments.device == "cuda":
        device = f"On {torch.cuda.get_device_name()}."
    else:
        device = "The CPU stood in for the GPU, so these figures and verdicts say nothing about a GPU."
    server = "The server shares one of them." if server_core in cores else "The server has another."
    paragraphs = [f"{device} Cores: {len(cores)}. {server}", speed_table(runs), target_table(runs)]
    report.publish(arguments.out / "gpu", paragraphs, list(runs.items()))
    difference = mean_pixel_difference(photos.load(arguments.images, 1000), arguments.device)
    print(f"\nDecoded pixels are a mean of {difference:.2f} in 255 from Pillow's. The target is under 1.5.")
    if any(len(rates) < arguments.repeats for rates in runs.values()):
        raise SystemExit("Some runs failed. Their errors are above.")


if __name__ == "__main__":
    main()
