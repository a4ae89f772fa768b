"""Threads, sockets, locks and memory maps belong to the process that made them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar


class Closeable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closeable)

# What a forked child inherits is never closed or collected there: parent and child share the kernel's
# side of it, so closing a socket would take it out of the parent's event loop too.
_inherited: list[object] = []
_making = threading.RLock()


class PerProcess(Generic[T]):
    """Holds a resource that is made on first use, again after a fork or `close`, and is never pickled.

    The resource is closed with its holder's collection, or at exit, so it must not refer to the holder.
    """

    def __init__(self) -> None:
        self._held: tuple[int, T, Callable[[], object]] | None = None

    def get(self, make: Callable[[], T]) -> T:
        held, pid = self._held, os.getpid()
        if held is None or held[0] != pid:
            with _making:
                held = self._held
                if held is None or held[0] != pid:
                    resource = make()
                    held = self._held = (pid, resource, weakref.finalize(self, _close, pid, resource))
        return held[1]

    def peek(self) -> T | None:
        """This process's, if it has been made."""
        held = self._held
        return held[1] if held and held[0] == os.getpid() else None

    def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held[2]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()


def _close(owner: int, resource: Closeable) -> None:
    if owner == os.getpid():
        resource.close()
    else:
        _inherited.append(resource)


def _renew_lock() -> None:
    global _making
    _making = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
