"""How much to cache, where, and in which form."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Literal

import platformdirs
from rich import filesize

from s3stream.errors import UsageError

Form = Literal["auto", "bytes", "pixels"]

_BUDGET = re.compile(r"\s*(\d{1,19}(?:\.\d{1,19})?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, init=False, repr=False)
class Cache:
    """Budgets for the whole machine: every worker, rank and job of this user with the same `dir` shares them.

    Args:
        ram: Bytes, or a size such as "16GB" or "1.5 TiB". 0 turns the tier off. Freed with its last user.
        disk: Likewise. It outlives the job.
        gpu: Likewise, but for each GPU of each process. It needs `short_side` and our DataLoader.
        dir: The disk tier goes in a private folder below it. By default, the user's cache folder.
        store: "bytes" keeps objects as they are, "pixels" what decoding, `short_side` and `preprocess`
            make of them, and "auto" keeps pixels wherever that costs no further GET.
    """

    ram: int
    disk: int
    gpu: int
    dir: Path
    store: Form

    def __init__(
        self,
        *,
        ram: float | str = 0,
        disk: float | str = 0,
        gpu: float | str = 0,
        dir: str | os.PathLike[str] | None = None,
        store: Form = "auto",
    ) -> None:
        if store not in ("auto", "bytes", "pixels"):
            raise UsageError(f'store must be "auto", "bytes" or "pixels", not {store!r}.')
        vars(self).update(
            ram=budget(ram, "ram"),
            disk=budget(disk, "disk"),
            gpu=budget(gpu, "gpu"),
            dir=folder(dir),
            store=store,
        )

    def __repr__(self) -> str:
        budgets = f"ram={format_size(self.ram)!r}, disk={format_size(self.disk)!r}"
        budgets += f", gpu={format_size(self.gpu)!r}" if self.gpu else ""
        return f"Cache({budgets}, dir={str(self.dir)!r}, store={self.store!r})"


def budget(value: object, name: str) -> int:
    if isinstance(value, str) and (match := _BUDGET.fullmatch(value)):
        power = "_kmgtp".index((match[2] or "_").lower())
        size = Decimal(match[1]) * (1024 if match[3] else 1000) ** power
        if power or size % 1 == 0:
            return int(size)
    # A fraction of a byte was probably meant as a share of the machine.
    if value is not True and isinstance(value, Real) and (value == 0 or 1 <= float(value) < 2**63):
        return int(float(value))
    raise UsageError(
        f'{name} must be a number of bytes, or a size such as "16GB" or "1.5 TiB", not {value!r}. '
        "0 turns the tier off."
    )


def folder(path: object) -> Path:
    """Absolute and free of links, so that every way to spell it shares one RAM tier."""
    if path is None:
        path = platformdirs.user_cache_path("s3stream", appauthor=False)
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text or re.match(r"\w{2,}:/", text):
        shown = "a URL" if isinstance(text, str) and ":/" in text else repr(path)
        raise UsageError(f"The cache's dir must be the path of a folder on this machine, not {shown}.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def format_size(size: int) -> str:
    return filesize.decimal(size)
