"""The cache never changes a result: all that affects an entry is in its key, or is checked."""

import functools
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from s3stream import Cache, DataLoader, DecodeError, S3ImageDataset, UsageError, build_index
from s3stream.transforms import CenterCrop
from tests.support.data import class_folders, encode, picture, python, write

SIDE = 8


@pytest.fixture
def cache(tmp_path):
    return Cache(disk="50MB", dir=tmp_path / "cache")


@pytest.fixture
def index(tmp_path):
    return build_index(write(tmp_path / "images", class_folders(4)))


def shrink(image, side):
    return np.array(image.resize((side, side)))


def shrink_to_global(image):
    return shrink(image, SIDE)


class Shrink:
    def __init__(self, side):
        self.side = side
        self.calls = 0

    def __call__(self, image):
        self.calls += 1
        return shrink(image, self.side)


def sides(dataset, workers=0):
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=workers)
    return {images.shape[1] for images, _ in loader}


@pytest.mark.parametrize(
    "make",
    [
        lambda side: eval(f"lambda image: shrink(image, {side})"),
        lambda side: lambda image: shrink(image, side),
        lambda side: functools.partial(shrink, side=side),
        Shrink,
    ],
    ids=["code", "closure", "partial", "attribute"],
)
def test_an_edited_preprocess_gets_its_own_results_and_the_same_one_gets_hits(index, cache, make):
    for side, hits in [(8, 0), (16, 0), (8, 4)]:
        with S3ImageDataset(index, preprocess=make(side), preprocess_key="small", cache=cache) as dataset:
            assert sides(dataset) == {side} and dataset.stats().disk_hits == hits


def test_an_edited_decoder_gets_its_own_results(index, cache):
    for decoder, expected in [(lambda data: data[:2], b"\xff\xd8"), (lambda data: data[-2:], b"\xff\xd9")]:
        with S3ImageDataset(index, decoder=decoder, preprocess_key="ends", cache=cache) as dataset:
            assert dataset[0][0] == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_after_the_dataset_was_made_is_followed_and_spoils_no_entry(
    index, cache, workers, monkeypatch
):
    options = {"preprocess": shrink_to_global, "preprocess_key": "small", "cache": cache}
    with S3ImageDataset(index, **options) as dataset, monkeypatch.context() as patch:
        assert sides(dataset, workers) == {8}
        patch.setitem(globals(), "SIDE", 16)
        assert sides(dataset, workers) == {16}
    with S3ImageDataset(index, **options) as dataset:
        assert sides(dataset, workers) == {8}


def test_a_preprocess_that_counts_its_calls_still_gets_hits(index, cache):
    with S3ImageDataset(
        index, preprocess=(step := Shrink(8)), preprocess_key="small", cache=cache
    ) as dataset:
        assert [sides(dataset), sides(dataset), step.calls] == [{8}, {8}, 4]


def test_another_run_of_the_same_script_gets_hits(index, cache, tmp_path):
    index.save(tmp_path / "index.parquet")
    script = f"""
from s3stream import Cache, S3ImageDataset
def tiny(image):
    return image.resize((4, 4)) if image.mode in {{"RGB", "L", "P"}} else None
options = dict(preprocess=tiny, preprocess_key="tiny", cache=Cache(disk="50MB", dir={str(cache.dir)!r}))
print(S3ImageDataset({str(tmp_path / "index.parquet")!r}, **options).warm(workers=0).already_there)
"""
    assert [python(script), python("\n\n" + script, fresh=True)] == ["0\n", "4\n"]


@pytest.mark.parametrize(
    "definition",
    [
        "from project import tiny",
        "import project; tiny = project.Tiny()",
        "import project; tiny = lambda image: project.tiny(image)",
        "def tiny(image):\n    from project import tiny\n    return tiny(image)",
    ],
    ids=["function", "instance", "called", "imported late"],
)
@pytest.mark.parametrize("folder", ["site-packages", "checkout"])
def test_an_edited_package_gives_new_results(index, cache, tmp_path, definition, folder):
    index.save(tmp_path / "index.parquet")
    package = b"""
from .config import SIDE
def tiny(image):
    return image.resize((SIDE, SIDE))
class Tiny:
    def __call__(self, image):
        return tiny(image)
"""
    script = f"""
import sys
from s3stream import Cache, S3ImageDataset
sys.path.append(sys.argv[1])
{definition}
options = dict(preprocess=tiny, preprocess_key="tiny", cache=Cache(disk="50MB", dir={str(cache.dir)!r}))
with S3ImageDataset({str(tmp_path / "index.parquet")!r}, **options) as dataset:
    print(dataset[0][0].width, dataset.stats().disk_hits)
"""

    def width_and_hits(environment, side):
        files = {"project/__init__.py": package, "project/config.py": b"SIDE = %d" % side}
        return python(script, write(tmp_path / environment / folder, files)).split()

    runs = [width_and_hits("first", 4), width_and_hits("same", 4), width_and_hits("edited", 6)]
    assert runs == [["4", "0"], ["4", "1"], ["6", "0"]]


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_random_preprocess_is_refused_every_time(index, cache, draw):
    with S3ImageDataset(index, preprocess=lambda _: draw(), preprocess_key="a", cache=cache) as dataset:
        for _ in range(2):
            with pytest.raises(UsageError, match="random numbers"):
                dataset[0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("options", [{"short_side": 24}, {"preprocess": np.array, "preprocess_key": "array"}])
def test_a_strict_job_never_gets_the_pixels_of_a_cut_file(tmp_path, cache, monkeypatch, kind, options):
    whole = encode(picture(size=(128, 128)), kind)
    index = build_index(
        write(tmp_path / "images", {"c/cut.jpg": whole[: len(whole) // 2], "c/whole.jpg": whole})
    )

    def read(row, is_lenient):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
        with S3ImageDataset(index, cache=cache, **options) as dataset:
            dataset[row]
            return dataset.stats().disk_hits

    assert [read(0, True), read(0, True)] == [0, 1]
    with pytest.raises(DecodeError):
        read(0, False)
    assert [read(1, False), read(1, True)] == [0, 1]  # A strict job's entries suit a lenient one.


def test_a_strict_job_never_gets_the_pixels_of_an_image_over_its_limit(index, cache, monkeypatch):
    with S3ImageDataset(index, short_side=8, cache=cache) as dataset:
        dataset.warm()
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        with pytest.raises(DecodeError, match="pixels"):
            dataset[0]


def test_the_gpu_tier_keeps_the_pixels_of_two_decoders_apart(tmp_path):
    pytest.importorskip("torchcodec")
    files = {f"c/{n}.jpg": encode(picture(n, (200, 200))) for n in range(3)}
    index = build_index(write(tmp_path / "images", files))

    def loader_of(dataset, decode):
        return DataLoader(dataset, 3, num_workers=0, device="cpu", decode=decode)

    def dataset():
        return S3ImageDataset(index, CenterCrop(32), short_side=40, cache=Cache(gpu="1MB"))

    alone = {decode: next(iter(loader_of(dataset(), decode)))[0] for decode in ("cpu", "device")}
    assert not torch.equal(*alone.values())
    shared = dataset()
    loaders = {decode: loader_of(shared, decode) for decode in alone}
    for decode, loader in [*loaders.items()] * 2:
        assert [torch.equal(images, alone[decode]) for images, _ in loader] == [True]
    assert shared.stats().gpu_hits == 6


def test_the_gpu_tier_drops_a_cut_file_when_the_job_turns_strict(tmp_path, monkeypatch):
    whole = encode(picture(size=(128, 128)))
    index = build_index(write(tmp_path / "images", {"c/cut.jpg": whole[: len(whole) // 2]}))
    dataset = S3ImageDataset(index, CenterCrop(8), short_side=16, cache=Cache(gpu="1MB"))
    loader = DataLoader(dataset, num_workers=0, device="cpu")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert len(list(loader)) == 1
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with pytest.raises(DecodeError):
        list(loader)
