"""The benchmark runs and counts correctly. Its speeds are not judged here."""

import itertools
import json
import operator
import os
import sys

import pytest

from benchmarks import (
    entries,
    epoch,
    feeding,
    gpu,
    ladder,
    listing,
    loading,
    packed,
    patches,
    photos,
    sweeps,
    verdicts,
)
from benchmarks.contenders import Job
from benchmarks.report import Run
from s3stream import build_index
from tests.data import SOURCE, class_folders, encode, picture, write


@pytest.fixture
def job(s3, tmp_path):
    s3.put(files := class_folders(8))
    write(tmp_path / "files" / "train", files)
    build_index(SOURCE, tmp_path / "index")
    return Job(SOURCE, tmp_path, 0, 4)


def run(module, folder, monkeypatch, flags):
    write(folder / "photos", class_folders(1))
    flags = [*flags.split(), "--repeats", "1", "--images", str(folder / "photos"), "--out", str(folder)]
    monkeypatch.setattr(sys, "argv", ["benchmark", *flags])
    module.main()
    stem = folder / module.__name__.rpartition(".")[2]
    assert stem.with_suffix(".png").stat().st_size
    return stem.with_suffix(".md").read_text(encoding="utf-8"), json.loads(
        stem.with_suffix(".json").read_text()
    )


def test_every_key_has_its_own_bytes(tmp_path):
    photos.lay_out(photos.load(None, 2), 10, tmp_path)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.jpg")}) == 10


@pytest.mark.slow
def test_the_loading_benchmark(tmp_path, monkeypatch):
    text, runs = run(
        loading, tmp_path, monkeypatch, "--only local s3stream-256-ram --keys 16 --batch-size 64"
    )
    assert "at least 4×" in text and Run(*runs["s3stream-256-ram"][0]).requests == 0


@pytest.mark.parametrize(("name", "requests"), [("local", 0), ("boto3", 1)])
def test_a_peer_on_a_real_bucket(s3, tmp_path, name, requests):
    s3.put(class_folders(40))
    loading.index_and_copy(SOURCE, 16, tmp_path)
    assert epoch.measure(name, Job(SOURCE, tmp_path, 0, 4), seed=0, counted=True).requests == requests


def test_each_sweep_varies_one_thing_and_is_shown_against_local():
    axes = sweeps.axes_around(usual := sweeps.Setting())
    settings = {each for axis in axes.values() for each in axis.values()}
    assert len(settings) == 8 and all(sum(map(operator.ne, each, usual)) <= 1 for each in settings)
    runs = {
        each: {"local": [Run(400, 0, 0, 0, 0)], "boto3": [Run(10 * each.workers, 0, 0, 0, 0)]}
        for each in settings
    }
    assert "| 0.03× | 0.05× | 0.10× | 0.20× |" in sweeps.shown("", axes, runs)[0][1]


def test_the_ladder(job):
    rungs = list(ladder.rungs(with_model=True).values())
    assert all(below != above for below, above in itertools.pairwise(rungs))
    runs = {str(n): [ladder.climb(rungs[n]._asdict(), job, 0, "cpu", "none")] for n in (0, 2, 5, 9)}
    runs["model"] = [ladder.climb(rungs[-1]._replace(batch_size=4)._asdict(), job, 0, "cpu", "resnet18")]
    assert runs["model"][0][1] > 0 and ladder.shown("", runs)[0][1].count("×") == 10


def test_every_way_to_super_resolution_patches(s3, tmp_path):
    s3.put({f"a/{n}.png": encode(picture(n, (256, 200)), "PNG") for n in range(2)})
    build_index(SOURCE, tmp_path / "index")
    runs = {(way, 2): [patches.train(way, Job(SOURCE, tmp_path, 0, 2), 0, epochs=2)] for way in patches.WAYS}
    assert len(patches.shown("", runs)[0][1].splitlines()) == 5
    low, high = patches.patch_pair(patches.low_and_high(picture(0, (256, 200))))
    assert (high.float().view(48, 4, 48, 4, 3).mean((1, 3)) - low).abs().mean() < 2


@pytest.mark.slow
def test_a_packed_format(tmp_path, monkeypatch):
    text, runs = run(packed, tmp_path, monkeypatch, "--formats webdataset --keys 16 --latencies 1")
    assert "Repacking 110 KB objects: WebDataset" in text and len(runs) == 2


def test_the_doctors_code_is_followed(job):
    code = f"from s3stream import *; train = S3ImageDataset({str(job.index)!r}, decoder=len)"
    code += "; loader = DataLoader(train, 4)"
    assert min(verdicts.follow(code, later_seconds=0)) > 0


def test_the_entries_benchmark(tmp_path):
    entries.fill(tmp_path / "cache", 20)
    figures = entries.measure(tmp_path / "cache", seed=0, reads=1000)
    assert figures["memory"] > 0 < figures["heap"]


def test_the_feeding_benchmark(s3, tmp_path):
    s3.put(class_folders(8))
    build_index(SOURCE, tmp_path / "index")
    assert 0 < feeding.waiting(tmp_path / "index", epochs=2) < 1
    assert (
        min(*feeding.memory_by_epoch(tmp_path / "index", 2), *feeding.start_and_memory(tmp_path / "index", 1))
        > 0
    )


def test_the_listing_benchmark(tmp_path):
    with listing.catalogue(page_ms=0):
        (ours,), seconds, requests = listing.beside_boto3("skewed", 3000, 1, tmp_path / "index")
    assert requests == 3 <= ours["requests"] and seconds > 0 < ours["peak"]


def test_the_gpu_benchmark_on_the_cpu(s3, tmp_path):
    pytest.importorskip("torchcodec")
    s3.put(files := class_folders(4))
    build_index(SOURCE, tmp_path / "index")
    setting, cores = gpu.Setting(tmp_path / "index", tmp_path, tmp_path, "cpu", 2, 1), os.sched_getaffinity(0)
    rates = {
        ("few", "none", feed): gpu.rate(feed, "none", cores, setting) for feed in ("cpu", "device", "tier")
    }
    assert "target 4×" in gpu.report(rates) and gpu.difference(list(files.values()), "cpu") < 1.5
