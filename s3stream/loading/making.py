"""Making a batch, in a worker or in the training process: look ahead, seed each sample, collate."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset, default_collate, get_worker_info

from s3stream.dataset import nesting
from s3stream.dataset.routing import Routed, route
from s3stream.loading import generators, shuffling
from s3stream.loading.sampler import as_array
from s3stream.loading.schedule import Task
from s3stream.reader import Reader
from s3stream.stages import Stopwatch, stage
from s3stream.transforms.batch_memory import BatchMemory

_FIRST_REACH = 32
_WATCH_SECONDS = 0.05

Timer = Callable[[int], contextlib.AbstractContextManager[Stopwatch | None]]
"""Takes the number of a batch's samples."""


def untimed(_samples: int) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


class Made(NamedTuple):
    batch: Any
    stopwatch: Stopwatch | None = None


class BatchMaker(Dataset[Any]):
    """What torch's loader sees as its dataset: each index is a `Task`, and each item a finished batch.

    `run` is shared with the training process, which changes it to call off all earlier tasks.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        is_batched: bool,
        worker_init: Callable[[int], None] | None,
        run: Any,
        timer: Timer,
    ) -> None:
        self._dataset, self._collate, self._is_batched = dataset, collate, is_batched
        self._worker_init, self._run, self._timer = worker_init, run, timer
        self._channels = nesting.channels(dataset)
        self._reads_batches = is_batched and nesting.has_own_batching(dataset)
        self._writes_in_place = is_batched and collate is default_collate and not self._reads_batches
        self._guesses = nesting.likely_wrapped(dataset)
        self._coming: deque[tuple[int, Routed]] = deque()
        self._reach = _FIRST_REACH
        """Rows to fetch ahead. It doubles whenever a batch had to wait for its objects."""
        self._serving: int | None = None
        self._switching: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def start_worker(self, number: int) -> None:
        # The user's code looks for its own dataset there, and may set attributes on it.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        gc.freeze()  # The parent's garbage may hold a GPU's memory, which a forked child must not free.
        self._switching = threading.Lock()
        self._guesses = nesting.likely_wrapped(self._dataset)  # Spawning has changed each `id`.
        threading.Thread(target=self._watch, name="s3stream-watch", daemon=True).start()
        if self._worker_init:
            self._worker_init(number)

    def __getitem__(self, task: Task) -> Made:
        with self._switching:
            if task.run != self._run.value:
                return Made(None)
            is_first = task.run != self._serving
            if is_first:
                self._serving = task.run
                self.drop_requests()
        try:
            with self._timer(len(task.indices)) as stopwatch:
                return Made(self._make(task, is_first), stopwatch)
        except Exception:
            if task.run == self._run.value:
                raise
            return Made(None)

    def drop_requests(self) -> None:
        self._coming = deque()
        for reader in self._readers():
            # In the training process, another thread may be waiting for a read of its own.
            reader.drop_requests(awaited_too=get_worker_info() is not None)

    def _watch(self) -> None:
        """The worker's own thread may be waiting for S3, or for torch, when its run is called off."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._switching:
                if self._serving not in (None, self._run.value):
                    self.drop_requests()

    def _make(self, task: Task, is_first: bool) -> Any:
        in_worker = get_worker_info() is not None
        key = shuffling.key_of("augment", task.seed, task.epoch)
        seeds = shuffling.seeds(key, as_array(task.positions))
        batch_seed = shuffling.key_of("batch", key, task.positions.start)
        waited, started = self._seconds_waited(), time.perf_counter()
        with contextlib.nullcontext(generators.seed_cpu) if in_worker else generators.borrowed() as seed:
            memory = BatchMemory(len(seeds), shared=in_worker) if self._writes_in_place else None
            with self._looking_ahead(task), memory or contextlib.nullcontext():
                if self._reads_batches:
                    seed(seeds[0] if seeds else batch_seed)
                    samples = self._dataset.__getitems__(task.indices)
                else:
                    samples = []
                    for index, each in zip(task.indices, seeds, strict=True):
                        if task.run != self._run.value:
                            return None
                        seed(each)
                        sample = self._sample(index)
                        samples.append(memory.take_in(sample) if memory else sample)
            if not is_first and self._seconds_waited() - waited > 0.01 * (time.perf_counter() - started):
                self._reach = min(2 * max(self._reach, len(seeds)), 1 << 20)
            seed(batch_seed)
            with stage("collate"):
                return self._collated(samples, memory)

    def _route(self, indices: list[Any]) -> Routed:
        return route(self._dataset, indices, self._guesses)

    def _sample(self, index: Any) -> Any:
        return self._dataset[index]

    def _collated(self, samples: list[Any], memory: BatchMemory | None) -> Any:
        if memory and memory.holds([each[0] if type(each) is tuple and each else None for each in samples]):
            return [memory.batch, *default_collate([each[1:] for each in samples])]
        self._writes_in_place = False  # Another transform, or something that comes after our crop.
        return self._collate(samples if self._is_batched else samples[0])

    @contextlib.contextmanager
    def _looking_ahead(self, task: Task) -> Iterator[None]:
        coming, routed = self._coming, None
        coming.extend((number, self._route(indices)) for number, indices in task.coming)
        while coming and coming[0][0] <= task.number:
            number, rows = coming.popleft()
            routed = rows if number == task.number else None
        routed = routed or self._route(task.indices)
        window = Routed()
        for _, rows in coming:
            if window.count >= self._reach:
                break
            window.extend(rows)
        unannounced = self._unannounced()
        with routed.expecting():
            window.prefetch()
            yield
        if self._guesses and self._unannounced() - unannounced > len(task.indices) / 2:
            self._guesses = {}  # The wrapper reads other rows than it is asked for.
            self.drop_requests()
        elif routed.overlaps(window):  # This batch has used up what was fetched for a later one too.
            window.prefetch()

    def _seconds_waited(self) -> float:
        return sum(reader.seconds_waited for reader in self._readers())

    def _unannounced(self) -> int:
        return sum(reader.unannounced for reader in self._readers())

    def _readers(self) -> list[Reader]:
        return [reader for channel in self._channels if (reader := channel.reader.peek())]
