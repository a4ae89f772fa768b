import gc
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request

import boto3
import pytest
from hypothesis import HealthCheck, settings

from s3stream.demo import server as moto_server
from tests.servers import ThreadedS3

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


def pytest_collection(session):
    gc.disable()  # Importing torch and the other libraries creates millions of objects and no garbage.


def pytest_collection_finish(session):
    gc.freeze()  # Each full collection, here or in a forked worker, would otherwise scan them all.
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _away_from_aws(tmp_path_factory):
    with moto_server.isolated_from_aws():
        del os.environ["NO_PROXY"]
        os.environ.update(
            AWS_ACCESS_KEY_ID=ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=SECRET_KEY,
            AWS_ENDPOINT_URL="http://127.0.0.1:1",  # So that no slip in a test can reach AWS.
            XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")),
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_hear_ctrl_c():
    """A test run that a shell put in the background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def s3(monkeypatch):
    """The scriptable server, with the bucket `data`, as the default endpoint."""
    with ThreadedS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def moto():
    with moto_server.running() as url:
        yield boto3.Session().client("s3", endpoint_url=url)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A client of a real MinIO, which checks signatures, in the region eu-west-3."""
    if not shutil.which("minio"):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("needs `minio` on the PATH (conda-forge's minio-server)")
    address = f"127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("minio")
    command = [
        "minio",
        "server",
        "--quiet",
        "--certs-dir",
        folder / "certs",
        "--address",
        address,
        folder / "d",
    ]
    environment = {
        **os.environ,
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_SITE_REGION": "eu-west-3",
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _answers(f"http://{address}/minio/health/cluster"), seconds=60)
            yield boto3.Session().client("s3", "eu-west-3", endpoint_url=f"http://{address}")
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def _answers(url):
    try:
        urllib.request.urlopen(url, timeout=2).close()
    except OSError:
        return False
    return True
