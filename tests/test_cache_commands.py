"""`dataset.warm()` and `s3stream cache`."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest
import torch
from filelock import FileLock

from benchmarks.slow_s3 import Response
from s3stream import Cache, S3ImageDataset, build_index
from s3stream.errors import UsageError
from tests.caching import ENTRY, OVERHEAD, cached, entries, epoch, in_ram, on_disk, upload
from tests.conftest import wait_until
from tests.data import SOURCE, class_folders, cli, cli_here, dataset_of, numbered


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_runs_preprocess_and_nothing_after_it(s3, tmp_path, workers):
    options = {"preprocess": str, "preprocess_key": "text", "cache": Cache(disk="9MB", dir=tmp_path)}
    with dataset_of(s3, numbered(300), decoder=int, **options) as dataset:
        state = torch.get_rng_state()
        dataset.__getitems__(range(10))
        dataset.transform = lambda _: 1 / 0
        assert vars(dataset.warm(workers=workers)) == {
            "added": 290,
            "already_there": 10,
            "bad": 0,
            "left_out": 0,
        }
        assert dataset.warm().already_there == 300 and torch.equal(state, torch.get_rng_state())
        assert 300 <= dataset.stats().requests <= 300 + dataset.stats().hedges
    with S3ImageDataset(dataset.index, decoder=int, **{**options, "preprocess": lambda _: 1 / 0}) as later:
        assert [text for text, _ in later] == [str(n) for n in range(300)]


@pytest.mark.parametrize("workers", [0, 1])
def test_warm_does_not_fetch_again_what_waits_for_a_slow_disk(s3, tmp_path, workers):
    with cached(upload(s3, 12), Cache(disk="9MB", dir=tmp_path)) as dataset:
        lock = FileLock(on_disk(tmp_path).path / "lock", thread_local=False)
        lock.acquire()
        dataset.__getitems__(range(10))
        threading.Timer(1, lock.release).start()
        warmed = dataset.warm(workers=workers)
        assert (warmed.already_there, warmed.added) == (10, 2)
        assert dataset.stats().requests <= 12 + dataset.stats().hedges


def test_warm_fills_ram_from_the_disk(s3, tmp_path):
    index = upload(s3, 10)
    with cached(index, Cache(disk="9MB", dir=tmp_path)) as dataset:
        dataset.warm()
    with cached(index, Cache(ram="9MB", disk="9MB", dir=tmp_path)) as dataset:
        dataset.warm()
        assert epoch(dataset) == 0 and (dataset.stats().requests, dataset.stats().ram_hits) == (0, 10)


def test_warm_stops_fetching_once_the_cache_is_full(s3, tmp_path):
    with dataset_of(s3, numbered(2000), decoder=int, cache=Cache(disk=500_000, dir=tmp_path)) as dataset:
        warmed = dataset.warm(workers=0)
        assert warmed.added == len(entries(on_disk(tmp_path))) == 2000 - warmed.left_out
        assert s3.counts["get"] < 300


def test_warm_needs_a_cache(s3):
    with pytest.raises(UsageError, match="has neither"):
        cached(upload(s3, 1), None).warm()


def test_warm_info_and_clear(s3, tmp_path):
    dir, index = tmp_path / "cache", tmp_path / "index"
    s3.put({**class_folders(6), "cat/bad\x1b.jpg": b"junk"})
    build_index(SOURCE, index)
    assert "disk: empty" in cli_here("cache", "info", "--dir", dir).stdout and not dir.exists()
    done = cli_here(
        "cache", "warm", index, "--dir", dir, "--short-side", 20, "--mode", "l", "--exif-transpose"
    )
    assert done.stdout.startswith("6 of 7 objects are cached: 6 added, 0 already there.")
    assert (done.returncode, done.stderr.count("\n")) == (
        1,
        1,
    ) and "undecodable (1): cat/bad\\x1b.jpg" in done.stderr

    cache = Cache(ram="9MB", disk="9MB", dir=dir)
    with S3ImageDataset(index, short_side=20, mode="L", exif_transpose=True, cache=cache) as running:
        assert running[0][0].mode == "L" and running.stats().requests == 0
        wait_until(lambda: entries(in_ram(dir)))
        said = cli_here("cache", "info", "--dir", dir).stdout
        assert (
            "disk: 6 entries" in said
            and "of a budget of 9.0 MB" in said
            and f"{SOURCE}  7 objects, in use" in said
        )
        assert "6 as pixels (short_side=20, mode='L', exif_transpose=True)" in said
        report = json.loads(cli_here("cache", "info", "--dir", dir, "--json").stdout)
        assert (report["disk"]["entries"], report["ram"]["entries"]) == (6, 1)

        shard = entries(on_disk(dir))[0].parent
        mine = [dir / "notes.txt", shard.parent / "notes.txt", shard / "photo.jpg", tmp_path / ("f" * 32)]
        for path in mine:
            path.write_text("mine")
        (shard / (shard.name * 32)).symlink_to(mine[-1])
        done = cli("cache", "clear", "--dir", dir)
        assert "disk: deleted 6 entries" in done.stdout and "ram: deleted 1 entries" in done.stdout
        assert len(entries(on_disk(dir))) == 2 and not entries(in_ram(dir))
        assert running.__getitems__([0])[0][0].mode == "L" and running.stats().requests == 1
    assert cli("cache", "clear", "--dir", dir).returncode == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink()) == sorted(
        [*mine, index]
    )


@pytest.mark.slow
def test_warm_shows_a_bar_and_carries_on_after_ctrl_c(s3, tmp_path):
    upload(s3, 400).save(tmp_path / "index")
    arguments = ["cache", "warm", tmp_path / "index", "--dir", tmp_path, "--disk", 400 * ENTRY + 2 * OVERHEAD]
    s3.intercept = lambda request: Response(200, delay=100) if request.key >= "train/c/00256" else None
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "s3stream", *map(str, arguments), "--workers", "2"]
    with subprocess.Popen(
        command, stderr=terminal, start_new_session=True, env={**os.environ, "TERM": "xterm"}
    ) as run:
        shown = b""
        while b"256/400" not in shown:
            shown += os.read(screen, 4096)
        wait_until(lambda: len(entries(on_disk(tmp_path))) == 256)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(30) == 1 and b"Traceback" not in os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    s3.script()
    done = cli(*arguments)
    assert (done.returncode, done.stderr) == (0, "") and "144 added, 256 already there" in done.stdout


def test_what_cannot_be_warmed_is_one_line(tmp_path):
    (tmp_path / "file").touch()
    for disk, dir, said in [
        ("16 gigs", "", "must be"),
        ("200", "", "holds nothing"),
        ("1GB", "file", "Cannot use"),
    ]:
        done = cli_here("cache", "warm", "index", "--disk", disk, "--dir", tmp_path / dir)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1) and said in done.stderr


def test_warm_says_what_it_evicted_and_keeps_bytes_where_pixels_would_not_fit(s3, tmp_path):
    with cached(upload(s3, 10, "old/"), Cache(disk="9MB", dir=tmp_path)) as old:
        old.warm()
    s3.put(class_folders(30))
    build_index(SOURCE, tmp_path / "index")
    said = cli_here(
        "cache", "warm", tmp_path / "index", "--dir", tmp_path, "--disk", "1MB", "--short-side", 256
    ).stdout
    assert "30 of 30" in said and "The pixels would not fit" in said and "older entries made way" in said
    assert "are left of datasets being evicted" in cli_here("cache", "info", "--dir", tmp_path).stdout
