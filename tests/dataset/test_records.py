"""Tests of `Records`: its tables, its batches, its fetching and its bad samples."""

import gzip
import io
import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.transforms import v2

from s3stream import (
    BadIndexError,
    BadSampleError,
    Cache,
    DataLoader,
    Index,
    MissingObjectError,
    Records,
    S3ImageDataset,
    S3StreamWarning,
    UsageError,
    build_index,
)
from s3stream.transforms import CenterCrop, RandomResizedCrop
from tests.support.archives import tar_of
from tests.support.data import dataset_of, encode, mentions, picture
from tests.support.loading import first_attempts, numbers, read_all, requested_rows


def name(number):
    return f"c/{number:05d}.bin"


def chats(count):
    """Record n has n % 3 images, whose numbers start at 2n."""
    return [{"id": n, "images": [name(2 * n + i) for i in range(n % 3)]} for n in range(count)]


def pairs_in(batches):
    return [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["images"], strict=True)]


def check_own_images(pairs):
    assert pairs and all(images == [2 * n + i for i in range(n % 3)] for n, images in pairs)


LLAVA = [
    {"id": "000a", "image": name(2), "conversations": [{"from": "human", "value": "<image>\nЧто это? 🐈"}]},
    {
        "id": 7,
        "conversations": [{"from": "human", "value": [{"type": "text"}]}, {"from": "gpt"}],
        "model": "",
    },
    {"id": 8, "image": [f"./{name(1)}", name(0).replace("/", "\\"), name(2)], "conversations": []},
    {"id": None, "image": None, "conversations": []},
]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(LLAVA).encode(),
        json.dumps(LLAVA, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n\n".join(json.dumps(row, ensure_ascii=False) for row in LLAVA).encode() + b"\n \n",
        gzip.compress("\r\n".join(map(json.dumps, LLAVA)).encode()),
        None,
    ],
    ids=["array", "windows", "lines", "gzip", "dicts"],
)
def test_json_rows_come_as_they_are(s3, data):
    images = numbers(s3, 3, None)
    s3.put({"llava.json": data or b""}, "")
    records = Records(images, "s3://data/llava.json" if data else LLAVA, column="image")
    expected = [
        {"model": None, **row, "image": own} for row, own in zip(LLAVA, [[2], [], [1, 0, 2], []], strict=True)
    ]
    assert list(records) == expected
    assert records[-1] == expected[3] and "4 rows" in repr(records)
    for kind in (DataLoader, torch.utils.data.DataLoader):
        assert list(kind(records, 4, num_workers=0)) == [
            {key: [row[key] for row in expected] for key in expected[0]}
        ]


@pytest.mark.parametrize("form", ["pandas", "polars", "file", "pattern", "folder"])
def test_typed_tables(s3, tmp_path, form):
    rows = [row | {"score": row["id"] / 2} for row in chats(6)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "all.parquet")
    (tmp_path / "parts").mkdir()
    for number, part in enumerate([rows[:1], rows[1:]]):  # The first has no name, so its type is another.
        pd.DataFrame(part, index=[9 - row["id"] ** 2 for row in part]).to_parquet(
            tmp_path / f"parts/{number}.parquet"
        )
    table = {
        "pandas": lambda: pd.DataFrame(rows),
        "polars": lambda: pytest.importorskip("polars").DataFrame(rows),
        "file": lambda: tmp_path / "all.parquet",
        "pattern": lambda: f"{tmp_path}/parts/*.parquet",
        "folder": lambda: tmp_path / "parts",
    }[form]()
    [batch] = DataLoader(Records(numbers(s3, 12, None), table), 6, num_workers=0)
    check_own_images(pairs_in([batch]))
    assert list(batch) == ["id", "images", "score"] and batch["score"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_a_column_of_single_names_may_have_gaps_and_names_inside_archives(s3):
    s3.put({"0.tar": tar_of({"coco/a.jpg": b"1"}), "1.tar": tar_of({"gqa/a.jpg": b"2"})})
    images = S3ImageDataset("s3://data/train/*.tar", decoder=int)
    records = Records(images, pd.DataFrame({"images": ["gqa/a.jpg", np.nan, "", "coco/a.jpg"]}))
    assert [item["images"] for item in records] == [[2], [], [], [1]]


@pytest.fixture(scope="module")
def hub_rows():
    """A `datasets.Dataset` like the Hub's vision-language sets."""
    datasets = pytest.importorskip("datasets")
    seeds = itertools.count()
    rows = [
        {
            "images": [{"bytes": encode(picture(next(seeds) % 25)), "path": None} for _ in range(n % 4)],
            "texts": [
                {"user": f"Question {n}.{turn}", "assistant": "x" * 900 * turn} for turn in range(n % 5)
            ],
            "cover": None,
        }
        for n in range(24)
    ]
    text = datasets.Value("string")
    features = {"images": [datasets.Image()], "texts": [{"user": text, "assistant": text}], "cover": text}
    return datasets.Dataset.from_list(rows, datasets.Features(features))


def upload_parquet(s3, table, **options):
    for number, part in enumerate([table[:13], table[13:]]):
        pq.write_table(part, file := io.BytesIO(), row_group_size=5, **options)
        s3.put({f"train-{number}.parquet": file.getvalue()})
    return "s3://data/train/train-*.parquet"


def with_pixels(row, column="images"):
    return row | {column: [np.asarray(image).tolist() for image in row[column]]}


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_lists_of_images_in_parquet_equal_the_rows_of_datasets(s3, hub_rows, compression):
    files = upload_parquet(s3, hub_rows.data.table, compression=compression)
    images = S3ImageDataset(build_index(files, sizes=True))
    assert len(images) == 36 and images.index.key(2) == "train-0.parquet/2-1"
    assert set(images.index.table["width"].to_pylist()) == {64}
    expected = list(map(with_pixels, hub_rows))
    records = Records(images, files)
    assert list(map(with_pixels, records)) == expected
    with DataLoader(records, 5, "blocks", num_workers=2, collate_fn=list) as loader:
        rows = [with_pixels(row) for batch in loader for row in batch]
    assert sorted(rows, key=str) == sorted(expected, key=str) and rows != expected
    assert list(map(with_pixels, Records(images, "s3://data/train/train-1.parquet"))) == expected[13:]


def test_making_records_downloads_no_images(s3):
    noise = np.random.default_rng(0)
    lists = [[{"bytes": b"%d" % n + noise.bytes(200_000), "path": None}] for n in range(20)]
    lists[0][0]["bytes"] = lists[13][0]["bytes"] = encode(picture())
    files = upload_parquet(s3, pa.table({"id": range(20), "images": lists}))
    images = S3ImageDataset(files)
    s3.clear_log()
    assert len(Records(images, files)) == 20
    ranges = [
        request.headers["range"][6:].split("-") for request in s3.requests if "range" in request.headers
    ]
    assert 0 < sum(int(last) - int(first) for first, last in ranges) < 200_000


@pytest.mark.filterwarnings("ignore:.*rows with no image bytes")
@pytest.mark.parametrize("kind", ["bytes", "lists of bytes", "structs"])
def test_other_columns_that_hold_images(s3, kind):
    photos = [encode(picture(n)) if n % 3 else None for n in range(16)]
    values = {
        "bytes": photos,
        "lists of bytes": [photo and [photo] for photo in photos],
        "structs": [photo and {"bytes": photo, "path": "a.jpg"} for photo in photos],
    }[kind]
    files = upload_parquet(s3, pa.table({"image_bytes": values, "image_path": ["a.jpg"] * 16}))
    records = Records(S3ImageDataset(files, decoder=bytes), files, "image_bytes")
    assert [item["image_bytes"] for item in records] == [[photo] if photo else [] for photo in photos]


def test_rows_never_get_the_images_of_another_file_or_column(s3):
    photos = [[encode(picture(n))] for n in range(16)]
    files = upload_parquet(s3, pa.table({"images": photos, "rejected": photos[::-1]}))
    images = S3ImageDataset(build_index("s3://data/train/train-0.parquet"))
    for table, column in (("s3://data/train/train-1.parquet", "images"), (files, "rejected")):
        with pytest.warns(S3StreamWarning, match="left out"), pytest.raises(UsageError, match="none of"):
            Records(images, table, column)


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
def test_a_batch_is_fetched_at_once_and_a_shared_image_once(s3, kind):
    images = numbers(s3, 12, None)
    records = Records(images, [{"images": [name(0), name(n), name(n)]} for n in range(1, 12)])
    s3.hold_until_in_flight(12)
    [batch] = kind(Subset(records + records, range(22)), 22, num_workers=0)
    assert batch["images"] == [[0, n, n] for n in range(1, 12)] * 2
    assert first_attempts(images) == s3.counts["most objects at once"] == 12


def test_one_record_is_fetched_at_once(s3):
    records = Records(numbers(s3, 8, None), [{"images": list(map(name, range(8)))}])
    s3.hold_until_in_flight(8)
    assert records[0]["images"] == list(range(8))
    assert s3.counts["most objects at once"] == 8


def as_lists(batches):
    return [(n, [image.tolist() for image in images]) for n, images in pairs_in(batches)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_resume_exactly_and_use_the_cache(s3, tmp_path, context):
    images = numbers(s3, 60, cache=Cache(ram=0, disk="10MB", dir=tmp_path))
    records = Records(images, chats(30))
    with DataLoader(records, 4, True, seed=3, num_workers=0) as loader:
        whole = as_lists(loader)
        loader.set_epoch(0)
        done = as_lists(itertools.islice(loader, 3))
        state = loader.state_dict()
    s3.wait_until_idle()
    s3.clear_log()
    with DataLoader(records, 4, True, num_workers=1, multiprocessing_context=context) as resumed:
        resumed.load_state_dict(state)
        assert done + as_lists(resumed) == whole
    assert not requested_rows(s3)
    assert len({image[1] for _, own in whole for image in own}) == 30
    with pytest.raises(UsageError, match="another index"):
        DataLoader(Records(images, chats(30)[::-1]), 4, True).load_state_dict(state)


def test_a_pickle_holds_the_rows_and_batch_by_takes_a_field(s3):
    rows = [row | {"task": "abc"[row["id"] % 3]} for row in chats(12)]
    for table in (rows, pd.DataFrame(rows)):
        records = pickle.loads(pickle.dumps(Records(numbers(s3, 24, None), table)))
        batches = list(DataLoader(records, 4, True, batch_by="task", num_workers=0))
        assert sorted("".join(batch["task"]) for batch in batches) == ["aaaa", "bbbb", "cccc"]
        check_own_images(pairs_in(batches))


@pytest.mark.parametrize(
    "transform",
    [
        RandomResizedCrop(128, flip=True),
        v2.Compose([v2.RandomResizedCrop(128), v2.ColorJitter(0.5), v2.PILToTensor()]),
    ],
    ids=["ours", "torchvision"],
)
def test_the_frames_of_a_clip_share_one_draw(s3, transform):
    images = dataset_of(s3, {f"v/{n}.jpg": encode(picture()) for n in range(3)}, transform)
    table = [{"images": ["v/0.jpg", "v/1.jpg", "v/2.jpg"]}] * 4
    with DataLoader(Records(images, table, stack=True), 4, num_workers=1) as loader:
        [clips] = [batch["images"] for batch in loader]
    assert clips.shape == (4, 3, 3, 128, 128) and (clips == clips[:, :1]).all()
    assert len(clips[:, 0].unique(dim=0)) == 4
    with DataLoader(Records(images, table), 4, seed=0, num_workers=0) as loader:
        [expected] = [batch["images"] for batch in loader]
    with DataLoader(Records(images, table), 4, seed=0, num_workers=1) as loader:
        [lists] = [batch["images"] for batch in loader]
    frames = torch.stack([torch.stack(own) for own in lists])
    assert len(frames.flatten(0, 1).unique(dim=0)) == 12
    assert torch.equal(frames, torch.stack([torch.stack(own) for own in expected]))
    assert not lists[0][0].is_shared()  # It came through the ring, and so holds no file of torch's.


def test_clips_of_other_lengths_stay_in_a_list_and_need_tensors(s3):
    images = dataset_of(s3, {"v/0.jpg": encode(picture())}, RandomResizedCrop(8))
    records = Records(images, [{"images": ["v/0.jpg"] * n} for n in range(3)], stack=True)
    assert list(map(len, next(iter(DataLoader(records, 3, num_workers=0)))["images"])) == [0, 1, 2]
    images.transform = None
    with pytest.raises(UsageError, match=mentions("tensors", Image.Image.__name__)):
        records[1]


@pytest.mark.parametrize("stack", [False, True])
def test_preview_shows_each_records_images_side_by_side(s3, stack):
    images = dataset_of(s3, {"v/0.jpg": encode(Image.new("RGB", (9, 9), "red"))}, RandomResizedCrop(8))
    table = [{"images": ["v/0.jpg"] * n, "turns": [{"text": "Hello"}], "id": n} for n in range(3)]
    sheet = np.asarray(DataLoader(Records(images, table, stack=stack), 3, num_workers=0).preview())
    assert np.count_nonzero((sheet[..., 0] > 200) & (sheet[..., 1] < 50)) == 3 * 160 * 160
    tile = np.count_nonzero((sheet == 220).all(2)) / 160**2
    assert 0.9 < tile <= 1  # The record with no image is shown too.


@pytest.mark.parametrize("counts", [(0, 1, 0), (0, 2, 1), (3, 2, 1)])
def test_preview_keeps_images_with_their_records_though_a_collate_fn_joins_them(s3, counts):
    def collate(rows):
        pixels = torch.stack([image for row in rows for image in row["images"]])
        return {"pixel_values": pixels, "input_ids": torch.tensor([row["id"] for row in rows])}

    images = dataset_of(s3, {"v/0.jpg": encode(picture())}, CenterCrop(8))
    records = Records(images, [{"images": ["v/0.jpg"] * count, "id": n} for n, count in enumerate(counts)])
    sheet = DataLoader(records, 3, num_workers=0, collate_fn=collate).preview()
    assert sheet.tobytes() == DataLoader(records, 3, num_workers=0).preview().tobytes()


def test_preview_leaves_out_a_field_that_has_no_row_for_each_image(s3):
    def twice(samples):
        return torch.stack([image for image, _ in samples] * 2)

    images = dataset_of(s3, {"v/0.jpg": encode(picture())}, CenterCrop(8))
    labelled = DataLoader(images, num_workers=0, collate_fn=lambda samples: (twice(samples), torch.ones(1)))
    assert (
        labelled.preview().tobytes()
        == DataLoader(images, num_workers=0, collate_fn=twice).preview().tobytes()
    )


def with_bad_images(s3, **options):
    """Record 1 names an image that is not indexed, record 5 a deleted one, and record 8 a damaged one."""
    files = {name(n): b"%d" % n for n in range(60) if n != 2} | {name(17): b"?"}
    images = dataset_of(s3, files, decoder=int, **options)
    del s3.objects[f"train/{name(11)}"]
    with pytest.warns(S3StreamWarning, match=mentions("1 of 30 records", name(2))):
        return Records(images, chats(30))


def test_a_bad_image_raises_by_default(s3):
    records = with_bad_images(s3)
    with pytest.raises(MissingObjectError, match=mentions("Record 1", name(2), "on_error")):
        records[1]
    with pytest.raises(BadSampleError, match=mentions(name(17))):
        records[8]


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.parametrize(
    ("kind", "workers"), [(DataLoader, 0), (DataLoader, 1), (torch.utils.data.DataLoader, 1)]
)
def test_a_whole_record_is_replaced_from_its_own_subset_or_skipped(s3, on_error, kind, workers):
    records = with_bad_images(s3, on_error=on_error, max_bad=0.3)
    pairs = pairs_in(read_all(kind(Subset(records, range(12)), 4, num_workers=workers)))
    check_own_images(pairs)
    counts = Counter(n for n, _ in pairs)
    assert set(counts) == set(range(12)) - {1, 5, 8}
    assert counts.total() == (12 if on_error == "replace" else 9)
    assert records.images.bad_keys() == [name(11), name(17)]


@pytest.mark.filterwarnings("ignore::s3stream.S3StreamWarning")
def test_max_bad_counts_records(s3):
    with pytest.raises(BadSampleError, match=mentions("3 of 30", "max_bad")):
        list(DataLoader(with_bad_images(s3, on_error="skip", max_bad=0.07), 4, num_workers=0))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"image": "a", "id": 1}]', ["'images'", "image, id"]),
        ('[{"images": "x/y.jpg"}]', ["none of", "x/y.jpg", name(0)]),
        ('[{"images": [{"url": "a"}]}]', ["row 0", "list of names"]),
        ('[{"images": null}, 3]', ["row 1", "object"]),
        ('[{"images": null},\n{"images"', ["line 2", "JSON"]),
        ('[{"images": null}\n{"images": null}]', ["line 2", "JSON"]),
        ('[{"images": null}]\n[{"images": null}]', ["line 2", "JSON"]),
        ('{"images": null}\n{"images"', ["line 2", "JSON"]),
        ("id,images\n1,a.jpg", ["DataFrame"]),
        ("", ["JSON"]),
    ],
)
def test_a_table_that_cannot_work_is_explained(s3, tmp_path, text, words):
    (tmp_path / "table").write_text(text)
    with pytest.raises((UsageError, BadIndexError), match=mentions(*words)):
        Records(numbers(s3, 2), tmp_path / "table")


def test_other_arguments_that_cannot_work_are_explained(s3, tmp_path):
    images = numbers(s3, 2)
    with pytest.raises(UsageError, match=mentions("S3ImageDataset", "Subset")):
        Records(Subset(images, [0]), [])
    with pytest.raises(BadIndexError, match="does not exist"):
        Records(images, tmp_path / "chats.json")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1" + bytes(99))
    with pytest.raises(BadIndexError, match="damaged"):
        Records(images, tmp_path / "cut.parquet")
    with pytest.raises(UsageError, match=mentions("'images'", "photo")):
        Records(images, pd.DataFrame({"photo": [name(0)]}))
    with pytest.raises(UsageError, match=mentions("names", "Parquet")):
        Records(images, pd.DataFrame({"images": [b"\xff"]}))
    assert len(Records(images, [])) == 0


def test_a_record_never_gets_an_image_that_has_missed_its_joint_transform(s3):
    images = dataset_of(s3, {name(0): b"1"}, decoder=int, transforms=lambda image, label: [-image, label])
    records = Records(images, [{"images": name(0)}])
    assert records[0]["images"] == [-1]
    images.transforms = lambda image, label: {"pixels": -image, "label": label}
    with pytest.raises(UsageError, match=mentions("Records", "transforms")):
        records[0]


def upload_photos(s3, key, seeds):
    photos = [[encode(picture(seed))] for seed in seeds]
    pq.write_table(pa.table({"images": photos}), file := io.BytesIO())
    s3.put({key: file.getvalue()})
    return photos


def test_files_of_one_name_in_a_joined_index_keep_their_own_images(s3):
    photos = upload_photos(s3, "a/0.parquet", [0, 1]) + upload_photos(s3, "b/0.parquet", [2, 3])
    index = Index.concat(build_index(f"s3://data/train/{folder}/0.parquet") for folder in "ab")
    records = Records(S3ImageDataset(index, decoder=bytes), "s3://data/train/")
    assert [item["images"] for item in records] == photos


def test_a_rewritten_file_does_not_get_the_cached_images_of_the_old_one(s3, tmp_path):
    upload_photos(s3, "0.parquet", [0, 1])
    index = build_index("s3://data/train/0.parquet")
    images = S3ImageDataset(index, decoder=bytes, cache=Cache(ram=0, disk="10MB", dir=tmp_path))
    list(images)
    upload_photos(s3, "0.parquet", [1, 0])
    with pytest.raises(BadIndexError, match=mentions("0.parquet", "changed")):
        Records(images, "s3://data/train/0.parquet")


def test_an_index_that_names_versions_fits_the_unchanged_file(s3):
    upload_photos(s3, "0.parquet", [0, 1])
    frame = build_index("s3://data/train/0.parquet").table.to_pandas()
    frame["etag"] = frame["etag"].astype(str) + "?version=1"
    assert len(Records(S3ImageDataset(Index.from_table(frame)), "s3://data/train/0.parquet")) == 2
