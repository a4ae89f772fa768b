"""The cache's budgets, how processes and datasets share it, and what it keeps when it is full."""

import logging
import os
import pickle
import shutil
import time

import pytest
from torch.utils.data import DataLoader, get_worker_info

import s3stream
from benchmarks.servers.slow_s3 import Latency
from s3stream import Cache, Index, S3ImageDataset, S3Options, S3StreamWarning, build_index
from s3stream.cache import entry, maintenance
from s3stream.cache.session import RECENT_WRITES_TIMEOUT
from s3stream.errors import UsageError
from s3stream.store.services.s3.route import find_route
from tests.support.caching import (
    cached,
    du,
    entries,
    epoch,
    finish_writing,
    in_ram,
    on_disk,
    room_for,
    upload,
    wait_until_ram_is_freed,
)
from tests.support.data import ROOT, SOURCE, dataset_of, numbered, python
from tests.support.servers import ThreadedS3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("16GB", 16 * 10**9), (" 1.5 tb ", 15 * 10**11), ("2GiB", 2 << 30), ("500M", 5 * 10**8), ("0", 0),
        ("16.0 GB", 16 * 10**9), ("123", 123), ("64 kB", 64_000), (16e9, 16 * 10**9), (0, 0), (4096, 4096),
    ],
)  # fmt: skip
def test_budgets_are_parsed(given, expected):
    assert (Cache(ram=given).ram, Cache(disk=given).disk) == (expected, expected)


@pytest.mark.parametrize(
    "wrong",
    ["16 gigs", -1, "-1GB", "", "GB", "1,5GB", "50%", 0.5, "0.5", True, None, float("inf"), float("nan")],
)
def test_a_wrong_budget_is_refused_at_once(wrong):
    for tier in ("ram", "disk"):
        with pytest.raises(UsageError, match=f'{tier} must be .*"16GB"'):
            Cache(**{tier: wrong})


def test_other_invalid_settings_are_refused(s3):
    for wrong, message in [
        ({"store": "png"}, "store must"),
        ({"dir": 3}, "dir must"),
        ({"dir": ""}, "dir must"),
    ]:
        with pytest.raises(UsageError, match=message):
            Cache(**wrong)
    with pytest.raises(UsageError, match=r"not a URL\.$"):
        Cache(dir="s3://user:secret@bucket/cache")
    with pytest.raises(UsageError, match="cache must be True, None or a Cache"):
        cached(upload(s3, 1), "16GB")
    with pytest.raises(AttributeError):
        Cache().ram = 1
    assert pickle.loads(pickle.dumps(Cache(ram="1GB"))) == Cache(ram=10**9)


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("workers", [0, 2])
def test_with_room_for_everything_the_second_epoch_makes_no_get(s3, tmp_path, tier, workers):
    with cached(upload(s3, 40), Cache(**{tier: room_for(40)}, dir=tmp_path)) as dataset:
        assert [epoch(dataset, workers), epoch(dataset)] == [40, 0]
        stats = dataset.stats()
        assert stats[f"{tier}_hits"] == stats.ram_hits + stats.disk_hits == 40


def test_a_spawned_worker_fills_both_tiers(s3, tmp_path):
    with cached(upload(s3, 20), Cache(ram="9MB", disk="9MB", dir=tmp_path)) as dataset:
        assert [epoch(dataset, 1, multiprocessing_context="spawn"), epoch(dataset)] == [20, 0]
        assert dataset.stats().ram_hits == len(entries(on_disk(tmp_path))) == 20


def test_a_batch_ends_only_when_its_entries_are_written_or_the_wait_has_timed_out(s3, tmp_path):
    with cached(upload(s3, 4), Cache(disk="9MB", dir=tmp_path)) as dataset:
        started = time.monotonic()
        dataset.__getitems__(range(4))
        written = sum(map(entry.is_published, entries(on_disk(tmp_path))))
        assert written == 4 or time.monotonic() - started >= RECENT_WRITES_TIMEOUT


def collate_once_written(samples):
    """Make a worker wait for its writes as it would on an idle machine, but with no short timeout."""
    finish_writing(get_worker_info().dataset)
    return samples


@pytest.mark.parametrize("loader_class", [DataLoader, s3stream.DataLoader], ids=["torch", "s3stream"])
def test_persistent_workers_share_their_entries_so_each_object_costs_one_get(s3, tmp_path, loader_class):
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": collate_once_written}
    with cached(upload(s3, 64), Cache(ram="9MB", dir=tmp_path)) as dataset:
        s3.latency = Latency(20, stall_rate=0)
        loader = loader_class(dataset, 4, shuffle=True, **options)
        assert len([*loader, *loader]) == 32
        del loader
        stats = dataset.stats()
        assert 64 <= stats.requests <= 64 + stats.hedges and stats.ram_hits >= 64


def test_a_second_job_needs_neither_s3_nor_credentials(tmp_path, monkeypatch):
    program = """
import sys
from torch.utils.data import DataLoader
from s3stream import Cache
from tests.support.caching import cached, epoch
dataset = cached(sys.argv[1], Cache(ram="50MB", disk="50MB", dir=sys.argv[2]))
print(epoch(dataset, 2), epoch(dataset, 2), dataset.stats().disk_hits, dataset.stats().ram_hits)
loader = DataLoader(dataset, 16, num_workers=2, persistent_workers=True)  # They still run at exit.
assert [n for numbers, _ in loader for n in numbers.tolist()] == list(range(30))
"""
    with ThreadedS3() as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        upload(s3, 30).save(tmp_path / "index")
        assert python(program, tmp_path / "index", tmp_path) == "30 0 0 30\n"
    wait_until_ram_is_freed(tmp_path)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert python(program, tmp_path / "index", tmp_path) == "0 0 30 30\n"


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_cache_with_room_for_half_of_the_data_hits_half_of_the_time(s3, tmp_path, tier):
    index = upload(s3, 80)
    budget = sum(index.table["size"].to_pylist()) // 2
    with cached(index, Cache(**{tier: budget}, dir=tmp_path)) as dataset:
        first, *later = (epoch(dataset, workers) for workers in (2, 2, 0))
        assert first == 80 and later[0] == later[1] <= 0.55 * 80
        assert 0.95 * budget < du(tmp_path if tier == "disk" else in_ram(tmp_path).path) <= budget


def test_the_two_tiers_together_hold_what_neither_can_alone(s3, tmp_path):
    index, cache = upload(s3, 60), Cache(ram=room_for(31), disk=room_for(31), dir=tmp_path)
    with cached(index, cache) as dataset:
        assert [epoch(dataset, 2), epoch(dataset, 2)] == [60, 0]
    with cached(index, cache) as dataset:
        assert [epoch(dataset), epoch(dataset)] == [60 - len(entries(on_disk(tmp_path))), 0]


def test_hits_are_copied_from_disk_to_ram_and_from_ram_to_disk(s3, tmp_path):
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
    wait_until_ram_is_freed(tmp_path)
    assert not os.listdir(tmp_path)
    assert [epoch(first), epoch(first, 2)] == [20, 0]  # Reading reopens it.
    first.close()
    wait_until_ram_is_freed(tmp_path)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_open_datasets_do_not_evict_each_other(s3, tmp_path, tier):
    cache = Cache(**{tier: room_for(30)}, dir=tmp_path)
    with cached(upload(s3, 50), cache) as train, cached(upload(s3, 10, "val/"), cache) as val:
        assert epoch(val) == 10
        fetched = [epoch(dataset, 2) for dataset in (train, val, train, val)]
    assert fetched == [50, 0, 30, 0]


def test_a_dataset_is_open_before_its_first_read(s3, tmp_path):
    cache, index = Cache(disk=room_for(30), dir=tmp_path), upload(s3, 20, "val/")
    with cached(index, cache) as val:
        epoch(val)
    with cached(index, cache) as val, cached(upload(s3, 50), cache) as train:
        assert [epoch(train, 2), epoch(val)] == [50, 0]


def test_closed_datasets_are_evicted_least_recently_used_first(s3, tmp_path):
    cache = Cache(disk=room_for(41), dir=tmp_path)
    indexes = {name: upload(s3, 20, f"{name}/") for name in "abc"}

    def fetched(name):
        with cached(indexes[name], cache) as dataset:
            return epoch(dataset)

    assert [fetched(name) for name in "abacac"] == [20, 20, 0, 20, 0, 0]
    assert fetched("b") >= 19 and du(tmp_path) <= cache.disk


def test_evicting_a_closed_dataset_keeps_the_entries_that_an_open_one_shares(s3, tmp_path):
    cache, table = Cache(disk=room_for(40), dir=tmp_path), upload(s3, 60).table
    with cached(Index.from_table(table[:40]), cache) as old:
        epoch(old)
    with cached(Index.from_table(table[20:]), cache) as new:
        assert [epoch(new, 2), epoch(new)] == [20, 0]


def test_entries_are_reused_by_a_new_index_and_by_another_prefix(s3, tmp_path):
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


def test_overwritten_versions_are_evicted_before_an_older_dataset(s3, tmp_path):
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


def test_the_largest_budget_of_the_open_datasets_applies(s3, tmp_path):
    train, val = upload(s3, 40), upload(s3, 10, "val/")
    with cached(train, Cache(disk=room_for(5), dir=tmp_path)) as small:
        with cached(val, Cache(disk=room_for(50), dir=tmp_path)):
            assert [epoch(small), epoch(small)] == [40, 0]
        with cached(val, Cache(disk=room_for(5), dir=tmp_path)) as late:
            assert [epoch(late), epoch(late), epoch(small)] == [10, 10, 0]  # No admission, and no eviction.
            small.close()
            assert [epoch(late), epoch(late)] == [10, 5] and du(tmp_path) <= room_for(5)


def test_small_objects_count_by_the_blocks_that_they_take(s3, tmp_path):
    with dataset_of(s3, numbered(200), decoder=int, cache=Cache(disk=500_000, dir=tmp_path)) as dataset:
        epoch(dataset)
    assert 450_000 < du(tmp_path) <= 500_000 and maintenance.usage(on_disk(tmp_path)).bytes == du(tmp_path)


def test_misses_among_hits_are_still_fetched_together(s3, tmp_path):
    with cached(upload(s3, 32), Cache(disk="9MB", dir=tmp_path)) as dataset:
        dataset.__getitems__(range(0, 32, 2))
        s3.clear_log()
        s3.hold_until_in_flight_and_linger(16)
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


def test_cache_true_chooses_budgets_and_logs_them(s3, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level("INFO", "s3stream")
    with cached(upload(s3, 10), True) as dataset:
        assert [epoch(dataset), epoch(dataset)] == [10, 0]
        assert "cache=True chose Cache(ram=" in caplog.text and "of RAM" in repr(dataset)
        dir = tmp_path / "s3stream"
        assert 0 < maintenance.usage(in_ram(dir)).budget < shutil.disk_usage("/dev/shm").total
        assert (maintenance.usage(on_disk(dir)).budget or 0) < shutil.disk_usage(tmp_path).free


def test_a_cache_in_format_1_still_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    stored = ROOT / "tests" / "formats" / "cache-v1"
    shutil.copytree(stored / "tier", on_disk(tmp_path).path)
    cache = Cache(disk="1MB", dir=tmp_path)
    assert [data for data, _ in S3ImageDataset(stored / "index.parquet", decoder=bytes, cache=cache)] == [
        b"1",
        b"22",
    ]
    # Nothing says which code made the stored results, so they are made again from the stored files.
    options = {"decoder": int, "preprocess": str, "preprocess_key": "v1", "cache": cache}
    datasets, _ = maintenance.datasets(on_disk(tmp_path))
    assert sorted(sum(form.entries for form in dataset.forms) for dataset in datasets) == [2, 4]
    assert [value for value, _ in S3ImageDataset(stored / "index.parquet", **options)] == ["1", "22"]


def test_an_unpickled_dataset_keeps_its_ram_tier_and_a_closed_one_warns(s3, tmp_path, capfd):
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
