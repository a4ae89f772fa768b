"""Seeding and restoring the global random generators of torch, Python and numpy."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


def seed_torch(seed: int) -> None:
    """Seed torch's CPU generator alone. `torch.manual_seed` would seed every GPU too."""
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seed the CPU generators of torch, Python and numpy."""
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed >> 32)  # With torch's seed, the same Mersenne Twister would give the same draws.


@contextlib.contextmanager
def preserved_generators(device: torch.device | None = None) -> Iterator[Callable[[int], None]]:
    """Restore the global random generators on exit. Yield a function that seeds them, on the CPU and GPU."""
    gpu_generators = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        indexes = {torch.cuda.current_device(), device.index if device and device.type == "cuda" else None}
        gpu_generators = [torch.cuda.default_generators[index] for index in indexes if index is not None]
    on_mps = device is not None and device.type == "mps"

    def seed(value: int) -> None:
        seed_all(value)
        for generator in gpu_generators:
            generator.manual_seed(value)
        if on_mps:
            torch.mps.manual_seed(value)

    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *gpu_generators):
            restore.callback(generator.set_state, generator.get_state())
        if on_mps:
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield seed
