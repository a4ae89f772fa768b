"""Tests of keypoints, from the annotation files to the preview."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from s3stream import (
    BadIndexError,
    DataLoader,
    Index,
    S3ImageDataset,
    S3StreamWarning,
    UsageError,
    build_index,
)
from tests.support.data import encode, mentions, write
from tests.support.detection import coco_dataset
from tests.support.markers import HAS_KEYPOINTS, needs_keypoints

DOTS = [(30, 12), (80, 44), (12, 50)]
"""The x and y of a red, a green and a blue dot."""


def index_coco(folder, files, document):
    write(folder / "images", files)
    (folder / "coco.json").write_text(json.dumps(document))
    return build_index(folder / "images", boxes=folder / "coco.json")


def dotted_image(orientation=1):
    pixels = np.zeros((64, 96, 3), np.uint8)
    for channel, (x, y) in enumerate(DOTS):
        pixels[y - 3 : y + 4, x - 3 : x + 4, channel] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(Image.fromarray(pixels), "PNG", exif=exif)


def dotted_index(folder, orientation=1, **fields):
    points = [number for x, y in DOTS for number in (x, y, 2)] + [0, 0, 0]
    annotation = {"image_id": 1, "category_id": 1, "keypoints": points, **fields}
    document = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [annotation]}
    return index_coco(folder, {"a.png": dotted_image(orientation)}, document)


def dots_in(image):
    """Return the centre of each channel's dot."""
    planes = v2.functional.to_image(image).double().numpy()
    rows, columns = np.indices(planes.shape[1:])
    return np.array([[np.average(axis, weights=plane) for axis in (columns, rows)] for plane in planes])


@pytest.mark.filterwarnings("ignore:The table has no class list")
def test_keypoints_equal_those_of_pycocotools(tmp_path):
    files, document = coco_dataset()
    rng = np.random.default_rng(1)
    for annotation in document["annotations"]:
        points = np.column_stack([rng.integers(0, 96, (17, 2)) / 2, rng.integers(0, 3, 17)])
        annotation["keypoints"] = points.ravel().tolist()
    index_coco(tmp_path, files, document).save(tmp_path / "index.parquet")
    edited = Index.from_table(Index.open(tmp_path / "index.parquet").table.to_pandas()[::-1])
    coco = COCO(tmp_path / "coco.json")
    for index in (tmp_path / "index.parquet", edited):
        [(images, targets)] = DataLoader(S3ImageDataset(index, target="objects"), 6, num_workers=0)
        assert sorted(len(target["keypoints"]) for target in targets) == [0, 1, 1, 2, 2, 4]
        for image, target in zip(images, targets, strict=True):
            own = coco.loadAnns(coco.getAnnIds(target["image_id"]))
            expected = np.array([annotation["keypoints"] for annotation in own]).reshape(-1, 17, 3)
            if HAS_KEYPOINTS:
                assert isinstance(target["keypoints"], tv_tensors.KeyPoints)
                assert target["keypoints"].canvas_size == image.size[::-1]
            assert np.array_equal(target["keypoints"], expected[..., :2])
            assert np.array_equal(target["visibility"], expected[..., 2])


def test_objects_with_fewer_points_get_hidden_ones_and_points_can_make_the_box(tmp_path):
    files, document = coco_dataset(2)
    first, second, _ = sorted(document["annotations"], key=lambda each: each["id"])
    first["keypoints"] = [1, 2, 1]
    second.update(keypoints=[3, 4, 2, 9, 6, 2, 0, 0, 0], bbox=None, segmentation=None)
    dataset = S3ImageDataset(index_coco(tmp_path, files, document), target="objects")
    found = {
        tuple(seen.tolist()): box
        for _, t in dataset
        for seen, box in zip(t["visibility"], t["boxes"], strict=True)
    }
    assert set(found) == {(1, 0, 0), (2, 2, 0), (0, 0, 0)} and found[2, 2, 0].tolist() == [3, 4, 9, 6]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("short_side", [None, 32])
def test_keypoints_follow_rotation_and_short_side(tmp_path, orientation, short_side):
    index = dotted_index(tmp_path, orientation)
    image, target = S3ImageDataset(index, target="objects", exif_transpose=True, short_side=short_side)[0]
    assert np.abs(dots_in(image) - target["keypoints"][0, :3].numpy()).max() < (0.5 if short_side else 1e-6)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomHorizontalFlip(1), v2.Resize((128, 120))],
        [v2.RandomResizedCrop(80, scale=(0.97, 1), ratio=(1.45, 1.55)), v2.RandomVerticalFlip(1)],
        [v2.Pad(20), v2.RandomRotation((25, 35), v2.InterpolationMode.BILINEAR)],
    ],
)
@needs_keypoints
def test_keypoints_follow_v2_transforms(tmp_path, steps):
    transforms = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    dataset = S3ImageDataset(dotted_index(tmp_path), target="objects", transforms=transforms)
    [(images, [target])] = DataLoader(dataset, num_workers=0)
    assert np.abs(dots_in(images[0]) - target["keypoints"][0, :3].numpy()).max() < 1.5
    assert target["visibility"].tolist() == [[2, 2, 2, 0]]


@pytest.mark.parametrize("last", [v2.Identity(), v2.Pad(40), v2.ToPureTensor()])
@pytest.mark.parametrize("first", [[], [v2.ToImage()], [v2.Lambda(lambda each: each)]])
@needs_keypoints
def test_a_point_that_is_cropped_away_is_hidden(tmp_path, first, last):
    transforms = v2.Compose([*first, v2.CenterCrop((60, 50)), last])
    dataset = S3ImageDataset(dotted_index(tmp_path), target="objects", transforms=transforms)
    [(_, [target])] = DataLoader(dataset, num_workers=0)
    assert target["visibility"].tolist() == dataset[0][1]["visibility"].tolist() == [[2, 0, 0, 0]]


def index_of_three_objects(folder):
    annotations = [
        {
            "image_id": 1,
            "category_id": x,
            "bbox": [x, 30, 4, 4],
            "keypoints": [x, 31, visibility],
            "segmentation": [[x, 30, x + 4, 30, x + 4, 34, x, 34]],
        }
        for x, visibility in ((2, 2), (40, 1), (50, 2))
    ]
    document = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}
    return index_coco(folder, {"a.png": dotted_image()}, document)


@pytest.mark.parametrize("names", [["labels"], ["keypoints"], ["labels", "keypoints", "visibility"]])
@pytest.mark.parametrize(("side", "xs", "visibility"), [(64, [24, 34], [1, 2]), (2, [], [])])
@needs_keypoints
def test_a_removed_box_takes_its_keypoints_along(tmp_path, names, side, xs, visibility):
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda sample: [sample[1][name] for name in names])
    transforms = v2.Compose([v2.CenterCrop(side), sanitize])
    _, target = S3ImageDataset(index_of_three_objects(tmp_path), target="objects", transforms=transforms)[0]
    assert target["boxes"][:, 0].tolist() == target["keypoints"][:, 0, 0].tolist() == xs
    assert target["visibility"][:, 0].tolist() == visibility


@pytest.mark.parametrize("labels_getter", [None, "default"])
@needs_keypoints
def test_removed_keypoints_take_their_objects_along(tmp_path, labels_getter):
    transforms = v2.Compose([v2.CenterCrop(64), v2.SanitizeKeyPoints(labels_getter), v2.Pad(5)])
    index = index_of_three_objects(tmp_path)
    _, target = S3ImageDataset(index, target="objects", masks=True, transforms=transforms)[0]
    assert target["boxes"][:, 0].tolist() == target["keypoints"][:, 0, 0].tolist() == [29, 39]
    assert masks_to_boxes(target["masks"])[:, 0].tolist() == [29, 39]
    assert target["labels"].tolist() == [40, 50]
    assert target["visibility"].tolist() == [[1], [2]]


@pytest.mark.skipif(HAS_KEYPOINTS, reason="`make test-oldest` has a torchvision that cannot move keypoints")
@pytest.mark.parametrize("step", [v2.RandomHorizontalFlip(1), v2.RandomResizedCrop(8), v2.Resize(8)])
def test_keypoints_are_not_left_behind_by_an_older_torchvision(tmp_path, step):
    with pytest.warns(S3StreamWarning, match="0.23"):
        dataset = S3ImageDataset(dotted_index(tmp_path), target="objects", transforms=v2.Compose([step]))
    with pytest.raises(UsageError, match=type(step).__name__):
        dataset[0]


@needs_keypoints
def test_boxes_that_the_user_removes_without_their_keypoints_are_noticed(tmp_path):
    def first_box(image, target):
        return image, target | {"boxes": target["boxes"][:1]}

    dataset = S3ImageDataset(index_of_three_objects(tmp_path), target="objects", transforms=first_box)
    with pytest.warns(S3StreamWarning, match=mentions("boxes", "keypoints")):
        dataset[0]


def test_preview_draws_the_marked_points(tmp_path):
    box = {"bbox": [40, 20, 9, 9]}
    sheets = [
        np.asarray(S3ImageDataset(dotted_index(tmp_path, **box, **fields), target="objects").preview())
        for fields in ({}, {"keypoints": None})
    ]
    rows, columns = (sheets[0] != sheets[1]).any(axis=2).nonzero()
    changed = (
        np.column_stack([columns - 6, rows - 6 - 53]) * 96 / 320
    )  # The picture is 320 wide, and centred.
    distances = np.abs(changed[:, None] - np.array(DOTS)).max(axis=2)
    assert distances.min(axis=0).max() < 1 and distances.min(axis=1).max() < 2


def index_yolo(folder, lines, settings):
    files = {"images/a.png": dotted_image(6), "images/b.png": dotted_image(), "labels/a.txt": lines.encode()}
    write(folder, files | ({"data.yaml": f"names: [a]\n{settings}".encode()} if settings else {}))
    return build_index(folder / "images", boxes="../labels/{stem}.txt")


@pytest.mark.parametrize(("size", "settings"), [(3, "kpt_shape: [4, 3]"), (3, ""), (2, "kpt_shape: [4, 2]")])
def test_yolo_keypoints_are_fractions_of_the_upright_image(tmp_path, size, settings):
    upright = ImageOps.exif_transpose(Image.open(write(tmp_path, {"a.png": dotted_image(6)}) / "a.png"))
    points = np.column_stack([dots_in(upright) / upright.size, [2, 2, 2]])[:, :size]
    line = " ".join(map(str, [0, 0.5, 0.5, 1, 1, *points.ravel(), *[0] * size]))
    index = index_yolo(tmp_path, line, settings)
    for exif_transpose in (False, True):
        (image, target), (_, empty) = S3ImageDataset(index, target="objects", exif_transpose=exif_transpose)
        assert np.abs(dots_in(image) - target["keypoints"][0, :3].numpy()).max() < 1e-3
        assert target["visibility"].tolist() == [[2, 2, 2, 0]] and empty["keypoints"].shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("points", "shape", "words"),
    [
        ("0.5 0.5 2 0.1", "[1, 3]", ["Line 1", "a.txt", "3 numbers"]),
        ("40 30 2", "[1, 3]", ["Line 1", "fractions"]),
        ("0.5 nan 2", "[1, 3]", ["Line 1"]),
        ("0.5 0.5 2", "17", ["data.yaml", "kpt_shape"]),
    ],
)
def test_malformed_yolo_keypoints_are_refused(tmp_path, points, shape, words):
    with pytest.raises(BadIndexError, match=mentions(*words)):
        index_yolo(tmp_path, f"0 0.5 0.5 1 1 {points}", f"kpt_shape: {shape}")


def test_malformed_keypoints_in_coco_or_an_index_are_refused(tmp_path):
    frame = dotted_index(tmp_path).table.to_pandas()
    frame["object_keypoints"] = [[[1.0, 2.0]]]
    with pytest.raises(BadIndexError, match=mentions("object_keypoints", "visibility")):
        Index.from_table(frame)
    with pytest.raises(BadIndexError, match=mentions("annotation number 1", "visibility")):
        dotted_index(tmp_path, keypoints=[1, 2])
