"""The demo's steps, and what it says about them."""

from __future__ import annotations

import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import torch
from torch.utils.data import DataLoader

from s3stream.cache import Cache
from s3stream.dataset import S3ImageDataset
from s3stream.demo import pictures, server, training
from s3stream.index import build_index
from s3stream.store import S3Options
from s3stream.transforms import RandomResizedCrop

Say = Callable[[str], None]

_SOURCE = "s3://demo/train/"


def run(folder: Path | None, say: Say) -> None:
    if folder is None:
        images, origin = pictures.generated(), "generated images"
    else:
        images, found = pictures.from_folder(folder)
        origin = "of your images" if len(images) == found else f"of your {found:,} images"
    torch.set_num_threads(1)  # Spinning threads would take the cores that the server needs.
    with server.isolated_from_aws(), server.running() as endpoint, warnings.catch_warnings():
        say_once = functools.cache(say)  # Both datasets find the same bad files.
        warnings.showwarning = lambda message, *_, **__: say_once(f"   Warning: {message}")
        say(f"1. Started moto, an S3 server, at {endpoint}, delayed by {server.LATENCY_MS} ms")
        _upload(images, endpoint)
        say(f"2. Uploaded {len(images)} {origin} to {_SOURCE}")
        s3 = S3Options(endpoint_url=endpoint)
        with tempfile.TemporaryDirectory() as scratch:
            index = build_index(_SOURCE, Path(scratch, "train.parquet"), s3=s3)
        labels = f"in {len(index.classes)} classes" if index.classes else "with no labels"
        say(f"3. Indexed {len(index)} images {labels}: s3stream index {_SOURCE} -o train.parquet")
        crop = RandomResizedCrop(training.SIDE, scale=(0.5, 1), flip=True, reduced_decode=True)
        with S3ImageDataset(index, crop, on_error="replace", max_bad=0.5, s3=s3) as dataset:
            _compare(dataset, say)
        crop = RandomResizedCrop(training.SIDE, scale=(0.5, 1), flip=True)
        with tempfile.TemporaryDirectory() as scratch:
            cache = Cache(disk="100MB", dir=scratch, store="pixels")
            with S3ImageDataset(
                index, crop, short_side=64, cache=cache, on_error="replace", max_bad=0.5, s3=s3
            ) as dataset:
                _cache(dataset, say)
                _train(dataset, say)


def _upload(images: dict[str, bytes], endpoint: str) -> None:
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="demo")
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda key: client.put_object(Bucket="demo", Key=f"train/{key}", Body=images[key]), images
            )
        )


def _compare(dataset: S3ImageDataset, say: Say) -> None:
    dataset[0]  # Neither way pays for reading the credentials.
    serial = _images_per_second(1 for row in range(len(dataset)) if dataset[row])
    batched = _images_per_second(len(labels) for _, labels in DataLoader(dataset, batch_size=64))
    say("4. Loading, in one process:")
    say(f"   one at a time {serial:6.0f} images/s")
    say(f"   s3stream      {batched:6.0f} images/s, {batched / serial:.1f} times as fast (moto limits it)")


def _cache(dataset: S3ImageDataset, say: Say) -> None:
    say('5. With short_side=64 and cache=Cache(disk="100MB", store="pixels"):')
    for name in ("first epoch", "second epoch"):
        requests, started = dataset.stats().requests, time.monotonic()
        rate = sum(len(labels) for _, labels in DataLoader(dataset, batch_size=64)) / (
            time.monotonic() - started
        )
        say(f"   {name:13} {rate:6.0f} images/s, {dataset.stats().requests - requests} GETs")


def _images_per_second(counts: Iterable[int]) -> float:
    started, total = time.monotonic(), 0
    for count in counts:
        total += count
        if time.monotonic() > started + 3:
            break
    return total / (time.monotonic() - started)


def _train(dataset: S3ImageDataset, say: Say) -> None:
    task = (
        "on the classes"
        if len(dataset.classes) > 1
        else "to spot a tint, as there are no classes to tell apart"
    )
    say(f"6. Training a small network {task}:")
    losses = []
    for loss in training.train(dataset, seconds=20):
        losses.append(loss)
        say(f"   epoch {len(losses):2}  loss {loss:.3f}")
    verdict = "fell" if losses[-1] < losses[0] else "did not fall in this short time: it went"
    say(f"The loss {verdict} from {losses[0]:.3f} to {losses[-1]:.3f}.")
