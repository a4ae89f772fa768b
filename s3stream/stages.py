"""Marks the stages of loading, as ranges in a `torch.profiler` trace and on a `StageStopwatch`."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

from s3stream.internals import is_profiler_running

Stage = Literal["network", "cache", "decode", "transform", "collate", "copy", "wait", "batch_transform"]

_running: ContextVar["StageStopwatch | None"] = ContextVar("stopwatch", default=None)


class StageStopwatch:
    """Adds up one thread's seconds in each loading stage, such as "decode", during a `with` block.

    Time counts for the innermost stage. Time outside of all stages counts for the stage passed as `rest`.
    """

    def __init__(self, rest: Stage, samples: int = 0) -> None:
        self.samples = samples
        self.seconds: defaultdict[Stage, float] = defaultdict(float)
        self.stopped_at = 0.0  # By `time.time`, which is the same in all processes.
        self.current_stage, self._since = rest, 0.0

    def __enter__(self) -> "StageStopwatch":
        self._token = _running.set(self)
        self._since = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.switch_to(self.current_stage)
        self.stopped_at = time.time()
        _running.reset(self._token)
        del self._token  # It cannot be pickled, and a stopwatch is sent along with its batch.

    def switch_to(self, name: Stage) -> Stage:
        """Start timing the loading stage `name`, and return the stage that was being timed until now."""
        before, now = self.current_stage, time.perf_counter()
        self.seconds[before] += now - self._since
        self.current_stage, self._since = name, now
        return before


_NO_OP = contextlib.nullcontext()


def stage(name: Stage) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that times a stage, such as "decode", if a stopwatch or a profiler runs."""
    if _running.get() is None and not is_profiler_running():
        return _NO_OP
    return _marked_stage(name, _running.get())


@contextlib.contextmanager
def _marked_stage(name: Stage, stopwatch: StageStopwatch | None) -> Iterator[None]:
    outer = stopwatch.switch_to(name) if stopwatch else name
    profiler = sys.modules["torch"].profiler if is_profiler_running() else None  # This never imports torch.
    try:
        with profiler.record_function(f"s3stream::{name}") if profiler else _NO_OP:
            yield
    finally:
        if stopwatch:
            stopwatch.switch_to(outer)
