"""Filling the cache before training, on all cores."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Generator
from torch.utils.data import DataLoader, Dataset

from s3stream.cache import CacheSession
from s3stream.dataset.column import Column
from s3stream.errors import BadSampleError, UsageError
from s3stream.machine import usable_cores
from s3stream.reading import FileDecoder

_CHUNK_ROWS = 128


@dataclasses.dataclass(frozen=True)
class Warmed:
    """The result of `warm()`, as counts of objects."""

    added: int = 0
    already_there: int = 0
    bad: int = 0
    """The objects that are missing or cannot be decoded. `bad_keys()` lists them."""
    left_out: int = 0
    """The objects for which the cache had no room. Fetching stops once the cache is full."""


def warm_column(column: Column, workers: int | None, on_bad_row: Callable[[int], object]) -> Warmed:
    """Read every object of a column that its cache lacks, with a progress bar."""
    chunks = -(-len(column.rows) // _CHUNK_ROWS)
    if workers is None:
        # A worker takes seconds to start on some systems, which a small job would not repay.
        workers = min(usable_cores(), chunks // 2) if chunks > 2 else 0
    elif not isinstance(workers, int) or workers < 0:
        raise UsageError(f"workers must be a whole number from 0 up, not {workers!r}.")
    _session(column).flush()  # Writes that earlier reads left in the queue would look like misses.
    # With a generator of its own, the loader leaves the training's random numbers alone.
    options = {"num_workers": workers, "collate_fn": vars, "generator": Generator()}
    warmer = _Warmer(column, max(workers, 1), on_bad_row)
    # The workers are forked here, before the progress bar takes over the terminal.
    results = iter(DataLoader(warmer, None, sampler=range(chunks), **options))  # type: ignore[arg-type]
    console, totals = Console(stderr=True), Counter[str]()
    columns = TextColumn("Warming"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, transient=True)
    with progress if console.is_terminal or console.is_jupyter else contextlib.nullcontext():
        bar = progress.add_task("", total=len(column.rows))
        for counts in results:
            totals.update(counts)
            progress.update(bar, completed=totals.total())
    return Warmed(**totals)


@dataclasses.dataclass
class _Warmer(Dataset[Warmed]):
    """A dataset for torch's loader, in which reading item `n` caches the nth chunk of a column's rows."""

    column: Column
    workers: int
    on_bad_row: Callable[[int], object]
    _rejected_at_start: int | None = None

    def __getitem__(self, chunk: int) -> Warmed:
        column = self.column
        reader, cache = column.open_reader(), _session(column)
        rejected = cache.rejected
        if self._rejected_at_start is None:
            self._rejected_at_start = rejected
        missing = self._missing_rows(chunk, cache)
        present, bad = len(self._rows(chunk)) - len(missing), 0
        if rejected > self._rejected_at_start:
            return Warmed(already_there=present, left_out=len(missing))
        with reader.batch(missing):
            # torch deals the chunks to its workers in turn, so this one comes to this worker next.
            reader.prefetch(self._missing_rows(chunk + self.workers, cache))
            runs = column.read(missing) if column.caches_pixels else reader.read(missing, FileDecoder(len))
            for run in runs:
                for number, value in run:
                    if isinstance(value, BadSampleError):
                        self.on_bad_row(missing[number])
                        bad += 1
        cache.flush()
        left_out = min(cache.rejected - rejected + cache.keys(missing).count(None), len(missing) - bad)
        return Warmed(len(missing) - bad - left_out, present, bad, left_out)

    def _rows(self, chunk: int) -> list[int]:
        rows = self.column.rows
        return rows.present(range(len(rows))[chunk * _CHUNK_ROWS : (chunk + 1) * _CHUNK_ROWS])

    def _missing_rows(self, chunk: int, cache: CacheSession) -> list[int]:
        rows = self._rows(chunk)
        return [
            row
            for row, keys in zip(rows, cache.keys(rows), strict=True)
            if not (keys and cache.is_warm(keys))
        ]


def _session(column: Column) -> CacheSession:
    session = column.open_cache()
    assert session is not None
    return session
