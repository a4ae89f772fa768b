"""The fixtures that all tests share: an environment without AWS, and three S3 servers on loopback."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import time
import urllib.request
import zlib
from unittest import mock

import boto3
import pytest
import torch
from hypothesis import HealthCheck, settings

from s3stream.demo import server as moto_server
from s3stream.generators import seed_all
from tests.support import fork_server
from tests.support.data import free_port
from tests.support.servers import ThreadedS3

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


def pytest_addoption(parser):
    parser.addoption("--bucket", metavar="URL", help="run tests/store/test_any_bucket.py in this real bucket")


def pytest_configure(config):
    config.users_environment = dict(os.environ)
    if fork_server.IS_SUPPORTED and config.getoption("numprocesses", None):  # xdist's workers share a server.
        os.environ[fork_server.ADDRESS_VARIABLE] = fork_server.server_address()


def pytest_ignore_collect(collection_path, config):
    is_simulated = config.pluginmanager.has_plugin("tests.support.simulated_cuda.plugin")
    return True if collection_path.name == "simulated_gpu" and not is_simulated else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-simulated-gpu`")


def pytest_collection(session):
    gc.disable()  # Importing torch and the other libraries creates millions of objects and no garbage.


def pytest_collection_finish(session):
    gc.freeze()  # Each full collection, here or in a forked worker, would otherwise scan them all.
    gc.enable()


@pytest.fixture(autouse=True)
def _seed_generators(request):
    """Give a loader or a transform without a seed the same draws in every run.

    Loaders that are made from one state of torch's generator get different seeds. So each test starts from a
    state of its own, or its draws would depend on the tests before it.
    """
    seed_all(zlib.crc32(request.node.nodeid.encode()))


@pytest.fixture(scope="session", autouse=True)
def _isolate_from_aws(tmp_path_factory):
    with moto_server.isolated_from_aws():
        del os.environ["NO_PROXY"]
        os.environ.update(
            AWS_ACCESS_KEY_ID=ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=SECRET_KEY,
            AWS_ENDPOINT_URL="http://127.0.0.1:1",  # So that no mistake in a test can reach AWS.
            XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")),
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _restore_sigint():
    """Handle SIGINT again. A shell's background job ignores it, and child processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _collect_abandoned_workers():
    """Collect a loader that a test left in a reference cycle, so that it cannot stall a later test."""
    yield
    if multiprocessing.active_children():
        gc.collect()


@pytest.fixture(autouse=True)
def _restore_environment():
    """Undo the environment variables that libraries such as Lightning set."""
    with mock.patch.dict(os.environ):
        yield
    urllib.request.install_opener(None)  # It would keep the proxies that the first test to use it had set.


@pytest.fixture
def s3(monkeypatch):
    """Yield a scriptable server that has the bucket `data`, and make it the default endpoint."""
    with ThreadedS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def moto():
    """Yield a boto3 client of a moto server, which also accepts uploads."""
    with moto_server.running() as url:
        yield boto3.Session().client("s3", endpoint_url=url)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Yield a boto3 client of a real MinIO server in the region eu-west-3. MinIO checks signatures."""
    if not shutil.which("minio"):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("needs `minio` on the PATH (conda-forge's minio-server)")
    address = f"127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("minio")
    command = ["minio", "server", "--quiet", "--certs-dir", folder / "c", "--address", address, folder / "d"]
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
            wait_until(lambda: _responds(f"http://{address}/minio/health/cluster"), seconds=60)
            yield boto3.Session().client("s3", "eu-west-3", endpoint_url=f"http://{address}")
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    """Wait until `condition()` is true. The time limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def _responds(url):
    try:
        urllib.request.urlopen(url, timeout=2).close()
    except OSError:
        return False
    return True
