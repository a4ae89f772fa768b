"""Writing and reading the shards of WebDataset and `datasets`."""

import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.servers.slow_s3 import BUCKET

TAR_FILES = 4
"""WebDataset gets two shards for each worker."""
ROW_GROUP_ROWS = 100
"""`datasets` writes images in row groups of this size."""


def repack(format: str, files: Path) -> None:
    """Write the local files into local shards."""
    write = {"webdataset": write_tars, "parquet": write_parquet}[format]
    paths = sorted((files / "train").glob("*/*"))
    random.Random(0).shuffle(paths)  # Both peers need this, as they shuffle only partly when reading.
    (files / format).mkdir()
    write(paths, files / format)


def read_tars(files: Path, decode: Callable):
    """Return a WebDataset that streams through curl, as its docs advise, with the usual shuffle buffer."""
    import webdataset

    base = f"{os.environ['AWS_ENDPOINT_URL']}/{BUCKET}/webdataset"
    urls = [f"{base}/{path.name}" for path in sorted((files / "webdataset").iterdir())]
    stream = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000)
    return stream.to_tuple("jpg", "cls").map_tuple(decode, int)


def stream_parquet(files: Path, decode: Callable, prefetches: bool):
    """Return the Parquet shards as `datasets` streams them through s3fs, with the usual shuffle buffer.

    If it `prefetches`, it has the scan options that its docs advise, and reads one shard at a time.
    """
    import datasets
    import pyarrow.dataset
    from torch.utils.data import IterableDataset

    class DecodedDataset(IterableDataset):
        """The stream's transformed images and labels. `datasets` itself deals its shards to the workers."""

        def __iter__(self):
            return ((decode(row["image"]["bytes"]), row["label"]) for row in stream)

    datasets.config.HF_HUB_OFFLINE = True  # Otherwise it would report the load to Hugging Face.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Its pause of 5 s would be most of a short epoch.
    ahead = pa.CacheOptions(prefetch_limit=1, range_size_limit=128 << 20)
    scan_options = pyarrow.dataset.ParquetFragmentScanOptions(cache_options=ahead)
    stream = datasets.load_dataset(
        "parquet",
        data_files=[f"s3://{BUCKET}/parquet/{path.name}" for path in sorted((files / "parquet").iterdir())],
        split="train",
        streaming=True,
        cache_dir=str(files.parent / "datasets"),
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        fragment_scan_options=scan_options if prefetches else None,
    )
    stream = stream.shuffle(
        seed=0, buffer_size=1000, **({"max_buffer_input_shards": 1} if prefetches else {})
    )
    return DecodedDataset()


def _samples(paths: list[Path]) -> Iterator[dict]:
    return ({"jpg": path.read_bytes(), "cls": int(path.parent.name.removeprefix("class_"))} for path in paths)


def write_tars(paths: list[Path], folder: Path, count: int = TAR_FILES) -> None:
    """Write the images into `count` WebDataset shards."""
    from webdataset import ShardWriter

    with ShardWriter(str(folder / "%04d.tar"), maxcount=-(-len(paths) // count), verbose=0) as writer:
        for number, sample in enumerate(_samples(paths)):
            writer.write({"__key__": f"{number:08d}", **sample})


def write_parquet(paths: list[Path], folder: Path, count: int = TAR_FILES) -> None:
    """Write the images into `count` Parquet files with Snappy compression."""
    per_file = -(-len(paths) // count)
    for number, first in enumerate(range(0, len(paths), per_file)):
        samples = _samples(paths[first : first + per_file])
        rows = [{"image": {"bytes": each["jpg"], "path": ""}, "label": each["cls"]} for each in samples]
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, folder / f"{number:04d}.parquet", ROW_GROUP_ROWS, compression="snappy")
