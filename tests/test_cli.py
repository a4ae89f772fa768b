import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from benchmarks.slow_s3 import Response, Stored, error
from s3stream import Index
from tests.conftest import free_port, wait_until
from tests.data import SOURCE, class_folders, cli, cli_here, write
from tests.servers import tcp_server


def test_the_summary(s3, tmp_path):
    s3.put({"cat/1.jpg": b"x" * 1500, "[red]\x1b[2J/1.png": b"x" * 500, "tmp/1.jpg": b"x", "void/": b""})
    s3.put({"cat/a.txt": b"x", "cat/b.txt": b"x", "cat/0.jpg": b"", "top.jpg": b"x"})
    s3.put({"cat/old.jpg": Stored(b"x", storage_class="GLACIER")})
    done = cli("index", SOURCE, "-o", "out.parquet", "--exclude", "tmp/", "--exclude", "cat", cwd=tmp_path)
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
        "Folders with no image still take a label: void. If they are no classes, leave them out with "
        "--exclude 'NAME/*'.",
        "No key matches cat. A glob must match the whole key below the prefix, as 'cat/*' does.",
    ]


def test_the_flags(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    s3.put({"a/1.npy": b"x", "b/1.npy": b"x", "b/1.jpg": b"x"})
    start = ("index", SOURCE, "--endpoint-url", s3.url)
    cli(
        *start,
        "-o",
        tmp_path / "a",
        "--include",
        "*.npy",
        "--region",
        "eu-west-2",
        "--request-payer",
        "requester",
    )
    cli(
        *start,
        "-o",
        tmp_path / "b",
        "--include",
        "b/*",
        "--no-sign-request",
        "--classes-from",
        tmp_path / "a",
    )
    signed, unsigned = (request.headers for request in s3.requests)
    assert "/eu-west-2/" in signed["authorization"] and signed["x-amz-request-payer"] == "requester"
    assert "authorization" not in unsigned
    assert Index.open(tmp_path / "b").table.select(["key", "label"]).to_pylist() == [
        {"key": "b/1.jpg", "label": 1}
    ]


def test_a_terminal_shows_progress(s3, tmp_path):
    s3.put({"a/1.jpg": b"x"})
    done = cli("index", SOURCE, "-o", tmp_path / "a", env={**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"})
    assert "Listing" in done.stderr and "1 keys" in done.stderr


def assert_fails(tmp_path, message, *arguments):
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
def test_one_message_and_the_previous_file_whole(s3, tmp_path, arguments, reply, message):
    s3.intercept = lambda request: reply
    assert_fails(tmp_path, message, *arguments)


def test_no_credentials(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert_fails(tmp_path, "no AWS credentials.*--no-sign-request", SOURCE)


def test_wrong_endpoints(s3, tmp_path):
    with tcp_server(lambda client: client.recv(9999) and client.sendall(b"SSH-2.0\r\n")) as port:
        for url, message in [
            (f"http://127.0.0.1:{free_port()}", "no connection.*refused.*endpoint"),
            (s3.url.replace("http", "https"), "no TLS connection.*http://"),
            (f"http://127.0.0.1:{port}", "not HTTP.*port"),
        ]:
            assert_fails(tmp_path, message, SOURCE, "--endpoint-url", url)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_listing_leaves_the_previous_file_whole(s3, tmp_path, ending):
    s3.put(class_folders(4))
    s3.page_size = 2
    s3.script(None, {"delay": 60})
    (tmp_path / "old").write_bytes(b"the previous index")
    command = [sys.executable, "-m", "s3stream", "index", SOURCE, "-o", tmp_path / "old"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: len(s3.requests) >= 2)
        run.send_signal(ending)
        assert "Traceback" not in run.communicate(timeout=20)[1] and run.returncode
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the previous index"]


def losses(done):
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", done.stdout)]


def test_the_demo_learns_and_leaves_the_users_aws_alone(s3, tmp_path):
    (tmp_path / "config").write_text("not [ a config")
    settings = {"AWS_PROFILE": "real", "AWS_CONFIG_FILE": str(tmp_path / "config"), "HTTP_PROXY": s3.url}
    done = cli("demo", env={**os.environ, **settings})
    assert losses(done)[-1] < losses(done)[0] / 2
    assert "one at a time" in done.stdout and done.stderr == ""
    assert not s3.requests
    port = int(re.search(r"127.0.0.1:(\d+)", done.stdout)[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


@pytest.mark.slow
def test_the_demo_on_a_flat_folder_with_a_broken_file(tmp_path):
    files = {key.replace("/", "-"): body for key, body in class_folders(40).items()}
    done = cli("demo", write(tmp_path, {**files, "broken.jpg": b"no"}))
    assert losses(done)[-1] < losses(done)[0]
    assert "41 of your images" in done.stdout and done.stdout.count("broken.jpg") == 1


def test_the_demo_on_a_folder_without_images(tmp_path):
    done = cli("demo", tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("Error: There are no images")
