"""The benchmarks run, count correctly and report what they measured. No speed is judged here."""

import itertools
import json
import multiprocessing
import operator
import os
import pkgutil
import socket
import ssl
import subprocess
import sys
from http.client import HTTPResponse
from pathlib import Path

import pytest

from benchmarks.cache import patches
from benchmarks.device import gpu
from benchmarks.harness import cases, epoch, photos, processes
from benchmarks.harness.cases import Case
from benchmarks.harness.contenders import Job
from benchmarks.harness.epoch import EpochResult
from benchmarks.indexing import listing
from benchmarks.loading import ladder, loading, sweeps, verdicts, worker_cpu
from benchmarks.loading.worker_cpu import WorkerCost
from benchmarks.servers import slow_s3
from s3stream import build_index
from tests.support.data import SOURCE, class_folders, encode, picture, write


@pytest.fixture
def job(s3, tmp_path):
    s3.put(files := class_folders(8))
    write(tmp_path / "files" / "train", files)
    build_index(SOURCE, tmp_path / "index")
    return Job(SOURCE, tmp_path, workers=0, batch_size=4)


@pytest.fixture(scope="module")
def launcher():
    with processes.Launcher() as launcher:
        yield launcher


class InProcessLauncher:
    """A `Launcher` that calls the function in this process, which saves the seconds that imports take."""

    def run(self, function, *arguments, **_options):
        return pkgutil.resolve_name(function)(*arguments), 0


def run_benchmark(module, launcher, folder, flags):
    """Run a benchmark once on one tiny image, and return its Markdown and its raw figures."""
    write(folder / "photos", class_folders(1))
    flags += f" --keys 16 --repeats 1 --latency-ms 0 --images {folder / 'photos'} --out {folder}"
    module.run(module.parse_arguments(flags.split()), launcher)
    stem = folder / module.__name__.rpartition(".")[2]
    assert stem.with_suffix(".png").stat().st_size
    markdown = stem.with_suffix(".md").read_text(encoding="utf-8")
    return markdown, json.loads(stem.with_suffix(".json").read_text())


def test_every_key_has_its_own_bytes(tmp_path):
    photos.write_class_folders(photos.load(None, 2), 10, tmp_path)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.jpg")}) == 10


def test_the_server_closes_a_used_up_connection_and_resumes_its_tls_session(tmp_path):
    with slow_s3.ThreadedServer(tls=slow_s3.tls_context(tmp_path / "ca.pem")) as server:
        server.objects["a"], server.requests_per_connection = slow_s3.StoredObject(bytes(300_000)), 2
        client, session = ssl.create_default_context(cafile=tmp_path / "ca.pem"), None
        for _ in range(2):
            plain = socket.create_connection(("127.0.0.1", server.port))
            with client.wrap_socket(plain, server_hostname="127.0.0.1", session=session) as connection:
                for is_last in (False, True):
                    connection.sendall(b"GET /data/a HTTP/1.1\r\n\r\n")
                    (response := HTTPResponse(connection)).begin()
                    assert (len(response.read()), response.will_close) == (300_000, is_last)
                session = connection.session
                assert connection.recv(1) == b""
        assert server.counts["resumed TLS sessions"] == 1


def test_the_loading_benchmark_over_tls(launcher, tmp_path):
    markdown, runs = run_benchmark(loading, launcher, tmp_path, "--only local s3stream --workers 0")
    assert "0 ms over TLS" in markdown and "at least 0.85×" in markdown
    assert EpochResult(*runs["s3stream (https)"][0]).requests >= 1


def test_only_rows_that_make_requests_run_over_both_schemes_and_only_ours_have_a_baseline():
    flags = f"--only local litdata s3stream-256-ram --schemes https http --baseline {processes.ROOT}"
    assert cases.from_flags(loading.parse_arguments(flags.split())) == [
        Case("local", "http"),
        Case("litdata", "https"),
        Case("litdata", "http"),
        Case("s3stream-256-ram", "http"),
        Case("s3stream-256-ram", "http", processes.ROOT.resolve()),
    ]


def test_a_baseline_comes_from_its_checkout_and_its_failure_spares_the_other_cases(launcher, job):
    checkout = write(job.scratch / "old", {"s3stream/__init__.py": b"def where(): return __file__"})
    assert Path(launcher.run("s3stream:where", checkout=checkout)[0]).is_relative_to(checkout)
    broken = Case("s3stream", checkout=checkout)
    results = epoch.measure_cases(launcher, [broken, Case("local")], job, repeats=1)
    assert results.failed == [broken] and list(results) == [Case("local")]
    with pytest.raises(SystemExit, match=r"FAILED: s3stream \(http, baseline\)"):
        results.exit_if_failed()


@pytest.mark.parametrize(("name", "requests"), [("local", 0), ("boto3", 1), ("s3stream-256-ram", 0)])
def test_a_contender_reads_part_of_a_real_bucket(s3, tmp_path, name, requests):
    s3.put(class_folders(40))
    loading.index_and_download(SOURCE, 16, tmp_path)
    assert epoch.measure(name, Job(SOURCE, tmp_path, 0, 4), seed=0).requests == requests


@pytest.mark.parametrize("name", ["s3stream-256-ram-loader", "s3stream-segmentation"])
def test_worker_cpu_is_measured_after_the_cache_is_filled(launcher, job, name):
    job.workers = 1
    cost, _ = launcher.run("benchmarks.loading.worker_cpu:measure", name, job, 0, 0)
    assert cost.epochs == 1 and min(cost.cpu_us, cost.training_us, cost.first_mb, cost.last_mb) > 0


def test_a_new_interpreter_starts_its_workers_in_the_default_way():
    default = multiprocessing.get_all_start_methods()[0]
    code = "__import__('multiprocessing').get_start_method()"
    assert processes.run_in_new_interpreter(eval, code) == default


def test_cpu_time_includes_every_thread_of_another_process():
    spin = "lambda: any(time.thread_time() > 0.2 for _ in iter(int, 1))"
    code = f"import threading, time; t = threading.Thread(target={spin}); t.start(); t.join(); input('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert processes.cpu_seconds([child.pid]) >= 0.2
        child.communicate(b"\n")


def test_worker_cpu_is_reported_against_image_folder_the_targets_and_the_baseline():
    results, name = cases.Results(), "s3stream-decode-device"
    micros = {Case("local"): 3000, Case(name): 375, Case(name, "https"): 500, Case(name, "http", Path()): 750}
    results.update({case: [WorkerCost(cpu_us, 1, 1, 300, 301)] for case, cpu_us in micros.items()})
    costs = worker_cpu.cost_table(results, ["http", "https"])
    assert "| 375 (375–375) | 8.00× | 500 (500–500) | 6.00× | 1.00 | 300, 301 |" in costs
    assert "| 8.00× | 11×, MISSED |" in worker_cpu.target_table(results.over("http"))
    assert "| 2.00× |" in worker_cpu.baseline_table(results.over("http"), results.of_baseline())


def test_each_sweep_varies_one_parameter_and_is_shown_against_local_files():
    all_sweeps = sweeps.sweeps_around(default := sweeps.SweepPoint())
    points = {point for sweep in all_sweeps.values() for point in sweep.values()}
    assert len(points) == 8 and all(sum(map(operator.ne, point, default)) <= 1 for point in points)
    runs = {
        point: {"local": [EpochResult(400, 0, 0, 0)], "boto3": [EpochResult(10 * point.workers, 0, 0, 0)]}
        for point in points
    }
    assert "| 0.03× | 0.05× | 0.10× | 0.20× |" in sweeps.summarise("", all_sweeps, runs)[0][1]


def test_each_tuning_step_changes_something_and_runs(job):
    configs = list(ladder.configs(with_model=True).values())
    assert all(before != after for before, after in itertools.pairwise(configs))
    runs = {str(n): [ladder.measure(configs[n]._asdict(), job, 0, "cpu", "none")] for n in (0, 3, 4)}
    build_index(SOURCE, job.index, include="*/000[01].jpg")  # A model on the CPU is slow.
    last = configs[-1]._replace(batch_size=2)._asdict()
    runs["model"] = [ladder.measure(last, job, 0, "cpu", "resnet18")]
    assert runs["model"][0][1] > 0 and ladder.summarise("", runs)[0][1].count("×") == 8


def test_every_cache_delivers_super_resolution_patches(s3, tmp_path):
    s3.put({f"a/{n}.png": encode(picture(n, (256, 200)), "PNG") for n in range(2)})
    build_index(SOURCE, tmp_path / "index")
    job = Job(SOURCE, tmp_path, workers=0, batch_size=2)
    runs = {(kind, 2): [patches.train(kind, job, 0, epochs=2)] for kind in patches.CACHES}
    assert len(patches.summarise("", runs)[0][1].splitlines()) == 5
    low, high = patches.patch_pair(patches.low_and_high(picture(0, (256, 200))))
    assert (high.float().view(48, 4, 48, 4, 3).mean((1, 3)) - low).abs().mean() < 2


def test_the_verdicts_benchmark_runs_the_doctors_code(job):
    code = f"from s3stream import *; train = S3ImageDataset({str(job.index)!r}, decoder=len)"
    code += "; loader = DataLoader(train, 4, num_workers=0)"
    assert min(verdicts.follow(code, later_seconds=0)) > 0


def test_the_listing_benchmark_counts_requests(tmp_path):
    with listing.run_server(page_ms=0):
        ours, seconds, requests = listing.compare_with_boto3("skewed", 2000, 1, tmp_path / "index")
    assert requests == 2 <= ours.requests and seconds > 0 and ours.peak_gb > 0


def test_the_gpu_benchmark_judges_its_feeds_and_shows_a_failed_one():
    rates = {"resident": [100], "ram": [94], "device": [91], "dali": [50], "tier": []}
    runs = {("resnet50", feed): figures for feed, figures in rates.items()}
    assert "| 0.91× | 1.82× |" in gpu.speed_table(runs) and "| FAILED |" in gpu.speed_table(runs)
    assert "0.94× | MISSED" in gpu.target_table(runs) and "0.91× | met" in gpu.target_table(runs)


def test_the_gpu_benchmark_runs_on_the_cpu(job):
    pytest.importorskip("torchcodec")
    gpu_job, cores = gpu.GpuJob(job.index, job.files, job.cache, "cpu", 4, 1), os.sched_getaffinity(0)
    feeds = "resident", "cpu", "device", "ram", "crop", "tier"
    runs = {("none", feed): [gpu.images_per_second(feed, "none", cores, gpu_job)] for feed in feeds}
    assert "at least 4×" in gpu.target_table(runs)
    assert gpu.mean_pixel_difference(list(class_folders(2).values()), "cpu") < 1.5
