"""`break`, `close()`, Ctrl-C, errors and killed workers: nothing hangs, and nothing stays behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from benchmarks.slow_s3 import Response
from s3stream import DataLoader, S3StreamError, build_index
from s3stream.errors import MissingObjectError, UsageError
from tests.conftest import wait_until
from tests.data import SOURCE, numbered, python
from tests.loading import numbers, rows, run

OPENING = """
import gc, os, sys, threading, time, psutil
from s3stream import DataLoader, S3ImageDataset
def make(workers, **options):
    return DataLoader(S3ImageDataset(sys.argv[1], decoder=int), 4, num_workers=workers, **options)
def left_behind():
    threads = [each.name for each in threading.enumerate() if each.name.startswith("s3stream")]
    return threads + psutil.Process().children()
"""


@pytest.fixture
def index(s3, tmp_path):
    s3.put(numbered(200))
    build_index(SOURCE, tmp_path / "index", include="*")
    return tmp_path / "index"


def stall_after(s3, count):
    s3.intercept = lambda request: (
        Response(200, delay=1000) if request.key >= f"train/c/{count:05d}" else None
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_break_cancels_the_requests_and_the_loader_carries_on(s3, workers):
    with DataLoader(numbers(s3, 200), 4, num_workers=workers) as loader:
        stall_after(s3, 4)
        for _ in loader:
            wait_until(lambda: len(s3.unanswered) >= 30)
            break
        wait_until(lambda: not s3.unanswered, seconds=4)  # Sooner than a silent request is retried.
        sent = s3.counts["get"]
        time.sleep(0.3)
        assert s3.counts["get"] == sent
        s3.script()
        assert rows(run(loader)) == list(range(200))


@pytest.mark.slow
def test_nothing_stays_after_close_collection_or_exit(s3, index):
    program = """
for turn in range(12):
    loader = make(turn % 3, device="cpu" if turn % 4 else None)
    for step, _ in enumerate(loader):
        if step == turn * 5:
            break
    if turn % 2:
        loader.close()
        assert not left_behind(), left_behind()
        assert len(list(loader)) == 50
    del loader, _
    assert not left_behind(), left_behind()
    gc.collect()
    if turn == 5:
        settled = psutil.Process().num_fds()
time.sleep(0.5)
assert psutil.Process().num_fds() <= settled + 2
left_open = iter(make(2))
next(left_open)
"""
    environment = {**os.environ, "PYTHONWARNINGS": "always::ResourceWarning"}
    python(OPENING + program, index, env=environment, timeout=220)  # It starts workers many times over.


@pytest.mark.parametrize("during", ["waiting", "training"])
@pytest.mark.parametrize("whom", [os.kill, os.killpg], ids=["a notebook's kernel", "a terminal's group"])
def test_ctrl_c(s3, index, during, whom):
    program = f"""
loader = make(2)
try:
    for _ in loader:
        print(flush=True)
        time.sleep({1000 if during == "training" else 0})
except KeyboardInterrupt:
    assert {during == "training"} or not left_behind(), left_behind()
    input()
    print(len(list(loader)))
"""
    stall_after(s3, 4)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", OPENING + program, index], text=True, start_new_session=True, **pipes
    ) as job:
        job.stdout.readline()
        wait_until(lambda: len(s3.unanswered) >= 30)
        time.sleep(0.2)
        children = psutil.Process(job.pid).children()
        whom(job.pid, signal.SIGINT)
        wait_until(lambda: not s3.unanswered)
        s3.script()
        time.sleep(0.5)
        assert job.communicate("\n", timeout=60) == ("50\n", "")
    assert not any(child.is_running() for child in children)


@pytest.mark.slow
def test_a_killed_worker_raises_in_the_loop_and_the_state_stands(s3, index):
    program = """
def train():
    loader, seen = make(2), []
    try:
        for numbers, _ in loader:
            seen += numbers.tolist()
            if len(seen) == 8:
                psutil.Process().children()[0].kill()
    except Exception as error:
        print("worker" in str(error), len(seen) < 200)
    loader.close()
    loader.load_state_dict({**loader.state_dict(), "done": len(seen)})
    print(seen + [n for numbers, _ in loader for n in numbers.tolist()] == list(range(200)))
thread = threading.Thread(target=train)  # Where torch cannot watch for it with a signal handler.
thread.start()
thread.join()
train()
"""
    assert python(OPENING + program, index) == "True True\nTrue\n" * 2


@pytest.mark.slow
def test_killed_workers_leave_no_files_to_the_garbage_collector(s3, index):
    program = """
loader, files = make(2), []
gc.disable()
for _ in range(6):
    try:
        for step, _ in enumerate(loader):
            if step == 2:
                psutil.Process().children()[0].kill()
    except Exception:
        loader.close()
    time.sleep(0.2)
    files.append(psutil.Process().num_fds())
print(files[-1] - files[1] < 4 or files)
"""
    assert python(OPENING + program, index) == "True\n"


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_in_its_batchs_turn(s3, workers):
    loader, delivered = DataLoader(numbers(s3, 40), 4, num_workers=workers), []
    del s3.objects["train/c/00021.bin"]
    with pytest.raises(MissingObjectError, match="00021"):
        delivered.extend(loader)
    assert len(delivered) == 5 and loader.state_dict()["done"] == 20
    assert not any(thread.name == "s3stream-loader" for thread in threading.enumerate())


class Unmovable(torch.Tensor):
    def to(self, *_):
        raise SystemExit("the thread is gone")


def test_a_dead_background_thread_raises_in_the_loop():
    loader = DataLoader(
        range(9), num_workers=1, device="cpu", collate_fn=lambda _: torch.ones(1).as_subclass(Unmovable)
    )
    with pytest.raises(SystemExit, match="the thread is gone"):
        list(loader)


def test_a_timeout_raises(s3):
    loader = DataLoader(numbers(s3, 8), 4, num_workers=1, timeout=0.5)
    stall_after(s3, 0)
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)


def test_a_loop_that_was_overtaken_says_so():
    loader = DataLoader(range(4), num_workers=0)
    with pytest.raises(UsageError, match="one loop at a time") as raised:
        list(zip(loader, loader, strict=True))
    assert isinstance(raised.value, S3StreamError) and len(list(loader)) == 4


def test_another_loaders_workers_leave_this_loop_alone(s3):
    with DataLoader(numbers(s3, 40), 4, num_workers=1) as train:
        seen = []
        for batch, _ in train:
            seen.append(batch.tolist())
            if len(seen) % 4 == 0:
                with DataLoader(range(3), num_workers=1, worker_init_fn=lambda _: gc.collect()) as val:
                    assert len(list(val)) == 3
        assert rows(seen) == list(range(40))
