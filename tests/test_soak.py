"""A short soak, and tests that its checks can fail. Only `make soak` runs long enough to judge memory."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.soak import checks, samples, supervisor


@pytest.mark.timeout(300)
def test_a_short_soak_delivers_every_sample_once_under_every_fault(tmp_path):
    flags = "--samples 12000 --keys 1000 --batch-size 32 --outage 6 --key-seconds 5 --kills 2 --out"
    result = supervisor.soak(supervisor.parse_arguments([*flags.split(), str(tmp_path)]))
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert not result["problems"], logs
    assert list(result["counts"].values()) == [checks.SampleCounts(6000, wrong=0, lost=0, repeated=0)] * 2
    assert len(result["events"]) == 13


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
