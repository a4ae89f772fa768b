"""The one owner of a loader's epoch and position."""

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

    @property
    def epoch(self) -> int:
        """The current epoch. Between loops, the epoch that the next loop will run."""
        return (self.position() if self.is_looping else self.next_start()).epoch

    def position(self) -> LoaderPosition:
        """Return the position that a state saved now would resume from."""
        start = self.next_start()
        return self._delivered or (start if start.done else self.batches.epoch_start(start.epoch))

    def next_start(self) -> LoaderPosition:
        if (epoch := self.batches.take_requested_epoch()) is not None:
            self._move_to(epoch)
        return self._next_start

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)
        self._move_to(epoch)

    def restore(self, position: LoaderPosition) -> None:
        self.batches.take_requested_epoch()  # A loaded state overrides any earlier `set_epoch`.
        self._next_start, self._delivered = position, None

    def begin_epoch(self) -> LoaderPosition:
        """Return the position at which a new iteration starts. It is used again until `confirm_epoch`."""
        start = self.next_start()
        if isinstance(
            self.batches, BuiltinBatchSampler
        ):  # The epoch of a user's sampler is the user's to set.
            self.batches.sampler.epoch = start.epoch
        self._delivered = start if start.done else self.batches.epoch_start(start.epoch)
        return start

    def confirm_epoch(self, start: LoaderPosition) -> None:
        """Record that the loop has started, so that the next loop runs the following epoch."""
        self._next_start, self.is_looping = LoaderPosition(start.epoch + 1), True

    def advance(self, position: LoaderPosition) -> None:
        self._delivered = position

    def end_epoch(self) -> None:
        self._delivered, self.is_looping = None, False

    def _move_to(self, epoch: int) -> None:
        if epoch != self._next_start.epoch:  # A loaded position within that very epoch is kept.
            self._next_start = LoaderPosition(epoch)
        if not self.is_looping:
            self._delivered = None
