"""Where the training loop's waiting goes. Each wait is laid to what the awaited batch's time went on."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Generator
from typing import Any

from s3stream.errors import UsageError
from s3stream.profiling.diagnosis.twins import Epochs


class Tally:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Until the batch was made. Its way from there is the caller's to time."""
        self.batches = self.samples = self.first_samples = 0
        self.had_to_wait = False
        """For the last batch."""

    def reset(self) -> None:
        self.seconds.clear()
        self.batches = self.samples = 0

    def watch(self, epochs: Epochs) -> Generator[Any, None, None]:
        """The batches of one epoch after another."""
        with contextlib.closing(epochs):
            for epoch in epochs:
                asked, is_first = time.time(), True
                with contextlib.closing(epoch):
                    for batch, stopwatch in epoch:
                        assert stopwatch is not None
                        waited, making = max(stopwatch.stopped_at - asked, 0), sum(stopwatch.seconds.values())
                        if is_first and waited > making:
                            self.seconds["startup"] += waited - making
                            waited = making
                        for name, seconds in stopwatch.seconds.items():
                            self.seconds[name] += waited * seconds / making
                        self.batches += 1
                        self.samples += stopwatch.samples
                        self.first_samples = self.first_samples or stopwatch.samples
                        self.had_to_wait, is_first = waited > 0, False
                        yield batch
                        asked = time.time()
                if is_first:
                    raise UsageError(
                        "The loader gives no batch. Check its dataset, its sampler and drop_last."
                    )
                self.seconds["startup"] += time.time() - asked
