"""The global generators of torch, Python and numpy: lent to augmentation, and handed back unchanged."""

from __future__ import annotations

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch
import xxhash

from s3stream.loading.shuffling import key_of

_drawn_at: Counter[str] = Counter()


def new_seed() -> int:
    """It follows from `torch.manual_seed`, without moving torch's generator, and differs for each call."""
    state = xxhash.xxh3_64_hexdigest(torch.get_rng_state().numpy().data)
    _drawn_at[state] += 1
    return key_of(state, _drawn_at[state]) >> 11  # 53 bits survive any JSON reader.


def seed_cpu(seed: int) -> None:
    # All three are Mersenne Twisters, so equal seeds could give equal draws.
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed each GPU too.
    random.seed(seed)
    np.random.seed(seed >> 32)


@contextlib.contextmanager
def borrowed(device: torch.device | None = None) -> Iterator[Callable[[int], None]]:
    """Yields the function that seeds them, a GPU's included if one is in use."""
    gpus = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        indexes = {torch.cuda.current_device(), device.index if device and device.type == "cuda" else None}
        gpus = [torch.cuda.default_generators[index] for index in indexes if index is not None]
    on_mps = device is not None and device.type == "mps"

    def seed(value: int) -> None:
        seed_cpu(value)
        for generator in gpus:
            generator.manual_seed(value)
        if on_mps:
            torch.mps.manual_seed(value)

    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *gpus):
            restore.callback(generator.set_state, generator.get_state())
        if on_mps:
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield seed
