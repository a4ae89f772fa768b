"""Filling the cache ahead of training, on all cores."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Generator
from torch.utils.data import DataLoader, Dataset

from s3stream.cache import CacheSession
from s3stream.errors import BadSampleError, UsageError
from s3stream.machine import usable_cores
from s3stream.reader import Decoding, Reader

_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Warmed:
    """What `warm()` found, in objects."""

    added: int = 0
    already_there: int = 0
    bad: int = 0
    """Missing or undecodable. `bad_keys()` lists them."""
    left_out: int = 0
    """For want of room. It stops fetching once the cache is full."""


@dataclasses.dataclass
class Warming(Dataset[Warmed]):
    """Each item is the work on one chunk of rows."""

    rows: int
    open: Callable[[], tuple[Reader, CacheSession]]
    decoding: Decoding
    on_bad: Callable[[int], object]
    _stride: int = 1
    _homeless_before: int | None = None

    def run(self, workers: int | None) -> Warmed:
        if workers is None:
            # A worker takes seconds to start on some systems, which a small job would not repay.
            workers = min(usable_cores(), len(self) // 2) if len(self) > 2 else 0
        elif not isinstance(workers, int) or workers < 0:
            raise UsageError(f"workers must be a whole number from 0 up, not {workers!r}.")
        self._stride, totals = max(workers, 1), Counter[str]()
        # With a generator of its own, warming leaves the training's random numbers alone.
        loader = DataLoader(
            self, batch_size=None, num_workers=workers, collate_fn=vars, generator=Generator()
        )
        parts = iter(loader)  # Forks before the bar has taken over the terminal.
        console = Console(stderr=True)
        columns = TextColumn("Warming"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        progress = Progress(*columns, console=console, transient=True)
        with progress if console.is_terminal or console.is_jupyter else contextlib.nullcontext():
            bar = progress.add_task("", total=self.rows)
            for part in parts:
                totals.update(part)
                progress.update(bar, completed=totals.total())
        return Warmed(**totals)

    def __len__(self) -> int:
        return -(-self.rows // _CHUNK)

    def __getitem__(self, chunk: int) -> Warmed:
        reader, cache = self.open()
        homeless = cache.rejected
        if self._homeless_before is None:
            self._homeless_before = homeless
        rows, cold = self._rows_of(chunk), self._cold(chunk, cache)
        warm, bad = len(rows) - len(cold), 0
        if homeless > self._homeless_before:
            return Warmed(already_there=warm, left_out=len(cold))
        with reader.batch(cold):
            # torch deals chunks out in turn, so this is the one that comes next to this worker.
            reader.prefetch(self._cold(chunk + self._stride, cache))
            for row in cold:
                try:
                    reader.take(row, self.decoding)
                except BadSampleError:
                    self.on_bad(row)
                    bad += 1
        cache.flush()
        left_out = min(cache.rejected - homeless + cache.keys(cold).count(None), len(cold) - bad)
        return Warmed(len(cold) - bad - left_out, warm, bad, left_out)

    def _rows_of(self, chunk: int) -> range:
        return range(self.rows)[chunk * _CHUNK : (chunk + 1) * _CHUNK]

    def _cold(self, chunk: int, cache: CacheSession) -> list[int]:
        return [
            row
            for row in self._rows_of(chunk)
            if not ((slot := cache.keys([row])[0]) and cache.is_warm(slot))
        ]
