"""A `v2` pipeline in `transforms` takes the fast path, and moves masks and boxes just as it would have."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, Index, S3ImageDataset, UsageError, build_index
from s3stream.loading.tensors import map_tensors
from tests.images.with_pillow import ROUNDING
from tests.support.data import encode, mentions, picture, write
from tests.support.detection import coco_files
from tests.support.markers import HAS_TORCHCODEC, needs_gpu
from tests.transforms.recipes.test_same_batches import MEAN, STD, assert_same, batches, called_steps, outcome

TYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
END = [v2.ToImage(), v2.ToDtype(TYPES, scale=True), v2.Normalize(MEAN, STD)]
FRONTS = {
    "classic": [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()],
    "on tensors": [v2.ToImage(), v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()],
    "padded": [v2.RandomResize(20, 50), v2.RandomCrop(32, pad_if_needed=True), v2.RandomVerticalFlip()],
    "colours": [v2.RandomHorizontalFlip(), v2.Resize(30), v2.CenterCrop(24), v2.ColorJitter(0.4)],
    "exact": [
        v2.RandomVerticalFlip(),
        v2.RandomResizedCrop(50, interpolation=v2.InterpolationMode.NEAREST_EXACT),
    ],
    "any size": [v2.RandomShortestSize([20, 30]), v2.RandomHorizontalFlip()],
}


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    files = {}
    for n in range(6):
        size = 60 + 7 * n, 80 - 6 * n
        files[f"images/{n}.jpg"] = encode(picture(n, size))
        files[f"mask/{n}.png"] = encode(Image.fromarray(np.asarray(picture(n, size, "L")) // 64 * 5), "PNG")
        files[f"photo/{n}.png"] = encode(picture(n + 1, size), "PNG")
    root = write(tmp_path_factory.mktemp("masks"), files)
    return build_index(root / "images", pair={name: f"../{name}/{{stem}}.png" for name in ("mask", "photo")})


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("boxes"), coco_files())
    return build_index(root / "images", boxes=root / "instances.json")


def slow(pipeline):
    """Return a pipeline that does the same, but whose first step hides the others from us."""
    return v2.Compose([v2.Identity(), *pipeline.transforms])


def assert_same_as_slow(index, pipeline, **options):
    with (
        S3ImageDataset(index, transforms=pipeline, **options) as ours,
        S3ImageDataset(index, transforms=slow(pipeline), **options) as theirs,
    ):
        for row in range(len(ours)):
            assert_same(outcome(ours, row, row), outcome(theirs, row, row))
        expected = batches(theirs)
        assert len(expected) == 2
        for device in (None, "cpu"):
            assert_same(batches(ours, device=device), expected)
        assert "fast: one crop" in DataLoader(ours, 2).explain()
        assert "fast" not in DataLoader(theirs, 2).explain().replace("the fast path", "")


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.parametrize("target", ["mask", ["mask", "key", "photo"]], ids=["mask", "several"])
def test_masks_are_those_of_the_real_steps(masks, name, target):
    assert_same_as_slow(masks, v2.Compose(FRONTS[name] + END), target=target)


def test_cached_masks_in_dict_samples_are_those_of_the_real_steps(masks, tmp_path):
    options = {
        "sample": {"x": "image", "y": "mask"},
        "short_side": 40,
        "cache": Cache(disk="9MB", dir=tmp_path),
    }
    assert_same_as_slow(masks, v2.Compose(FRONTS["classic"] + END), **options)


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.parametrize("last", [[], [v2.SanitizeBoundingBoxes()]], ids=["", "sanitized"])
def test_boxes_are_those_of_the_real_steps(boxes, name, last):
    assert_same_as_slow(boxes, v2.Compose(FRONTS[name] + last + END), target="objects", masks=True)


def test_no_step_of_the_usual_segmentation_recipe_runs_as_it_is(masks):
    with S3ImageDataset(masks, target="mask", transforms=v2.Compose(FRONTS["classic"] + END)) as dataset:
        dataset[0]
        with called_steps() as names:
            dataset[0]
    assert names == []


ON_DEVICE = [{"crop": "device"}, *[{"decode": "device"}] * HAS_TORCHCODEC]


@pytest.mark.parametrize("options", ON_DEVICE, ids=str)
@pytest.mark.parametrize("name", ["classic", "on tensors", "padded"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_on_the_device_masks_and_boxes_stay_exact(masks, boxes, name, options, device):
    is_nvjpeg = device == "cuda" and "decode" in options  # It smooths colour less.
    for index, target, last in ((masks, "mask", []), (boxes, "objects", [v2.SanitizeBoundingBoxes()])):
        with S3ImageDataset(
            index, target=target, transforms=v2.Compose(FRONTS[name] + last + END)
        ) as dataset:
            moved = map_tensors(lambda tensor: tensor.to("cpu"), batches(dataset, device=device, **options))
            pairs = list(zip(moved, batches(dataset), strict=True))
        for (images, targets), (expected_images, expected) in pairs:
            assert_same(targets, expected)
            assert (images - expected_images).abs().mean() < (0.1 if is_nvjpeg else 0.02)


def test_the_gpu_tier_keeps_masks_on_their_images(masks):
    pipeline, options = v2.Compose(FRONTS["classic"] + END), {"target": "mask", "short_side": 40}
    with S3ImageDataset(masks, transforms=pipeline, **options) as plain:
        expected = batches(plain)
    with S3ImageDataset(masks, transforms=pipeline, cache=Cache(gpu="9MB"), **options) as dataset:
        loader = DataLoader(dataset, 4, shuffle=True, seed=3, device="cpu", num_workers=0)
        state = loader.state_dict()
        list(loader)
        loader.load_state_dict(state)
        torch.testing.assert_close(list(loader), expected, atol=1e-5 + ROUNDING / 255 / min(STD), rtol=0)
        assert dataset.stats().gpu_hits == 6


def test_a_step_that_would_leave_the_masks_behind_on_the_device_is_named(masks):
    pipeline = v2.Compose([*FRONTS["classic"], v2.RandomRotation(30), *END])
    with pytest.raises(UsageError, match=mentions("RandomRotation", "masks")):
        DataLoader(S3ImageDataset(masks, target="mask", transforms=pipeline), 2, device="cpu", crop="device")


def test_colours_on_the_device_refuse_a_second_photo(masks):
    with S3ImageDataset(masks, target="photo", transforms=v2.Compose(FRONTS["colours"] + END)) as dataset:
        with pytest.raises(UsageError, match="photo"):
            next(iter(DataLoader(dataset, 2, device="cpu", crop="device", num_workers=0)))


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [
        (None, ["v2.Compose"]),
        (v2.Compose([v2.RandomIoUCrop(), *END]), ["begins with RandomIoUCrop"]),
        (v2.Compose([v2.Resize((8, 8)), v2.Lambda(abs)]), ["has Lambda"]),
    ],
)
def test_what_keeps_boxes_off_the_device_is_named(boxes, pipeline, words):
    with pytest.raises(UsageError, match=mentions(*words)):
        DataLoader(
            S3ImageDataset(boxes, target="objects", transforms=pipeline), 2, device="cpu", crop="device"
        )


@pytest.mark.parametrize("speed", [slow, lambda pipeline: pipeline], ids=["slow", "fast"])
def test_a_crop_does_not_leave_a_column_of_boxes_behind(masks, speed):
    index = Index.from_table(masks.table.append_column("boxes", pa.array([[1.0, 2, 8, 9]] * len(masks))))
    sample = {"image": "image", "mask": "mask", "boxes": "boxes"}
    dataset = S3ImageDataset(index, sample=sample, transforms=speed(v2.Compose(FRONTS["classic"] + END)))
    with pytest.raises(UsageError, match=mentions("RandomResizedCrop", "boxes")):
        dataset[0]
