"""Feeding a GPU from few cores and from all: our three ways, DALI, and the model on resident data."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import torch
import torchvision

from benchmarks import bucket, photos, training
from benchmarks.processes import apart
from s3stream import Cache, DataLoader, S3ImageDataset
from s3stream.images import ImageDecoder
from s3stream.images.device_decoder import DeviceDecoder
from s3stream.transforms import Normalize, RandomResizedCrop

FEEDS = {
    "resident": "resident data",
    "cpu": "ours, decoding on the CPU",
    "device": "ours, decoding on the GPU",
    "ram": "ours, pixels from RAM",
    "tier": "ours, from the GPU tier",
    "dali": "DALI, from local files",
}
TARGETS = [
    ("none", "device", "cpu", "few", 4),
    ("resnet50", "device", "resident", "few", 0.9),
    ("resnet18", "tier", "resident", "few", 0.95),
    ("resnet50", "ram", "resident", "all", 0.95),
]


class Setting(NamedTuple):
    index: Path
    local: Path
    scratch: Path
    device: str
    batch_size: int
    epochs: int


def _ours(feed: str, setting: Setting) -> Iterable:
    budget = 400_000 * len(S3ImageDataset(setting.index)) + 10**7
    tiers = {"ram": {"ram": budget}, "tier": {"gpu": budget}}.get(feed)
    options = {"short_side": 256, "cache": Cache(**tiers, dir=setting.scratch)} if tiers else {}
    return DataLoader(
        S3ImageDataset(setting.index, RandomResizedCrop(224, flip=True), **options),
        setting.batch_size,
        shuffle=True,
        drop_last=True,
        device=setting.device,
        decode="device" if feed in ("device", "tier") else "cpu",
        multiprocessing_context=multiprocessing.get_all_start_methods()[0],
    )


def _dali(setting: Setting) -> Iterable:
    """As NVIDIA's ResNet-50 example sets it up, but giving uint8 like the others."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    @pipeline_def(batch_size=setting.batch_size, num_threads=len(os.sched_getaffinity(0)), device_id=0)
    def pipeline():
        jpegs, labels = fn.readers.file(file_root=str(setting.local), random_shuffle=True, name="files")
        images = fn.decoders.image_random_crop(
            jpegs,
            device="mixed",
            output_type=types.RGB,
            random_area=[0.08, 1.0],
            preallocate_width_hint=5980,
            preallocate_height_hint=6430,
        )
        images = fn.flip(fn.resize(images, size=[224, 224]), horizontal=fn.random.coin_flip())
        return fn.transpose(images, perm=[2, 0, 1]), labels.gpu()

    options = {"reader_name": "files", "last_batch_policy": LastBatchPolicy.DROP, "auto_reset": True}
    iterator = DALIGenericIterator(pipeline(), ["images", "labels"], **options)

    class Epochs:
        def __iter__(self) -> Iterator:
            return ((each["images"], each["labels"][:, 0].long()) for (each,) in iterator)

    return Epochs()


def rate(feed: str, model: str, cores: list[int], setting: Setting) -> float:
    """Images per second, after an epoch that starts the workers and fills any cache."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(1)
    epoch = _dali(setting) if feed == "dali" else _ours(feed, setting)
    if feed == "resident":
        with epoch as loader:
            epoch = [next(iter(loader))] * len(loader)
    step = training.step_of(model, setting.device, is_mixed=True)
    normalize = Normalize("imagenet", channels_last=True)
    for epochs in (1, setting.epochs):
        started, count = time.perf_counter(), 0
        for images, labels in itertools.chain.from_iterable([epoch] * epochs):
            step(images if model == "none" else normalize(images), labels)
            count += len(labels)
        training.finish(setting.device)
    return count / (time.perf_counter() - started)


def difference(images: list[bytes], device: str) -> float:
    """The mean, in levels of 255, between Pillow's pixels and the device's, over the JPEGs it gets."""
    codec, decoder, means = DeviceDecoder(torch.device(device)), ImageDecoder(), []
    for data in images:
        if bare := (jpeg := decoder.open_jpeg(data)) and jpeg.strip_metadata():
            ours = codec.planes([torch.frombuffer(bytearray().join(bare.parts), dtype=torch.uint8)], {}).cpu()
            theirs = torchvision.transforms.functional.pil_to_tensor(decoder.image(data))
            means.append((ours.float() - theirs.flatten()).abs().mean().item())
    return sum(means) / len(means)


def report(rates: dict[tuple[str, str, str], float]) -> str:
    """`rates` are by cores, model and feed."""
    columns = list(dict.fromkeys(key[:2] for key in rates))
    lines = ["| Images/s | " + " | ".join(f"{model}, {cores} cores" for cores, model in columns) + " |"]
    lines.append("|---" + "|--:" * len(columns) + "|")
    for feed in dict.fromkeys(key[2] for key in rates):
        cells = (f"{rates[key]:,.0f}" if (key := (*column, feed)) in rates else "" for column in columns)
        lines.append(f"| {FEEDS[feed]} | {' | '.join(cells)} |")
    for model, feed, peer, cores, least in TARGETS:
        if {(cores, model, feed), (cores, model, peer)} <= rates.keys():
            ratio = rates[cores, model, feed] / rates[cores, model, peer]
            verdict = f"{ratio:.2f}×, target {least}×: {'met' if ratio >= least else 'MISSED'}"
            lines.append(f"\nModel {model}, {cores} cores: {FEEDS[feed]}, against {FEEDS[peer]}: {verdict}")
    return "\n".join(lines)


def main() -> None:
    parser = bucket.flags(__doc__, keys=10_240, has_chart=False)
    parser.add_argument("--cores", type=int, default=4, help="how many are few")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=3, help="that are timed in each run")
    parser.add_argument("--feeds", nargs="+", choices=FEEDS, default=list(FEEDS))
    parser.add_argument("--models", nargs="+", choices=training.MODELS, default=list(training.MODELS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch finds none.")
    feeds = [
        feed
        for feed in arguments.feeds
        if feed != "dali" or (find_spec("nvidia") and find_spec("nvidia.dali"))
    ]
    *ours, servers = sorted(os.sched_getaffinity(0))
    choices = {"few": ours[: arguments.cores]} | ({"all": ours} if len(ours) > arguments.cores else {})
    cases = [
        case
        for case in itertools.product(choices, arguments.models, feeds)
        if case[1:] != ("none", "resident")
    ]
    images = photos.load(arguments.images, arguments.keys)
    with (
        bucket.laid_out(images, arguments.keys) as scratch,
        bucket.served(scratch, arguments.latency_ms) as index,
    ):
        for server in psutil.Process().children():
            server.cpu_affinity([servers])
        paths = index, scratch / "files" / "train", scratch / "cache"
        setting = Setting(*paths, arguments.device, arguments.batch_size, arguments.epochs)
        runs: dict[tuple[str, str, str], list[float]] = {case: [] for case in cases}
        for _, (cores, model, feed) in itertools.product(range(arguments.repeats), cases):
            try:
                runs[cores, model, feed].append(figure := apart(rate, feed, model, choices[cores], setting))
            except Exception as error:  # The other rows are still worth having.
                figure = f"FAILED with {error!r}"
            print(f"{cores} cores, model {model}, {FEEDS[feed]}: {figure}", file=sys.stderr)
    print(
        f"Cores: {', '.join(f'{name} is {len(cores)}' for name, cores in choices.items())}; the server has "
        "another.\n"
    )
    if arguments.device == "cuda":
        print(f"On {torch.cuda.get_device_name()}.\n")
    else:
        print("The CPU stood in for the GPU, so these figures and verdicts say nothing about one.\n")
    print(report({case: median(each) for case, each in runs.items() if each}))
    mean = difference(photos.load(arguments.images, 1000), arguments.device)
    print(f"\nDecoded pixels differ from Pillow's by a mean of {mean:.2f} in 255; target under 1.5.")
    if any(len(each) < arguments.repeats for each in runs.values()):
        raise SystemExit("Some runs failed: see above.")


if __name__ == "__main__":
    main()
