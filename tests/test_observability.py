"""Ranges in profiler traces, stats as a dict, and the log of an outage."""

import json
import logging
import os
import signal
import subprocess
import sys

import torch

from benchmarks.slow_s3 import Latency, error
from s3stream import Cache, DataLoader, GPUPrefetcher
from s3stream.transforms import Normalize, RandomResizedCrop
from tests.conftest import wait_until
from tests.data import ROOT, class_folders, dataset_of, python
from tests.loading import numbers, run


def ranges_in(loader):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert len(list(loader)) == 2
    return {
        name.removeprefix("s3stream::")
        for event in profile.events()
        if (name := event.name).startswith("s3stream::")
    }


def test_the_profiler_shows_the_stages(s3, tmp_path):
    with dataset_of(
        s3, class_folders(8), RandomResizedCrop(8), cache=Cache(disk="9MB", dir=tmp_path)
    ) as dataset:
        s3.latency, options = Latency(30), {"device": "cpu", "batch_transform": Normalize("imagenet")}
        assert ranges_in(DataLoader(dataset, 4, num_workers=0, **options)) == {
            *("network", "cache", "decode", "transform", "collate", "copy", "batch_transform")
        }
        with DataLoader(dataset, 4, num_workers=1, **options) as loader:
            assert {"wait", "batch_transform"} <= ranges_in(loader)
        assert {"wait", "copy", "decode"} <= ranges_in(
            GPUPrefetcher(torch.utils.data.DataLoader(dataset, 4), "cpu")
        )


def test_stats_are_a_dict_of_plain_numbers(s3):
    loader = DataLoader(numbers(s3, 8), 4, num_workers=0, persistent_workers=False)
    run(loader)
    stats = loader.stats()
    assert stats.as_dict() == dict(stats) == {**stats} == json.loads(json.dumps(stats.as_dict()))
    assert stats.as_dict("data/")["data/bytes"] == 160 and set(dict(stats)) - set(
        dict(loader.dataset.stats())
    ) == {"wait_fraction"}


def test_an_outage_says_what_it_waits_for_and_when_it_is_over(s3, caplog):
    dataset = numbers(s3, 2)
    dataset[0]
    s3.intercept = lambda _: None if caplog.records else error(503, "ServiceUnavailable")
    with caplog.at_level(logging.WARNING, "s3stream"):
        assert dataset[1][0][0] == 1
    waiting, over = caplog.messages
    assert waiting.startswith("Still trying to read s3://data/train/c/00001.bin after 1") and "503" in waiting
    assert "retry_for=300" in waiting and over.startswith("Managed to read s3://data/train/c/00001.bin")


def test_a_stuck_worker_is_named(caplog, tmp_path, monkeypatch):
    def stuck(rows):
        wait_until(lambda: rows != [1] or (tmp_path / "log").stat().st_size, seconds=120)
        return os.getpid()

    with (
        open(tmp_path / "log", "w") as log,
        DataLoader(range(2), num_workers=2, collate_fn=stuck) as loader,
    ):
        monkeypatch.setattr(logging.getLogger("s3stream"), "handlers", [logging.StreamHandler(log)])
        _, pid = loader
    assert (
        len(caplog.messages) == 1
        and f"waited 30 s for a batch from the worker with the pid {pid}." in caplog.text
    )


def test_a_killed_jobs_temporary_files_go_with_the_next(tmp_path):
    program = (
        "from s3stream.stats import SharedCounters; counters = SharedCounters(); print(flush=True); input()"
    )
    variables, pipe = {**os.environ, "TMPDIR": str(tmp_path)}, subprocess.PIPE
    (tmp_path / "s3stream-mine").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=pipe, stdout=pipe, env=variables, cwd=ROOT
    ) as job:
        job.stdout.readline()
        python(program, env=variables, input="\n")
        assert len(list(tmp_path.iterdir())) == 2
        job.send_signal(signal.SIGKILL)
    python(program, env=variables, input="\n")
    assert [path.name for path in tmp_path.iterdir()] == ["s3stream-mine"]
