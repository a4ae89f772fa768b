"""Budgets, sharing, and what is kept when there is not room for everything."""

import logging
import os
import pickle
import shutil

import pytest
from torch.utils.data import DataLoader

from s3stream import Cache, Index, S3ImageDataset, S3Options, S3StreamWarning, build_index
from s3stream.cache import maintenance
from s3stream.errors import UsageError
from s3stream.store.route import find_route
from tests.caching import (
    ENTRY,
    OVERHEAD,
    TURNS_FOR_A_PROMPT_WRITE,
    cached,
    du,
    entries,
    epoch,
    in_ram,
    on_disk,
    upload,
)
from tests.data import ROOT, SOURCE, numbered, python
from tests.servers import ThreadedS3


def room_for(count):
    return count * ENTRY + OVERHEAD


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("16GB", 16 * 10**9), (" 1.5 tb ", 15 * 10**11), ("2GiB", 2 << 30), ("500M", 5 * 10**8), ("0", 0),
        ("16.0 GB", 16 * 10**9), ("123", 123), ("64 kB", 64_000), (16e9, 16 * 10**9), (0, 0), (4096, 4096),
    ],
)  # fmt: skip
def test_budgets_as_people_write_them(given, meant):
    assert (Cache(ram=given).ram, Cache(disk=given).disk) == (meant, meant)


@pytest.mark.parametrize(
    "wrong",
    ["16 gigs", -1, "-1GB", "", "GB", "1,5GB", "50%", 0.5, "0.5", True, None, float("inf"), float("nan")],
)
def test_a_wrong_budget_is_refused_at_once(wrong):
    for tier in ("ram", "disk"):
        with pytest.raises(UsageError, match=f'{tier} must be .*"16GB"'):
            Cache(**{tier: wrong})


def test_other_wrong_settings(s3):
    for wrong, said in [
        ({"store": "png"}, "store must"),
        ({"dir": 3}, "dir must"),
        ({"dir": ""}, "dir must"),
    ]:
        with pytest.raises(UsageError, match=said):
            Cache(**wrong)
    with pytest.raises(UsageError, match=r"not a URL\.$"):
        Cache(dir="s3://user:secret@bucket/cache")
    with pytest.raises(UsageError, match="cache must be True, None or a Cache"):
        cached(upload(s3, 1), "16GB")
    with pytest.raises(AttributeError):
        Cache().ram = 1
    assert pickle.loads(pickle.dumps(Cache(ram="1GB"))) == Cache(ram=10**9)


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_with_room_for_everything_the_second_epoch_makes_no_get(s3, tmp_path, tier, workers, start):
    with cached(upload(s3, 100), Cache(**{tier: room_for(100)}, dir=tmp_path)) as dataset:
        assert [epoch(dataset, workers, multiprocessing_context=start), epoch(dataset)] == [100, 0]
        stats = dataset.stats()
        assert getattr(stats, f"{tier}_hits") == stats.ram_hits + stats.disk_hits == 100


def test_persistent_workers_read_what_the_other_has_just_written(s3, tmp_path):
    def hits(turn):
        with cached(upload(s3, 64), Cache(disk="1GB", dir=tmp_path / str(turn))) as dataset:
            loader = DataLoader(dataset, 8, shuffle=True, num_workers=2, persistent_workers=True)
            assert len([*loader, *loader]) == 16
            del loader
            return dataset.stats().disk_hits

    assert 64 in map(hits, TURNS_FOR_A_PROMPT_WRITE)


def test_a_second_job_needs_neither_s3_nor_credentials(tmp_path, monkeypatch):
    program = """
import sys
from torch.utils.data import DataLoader
from s3stream import Cache
from tests.caching import cached
dataset = cached(sys.argv[1], Cache(ram="50MB", disk="50MB", dir=sys.argv[2]))
loader = DataLoader(dataset, 16, num_workers=2, persistent_workers=True)
for _ in range(int(sys.argv[3])):
    assert [n for numbers, _ in loader for n in numbers.tolist()] == list(range(50))
    if dataset.stats().ram_hits:
        break
del loader  # Workers that are still there at exit are killed, with whatever they have yet to write.
stats = dataset.stats()
print(min(stats.requests, 50), stats.disk_hits > 0, stats.ram_hits > 0)
"""
    with ThreadedS3() as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        upload(s3, 50).save(tmp_path / "index")
        assert python(program, tmp_path / "index", tmp_path, 1) == "50 False False\n"
    assert not in_ram(tmp_path).path.exists()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert python(program, tmp_path / "index", tmp_path, 2000) == "0 True True\n"


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_with_room_for_half_half_of_the_reads_hit(s3, tmp_path, tier):
    index = upload(s3, 200)
    budget = sum(index.table["size"].to_pylist()) // 2
    with cached(index, Cache(**{tier: budget}, dir=tmp_path)) as dataset:
        first, *later = (epoch(dataset, workers) for workers in (2, 2, 0, 2))
        assert first == 200 and later[0] == later[1] == later[2] <= 0.55 * 200
        assert 0.95 * budget < du(tmp_path if tier == "disk" else in_ram(tmp_path).path) <= budget


def test_the_tiers_add_up(s3, tmp_path):
    index, cache = upload(s3, 120), Cache(ram=room_for(62), disk=room_for(62), dir=tmp_path)
    with cached(index, cache) as dataset:
        assert [epoch(dataset, 2), epoch(dataset, 2)] == [120, 0]
    with cached(index, cache) as dataset:
        assert [epoch(dataset), epoch(dataset)] == [120 - len(entries(on_disk(tmp_path))), 0]


def test_the_disk_warms_ram_and_ram_fills_the_disk(s3, tmp_path):
    index = upload(s3, 40)
    with cached(index, Cache(ram="9MB", dir=tmp_path)) as in_ram_alone:
        epoch(in_ram_alone)
        with cached(index, Cache(ram="9MB", disk="9MB", dir=tmp_path)) as both:
            assert epoch(both) == 0
    with cached(index, Cache(ram="9MB", disk="9MB", dir=tmp_path)) as both:
        assert [epoch(both, 2), epoch(both, 2)] == [0, 0]
        assert (both.stats().disk_hits, both.stats().ram_hits) == (40, 40)


def test_ram_is_freed_with_its_last_user(s3, tmp_path):
    index, cache = upload(s3, 20), Cache(ram="9MB", dir=tmp_path)
    first, second = cached(index, cache), cached(index, cache)
    epoch(first, 2)
    first.close()
    assert epoch(second) == 0
    del second
    assert not in_ram(tmp_path).path.exists() and not os.listdir(tmp_path)
    assert [epoch(first), epoch(first, 2)] == [20, 0]  # Reading reopens it.
    first.close()
    assert not in_ram(tmp_path).path.exists()


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_training_and_validation_do_not_drive_each_other_out(s3, tmp_path, tier):
    cache = Cache(**{tier: room_for(60)}, dir=tmp_path)
    with cached(upload(s3, 100), cache) as train, cached(upload(s3, 20, "val/"), cache) as val:
        assert epoch(val) == 20
        fetched = [epoch(dataset, 2) for dataset in (train, val, train, val, train)]
    assert fetched == [100, 0, 60, 0, 60]


def test_a_dataset_is_open_before_its_first_read(s3, tmp_path):
    cache, index = Cache(disk=room_for(30), dir=tmp_path), upload(s3, 20, "val/")
    with cached(index, cache) as val:
        epoch(val)
    with cached(index, cache) as val, cached(upload(s3, 50), cache) as train:
        assert [epoch(train, 2), epoch(val)] == [50, 0]


def test_closed_datasets_go_least_recently_used_first(s3, tmp_path):
    cache = Cache(disk=room_for(41), dir=tmp_path)
    indexes = {name: upload(s3, 20, f"{name}/") for name in "abc"}

    def fetched(name):
        with cached(indexes[name], cache) as dataset:
            return epoch(dataset)

    assert [fetched(name) for name in "abacac"] == [20, 20, 0, 20, 0, 0]
    assert fetched("b") >= 19 and du(tmp_path) <= cache.disk


def test_a_closed_part_of_the_same_prefix_goes_and_a_shared_part_stays(s3, tmp_path):
    cache, table = Cache(disk=room_for(40), dir=tmp_path), upload(s3, 60).table
    with cached(Index.from_table(table[:40]), cache) as old:
        epoch(old)
    with cached(Index.from_table(table[20:]), cache) as new:
        assert [epoch(new, 2), epoch(new)] == [20, 0]


def test_entries_outlive_indexing_again_and_serve_any_prefix(s3, tmp_path):
    cache = Cache(disk="9MB", dir=tmp_path)
    with cached(upload(s3, 10), cache) as dataset:
        epoch(dataset)
    upload(s3, 12)
    for source, new in (("s3://data/", 2), (f"{SOURCE}c/", 0)):
        with cached(build_index(source, include="*"), cache) as dataset:
            assert epoch(dataset) == new


def test_an_overwritten_object_is_never_served_stale(s3, tmp_path):
    def dataset(bodies):
        s3.put(dict(zip(numbered(len(bodies)), bodies, strict=True)))
        return S3ImageDataset(
            build_index(SOURCE, include="*"), decoder=int, cache=Cache(disk="9MB", dir=tmp_path)
        )

    with dataset([b"1", b"2"]) as old:
        epoch(old)
        with dataset([b"1", b"3"]) as new:
            assert [epoch(new), epoch(new), epoch(old)] == [1, 0, 0]
            assert (old[1][0], new[1][0]) == (2, 3)


def test_overwritten_versions_go_before_an_older_dataset(s3, tmp_path):
    cache, oldest = Cache(disk=room_for(41), dir=tmp_path), upload(s3, 20, "other/")
    for index in (oldest, upload(s3, 20)):
        with cached(index, cache) as dataset:
            epoch(dataset)
    for stored in s3.objects.values():
        stored.etag += "-2"
    with cached(build_index(SOURCE, include="*"), cache) as dataset:
        assert [epoch(dataset), epoch(dataset)] == [20, 0]
    with cached(oldest, cache) as dataset:
        assert epoch(dataset) == 0


def test_the_same_key_on_another_server_is_another_object(s3, tmp_path):
    index, cache = upload(s3, 3), Cache(disk="9MB", dir=tmp_path)
    with ThreadedS3() as other, cached(index, cache) as here:
        other.objects = s3.objects
        with cached(index, cache, s3=S3Options(endpoint_url=other.url)) as there:
            assert [epoch(here), epoch(there)] == [3, 3]


def test_aws_is_one_service_in_every_region(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    regions = ("us-east-1", "eu-west-3", "cn-north-1", "us-gov-west-1")
    services = [find_route("b", S3Options(region=region)).service for region in regions]
    assert services == ["aws", "aws", "aws-cn", "aws-us-gov"]


def test_rows_without_an_etag_are_not_cached(s3, tmp_path):
    table = upload(s3, 3).table
    index = Index.from_table(table.set_column(3, "etag", [["", None, table["etag"][2].as_py()]]))
    with pytest.warns(S3StreamWarning, match="2 rows have no ETag"):
        dataset = cached(index, Cache(disk="9MB", dir=tmp_path))
    assert [epoch(dataset), epoch(dataset)] == [3, 2]


def test_the_largest_running_budget_holds(s3, tmp_path):
    train, val = upload(s3, 40), upload(s3, 10, "val/")
    with cached(train, Cache(disk=room_for(5), dir=tmp_path)) as small:
        with cached(val, Cache(disk=room_for(50), dir=tmp_path)):
            assert [epoch(small), epoch(small)] == [40, 0]
        with cached(val, Cache(disk=room_for(5), dir=tmp_path)) as late:
            assert [epoch(late), epoch(late), epoch(small)] == [10, 10, 0]  # No admission, and no eviction.
            small.close()
            assert [epoch(late), epoch(late)] == [10, 5] and du(tmp_path) <= room_for(5)


def test_small_objects_count_by_the_blocks_that_they_take(s3, tmp_path):
    s3.put(numbered(300))
    with S3ImageDataset(
        build_index(SOURCE, include="*"), decoder=int, cache=Cache(disk=500_000, dir=tmp_path)
    ) as d:
        epoch(d)
    assert 450_000 < du(tmp_path) <= 500_000 and maintenance.usage(on_disk(tmp_path)).bytes == du(tmp_path)


def test_misses_among_hits_are_still_fetched_together(s3, tmp_path):
    with cached(upload(s3, 32), Cache(disk="9MB", dir=tmp_path)) as dataset:
        dataset.__getitems__(range(0, 32, 2))
        s3.counts.clear()
        s3.wait_for_a_crowd(16)
        rows = [0, 1, 1, 0, *range(32)]
        assert [value for value, _ in dataset.__getitems__(rows)] == rows
        assert s3.counts["most objects at once"] == 16


def test_a_copy_of_the_folder_is_a_cache_too(s3, tmp_path):
    index = upload(s3, 10)
    with cached(index, Cache(disk="9MB", dir=tmp_path / "a")) as dataset:
        epoch(dataset)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with cached(index, Cache(disk="9MB", dir=tmp_path / "b")) as dataset:
        assert epoch(dataset) == 0


def test_true_picks_budgets_and_logs_them(s3, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level("INFO", "s3stream")
    with cached(upload(s3, 10), True) as dataset:
        assert [epoch(dataset), epoch(dataset)] == [10, 0]
        assert "cache=True chose Cache(ram=" in caplog.text and "of RAM" in repr(dataset)
        assert (
            0 < maintenance.usage(in_ram(tmp_path / "s3stream")).budget < shutil.disk_usage("/dev/shm").total
        )
        assert (maintenance.usage(on_disk(tmp_path / "s3stream")).budget or 0) < shutil.disk_usage(
            tmp_path
        ).free


def test_a_cache_in_format_1_still_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    stored = ROOT / "tests" / "formats" / "cache-v1"
    shutil.copytree(stored / "tier", on_disk(tmp_path).path)
    cache = Cache(disk="1MB", dir=tmp_path)
    assert [data for data, _ in S3ImageDataset(stored / "index.parquet", decoder=bytes, cache=cache)] == [
        b"1",
        b"22",
    ]
    options = {"decoder": int, "preprocess": lambda _: 1 / 0, "preprocess_key": "v1", "cache": cache}
    value = S3ImageDataset(stored / "index.parquet", **options)[1][0]
    assert (value["array"].tolist(), value["tensor"].tolist(), value["rest"]) == (
        [[22, 1]],
        [22.0],
        (b"x", [None]),
    )
    assert (value["image"].mode, value["image"].tobytes()) == ("L", bytes([22, 22]))
    assert sorted(
        sum(form.entries for form in each.forms) for each in maintenance.datasets(on_disk(tmp_path))[0]
    ) == [2, 4]


def test_a_pickled_dataset_holds_ram_between_epochs_and_a_closed_one_says_that_it_does_not(
    s3, tmp_path, capfd
):
    with cached(upload(s3, 20), Cache(ram="9MB", dir=tmp_path)) as original:
        pickled = pickle.dumps(original)
    with pickle.loads(pickled) as copy:
        assert [epoch(copy, 2), epoch(copy, 2)] == [20, 0]
    epoch(
        original,
        1,
        worker_init_fn=lambda _: logging.getLogger("s3stream").addHandler(logging.StreamHandler()),
    )
    assert "the dataset was closed" in capfd.readouterr().err


def test_a_cache_with_no_budget_warns(s3, tmp_path):
    with pytest.warns(S3StreamWarning, match="no budget"):
        assert epoch(cached(upload(s3, 1), Cache(dir=tmp_path))) == 1


def test_a_full_cache_takes_entries_again_as_soon_as_a_dataset_closes(s3, tmp_path):
    cache = Cache(disk=room_for(10), dir=tmp_path)
    with cached(upload(s3, 10, "val/"), cache) as val, cached(upload(s3, 10), cache) as train:
        assert [epoch(val), epoch(train), epoch(train)] == [10, 10, 10]
        val.close()
        assert [epoch(train), epoch(train)] == [10, 0]
