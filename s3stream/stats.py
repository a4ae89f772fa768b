"""What a dataset's processes tell each other: counters, events that count once, and short notes.

All live in small files in a temporary folder. Unlike multiprocessing's shared memory, a path survives
every start method and plain pickling, and a killed worker leaves no lock held.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
import warnings
import weakref
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import psutil
import xxhash
from filelock import FileLock

from s3stream.errors import S3StreamWarning
from s3stream.process import PerProcess


@dataclasses.dataclass(frozen=True)
class Stats(Mapping[str, float]):
    """Totals since the dataset was made, over all its workers. Also a read-only mapping of the same."""

    requests: int
    """Requests sent, retries and hedges included."""
    bytes: int
    """Bytes of the objects that arrived whole."""
    retries: int
    hedges: int
    """Second copies of requests that were late."""
    ram_hits: int
    disk_hits: int
    replaced: int
    """Samples that `on_error="replace"` swapped for another."""
    gpu_hits: int

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """For TensorBoard, W&B and the like. `prefix` goes before each name."""
        return {prefix + name: value for name, value in vars(self).items()}

    def __getitem__(self, name: str) -> float:
        return self.as_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


Counter = Literal["requests", "bytes", "retries", "hedges", "ram_hits", "disk_hits", "replaced", "gpu_hits"]
_SLOTS = {field.name: slot for slot, field in enumerate(dataclasses.fields(Stats))}
_WORD = array("q").itemsize


class SharedCounters:
    """Shared by the process that made it and every copy that reaches a worker."""

    def __init__(self) -> None:
        _remove_abandoned_folders()
        self._name = f"{_prefix()}{os.getpid()}-{secrets.token_hex(8)}"
        self._page: PerProcess[_Page] = PerProcess()
        self._open_page()

    def add(self, counter: Counter, amount: int = 1) -> None:
        self._open_page().add(_SLOTS[counter], amount)

    def stats(self) -> Stats:
        return Stats(*self._open_page().totals())

    def note(self, topic: str, number: int = 0) -> bool:
        """Add `number` to the set `topic`. True if no process had added it before."""
        return self._open_page().note(topic, number)

    def noted(self, topic: str) -> set[int]:
        """The set `topic`, as all processes have filled it. Not to be changed."""
        return self._open_page().noted(topic)

    def warn_once(self, topic: str, message: str) -> None:
        """Among all processes."""
        if self.note(topic):
            warnings.warn(message, S3StreamWarning, stacklevel=3)

    def post(self, name: str, text: str) -> None:
        """Leave `text` for the other processes, in place of what was posted under `name`."""
        path = self._open_page().folder / name
        draft = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)

    def posted(self, name: str) -> str:
        try:
            return (self._open_page().folder / name).read_text(encoding="utf-8")
        except OSError:
            return ""

    def _open_page(self) -> _Page:
        return self._page.get(self._make_page)

    def _make_page(self) -> _Page:
        folder = Path(tempfile.gettempdir(), self._name)
        # The folder is missing at the start, and for a pickle that travelled or outlived its original.
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700)
            weakref.finalize(self, _remove, folder, os.getpid())
        return _Page(folder)

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedCounters:
        return SharedCounters()


class _Page:
    """One process's view. It alone writes its record of counters, so counting needs no file lock.

    Where the folder is full or gone, the figures stay within the process: they must not end a run.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        self._sets: dict[str, set[int]] = {}
        self._read_to: dict[str, int] = {}
        blank = bytes(_WORD * len(_SLOTS))
        self._record = memoryview(bytearray(blank)).cast("q")
        with contextlib.suppress(OSError), self._appending("counters") as file:
            file.write(blank)
            file.flush()
            self._record = memoryview(mmap.mmap(file.fileno(), file.tell()))[-len(blank) :].cast("q")

    def add(self, slot: int, amount: int) -> None:
        with self._lock:
            self._record[slot] += amount

    def totals(self) -> list[int]:
        words = self._read("counters") or self._record
        return [sum(words[slot :: len(_SLOTS)]) for slot in range(len(_SLOTS))]

    def note(self, topic: str, number: int) -> bool:
        with self._lock:
            if number in self._sets.get(topic, ()):
                return False
            with contextlib.suppress(OSError), self._appending(topic) as file:
                if number in self.noted(topic):
                    return False
                file.write(array("q", [number]))
                file.flush()
            known = self._sets.setdefault(topic, set())
            is_new = number not in known
            known.add(number)
            return is_new

    def noted(self, topic: str) -> set[int]:
        with self._lock:
            start = self._read_to.get(topic, 0)
            news = self._read(topic, start)
            self._read_to[topic] = start + len(news) * _WORD
            known = self._sets.setdefault(topic, set())
            known.update(news)
            return known

    def _read(self, name: str, start: int = 0) -> array[int]:
        try:
            with open(self.folder / name, "rb") as file:
                file.seek(start)
                data = file.read()
        except OSError:
            data = b""
        return array("q", data[: len(data) - len(data) % _WORD])

    @contextlib.contextmanager
    def _appending(self, name: str) -> Iterator[BinaryIO]:
        with open(self.folder / name, "a+b") as file, FileLock(self.folder / "lock", timeout=10):
            yield file

    def close(self) -> None:
        """The map goes with the last reference to it; a request that is ending may still count."""


@functools.cache
def _prefix() -> str:
    """With the host's name, as containers may share the temporary folder and not their process numbers."""
    return f"s3stream-{xxhash.xxh32_hexdigest(os.fsencode(socket.gethostname()))}-"


@functools.cache
def _remove_abandoned_folders() -> None:
    """Those of jobs that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        maker = re.fullmatch(r"(\d{1,9})-[0-9a-f]{16}", folder.name.removeprefix(_prefix()))
        if maker and not psutil.pid_exists(int(maker[1])):
            shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, owner: int) -> None:
    if owner == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)
