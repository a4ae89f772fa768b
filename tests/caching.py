"""Short ways to use the cache, and to look at it from outside."""

import os
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from s3stream import S3ImageDataset, build_index
from s3stream.cache.folder import Folder
from tests.data import ROOT, numbered

ENTRY = 96 * 1024
"""What a body of `blobs` takes in the cache."""
OVERHEAD = 100_000
"""More than a small tier's own files take, but never by a whole entry."""
TURNS_FOR_A_PROMPT_WRITE = range(5)
"""Workers see each other's entries at once only if a write takes under 0.25 s, which one turn may miss."""


def blobs(count):
    return numbered(count, ENTRY - 100)


def number(data):
    """A decoder for `blobs` that checks every byte."""
    assert data[20:] == b"." * (ENTRY - 120)
    return int(data[:20])


def upload(s3, count, prefix="train/"):
    s3.put(blobs(count), prefix)
    return build_index(f"s3://data/{prefix}", include="*")


def cached(index, cache, **options):
    return S3ImageDataset(index, cache=cache, **{"decoder": number, **options})


def epoch(dataset, workers=0, **options):
    """Read each row once, shuffled, and return how many had to be fetched. Hedges do not count.

    It ends once the cache has written or refused them all, however busy the machine is.
    """
    before = dataset.stats()
    loader = DataLoader(dataset, 16, shuffle=True, num_workers=workers, collate_fn=list, **options)
    assert sum(map(len, loader)) == len(dataset)
    if not workers:  # Those finish their writes as they end.
        finish_writing(dataset)
    after = dataset.stats()
    misses = len(dataset) - (after.ram_hits + after.disk_hits - before.ram_hits - before.disk_hits)
    assert misses <= after.requests - before.requests <= misses + after.hedges - before.hedges
    return misses


def finish_writing(dataset):
    """A batch waits only a moment for its writes. What is still queued is a hit, for this dataset alone."""
    if cache := dataset._images.open_cache():
        cache.flush()


def entries(folder):
    return sorted(folder.path.glob("?/*"))


def on_disk(dir):
    return Folder.on_disk(dir.resolve())


def in_ram(dir):
    return Folder.in_ram(dir.resolve())


def du(path):
    """What `du` counts. Files may come and go meanwhile."""
    total = 0
    for folder, _, files in os.walk(path):
        for each in (folder, *(os.path.join(folder, file) for file in files)):
            try:
                total += os.lstat(each).st_blocks * 512
            except FileNotFoundError:
                continue
    return total


def with_small_mount(path, options, code, *arguments):
    """Run a program that sees a tmpfs of its own at `path`, and return what it printed."""
    script = 'mount -t tmpfs -o "$0" tmpfs "$1" && shift && exec "$@"'
    done = _with_own_mounts(script, options, path, sys.executable, "-c", code, *arguments, cwd=ROOT)
    return done.stdout, done.stderr


def without_shared_memory(program, variables):
    """Run a program that finds no /dev/shm, and return what it printed."""
    script = (
        "touch null urandom && for each in null urandom; do mount --bind /dev/$each $each; done && mount -t "
        "tmpfs tmpfs /dev"
        " && for each in null urandom; do touch /dev/$each && mount --bind $each /dev/$each; done && exec "
        '"$0" "$1"'
    )
    return _with_own_mounts(script, sys.executable, program, cwd=program.parent, env=variables).stdout


def _with_own_mounts(script, *arguments, **options):
    private = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*private, "sh", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110, **options)
    assert done.returncode == 0, done.stderr
    return done
