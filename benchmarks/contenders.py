"""Each way of loading, as a dataset over the same images with the same transform.

A library is imported only by its own contender, so none pays in memory for another.
"""

from __future__ import annotations

import atexit
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets, transforms

from benchmarks import shards

# uint8 for everyone, so that our crop gains nothing from skipping the conversion to floats.
TRANSFORM = transforms.Compose(
    [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
)


@dataclass
class Job:
    """The endpoint and the credentials travel in the usual AWS variables."""

    source: str
    scratch: Path
    workers: int
    batch_size: int
    hedge_delay: float = 0.15

    def __post_init__(self) -> None:
        self.index, self.files, self.cache = (self.scratch / name for name in ("index", "files", "cache"))
        self.keys = pq.read_metadata(self.index).num_rows

    def urls_and_labels(self) -> list[tuple[str, int]]:
        table = pq.read_table(self.index, columns=["key", "label"], use_threads=False).to_pydict()
        return [(self.source + key, label) for key, label in zip(table["key"], table["label"], strict=True)]


def decode(data: bytes, transform: Callable = TRANSFORM):
    return transform(Image.open(io.BytesIO(data)).convert("RGB"))


def local(job: Job) -> Dataset:
    return datasets.ImageFolder(job.files / "train", TRANSFORM)


class _Listed(Dataset):
    def __init__(self, job: Job) -> None:
        self.samples = job.urls_and_labels()

    def __len__(self) -> int:
        return len(self.samples)


class Boto3(_Listed):
    """One client a worker, and a GET in `__getitem__`."""

    def __init__(self, job: Job) -> None:
        import boto3

        super().__init__(job)
        self._connect, self.transform = boto3.client, TRANSFORM

    @cached_property
    def client(self):
        return self._connect("s3")

    def __getitem__(self, row: int):
        url, label = self.samples[row]
        bucket, key = url.removeprefix("s3://").split("/", 1)
        return decode(self.client.get_object(Bucket=bucket, Key=key)["Body"].read(), self.transform), label


class S3fs(_Listed):
    """Its concurrent bulk read, with a connection for each item of the batch."""

    def __init__(self, job: Job) -> None:
        import s3fs

        super().__init__(job)
        self._connect, self._connections = s3fs.S3FileSystem, job.batch_size

    @cached_property
    def filesystem(self):
        return self._connect(config_kwargs={"max_pool_connections": self._connections}, max_concurrency=1)

    def __getitems__(self, rows: list[int]):
        urls, labels = zip(*(self.samples[row] for row in rows), strict=True)
        bodies = self.filesystem.cat_ranges(list(urls), None, None, on_error="raise")
        return [(decode(body), label) for body, label in zip(bodies, labels, strict=True)]


def _read_and_decode(reader):
    return decode(reader.read()), 0


def aws_connector(job: Job) -> Dataset:
    from s3torchconnector import S3ClientConfig, S3MapDataset

    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return S3MapDataset.from_objects(
        [url for url, _ in job.urls_and_labels()],
        region=os.environ.get("AWS_DEFAULT_REGION", "us-east-1"),
        endpoint=endpoint,
        transform=_read_and_decode,
        s3client_config=S3ClientConfig(force_path_style=bool(endpoint)),
    )


def _decode_unlabelled(data: bytes):
    return decode(data), 0


def litdata_raw(job: Job) -> Dataset:
    from litdata import StreamingRawDataset
    from litdata.raw.indexer import FileIndexer, FileMetadata
    from litdata.streaming import downloader

    # Its fast client, obstore, refuses the server's plain HTTP, and litData has no setting for that.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    class Indexed(FileIndexer):
        """The same keys as everyone else. Its own indexer would also upload an index to the bucket."""

        def build_or_load_index(self, *_, **__):
            sizes = pq.read_table(job.index, columns=["size"], use_threads=False)["size"].to_pylist()
            return [
                FileMetadata(url, size) for (url, _), size in zip(job.urls_and_labels(), sizes, strict=True)
            ]

    return StreamingRawDataset(
        job.source,
        cache_dir=str(job.cache),
        indexer=Indexed(),
        transform=_decode_unlabelled,
        hedge_delay=job.hedge_delay,
        max_concurrent_downloads=job.batch_size,
        max_prefetch=0,  # It looks ahead in index order, which a shuffle never follows.
    )


def ours(job: Job, *, crop: bool = False, short_side: int | None = None, tier: str = "") -> Dataset:
    from s3stream import Cache, S3ImageDataset
    from s3stream.transforms import RandomResizedCrop

    transform = RandomResizedCrop(224, flip=True) if crop else TRANSFORM
    # Room for everything, in a folder that starts empty.
    budget = 1_000_000 * job.keys + 10_000_000
    cache = Cache(**{tier: budget}, dir=job.cache) if tier else None
    return S3ImageDataset(job.index, transform, short_side=short_side, cache=cache)


_shrunk = partial(ours, crop=True, short_side=256)


class _Ballast:
    """Appends an image's worth of bytes to a file in RAM: what any cache of pixels costs at the least."""

    PIXELS = bytes(256 * 341 * 3)

    def __init__(self) -> None:
        from s3stream.cache.capacity import ram_home

        self.folder = tempfile.mkdtemp(dir=ram_home())
        atexit.register(shutil.rmtree, self.folder)

    @cached_property
    def file(self) -> int:
        return os.open(f"{self.folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def __call__(self, label: int) -> int:
        os.write(self.file, self.PIXELS)
        return label


def ballasted(job: Job) -> Dataset:
    dataset = _shrunk(job)
    dataset.target_transform = _Ballast()
    return dataset


@dataclass(frozen=True)
class Contender:
    title: str
    make: Callable[[Job], Dataset]
    is_slow: bool = False
    """It waits for each image in turn, and reads a tenth of the keys."""
    is_warm: bool = False
    """Its cache is filled before the clock starts."""
    has_our_loader: bool = False
    environment: str = ""
    """Under .tools/, where it cannot share ours."""


CONTENDERS = {
    "local": Contender("ImageFolder, local files", local),
    "boto3": Contender("boto3 in `__getitem__`", Boto3, is_slow=True),
    "connector": Contender("AWS s3torchconnector", aws_connector, is_slow=True),
    "s3fs": Contender("s3fs, a batch at once", S3fs),
    "litdata": Contender("litData StreamingRawDataset, hedged", litdata_raw),
    "s3stream": Contender("s3stream, same transform", ours),
    "s3stream-loader": Contender("s3stream, same transform, our DataLoader", ours, has_our_loader=True),
    "s3stream-fill": Contender("same transform, filling the disk cache", partial(ours, tier="disk")),
    "s3stream-disk": Contender("same transform, bytes from disk", partial(ours, tier="disk"), is_warm=True),
    "s3stream-crop": Contender("s3stream, its own crop", partial(ours, crop=True)),
    "s3stream-256": Contender("own crop, `short_side=256`, no cache", _shrunk),
    "s3stream-256-ballast": Contender("own crop, no cache, a plain write to RAM for each image", ballasted),
    "s3stream-256-fill": Contender("own crop, filling RAM with pixels", partial(_shrunk, tier="ram")),
    "s3stream-256-ram": Contender("own crop, pixels from RAM", partial(_shrunk, tier="ram"), is_warm=True),
    "webdataset": Contender("WebDataset", lambda job: shards.read_tars(job.files, decode)),
    "mosaic": Contender(
        "MosaicML Streaming",
        lambda job: shards.read_mds(job.cache, job.batch_size, decode),
        environment="mosaic",
    ),
}
PACKED = ["webdataset", "mosaic"]
"""They read shards, which have to be written first."""
