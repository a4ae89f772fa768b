"""Using one fsspec filesystem from several threads, and from forked processes."""

import asyncio
import contextlib
import copy
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileOpener

from s3stream.errors import UsageError
from s3stream.store.fsspec.drivers import USE_SPAWN, describe

# Drivers are known by the names of their classes, because most of them are not installed.
_NOT_THREAD_SAFE = {"TarFileSystem", "FTPFileSystem"}  # All calls share one file position or connection.
_NOT_FORK_SAFE = {
    "ExtendedGcsFileSystem": "it uses gRPC",
    "HadoopFileSystem": "it runs Java",
    "SMBFileSystem": "all its instances share their connections",
}

_lock = threading.Lock()


def lock_for(filesystem: Any) -> contextlib.AbstractContextManager[object]:
    """Return the lock to hold during each call. For most drivers it does nothing."""
    return _lock if _NOT_THREAD_SAFE.intersection(_class_names(filesystem)) else contextlib.nullcontext()


def renewed_after_fork(filesystem: Any) -> Any:
    """Return a filesystem like this inherited one, which shares no connection or file with the parent."""
    subject = f"{type(filesystem).__name__} cannot be used in a forked worker"
    if reason := next(filter(None, map(_NOT_FORK_SAFE.get, _class_names(filesystem))), None):
        raise UsageError(f"{subject}, because {reason}. {USE_SPAWN}.")
    try:
        return _renewed(filesystem)
    except _NotForkSafeArgument as error:
        raise UsageError(f"{subject}, because it was given {error}. {USE_SPAWN}.") from None
    except Exception as error:  # Each driver has errors of its own.
        raise UsageError(f"{subject}, because it did not start ({describe(error)}). {USE_SPAWN}.") from None


class _NotForkSafeArgument(Exception):
    """An argument of a filesystem cannot be made again. The text names it, and says what to do."""


def _renewed(value: Any) -> Any:
    """Return a filesystem's argument, made again if it is or holds a filesystem."""
    if isinstance(value, asyncio.AbstractEventLoop):
        raise _NotForkSafeArgument("an event loop. Leave that out")
    if isinstance(value, io.IOBase | LocalFileOpener) and not isinstance(value, io.BytesIO):
        raise _NotForkSafeArgument("an open file. Give it the file's path or URL if you can")
    if type(value) in (list, tuple, dict):
        return _renewed_container(value)
    if isinstance(value, AbstractFileSystem):
        arguments, options = _renewed(value.storage_args), _renewed(value.storage_options)
        if arguments is value.storage_args and options is value.storage_options:
            return copy.copy(value)  # This builds a new one from its arguments.
        return type(value)(*arguments, **options)
    return copy.deepcopy(value) if type(value).__module__.startswith("pyarrow.") else value


def _renewed_container(container: Any) -> Any:
    old = list(container.values() if isinstance(container, dict) else container)
    new = list(map(_renewed, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return container
    return dict(zip(container, new, strict=True)) if isinstance(container, dict) else type(container)(new)


def _class_names(filesystem: Any) -> Iterator[str]:
    """Yield the names of a filesystem's class and its bases, and those of the filesystems that it wraps."""
    yield from (base.__name__ for base in type(filesystem).__mro__)
    if (inner := getattr(filesystem, "__dict__", {}).get("fs")) is not None:
        yield from _class_names(inner)


def _reset_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    # An older fsspec keeps the parent's event loop, on which every call would wait for ever.
    if forget_loop := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        forget_loop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
