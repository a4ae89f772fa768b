"""Epochs with what Windows lacks taken away: fork, uvloop, /dev/shm and the calls that only Unix has."""

import json
import os

from s3stream import build_index
from tests.caching import without_shared_memory
from tests.data import ROOT, SOURCE, class_folders

# Every Python that starts with this on its path, a spawned worker too, runs it first.
SITECUSTOMIZE = """
import os, sys
sys.modules["uvloop"] = None
import asyncio, multiprocessing, random, torch
for name in ("fork", "register_at_fork", "sched_getaffinity", "posix_fadvise", "posix_fallocate", "pread", "pwrite",
             "readv", "writev", "preadv", "pwritev", "fdatasync", "killpg"):
    delattr(os, name)
"""
PROGRAM = """
import json, os, sys, torch
from s3stream import Cache, DataLoader, S3ImageDataset
from s3stream.store import pool

def grey(image):
    return image.getpixel((0, 0))[0], os.path.exists("/dev/shm"), pool.new_event_loop.__module__

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    dataset = S3ImageDataset("index", grey, short_side=32, cache=Cache(ram="9MB", disk="9MB", dir="cache"))
    plain = S3ImageDataset("index", grey, short_side=32)
    expected = [plain[row][0] for row in range(len(plain))]
    theirs = torch.utils.data.DataLoader(dataset, 4, num_workers=1, collate_fn=list)
    with DataLoader(dataset, 4, num_workers=1, collate_fn=list) as ours:
        for loader in (ours, ours, theirs):
            assert [tuple(each) for batch in loader for each, _ in batch] == expected
    print(json.dumps([expected[0][1:], dataset.stats().requests, dataset.stats().ram_hits]))
"""


def test_epochs_with_spawn_and_no_uvloop_or_shared_memory(s3, tmp_path):
    s3.put(class_folders(12))
    build_index(SOURCE, tmp_path / "index")
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "train.py").write_text(PROGRAM)
    variables = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    in_worker, requests, hits = json.loads(without_shared_memory(tmp_path / "train.py", variables))
    assert in_worker == [False, "asyncio.events"] and requests <= 13 and hits >= 24
