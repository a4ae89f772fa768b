"""A short soak, and that its checks can fail. Memory is judged only by `make soak`."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.soak import audit, samples, supervisor


@pytest.mark.timeout(300)
def test_a_short_soak(tmp_path):
    flags = "--samples 24000 --keys 1500 --batch-size 32 --outage 6 --key-seconds 5 --kills 2 --out"
    found = supervisor.soak(supervisor.parse([*flags.split(), str(tmp_path)]))
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert not found["problems"], logs
    assert list(found["counts"].values()) == [audit.Count(12_000, 0, 0, 0)] * 2
    assert len(found["events"]) == 13


def test_a_wrong_pixel_label_or_key_is_seen(tmp_path):

    (key, body), (other, _) = samples.make(2, tmp_path / "digests.npy").items()
    planes, digests = (
        np.array(Image.open(io.BytesIO(body))).transpose(2, 0, 1),
        np.load(tmp_path / "digests.npy"),
    )
    assert samples.is_right(planes, key, 0, digests)
    assert not samples.is_right(planes, key, 1, digests) and not samples.is_right(planes, other, 1, digests)
    planes[0, 0, 0] ^= 1
    assert not samples.is_right(planes, key, 0, digests)


def test_lost_and_repeated_samples_and_growth_are_seen(tmp_path):
    lines = [{"epoch": 0, "numbers": [0, 1, 2], "wrong": ["x"]}, {"epoch": 1, "numbers": [0, 0], "wrong": []}]
    (tmp_path / "journal").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"epo')
    assert audit.count(tmp_path / "journal", keys=3, epochs=2) == audit.Count(5, wrong=1, lost=2, repeated=1)
    assert audit.growing([audit.Gauge(n, 500 + n, 9, 99 + n, 0) for n in range(100)]) == [
        "megabytes",
        "files",
    ]
    assert not audit.growing([audit.Gauge(n, min(500 + 9 * n, 600), 9, 99, 0) for n in range(100)])
