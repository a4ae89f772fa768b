"""The GPU's part of augmentation.py: how fast ResNet-50 trains, wherever its recipe runs."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from statistics import median

import torch
from torchvision.transforms import v2

from benchmarks.device.gpu import DaliLoader, GpuJob, resident_epoch, training_speed
from benchmarks.harness import bucket, photos, report
from benchmarks.harness.processes import interleaved, run_in_new_interpreter
from s3stream import DataLoader, S3ImageDataset
from s3stream.transforms import Normalize, PerImage, RandomResizedCrop

FEEDS = {
    "resident": "Resident data, with no loading or augmentation",
    "device": "`PerImage` on the GPU",
    "workers": "torchvision in the workers",
    "kornia": "Kornia on the GPU, with one operation for a whole batch",
    "dali": "DALI, from local JPEGs",
}
TARGETS = {"resident": 0.93, "workers": 3}
"""The least that the speed with `PerImage` may be, over that of another feed."""
BILINEAR = v2.InterpolationMode.BILINEAR
RESNET_RECIPE = v2.Compose([v2.TrivialAugmentWide(interpolation=BILINEAR), v2.RandomErasing(0.1)])
NORMALIZE = Normalize("imagenet", channels_last=True)


def device_recipe(classes: int) -> dict[str, Callable]:
    """Return the loader's arguments that run the whole ResNet recipe on the device."""
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)])
    return {"batch_transform": v2.Compose([PerImage(RESNET_RECIPE), NORMALIZE]), "joint_transform": mix}


def _our_loader(feed: str, job: GpuJob) -> DataLoader:
    options = {"crop": "device", **device_recipe(classes=1000)}
    if feed == "workers":
        options |= {"crop": "cpu", "batch_transform": NORMALIZE}
    elif feed == "kornia":
        options["batch_transform"] = _kornia_recipe()
    crop = RandomResizedCrop(224, flip=True, then=RESNET_RECIPE if feed == "workers" else None)
    dataset = S3ImageDataset(job.index, crop, short_side=256, cache=job.cache_in("ram"))
    return DataLoader(dataset, job.batch_size, shuffle=True, drop_last=True, device=job.device, **options)


def _kornia_recipe() -> Callable:
    from kornia import augmentation

    steps = [augmentation.auto.TrivialAugment(), augmentation.RandomErasing(p=0.1)]
    normalize = augmentation.Normalize(NORMALIZE.mean, NORMALIZE.std)
    return v2.Compose([Normalize(0, 1), *steps, normalize])


def dali_pipeline(job: GpuJob) -> object:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    threads = len(os.sched_getaffinity(0))

    @pipeline_def(batch_size=job.batch_size, num_threads=threads, device_id=0, enable_conditionals=True)
    def pipeline():
        jpegs, labels = fn.readers.file(file_root=str(job.local), random_shuffle=True, name="files")
        images = fn.decoders.image_random_crop(jpegs, device="mixed", output_type=types.RGB)
        images = fn.flip(fn.resize(images, size=[224, 224]), horizontal=fn.random.coin_flip())
        images = trivial_augment_wide(images)
        corner = fn.random.uniform(range=(0.0, 0.5), shape=[2])
        sides = fn.random.uniform(range=(0.14, 0.57), shape=[2]) * fn.random.coin_flip(probability=0.1)
        images = fn.erase(images, anchor=corner, shape=sides, axis_names="HW", normalized=True)
        return fn.transpose(images, perm=[2, 0, 1]), labels.gpu()

    return pipeline()


class _MixedDaliLoader(DaliLoader):
    """Ends DALI's batches with the same steps in torch as ours."""

    def __iter__(self) -> Iterator:
        mix = device_recipe(classes=1000)["joint_transform"]
        for images, labels in super().__iter__():
            yield mix(NORMALIZE(images), labels)


def images_per_second(feed: str, model: str, cores: list[int], job: GpuJob) -> float:
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(1)
    if feed == "dali":
        return training_speed(_MixedDaliLoader(dali_pipeline(job)), model, job)
    if feed == "resident":
        return training_speed(resident_epoch(_our_loader(feed, job)), model, job)
    with _our_loader(feed, job) as loader:
        return training_speed(loader, model, job)


def compare(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Return each feed's speeds. Kornia and DALI take part if they are installed."""
    is_installed = {"kornia": find_spec("kornia"), "dali": find_spec("nvidia") and find_spec("nvidia.dali")}
    rates: dict[str, list[float]] = {feed: [] for feed in FEEDS if is_installed.get(feed, True)}
    cores, keys = sorted(os.sched_getaffinity(0))[: arguments.cores], arguments.gpu_keys
    with (
        bucket.temporary_image_folder(photos.load(arguments.images, keys), keys) as scratch,
        bucket.simulated_s3(scratch, arguments.latency_ms) as index,
    ):
        job = GpuJob(index, scratch / "files" / "train", scratch / "cache", "cuda", batch_size=256, epochs=2)
        for _, feed in interleaved(list(rates), arguments.repeats):
            try:
                rates[feed].append(run_in_new_interpreter(images_per_second, feed, "resnet50", cores, job))
            except Exception as error:  # The other rows are still worth having.
                print(f"{FEEDS[feed]}: FAILED with {error!r}", file=sys.stderr)
    return rates


def speed_table(rates: dict[str, list[float]]) -> str:
    rows = []
    for feed, runs in rates.items():
        rows.append([FEEDS[feed], report.with_range(runs) if runs else "FAILED", "", ""])
        if runs and rates["device"] and feed != "device":
            ratio, least = median(rates["device"]) / median(runs), TARGETS.get(feed)
            rows[-1][2:] = f"{ratio:.2f}×", f"{least}×, {report.verdict(ratio >= least)}" if least else ""
    return report.table(["ResNet-50", "Images/s (range)", "`PerImage` over this", "At least"], rows)
