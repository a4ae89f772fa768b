"""Orders and seeds as pure functions of a position, so that nothing is stored, replayed or drawn.

A saved state counts positions in these orders, so they must never change. That is why they use no
library's generator.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_ROUNDS = 10


def key_of(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def seeds(key: int, positions: Numbers) -> list[int]:
    mixed: list[int] = _mix(positions.astype(np.uint64) + np.uint64(key)).tolist()
    return mixed


def permuted(positions: Numbers, length: int, key: int) -> Numbers:
    """What a shuffle of `range(length)` has at these positions.

    A Feistel network permutes the next power of four. What lands beyond `length` goes through it again.
    """
    half = np.uint64(max(-(-(length - 1).bit_length() // 2), 3))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(key_of(key, turn)) for turn in range(_ROUNDS)]
    values, open_ = positions.astype(np.uint64), np.arange(len(positions))
    while len(open_):
        left, right = values[open_] >> half, values[open_] & mask
        for each in keys:
            left, right = right, left ^ (_mix(right + each) & mask)
        values[open_] = left << half | right
        open_ = open_[values[open_] >= length]
    return values.astype(np.int64)


def shuffled(positions: Numbers, length: int, seed: int, epoch: int) -> Numbers:
    """Positions past the end are padding, and start over."""
    return permuted(positions % length, length, key_of("order", seed, epoch))


def shuffled_by_node(positions: Numbers, length: int, seed: int, epoch: int, nodes: Sequence[int]) -> Numbers:
    """Rank r, on the machine `nodes[r]`, reads every `len(nodes)`th position from r on.

    Each machine owns the rows that one fixed shuffle has at its ranks' positions, whatever the seed, so
    its cache serves the next job too. An epoch shuffles those positions among themselves.
    """
    turns, ranks = np.divmod(positions, len(nodes))
    node_of, moved = np.asarray(nodes), positions % length
    for node in np.unique(node_of[ranks]).tolist():
        members, here = np.flatnonzero(node_of == node), node_of[ranks] == node
        if owned := sum(len(range(rank, length, len(nodes))) for rank in members):
            local = turns[here] * len(members) + np.searchsorted(members, ranks[here])
            local = permuted(local % owned, owned, key_of("order", seed, epoch, node))
            moved[here] = local // len(members) * len(nodes) + members[local % len(members)]
    return permuted(moved, length, key_of("owners"))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
