"""Tests of the target "objects": boxes, labels and masks, as torchvision gives them."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision import datasets, tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from s3stream import (
    Cache,
    DataLoader,
    DecodeError,
    Index,
    S3ImageDataset,
    S3StreamWarning,
    UsageError,
    build_index,
)
from s3stream.transforms import BucketCrop, CenterCrop, MultiCrop
from tests.support.data import encode, mentions, python, write
from tests.support.detection import coco_dataset, coco_files, voc_files, yolo_files
from tests.support.loading import first_attempts


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("coco"), coco_files())
    return root, build_index(root / "images", root / "index.parquet", boxes=root / "instances.json")


def reference_coco(root, transforms=None):
    dataset = datasets.CocoDetection(root / "images", root / "instances.json", transforms=transforms)
    keys = ["boxes", "labels", "masks", "image_id", "iscrowd", "area"]
    return datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=keys)


def assert_same_objects(ours, theirs):
    for name, expected in theirs.items():
        if isinstance(expected, torch.Tensor):
            assert type(ours[name]) is type(expected) and torch.equal(ours[name], expected), name
        else:
            assert np.allclose(ours[name], expected), name
    if "boxes" in theirs:
        assert vars(ours["boxes"]) == vars(theirs["boxes"])


def test_coco_equals_torchvision(coco):
    ours, theirs = S3ImageDataset(coco[1], target="objects", masks=True), reference_coco(coco[0])
    assert len(ours) == len(theirs) == 6
    for row in range(6):
        assert ours[row][0].tobytes() == theirs[row][0].tobytes()
        assert_same_objects(ours[row][1], theirs[row][1])
    empty = ours[3][1]
    assert (empty["boxes"].shape, empty["masks"].shape, empty["labels"].dtype) == (
        (0, 4),
        (0, 48, 70),
        torch.long,
    )


def test_the_transforms_of_torchvision_give_the_same_result(coco):
    transforms = v2.Compose([v2.ToImage(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(1), v2.Resize(40)])
    ours = S3ImageDataset(coco[1], target="objects", masks=True, transforms=transforms)
    samples = []
    for dataset in (ours, reference_coco(coco[0], transforms)):
        torch.manual_seed(0)
        samples.append(dataset[2])
    assert torch.equal(samples[0][0], samples[1][0])
    assert_same_objects(samples[0][1], samples[1][1])


def every_field(sample):
    return [sample[1][name] for name in ("labels", "area", "iscrowd")]


@pytest.mark.parametrize("first", [[], [v2.Identity()]], ids=["fast", "as they are"])
@pytest.mark.parametrize("labels_getter", ["default", None, every_field])
def test_a_removed_box_takes_every_field_along(coco, first, labels_getter):
    def dataset(labels_getter):
        cleaning = [v2.SanitizeBoundingBoxes(side, labels_getter=labels_getter) for side in (1, 8)]
        transforms = v2.Compose([*first, v2.CenterCrop((48, 40)), *cleaning, v2.ToImage()])
        return S3ImageDataset(coco[1], target="objects", masks=True, transforms=transforms)

    [(_, targets)] = DataLoader(dataset(labels_getter), 6, num_workers=0)
    for target, (_, expected) in zip(targets, dataset(every_field), strict=True):
        assert_same_objects(target, expected)
    assert 0 < sum(len(target["boxes"]) for target in targets) < 10


def test_a_removed_box_takes_its_difficulty_along(tmp_path):
    index = build_index(write(tmp_path, voc_files()) / "JPEGImages", boxes="Annotations/{stem}.xml")
    _, target = S3ImageDataset(index, target="objects", transforms=v2.SanitizeBoundingBoxes(40))[0]
    assert (target["boxes"].tolist(), target["difficult"].tolist()) == ([[5, 6, 64, 48]], [1])


def test_voc_equals_torchvision(tmp_path):
    root = write(tmp_path / "VOCdevkit/VOC2012", voc_files())
    index = build_index(root / "JPEGImages", boxes="Annotations/{stem}.xml")
    ours = S3ImageDataset(index, target="objects")
    theirs = datasets.wrap_dataset_for_transforms_v2(datasets.VOCDetection(tmp_path))
    for row in range(2):
        assert ours[row][1].keys() - {"difficult"} == theirs[row][1].keys()
        assert_same_objects(ours[row][1], theirs[row][1])


def test_yolo_gives_pixels_and_draws_its_polygons(tmp_path):
    index = build_index(write(tmp_path, yolo_files()), boxes="labels/train/{stem}.txt")
    assert S3ImageDataset(index, target="objects")[0][1]["boxes"].tolist() == [
        [16, 18, 48, 30],
        [12, 0, 20, 24],
    ]
    with pytest.warns(S3StreamWarning, match=mentions("2 objects", "a.jpg")):
        dataset = S3ImageDataset(index, target="objects", masks=True, short_side=24)
    expected = torch.zeros(1, 24, 32, dtype=torch.uint8)
    expected[:, 6:12, 8:24] = 1
    assert dataset[1][1]["boxes"].tolist() == [[8, 6, 24, 12]]
    assert torch.equal(dataset[1][1]["masks"], expected)
    with pytest.raises(DecodeError, match=mentions("a.jpg", "no segmentation")):
        dataset[0]


def white_box(image):
    return masks_to_boxes(torch.tensor(np.asarray(image.convert("L")) > 128)[None]) + torch.tensor(
        [0, 0, 1, 1]
    )


def turned_photos(format, annotated_upright, extension):
    """Return a photo of a white box in each EXIF orientation, with annotations of that box."""
    stored = Image.new("RGB", (96, 64))
    stored.paste("white", (8, 16, 40, 32))
    files, document = {}, {"images": [], "annotations": []}
    for orientation in range(1, 9):
        stored.getexif()[ExifTags.Base.Orientation] = orientation
        name = f"{orientation}.{extension}"
        files[name] = encode(stored, Image.registered_extensions()[f".{extension}"], exif=stored.getexif())
        seen = ImageOps.exif_transpose(stored) if annotated_upright else stored
        (left, top, right, bottom), (width, height) = white_box(seen)[0].tolist(), seen.size
        polygon = [left, top, right, top, right, bottom, left, bottom]
        if format == "yolo":
            fractions = np.divide(polygon, [width, height] * 4)
            files[f"{orientation}.txt"] = " ".join(map(str, [0, *fractions])).encode()
        box = [left, top, right - left, bottom - top]
        document["images"].append({"id": orientation, "file_name": name, "width": width, "height": height})
        document["annotations"].append(
            {"image_id": orientation, "category_id": 1, "bbox": box, "segmentation": [polygon]}
        )
    return files | {"coco.json": json.dumps(document).encode()}


@pytest.mark.parametrize("exif_transpose", [False, True])
@pytest.mark.parametrize(
    ("format", "annotated_upright", "extension", "options"),
    [
        ("coco", False, "jpg", {}),
        ("coco", False, "jpg", {"short_side": 32}),
        ("coco", False, "png", {"short_side": 16, "mode": "L"}),
        ("coco", True, "jpg", {"short_side": 32, "boxes_upright": True}),
        ("yolo", True, "jpg", {"short_side": 32}),
        ("yolo", True, "tif", {"short_side": 32}),
        ("yolo", False, "webp", {"boxes_upright": False}),
    ],
)
def test_objects_follow_the_pixels_also_from_the_cache(
    s3, tmp_path, format, annotated_upright, extension, options, exif_transpose
):
    s3.put(turned_photos(format, annotated_upright, extension))
    index = build_index(
        "s3://data/train/", boxes="{stem}.txt" if format == "yolo" else "s3://data/train/coco.json"
    )
    cache = Cache(disk="10MB", dir=tmp_path, store="pixels")
    settings = {name: options[name] for name in options.keys() - {"boxes_upright"}}
    with S3ImageDataset(
        index, target=None, cache=cache, exif_transpose=exif_transpose, **settings
    ) as without_boxes:
        without_boxes.__getitems__(range(8))  # These entries do not say how the images were turned.
    for gets in (8, 0):
        with S3ImageDataset(
            index, target="objects", masks=True, cache=cache, exif_transpose=exif_transpose, **options
        ) as dataset:
            for image, objects in dataset.__getitems__(range(8)):
                expected = white_box(image)
                assert objects["boxes"].canvas_size == image.size[::-1]
                assert torch.allclose(objects["boxes"], expected, atol=1e-3)
                assert np.array_equal(objects["masks"][0], np.asarray(image.convert("L")) > 128)
                assert format == "yolo" or objects["area"] == objects["masks"].sum()
            assert first_attempts(dataset) == gets


def test_the_stated_size_shows_that_a_photo_was_annotated_upright(tmp_path):
    write(tmp_path, turned_photos("coco", True, "jpg"))
    dataset = S3ImageDataset(build_index(tmp_path, boxes=tmp_path / "coco.json"), target="objects")
    with pytest.warns(S3StreamWarning, match=mentions("6.jpg", "boxes_upright=True")):
        image, objects = dataset[5]
    assert torch.equal(objects["boxes"], white_box(image))


def test_an_image_that_was_resized_after_annotation_is_a_bad_sample(tmp_path):
    files, document = coco_dataset(2)
    write(tmp_path, files | {"001.jpg": files["000.jpg"], "a.json": json.dumps(document).encode()})
    index = build_index(tmp_path, boxes=tmp_path / "a.json")
    with pytest.raises(DecodeError, match=mentions("001.jpg", "64x48", "67x88")):
        S3ImageDataset(index, target="objects")[0]
    unsized = Index.from_table(index.table.drop_columns(["image_width", "image_height"]))
    assert S3ImageDataset(unsized, target="objects")[0][1]["boxes"].canvas_size == (48, 64)
    with pytest.raises(DecodeError, match=mentions("mask", "001.jpg")):
        S3ImageDataset(unsized, target="objects", masks=True)[0]


def test_nothing_moves_an_image_without_its_objects_in_silence(coco):
    def dataset(**options):
        return S3ImageDataset(coco[1], target="objects", **options)

    for crop in (CenterCrop(8), MultiCrop([CenterCrop(8)])):
        with pytest.raises(UsageError, match=mentions("boxes", "v2", "transforms")):
            dataset(transform=crop)
    with pytest.raises(UsageError, match="preprocess"):
        dataset(preprocess=v2.Resize(8))[0]
    with pytest.raises(UsageError, match=mentions("decoder", "int")):
        dataset(decoder=len)[0]
    with pytest.raises(UsageError, match="RandomHorizontalFlip"):
        dataset(transform=v2.RandomHorizontalFlip())
    with pytest.raises(UsageError, match="Resizing"):
        dataset(transform=v2.Resize(8))[0]
    assert dataset(transform=v2.ToImage())[0][0].shape == (3, 88, 79)


def test_buckets_are_refused_for_boxes_beside_an_array(tmp_path):
    write(tmp_path, {"a.png": encode(Image.new("RGB", (80, 60)), "PNG"), "a.txt": b"0 0.5 0.5 0.2 0.2"})
    np.save(tmp_path / "a.npy", np.zeros(3))
    index = build_index(tmp_path, boxes="{stem}.txt", pair={"vector": "{stem}.npy"}, sizes=True)
    with pytest.raises(UsageError, match=mentions("boxes", "v2", "transforms")):
        S3ImageDataset(index, v2.Compose([BucketCrop([(8, 8)])]), target=["objects", "vector"])[0]


def test_arguments_that_do_not_fit_the_index(coco, tmp_path):
    root = write(tmp_path, voc_files())
    with pytest.raises(UsageError, match="only boxes"):
        S3ImageDataset(build_index(root, boxes="Annotations/{stem}.xml"), target="objects", masks=True)
    with pytest.raises(UsageError, match="--boxes"):
        S3ImageDataset(build_index(root, class_depth=0), target="objects")
    with pytest.raises(UsageError, match='target="objects"'):
        S3ImageDataset(coco[1], masks=True)
    with pytest.warns(S3StreamWarning, match='target="objects"'):
        S3ImageDataset(coco[1], transforms=v2.ToImage())
    S3ImageDataset(coco[1], target=None).masks = None  # The name stays free for a user's own attribute.
    with pytest.raises(UsageError, match="no effect"):
        S3ImageDataset(coco[1], target="objects").masks = True


def test_our_loader_gives_lists_and_fetches_only_images(s3):
    s3.put(coco_files())
    index = build_index("s3://data/train/images", boxes="s3://data/train/instances.json")
    dataset = S3ImageDataset(index, target="objects", masks=True, transforms=v2.ToImage())
    s3.clear_log()
    batches = list(DataLoader(dataset, 3, num_workers=1))
    assert s3.requests and all("images/" in request.key for request in s3.requests)
    for row in range(6):
        image, objects = (part[row % 3] for part in batches[row // 3])
        assert torch.equal(image, dataset[row][0])
        assert isinstance(objects["masks"], tv_tensors.Mask)
        assert_same_objects(objects, dataset[row][1])


def test_dict_samples_and_pickles(coco):
    dataset = S3ImageDataset(coco[1], sample={"pixels": "image", "labels": "objects", "key": "key"})
    sample = pickle.loads(pickled := pickle.dumps(dataset))[5]
    assert (sample["key"], sample["labels"]["image_id"]) == ("000.jpg", 1000)
    assert b"person" not in pickled


@pytest.mark.parametrize("format", ["XYXY", "CXCYWH"])
def test_preview_draws_the_boxes_where_the_transforms_leave_them(tmp_path, format):
    files = {"a.png": encode(Image.new("RGB", (80, 80)), "PNG"), "a.txt": b"3 0.25 0.625 0.25 0.25"}
    transforms = v2.Compose([v2.RandomHorizontalFlip(1), v2.ConvertBoundingBoxFormat(format)])
    index = build_index(write(tmp_path, files), boxes="{stem}.txt")
    sheet = np.asarray(S3ImageDataset(index, target="objects", transforms=transforms).preview(1))
    is_coloured = torch.tensor(np.ptp(sheet, axis=2) > 0)[None, 6:, 6:]  # The sheet has a margin.
    assert torch.allclose(masks_to_boxes(is_coloured), torch.tensor([200.0, 160, 280, 240]), atol=1)


def test_preview_shows_masks_beside_their_image(coco):
    plain = S3ImageDataset(coco[1], target=["objects", "key"]).preview()
    dataset = S3ImageDataset(coco[1], sample={"x": "image", "y": "objects"}, masks=True)
    assert plain.width > 320 and dataset.preview(1).width == 2 * 320 + 12


def test_torchvision_and_pycocotools_are_optional(coco):
    code = """
import sys
sys.modules["torchvision"] = sys.modules["torchvision.tv_tensors"] = sys.modules["pycocotools"] = None
from s3stream import S3ImageDataset, UsageError
print(type(S3ImageDataset(sys.argv[1], target="objects")[0][1]["boxes"]).__name__)
try:
    S3ImageDataset(sys.argv[1], target="objects", masks=True)
except UsageError as error:
    print(error)
"""
    assert python(code, coco[0] / "index.parquet").startswith("Tensor\nmasks=True needs pycocotools")


def test_a_dict_sample_may_call_its_objects_boxes(coco):
    dataset = S3ImageDataset(coco[1], sample={"image": "image", "boxes": "objects"})
    batch = next(iter(DataLoader(dataset, 2, num_workers=0)))
    assert [len(objects["boxes"]) for objects in batch["boxes"]] == [2, 1]


def test_forgetting_the_target_gives_a_warning(coco):
    with pytest.warns(S3StreamWarning, match='target="objects"'):
        S3ImageDataset(coco[1])


def test_compressed_runs_that_are_too_short_make_a_bad_sample(tmp_path):
    files, document = coco_dataset(1)
    document["annotations"][0]["segmentation"] = {"counts": "f037000a1", "size": [48, 64]}
    write(tmp_path, files | {"a.json": json.dumps(document).encode()})
    with pytest.raises(DecodeError, match="do not add up"):
        S3ImageDataset(build_index(tmp_path, boxes=tmp_path / "a.json"), target="objects", masks=True)[0]
