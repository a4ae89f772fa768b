"""`s3stream doctor` against real servers. test_doctor_verdict.py has its verdicts on given measurements.

A whole run takes seconds, so there are only two. The other tests run the part that they are about.
"""

import dataclasses
import json
import re
import shutil
import socket
import ssl
from pathlib import Path

import pytest
import trustme

from benchmarks.servers.slow_s3 import Latency, Response, error
from s3stream import Index, S3Options, build_index
from s3stream.index.rows import ObjectLocations
from s3stream.profiling.doctor.doctor import Doctor
from s3stream.profiling.doctor.network import NetworkBenchmark
from s3stream.profiling.doctor.settings import settings_as_code
from s3stream.profiling.doctor.trial import run_trial
from tests.conftest import free_port
from tests.profiling.test_doctor_verdict import PHOTO, measurements, recommend
from tests.support.data import SOURCE, class_folders, cli_here, encode, numbered, picture, write
from tests.support.servers import ThreadedS3


@pytest.fixture
def index(s3, tmp_path):
    s3.put(class_folders(60))
    build_index(SOURCE, tmp_path / "it's.parquet")
    s3.clear_log()
    return tmp_path / "it's.parquet"


def test_it_only_reads_keeps_to_its_number_of_gets_and_leaves_no_files(s3, index, tmp_path):
    (ssd := tmp_path / "ssd").mkdir()
    done = cli_here(
        "doctor", index, "--dir", ssd / "cache", "--endpoint-url", s3.url, "--batch-size", 6, "--crop", 24
    )
    assert (done.returncode, done.stderr) == (0, "")
    promised = int(re.match(r"Measuring .* at most ([\d,]+) GETs", done.stdout)[1].replace(",", ""))
    assert 0 < len(s3.requests) <= promised and {request.method for request in s3.requests} == {"GET"}
    assert not list(ssd.iterdir())
    topics = "first byte, p99, in flight, one core, Pillow, libturbojpeg, cores, /dev/shm, cache disk, GPU"
    for topic in topics.split(", "):
        assert topic in done.stdout
    ending = " ".join(done.stdout.split())
    assert re.search(
        r"The limit is .* Expect about [\d,.]+ images/s .* makes 60 GETs .* each later one 0\.$", ending
    )
    code = re.search(r"^from torchvision .*?^loader = [^\n]*", done.stdout, re.M | re.S)[0]
    assert s3.url in code and "RandomResizedCrop(24)" in code
    exec(code, names := {})
    with names["train"] as train, names["loader"] as loader:
        train.warm()
        assert [sum(len(labels) for _, labels in loader) for _ in range(2)] == [60, 60]
        assert train.stats().ram_hits >= 120
        assert loader.batch_size == 6 and (ssd / "cache").exists()


def test_the_latency_the_regions_and_stale_rows_are_measured(s3, index, monkeypatch):
    def redirect(request):
        if "/eu-west-3/" not in request.headers["authorization"]:
            return error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"})
        return None

    s3.latency, s3.intercept = Latency(50, sigma=0, stall_rate=0), redirect
    del s3.objects["train/cat/0000.jpg"]
    with ThreadedS3() as instance:  # A stand-in for the metadata service, on loopback.
        instance.intercept = lambda request: Response(200, b"us-west-2-lax-1a")
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.url)
        monkeypatch.setenv("AWS_METADATA_SERVICE_TIMEOUT", "100")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        rows = ObjectLocations(Index.open(index))
        with NetworkBenchmark(rows, range(60), S3Options()) as meter:
            network = meter.measure({1: 3, 4: 12}, batch_size=4)
    assert network.first_byte["p50"] >= 0.045 and network.slowest_get >= 0.045
    assert (network.bucket_region, network.own_region, network.stale) == ("eu-west-3", "us-west-2", 1)


def test_the_json_for_a_local_folder_of_other_files_with_nowhere_to_cache(tmp_path):
    build_index(write(tmp_path / "files", numbered(40)), tmp_path / "index", include="*")
    done = cli_here("doctor", tmp_path / "index", "--dir", tmp_path / "index" / "below a file", "--json")
    assert done.returncode == 0, done.stderr
    report, estimates = json.loads(done.stdout), ["drop_in", "first_epoch", "later_epochs"]
    assert list(report) == ["limit", *estimates, "notes", "code", "figures", "settings", "trial", "most_gets"]
    assert all(list(report[name]) == ["stages", "limit", "expected", "requests"] for name in estimates)
    assert report["figures"]["decoding"] is None and report["first_epoch"]["requests"] == 0
    assert "decoder=bytes" in report["code"] and "disk=" not in report["code"]
    assert "not images" in " ".join(report["notes"]) and "no disk tier" in " ".join(report["notes"])
    if Path("/dev/shm").is_dir():
        assert 0 < report["figures"]["host"]["free_shm"] <= shutil.disk_usage("/dev/shm").total


@pytest.mark.parametrize(
    "host", [{"workers": 2}, {"workers": 0}, {"workers": 1, "ram_room": 0, "disk": None}], ids=str
)
def test_the_trial_runs_the_settings_and_fetches_no_row_twice(s3, index, tmp_path, host):
    images = dataclasses.replace(PHOTO, crop=16, short_side=18, pixel_bytes=1000)
    settings, guess = recommend(measurements(rows=60, size=2000, images=images, **host), batch_size=1)
    trial = run_trial(Index.open(index), settings, S3Options(), tmp_path, guess, seconds=400)
    assert trial.cold > 0 and 0 <= trial.network_share <= 1
    assert 0 < len(s3.requests) <= 1.05 * 60 + 2  # A few requests may be hedged.


def test_a_failed_trial_says_why(s3, index, tmp_path):
    settings, guess = recommend(measurements(rows=60, cores=1, workers=1))
    s3.intercept = lambda request: error(400, "ExpiredToken")
    outcome = run_trial(Index.open(index), settings, S3Options(retry_for=0), tmp_path, guess, seconds=400)
    assert outcome.startswith("The trial failed: ") and "expired" in outcome.lower()


def test_the_code_for_an_index_with_masks_gives_the_masks(tmp_path):
    images = {f"images/{n}.jpg": encode(picture(n)) for n in range(4)}
    write(tmp_path, images | {f"masks/{n}.png": encode(picture(n, mode="L"), "PNG") for n in range(4)})
    index = build_index(tmp_path / "images", tmp_path / "index", pair={"mask": "masks/{stem}.png"})
    measured = measurements(images=dataclasses.replace(PHOTO, crop=16, short_side=18), workers=1)
    measured = dataclasses.replace(measured, data=Doctor(index, S3Options()).data)
    settings, verdict = recommend(measured)
    exec(
        settings_as_code(settings, measured, str(tmp_path / "index"), S3Options(), str(tmp_path)), names := {}
    )
    with names["train"], names["loader"] as loader:
        images, masks = next(iter(loader))
    assert (images.shape, masks.shape) == ((4, 3, 16, 16), (4, 1, 16, 16))
    assert "too small" in " ".join(verdict.notes) and "partners" in " ".join(verdict.notes)


@pytest.mark.parametrize(("folder", "targets"), [("images/", ["0", "1"]), ("images/cat/", [0, 0])])
def test_the_code_for_an_index_with_captions_gives_the_captions(tmp_path, folder, targets):
    write(tmp_path, {f"{folder}{n}.jpg": encode(picture(n)) for n in range(2)})
    write(tmp_path, {f"captions/{n}.txt": b"%d" % n for n in range(2)})
    index = build_index(tmp_path / "images", tmp_path / "index", pair={"text": "captions/{stem}.txt"})
    measured = measurements(images=dataclasses.replace(PHOTO, crop=16, short_side=18), workers=1)
    measured = dataclasses.replace(measured, data=Doctor(index, S3Options()).data)
    code = settings_as_code(recommend(measured)[0], measured, str(tmp_path / "index"), S3Options(), None)
    exec(code, names := {})
    with names["train"] as train:
        assert [train[n][1] for n in range(2)] == targets


def failed_step(*arguments):
    done = cli_here("doctor", *arguments, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert f"Error: Failed step: {report['failed_step']}. {report['error']}\n" in done.stderr
    return report["failed_step"]


@pytest.mark.parametrize(
    ("status", "code", "step"),
    [
        (404, "NoSuchBucket", "name"),
        (403, "InvalidAccessKeyId", "credentials"),
        (400, "ExpiredToken", "credentials"),
        (403, "AccessDenied", "permission"),
        (404, "NoSuchKey", "objects"),
    ],
)
def test_a_refusal_names_its_step(s3, index, status, code, step):
    s3.intercept = lambda request: error(status, code)
    assert failed_step(index) == step


def test_failures_before_any_reply_name_their_step(s3, index, monkeypatch):
    too_long = "x" * 64  # No resolver is asked for such a name.
    with pytest.raises(UnicodeError):
        socket.getaddrinfo(too_long, 1)
    monkeypatch.setenv("HTTP_PROXY", f"http://{too_long}:1")
    assert failed_step(index) == "name"
    monkeypatch.delenv("HTTP_PROXY")
    assert failed_step(index, "--endpoint-url", f"http://127.0.0.1:{free_port()}") == "connection"
    assert failed_step(index, "--endpoint-url", s3.url.replace("http", "https")) == "TLS"
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with ThreadedS3(tls=context) as untrusted:
        assert failed_step(index, "--endpoint-url", untrusted.url) == "TLS"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert failed_step(index) == "credentials"


def test_an_index_that_is_missing_or_empty(index, tmp_path):
    build_index(SOURCE).select(slice(0)).save(tmp_path / "empty")
    assert failed_step(tmp_path / "nowhere") == failed_step(tmp_path / "empty") == "index"
