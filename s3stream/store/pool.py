"""The process's one event loop, on a daemon thread that lives while any store is in use."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from s3stream.errors import S3StreamError
from s3stream.store.gate import Gate

try:
    from uvloop import new_event_loop
except ImportError:  # There is no uvloop for Windows.
    from asyncio import new_event_loop  # type: ignore[assignment]

T = TypeVar("T")

_PATIENCE_SECONDS = 3.0


class Pool:
    """Get it with `acquire_pool`, and `release` it once."""

    def __init__(self) -> None:
        self.users = 0
        self.ended = False
        self._loop: asyncio.AbstractEventLoop = new_event_loop()
        self._gates: dict[int, Gate] = {}
        self._open: set[Future[Any]] = set()
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self._why_ended = "was stopped"
        self._thread = threading.Thread(target=self._run, name="s3stream", daemon=True)
        self._thread.start()

    def gate(self, concurrency: int) -> Gate:
        """Stores with the same `concurrency` share it, so that it bounds the process."""
        return self._gates.setdefault(concurrency, Gate(concurrency))

    def submit(self, work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> Future[T]:
        """The future always ends, even if the thread dies. Cancelling it cancels the work."""
        future: Future[T] = Future()
        self._open.add(future)
        future.add_done_callback(self._forget)
        self._call(self._start, future, work, args)
        if self.ended:
            self._abandon(future)
        return future

    def release(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with _lock:
            self.users -= 1
            last = self.users == 0
        cleaned = self.submit(clean_up)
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

        if self.users and not self.ended and threading.current_thread() is not self._thread:
            self._call(wait)
            parked.wait(_PATIENCE_SECONDS)

    def _call(self, callback: Callable[..., object], *args: Any) -> None:
        if not self.ended:
            with contextlib.suppress(RuntimeError):  # The loop closed this instant; `_run` ends the futures.
                self._loop.call_soon_threadsafe(callback, *args)

    def _start(self, future: Future[T], work: Callable[..., Coroutine[Any, Any, T]], args: Any) -> None:
        if not future.done():
            task = self._tasks[future] = self._loop.create_task(work(*args))
            task.add_done_callback(lambda _: self._finish(future))

    def _finish(self, future: Future[Any]) -> None:
        task = self._tasks.pop(future)
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or not isinstance(error, Exception | None):
            return self._abandon(future)
        with contextlib.suppress(InvalidStateError):  # Cancelled by its owner meanwhile.
            future.set_exception(error) if error else future.set_result(task.result())
        return None

    def _forget(self, future: Future[Any]) -> None:
        self._open.discard(future)
        if future.cancelled():
            self._call(lambda: future in self._tasks and self._tasks[future].cancel())

    def _abandon(self, future: Future[Any]) -> None:
        message = (
            f"The request was dropped, as its background thread {self._why_ended}. Read the sample again."
        )
        with contextlib.suppress(InvalidStateError):
            future.set_exception(S3StreamError(message))

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        except BaseException as error:
            self._why_ended = f"died of {error!r}"
        self.ended = True
        for future in list(self._open):
            self._abandon(future)
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self._loop.close()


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


def _before_fork() -> None:
    # A child would inherit, held for ever, any lock (an import's, OpenSSL's) that the thread holds now.
    global _forked
    _forked = threading.Event()
    if _pool is not None:
        _pool.park(until=_forked)


def _in_child() -> None:
    global _lock, _pool
    _parents_pools.append(_pool)
    _lock, _pool = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _forked.set(), after_in_child=_in_child)
