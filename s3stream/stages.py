"""The stages of loading, by name: as ranges in a `torch.profiler` trace, and on `diagnose`'s stopwatch."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal

Stage = Literal["network", "cache", "decode", "transform", "collate", "copy", "wait", "batch_transform"]

_running: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)
_UNWATCHED = contextlib.nullcontext()


class Stopwatch:
    """One thread's time. A moment counts for the innermost stage, and outside of all for `rest`."""

    def __init__(self, rest: Stage, samples: int = 0) -> None:
        self.samples = samples
        self.seconds: defaultdict[Stage, float] = defaultdict(float)
        self.stopped_at = 0.0
        """By the clock that all processes share."""
        self._current, self._since = rest, 0.0

    def __enter__(self) -> Stopwatch:
        self._token, self._since = _running.set(self), time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.switch_to(self._current)
        self.stopped_at = time.time()
        _running.reset(vars(self).pop("_token"))  # Without it, the stopwatch can be pickled.

    def switch_to(self, name: Stage) -> Stage:
        """Returns the stage that ran until now."""
        before, now = self._current, time.perf_counter()
        self.seconds[before] += now - self._since
        self._current, self._since = name, now
        return before


def stage(name: Stage) -> contextlib.AbstractContextManager[None]:
    """It is entered several times for each sample, so it does nothing unless someone is looking."""
    stopwatch, profiler = _running.get(), sys.modules.get("torch.autograd.profiler")
    if not getattr(profiler, "_is_profiler_enabled", False):
        profiler = None
    return _watched(name, stopwatch, profiler) if stopwatch or profiler else _UNWATCHED


@contextlib.contextmanager
def _watched(name: Stage, stopwatch: Stopwatch | None, profiler: Any) -> Iterator[None]:
    outer = stopwatch.switch_to(name) if stopwatch else name
    try:
        with profiler.record_function(f"s3stream::{name}") if profiler else _UNWATCHED:
            yield
    finally:
        if stopwatch:
            stopwatch.switch_to(outer)
