"""Small datasets for the loader's tests, and helpers that start real ranks with torchrun."""

import random
import sys
import traceback

import numpy as np
import torch

from s3stream import build_index
from tests.support.data import ROOT, SOURCE, dataset_of, free_port, numbered, run_python


def augment(number):
    """Return the number, and one random draw from each global generator."""
    return torch.tensor(
        [number, torch.rand(1).item(), random.random(), np.random.rand()], dtype=torch.float64
    )


def random_patch(image):
    """Return a random patch of the image. Unlike torchvision's crops, this is quick to import in a worker."""
    left, top = int(torch.randint(20, ())), random.randrange(20)
    return torch.from_numpy(np.array(image.crop((left, top, left + 16, top + 16))))


def numbers(s3, count, /, transform=augment, **options):
    """Return a dataset in which row n decodes to the number n."""
    return dataset_of(s3, numbered(count), transform, decoder=int, **options)


def save_numbers_index(s3, count, folder):
    """Upload `count` numbered objects, and return the path of their index, for another process to open."""
    s3.put(numbered(count))
    build_index(SOURCE, folder / "index", include="*")
    s3.clear_log()
    return folder / "index"


def requested_rows(s3):
    """Return the rows of a `numbers` dataset that the server has been asked for."""
    return {int(request.key[-9:-4]) for request in list(s3.requests) if request.key}


def first_attempts(dataset_or_loader):
    """Return the number of requests without hedges and retries, which a busy machine can cause."""
    stats = dataset_or_loader.stats()
    return stats.requests - stats.hedges - stats.retries


def run(loader):
    """Run one epoch, and return each batch's samples as a list."""
    return [batch[0].tolist() for batch in loader]


def read_all(loader):
    """Return `list(loader)`. If that raises, stop the workers of torch's loader at once.

    The traceback would keep them in a reference cycle, and collecting that blocks for seconds.
    """
    try:
        return list(loader)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def rows(batches):
    """Return the rows in batches of `augment`'s samples."""
    return [int(sample[0]) for batch in batches for sample in batch]


def torchrun_command(processes, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes]
    return [str(part) for part in (*launcher, *address, *arguments)]


def torchrun(processes, *arguments, cwd=ROOT, fresh=False):
    """Run a script under torchrun, check that it succeeds, and return its stdout.

    torchrun forks the ranks, which saves their imports. With `fresh`, each is a new interpreter.
    """
    forking = [] if fresh or arguments[0] == "-m" else ["--start-method", "fork", "--run-path"]
    done = run_python(torchrun_command(processes, *forking, *arguments)[1:], cwd=cwd, timeout=220)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout
