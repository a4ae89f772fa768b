"""The benchmark of archives runs, counts correctly and judges its targets. No speed is judged here."""

import json

import numpy as np
import pytest

from benchmarks.harness.epoch import EpochResult
from benchmarks.indexing import archives, mixing
from tests.benchmarks.test_benchmarks import InProcessLauncher
from tests.support.data import class_folders, write


def run_part(folder, flags):
    """Run one part once on a tiny image, and return its Markdown and its raw figures."""
    write(folder / "photos", class_folders(1))
    flags = f"--only {flags} --keys 16 --repeats 1 --latency-ms 0 --images {folder / 'photos'} --out {folder}"
    archives.run(archives.parse_arguments(flags.split()), InProcessLauncher())
    (raw,) = json.loads((folder / "archives.json").read_text()).values()
    return (folder / "archives.md").read_text(encoding="utf-8"), raw


def test_every_contender_reads_the_same_shards(tmp_path):
    markdown, runs = run_part(tmp_path, "reading")
    assert [len(by_name) for by_name in runs.values()] == [5, 3]
    assert EpochResult(*runs["110 KB"]["s3stream-loader"][0]).requests >= 1
    assert 0 < EpochResult(*runs["10 KB"]["s3stream-blocks"][0]).requests < 1
    assert markdown.count("| at least ") == 4


def test_compressed_parquet_is_compared_with_datasets(tmp_path):
    pytest.importorskip("datasets", minversion="5.2")
    markdown, runs = run_part(tmp_path, "parquet")
    assert [list(by_name) for by_name in runs.values()] == 2 * [
        ["s3stream-parquet", "datasets", "datasets-prefetch"]
    ]
    assert markdown.count("against `datasets` | at least 1×") == 2


def test_an_epochs_bytes_are_compared_with_the_size_of_its_shards(tmp_path):
    _, runs = run_part(tmp_path, "workers --shards 2 --shard-rows 100 --worker-counts 2 --batch-sizes 50")
    assert [list(ratios.values()) for ratios in runs.values()] == 2 * [[pytest.approx(1, abs=0.1)]]


def test_a_batchs_cost_is_measured_at_a_hundred_times_the_shards(tmp_path):
    markdown, _ = run_part(tmp_path, "shards --shards 2 --shard-rows 200")
    assert "| tar, 2 shards | " in markdown and "| Compressed Parquet, 200 shards | " in markdown


def test_indexing_is_compared_with_tarfile_on_32_shards(tmp_path):
    markdown, seconds = run_part(tmp_path, "indexing")
    assert "| Indexing 32 shards" in markdown
    assert f"| {seconds['tarfile'][0] / seconds['s3stream'][0]:.2f}× |" in markdown


def test_the_bytes_read_of_a_zip_include_its_directory(tmp_path):
    _, traffic = run_part(tmp_path, "zip --zip-members 10000")
    assert 10000 * 46 < traffic["read"] < traffic["size"]


def test_memory_is_measured_at_ten_times_the_archives(tmp_path):
    markdown, _ = run_part(tmp_path, "memory --archives 1")
    assert "\n| 1 | 100 | " in markdown and "\n| 10 | 1,000 | " in markdown


def test_a_full_shuffle_mixes_classes_better_than_buffers_do(tmp_path):
    _, runs = run_part(tmp_path, "mixing --mixing-rows 30000")
    full, blocks, _, one_buffer, two_buffers = (mixing.Mixing(*result) for result in runs.values())
    assert full.mean_classes == pytest.approx(1000 * (1 - 0.999**256), rel=0.02)
    assert one_buffer.mean_classes < two_buffers.mean_classes < full.mean_classes
    assert blocks != full


def test_mixing_counts_the_classes_of_full_batches_and_refuses_a_repeated_row():
    labels = np.array([0, 0, 0, 0, 1, 1, 2, 3, 4])
    assert mixing.mixing_of(range(9), labels, batch_size=4) == mixing.Mixing(2, 1, 0.75)
    with pytest.raises(AssertionError):
        mixing.mixing_of([0, *range(8)], labels, batch_size=4)


def test_blocks_are_judged_against_the_faster_webdataset():
    speeds = {"s3stream-loader": 100, "s3stream-tar": 96, "s3stream-blocks": 105}
    speeds |= {"webdataset": 50, "webdataset-batched": 100}
    by_name = {name: EpochResult(speed, 0, 0, requests=0.05) for name, speed in speeds.items()}
    verdicts = [row[2:] for size in ("110 KB", "10 KB") for row in archives.reading_targets(size, by_name)]
    assert verdicts == [["0.96×", "met"], ["1.05×", "MISSED"], ["1.05×", "MISSED"], ["20.00", "MISSED"]]
