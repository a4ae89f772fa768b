"""What can be learned about a user's sampler without iterating it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, SequentialSampler

from s3stream.dataset.substitutes import iterates_as

_MAX_NESTING = 4


def nested_samplers(sampler: object, unwrap: Callable[[object], object]) -> list[Any]:
    """Return `sampler` and those that it wraps, outermost first. `unwrap` gives the next one, or None."""
    nested = [sampler]
    while len(nested) < _MAX_NESTING and (inner := unwrap(nested[-1])) is not None:
        nested.append(inner)
    return nested


def says_it_shards(sampler: object) -> bool:
    """Return whether a sampler appears to know of the ranks."""
    return isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank")


def gives_a_share(nested: list[Any]) -> bool:
    """Return whether one of the nested samplers gives each rank only a share of the indices."""
    return any(says_it_shards(each) and getattr(each, "num_replicas", None) != 1 for each in nested)


def has_fixed_order(sampler: object) -> bool:
    """Return whether `sampler` is known to give the same order every time."""
    return iterates_as(sampler, SequentialSampler, list, tuple, range, np.ndarray, torch.Tensor)
