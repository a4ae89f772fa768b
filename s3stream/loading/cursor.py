"""The one owner of a loader's epoch and position."""

import warnings

from s3stream.errors import S3StreamWarning
from s3stream.loading.batches import BuiltinBatchSampler, LoaderPosition
from s3stream.loading.custom_batches import Batches


class EpochCursor:
    """Records how far a loader has come, and where its next loop starts. Nothing else advances an epoch.

    A sampler's `set_epoch` is only a request, which the cursor picks up whenever it is consulted.
    """

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        self.is_looping = False
        self._next_start = LoaderPosition(0)
        self._delivered: LoaderPosition | None = None
        """The position after the last delivered batch. It is None once that loop has run to its end."""
        self.knows_epoch = False
        """Whether a loop, a state or `set_epoch` has said which epoch it is."""
        self._was_positioned = False
        """Whether the loader itself, and not only its sampler, has been given an epoch or a state."""
        self._last_start: LoaderPosition | None = None
        """Where the last loop began. It is None if an epoch or a state has been given since."""
        self._requested_epoch: int | None = None
        self._used_epoch: int | None = None
        """The last epoch that was finished or delivered several batches, which is more than a look."""
        self._steps = 0

    @property
    def epoch(self) -> int:
        """The current epoch. Between loops, the epoch that the next loop will run."""
        return (self.position() if self.is_looping else self.next_start()).epoch

    def position(self) -> LoaderPosition:
        """Return the position that a state saved now would resume from."""
        start = self.next_start()
        return self._delivered or (start if start.done else self.batches.epoch_start(start))

    def next_start(self) -> LoaderPosition:
        if (epoch := self.batches.take_requested_epoch()) is not None:
            self._move_to(epoch)
        return self._next_start

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)
        self._move_to(epoch)
        self._was_positioned = True

    def restore(self, position: LoaderPosition) -> None:
        self.batches.take_requested_epoch()  # A loaded state overrides any earlier `set_epoch`.
        self._next_start, self._delivered = position, None
        self._last_start = self._used_epoch = None
        self.knows_epoch = self._was_positioned = True

    def undo_sampler_request(self) -> None:
        """Keep a loaded position or a chosen epoch, though Fabric sets the sampler's epoch from 0 on."""
        if self._was_positioned:
            self.batches.set_epoch(self._next_start.epoch)

    def cycle(self) -> None:
        """Make the next loop another pass within the last loop's epoch, with an order of its own.

        If it took the next epoch instead, `set_epoch` would later go back to that epoch and repeat it.
        """
        self.next_start()  # A pending `set_epoch` comes first.
        if (last := self._last_start) and self.batches.follows_set_epoch:
            self._next_start = LoaderPosition(last.epoch, cycle=last.cycle + 1)

    def begin_epoch(self) -> LoaderPosition:
        """Return the position at which a new iteration starts. It is used again until `confirm_epoch`."""
        start = self.next_start()
        # The epoch of a user's sampler is the user's to set.
        if isinstance(self.batches, BuiltinBatchSampler):
            self.batches.sampler.epoch = start.epoch
        self._delivered = start if start.done else self.batches.epoch_start(start)
        return start

    def confirm_epoch(self, start: LoaderPosition) -> None:
        """Record that the loop has started, so that the next loop runs the following epoch."""
        self._next_start, self.is_looping = LoaderPosition(start.epoch + 1), True
        self._last_start, self._steps, self.knows_epoch = start, 0, True

    def advance(self, position: LoaderPosition) -> None:
        self._delivered = position
        self._steps += 1
        if self._steps > 1:
            self._used_epoch = position.epoch

    def end_epoch(self) -> None:
        if self._last_start:
            self._used_epoch = self._last_start.epoch
        self._delivered, self.is_looping = None, False

    def _move_to(self, epoch: int) -> None:
        self._warn_of_repeats(epoch)
        self._requested_epoch, self._used_epoch, self._last_start, self.knows_epoch = epoch, None, None, True
        if epoch != self._next_start.epoch:  # A loaded position within that very epoch is kept.
            self._next_start = LoaderPosition(epoch)
        if not self.is_looping:
            self._delivered = None

    def _warn_of_repeats(self, epoch: int) -> None:
        """Warn if the caller counts epochs upwards, but runs several loops in each."""
        requested, used = self._requested_epoch, self._used_epoch
        if requested is not None and used is not None and requested < epoch <= used:
            warnings.warn(
                f"set_epoch({epoch}) goes back to an epoch that the loader has already run, so its order "
                "and augmentation will repeat. Each loop takes the next epoch by itself. If you loop "
                "several times in one epoch, remove the calls of set_epoch.",
                S3StreamWarning,
                stacklevel=5,
            )
