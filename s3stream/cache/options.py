"""The public `Cache` settings: how much to cache, where, and in which form."""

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
    """Sets how much a dataset caches in RAM, on disk and on the GPU.

    The RAM and disk budgets are for the whole machine: all your workers, ranks and jobs with the same `dir`
    share them. Each budget is a number of bytes, or a size such as "16GB" or "1.5 TiB". 0 turns the tier off.

    - The largest budget among the running jobs applies. Each user has a separate cache.
    - Nothing is evicted from an open dataset, so make your validation set before training starts.
      Overwritten versions are evicted first, and then the closed dataset that was used longest ago.
    - The disk takes all that it can. RAM takes the rest, and then copies of what the disk holds.
    - An entry belongs to an object and its ETag, so it also serves subsets and new indexes. Cached pixels are
      made again if a setting or the version of a decoding library changes.
    - Each entry takes a multiple of 4 KiB. Entries over 2 GB, and rows with no ETag, are not cached.
    - RAM stays within 80% of the free memory, and leaves a quarter of /dev/shm (at least 2 GiB, and at most
      seven eighths) to torch. The disk tier leaves 1 GiB free, or 5% of a small disk.
    - If the disk is slower than the store, loading waits for it. If it stalls for 5 seconds, entries are
      dropped.

    Args:
        ram: The budget in memory. It is freed when the last dataset that uses it is closed.
        disk: The budget on disk. Its entries remain for later jobs.
        gpu: The budget on each GPU, for each process. It needs `short_side` and s3stream's DataLoader.
            A process's loaders with the same `Cache` share it. `warm()` does not fill it.
        dir: The folder below which the disk tier is kept. By default, the user's cache folder.
            Machines should not share it. `cache=True` uses no disk if it is on a network mount.
        store: "bytes" caches the objects as they are. "pixels" caches the result of decoding, `short_side`
            and `preprocess`. "auto" caches pixels if they fit and the dataset has a `short_side` or a
            `preprocess_key`. Otherwise it caches bytes.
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
        budgets = {
            "ram": parse_budget(ram, "ram"),
            "disk": parse_budget(disk, "disk"),
            "gpu": parse_budget(gpu, "gpu"),
        }
        vars(self).update(budgets, dir=resolve_dir(dir), store=store)

    def __repr__(self) -> str:
        budgets = f"ram={format_size(self.ram)!r}, disk={format_size(self.disk)!r}"
        budgets += f", gpu={format_size(self.gpu)!r}" if self.gpu else ""
        return f"Cache({budgets}, dir={str(self.dir)!r}, store={self.store!r})"


def parse_budget(value: object, name: str) -> int:
    """Parse a budget into bytes. `name` is the argument's name, for the error message."""
    if isinstance(value, str) and (match := _BUDGET.fullmatch(value)):
        power = "_kmgtp".index((match[2] or "_").lower())
        size = Decimal(match[1]) * (1024 if match[3] else 1000) ** power
        if power or size % 1 == 0:
            return int(size)
    # A number between 0 and 1 is refused, because it was probably meant as a share of the machine.
    if value is not True and isinstance(value, Real) and (value == 0 or 1 <= float(value) < 2**63):
        return int(float(value))
    raise UsageError(
        f'{name} must be a number of bytes, or a size such as "16GB" or "1.5 TiB", not {value!r}. '
        "0 turns the tier off."
    )


def resolve_dir(path: object) -> Path:
    """Return the cache's `dir` as an absolute path without links, so all spellings share one RAM tier."""
    if path is None:
        path = platformdirs.user_cache_path("s3stream", appauthor=False)
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text or re.match(r"\w{2,}:/", text):
        shown = "a URL" if isinstance(text, str) and ":/" in text else repr(path)
        raise UsageError(f"The cache's dir must be the path of a folder on this machine, not {shown}.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def format_size(size: int) -> str:
    return filesize.decimal(size)
