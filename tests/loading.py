"""Small datasets for the loader's tests, and a way to start real ranks."""

import random
import subprocess
import sys

import numpy as np
import torch

from tests.conftest import free_port
from tests.data import ROOT, dataset_of, numbered


def augment(number):
    """The number, and a draw from each global generator."""
    return torch.tensor(
        [number, torch.rand(1).item(), random.random(), np.random.rand()], dtype=torch.float64
    )


def numbers(s3, count, /, transform=augment, **options):
    return dataset_of(s3, numbered(count), transform, decoder=int, **options)


def run(loader):
    return [batch[0].tolist() for batch in loader]


def rows(batches):
    return [int(sample[0]) for batch in batches for sample in batch]


def torchrun_command(processes, *arguments):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        processes,
        *meeting,
        *arguments,
    ]
    return list(map(str, command))


def torchrun(processes, *arguments, cwd=ROOT):
    done = subprocess.run(
        torchrun_command(processes, *arguments), cwd=cwd, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout
