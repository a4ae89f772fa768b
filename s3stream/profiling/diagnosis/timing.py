"""A stopwatch on each batch, where it is made. Our datasets name their stages; other ones' are inferred."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from s3stream.profiling import probe
from s3stream.stages import Stopwatch, stage

_HOOKS = ("transform", "transforms", "target_transform")


class Timer:
    """It travels to the workers with the dataset."""

    def __init__(self, dataset: Any) -> None:
        self._foreign = [] if probe.s3_datasets(dataset) else probe.nested_datasets(dataset)

    @contextlib.contextmanager
    def __call__(self, samples: int) -> Iterator[Stopwatch]:
        stopwatch = Stopwatch("decode" if self._foreign else "transform", samples)
        with _hooks_timed(self._foreign) as hooks, stopwatch:
            blocked = _seconds_blocked()
            yield stopwatch
            blocked = _seconds_blocked() - blocked - sum(hook.seconds_idle for hook in hooks)
        if self._foreign:  # Outside of its transforms, it waits for I/O or it decodes.
            stopwatch.seconds["network"] = min(max(blocked, 0), stopwatch.seconds["decode"])
            stopwatch.seconds["decode"] -= stopwatch.seconds["network"]


class _Hook:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.__wrapped__, self.seconds_idle = call, 0.0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with stage("transform"):
            before = _seconds_idle()
            result = self.__wrapped__(*arguments, **options)
            self.seconds_idle += _seconds_idle() - before
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@contextlib.contextmanager
def _hooks_timed(datasets: list[object]) -> Iterator[list[_Hook]]:
    """For one batch only, as without workers these are the user's very objects."""
    places = [
        (attributes, name)
        for attributes in (getattr(dataset, "__dict__", {}) for dataset in datasets)
        for name in _HOOKS
        if callable(attributes.get(name))
    ]
    hooks = [_Hook(attributes[name]) for attributes, name in places]
    try:
        for (attributes, name), hook in zip(places, hooks, strict=True):
            attributes[name] = hook
        yield hooks
    finally:
        for (attributes, name), hook in zip(places, hooks, strict=True):
            attributes[name] = hook.__wrapped__


def _seconds_blocked() -> float:
    """A clock that runs while this thread neither works nor, where that is known, queues for a core."""
    try:
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        queued = 0
    return _seconds_idle() - queued


def _seconds_idle() -> float:
    """Cheap enough to read for each sample."""
    return time.perf_counter() - time.thread_time()
