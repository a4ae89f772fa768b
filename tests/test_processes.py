"""Forks, pickles, exits and what they leave behind."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch.utils.data import ConcatDataset, DataLoader

from benchmarks.slow_s3 import Latency, error
from s3stream import S3ImageDataset, S3StreamWarning, build_index
from s3stream.errors import UnreachableError
from tests.conftest import wait_until
from tests.data import SOURCE, dataset_of, numbered, python

OPENING = """
import gc, sys, threading, psutil
from torch.utils.data import DataLoader
from s3stream import S3ImageDataset
def make():
    return S3ImageDataset(sys.argv[1], decoder=int)
"""


@pytest.fixture
def index(s3, tmp_path):
    s3.put(numbered(64))
    build_index(SOURCE, tmp_path / "index", include="*")
    return tmp_path / "index"


def test_nothing_leaks_and_nothing_is_printed(s3, index, tmp_path):
    program = """
def held():
    return psutil.Process().num_fds()
for turn in range(10):
    dataset = make()
    for _ in DataLoader(dataset, batch_size=16, num_workers=turn % 3, collate_fn=len):
        break
    dataset.prefetch(range(64))
    if turn % 2:
        dataset.close()
        assert not any(thread.name == "s3stream" for thread in threading.enumerate())
        assert dataset[5][0] == 5
    del dataset
    gc.collect()
    assert not any(thread.name == "s3stream" for thread in threading.enumerate())
    if turn == 3:
        settled = held()
assert held() <= settled, (held(), settled)
left_open = make()
left_open.prefetch(range(64))
"""
    s3.latency = Latency(20)
    (tmp_path / "tmp").mkdir()
    settings = {"PYTHONWARNINGS": "always::ResourceWarning", "TMPDIR": str(tmp_path / "tmp")}
    python(OPENING + program, index, env={**os.environ, **settings})
    assert not list((tmp_path / "tmp").glob("s3stream*"))


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_ends_a_run_that_waits_for_s3(s3, index, workers):
    s3.latency = Latency(100_000, sigma=0, stall_rate=0)
    program = OPENING + f"list(DataLoader(make(), batch_size=4, num_workers={workers}))"
    command = [sys.executable, "-c", program, index]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        wait_until(lambda: len(s3.unanswered) >= 4 * max(workers, 1), seconds=60)
        children = psutil.Process(run.pid).children()
        os.killpg(run.pid, signal.SIGINT)
        _, said = run.communicate(timeout=30)
    assert said.endswith("KeyboardInterrupt\n") and said.count("Traceback") == 1
    assert not any(child.is_running() for child in children)


def test_forking_while_requests_are_in_flight_harms_neither_side(s3):
    dataset = dataset_of(s3, numbered(64), decoder=int)
    s3.latency = Latency(30, stall_rate=0)
    for _ in range(5):
        dataset.prefetch(range(64))
        batches = DataLoader(dataset, batch_size=32, num_workers=2, worker_init_fn=lambda _: gc.collect())
        assert [value for values, _ in batches for value in values.tolist()] == list(range(64))
        assert [value for value, _ in dataset] == list(range(64))
    assert dataset.stats().retries == 0


def test_a_validation_set_sits_out_an_outage_once_the_training_set_has_made_contact(s3):
    train = dataset_of(s3, numbered(2), decoder=int)
    val = S3ImageDataset(train.index, decoder=int)
    list(DataLoader(train, batch_size=2, num_workers=1))
    loader = DataLoader(val, batch_size=2, num_workers=1)
    ends = time.monotonic() + 8
    s3.intercept = lambda request: error(503, "ServiceUnavailable") if time.monotonic() < ends else None
    assert next(iter(loader))[0].tolist() == [0, 1]


def test_first_contact_with_a_silent_server_ends_a_batch_larger_than_the_pool(s3):
    dataset = dataset_of(s3, numbered(200), decoder=int)
    s3.latency = Latency(100_000, sigma=0, stall_rate=0)
    with pytest.raises(UnreachableError, match=r"00000.bin.*silent.*2 attempts.*endpoint"):
        dataset.__getitems__(range(200))


def test_serial_use_in_a_worker_warns_once(s3):
    dataset = dataset_of(s3, numbered(20), decoder=int)
    list(DataLoader(ConcatDataset([dataset]), batch_size=10))
    list(DataLoader(dataset + dataset, batch_size=10, num_workers=1))
    loader = DataLoader(ConcatDataset([dataset]), batch_size=10, num_workers=1)
    with pytest.raises(S3StreamWarning, match=r"one item at a time.*a \+ b"):  # Our warnings are errors here.
        list(loader)
    assert len(list(loader)) == 2


def test_a_subclass_that_reads_other_rows_warns(s3):
    class Reversed(S3ImageDataset):
        def __getitem__(self, row):
            return super().__getitem__(-1 - row)

    dataset = Reversed(dataset_of(s3, numbered(20)).index, decoder=int)
    with pytest.raises(S3StreamWarning, match="subclass"):
        list(DataLoader(dataset, batch_sampler=[range(10)], num_workers=1))


def test_copies_work_and_outlive_their_original(s3):
    dataset = dataset_of(s3, numbered(4), decoder=int)
    dataset[0]
    shallow, deep, pickled = copy.copy(dataset), copy.deepcopy(dataset), pickle.dumps(dataset)
    shallow.transform = str
    assert (shallow[1][0], deep[2][0], dataset[3][0]) == ("1", 2, 3)
    assert (dataset.stats().requests, deep.stats().requests) == (3, 1)
    del dataset, shallow
    gc.collect()
    revived = pickle.loads(pickled)
    assert revived[3][0] == 3 and revived.stats().requests == 1


def test_training_goes_on_when_the_temporary_folder_is_gone(s3, index, tmp_path):
    program = """
import shutil, tempfile
dataset = make()
shutil.rmtree(tempfile.gettempdir())
print(len(list(DataLoader(dataset, batch_size=16, num_workers=2, collate_fn=len))), dataset[1][0])
print(dataset.stats().requests, dataset.bad_keys())
"""
    (tmp_path / "tmp").mkdir()
    said = python(OPENING + program, index, env={**os.environ, "TMPDIR": str(tmp_path / "tmp")})
    assert said == "4 1\n1 []\n"
