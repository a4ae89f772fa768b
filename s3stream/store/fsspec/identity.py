"""Telling one filesystem from another, for a cache whose entries have no ETag to do that."""

import hashlib
import json
import os
import re
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

# Secrets say who reads, not what is read. They also change, and must reach no file even as a hash.
_SECRET_OPTION = re.compile("pass|secret|token|credential|key|auth", re.IGNORECASE)


def identity_of(filesystem: Any, is_from_url: bool) -> str | None:
    """Return text that, together with a URL, names a place on `filesystem` beyond doubt. Else return None."""
    if isinstance(filesystem, LocalFileSystem):
        return ""
    if isinstance(filesystem, DirFileSystem):
        inner = identity_of(filesystem.fs, is_from_url=False)
        return None if inner is None else _hash([inner, filesystem.path])
    # What a wrapper reads from can be replaced, while the files in it keep their names, sizes and times.
    if isinstance(filesystem, AbstractArchiveFileSystem) or {"fs", "fo", "fss"} & vars(filesystem).keys():
        return None
    if is_from_url:
        return ""
    options = {
        name: value for name, value in filesystem.storage_options.items() if not _SECRET_OPTION.search(name)
    }
    try:
        return _hash(
            [type(filesystem).__module__, type(filesystem).__name__, filesystem.storage_args, options]
        )
    except TypeError:  # An option is an object, such as an open connection, that could lead anywhere.
        return None


def _hash(values: list[Any]) -> str:
    text = json.dumps(values, sort_keys=True, default=os.fspath)
    return hashlib.sha256(text.encode()).hexdigest()[:32] + " "
