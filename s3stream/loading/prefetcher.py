"""GPUPrefetcher."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from s3stream.errors import UsageError
from s3stream.loading.staging import Staged, Stager, transformed, usable_device
from s3stream.stages import stage


class GPUPrefetcher:
    """Copies any iterable's next batch to the device while the model works on this one.

    A batch is any nesting of tensors in tuples, lists, dicts and dataclasses. `transform` runs on the
    device: on the first item of a tuple or a list, and else on the whole batch.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        device: torch.device | str | int,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be one callable, not a {type(transform).__name__}.")
        self._iterable, self._device, self._transform = iterable, usable_device(device), transform
        self._idle: list[Stager] = []
        """Kept between epochs, as each new stream takes memory of its own from torch's allocator."""

    @property
    def dataset(self) -> Any:
        """The wrapped loader's."""
        return self._iterable.dataset  # type: ignore[attr-defined]

    @property
    def sampler(self) -> Any:
        """The wrapped loader's."""
        return self._iterable.sampler  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # The iterable is read on the caller's thread: it may draw from the generators that the model uses.
        batches = iter(self._iterable)
        stager = self._idle.pop() if self._idle else Stager(self._device)
        try:
            with ThreadPoolExecutor(1, "s3stream-prefetch") as copier:
                coming = _send_next(batches, stager, copier)
                while coming is not None:
                    with stage("copy"):
                        batch = stager.collect(coming.result())
                    coming = _send_next(batches, stager, copier)
                    yield batch if self._transform is None else transformed(batch, self._transform)
        finally:
            self._idle.append(stager)


def _send_next(batches: Iterator[Any], stager: Stager, copier: ThreadPoolExecutor) -> Future[Staged] | None:
    try:
        with stage("wait"):
            return copier.submit(stager.send, next(batches))
    except StopIteration:
        return None
    except Exception as error:  # It is raised in its turn, after the good batch before it.
        failed: Future[Staged] = Future()
        failed.set_exception(error)
        return failed
