"""This process's place in the job. It is looked up when needed, as the process group may start late."""

from __future__ import annotations

import os
import socket
from typing import TypeVar

import torch
import torch.distributed as dist

from s3stream.machine import usable_cores

T = TypeVar("T")

# Beyond this they outrun any one GPU, and each holds batches in /dev/shm.
_MOST_WORKERS = 32


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if in_group() else 1


def rank() -> int:
    return dist.get_rank() if in_group() else 0


def launched_size() -> int:
    """What the launcher says, whether or not the process group has been started."""
    return _from_environment("WORLD_SIZE") or 1


def node_of(rank: int) -> str:
    """A name for the machine of `rank`, if that is this process or all machines are alike."""
    if in_group() and (node := os.environ.get("GROUP_RANK")):
        return node
    per_node = _from_environment("LOCAL_WORLD_SIZE")
    return str(rank // per_node) if per_node else socket.gethostname()


def gather(value: T) -> list[T]:
    values = [value] * world_size()
    dist.all_gather_object(values, value)
    return values


def workers_per_rank() -> int:
    sharing = _from_environment("LOCAL_WORLD_SIZE")
    if not sharing and "SLURM_LOCALID" not in os.environ:  # Slurm gives each task cores of its own.
        processes = max(world_size(), launched_size())
        sharing = processes > 1 and min(processes, torch.cuda.device_count() or processes)
    return min(max(usable_cores() // (sharing or 1), 1), _MOST_WORKERS)


def _from_environment(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
