"""Tests of targets other than one label, and of paired files, from the command line to a training step."""

import io
import math
import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from s3stream import Cache, DataLoader, Index, S3ImageDataset, S3StreamError, S3StreamWarning, build_index
from s3stream.transforms import CenterCrop
from tests.support.data import SOURCE, cli_here, dataset_of, encode, mentions, numbered, picture

MASK_VALUES = [0, 7, 255]


def mask(seed, mode="L", size=(64, 48)):
    image = Image.fromarray(np.random.default_rng(seed).choice(np.array(MASK_VALUES, np.uint8), size[::-1]))
    if mode == "P":
        image.putpalette(bytes(range(256))[::-1] * 3)
    return image


def segmentation(count=6, mode="L"):
    return {
        **{f"images/{n}.jpg": encode(picture(n)) for n in range(count)},
        **{f"masks/{n}.png": encode(mask(n, mode), "PNG") for n in range(count)},
    }


@pytest.fixture
def paired(s3):
    """Return an index of six images, each paired with a mask."""
    s3.put(segmentation())
    index = build_index(SOURCE, pair={"mask": "masks/{stem}.png"})
    s3.clear_log()
    return index


@pytest.fixture
def make_index(moto, tmp_path, monkeypatch):
    """Return a function that uploads files to moto and runs `s3stream index` on them."""

    def index(files, source, *arguments):
        bucket = f"b{abs(hash(tmp_path))}"
        moto.create_bucket(Bucket=bucket)
        for key, body in files.items():
            moto.put_object(Bucket=bucket, Key=key, Body=body)
        monkeypatch.setenv("AWS_ENDPOINT_URL", moto.meta.endpoint_url)
        output = f"s3://{bucket}/index.parquet"
        arguments = [argument.replace("BUCKET", bucket) for argument in arguments]
        done = cli_here("index", f"s3://{bucket}/{source}", "-o", output, *arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return output, done.stdout

    return index


def train_one_step(dataset, model, loss):
    """Check that one optimizer step lowers the loss, and return the batch's targets."""
    with DataLoader(dataset, len(dataset), seed=0, num_workers=1) as loader:
        images, targets = next(iter(loader))
    before = loss(model(images / 255), targets)
    before.backward()
    torch.optim.SGD(model.parameters(), 0.001).step()
    assert loss(model(images / 255), targets) < before
    return targets


def classifier(classes):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, classes))


def test_a_step_on_a_kaggle_csv(make_index):
    files = {f"{part}/{n:03d}.jpg": encode(picture(n)) for n, part in enumerate(["train"] * 3 + ["test"])}
    files["labels.csv"] = b"id,breed\n002,pug\n000,collie\n001,pug\n009,pug\n"
    index, stdout = make_index(files, "", "--labels", "s3://BUCKET/labels.csv")
    assert re.search(r"1 object.*test/003.jpg", stdout) and re.search(r"1 row.*'009'.*line 5", stdout)
    dataset = S3ImageDataset(index, CenterCrop(8))
    targets = train_one_step(dataset, classifier(2), torch.nn.CrossEntropyLoss())
    assert targets.tolist() == [1, 0, 1]


def test_a_step_on_a_multi_label_csv(make_index):
    files = {f"images/{n}.png": encode(picture(n, mode="L"), "PNG") for n in range(3)}
    files["entries.csv"] = (
        b"Image Index,Finding Labels,Age\n0.png,Mass|Hernia,58\n1.png,No Finding,3\n2.png,Mass,7\n"
    )
    index, _ = make_index(files, "images", "--labels", "s3://BUCKET/entries.csv", "--label-separator", "|")
    dataset = S3ImageDataset(index, CenterCrop(8))
    targets = train_one_step(dataset, classifier(3), torch.nn.BCEWithLogitsLoss())
    assert targets.tolist() == dataset.targets.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_a_step_on_images_and_masks(make_index):
    index, _ = make_index(segmentation(3), "images", "--pair", "mask=masks/{stem}.png")
    torch.manual_seed(0)
    both = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.ColorJitter(0.5)])
    dataset = S3ImageDataset(index, target="mask", transforms=both)

    def loss(scores, masks):
        return torch.nn.functional.cross_entropy(scores, masks[:, 0].long(), ignore_index=255)

    assert train_one_step(dataset, torch.nn.Conv2d(3, 8, 1), loss).unique().tolist() == MASK_VALUES


def test_each_kind_of_target(s3):
    s3.put({"a.jpg": b"1", "b.jpg": b"2"})
    frame = pd.DataFrame(
        {"id": ["b", "a"], "label": [4, 2], "age": [None, 1.5], "box": [[1, 2], [3, 4]], "note": [None, "x"]}
    )
    index = build_index(SOURCE, labels=frame)

    def targets(target, **options):
        dataset = pickle.loads(pickle.dumps(S3ImageDataset(index, target=target, decoder=bytes, **options)))
        return [value for _, value in dataset.__getitems__([0, 1])]

    assert targets("key") == ["b.jpg", "a.jpg"] and targets("row") == [0, 1] and targets("note") == ["", "x"]
    assert targets(["label", "class_name"]) == [(4, "4"), (2, "2")]
    assert math.isnan(targets("age")[0]) and targets("age")[1] == 1.5
    assert torch.stack(targets("box")).tolist() == [[1, 2], [3, 4]]
    assert targets(["row", "label"], target_transform=sum) == [4, 3]
    for invalid in ("weight", [], 7, ["label", 3]):
        with pytest.raises(S3StreamError, match=mentions("target", "age, box")):
            targets(invalid)


@pytest.mark.parametrize(
    ("source", "template", "image", "partner"),
    [
        ("", "masks/{stem}.png", "images/a/1.jpg", "masks/1.png"),
        ("images", "masks/{path}.png", "images/a/1.jpg", "masks/a/1.png"),
        ("images", "../masks/{dir}/{stem}.png", "images/1.jpg", "masks/1.png"),
        ("", "{path}_mask.{ext}", "a/1.tif", "a/1_mask.tif"),
        ("low", "s3://data/train/high/{stem-x2}.png", "low/1x2.png", "high/1.png"),
    ],
)
def test_templates_locate_the_partner(s3, source, template, image, partner):
    s3.put({image: b"image", partner: b"partner"})
    (row,) = build_index(SOURCE + source, pair=f"other={template}").table.to_pylist()
    assert (row["source"] + row["key"], row["other_source"] + row["other_key"]) == (
        SOURCE + image,
        SOURCE + partner,
    )
    assert row["other_size"] == 7


def test_a_label_file_can_name_the_partner(s3):
    s3.put(segmentation(2))
    frame = pd.DataFrame({"image": ["images/0.jpg", "images/1.jpg"], "truth": ["1.png", "0.png"]})
    index = build_index(
        SOURCE, labels=frame, key_column="image", label_column="none", pair={"mask": "masks/{truth}"}
    )
    assert index.table["mask_key"].to_pylist() == ["1.png", "0.png"]


def test_an_image_with_no_partner_is_reported(s3):
    s3.put(segmentation(3))
    del s3.objects["train/masks/1.png"]
    with pytest.warns(S3StreamWarning, match=mentions("images/1.jpg", "train/masks/1.png")):
        assert len(build_index(SOURCE, pair={"mask": "masks/{stem}.png"})) == 2
    with pytest.raises(S3StreamError, match=mentions("No image", "0.tif", "0.png")):
        build_index(SOURCE + "images", pair={"mask": "masks/{stem}.tif"})
    for pair in ("masks/{stem}.png", "label={}", "mask=masks/a.png", "mask=../../../{}"):
        with pytest.raises(S3StreamError, match=r"NAME=TEMPLATE|plain name|needs a field|above the top"):
            build_index(SOURCE, pair=pair)


@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_mask_keeps_its_values_when_it_is_resized_and_cached(s3, tmp_path, mode):
    s3.put(segmentation(4, mode))
    index = build_index(SOURCE, pair={"mask": "masks/{stem}.png"})
    assert np.array_equal(S3ImageDataset(index, target="mask")[2][1], mask(2))
    plain = S3ImageDataset(index, target="mask", short_side=21).__getitems__(range(4))
    with S3ImageDataset(
        index, target="mask", short_side=21, cache=Cache(disk="9MB", dir=tmp_path)
    ) as dataset:
        assert dataset.warm().added == 8
        s3.clear_log()
        for (image, small), (_, expected) in zip(dataset.__getitems__(range(4)), plain, strict=True):
            assert (small.mode, small.size, np.unique(small).tolist()) == (mode, image.size, MASK_VALUES)
            assert np.array_equal(small, expected)
        assert not s3.counts["get"] and dataset.stats().disk_hits == 8


def test_an_image_and_its_partner_are_fetched_together(s3, paired):
    dataset = S3ImageDataset(paired, target="mask")
    s3.clear_log()
    s3.hold_until_in_flight(2)
    dataset[0]
    assert s3.counts["most objects at once"] == 2
    s3.hold_until_in_flight(12)
    dataset.__getitems__(range(6))
    assert s3.counts["most objects at once"] == 12


def test_a_bad_partner_replaces_the_whole_sample(s3, paired):
    del s3.objects["train/masks/1.png"]
    dataset = S3ImageDataset(paired, target=["row", "mask"], on_error="replace", max_bad=0.5)
    with pytest.warns(S3StreamWarning, match="masks/1.png"):
        image, (row, partner) = dataset.__getitems__([0, 1])[1]
    assert row != 1 and np.array_equal(partner, mask(row)) and np.array_equal(image, dataset[row][0])


def test_partners_that_are_arrays_go_to_the_decoder(s3):
    files = {}
    for key, array in (("x/0.npy", np.zeros((8, 12), np.float32)), ("y/0.npy", np.arange(96).reshape(8, 12))):
        np.save(file := io.BytesIO(), array)
        files[key] = file.getvalue()
    s3.put(files)
    index = build_index(SOURCE + "x", include="*.npy", pair="y=y/{name}")
    image, partner = S3ImageDataset(
        index, target="y", short_side=4, decoder=lambda data: np.load(io.BytesIO(data))
    )[0]
    assert image.shape == (4, 6) and np.array_equal(partner, np.arange(96).reshape(8, 12)[1::2, 1::2])


def test_transforms_that_would_misalign_an_image_and_its_mask_raise(paired):
    with pytest.raises(S3StreamError, match=mentions("crop", "transforms")):
        S3ImageDataset(paired, CenterCrop(8), target="mask")
    with pytest.raises(S3StreamError, match=mentions("transforms", "target_transform")):
        S3ImageDataset(paired, np.array, transforms=v2.ToImage())


def test_a_pair_survives_pandas(paired, tmp_path):
    paired.table.to_pandas().iloc[[4, 1]].to_parquet(tmp_path / "edited.parquet")
    with pytest.warns(S3StreamWarning, match="class"):
        index = Index.open(tmp_path / "edited.parquet")
    assert np.array_equal(S3ImageDataset(index, target="mask")[0][1], mask(4))


def test_the_preview_shows_what_the_model_sees(s3, paired):
    def red(image):
        return torch.tensor([2.0, -2.0, -2.0])[:, None, None].expand(3, 9, 9)

    sheet = np.asarray(S3ImageDataset(paired, red).preview(4))
    assert (sheet == (255, 0, 0)).all(axis=2).sum() == 4 * 160 * 160
    assert (sheet.max(axis=2) < 100).any(), "there are captions"
    with_mask = np.asarray(S3ImageDataset(paired, target="mask").preview(1))
    assert len(np.unique(with_mask[30:140, 170:320].reshape(-1, 3), axis=0)) == len(MASK_VALUES)
    with pytest.raises(S3StreamError, match=mentions("preview", "bytes")):
        S3ImageDataset(paired, decoder=bytes).preview()


@pytest.mark.filterwarnings("ignore:.*b.jpg")
def test_the_preview_leaves_out_skipped_samples(s3):
    files = {"cat/a.jpg": encode(picture(0)), "cat/b.jpg": b"junk", "dog/c.jpg": encode(picture(1))}
    index = dataset_of(s3, files).index
    sheet = S3ImageDataset(index, on_error="skip", max_bad=1).preview()
    assert sheet == S3ImageDataset(index.select([0, 2])).preview()
    with pytest.raises(S3StreamError, match=mentions("skip", "preview")):
        S3ImageDataset(index.select([1, 0]), on_error="skip", max_bad=1).preview(1)
    with pytest.raises(S3StreamError, match=mentions("no batch", "skip")):
        DataLoader(S3ImageDataset(index.select([1]), on_error="skip", max_bad=1), num_workers=0).preview()
    with pytest.raises(S3StreamError, match=mentions("b.jpg")):
        S3ImageDataset(index).preview()


def test_a_mask_in_colours_is_not_blended(s3):
    s3.put(segmentation(1) | {"masks/0.png": encode(mask(0).convert("RGB"), "PNG")})
    index = build_index(SOURCE, pair="mask=masks/{stem}.png")
    _, small = S3ImageDataset(index, target="mask", transforms=v2.Resize((9, 9)))[0]
    assert small.shape == (3, 9, 9) and small.unique().tolist() == MASK_VALUES


def test_transforms_and_sizes_that_may_misalign_a_pair_are_pointed_out(s3, paired):
    with pytest.raises(S3StreamError, match=mentions("RandomHorizontalFlip", "transform")):
        S3ImageDataset(paired, v2.Compose([v2.RandomHorizontalFlip()]), target="mask")
    with pytest.warns(S3StreamWarning, match=mentions("target", "mask")):
        S3ImageDataset(paired, transforms=v2.ToImage())
    s3.put(
        {
            "masks/0.png": encode(mask(0, size=(48, 64)).convert("RGB"), "PNG"),
            "masks/1.png": encode(mask(1, size=(128, 96)), "PNG"),
        }
    )
    dataset = S3ImageDataset(build_index(SOURCE, pair="large=masks/{stem}.png"), target="large")
    assert dataset[1][1].size == (128, 96)
    with pytest.warns(S3StreamWarning, match=mentions("64x48", "large", "48x64", "exif_transpose")):
        dataset[0]


def test_a_photo_can_have_an_array_as_its_mask(s3):
    np.save(file := io.BytesIO(), np.array(mask(0)))
    s3.put({"images/0.jpg": encode(picture()), "masks/0.npy": file.getvalue()})
    image, array = S3ImageDataset(build_index(SOURCE, pair="mask=masks/{stem}.npy"), target="mask")[0]
    assert image.size == (64, 48) and np.array_equal(array, mask(0))


def test_a_duration_of_zero_is_not_taken_for_an_empty_cell(s3):
    table = dataset_of(s3, numbered(2)).index.table
    index = Index.from_table(table.append_column("time", pa.array([0, None], pa.duration("s"))))
    assert [time for _, time in S3ImageDataset(index, decoder=int, target="time")] == ["0:00:00", ""]
