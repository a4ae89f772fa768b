"""Reading members of archives: ranged GETs, shared requests, the cache, row groups and bad input."""

import gzip
import json
import random
import tracemalloc
import warnings
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.servers.slow_s3 import Response, StoredObject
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
from s3stream.errors import BadSampleError, ChangedObjectError, DecodeError, MissingObjectError
from tests.conftest import wait_until
from tests.support.archives import parquet_of, photo, tar_of, zip_of
from tests.support.caching import finish_writing
from tests.support.data import SOURCE, cli_here, dataset_of, mentions, write
from tests.support.loading import first_attempts

PHOTOS = [photo(number) for number in range(48)]
FILES = {f"{'cat' if n < 24 else 'dog'}/{n:02d}.jpg": body for n, body in enumerate(PHOTOS)}
ARCHIVES = {
    "a.tar": tar_of(FILES),
    "stored.zip": zip_of(FILES),
    "deflated.zip": zip_of(FILES, zipfile.ZIP_DEFLATED),
    "plain.parquet": parquet_of(pa.table({"image": PHOTOS}), compression="none", use_dictionary=False),
    "snappy.parquet": parquet_of(pa.table({"image": PHOTOS}), row_group_size=12),
}
each_archive = pytest.mark.parametrize("name", ARCHIVES)


def opened(s3, archives, /, *, index=None, **options):
    """Upload and index `archives`. Return a dataset of undecoded files, and reset the server's log."""
    s3.put(archives)
    index = index or build_index(SOURCE)
    s3.clear_log()
    return S3ImageDataset(index, **{"decoder": bytes, "target": "row", **options})


def files_by_row(batches):
    pairs = [(int(row), file) for files, rows in batches for file, row in zip(files, rows, strict=True)]
    return [file for _, file in sorted(pairs)]


def with_column(index, name, change):
    table = index.table
    values = pa.array(change(table[name].to_pylist()), table[name].type)
    return Index.from_table(table.set_column(table.column_names.index(name), name, values))


@each_archive
@pytest.mark.filterwarnings("ignore:.*compressed Parquet pages")
def test_every_row_gives_its_own_bytes_under_faults(s3, name):
    dataset = opened(s3, {name: ARCHIVES[name]})
    s3.script(*[{"fault": "cut"}, {"fault": "reset"}, Response(503), None] * 3)
    assert files_by_row(DataLoader(dataset, 5, shuffle=True, num_workers=2)) == PHOTOS
    assert files_by_row(torch.utils.data.DataLoader(dataset, 5, shuffle=True)) == PHOTOS
    assert dataset.stats().retries > 0
    assert all("range" in request.headers for request in s3.requests)


@each_archive
def test_a_local_archive_and_one_in_another_filesystem(tmp_path, name):
    fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", ARCHIVES[name])
    for source in (write(tmp_path, {name: ARCHIVES[name]}) / name, f"memory://{tmp_path}/"):
        dataset = S3ImageDataset(build_index(source), decoder=bytes)
        assert [dataset[row][0] for row in (47, 0, 13)] == [PHOTOS[47], PHOTOS[0], PHOTOS[13]]


def test_loose_objects_and_members_in_one_index(s3):
    s3.put({"cat/loose.jpg": PHOTOS[3], "a.zip": ARCHIVES["stored.zip"]})
    dataset = opened(s3, {}, index=build_index(SOURCE, archives="*.zip"), target="key")
    expected = {"cat/loose.jpg": PHOTOS[3]} | {f"a.zip/{key}": body for key, body in FILES.items()}
    assert {key: file for file, key in dataset.__getitems__(range(49))} == expected


def test_neighbours_share_a_get_and_distant_rows_do_not(s3):
    files = {f"c/{n:02d}.jpg": random.Random(n).randbytes(20_000) for n in range(30)}
    dataset = opened(s3, {"a.tar": tar_of(files)})
    rows = [9, 2, 3, 4, 20, 21, 2, 7]  # Row 8 is a small gap, and rows 5 and 6 are a large one.
    assert [file for file, _ in dataset.__getitems__(rows)] == [files[f"c/{row:02d}.jpg"] for row in rows]
    assert first_attempts(dataset) == 3
    assert dataset.stats().bytes < 9 * 20_000


def test_neighbours_in_later_batches_share_a_get(s3):
    dataset = opened(s3, {"a.tar": ARCHIVES["a.tar"]})
    assert files_by_row(DataLoader(dataset, 1, num_workers=0)) == PHOTOS
    assert first_attempts(dataset) <= 2  # The second is for the start of the next epoch.


def test_a_sample_and_its_partners_come_in_one_get(s3):
    files = {}
    for n in range(9):
        files |= {
            f"{n}.a": b"" if n == 4 else b"a%d" % n,
            f"{n}.jpg": bytes([n]) * 50_000,
            f"{n}.z": b"z%d" % n,
        }
    dataset = opened(s3, {"0.tar": tar_of(files)}, target=["a", "z"])
    assert dataset[4] == (files["4.jpg"], (b"", b"z4"))
    assert first_attempts(dataset) == 1
    assert [target for _, target in dataset.__getitems__([8, 0, 2])] == [
        (b"a8", b"z8"), (b"a0", b"z0"), (b"a2", b"z2")
    ]  # fmt: skip
    assert first_attempts(dataset) == 4


@each_archive
def test_each_member_is_cached_by_itself(s3, tmp_path, name):
    cache = Cache(ram=0, disk="50MB", dir=tmp_path)
    dataset = opened(s3, {name: ARCHIVES[name]}, cache=cache)
    dataset.__getitems__(range(48))
    dataset.close()
    again = opened(s3, {}, index=build_index(SOURCE + name).select([40, 1, 17]), cache=cache)
    assert [again[row][0] for row in range(3)] == [PHOTOS[40], PHOTOS[1], PHOTOS[17]]
    assert not s3.requests


def test_members_with_one_name_size_and_etag_do_not_share_a_cache_entry(s3, tmp_path):
    cache = Cache(ram=0, disk="50MB", dir=tmp_path)
    archives = {f"{n}/0.tar": StoredObject(tar_of({"c/x.jpg": b"%d" % n}), "same") for n in range(2)}
    s3.put(archives)
    for n in range(2):
        with S3ImageDataset(f"{SOURCE}{n}/0.tar", decoder=bytes, cache=cache) as dataset:
            assert dataset[0][0] == b"%d" % n
    s3.put({"0.tar": tar_of({"c/a.jpg": b"A", "c/b.jpg": b"B"})}, "other/")
    index = with_column(build_index("s3://data/other/"), "key", lambda keys: [keys[0]] * 2)
    for row, expected in enumerate([b"A", b"B"]):
        with S3ImageDataset(index, decoder=bytes, cache=cache) as dataset:
            assert dataset[row][0] == expected


def test_a_row_group_is_fetched_once_and_fills_the_cache(s3, tmp_path):
    cache = Cache(ram=0, disk="50MB", dir=tmp_path)
    dataset = opened(s3, {"a.parquet": ARCHIVES["snappy.parquet"]}, cache=cache)
    assert [dataset[row][0] for row in (0, 30, 13, 47)] == [PHOTOS[row] for row in (0, 30, 13, 47)]
    assert first_attempts(dataset) == 4 + 1  # One is for the footer.
    finish_writing(dataset)
    dataset.close()
    assert files_by_row(DataLoader(dataset, 7, shuffle=True, num_workers=0)) == PHOTOS
    assert first_attempts(dataset) == 5


def test_a_long_parquet_footer_and_a_struct_column(s3):
    table = pa.table({"image": [{"path": "x", "bytes": file} for file in PHOTOS]})
    table = table.replace_schema_metadata({"notes": random.Random(0).randbytes(100_000).hex()})
    dataset = opened(s3, {"a.parquet": parquet_of(table, compression="zstd", row_group_size=20)})
    assert [file for file, _ in dataset.__getitems__(range(48))] == PHOTOS


def test_a_full_shuffle_of_row_groups_without_a_cache_warns_and_names_blocks(s3):
    index = opened(s3, {"a.parquet": ARCHIVES["snappy.parquet"]}).index
    for loader in (DataLoader, torch.utils.data.DataLoader):
        with pytest.warns(S3StreamWarning, match='shuffle="blocks"') as caught:
            list(loader(opened(s3, {}, index=index), 16, shuffle=True, num_workers=0))
        assert len(caught) == 1
    large = Index.from_table(pa.concat_tables([index.table] * 10))
    with pytest.warns(S3StreamWarning, match="room for all"):
        next(
            iter(DataLoader(opened(s3, {}, index=large, cache=Cache(disk="100KB")), 16, True, num_workers=0))
        )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for shuffle in (False, "blocks"):
            assert files_by_row(DataLoader(opened(s3, {}, index=index), 16, shuffle, num_workers=0)) == PHOTOS


def test_the_row_groups_that_are_kept_count_with_their_unpacked_size(tmp_path):
    with pq.ParquetWriter(
        tmp_path / "a.parquet", pa.schema({"image": pa.binary()}), compression="zstd"
    ) as file:
        for _ in range(12):
            file.write_table(pa.table({"image": [b"small", bytes(40 << 20)]}))
    with S3ImageDataset(build_index(tmp_path / "a.parquet"), decoder=len, target=None) as dataset:
        tracemalloc.start()
        try:
            assert dataset.__getitems__(range(0, 24, 2)) == [5] * 12
            wait_until(lambda: tracemalloc.get_traced_memory()[0] < 256 << 20)  # Trimming follows delivery.
        finally:
            tracemalloc.stop()


def test_an_unreadable_row_group_is_fetched_only_twice_and_spoils_only_its_rows(s3):
    dataset = opened(s3, {"a.parquet": ARCHIVES["snappy.parquet"]})
    start = dataset.index.table["offset"][12].as_py()
    stored = s3.objects["train/a.parquet"]
    stored.body = stored.body[:start] + b"\xff" * 40 + stored.body[start + 40 :]
    for row in range(12, 24):
        with pytest.raises(DecodeError, match=mentions(f"a.parquet/{row}", "row group")):
            dataset[row]
    assert first_attempts(dataset) == 2 * 2
    assert dataset[24][0] == PHOTOS[24]


@each_archive
def test_an_archive_that_changed_or_is_gone(s3, name):
    dataset = opened(s3, {name: ARCHIVES[name]})
    for body in (ARCHIVES[name][::-1], ARCHIVES[name][:100], ARCHIVES[name] + bytes(512)):
        s3.put({name: body})
        with pytest.raises(ChangedObjectError, match=mentions(name, "changed")):
            dataset.__getitems__([40, 41])
    s3.objects.clear()
    with pytest.raises(MissingObjectError, match=name):
        dataset[40]
    s3.put({name: ARCHIVES[name]})
    assert dataset[40][0] == PHOTOS[40]


@pytest.mark.parametrize("reply", ["whole", "start", "other range"])
def test_a_server_that_ignores_range_gives_no_wrong_bytes(s3, reply):
    dataset = opened(s3, {"a.tar": ARCHIVES["a.tar"]}, s3=S3Options(retry_for=0.2))
    stored, length = s3.objects["train/a.tar"], len(PHOTOS[7])
    headers = {"ETag": f'"{stored.etag}"'}
    s3.intercept = lambda request: {
        "whole": Response(200, stored.body, headers),
        "start": Response(200, stored.body[:length], headers),
        "other range": Response(
            206, stored.body[:length], headers | {"Content-Range": f"bytes 0-{length - 1}/{len(stored.body)}"}
        ),
    }[reply]
    with pytest.raises(S3StreamError, match=mentions("range")):
        dataset[7]


@pytest.mark.parametrize("name", ["stored.zip", "deflated.zip"])
def test_a_zip_member_is_checked_against_its_crc_and_fetched_again(s3, name):
    dataset = opened(s3, {name: ARCHIVES[name]})
    s3.script({"fault": "flip"})
    assert dataset[5][0] == PHOTOS[5]
    assert first_attempts(dataset) == 2
    wrong = S3ImageDataset(with_column(dataset.index, "crc32", lambda crcs: crcs[::-1]), decoder=bytes)
    with pytest.raises(DecodeError, match=mentions(f"{name}/cat/05.jpg", "CRC")):
        wrong[5]


def test_a_member_that_unpacks_past_its_size_or_the_limit_is_a_bad_sample(s3):
    index = opened(s3, {"a.zip": zip_of({"c/0.jpg": bytes(50_000_000)}, zipfile.ZIP_DEFLATED)}).index
    tracemalloc.start()
    try:
        with pytest.raises(BadSampleError, match="more than the stated 1,000 bytes"):
            S3ImageDataset(with_column(index, "size", lambda _: [1000]), decoder=bytes)[0]
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    s3.clear_log()
    with pytest.raises(BadSampleError, match=mentions("a.zip/c/0.jpg", "1 GiB")):
        S3ImageDataset(with_column(index, "size", lambda _: [2 << 30]), decoder=bytes)[0]
    assert not s3.requests


def test_objects_with_gzip_encoding_are_unpacked_one_at_a_time(s3):
    packed = StoredObject(gzip.compress(bytes(8_000_000)), headers={"Content-Encoding": "gzip"})
    dataset = dataset_of(s3, {f"c/{n}.bin": packed for n in range(20)}, decoder=len)
    tracemalloc.start()
    try:
        assert [size for size, _ in dataset.__getitems__(range(20))] == [8_000_000] * 20
        assert tracemalloc.get_traced_memory()[1] < 40_000_000
    finally:
        tracemalloc.stop()


def test_leaving_a_batch_cancels_its_shared_get(s3):
    dataset = opened(s3, {"a.tar": ARCHIVES["a.tar"]})
    s3.hold_until(lambda: False)
    with dataset.__sample_reader__().batch([1, 2, 3]):
        wait_until(lambda: s3.unanswered)
    s3.wait_until_idle()
    assert not s3.unanswered


@pytest.mark.parametrize("name", ["deflated.zip", "snappy.parquet"])
def test_check_and_the_doctor_decode_members(s3, tmp_path, name):
    s3.put({name: ARCHIVES[name]})
    build_index(SOURCE, tmp_path / "index")
    checked = cli_here("check", tmp_path / "index", "--decode")
    assert checked.returncode == 0 and "48 of 48" in checked.stdout and "not decoded" not in checked.stdout
    report = json.loads(cli_here("doctor", tmp_path / "index", "--json", "--dir", tmp_path).stdout)
    assert report["figures"]["decoding"]["height"] == 20 and report["trial"]
    assert "shuffle='blocks'" in report["code"]
