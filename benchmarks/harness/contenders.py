"""The contenders: the ways of loading that the benchmarks compare, on the same images and transform.

Each contender imports its own library, so that none of them holds another's library in memory.
"""

import atexit
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

from benchmarks.loading import shards

# Most contenders deliver uint8, so that none gains from skipping the conversion to floats.
TRANSFORM = transforms.Compose(
    [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
)
NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSIC = transforms.Compose(
    [*TRANSFORM.transforms[:2], transforms.ToTensor(), transforms.Normalize(*NORMALIZATION)]
)
SHARD_INDEX = "shard-index"
"""The name, in a job's scratch folder, of the index of its WebDataset or Parquet shards."""


@dataclass
class Job:
    """What a measurement reads, and with how many workers. The AWS variables give the endpoint.

    `scratch` is a temporary folder with the index, a local copy of the images, and any cache.
    """

    source: str
    scratch: Path
    workers: int
    batch_size: int
    hedge_delay: float = 0.15
    """The seconds after which litData sends a second request for an object."""
    is_simulated: bool = True
    """Whether the endpoint is benchmarks.servers.slow_s3, which counts the requests."""

    def __post_init__(self) -> None:
        self.index, self.files, self.cache = (self.scratch / name for name in ("index", "files", "cache"))
        self.keys = pq.read_metadata(self.index).num_rows

    def urls_and_labels(self) -> list[tuple[str, int]]:
        table = pq.read_table(self.index, columns=["key", "label"], use_threads=False).to_pydict()
        return [(self.source + key, label) for key, label in zip(table["key"], table["label"], strict=True)]


def decode(data: bytes, transform: Callable = TRANSFORM):
    return transform(Image.open(io.BytesIO(data)).convert("RGB"))


def image_folder(job: Job, transform: Callable = TRANSFORM) -> Dataset:
    return datasets.ImageFolder(job.files / "train", transform)


class DaliOnCpu:
    """DALI's CPU pipeline on local files, with a thread in place of each worker. It decodes only the crop."""

    is_loader = True

    def __init__(self, job: Job) -> None:
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=job.batch_size, num_threads=max(job.workers, 1), device_id=None, seed=0)
        def pipeline():
            files, labels = fn.readers.file(file_root=str(job.files / "train"), shuffle_after_epoch=True)
            images = fn.decoders.image_random_crop(files, random_area=(0.08, 1.0))
            images = fn.resize(images, size=(224, 224), interp_type=types.INTERP_LINEAR, antialias=True)
            images = fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), dtype=types.UINT8)
            return images, labels

        self._pipeline, self._batches = pipeline(), job.keys // job.batch_size

    def __iter__(self):
        for _ in range(self._batches):
            yield [torch.from_numpy(output.as_array()) for output in self._pipeline.run()]


class _UrlDataset(Dataset):
    """A base class for datasets that hold a list of URLs and labels."""

    def __init__(self, job: Job) -> None:
        self.samples = job.urls_and_labels()

    def __len__(self) -> int:
        return len(self.samples)


class Boto3Dataset(_UrlDataset):
    """A dataset that makes one GET in `__getitem__`, with a boto3 client in each worker."""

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


class S3fsDataset(_UrlDataset):
    """A dataset that reads a batch with s3fs's concurrent `cat_ranges`, over a connection per image."""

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

    if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
        # litData's fast client, obstore, refuses plain HTTP, and litData has no setting to allow it.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    class PrebuiltIndexer(FileIndexer):
        """Gives litData the others' keys. Its own indexer would upload an index to the bucket."""

        def build_or_load_index(self, *_, **__):
            sizes = pq.read_table(job.index, columns=["size"], use_threads=False)["size"].to_pylist()
            return [
                FileMetadata(url, size) for (url, _), size in zip(job.urls_and_labels(), sizes, strict=True)
            ]

    return StreamingRawDataset(
        job.source,
        cache_dir=str(job.cache),
        indexer=PrebuiltIndexer(),
        transform=_decode_unlabelled,
        hedge_delay=job.hedge_delay,
        max_concurrent_downloads=job.batch_size,
        max_prefetch=0,  # It prefetches in index order, which is useless under a shuffle.
    )


def s3stream_dataset(
    job: Job,
    *,
    transform: Callable = TRANSFORM,
    crop: bool = False,
    short_side: int | None = None,
    tier: str = "",
) -> Dataset:
    """Return an S3ImageDataset. `crop` chooses our crop over torchvision's, and `tier` names a cache tier."""
    from s3stream import Cache, S3ImageDataset
    from s3stream.transforms import RandomResizedCrop

    transform = RandomResizedCrop(224, flip=True) if crop else transform
    # The cache starts empty, and has room for every image.
    budget = (400_000 if tier == "gpu" else 1_000_000) * job.keys + 10_000_000
    cache = Cache(**{tier: budget}, dir=job.cache) if tier else None
    return S3ImageDataset(job.index, transform, short_side=short_side, cache=cache)


_disk_cached = partial(s3stream_dataset, tier="disk")
_cropped = partial(s3stream_dataset, crop=True)
_resized = partial(_cropped, short_side=256)
_ram_cached = partial(_resized, tier="ram")
_classic = partial(s3stream_dataset, transform=CLASSIC)


def _segmentation(job: Job) -> Dataset:
    """Return the images with masks of four classes, all cached, under torchvision's usual `v2` pipeline."""
    from s3stream import Cache, S3ImageDataset, build_index

    images, masks = job.files / "train", job.scratch / "masks"
    if not masks.exists():
        masks.mkdir()
        for path in images.rglob("*.*"):
            with Image.open(path) as image:
                coarse = image.convert("L").resize((12, 9)).resize(image.size)
                coarse.point(lambda level: level // 64).save(masks / f"{path.stem}.png", compress_level=1)
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
    moves = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    both = v2.Compose([*moves, v2.ToImage(), v2.ToDtype(types, scale=True), v2.Normalize(*NORMALIZATION)])
    index = build_index(images, pair={"mask": "../../masks/{stem}.png"})
    cache = Cache(ram=1_000_000 * job.keys + 10_000_000, dir=job.cache)
    return S3ImageDataset(index, target="mask", transforms=both, short_side=256, cache=cache)


def _cropped_with_turbojpeg(job: Job) -> Dataset:
    from s3stream.images import turbojpeg

    if not turbojpeg.is_available():
        raise SystemExit("This row needs libturbojpeg. Install it, or set S3STREAM_TURBOJPEG to its path.")
    return _cropped(job)


def _from_shards(job: Job) -> Dataset:
    from s3stream import S3ImageDataset

    return S3ImageDataset(job.scratch / SHARD_INDEX, TRANSFORM)


def _batched_webdataset(job: Job) -> Dataset:
    """Return a WebDataset that makes its own batches in the workers, as its docs advise."""
    dataset = shards.read_tars(job.files, decode).batched(job.batch_size)
    dataset.yields_batches = True
    return dataset


class _RamWriter:
    """A target transform that appends one image's worth of bytes to a file in RAM.

    It shows the least that filling any cache of pixels can cost.
    """

    PIXELS = bytes(256 * 341 * 3)

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(dir="/dev/shm")
        atexit.register(shutil.rmtree, self.folder)

    @cached_property
    def file(self) -> int:
        return os.open(f"{self.folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def __call__(self, label: int) -> int:
        os.write(self.file, self.PIXELS)
        return label


def _resized_with_ram_write(job: Job) -> Dataset:
    dataset = _resized(job)
    dataset.target_transform = _RamWriter()
    return dataset


@dataclass(frozen=True)
class Contender:
    """One way of loading the images, which is one row of a benchmark's table."""

    title: str
    make_dataset: Callable[[Job], Dataset]
    loader_options: Mapping[str, str] | None = None
    """Further arguments for s3stream's DataLoader. With None it runs under torch's DataLoader."""
    is_serial: bool = False
    """Whether it waits for one image at a time. It then reads only a tenth of the keys."""
    is_cached: bool = False
    """Whether its cache is filled before the measurement starts."""
    uses_turbojpeg: bool = False
    """Whether s3stream may use libturbojpeg. The other rows run without it, as after a plain pip install."""
    has_baseline: bool = False
    """Whether `--baseline` runs it from the other checkout too, unless `--baseline-rows` says otherwise."""
    is_local: bool = False
    dtype: torch.dtype = torch.uint8
    environment: str = ""
    """The name of its virtual environment under .tools/, if it cannot share ours."""

    @property
    def reads_bucket(self) -> bool:
        """Whether it makes requests while it is measured."""
        return not (self.is_cached or self.is_local)


_ours = partial(Contender, has_baseline=True)
_floats = partial(_ours, dtype=torch.float32)

CONTENDERS = {
    "local": Contender("ImageFolder, local files", image_folder, is_local=True),
    "dali": Contender("DALI on the CPU, local files", DaliOnCpu, is_local=True, environment="dali"),
    "boto3": Contender("boto3 in `__getitem__`", Boto3Dataset, is_serial=True),
    "connector": Contender("AWS s3torchconnector", aws_connector, is_serial=True),
    "s3fs": Contender("s3fs, a batch at once", S3fsDataset),
    "litdata": Contender("litData StreamingRawDataset, hedged", litdata_raw),
    "s3stream": _ours("s3stream, same transform", s3stream_dataset),
    "s3stream-loader": _ours("s3stream, same transform, our DataLoader", s3stream_dataset, {}),
    "s3stream-fill": _ours("Same transform, filling the disk cache", _disk_cached),
    "s3stream-disk": _ours("Same transform, bytes from disk", _disk_cached, is_cached=True),
    "s3stream-crop": _ours("Our crop", _cropped),
    "s3stream-crop-loader": _ours("Our crop, our DataLoader", _cropped, {}),
    "s3stream-crop-turbojpeg": Contender(
        "Our crop, our DataLoader, libturbojpeg", _cropped_with_turbojpeg, {}, uses_turbojpeg=True
    ),
    "s3stream-256": _ours("Our crop, `short_side=256`, no cache", _resized),
    "s3stream-256-write": Contender("Our crop, no cache, a plain write to RAM", _resized_with_ram_write),
    "s3stream-256-fill": _ours("Our crop, filling RAM with pixels", _ram_cached),
    "s3stream-256-ram": _ours("Our crop, pixels from RAM", _ram_cached, is_cached=True),
    "s3stream-256-ram-loader": _ours(
        "Our crop, pixels from RAM, our DataLoader", _ram_cached, {}, is_cached=True
    ),
    "local-classic": Contender(
        "Classic recipe: ImageFolder",
        partial(image_folder, transform=CLASSIC),
        is_local=True,
        dtype=torch.float32,
    ),
    "s3stream-classic": _floats("Classic recipe: s3stream", _classic),
    "s3stream-classic-loader": _floats("Classic recipe: our DataLoader", _classic, {}),
    "s3stream-classic-ram": _floats(
        "Classic recipe: pixels from RAM", partial(_classic, short_side=256, tier="ram"), {}, is_cached=True
    ),
    "s3stream-segmentation": _floats("Segmentation from RAM", _segmentation, {}, is_cached=True),
    # In the next three the CPU stands in for the device, so only the workers' CPU time means anything.
    "s3stream-decode-device": _ours(
        "JPEGs handed to the device", _cropped, {"device": "cpu", "decode": "device"}
    ),
    "s3stream-crop-device": _ours(
        'Pixels from RAM, `crop="device"`', _ram_cached, {"device": "cpu", "crop": "device"}, is_cached=True
    ),
    "s3stream-gpu-tier": _ours("GPU tier", partial(_resized, tier="gpu"), {"device": "cpu"}, is_cached=True),
    "webdataset": Contender("WebDataset", lambda job: shards.read_tars(job.files, decode)),
    "webdataset-batched": Contender("WebDataset, `batched`", _batched_webdataset),
    "s3stream-tar": Contender("s3stream from tar, full shuffle", _from_shards, {}),
    "s3stream-blocks": Contender(
        's3stream from tar, `shuffle="blocks"`', _from_shards, {"shuffle": "blocks"}
    ),
    "datasets": Contender(
        "`datasets`, streaming", lambda job: shards.stream_parquet(job.files, decode, False)
    ),
    "datasets-prefetch": Contender(
        "`datasets`, streaming with prefetching", lambda job: shards.stream_parquet(job.files, decode, True)
    ),
    "s3stream-parquet": Contender(
        's3stream from compressed Parquet, `shuffle="blocks"`', _from_shards, {"shuffle": "blocks"}
    ),
}
CLASSIC_ROWS = [name for name in CONTENDERS if "classic" in name]
"""The contenders that deliver normalised floats, and are compared with each other."""
ON_DEVICE = ["s3stream-decode-device", "s3stream-crop-device", "s3stream-gpu-tier"]
"""The contenders that leave work to the device."""
FROM_SHARDS = [
    "webdataset",
    "webdataset-batched",
    "s3stream-tar",
    "s3stream-blocks",
    "datasets",
    "datasets-prefetch",
    "s3stream-parquet",
]
"""The contenders that read shards, which the benchmark of archives writes first."""
