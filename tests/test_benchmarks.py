"""The benchmark runs and counts correctly. Its speeds are not judged here."""

import json
import subprocess
import sys

import pytest

from benchmarks import entries, feeding, photos
from s3stream import build_index
from tests.data import ROOT, SOURCE, class_folders


def test_every_key_has_its_own_bytes(tmp_path):
    photos.lay_out(photos.load(None, 2), 10, tmp_path)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.jpg")}) == 10


@pytest.mark.parametrize("real_bucket", [False, True])
def test_the_loading_benchmark(s3, tmp_path, real_bucket):
    s3.put(class_folders(40))
    arguments = (
        ["--bucket", SOURCE, "--only", "local"]
        if real_bucket
        else ["--only", "boto3", "s3stream-256-ram-loader"]
    )
    arguments += ["--keys", "16", "--repeats", "1", "--batch-size", "4", "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks.loading", *arguments], cwd=ROOT, check=True)
    runs = json.loads((tmp_path / "loading.json").read_text())["runs"]
    if real_bucket:
        assert runs["local"][0]["requests"] is None and s3.counts["get"] >= 16
    else:
        assert runs["boto3"][0]["requests"] == 1 and runs["s3stream-256-ram-loader"][0]["requests"] == 0
    assert "Images/s" in (tmp_path / "loading.md").read_text() and (tmp_path / "loading.png").stat().st_size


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
