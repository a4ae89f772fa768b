"""A short soak, and tests that its checks can fail. Only `make soak` runs long enough to judge growth."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.soak import checks, samples, supervisor
from tests.support.data import python


@pytest.mark.timeout(300)
def test_a_short_soak_delivers_every_sample_once_under_every_fault(tmp_path):
    flags = "--samples 12000 --keys 1000 --batch-size 32 --outage 6 --key-seconds 5 --kills 2"
    flags += " --large-keys 48 --large-epochs 1 --out"
    result = supervisor.soak(supervisor.parse_arguments([*flags.split(), str(tmp_path)]))
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert not result["problems"], logs
    expected = [checks.SampleCounts(count, wrong=0, lost=0, repeated=0) for count in (6000, 6000, 48)]
    assert list(result["counts"].values()) == expected
    assert len(result["events"]) == 14 and result["events"]["cut large bodies"] == 100
    assert result["peaks"]["large"].added_mebibytes > 20  # The readings do see the objects.


def test_a_peak_over_a_stated_limit_is_detected():
    most_files = checks.STATED_LIMITS.files
    assert most_files <= 512 + 64 and not checks.exceeded_limits(checks.PeakUsage(704, most_files))
    memory, files = checks.exceeded_limits(checks.PeakUsage(800, most_files + 1))
    assert memory.startswith("800 MiB") and files.startswith(f"{most_files + 1} open files")


def test_a_leaked_socket_counts_as_a_file_and_a_live_connection_does_not():
    code = """
import psutil, socket
from benchmarks.soak.job_process import files_besides_connections
listener = socket.create_server(("127.0.0.1", 0))
before = files_besides_connections([psutil.Process()])
client, (served, _) = socket.create_connection(listener.getsockname()), listener.accept()
print(files_besides_connections([psutil.Process()]) - before)
served.close(), client.recv(1)
print(files_besides_connections([psutil.Process()]) - before)
"""
    assert python(code) == "0\n1\n"


def test_the_small_images_lie_in_40_sources(tmp_path):
    assert len({key.partition("/")[0] for key in samples.make(400, tmp_path / "digests.npy")}) == 40


def test_a_wrong_pixel_label_or_key_is_detected(tmp_path):
    (key, body), (other_key, _) = samples.make(2, tmp_path / "digests.npy").items()
    pixels = np.array(Image.open(io.BytesIO(body))).transpose(2, 0, 1)
    digests = np.load(tmp_path / "digests.npy")
    assert samples.is_correct(pixels, key, 0, digests)
    assert not samples.is_correct(pixels, key, 1, digests)
    assert not samples.is_correct(pixels, other_key, 1, digests)
    pixels[0, 0, 0] ^= 1
    assert not samples.is_correct(pixels, key, 0, digests)


def test_lost_and_repeated_samples_are_counted(tmp_path):
    lines = [{"epoch": 0, "numbers": [0, 1, 2], "wrong": ["x"]}, {"epoch": 1, "numbers": [0, 0], "wrong": []}]
    (tmp_path / "journal").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"epo')
    counts = checks.count_samples(tmp_path / "journal", keys=3, epochs=2)
    assert counts == checks.SampleCounts(5, wrong=1, lost=2, repeated=1)


def test_steady_growth_is_detected_but_a_warm_up_is_not():
    leaking = [checks.ResourceUsage(n, 500 + n, 9, 99 + n, 0) for n in range(100)]
    assert checks.growing_resources(leaking) == ["megabytes", "files"]
    warming_up = [checks.ResourceUsage(n, min(500 + 9 * n, 600), 9, 99, 0) for n in range(100)]
    assert not checks.growing_resources(warming_up)
