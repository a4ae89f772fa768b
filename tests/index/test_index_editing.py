"""Selecting and splitting an index, pointing it at a copy of its data, and storing it in S3."""

import pickle
import re
import shutil
from collections import Counter

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.servers.slow_s3 import error
from s3stream import (
    Cache,
    DataLoader,
    Index,
    S3ImageDataset,
    S3Options,
    S3StreamError,
    S3StreamWarning,
    build_index,
)
from s3stream.index.subsets import stratified_split
from tests.support.data import SOURCE, write

FILES = {f"{name}/{n}.jpg": f"{name} {n}".encode() for name in "abc" for n in range(4)}


@pytest.fixture
def index(s3):
    s3.put(FILES)
    return build_index(SOURCE)


def keys(index):
    return index.table["key"].to_pylist()


def test_select_takes_masks_row_numbers_slices_and_expressions(index):
    mask = np.arange(12) // 4 == 1
    masks = [mask, mask.tolist(), pd.Series(mask), torch.tensor(mask), pa.array(mask, mask=~mask)]
    for selector in [*masks, [4, 5, 6, -5], slice(4, 8), range(4, 8), pc.field("class_name") == "b"]:
        part = index.select(selector)
        assert keys(part) == [*FILES][4:8] and part.classes == index.classes
        assert part.table["label"].to_pylist() == [1] * 4
    assert len(index.select([])) == 0
    for wrong in (mask[1:], [12], [0.5], "b", pc.field("nope") == 1):
        with pytest.raises(S3StreamError):
            index.select(wrong)


@given(
    st.lists(st.integers(-1, 30), max_size=200),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(0, 9),
)
def test_a_split_gives_each_part_its_share_of_each_class(labels, weights, seed):
    shares, labels = [weight / sum(weights) for weight in weights], np.array(labels, np.int64)
    parts = stratified_split(labels, shares, seed)
    assert sorted(np.concatenate(parts).tolist()) == list(range(len(labels)))
    for share, rows in zip(shares, parts, strict=True):
        assert abs(len(rows) - share * len(labels)) <= 1
        for label, count in Counter(labels).items():
            assert abs((labels[rows] == label).sum() - share * count) < 2


def test_a_split_depends_on_the_seed_alone(index):
    assert keys(index.split([0.75, 0.25])[1]) == ["a/1.jpg", "b/0.jpg", "c/2.jpg"]
    assert len({tuple(keys(index.split([0.5, 0.5], seed)[0])) for seed in range(5)}) > 3
    for wrong in (0.8, [80, 20], [1.1, -0.1], []):
        with pytest.raises(S3StreamError, match="add up to 1"):
            index.split(wrong)


def test_a_multi_label_split_gives_a_rare_label_to_both_parts(index):
    tags = ["x|rare" if n in (0, 1) else "x" for n in range(12)]
    tagged = build_index(SOURCE, labels=pd.DataFrame({"key": list(FILES), "tags": tags}), label_separator="|")
    for seed in range(5):
        parts = tagged.split([0.5, 0.5], seed)
        assert [part.table["labels"].to_pylist().count([0, 1]) for part in parts] == [1, 1]


def numbered_index(count, **columns):
    rows = {"source": SOURCE, "key": [f"{n}.jpg" for n in range(count)], "size": 1, "etag": "", "label": -1}
    return Index.from_table(pd.DataFrame({**rows, "class_name": None, **columns}))


def test_a_split_by_key_moves_no_old_row_when_rows_are_added_or_reordered():
    before = numbered_index(2000).split([0.7, 0.2, 0.1], seed=0, by="key")
    after = numbered_index(2003).select(slice(None, None, -1)).split([0.7, 0.2, 0.1], seed=0, by="key")
    assert all(set(keys(old)) <= set(keys(new)) for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == 2003
    assert [len(part) for part in before] == pytest.approx([1400, 400, 200], abs=50)


def test_a_split_by_keys_that_count_the_shards_gives_a_warning():
    index = numbered_index(50, key=[f"train-00000-of-00002.parquet/{n}" for n in range(50)])
    with pytest.warns(S3StreamWarning, match="change when shards are added"):
        index.split([0.5, 0.5], by="key")


def test_a_split_by_key_is_the_same_in_every_release():
    index = numbered_index(12)
    parts = [keys(index.split([0.75, 0.25], seed, by="key")[1]) for seed in (0, np.int8(1), 2**70)]
    assert parts == [["10.jpg"], ["3.jpg", "5.jpg", "10.jpg"], ["2.jpg", "3.jpg", "7.jpg", "8.jpg"]]


def test_a_split_by_a_column_keeps_groups_together_whatever_the_type():
    patients = pd.Series(np.arange(300) % 60)
    columns = [patients, *(patients.astype(dtype) for dtype in ("float64", "uint8", "category", "str"))]
    splits = [numbered_index(300, patient=column).split([0.5, 0.5], by="patient") for column in columns]
    first, second = (set(part.table["patient"].to_pylist()) for part in splits[0])
    assert not first & second and len(first | second) == 60 and min(len(first), len(second)) > 20
    assert all(keys(parts[0]) == keys(splits[0][0]) for parts in splits)


def test_a_split_by_an_unsuitable_column_is_explained():
    index = numbered_index(2, gap=[1, None], tags=[["a"], ["b"]])
    for column, message in (("nope", "gap, tags"), ("gap", "1.jpg has no value"), ("tags", "several values")):
        with pytest.raises(S3StreamError, match=message):
            index.split([0.5, 0.5], by=column)
    with pytest.raises(S3StreamError, match="add up to 1"):
        index.split([80, 20], by="key")
    with pytest.warns(S3StreamWarning, match="part of the split is empty"):
        index.split([0.5, 0.5], by="source")


def edit_with_pandas(source, target):
    frame = pd.read_parquet(source)
    frame[frame.key >= "b"].merge(pd.DataFrame({"key": list(FILES), "note": "n"})).to_parquet(target)


def edit_with_polars(source, target):
    notes = pl.DataFrame({"key": list(FILES), "note": "n"})
    frame = pl.read_parquet(source).filter(pl.col("key") >= "b")
    frame.join(notes, on="key").sort("key").write_parquet(target)


def edit_with_duckdb(source, target):
    query = f"select *, 'n' as note from '{source}' where key >= 'b'"
    duckdb.sql(f"copy ({query}) to '{target}' (format parquet)")


@pytest.mark.parametrize("edit", [edit_with_pandas, edit_with_polars, edit_with_duckdb])
def test_labels_survive_other_tools(index, tmp_path, edit):
    tags = pd.DataFrame({"key": list(FILES), "tags": [f"{key[0]}|z" for key in FILES]})
    for before, column in (
        (index, "label"),
        (build_index(SOURCE, labels=tags, label_separator="|"), "labels"),
    ):
        before.save(tmp_path / "before.parquet")
        edit(tmp_path / "before.parquet", tmp_path / "after.parquet")
        with pytest.warns(S3StreamWarning, match="no class list"):
            after = Index.open(tmp_path / "after.parquet")
        assert after.table[column].to_pylist() == before.table[column].to_pylist()[4:]
        assert after.classes[1:] == before.classes[1:]
        assert S3ImageDataset(after.select([0]), target="note", decoder=bytes)[0] == (b"b 0", "n")


def test_from_table_takes_a_dataframe(index):
    with pytest.warns(S3StreamWarning, match="no class list"):
        assert Index.from_table(pl.from_arrow(index.table)).select(slice(None)).table.equals(index.table)


def test_source_points_at_a_copy_with_its_partners(s3, tmp_path):
    files = {"images/1.jpg": b"image", "masks/1.bin": b"mask"}
    s3.put(files)
    original = build_index(SOURCE + "images", tmp_path / "index.parquet", pair="mask=masks/{stem}.bin")
    state = DataLoader(S3ImageDataset(original), num_workers=0).state_dict()
    write(tmp_path / "copy", files)
    s3.objects.clear()
    index = Index.open(tmp_path / "index.parquet", source=tmp_path / "copy/images")
    index.save(tmp_path / "moved.parquet")
    cache = Cache(disk="1MB", dir=tmp_path / "cache")
    for moved in (index, pickle.loads(pickle.dumps(index)), Index.open(tmp_path / "moved.parquet")):
        with S3ImageDataset(moved, target="mask", decoder=bytes, cache=cache) as dataset:
            assert dataset[0] == (b"image", b"mask")
    assert dataset.stats().disk_hits == 2
    DataLoader(S3ImageDataset(index), num_workers=0).load_state_dict(state)
    (tmp_path / "copy/images/1.jpg").write_bytes(b"another")
    with pytest.raises(S3StreamError, match="changed after indexing"):
        S3ImageDataset(index, decoder=bytes)[0]


def test_a_remote_index_is_downloaded_once_and_again_when_it_changes(s3, index, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def publish(part):
        part.save(tmp_path / "index")
        s3.put({"my index.parquet": (tmp_path / "index").read_bytes()}, prefix="")

    def open_remote():
        """Return the number of rows, and the number of requests that opening the index took."""
        s3.clear_log()
        return len(S3ImageDataset("s3://data/my index.parquet")), len(s3.requests)

    publish(index)
    assert open_remote()[0] == 12 and open_remote() == (12, 1)
    publish(index.select([0]))
    assert open_remote()[0] == 1 and open_remote() == (1, 1)
    assert len(list(tmp_path.rglob("*.parquet"))) == 1
    s3.intercept = lambda request: error(403, "AccessDenied")
    with pytest.warns(S3StreamWarning, match="earlier download"):
        assert open_remote()[0] == 1
    shutil.rmtree(tmp_path / "s3stream")
    with pytest.raises(S3StreamError, match="access was denied"):
        open_remote()


def test_an_index_is_saved_to_minio_and_opened_again(minio, index):
    minio.create_bucket(Bucket="indexes")
    options = S3Options(endpoint_url=minio.meta.endpoint_url, region="eu-west-3")
    index.save("s3://indexes/a+b/ü.parquet", s3=options)
    assert Index.open("s3://indexes/a+b/ü.parquet", s3=options).table.equals(index.table)
    with pytest.raises(S3StreamError, match="does not exist"):
        Index.open("s3://indexes/nope.parquet", s3=options)


def test_an_index_that_cannot_be_uploaded_is_kept_on_disk(s3, index):
    with pytest.raises(S3StreamError, match="AccessDenied") as caught:
        build_index(SOURCE, "s3://data/index.parquet")
    kept = re.search(r"kept in (.*)\.$", str(caught.value))[1]
    assert Index.open(kept).table.equals(index.table)
