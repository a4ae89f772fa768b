"""Which rows a loader can reach, so that no other row takes a bad sample's place."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from s3stream.dataset import nesting
from s3stream.dataset.bad_samples import BadSamplePolicy, SubstituteRows
from s3stream.dataset.sample_reader import reader_of

Mask = NDArray[np.bool_]


class ReachableRows:
    """The rows of each `S3ImageDataset` that a loader reaches. They are found at the first bad sample.

    `sampled` marks the indices of `dataset` that the loader's sampler can give. It is True if the sampler
    can give all, and None if nothing is known about it.
    """

    def __init__(self, dataset: Any, sampled: Mask | bool | None) -> None:
        self._dataset, self._sampled = dataset, sampled

    def of(self, policy: BadSamplePolicy) -> SubstituteRows | None:
        return self._by_policy.get(policy)

    @cached_property
    def _by_policy(self) -> dict[BadSamplePolicy, SubstituteRows]:
        found: dict[BadSamplePolicy, SubstituteRows] = {}

        def visit(dataset: Any, mask: Mask | bool, is_exact: bool, ancestors: tuple[object, ...]) -> None:
            if reader := reader_of(dataset):
                length = len(reader.images.rows)
                if np.shape(mask) not in ((), (length,)) or nesting.length_of(dataset) != length:
                    mask, is_exact = True, False  # A subclass numbers its items in its own way.
                earlier = found.get(reader.bad_samples, SubstituteRows(np.zeros(length, bool), True))
                found[reader.bad_samples] = SubstituteRows(earlier.mask | mask, earlier.is_exact and is_exact)
                return
            children = nesting.children_below(dataset, ancestors)
            masks = _masks_of_children(dataset, children, mask)
            # An unknown wrapper may reorder its items, which matters unless all of them can be reached.
            is_known = isinstance(dataset, Subset | ConcatDataset) or bool(np.all(mask))
            for child, child_mask in zip(children, masks or [True] * len(children), strict=True):
                visit(child, child_mask, is_exact and is_known and bool(masks), (*ancestors, dataset))

        visit(self._dataset, True if self._sampled is None else self._sampled, self._sampled is not None, ())
        return found


def mask_of(indices: Any, length: int) -> Mask | None:
    """Return a mask that marks `indices`, or None if they are not all positions in a list of this length."""
    mask = np.zeros(length, bool)
    try:
        mask[np.asarray(indices)] = True
    except (IndexError, TypeError, ValueError):
        return None
    return mask


def _masks_of_children(dataset: Any, children: list[Any], mask: Mask | bool) -> list[Any] | None:
    """Return the items of each child that the items in `mask` come from, or None if that is unknown."""
    length, lengths = nesting.length_of(dataset), [nesting.length_of(child) for child in children]
    if min([length, *lengths]) < 0:
        return None
    if isinstance(dataset, Subset) and len(dataset.indices) == length:
        inner = mask_of(np.asarray(dataset.indices)[mask], lengths[0]) if np.any(mask) and length else False
        return None if inner is None else [inner]
    if isinstance(dataset, ConcatDataset) and sum(lengths) == length:
        return np.split(np.broadcast_to(mask, length), dataset.cumulative_sizes[:-1])
    # As for prefetching, a wrapper of the same length is taken to pass its index on.
    return [mask] * len(children) if set(lengths) == {length} else None
