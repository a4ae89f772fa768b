"""Prefetching a worker's later batches, as far ahead as the store's latency requires."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from s3stream.dataset import SampleSource
from s3stream.dataset.block_indices import is_block_batch
from s3stream.dataset.forms import BatchForm
from s3stream.loading.schedule import BatchTask

_FIRST_TARGET_ROWS, _MAX_TARGET_ROWS = 32, 1 << 20


class _LookaheadBatch(NamedTuple):
    """A worker's later batch whose rows, given as `(id(dataset), row)` pairs, have been requested."""

    number: int
    indices: list[Any]
    rows: set[tuple[int, int]]


class LookaheadPrefetcher:
    """Prefetches the rows of a worker's later batches, twice as far ahead whenever a batch has to wait."""

    def __init__(self, source: SampleSource, form: BatchForm) -> None:
        self._source, self._form = source, form
        self._target_rows = _FIRST_TARGET_ROWS
        self.reset()

    def reset(self) -> None:
        """Forget the upcoming and prefetched batches. This is safe while another thread is in `around`."""
        self._upcoming: deque[tuple[int, list[Any]]] = deque()
        self._prefetched: deque[_LookaheadBatch] = deque()
        self._is_first_batch, self._last_planned = True, -1

    @contextlib.contextmanager
    def around(self, task: BatchTask) -> Iterator[None]:
        """Prefetch this worker's later batches on entering a `with` block that reads `task`'s batch."""
        source, upcoming, prefetched = self._source, self._upcoming, self._prefetched
        upcoming.extend(task.upcoming)
        if prefetched and prefetched[0].number == task.number:
            rows = prefetched.popleft().rows
        else:
            rows = self._prefetch(task.number, task.indices, upcoming)  # Before any later batch's requests.
        rows_ahead = sum(len(batch.rows) for batch in prefetched)
        while upcoming and (rows_ahead < self._target_rows or upcoming[0][0] <= task.number):
            number, indices = upcoming.popleft()
            if number > task.number:
                prefetched.append(_LookaheadBatch(number, indices, self._prefetch(number, indices, upcoming)))
                rows_ahead += len(prefetched[-1].rows)
        # A row that a later batch needs too belongs to that batch's prefetch, so reading it would make the
        # batches in between look stale, and would use up the later batch's request.
        is_shared = any(not rows.isdisjoint(batch.rows) for batch in prefetched)
        ahead = [index for batch in prefetched for index in batch.indices] if is_shared else []
        if ahead:
            source.prefetch(ahead, self._form)
        waited, started = source.seconds_waited, time.perf_counter()
        yield
        if ahead:
            source.prefetch(ahead, self._form)
        if not self._is_first_batch and source.seconds_waited - waited > 0.01 * (
            time.perf_counter() - started
        ):
            self._target_rows = min(2 * max(self._target_rows, len(task.indices)), _MAX_TARGET_ROWS)
        self._is_first_batch = False

    def _prefetch(
        self, number: int, indices: list[Any], upcoming: deque[tuple[int, list[Any]]]
    ) -> set[tuple[int, int]]:
        """Request a batch. Its GETs also fetch those rows of later batches that lie next to its own."""
        if self._source.has_members and number > self._last_planned and not is_block_batch(indices):
            later = [batch for batch in upcoming if batch[0] > number]
            self._source.plan([*indices, *(index for _, batch in later for index in batch)], self._form)
            self._last_planned = later[-1][0] if later else number
        return self._source.prefetch(indices, self._form)
