"""The benchmark runs and counts correctly. Its speeds are not judged here."""

import json
import os
import sys

import pytest

from benchmarks import entries, epoch, feeding, gpu, listing, loading, photos
from benchmarks.contenders import Job
from s3stream import build_index
from tests.data import ROOT, SOURCE, class_folders


def test_every_key_has_its_own_bytes(tmp_path):
    photos.lay_out(photos.load(None, 2), 10, tmp_path)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.jpg")}) == 10


def test_the_loading_benchmark(tmp_path, monkeypatch):
    arguments = ["--only", "s3stream-256-ram-loader", "--keys", "16", "--repeats", "1", "--batch-size", "4"]
    monkeypatch.setattr(sys, "argv", ["loading", *arguments, "--out", str(tmp_path)])
    monkeypatch.chdir(ROOT)
    loading.main()
    assert json.loads((tmp_path / "loading.json").read_text())["runs"][arguments[1]][0]["requests"] == 0
    assert "Images/s" in (tmp_path / "loading.md").read_text() and (tmp_path / "loading.png").stat().st_size


@pytest.mark.parametrize(("name", "requests"), [("local", 0), ("boto3", 1)])
def test_a_peer_on_a_real_bucket(s3, tmp_path, capsys, name, requests):
    s3.put(class_folders(40))
    loading.index_and_copy(SOURCE, 16, tmp_path / "index", tmp_path / "copy")
    job = Job(SOURCE, *(str(tmp_path / each) for each in ("index", "copy", "", "cache")), 0, 4, 0.1)
    epoch.main(name, job, seed=0, counted=True)
    figures = json.loads(capsys.readouterr().out)
    assert figures["requests"] == requests * figures["images"] and figures["images"] in (4, 16)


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
