"""Albumentations' pipelines need no adapter, and no two workers share their draws."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from s3stream import DataLoader, Records, S3ImageDataset, UsageError, build_index
from tests.support.data import encode, mentions, picture, write

A = pytest.importorskip("albumentations")
ToTensorV2 = pytest.importorskip("albumentations.pytorch").ToTensorV2
BOXES = "0 0.25 0.25 0.25 0.25\n1 0.875 0.75 0.125 0.25"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """The images are bright just where their masks and boxes are."""
    classes = np.zeros((48, 64), np.uint8)
    classes[6:18, 8:24], classes[30:42, 52:60] = 20, 10
    files = {}
    for n in range(8):
        files[f"images/{n}.png"] = encode(Image.fromarray(classes * 12).convert("RGB"), "PNG")
        files[f"mask/{n}.png"] = encode(Image.fromarray(classes), "PNG")
        np.save(array := io.BytesIO(), classes)
        files[f"array/{n}.npy"] = array.getvalue()
        files[f"boxes/{n}.txt"] = BOXES.encode()
    root = write(tmp_path_factory.mktemp("shapes"), files)
    return build_index(
        root / "images",
        pair={"mask": "../mask/{stem}.png", "array": "../array/{stem}.npy"},
        boxes="../boxes/{stem}.txt",
    )


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return build_index(
        write(tmp_path_factory.mktemp("copies"), {f"a/{n}.png": encode(picture(), "PNG") for n in range(8)})
    )


def crops(loader):
    return [image.numpy().tobytes() for images, _ in loader for image in images]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("seed", [None, 137])
def test_our_loader_gives_each_sample_its_own_draw_at_any_number_of_workers(copies, is_wrapped, seed):
    pipeline = A.Compose([A.RandomCrop(8, 8), A.RandomBrightnessContrast(p=1), ToTensorV2()])
    if seed is not None:
        pytest.importorskip("albumentations", minversion="1.4.21")
        pipeline.set_random_seed(seed)
    transform = (lambda image: pipeline(image=np.array(image))["image"]) if is_wrapped else pipeline
    with S3ImageDataset(copies, transform) as dataset:
        runs = [crops(DataLoader(dataset, 2, seed=1, num_workers=workers)) for workers in (2, 0)]
    assert runs[0] == runs[1] and len(set(runs[0])) == 8


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_torchs_workers_do_not_share_their_draws(copies, is_wrapped):
    pipeline = A.Compose([A.RandomCrop(8, 8), A.RandomBrightnessContrast(p=1), ToTensorV2()])
    transform = (lambda image: pipeline(image=np.array(image))["image"]) if is_wrapped else pipeline
    loader = torch.utils.data.DataLoader(S3ImageDataset(copies, transform), 2, num_workers=2)
    assert len({*crops(loader), *crops(loader)}) == 16


def test_a_mask_stays_on_its_image(index):
    pipeline = A.Compose([A.RandomCrop(40, 40), A.HorizontalFlip(), ToTensorV2()])
    with S3ImageDataset(index, target=["mask", "key"], transforms=pipeline) as dataset:
        images, (masks, keys) = next(iter(DataLoader(dataset, 8, seed=0, num_workers=0)))
    assert torch.equal(images[:, 0], masks * 12) and len(masks.unique(dim=0)) > 4 and keys[0] == "0.png"


@pytest.mark.parametrize("layout", ["pascal_voc", "coco", "yolo", "albumentations"])
@pytest.mark.parametrize("fields", [None, ["class_labels"]])
def test_boxes_stay_on_their_image_and_a_dropped_box_takes_its_label(index, layout, fields):
    steps = [A.HorizontalFlip(p=1), A.Crop(0, 24, 32, 48), ToTensorV2()]
    pipeline = A.Compose(steps, bbox_params=A.BboxParams(layout, label_fields=fields))
    with S3ImageDataset(index, target="objects", transforms=pipeline) as dataset:
        image, objects = dataset[0]
    assert objects["boxes"].round().tolist() == [[4, 6, 12, 18]] and objects["labels"].tolist() == [1]
    assert objects["boxes"].canvas_size == (24, 32) and image[0, 6:18, 4:12].eq(120).all()


def test_a_pipeline_that_would_leave_the_target_behind_is_refused(index):
    with pytest.raises(UsageError, match=mentions("HorizontalFlip", "`transforms`")):
        S3ImageDataset(index, A.Compose([A.OneOf([A.HorizontalFlip()])]), target="mask")
    with pytest.raises(UsageError, match=mentions("masks or boxes", "`transforms`")):
        S3ImageDataset(index, A.Compose([A.HorizontalFlip()]), target="array")[0]
    with pytest.raises(UsageError, match="bbox_params"):
        S3ImageDataset(index, target="objects", transforms=A.Compose([A.HorizontalFlip()]))[0]


def test_a_sliver_that_rounds_to_nothing_is_dropped(index):
    pytest.importorskip("albumentations", minversion="2")

    def squeeze(boxes, **_):
        boxes[0, 2] = right
        boxes[0, 0] = np.nextafter(right, np.float32(0))
        return boxes

    counts = set()
    pipeline = A.Compose(
        [A.Resize(48, 96), A.Lambda(bboxes=squeeze)], bbox_params=A.BboxParams("albumentations")
    )
    with S3ImageDataset(index, target="objects", transforms=pipeline) as dataset:
        for right in np.linspace(0.7, 0.99, 30, dtype=np.float32):  # noqa: B007
            objects = dataset[0][1]
            assert (objects["boxes"][:, 2:] > objects["boxes"][:, :2]).all()
            counts.add(len(objects["labels"]))
    assert counts == {1, 2}


def test_the_frames_of_a_clip_share_one_draw(copies):
    pipeline = A.Compose([A.RandomCrop(8, 8), ToTensorV2()])
    with S3ImageDataset(copies, pipeline) as images:
        clips = Records(images, [{"images": ["a/0.png", "a/1.png", "a/2.png"]}] * 4, stack=True)
        frames = torch.stack([clips[number]["images"] for number in range(4)])
    assert (frames == frames[:, :1]).all() and len(frames.unique(dim=0)) > 1
