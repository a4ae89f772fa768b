"""Dict samples, partners without geometry, optional partners, lists in batches, and skipped samples."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import s3stream
from s3stream import Cache, DataLoader, Index, S3ImageDataset, S3StreamWarning, UsageError, build_index
from s3stream.transforms import CenterCrop, Normalize, RandomResizedCrop
from tests.support.data import SOURCE, cli_here, encode, mentions, picture
from tests.support.loading import first_attempts
from tests.support.markers import needs_torchcodec

COUNT = 8
SIZES = [(40 + n, 32) for n in range(COUNT)]
PAIRS = {"caption": "{path}.txt", "meta": "{path}.json", "vector": "{path}.npy", "mask": "masks/{stem}.png"}
LOADERS = {
    "samples": {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)},
    "cpu crops": {},
    "device crops": {"device": "cpu", "crop": "device"},
    "device decoding": pytest.param({"device": "cpu", "decode": "device"}, marks=needs_torchcodec),
}
each_path = pytest.mark.parametrize("path", LOADERS.values(), ids=LOADERS)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def index(s3):
    for n, size in enumerate(SIZES):
        stem = f"{'ab'[n // 4]}/{n}"
        s3.put({f"{stem}.jpg": encode(picture(n, size)), f"{stem}.txt": f"é {n}".encode()})
        s3.put({f"{stem}.json": json.dumps({"n": n, f"only {n}": 1}).encode()})
        s3.put(
            {f"{stem}.npy": npy(np.full((3, 5), n)), f"masks/{n}.png": encode(picture(n, size, "L"), "PNG")}
        )
    s3.put({"notes/1.txt": b"one", "notes/6.txt": b""})
    return build_index(SOURCE, pair=PAIRS, optional_pair={"note": "notes/{stem}.txt"})


def only_batch(dataset, **options):
    (batch,) = DataLoader(dataset, COUNT, **{"num_workers": 0, "seed": 0, **options})
    return batch


def test_items_are_dicts_tuples_or_images_alone(index):
    sample = {"text": "caption", "pixels": "image", "where": ["row", "key"], "y": "label"}
    item = pickle.loads(pickle.dumps(S3ImageDataset(index, np.shape, sample=sample)))[5]
    assert list(item.items()) == [
        ("text", "é 5"),
        ("pixels", (32, 45, 3)),
        ("where", (5, "b/5.jpg")),
        ("y", 1),
    ]
    assert S3ImageDataset(index, np.shape, target=None)[5] == (32, 45, 3)
    assert S3ImageDataset(index, np.shape, sample={"x": "image"})[0] == {"x": (32, 40, 3)}


def test_transforms_get_one_target_as_it_is_and_several_as_a_dict(index):
    one = S3ImageDataset(index, np.shape, lambda label: label + 10, sample={"x": "image", "y": "label"})
    assert one[5] == {"x": (32, 45, 3), "y": 11}
    both = v2.Compose([v2.ToImage(), v2.CenterCrop(8)])
    item = S3ImageDataset(index, transforms=both, sample={"x": "image", "m": "mask", "t": "caption"})[0]
    assert (item["x"].shape, item["m"].shape, item["t"]) == ((3, 8, 8), (1, 8, 8), "é 0")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sample": {"y": "label"}}, ["image"]),
        ({"sample": ["image"]}, ["dict"]),
        ({"sample": {"x": "image", "y": "nothing"}}, ["nothing", "caption"]),
        ({"sample": {"x": "image"}, "target": "key"}, ["sample", "target"]),
        ({"target": {"y": "label"}}, ["sample"]),
        ({"target": None, "target_transform": int}, ["no target"]),
        ({"decoder": {"capton": str}}, ["capton", "caption"]),
        ({"decoder": {"caption": "utf-8"}}, ["caption", "callable"]),
        ({"transform": CenterCrop(8), "sample": {"x": "image", "m": "mask"}}, ["crop", "partner"]),
    ],
)
def test_arguments_that_cannot_work_are_refused(index, arguments, words):
    with pytest.raises(UsageError, match=mentions(*words)):
        S3ImageDataset(index, **arguments)


def test_a_decoder_for_the_images_gets_no_partner_that_we_can_read(index):
    image, (caption, meta, mask) = S3ImageDataset(index, target=["caption", "meta", "mask"], decoder=type)[2]
    assert (image, caption, meta, mask.size) == (bytes, "é 2", {"n": 2, "only 2": 1}, SIZES[2])


def test_a_decoder_for_each_name(index):
    dataset = S3ImageDataset(
        index, target=["caption", "meta", "mask"], decoder={"caption": len, "mask": type}
    )
    image, target = dataset[2]
    assert image.size == SIZES[2] and target == (4, {"n": 2, "only 2": 1}, bytes)
    assert S3ImageDataset(index, target="caption", decoder={"image": type})[2] == (bytes, "é 2")


@each_path
def test_crops_work_beside_partners_with_no_geometry_on_every_path(index, path):
    sample = {"pixel_values": "image", "text": "caption", "vector": "vector", "labels": "label"}
    crop = RandomResizedCrop(16)
    batch = only_batch(S3ImageDataset(index, crop, sample=sample, short_side=24), **path)
    images, labels = only_batch(S3ImageDataset(index, crop, short_side=24), **path)
    assert list(batch) == list(sample) and batch["text"] == [f"é {n}" for n in range(COUNT)]
    assert batch["pixel_values"].equal(images) and batch["labels"].equal(labels)
    assert batch["vector"][:, 0, 0].tolist() == list(range(COUNT))
    assert only_batch(S3ImageDataset(index, crop, target=None, short_side=24), **path).equal(images)


@each_path
@pytest.mark.parametrize("short_side", [None, 24])
def test_an_array_of_its_images_shape_is_not_left_behind_by_a_crop(s3, path, short_side):
    s3.put({"a/0.jpg": encode(picture(0, (40, 32))), "a/0.npy": npy(np.zeros((32, 40)))})
    index = build_index(SOURCE, pair={"depth": "{path}.npy"})
    with pytest.raises(UsageError, match=mentions("crop", "depth")):
        only_batch(
            S3ImageDataset(index, RandomResizedCrop(16), target="depth", short_side=short_side), **path
        )


def test_partners_of_images_in_the_gpu_tier_are_fetched_together(s3, index):
    cache = Cache(ram=0, disk=0, gpu="10MB")
    dataset = S3ImageDataset(index, CenterCrop(16), target="caption", short_side=24, cache=cache)
    loader = DataLoader(dataset, COUNT, device="cpu", num_workers=0, persistent_workers=False)
    list(loader)
    s3.clear_log()
    s3.hold_until_in_flight(COUNT)
    assert list(next(iter(loader))[1]) == [f"é {n}" for n in range(COUNT)]
    assert s3.counts["most objects at once"] >= COUNT and dataset.stats().gpu_hits == COUNT


def test_an_optional_partner_is_none_where_it_is_absent(s3, index, tmp_path, recwarn):
    index.save(tmp_path / "index")
    pd.read_parquet(tmp_path / "index").to_parquet(tmp_path / "edited")
    expected = [None, "one", None, None, None, None, "", None]
    cache = Cache(ram=0, disk="10MB", dir=tmp_path / "cache")
    dataset = S3ImageDataset(Index.open(tmp_path / "edited"), CenterCrop(8), target="note", cache=cache)
    assert dataset.warm(workers=0).added == COUNT + 2
    assert list(only_batch(dataset)[1]) == [dataset[row][1] for row in range(COUNT)] == expected
    assert first_attempts(dataset) == COUNT + 2
    assert not [warning for warning in recwarn if "ETag" in str(warning.message)]
    checked = cli_here("check", tmp_path / "index", "--decode")
    assert checked.returncode == 0 and f"{COUNT} of {COUNT} rows are good" in checked.stdout


def test_the_command_line_takes_an_optional_pair_that_no_image_has(s3, index, tmp_path):
    options = ["--exclude", "masks/*", "--optional-pair", "depth=depths/{stem}.png"]
    result = cli_here("index", SOURCE, "-o", tmp_path / "index", *options)
    assert result.returncode == 0 and "No image has a partner" in result.stdout + result.stderr
    assert S3ImageDataset(tmp_path / "index", target="depth")[3][1] is None


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "device": "cpu"}])
def test_values_that_cannot_be_stacked_stay_in_lists(index, options):
    sample = {"image": "image", "meta": "meta", "label": "label"}
    dataset = S3ImageDataset(index, v2.PILToTensor(), sample=sample)
    batch = only_batch(dataset, batch_transform=Normalize("imagenet"), **options)
    assert [image.shape[::-1][:2] for image in batch["image"]] == SIZES
    assert batch["image"][3].equal(Normalize("imagenet")(dataset[3]["image"]))
    assert batch["meta"][7] == {"n": 7, "only 7": 1} and batch["label"].tolist() == [0] * 4 + [1] * 4
    images, labels = only_batch(S3ImageDataset(index), **options)
    assert isinstance(images[0], Image.Image) and labels.equal(batch["label"])


def test_normalize_finds_the_images_in_a_dict():
    images, normalize = torch.zeros(2, 3, 4, 4, dtype=torch.uint8), Normalize(0.5, 0.5)
    for key in ("pixel_values", "photo"):
        batch = {"ids": torch.zeros(2, 9, dtype=torch.uint8), key: images, "text": ["a", "b"]}
        result = normalize(batch)
        assert result[key].eq(-1).all() and result["ids"] is batch["ids"] and batch[key] is images
    assert normalize({"image": images, "mask": images})["mask"] is images
    with pytest.raises(UsageError, match=mentions("several", "left", "right")):
        normalize({"left": images, "right": images})


def test_preview_shows_dict_samples_and_images_alone(index):
    plain = S3ImageDataset(index, target="caption").preview(4)
    assert S3ImageDataset(index, sample={"t": "caption", "x": "image"}).preview(4) == plain
    assert S3ImageDataset(index, target=None).preview(4).size == plain.size


@pytest.fixture
def with_bad_rows(s3, index):
    """Return a function that makes a dataset whose rows 2 and 3 are gone, and row 5 is no image."""
    s3.put({"b/5.jpg": b"not an image"})
    rebuilt = build_index(SOURCE, pair=PAIRS)
    del s3.objects["train/a/2.jpg"], s3.objects["train/a/3.jpg"]
    options = {"target": "row", "on_error": "skip", "max_bad": 0.5}
    return lambda **more: S3ImageDataset(rebuilt, RandomResizedCrop(16), **(options | more))


@each_path
def test_skip_leaves_bad_samples_out_and_changes_no_other(with_bad_rows, path):
    with pytest.warns(S3StreamWarning, match="left out"):
        batches = list(DataLoader(dataset := with_bad_rows(), 2, num_workers=0, seed=0, **path))
    assert [rows.tolist() for _, rows in batches] == [[0, 1], [4], [6, 7]]
    assert dataset.bad_keys() == ["a/2.jpg", "a/3.jpg", "b/5.jpg"]
    with pytest.warns(S3StreamWarning, match="takes its place"):
        replaced, _ = only_batch(with_bad_rows(on_error="replace"), **path)
    assert torch.cat([images for images, _ in batches]).equal(replaced[[0, 1, 4, 6, 7]])


@pytest.mark.filterwarnings("ignore:.*left out")
def test_skip_with_workers_a_resume_and_torchs_loader(with_bad_rows):
    with DataLoader(with_bad_rows(), 1, num_workers=2, device="cpu") as loader:
        batches = iter(loader)
        assert [int(next(batches)[1]) for _ in range(3)] == [0, 1, 4]
        loader.load_state_dict(loader.state_dict())
        assert [int(rows) for _, rows in loader] == [6, 7]
    assert [rows.tolist() for _, rows in torch.utils.data.DataLoader(with_bad_rows(), 4)] == [
        [0, 1],
        [4, 6, 7],
    ]
    with pytest.raises(s3stream.BadSampleError, match=mentions("empty", "s3stream.DataLoader")):
        list(torch.utils.data.DataLoader(with_bad_rows(), 2))


@pytest.mark.filterwarnings("ignore:.*left out")
def test_skip_obeys_max_bad_and_a_single_read_raises(with_bad_rows):
    with pytest.raises(s3stream.BadSampleError, match="max_bad"):
        only_batch(with_bad_rows(max_bad=0.3))
    with pytest.raises(s3stream.MissingObjectError):
        with_bad_rows()[2]
    with pytest.raises(s3stream.DecodeError):
        with_bad_rows()[5]


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("target", ["column", "file", "field"])
def test_an_images_list_of_captions_stays_whole_even_if_all_are_equally_long(tmp_path, loader, target):
    captions = {
        name: [f"{name} {n}" for n in range(count)] for name, count in zip("abcd", [2, 2, 2, 1], strict=True)
    }
    for name, texts in captions.items():
        (tmp_path / f"{name}.jpg").write_bytes(encode(picture()))
        (tmp_path / f"{name}.json").write_text(json.dumps({"texts": texts} if target == "field" else texts))
    table = pa.table({"id": list(captions), "column": list(captions.values())})
    pair = {"file": "{stem}.json", "field": "{stem}.json"}
    index = build_index(tmp_path, labels=table, label_column="none", pair=pair)
    batches = [
        batch for _, batch in loader(S3ImageDataset(index, CenterCrop(8), target=target), 2, num_workers=0)
    ]
    found = [texts for batch in batches for texts in (batch["texts"] if target == "field" else batch)]
    assert found == list(captions.values())
