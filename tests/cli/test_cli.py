"""The commands `s3stream index` and `s3stream demo`."""

import math
import os
import re
import signal
import socket
import subprocess

import pytest
import torch

from benchmarks.servers.slow_s3 import Response, StoredObject, error
from s3stream import Index, S3ImageDataset
from s3stream.demo import sample_images, training
from tests.conftest import free_port, wait_until
from tests.support.data import SOURCE, class_folders, cli, cli_here, start_cli, write
from tests.support.servers import tcp_server


def test_the_summary_counts_what_was_indexed_and_left_out(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.put({"cat/1.jpg": b"x" * 1500, "[red]\x1b[2J/1.png": b"x" * 500, "tmp/1.jpg": b"x", "void/": b""})
    s3.put({"cat/a.txt": b"x", "cat/b.txt": b"x", "cat/0.jpg": b"", "top.jpg": b"x"})
    s3.put({"cat/old.jpg": StoredObject(b"x", storage_class="GLACIER")})
    done = cli_here("index", SOURCE, "-o", "out.parquet", "--exclude", "tmp/", "--exclude", "cat")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "Wrote out.parquet",
        "  images    2",
        "  classes   3 ([red]\\x1b[2J, cat, void)",
        "  bytes     2.0 kB",
        "  left out  1 matched by --exclude, such as tmp/1.jpg",
        "            1 folder markers, such as void/",
        "            2 without an image extension, such as cat/a.txt",
        "            1 empty (zero bytes), such as cat/0.jpg",
        "            1 archived (GLACIER or DEEP_ARCHIVE), such as cat/old.jpg",
        "            1 outside the class folders, such as top.jpg",
        "Folders with no image still get a label: void. If they are not classes, leave them out with "
        "--exclude 'NAME/*'.",
        "No listed key matches cat. A glob must match the whole key below the prefix, "
        "with its folders and any archive's name.",
    ]


def test_the_flags_reach_the_requests_and_the_index(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    s3.put({"a/1.npy": b"x", "b/1.npy": b"x", "b/1.jpg": b"x"})
    start = ("index", SOURCE, "--endpoint-url", s3.url)
    first, second = tmp_path / "a", tmp_path / "b"
    signing = ("--region", "eu-west-2", "--request-payer", "requester")
    cli_here(*start, "-o", first, "--include", "*.npy", *signing)
    cli_here(*start, "-o", second, "--include", "b/*", "--no-sign-request", "--classes-from", first)
    signed, unsigned = (request.headers for request in s3.requests)
    assert "/eu-west-2/" in signed["authorization"] and signed["x-amz-request-payer"] == "requester"
    assert "authorization" not in unsigned
    assert Index.open(second).table.select(["key", "label"]).to_pylist() == [{"key": "b/1.jpg", "label": 1}]


def test_a_terminal_shows_progress(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    s3.put({"a/1.jpg": b"x"})
    done = cli_here("index", SOURCE, "-o", tmp_path / "a")
    assert "Listing" in done.stderr and "1 keys" in done.stderr


def assert_fails(tmp_path, message, *arguments):
    """Check that `s3stream index` prints one error line, and leaves an existing output file unchanged."""
    (tmp_path / "old").write_bytes(b"the previous index")
    done = cli_here("index", *arguments, "-o", tmp_path / "old")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", done.stderr), done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the previous index"]


@pytest.mark.parametrize(
    ("arguments", "reply", "message"),
    [
        (["s3://nobucket/train"], None, "'nobucket' does not exist.*Check its name"),
        (["s3://data/Train"], None, "no objects under s3://data/Train/.*letter case"),
        (["data/train"], None, "no objects under /.*data/train/.*s3://bucket/prefix"),
        ([SOURCE, "--profile", "none"], None, "none.*list-profiles"),
        ([SOURCE, "--region", "eu west"], None, "eu west.*region"),
        ([SOURCE, "--classes-from", "none.parquet"], None, "none.parquet cannot be read"),
        ([SOURCE, "--endpoint-url", "localhost:9000"], None, "not a URL.*http://host:port"),
        ([SOURCE], error(403, "AccessDenied"), "denied.*s3:ListBucket"),
        ([SOURCE, "--no-sign-request"], error(403, "AccessDenied"), "denied.*drop --no-sign-request"),
        ([SOURCE, "--endpoint-url", "http://127.0.0.1:1/data"], None, "ends in the bucket's name"),
        ([SOURCE], error(301, "PermanentRedirect"), "not in the region us-east-1.*--region"),
        ([SOURCE], error(400, "ExpiredToken"), "expired.*Renew"),
        ([SOURCE], Response(200, b"<html>A web page</html>"), "does not answer like S3.*endpoint"),
    ],
)
def test_a_failure_prints_one_message_and_keeps_the_previous_index(s3, tmp_path, arguments, reply, message):
    s3.intercept = lambda request: reply
    assert_fails(tmp_path, message, *arguments)


def test_missing_credentials_are_explained(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert_fails(tmp_path, "no AWS credentials.*--no-sign-request", SOURCE)


def test_a_wrong_endpoint_is_explained(s3, tmp_path):
    with tcp_server(lambda client: client.recv(9999) and client.sendall(b"SSH-2.0\r\n")) as port:
        for url, message in [
            (f"http://127.0.0.1:{free_port()}", "no connection.*refused.*endpoint"),
            (s3.url.replace("http", "https"), "no TLS connection.*http://"),
            (f"http://127.0.0.1:{port}", "not HTTP.*port"),
        ]:
            assert_fails(tmp_path, message, SOURCE, "--endpoint-url", url)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_listing_keeps_the_previous_index(s3, tmp_path, signal_number):
    s3.put(class_folders(4))
    s3.page_size = 2
    s3.script(None, {"delay": 60})
    (tmp_path / "old").write_bytes(b"the previous index")
    with start_cli("index", SOURCE, "-o", tmp_path / "old", stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(s3.requests) >= 2)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=50)[1] and process.returncode
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the previous index"]


def test_the_demo_learns_and_ignores_the_users_aws_settings(s3, tmp_path):
    (tmp_path / "config").write_text("not [ a config")
    settings = {"AWS_PROFILE": "real", "AWS_CONFIG_FILE": str(tmp_path / "config"), "HTTP_PROXY": s3.url}
    done = cli("demo", env={**os.environ, **settings})
    assert (done.returncode, done.stderr) == (0, "")
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", done.stdout))
    assert last < first / 2  # This takes two epochs, which the demo runs however slow the machine is.
    assert "one at a time" in done.stdout
    assert re.search(r"RandomResizedCrop +this process +fast", done.stdout)
    assert not s3.requests
    port = int(re.search(r"127.0.0.1:(\d+)", done.stdout)[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_the_demo_runs_on_a_flat_folder_with_a_broken_file(tmp_path):
    files = {key.replace("/", "-"): body for key, body in class_folders(6).items()}
    done = cli("demo", write(tmp_path, {**files, "broken.jpg": b"no"}))
    assert done.returncode == 0, done.stderr
    assert "7 of your images" in done.stdout and "to detect a tint" in done.stdout
    assert done.stdout.count("broken.jpg") == 1


def test_the_demos_model_learns_without_classes(tmp_path):
    # This takes many epochs, so it runs without the demo's time limit.
    images = list(sample_images.generate_images().items())[:64]
    folder = write(tmp_path, {key.replace("/", "-"): body for key, body in images})
    with S3ImageDataset(folder, training.TRANSFORM) as dataset, torch.random.fork_rng(devices=[]):
        losses = list(training.train(dataset, seconds=math.inf))
    assert losses[-1] <= losses[0] / 2


def test_the_demo_refuses_a_folder_without_images(tmp_path):
    done = cli_here("demo", tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("Error: There are no images")
