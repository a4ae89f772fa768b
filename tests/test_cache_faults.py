"""A cache problem is a miss and one warning: it never fails training, and never changes a sample."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
from filelock import FileLock
from torch.utils.data import DataLoader

from s3stream import Cache, S3ImageDataset, S3StreamWarning, build_index, machine
from s3stream.cache import maintenance
from tests.caching import (
    ENTRY,
    OVERHEAD,
    cached,
    du,
    entries,
    epoch,
    finish_writing,
    in_ram,
    on_disk,
    upload,
    with_small_mount,
)
from tests.conftest import wait_until
from tests.data import ROOT, SOURCE, numbered

OPENING = """
import sys, warnings
from s3stream import Cache
from tests.caching import cached, epoch
warnings.simplefilter("always")
"""


def flip(path, at):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


DAMAGE = {
    "a flipped bit": lambda path, _: flip(path, 1000),
    "a flipped checksum": lambda path, _: flip(path, path.stat().st_size - 1),
    "cut short": lambda path, _: os.truncate(path, 5000),
    "almost nothing": lambda path, _: os.truncate(path, 3),
    "grown": lambda path, _: path.write_bytes(path.read_bytes() + b"x" * 9000),
    "another entry": lambda path, other: path.write_bytes(other),
}


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_entries_are_fetched_together_and_replaced(s3, tmp_path, tier, damage):
    budget = 17 * ENTRY + OVERHEAD
    with cached(upload(s3, 17), Cache(**{tier: budget}, dir=tmp_path)) as dataset:
        epoch(dataset)
        folder = (in_ram if tier == "ram" else on_disk)(tmp_path)
        sound, *others = entries(folder)
        for path in others:
            damage(path, sound.read_bytes())
        s3.counts.clear()
        s3.wait_for_a_crowd(16)
        with pytest.warns(S3StreamWarning, match="is damaged") as warned:
            assert [value for value, _ in dataset.__getitems__(range(17))] == list(range(17))
        assert (len(warned), s3.counts["most objects at once"], epoch(dataset)) == (1, 16, 0)
        assert du(folder.path) <= budget


@pytest.mark.parametrize("half_written", [b"", bytes(ENTRY - 80), b"0" * 999 + bytes(ENTRY - 1079)], ids=len)
def test_what_a_killed_writer_left_is_a_quiet_miss(s3, tmp_path, half_written):
    with cached(upload(s3, 5), Cache(disk=5 * ENTRY + OVERHEAD, dir=tmp_path)) as dataset:
        epoch(dataset)
        for path in entries(on_disk(tmp_path)):
            path.write_bytes(half_written)
        assert [epoch(dataset), epoch(dataset, 1)] == [5, 0]


def test_damage_in_ram_is_mended_from_the_disk(s3, tmp_path):
    with cached(upload(s3, 1), Cache(ram="9MB", disk="9MB", dir=tmp_path)) as dataset:
        epoch(dataset)
        flip(entries(in_ram(tmp_path))[0], 0)
        with pytest.warns(S3StreamWarning, match="is damaged"):
            assert [epoch(dataset), epoch(dataset, 1)] == [0, 0]
        assert (dataset.stats().disk_hits, dataset.stats().ram_hits) == (1, 1)


def test_a_pipe_in_an_entrys_place_is_not_waited_for(s3, tmp_path):
    with cached(upload(s3, 1), Cache(disk="9MB", dir=tmp_path)) as dataset:
        epoch(dataset)
        (path,) = entries(on_disk(tmp_path))
        path.unlink()
        os.mkfifo(path)
        assert [epoch(dataset), epoch(dataset, 1)] == [1, 0]


@pytest.mark.parametrize("name", ["books", "*.roster", "lock", "?/*"])
@pytest.mark.parametrize(
    "spoil", [os.unlink, lambda path: path.write_bytes(b"[{\xff" * 9)], ids=["gone", "junk"]
)
def test_the_budget_holds_and_is_used_whatever_file_is_lost(s3, tmp_path, name, spoil):
    budget = 20 * ENTRY + OVERHEAD
    with cached(upload(s3, 40), Cache(disk=budget, dir=tmp_path)) as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore", S3StreamWarning)
        dataset.__getitems__(range(10))
        finish_writing(dataset)
        for path in on_disk(tmp_path).path.glob(name):
            spoil(path)
        dataset.__getitems__(range(40))
        epoch(dataset)
        assert epoch(dataset) == 20 and du(tmp_path) <= budget


def test_bytes_that_do_not_decode_are_fetched_past_the_cache(s3, tmp_path):
    s3.put({"c/0.bin": b"1234"})
    options = {"index": build_index(SOURCE, include="*"), "cache": Cache(disk="9MB", dir=tmp_path)}
    s3.script({"body": b"12x4"})
    with S3ImageDataset(decoder=bytes, **options) as lenient:
        assert lenient[0][0] == b"12x4"
    with S3ImageDataset(decoder=int, **options) as strict:
        assert strict[0][0] == 1234
    with S3ImageDataset(decoder=int, **options) as strict:
        assert strict[0][0] == 1234 and strict.stats().requests == 0


def test_an_undecodable_object_is_not_cached(s3, tmp_path):
    s3.put({**numbered(3), "c/bad.bin": b"junk"})
    options = {"on_error": "replace", "max_bad": 1, "cache": Cache(disk="9MB", dir=tmp_path)}
    with S3ImageDataset(build_index(SOURCE, include="*"), decoder=int, **options) as dataset:
        with pytest.warns(S3StreamWarning, match="bad.bin"):
            dataset.__getitems__(range(4))
    assert len(entries(on_disk(tmp_path))) == 3


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_the_folder_deleted_mid_run(s3, tmp_path, tier):
    with cached(upload(s3, 20), Cache(**{tier: "9MB"}, dir=tmp_path / "cache")) as dataset:
        epoch(dataset)
        folder = (in_ram if tier == "ram" else on_disk)(tmp_path / "cache")
        shutil.rmtree(folder.path if tier == "ram" else tmp_path / "cache")
        with pytest.warns(S3StreamWarning, match="was deleted") as warned:
            assert [epoch(dataset), epoch(dataset, 2)] == [20, 0]
        assert sum(each.category is S3StreamWarning for each in warned) == 1
        assert folder.path.stat().st_mode & 0o777 == 0o700


def test_an_idle_dataset_is_open_again_once_the_deleted_folder_is_back(s3, tmp_path):
    cache = Cache(disk="9MB", dir=tmp_path)
    with cached(upload(s3, 2, "val/"), cache):
        shutil.rmtree(on_disk(tmp_path).path)
        with cached(upload(s3, 2), cache):
            wait_until(
                lambda: [each.is_open for each in maintenance.datasets(on_disk(tmp_path))[0]] == [True, True]
            )


def test_a_dir_that_is_a_file(s3, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(S3StreamWarning, match="cannot be written .*directory") as warned:
        dataset = cached(upload(s3, 5), Cache(ram="9MB", disk="9MB", dir=tmp_path / "file"))
        assert [epoch(dataset), epoch(dataset)] == [5, 0]
        dataset.close()
    assert len(warned) == 1 and (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    ("mount", "said"), [("size=1m", "nearly full"), ("nr_inodes=30", "No space"), ("ro", "Read-only")]
)
def test_a_full_or_read_only_disk(s3, tmp_path, mount, said):
    upload(s3, 60).save(tmp_path / "index")
    (tmp_path / "disk").mkdir()
    program = """
dataset = cached(sys.argv[1], Cache(disk="1GB", dir=sys.argv[2]))
print(epoch(dataset, 2), epoch(dataset, 2))
"""
    printed, warned = with_small_mount(
        tmp_path / "disk", mount, OPENING + program, tmp_path / "index", tmp_path / "disk"
    )
    first, second = map(int, printed.split())
    assert first == 60 and (second == 60 if mount == "ro" else 30 < second < 60)
    assert warned.count("S3StreamWarning:") == 1 and said in warned


@pytest.mark.slow
def test_a_small_dev_shm_keeps_room_for_torchs_batches(s3, tmp_path):
    upload(s3, 300).save(tmp_path / "index")
    program = """
import torch
dataset = cached(sys.argv[1], Cache(ram="16GB", dir=sys.argv[2]), transform=lambda _: torch.zeros(100_000))
for _ in range(2):
    for batch in torch.utils.data.DataLoader(dataset, 16, num_workers=2):
        pass
print(dataset.stats().ram_hits)
"""
    printed, warned = with_small_mount(
        "/dev/shm", "size=64m", OPENING + program, tmp_path / "index", tmp_path
    )
    assert 70 < int(printed) < 90
    assert (
        warned.count("S3StreamWarning:") == 1
        and "gets 8.4 MB, not 16.0 GB" in warned
        and "--shm-size" in warned
    )


def test_a_containers_limits_are_found(tmp_path):
    def group(path, **files):
        (tmp_path / path).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / path / name.replace("_", ".", 1)).write_text(f"{text}\n")

    group(
        "pod", memory_max=1000, memory_current=700, memory_stat="inactive_file 200", cpu_max="250000 100000"
    )
    group("pod/job", memory_max="max", memory_current=1, memory_stat="", cpu_max="max 100000")
    group(
        "memory", memory_limit_in_bytes=900, memory_usage_in_bytes=100, memory_stat="total_inactive_file 50"
    )
    group("cpu,cpuacct", cpu_cfs_quota_us=400000, cpu_cfs_period_us=100000)
    v2, v1 = "0::/pod/job", "4:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n2:cpuset:/"
    assert [list(machine.memory_left(each, tmp_path)) for each in (v2, v1)] == [[500], [850]]
    assert [list(machine.core_quotas(each, tmp_path)) for each in (v2, v1)] == [[3], [4]]


@pytest.mark.parametrize(("budget", "said"), [(16, 'holds nothing.*"16GB"'), (40_000, "skips an entry")])
def test_a_budget_below_one_item_is_bypassed(s3, tmp_path, budget, said):
    with pytest.warns(S3StreamWarning, match=said) as warned:
        with cached(upload(s3, 3), Cache(disk=budget, dir=tmp_path)) as dataset:
            assert [epoch(dataset), epoch(dataset)] == [3, 3]
    assert len(warned) == 1 and not entries(on_disk(tmp_path))


def test_batches_do_not_wait_for_writes_and_a_workers_writes_are_not_lost(s3, tmp_path):
    with cached(upload(s3, 64), Cache(disk="9MB", dir=tmp_path)) as dataset:
        lock = FileLock(on_disk(tmp_path).path / "lock")
        lock.acquire()
        batches = iter(DataLoader(dataset, 8, num_workers=2))
        assert len([next(batches) for _ in range(8)]) == 8 and not entries(on_disk(tmp_path))
        lock.release()
        assert next(batches, None) is None and epoch(dataset) == 0


def test_a_lock_that_is_never_given_up_costs_entries_not_the_run(s3, tmp_path):
    s3.put(numbered(40, 4 << 20))  # More than the queue holds.
    dataset = S3ImageDataset(
        build_index(SOURCE, include="*"), decoder=len, cache=Cache(disk="1GB", dir=tmp_path)
    )
    with (
        FileLock(on_disk(tmp_path).path / "lock"),
        pytest.warns(S3StreamWarning, match="stopped taking") as warned,
    ):
        assert sum(map(len, DataLoader(dataset, 16, collate_fn=list))) == 40
    dataset.close()
    assert len(warned) == 1 and 0 < len(entries(on_disk(tmp_path))) <= 16


def test_each_user_has_a_private_folder(s3, tmp_path):
    index, shared = upload(s3, 2), tmp_path / "tmp"
    shared.mkdir()
    shared.chmod(0o1777)
    with cached(index, Cache(ram="9MB", disk="9MB", dir=shared / "cache")) as dataset:
        epoch(dataset)
        for folder in (on_disk(shared / "cache"), in_ram(shared / "cache")):
            assert f"-{os.getuid()}" in folder.path.name and folder.path.stat().st_mode & 0o777 == 0o700
    assert (shared / "cache").stat().st_mode & 0o1777 == 0o1777  # The next user can make theirs.
    planted = on_disk(tmp_path).path
    planted.symlink_to(on_disk(shared / "cache").path)
    with pytest.warns(S3StreamWarning, match="a link, or belongs to another user"):
        with cached(index, Cache(disk="9MB", dir=tmp_path)) as dataset:
            assert epoch(dataset) == 2


@pytest.mark.slow
def test_ram_that_a_killed_job_left_is_reclaimed_by_any_other(s3, tmp_path):
    index = upload(s3, 5)
    index.save(tmp_path / "index")
    program = """
dataset = cached(sys.argv[1], Cache(ram="9MB", dir=sys.argv[2]))
print(epoch(dataset), flush=True)
input()
"""
    command = [sys.executable, "-c", OPENING + program, tmp_path / "index", tmp_path / "a"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with cached(index, Cache(ram="9MB", dir=tmp_path / "a")) as beside:
            assert epoch(beside) == 0
        assert len(entries(in_ram(tmp_path / "a"))) == 5
        job.kill()
    cached(index, Cache(disk="9MB", dir=tmp_path / "b")).close()
    assert not in_ram(tmp_path / "a").path.exists()


@pytest.mark.slow
def test_stress(s3, tmp_path):
    """Jobs on three datasets, killed at random, while entries are damaged and the folders deleted."""
    chance, dir, budget = random.Random(0), tmp_path / "cache", 40 * ENTRY + OVERHEAD
    for name in "abc":
        upload(s3, 60, f"{name}/").save(tmp_path / name)
    folders = [on_disk(dir), in_ram(dir)]
    command = [sys.executable, "-m", "tests.stress_jobs", tmp_path, str(budget)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    most = 0
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as jobs:

        def ask(what):
            print(what, file=jobs.stdin)
            return jobs.stdout.readline().strip()

        try:
            for turn in range(75):
                assert ask("replace one") == "killed"
                paths = [path for folder in folders for path in entries(folder)]
                for path in chance.sample(paths, min(3, len(paths))):
                    spoil = chance.choice([flip, os.truncate, lambda path, _: path.unlink()])
                    # Any other test may free a RAM tier whose leases were deleted.
                    with contextlib.suppress(FileNotFoundError):
                        if size := path.stat().st_size:
                            spoil(path, chance.randrange(size))
                most = max(most, *(du(folder.path) for folder in folders))
                assert ask("go on") == "running"
                if turn % 15 == 7:
                    shutil.rmtree(chance.choice([dir, folders[1].path]), ignore_errors=True)
                elif turn % 15 == 14:
                    maintenance.clear(chance.choice(folders))
            reads, hits = map(int, ask("finish").split())
        finally:
            os.killpg(jobs.pid, signal.SIGKILL)
    assert reads > 1000 and hits > reads / 10
    assert 0.9 * budget < most <= 1.05 * budget
    with cached(tmp_path / "a", Cache(disk=budget, dir=dir)) as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore", S3StreamWarning)
        assert [epoch(dataset) for _ in range(3)][-1] <= 22  # No room has leaked.
    assert not folders[1].path.exists()


def test_a_disk_that_is_full_from_the_start(s3, tmp_path):
    upload(s3, 5).save(tmp_path / "index")
    (tmp_path / "disk").mkdir()
    program = """
import threading
open(sys.argv[2] + "/other", "wb").write(bytes(9_900_000))
with cached(sys.argv[1], Cache(disk="1GB", dir=sys.argv[2])) as dataset:
    print(epoch(dataset), epoch(dataset))
print(threading.active_count())
"""
    disk = tmp_path / "disk"
    printed, warned = with_small_mount(disk, "size=10000000", OPENING + program, tmp_path / "index", disk)
    assert printed.split() == ["5", "5", "1"] and "nearly full" in warned


def test_a_file_in_the_wrong_shard_is_left_alone(s3, tmp_path):
    cache = Cache(disk=10 * ENTRY + OVERHEAD, dir=tmp_path)
    with cached(upload(s3, 10, "old/"), cache) as old:
        epoch(old)
    shard = entries(on_disk(tmp_path))[0].parent
    (stray := shard / ("f" * 32)).touch()
    with cached(upload(s3, 10), cache) as new:
        assert [epoch(new), epoch(new)] == [10, 0] and stray.exists()
