"""A lease says that a dataset is open. It is a locked file, so it ends when its process does, however."""

from __future__ import annotations

import contextlib
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from s3stream.cache.policy import Demand

_NAME = re.compile(r"([0-9a-f]{32})-(\d+)-(\d+)-(\d+)-[0-9a-f]{16}\.lease")


class Terms(NamedTuple):
    """They are spelt in the file's name, as a lock file cannot be read everywhere."""

    roster: str
    budget: int
    demand: Demand


def terms_of(name: str) -> Terms | None:
    match = _NAME.fullmatch(name)
    return Terms(match[1], int(match[2]), Demand(int(match[3]), int(match[4]))) if match else None


class Lease:
    def __init__(self, folder: Path, terms: Terms) -> None:
        words = (terms.roster, terms.budget, *terms.demand, secrets.token_hex(8))
        self.path = folder / f"{'-'.join(map(str, words))}.lease"
        self._lock = FileLock(self.path, timeout=0, thread_local=False)
        self._lock.acquire()

    def end(self) -> None:
        self._lock.release()
        with contextlib.suppress(OSError):
            self.path.unlink()


def remove_if_abandoned(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            pass
    except Timeout:
        return False
    path.unlink(missing_ok=True)
    return True
