"""Which entries a dataset reads. Eviction needs nothing else, so entries may belong to many datasets."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from s3stream.cache.entry import Marks

SUFFIX = ".roster"
SHARDS = "0123456789abcdef"
"""An entry lies in the folder that its name begins with, so that no step has to list them all."""


class Members(NamedTuple):
    """A roster's part in one shard."""

    forms: list[int] | None
    """None where the roster cannot be read."""
    marks: Marks | None
    """Sorted. None where there was no room for them: then it may read any entry in those forms."""


class Roster(NamedTuple):
    name: str
    title: str
    forms: dict[int, str]
    """Each with its description."""
    rows: int
    marks: Callable[[], Marks]


class Header(NamedTuple):
    title: str
    forms: dict[int, str]
    rows: int
    starts: list[int]
    """Where each shard's marks begin, and the last one's end, in bytes. Empty without marks."""


def name_of(objects: str, forms: list[int]) -> str:
    return "".join(xxhash.xxh3_64_hexdigest(part.encode()) for part in (objects, repr(sorted(forms))))


def forms_in(name: str) -> str:
    """Equal for rosters with the same forms."""
    return name[16:]


def write(path: Path, roster: Roster, marks: Marks | None) -> None:
    ends = [] if marks is None else [0, *np.bincount((marks >> np.uint64(60)).astype(int), minlength=16)]
    counts = np.cumsum(ends).tolist()
    header = {"title": roster.title, "forms": roster.forms, "rows": roster.rows, "shards": counts}
    try:
        with open(path, "wb") as file:
            file.write(json.dumps(header).encode() + b"\n")
            if marks is not None:
                file.write(marks.astype("<u8", copy=False).data)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def header_of(path: Path) -> Header | None:
    """None if it is gone or damaged; and, without the lock, while it is being written."""
    try:
        with open(path, "rb") as file:
            line = file.readline(1 << 20)
            size = os.fstat(file.fileno()).st_size
        said = json.loads(line)
        starts = [len(line) + 8 * int(count) for count in said["shards"]]
        if size != (starts[len(SHARDS)] if starts else len(line)) or starts != sorted(starts):
            raise ValueError("cut short")
        forms = {int(form): str(description) for form, description in said["forms"].items()}
        return Header(str(said["title"]), forms, int(said["rows"]), starts)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def members(path: Path, shard: str) -> Members:
    header = header_of(path)
    if header is None:
        return Members(None, None)
    if not header.starts:
        return Members(list(header.forms), None)
    start, end = header.starts[SHARDS.index(shard) :][:2]
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(end - start)
    return Members(list(header.forms), np.frombuffer(data, "<u8", len(data) // 8))
