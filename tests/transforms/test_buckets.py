"""Tests of `BucketCrop`, its batches and its targets."""

import io
import itertools
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import Subset
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, Index, Records, S3ImageDataset, Sampler, UsageError, build_index
from s3stream.transforms import BucketCrop, CenterCrop, MultiCrop, bucket_sizes
from tests.images.with_pillow import is_as_pillow
from tests.support.data import encode, mentions, picture, write
from tests.support.markers import needs_gpu

SIZES = [(24, 48), (32, 32), (48, 24)]
TARGETS = ["row", "original_size", "crop_offset"]
SHAPES = [(60, 100), (64, 64), (90, 50), (20, 70), (70, 52), (50, 72), (200, 41)] * 3


@pytest.fixture(scope="module")
def files():
    """Every third photo is stored sideways, with an EXIF orientation."""
    result = {}
    for number, shape in enumerate(SHAPES):
        exif = Image.Exif()
        exif[0x0112] = 1 if number % 3 else 6
        result[f"{'ab'[number // 11]}/{number:02}.jpg"] = encode(picture(number, shape[::-1]), exif=exif)
    return result


@pytest.fixture(scope="module")
def index(files, tmp_path_factory):
    return build_index(write(tmp_path_factory.mktemp("photos"), files), sizes=True)


def nearest(height, width):
    return min(SIZES, key=lambda size: abs(math.log(size[0] / size[1] * width / height)))


def covering(image, size, resample=Image.Resampling.BILINEAR):
    """Return the image, resized by Pillow to cover `size`, as a CHW tensor."""
    height, width = size
    if height * image.width >= width * image.height:
        width = height * image.width // image.height
    else:
        height = width * image.height // image.width
    return v2.functional.pil_to_tensor(image.resize((width, height), resample))


def samples_of(loader):
    """Return each row's image, original size and offset, and check that each came once, in a tensor."""
    found = {}
    for images, (rows, sizes, offsets) in loader:
        assert isinstance(images, torch.Tensor) and sizes.shape == offsets.shape == (len(rows), 2)
        assert not found.keys() & set(rows.tolist())
        found |= zip(rows.tolist(), zip(images, sizes.tolist(), offsets.tolist(), strict=True), strict=True)
    return found


@pytest.mark.parametrize("exif_transpose", [False, True])
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("interpolation", ["bilinear", "lanczos"])
def test_each_crop_is_pillows_at_the_stated_offset(files, index, exif_transpose, is_random, interpolation):
    crop = BucketCrop(SIZES, random=is_random, flip=is_random, interpolation=interpolation)
    dataset = S3ImageDataset(index, crop, target=TARGETS, exif_transpose=exif_transpose)
    found = samples_of(DataLoader(dataset, 4, True, num_workers=0))
    assert len(found) == len(SHAPES)
    kinds = set()
    for row, (image, original, (top, left)) in found.items():
        photo = Image.open(io.BytesIO(files[index.key(row)]))
        photo = ImageOps.exif_transpose(photo) if exif_transpose else photo
        height, width = nearest(photo.height, photo.width)
        assert original == [photo.height, photo.width]
        whole = covering(photo, (height, width), Image.Resampling[interpolation.upper()])
        choices = [each[:, top : top + height, left : left + width] for each in (whole, whole.flip(2))]
        is_mirrored = [is_as_pillow(image, choice) for choice in choices].index(True)
        is_centred = abs(2 * top + height - whole.shape[1]) <= 1 >= abs(2 * left + width - whole.shape[2])
        kinds.add((is_mirrored, is_centred))
    assert kinds >= {(0, False), (1, False)} if is_random else kinds == {(0, True)}


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, dataset, length=None):
        self.dataset, self.length = dataset, length or len(dataset)

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.dataset[row]


@pytest.mark.parametrize("path", ["workers", "wrapper", "compose", "cached", "device", "jpegs", "gpu tier"])
def test_every_path_gives_the_same_batches(index, path):
    def make(transform=None, **options):
        crop = BucketCrop(SIZES, random=True, flip=True)
        return S3ImageDataset(
            index, transform(crop) if transform else crop, target=TARGETS, short_side=45, **options
        )

    if path == "jpegs":
        pytest.importorskip("torchcodec")
    on_device = {"device": "cpu", "crop": "device"}
    dataset, options = {
        "workers": lambda: (make(), {"num_workers": 2}),
        "wrapper": lambda: (Wrapper(make()), {}),
        "compose": lambda: (make(lambda crop: v2.Compose([crop, v2.ToDtype(torch.float32)])), {}),
        "cached": lambda: (make(cache=Cache(ram="10MB")), {}),
        "device": lambda: (make(lambda crop: v2.Compose([crop, v2.ToDtype(torch.float32)])), on_device),
        "jpegs": lambda: (make(), on_device | {"decode": "device"}),
        "gpu tier": lambda: (make(cache=Cache(gpu="10MB")), on_device),
    }[path]()
    plain = DataLoader(make(), 4, True, seed=1, num_workers=0)
    with (
        dataset if path == "cached" else make(),
        DataLoader(dataset, 4, True, seed=1, **{"num_workers": 0, **options}) as loader,
    ):
        for _ in range(2):
            expected, found = samples_of(plain), samples_of(loader)
            assert list(found) == list(expected)
            for row, (image, *targets) in found.items():
                assert targets == list(expected[row][1:]) and tuple(targets[0]) == SHAPES[row]
                assert (image.float() - expected[row][0]).abs().mean() <= (2 if "device" in options else 0)
        assert "BucketCrop" in loader.explain() and loader.preview().width > 100
        assert path != "gpu tier" or loader.stats().gpu_hits


@needs_gpu
def test_a_gpu_crops_each_bucket(index):
    dataset = S3ImageDataset(index, BucketCrop(SIZES, random=True, flip=True), target=TARGETS)
    expected = samples_of(DataLoader(dataset, 4, True, seed=1, num_workers=0))
    with DataLoader(dataset, 4, True, seed=1, num_workers=1, device="cuda", crop="device") as loader:
        found = samples_of(loader)
    assert list(found) == list(expected)
    for row, (image, *targets) in found.items():
        assert image.is_cuda and targets == list(expected[row][1:])
        assert (image.cpu().float() - expected[row][0]).abs().mean() <= 1


def test_ranks_share_the_buckets_of_joined_datasets_and_resume(index):
    parts = [index.select(slice(0, 9)), index.select(slice(9, 15)), index.select(slice(15, None))]
    crops = [BucketCrop(SIZES), BucketCrop([(40, 20), *SIZES[:2]][::-1]), CenterCrop(32)]
    first, second, third = (S3ImageDataset(*pair, target="key") for pair in zip(parts, crops, strict=True))
    dataset = Subset(first + second + third, range(20, 0, -1))

    def loaders():
        return [
            DataLoader(dataset, 20, sampler=Sampler(dataset, 2, rank, seed=2), num_workers=0)
            for rank in (0, 1)
        ]

    batches = [batch for loader in loaders() for batch in loader]
    assert sorted(images.shape[2:] for images, _ in batches) == sorted([*SIZES, (40, 20)])
    assert sorted(key for _, keys in batches for key in keys) == [index.key(row) for row in range(1, 21)]
    stopped, resumed = loaders()
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert [keys for _, keys in resumed] == [batches[3][1]]


def test_buckets_combine_with_batch_by_and_follow_a_new_transform(index):
    dataset = S3ImageDataset(index, CenterCrop(8))
    plain = DataLoader(dataset, 30, True, num_workers=0)
    by_label = DataLoader(dataset, 30, True, batch_by="label", num_workers=0)
    assert (len(list(plain)), len(list(by_label))) == (1, 2)
    dataset.transform = BucketCrop(SIZES)
    assert sorted(images.shape[2:] for images, _ in plain) == SIZES
    found = sorted((*labels.unique().tolist(), images.shape[2:]) for images, labels in by_label)
    assert found == list(itertools.product([0, 1], SIZES))


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapper], ids=["packed", "items"])
def test_a_substitute_or_an_image_of_unknown_size_takes_the_size_of_its_batch(files, tmp_path, wrap):
    table = build_index(write(tmp_path, files), sizes=True).table
    widths = pa.array([None if row == 2 else shape[1] for row, shape in enumerate(SHAPES)], pa.int32())
    index = Index.from_table(table.set_column(table.column_names.index("width"), "width", widths))
    for row in (0, 1, 6):
        (tmp_path / index.key(row)).unlink()
    dataset = S3ImageDataset(index, BucketCrop(SIZES), target="row", on_error="replace", max_bad=1)
    batches = list(DataLoader(wrap(dataset), 30, True, num_workers=0))
    assert sorted(images.shape for images, _ in batches) == [(5, 3, 48, 24), (7, 3, 32, 32), (9, 3, 24, 48)]
    assert dataset[2][0].shape == (3, 32, 32)


def test_clips_take_the_bucket_of_their_first_frame(index):
    table = [{"images": [index.key(row), index.key(row + 1)]} for row in range(6)] + [{}]
    clips = Records(S3ImageDataset(index, BucketCrop(SIZES)), table, stack=True)
    shapes = sorted(batch["images"].shape for batch in DataLoader(clips, 8, True, num_workers=0))
    assert shapes == [(1, 0), (1, 2, 3, 48, 24), (2, 2, 3, 32, 32), (3, 2, 3, 24, 48)]


def test_alone_it_goes_by_the_image_and_avoids_enlarging():
    crop = BucketCrop([(64, 64), (16, 16), (32, 32), (16, 32)])
    shapes = [crop(picture(0, size)).shape[1:] for size in ((9, 9), (40, 33), (70, 63), (99, 80), (900, 9))]
    assert shapes == [(16, 16), (32, 32), (32, 32), (64, 64), (16, 32)]
    assert is_as_pillow(crop(picture(0, (90, 40))), covering(picture(0, (90, 40)), (16, 32))[..., 2:34])


def test_the_usual_sizes():
    sizes = bucket_sizes(1024)
    assert {(1024, 1024), (1152, 896), (832, 1216), (1344, 768)} <= set(sizes)
    assert all(
        0.9 * 1024**2 < h * w <= 1024**2 and h % 64 == w % 64 == 0 and 0.5 <= h / w <= 2 for h, w in sizes
    )
    assert len(bucket_sizes(1024, max_ratio=4)) > len(sizes) and bucket_sizes(64) == [(64, 64)]


def test_original_size_from_the_gpu_tier_asks_for_sizes_before_the_first_epoch(index):
    unsized = Index.from_table(index.table.drop_columns(["width", "height"]))
    with pytest.raises(UsageError, match=mentions("original_size", "--sizes")):
        S3ImageDataset(unsized, CenterCrop(8), target="original_size", short_side=8, cache=Cache(gpu="1MB"))


def test_original_size_from_the_gpu_tier_is_never_a_blank_in_the_index(index):
    table = index.table.slice(0, 1)
    blank = Index.from_table(table.drop_columns("width").append_column("width", pa.nulls(1, pa.int64())))
    dataset = S3ImageDataset(
        blank, CenterCrop(8), target="original_size", short_side=8, cache=Cache(gpu="1MB")
    )
    with dataset, DataLoader(dataset, device="cpu", num_workers=0) as loader:
        assert [sizes.tolist() for _, sizes in loader] == [[[60, 100]]]
        with pytest.raises(UsageError, match=mentions("original_size", "row 0")):
            list(loader)


def test_original_size_needs_no_buckets_and_gives_way_to_a_column(index):
    assert S3ImageDataset(index, target="original_size", short_side=8)[0][1].tolist() == [60, 100]
    own = Index.from_table(index.table.append_column("original_size", pa.array(np.arange(21))))
    assert S3ImageDataset(own, target="original_size")[4][1] == 4


def test_what_cannot_work_is_explained(index):
    crop = BucketCrop(SIZES)
    dataset = S3ImageDataset(index, crop)
    without_sizes = Index.from_table(index.table.drop_columns(["width", "height"]))
    mixed = {"batch_sampler": [[0, 1]], "num_workers": 0}
    attempts = [
        (lambda: S3ImageDataset(without_sizes, crop), ["--sizes", "sizes=True"]),
        (lambda: S3ImageDataset(index, CenterCrop(8), target="crop_offset"), ["BucketCrop"]),
        (lambda: S3ImageDataset(index, v2.Compose([v2.RandomHorizontalFlip(), crop])), ["first step"]),
        (lambda: BucketCrop((512, 512)), ["list of (height, width)"]),
        (lambda: BucketCrop([]), ["bucket_sizes"]),
        (lambda: BucketCrop([(512, 0)]), ["sizes"]),
        (lambda: bucket_sizes(32), ["step"]),
        (lambda: MultiCrop([crop]), ["MultiCrop"]),
        (lambda: DataLoader(dataset, 4, sampler=[0, 1]), ["BucketCrop", "sampler"]),
        (lambda: DataLoader(dataset, 4, "blocks"), ["BucketCrop", "shuffle=True"]),
        (lambda: DataLoader(dataset, 4, True, per_class=2), ["BucketCrop", "per_class"]),
        (lambda: DataLoader(Wrapper(dataset, 5), 4), ["wrapper", "batch_by"]),
        (lambda: list(DataLoader(dataset, **mixed, device="cpu", crop="device")), ["several buckets"]),
    ]
    for attempt, words in attempts:
        with pytest.raises(UsageError, match=mentions(*words)):
            attempt()
    [(images, _)] = DataLoader(dataset, **mixed)
    assert [image.shape[1:] for image in images] == SIZES[:2]
