"""The packed formats: writing a folder's images into their shards, and reading those from the bucket."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.slow_s3 import BUCKET

TARS = 4
"""Two for each worker. MosaicML's shards have its default size, 64 MiB."""


def repack(format: str, files: Path) -> float:
    """The seconds that it takes, from local files in the page cache to local shards."""
    write = {"webdataset": _write_tars, "mosaic": _write_mds}[format]
    paths = sorted((files / "train").glob("*/*"))
    random.Random(0).shuffle(paths)  # Both need that, as they shuffle only in part when they read.
    (files / format).mkdir()
    return write(paths, files / format)


def read_tars(files: Path, decode: Callable):
    """Streamed by curl, as its documentation has it for the web, with its usual buffer."""
    import webdataset

    base = f"{os.environ['AWS_ENDPOINT_URL']}/{BUCKET}/webdataset"
    urls = [f"{base}/{path.name}" for path in sorted((files / "webdataset").iterdir())]
    stream = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000)
    return stream.to_tuple("jpg", "cls").map_tuple(decode, int)


def read_mds(local: Path, batch_size: int, decode: Callable):
    """With its default shuffle and look-ahead. It downloads each shard to `local`."""
    from streaming import StreamingDataset

    class Images(StreamingDataset):
        def __getitem__(self, row: int):
            sample = super().__getitem__(row)
            return decode(sample["jpg"]), sample["cls"]

    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    dataset = Images(remote=f"s3://{BUCKET}/mosaic", local=str(local), shuffle=True, batch_size=batch_size)
    # Or its workers inherit the connection that fetched its index, and read each other's bytes.
    dataset.streams[0]._downloader.clean_up()
    return dataset


def _samples(paths: list[Path]) -> Iterator[dict]:
    return ({"jpg": path.read_bytes(), "cls": int(path.parent.name.removeprefix("class_"))} for path in paths)


def _write_tars(paths: list[Path], folder: Path) -> float:
    from webdataset import ShardWriter

    started = time.perf_counter()
    with ShardWriter(str(folder / "%04d.tar"), maxcount=-(-len(paths) // TARS), verbose=0) as writer:
        for number, sample in enumerate(_samples(paths)):
            writer.write({"__key__": f"{number:08d}", **sample})
    return time.perf_counter() - started


def _write_mds(paths: list[Path], folder: Path) -> float:
    from streaming import MDSWriter

    started = time.perf_counter()
    with MDSWriter(out=str(folder), columns={"jpg": "bytes", "cls": "int"}) as writer:
        for sample in _samples(paths):
            writer.write(sample)
    return time.perf_counter() - started
