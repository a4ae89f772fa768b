"""What can be learned about a user's sampler without iterating it."""

import itertools
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from s3stream import internals
from s3stream.dataset import SampleSource
from s3stream.dataset.substitutes import Mask, mask_of
from s3stream.loading.sampler import Sampler, weighted_order_of

_MAX_NESTING = 4


def nested_samplers(sampler: Any) -> list[Any]:
    """Return `sampler` and the samplers that it wraps, from the outermost to the innermost."""
    nested = [sampler]
    while len(nested) < _MAX_NESTING:
        inner = internals.sampler_in_lightning_wrapper(nested[-1])
        if inner is None and (inner := getattr(nested[-1], "sampler", None)) is None:
            break
        nested.append(inner)
    return nested


def says_it_shards(sampler: object) -> bool:
    """Return whether a sampler appears to know of the ranks."""
    return isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank")


def gives_a_share(sampler: object) -> bool:
    """Return whether `sampler`, or one that it wraps, gives each rank only a share of the indices."""
    return any(says_it_shards(s) and getattr(s, "num_replicas", None) != 1 for s in nested_samplers(sampler))


def indices_for_substitutes(loader: Any) -> Mask | bool | None:
    """Return the `sampled` argument of `ReachableRows` for a loader, or None if it replaces no row."""
    if not any(reader.bad_samples.replaces for reader in SampleSource(loader.dataset).readers):
        return None
    # torch makes a `BatchSampler` around the sampler, unless it was given a `batch_sampler`.
    has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    nested = nested_samplers(loader.batch_sampler if has_batch_sampler else loader.sampler)
    sampler, length = nested[-1], len(loader.dataset)
    if _iterates_as(sampler, Sampler) and (weighted := weighted_order_of(sampler)):
        return mask_of(np.flatnonzero(weighted.is_drawn), length)
    if _iterates_as(sampler, Sampler, DistributedSampler, RandomSampler, SequentialSampler):
        source: Any = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source
        return True if len(source) == length else mask_of(np.arange(len(source)), length)
    if _iterates_as(sampler, SubsetRandomSampler):
        return mask_of(sampler.indices, length)
    if _iterates_as(sampler, WeightedRandomSampler):
        return mask_of(np.flatnonzero(sampler.weights.cpu()), length)
    if _iterates_as(sampler, list, tuple, range, np.ndarray, torch.Tensor):
        is_batched = has_batch_sampler and len(nested) == 1
        return mask_of(list(itertools.chain.from_iterable(sampler)) if is_batched else sampler, length)
    return None


def _iterates_as(sampler: object, *classes: Any) -> bool:
    """Return whether `sampler` has the `__iter__` of one of `classes`. A subclass's own may give anything."""
    return any(getattr(type(sampler), "__iter__", None) is known.__iter__ for known in classes)
