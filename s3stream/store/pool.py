"""The process's one event loop, on a daemon thread that lives while any store is in use."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeVar

from s3stream.errors import S3StreamError
from s3stream.process import Closeable, PerProcess
from s3stream.store.gate import Gate
from s3stream.store.threads import finish_recent_calls

try:
    from s3stream.store.loop import Loop as new_event_loop
except ImportError:  # Windows has no uvloop, and no fork.
    from asyncio import new_event_loop  # type: ignore[assignment]

T = TypeVar("T")

THREAD_NAME = "s3stream"
_PATIENCE_SECONDS = 3.0


class Pool:
    """Get it with `acquire_pool`, and `release` it once."""

    def __init__(self) -> None:
        self.users = 0
        self.ended = False
        self._loop: asyncio.AbstractEventLoop = new_event_loop()
        self._gates: dict[int, Gate] = {}
        self._owners: dict[Future[Any], object] = {}
        """Every future that has not ended, and who asked for it."""
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self._why_dropped = "the dataset was closed"
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def gate(self, concurrency: int) -> Gate:
        """Stores with the same `concurrency` share it, so that it bounds the process."""
        return self._gates.setdefault(concurrency, Gate(concurrency))

    def submit(self, owner: object, work: Callable[..., Awaitable[T]], *args: Any) -> Future[T]:
        """The future always ends, even if the thread dies. Cancelling it cancels the work."""
        return self.submit_many(owner, work, [args])[0]

    def submit_many(
        self, owner: object, work: Callable[..., Awaitable[T]], jobs: list[Any]
    ) -> list[Future[T]]:
        futures: list[Future[T]] = [Future() for _ in jobs]
        for future in futures:
            self._owners[future] = owner
            future.add_done_callback(self._forget)
        self._call(self._start, futures, work, jobs)
        if self.ended:
            for future in futures:
                self._abandon(future)
        return futures

    def release(self, owner: object, clean_up: Callable[[], Awaitable[None]]) -> None:
        """End the owner's work, and run its `clean_up`. The last user takes the thread along."""
        with _lock:
            self.users -= 1
            last = self.users == 0
        cleaned = self.submit(None, self._dismiss, owner, clean_up)
        if last:
            cleaned.add_done_callback(lambda _: self._call(self._loop.stop))
        # Garbage collection can bring us here on the loop's own thread, which cannot wait for itself.
        if threading.current_thread() is not self._thread:
            done = threading.Event()
            cleaned.add_done_callback(lambda _: done.set())
            if done.wait(_PATIENCE_SECONDS) and last:
                self._thread.join(_PATIENCE_SECONDS)

    def park(self, until: threading.Event) -> None:
        """Return once the thread is between callbacks, where it holds no lock, and keep it there."""
        parked = threading.Event()

        def wait() -> None:
            parked.set()
            until.wait(_PATIENCE_SECONDS)

        if self.users and not self.ended:
            self._call(wait)
            parked.wait(_PATIENCE_SECONDS)

    def _call(self, callback: Callable[..., object], *args: Any) -> None:
        if not self.ended:
            with contextlib.suppress(RuntimeError):  # The loop closed this instant; `_run` ends the futures.
                self._loop.call_soon_threadsafe(callback, *args)

    def _start(self, futures: list[Future[T]], work: Callable[..., Awaitable[T]], jobs: list[Any]) -> None:
        for future, args in zip(futures, jobs, strict=True):
            if future in self._owners:
                self._tasks[future] = self._loop.create_task(self._fulfil(future, work, args))

    async def _fulfil(self, future: Future[T], work: Callable[..., Awaitable[T]], args: Any) -> None:
        try:
            future.set_result(await work(*args))
        except Exception as error:
            with contextlib.suppress(InvalidStateError):  # Cancelled by its owner meanwhile.
                future.set_exception(error)
        except asyncio.CancelledError:
            self._abandon(future)
        finally:
            self._tasks.pop(future, None)

    async def _dismiss(self, owner: object, clean_up: Callable[[], Awaitable[None]]) -> None:
        futures = [future for future, whose in self._owners.copy().items() if whose is owner]
        tasks = [self._tasks[future] for future in futures if future in self._tasks]
        for future in futures:
            self._abandon(future)
            self._cancel(future)
        await asyncio.gather(*tasks, return_exceptions=True)
        await clean_up()

    def _cancel(self, future: Future[Any]) -> None:
        if task := self._tasks.pop(future, None):
            task.cancel()

    def _forget(self, future: Future[Any]) -> None:
        self._owners.pop(future, None)
        if future.cancelled():
            self._call(self._cancel, future)

    def _abandon(self, future: Future[Any]) -> None:
        message = f"The request was dropped, as {self._why_dropped}. Read the sample again."
        with contextlib.suppress(InvalidStateError):
            future.set_exception(S3StreamError(message))

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException as error:
            self._why_dropped = f"its background thread died of {error!r}"
        self.ended = True
        for future in self._owners.copy():
            self._abandon(future)
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self._loop.close()


class _PoolUser(Closeable, Protocol):
    pool: Pool


User = TypeVar("User", bound=_PoolUser)

_lock = threading.RLock()
_pool: Pool | None = None
_forked = threading.Event()
_parents_pools: list[Pool | None] = []


def acquire_pool() -> Pool:
    global _pool
    with _lock:
        if _pool is None or _pool.ended or not _pool.users:
            _pool = Pool()
        _pool.users += 1
        return _pool


def with_live_pool(holder: PerProcess[User], make: Callable[[], User]) -> User:
    """What `holder` has, made anew if its pool's thread has died."""
    if (user := holder.get(make)).pool.ended:
        holder.close()
        user = holder.get(make)
    return user


def _before_fork() -> None:
    # A child would inherit, held for ever, any lock (an import's, OpenSSL's) that our threads hold now.
    global _forked
    _forked = threading.Event()
    if threading.current_thread().name == THREAD_NAME:
        return  # The loop forks only to run a credential_process, and that child needs no lock of ours.
    if _pool is not None:
        _pool.park(until=_forked)
    finish_recent_calls()


def _in_child() -> None:
    global _lock, _pool
    _parents_pools.append(_pool)
    _lock, _pool = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _forked.set(), after_in_child=_in_child)
