"""`s3stream doctor` against real servers. Its verdicts on given figures are in test_doctor_verdict.py."""

import json
import re
import socket
import ssl

import pytest
import trustme

from benchmarks.slow_s3 import Latency, Response, error
from s3stream import build_index
from tests.caching import with_small_mount
from tests.conftest import free_port
from tests.data import SOURCE, class_folders, cli_here, encode, numbered, picture, write
from tests.servers import ThreadedS3


@pytest.fixture
def index(s3, tmp_path):
    s3.put(class_folders(60))
    build_index(SOURCE, tmp_path / "it's.parquet")
    s3.requests.clear()
    return tmp_path / "it's.parquet"


def consult(*arguments):
    done = cli_here("doctor", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_only_reads_keeps_its_word_and_leaves_nothing(s3, index, tmp_path):
    s3.latency = Latency(20, stall_rate=0)
    (home := tmp_path / "ssd").mkdir()
    done = cli_here("doctor", index, "--dir", home / "cache", "--endpoint-url", s3.url, "--batch-size", 6)
    assert (done.returncode, done.stderr) == (0, "")
    promised = int(re.match(r"Measuring .* at most ([\d,]+) GETs", done.stdout)[1].replace(",", ""))
    assert 60 < len(s3.requests) <= promised and {each.method for each in s3.requests} == {"GET"}
    assert not list(home.iterdir())
    for topic in (
        "first byte",
        "p99",
        "in flight",
        "one core",
        "Pillow",
        "cores",
        "/dev/shm",
        "cache disk",
        "GPU",
    ):
        assert topic in done.stdout
    ending = " ".join(done.stdout.split())
    assert re.search(
        r"The limit is .* Expect about [\d,.]+ images/s .* makes 60 GETs .* each later one 0\.$", ending
    )
    code = re.search(r"^from s3stream .*?^loader = [^\n]*", done.stdout, re.M | re.S)[0]
    assert s3.url in code
    exec(code, names := {})
    with names["train"] as train, names["loader"] as loader:
        assert [sum(len(labels) for _, labels in loader) for _ in range(2)] == [60, 60]
        assert loader.batch_size == 6 and train.stats().ram_hits >= 60 and (home / "cache").exists()


def test_a_far_bucket_in_another_region_with_stale_rows(s3, index, monkeypatch):
    def redirect(request):
        if "/eu-west-3/" not in request.headers["authorization"]:
            return error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"})
        return None

    s3.latency, s3.intercept = Latency(400, sigma=0, stall_rate=0), redirect
    del s3.objects["train/cat/0000.jpg"]
    with ThreadedS3() as instance:  # A stand-in for the metadata service, on loopback.
        instance.intercept = lambda request: Response(200, b"us-west-2-lax-1a")
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        said = consult(index, "--batch-size", 4)
    network, notes = said["figures"]["network"], " ".join(said["notes"])
    assert said["limit"] == "network" and network["first_byte"]["p50"] >= 0.39
    assert "in eu-west-3 and this machine in us-west-2." in notes and "s3stream check" in notes


def test_a_local_folder_of_other_files_and_no_place_for_a_cache(tmp_path):
    build_index(write(tmp_path / "files", numbered(40)), tmp_path / "index", include="*")
    said = consult(tmp_path / "index", "--dir", tmp_path / "index" / "below a file")
    assert (
        said["figures"]["decoding"] is None
        and "decoder=bytes" in said["code"]
        and "disk=" not in said["code"]
    )
    assert said["first_epoch"]["requests"] == 0 and said["trial"]["cold"] > 0
    assert "no images" in " ".join(said["notes"]) and "no disk tier" in " ".join(said["notes"])


def test_the_code_for_an_index_with_masks_gives_the_masks(tmp_path):
    images = {f"images/{n}.jpg": encode(picture(n)) for n in range(4)}
    write(tmp_path, images | {f"masks/{n}.png": encode(picture(n, mode="L"), "PNG") for n in range(4)})
    build_index(tmp_path / "images", tmp_path / "index", pair={"mask": "masks/{stem}.png"})
    said = consult(tmp_path / "index", "--crop", 16, "--dir", tmp_path)
    exec(said["code"], names := {})
    with names["train"], names["loader"] as loader:
        images, masks = next(iter(loader))
    assert (names["normalize"](images).shape, masks.shape) == ((4, 3, 16, 16), (4, 1, 16, 16))
    assert "too small" in " ".join(said["notes"])


@pytest.mark.slow
def test_a_containers_small_shared_memory(index):
    program = "import sys; from s3stream.cli import main; sys.argv[0] = 's3stream'; main()"
    arguments = "doctor", index, "--json", "--crop", 224, "--batch-size", 256
    said = json.loads(with_small_mount("/dev/shm", "size=64m", program, *arguments)[0])
    assert "num_workers=0" in said["code"] and "--shm-size" in " ".join(said["notes"]) and said["trial"]


def failed_step(*arguments):
    done = cli_here("doctor", *arguments, "--json")
    said = json.loads(done.stdout)
    assert (
        done.returncode == 1
        and f"Error: Failed step: {said['failed_step']}. {said['error']}\n" in done.stderr
    )
    return said["failed_step"]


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


def test_the_steps_before_any_answer(s3, index, monkeypatch):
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
