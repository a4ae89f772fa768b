"""A cache problem is a miss and one warning: it never fails training, and never changes a sample."""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import time
import warnings

import pytest
from filelock import FileLock
from torch.utils.data import DataLoader

from s3stream import Cache, S3ImageDataset, S3StreamWarning, build_index, machine
from s3stream.cache import maintenance
from tests.conftest import wait_until
from tests.support.caching import (
    ENTRY,
    cached,
    count_ours,
    du,
    entries,
    epoch,
    finish_writing,
    in_ram,
    number,
    on_disk,
    room_for,
    upload,
    wait_until_ram_is_freed,
    with_small_mount,
)
from tests.support.data import SOURCE, dataset_of, numbered, start_python

IMPORTS = """
import sys, warnings
from s3stream import Cache
from tests.support.caching import cached, epoch
warnings.simplefilter("always")
"""


def flip_bit(path, at):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


DAMAGE = {
    "a flipped bit": lambda path, _: flip_bit(path, 1000),
    "a flipped checksum": lambda path, _: flip_bit(path, path.stat().st_size - 1),
    "cut short": lambda path, _: os.truncate(path, 5000),
    "almost nothing": lambda path, _: os.truncate(path, 3),
    "grown": lambda path, _: path.write_bytes(path.read_bytes() + b"x" * 9000),
    "another entry": lambda path, other: path.write_bytes(other),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("store", ["bytes", "pixels"])
def test_a_damaged_entry_is_a_miss_with_a_warning(s3, tmp_path, damage, store):
    options = {"decoder": bytes, "preprocess_key": "same", "transform": number}
    with cached(upload(s3, 2), Cache(disk="9MB", dir=tmp_path, store=store), **options) as dataset:
        epoch(dataset)
        intact, other = entries(on_disk(tmp_path))
        damage(other, intact.read_bytes())
        with pytest.warns(S3StreamWarning, match="is damaged"):
            assert [epoch(dataset), epoch(dataset)] == [1, 0]


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_damaged_entries_are_fetched_together_and_replaced(s3, tmp_path, tier):
    budget = room_for(17)
    with cached(upload(s3, 17), Cache(**{tier: budget}, dir=tmp_path)) as dataset:
        epoch(dataset)
        folder = (in_ram if tier == "ram" else on_disk)(tmp_path)
        intact, *others = entries(folder)
        for path, damage in zip(others, itertools.cycle(DAMAGE.values())):
            damage(path, intact.read_bytes())
        s3.clear_log()
        s3.hold_until_in_flight_and_linger(16)
        with pytest.warns(S3StreamWarning, match="is damaged") as warned:
            assert [value for value, _ in dataset.__getitems__(range(17))] == list(range(17))
        assert (count_ours(warned), s3.counts["most objects at once"], epoch(dataset)) == (1, 16, 0)
        assert du(folder.path) <= budget


@pytest.mark.parametrize("half_written", [b"", bytes(ENTRY - 80), b"0" * 999 + bytes(ENTRY - 1079)], ids=len)
def test_a_half_written_entry_is_a_miss_without_a_warning(s3, tmp_path, half_written):
    with cached(upload(s3, 5), Cache(disk=room_for(5), dir=tmp_path)) as dataset:
        epoch(dataset)
        for path in entries(on_disk(tmp_path)):
            path.write_bytes(half_written)
        assert [epoch(dataset), epoch(dataset, 1)] == [5, 0]


def test_a_damaged_entry_in_ram_is_repaired_from_the_disk(s3, tmp_path):
    with cached(upload(s3, 1), Cache(ram="9MB", disk="9MB", dir=tmp_path)) as dataset:
        epoch(dataset)
        flip_bit(entries(in_ram(tmp_path))[0], 0)
        with pytest.warns(S3StreamWarning, match="is damaged"):
            assert [epoch(dataset), epoch(dataset, 1)] == [0, 0]
        assert (dataset.stats().disk_hits, dataset.stats().ram_hits) == (1, 1)


def test_a_pipe_with_an_entrys_name_does_not_block_a_read(s3, tmp_path):
    with cached(upload(s3, 1), Cache(disk="9MB", dir=tmp_path)) as dataset:
        epoch(dataset)
        (path,) = entries(on_disk(tmp_path))
        path.unlink()
        os.mkfifo(path)
        assert [epoch(dataset), epoch(dataset, 1)] == [1, 0]


@pytest.mark.parametrize("name", ["books", "*.roster", "lock", "?/*"])
@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: path.write_bytes(b"[{\xff" * 9)], ids=["gone", "junk"]
)
def test_the_budget_holds_and_is_used_whatever_file_is_lost(s3, tmp_path, name, damage):
    budget = room_for(10)
    with cached(upload(s3, 20), Cache(disk=budget, dir=tmp_path)) as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore", S3StreamWarning)
        dataset.__getitems__(range(5))
        finish_writing(dataset)
        for path in on_disk(tmp_path).path.glob(name):
            damage(path)
        dataset.__getitems__(range(20))
        epoch(dataset)
        assert epoch(dataset) == 10 and du(tmp_path) <= budget


def test_cached_bytes_that_do_not_decode_are_fetched_again(s3, tmp_path):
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
def test_a_folder_that_is_deleted_during_a_run_is_filled_again(s3, tmp_path, tier):
    with cached(upload(s3, 20), Cache(**{tier: "9MB"}, dir=tmp_path / "cache")) as dataset:
        epoch(dataset)
        folder = (in_ram if tier == "ram" else on_disk)(tmp_path / "cache")
        doomed = folder.path if tier == "ram" else tmp_path / "cache"
        # Renamed first, because other tests' processes lock every RAM tier that they find.
        shutil.rmtree(doomed.rename(f"{doomed}-deleted"))
        with pytest.warns(S3StreamWarning, match="was deleted") as warned:
            assert [epoch(dataset), epoch(dataset, 2)] == [20, 0]
        assert count_ours(warned) == 1
        assert folder.path.stat().st_mode & 0o777 == 0o700


def test_an_idle_dataset_is_open_again_once_the_deleted_folder_is_back(s3, tmp_path):
    cache = Cache(disk="9MB", dir=tmp_path)
    with cached(upload(s3, 2, "val/"), cache):
        shutil.rmtree(on_disk(tmp_path).path)
        with cached(upload(s3, 2), cache):
            wait_until(
                lambda: [item.is_open for item in maintenance.datasets(on_disk(tmp_path))[0]] == [True, True]
            )


def test_a_dir_that_is_a_file_gives_one_warning(s3, tmp_path):
    (tmp_path / "file").write_text("not a folder")
    with pytest.warns(S3StreamWarning, match="cannot be written .*directory") as warned:
        dataset = cached(upload(s3, 5), Cache(ram="9MB", disk="9MB", dir=tmp_path / "file"))
        assert [epoch(dataset), epoch(dataset)] == [5, 0]
        dataset.close()
    assert count_ours(warned) == 1 and (tmp_path / "file").read_text() == "not a folder"


@pytest.mark.parametrize(
    ("mount", "message"), [("size=1m", "nearly full"), ("nr_inodes=30", "No space"), ("ro", "Read-only")]
)
def test_a_full_or_read_only_disk(s3, tmp_path, mount, message):
    upload(s3, 32).save(tmp_path / "index")
    (tmp_path / "disk").mkdir()
    program = """
dataset = cached(sys.argv[1], Cache(disk="1GB", dir=sys.argv[2]))
print(epoch(dataset, 2), epoch(dataset, 2))
"""
    printed, warned = with_small_mount(
        tmp_path / "disk", mount, IMPORTS + program, tmp_path / "index", tmp_path / "disk"
    )
    first, second = map(int, printed.split())
    assert first == 32 and (second == 32 if mount == "ro" else 0 < second < 32)
    assert warned.count("S3StreamWarning:") == 1 and message in warned


def test_space_that_one_writer_has_reserved_is_not_given_to_another(s3, tmp_path):
    upload(s3, 12).save(tmp_path / "index")
    (disk := tmp_path / "disk").mkdir()
    program = """
import threading
from s3stream import Index
from s3stream.cache import DatasetCache, EntryBody, PixelForm
from s3stream.index.addresses import RowCacheIdentities
from s3stream.index.rows import ObjectLocations
from s3stream.stats import SharedCounters

class SlowBody(EntryBody):
    '''Its parts are first needed after its file has been reserved.'''
    def __init__(self):
        self.size = 400_000
    @property
    def parts(self):
        reserved.set()
        resume.wait()
        return [bytes(self.size)]

reserved, resume = threading.Event(), threading.Event()
cache = Cache(disk="1GB", dir=sys.argv[2], store="pixels")
objects = RowCacheIdentities(ObjectLocations(Index.open(sys.argv[1])), ["elsewhere/"])
slow = DatasetCache(cache, objects, PixelForm("slow", "slow", 0), SharedCounters())
session = slow.open(in_worker=False)
(key,) = session.keys([0])
session.add(key, b"", SlowBody)
reserved.wait()
epoch(dataset := cached(sys.argv[1], Cache(disk="1GB", dir=sys.argv[2])))
resume.set()
session.flush()
print(session.is_warm(key))
"""
    printed, warned = with_small_mount(disk, "size=1m", IMPORTS + program, tmp_path / "index", disk)
    assert printed == "True\n" and "nearly full" in warned and "No space" not in warned


def test_a_small_dev_shm_keeps_room_for_torchs_batches(s3, tmp_path):
    upload(s3, 128).save(tmp_path / "index")
    program = """
import torch
dataset = cached(sys.argv[1], Cache(ram="16GB", dir=sys.argv[2]), transform=lambda _: torch.zeros(100_000))
for _ in range(2):
    for batch in torch.utils.data.DataLoader(dataset, 16, num_workers=2):
        pass
print(dataset.stats().ram_hits)
"""
    printed, warned = with_small_mount(
        "/dev/shm", "size=64m", IMPORTS + program, tmp_path / "index", tmp_path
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
    assert [list(machine.memory_left(text, tmp_path)) for text in (v2, v1)] == [[500], [850]]
    assert [list(machine.core_quotas(text, tmp_path)) for text in (v2, v1)] == [[3], [4]]


@pytest.mark.parametrize(("budget", "message"), [(16, 'holds nothing.*"16GB"'), (40_000, "skips an entry")])
def test_a_budget_below_one_item_is_bypassed(s3, tmp_path, budget, message):
    with pytest.warns(S3StreamWarning, match=message) as warned:
        with cached(upload(s3, 3), Cache(disk=budget, dir=tmp_path)) as dataset:
            assert [epoch(dataset), epoch(dataset)] == [3, 3]
    assert count_ours(warned) == 1 and not entries(on_disk(tmp_path))


def test_batches_do_not_wait_for_writes_and_a_workers_writes_are_not_lost(s3, tmp_path):
    with cached(upload(s3, 64), Cache(disk="9MB", dir=tmp_path)) as dataset:
        lock = FileLock(on_disk(tmp_path).path / "lock")
        lock.acquire()
        batches = iter(DataLoader(dataset, 8, num_workers=2))
        assert len([next(batches) for _ in range(8)]) == 8 and not entries(on_disk(tmp_path))
        lock.release()
        assert next(batches, None) is None and epoch(dataset) == 0


def test_a_stuck_lock_drops_entries_but_does_not_stop_training(s3, tmp_path):
    files = numbered(18, 4 << 20)  # They are more than the write queue holds.
    with dataset_of(s3, files, decoder=len, cache=Cache(disk="1GB", dir=tmp_path)) as dataset:
        # On a very busy machine, the lock times out before the wait for the full queue does.
        with pytest.warns(S3StreamWarning, match="stopped taking|does not release its lock") as warned:
            with FileLock(on_disk(tmp_path).path / "lock"):
                assert sum(map(len, DataLoader(dataset, 16, collate_fn=list))) == 18
        finish_writing(dataset)
        assert count_ours(warned) == 1 and epoch(dataset) > 0 and epoch(dataset) == 0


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


def test_ram_that_a_killed_job_left_is_reclaimed_by_any_other(s3, tmp_path):
    index = upload(s3, 5)
    index.save(tmp_path / "index")
    program = """
dataset = cached(sys.argv[1], Cache(ram="9MB", dir=sys.argv[2]))
print(epoch(dataset), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_python(IMPORTS + program, tmp_path / "index", tmp_path / "a", **pipes) as job:
        job.stdout.readline()
        with cached(index, Cache(ram="9MB", dir=tmp_path / "a")) as beside:
            assert epoch(beside) == 0
        assert len(entries(in_ram(tmp_path / "a"))) == 5
        job.kill()
    cached(index, Cache(disk="9MB", dir=tmp_path / "b")).close()
    wait_until_ram_is_freed(tmp_path / "a")


def stress_job(index, cache, seed, reads, hits, stop):
    warnings.simplefilter("ignore", S3StreamWarning)
    rng = random.Random(seed)
    # In either form an entry holds the whole object, and the transform checks every byte of it.
    with cached(index, cache, decoder=bytes, preprocess_key="same", transform=number) as dataset:
        while not stop.value:
            rows, before = rng.sample(range(len(dataset)), 16), dataset.stats()
            assert [value for value, _ in dataset.__getitems__(rows)] == rows
            after = dataset.stats()
            reads.value += len(rows)
            hits.value += after.ram_hits + after.disk_hits - before.ram_hits - before.disk_hits


def test_the_budget_holds_while_jobs_are_killed_and_files_are_damaged(s3, tmp_path):
    rng, fork = random.Random(0), multiprocessing.get_context("fork")
    dir, budget, indexes = tmp_path / "cache", room_for(40), [upload(s3, 60, f"{name}/") for name in "abc"]
    folders = [on_disk(dir), in_ram(dir)]
    reads, hits, stop = (fork.RawValue("q") for _ in range(3))

    def start_job():
        cache = Cache(ram=budget, disk=budget, dir=dir, store=rng.choice(["bytes", "pixels"]))
        job = fork.Process(
            target=stress_job, args=(rng.choice(indexes), cache, rng.random(), reads, hits, stop)
        )
        job.start()
        return job

    def damage_some_entries(kinds):
        paths = [path for folder in folders for path in entries(folder)]
        for path in rng.sample(paths, min(3, len(paths))):
            damage = rng.choice(kinds)
            with contextlib.suppress(FileNotFoundError):  # Another test may free a RAM tier with no leases.
                if size := path.stat().st_size:
                    damage(path, rng.randrange(size))

    jobs = [start_job() for _ in range(3)]
    try:
        wait_until(lambda: du(folders[0].path) > 0.9 * budget and hits.value, 60)
        for turn in range(20):
            wait_until(lambda before=reads.value: reads.value >= before + 32, 60)
            time.sleep(rng.uniform(0, 0.02))  # This varies the moment of the kill.
            victim = jobs.pop(rng.randrange(3))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL, "a job failed"
            for job in jobs:  # They are paused, so that the space is counted at one instant.
                os.kill(job.pid, signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1]), "a job failed"
            # A truncated entry that is evicted stays counted in part, until `clear` resets the count below.
            damage_some_entries(
                [flip_bit, lambda path, _: path.unlink(), *([os.truncate] if turn < 9 else [])]
            )
            assert max(du(folder.path) for folder in folders) <= 1.05 * budget
            for job in jobs:
                os.kill(job.pid, signal.SIGCONT)
            jobs.append(start_job())
            if turn % 10 == 4:
                shutil.rmtree([dir, folders[1].path][turn // 10], ignore_errors=True)
            elif turn % 10 == 9:
                maintenance.clear(folders[turn // 10])
        stop.value = True
        for job in jobs:
            job.join(60)
        assert [job.exitcode for job in jobs] == [0, 0, 0], "a job failed, or hangs"
    finally:
        for job in jobs:
            job.kill()
    with cached(indexes[0], Cache(disk=budget, dir=dir)) as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore", S3StreamWarning)
        assert [epoch(dataset) for _ in range(3)][-1] == 20  # No space has leaked.
    wait_until_ram_is_freed(dir)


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
    printed, warned = with_small_mount(disk, "size=10000000", IMPORTS + program, tmp_path / "index", disk)
    assert printed.split() == ["5", "5", "1"] and "nearly full" in warned


def test_a_file_in_the_wrong_shard_is_left_alone(s3, tmp_path):
    cache = Cache(disk=room_for(10), dir=tmp_path)
    with cached(upload(s3, 10, "old/"), cache) as old:
        epoch(old)
    shard = entries(on_disk(tmp_path))[0].parent
    (stray := shard / ("f" * 32)).touch()
    with cached(upload(s3, 10), cache) as new:
        assert [epoch(new), epoch(new)] == [10, 0] and stray.exists()
