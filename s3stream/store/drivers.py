"""fsspec's drivers: finding one, and what its answers and errors mean."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import known_implementations

from s3stream.errors import AccessError, MissingObjectError, UsageError, printable
from s3stream.store.failure import Failure
from s3stream.store.location import scheme_of
from s3stream.store.replies import clean_etag

_ETAGS = ("ETag", "etag", "sha256", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "Last-Modified", "modify", "created")


def filesystem_for(url: str) -> Any:
    scheme = scheme_of(url) or "file"
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UsageError(f"No store is known as {printable(scheme)}://. Check its spelling.") from None
    except ImportError as error:
        package = getattr(error.__cause__, "name", None) or known_implementations[scheme]["class"]
        raise UsageError(
            f"{scheme}:// needs a driver. Run: pip install {package.partition('.')[0]}"
        ) from None
    try:
        return kind(**kind._get_kwargs_from_urls(url))
    except Exception as error:
        raise UsageError(
            f"The driver for {scheme}:// cannot start ({_words_of(error)}). Set it up as its documentation "
            "says, or make the filesystem yourself and pass it as filesystem=."
        ) from None


def version_of(info: Mapping[str, Any]) -> str:
    """What stands in for an ETag: the store's own, or else the time of the last change."""
    if etag := next(filter(None, map(info.get, _ETAGS)), None):
        return clean_etag(str(etag))
    for name in filter(info.get, _TIMES):
        return f"{name}:{info[name].timestamp() if isinstance(info[name], datetime) else info[name]}"
    return ""


def are_comparable(one: str, other: str) -> bool:
    """A driver's listing may tell other things of a file than its `info` does."""
    return (one.partition(":")[0] if ":" in one else "") == (other.partition(":")[0] if ":" in other else "")


def entries_in(filesystem: Any, folder: str) -> list[Mapping[str, Any]]:
    """Links are followed, as by ImageFolder, except those that are broken or lead in a circle."""
    filesystem.invalidate_cache(folder)
    entries = []
    for info in filesystem.ls(folder, detail=True):
        if info.get("islink") and isinstance(filesystem, LocalFileSystem):
            if not os.path.exists(info["name"]) or _leads_up(info["name"]):
                continue
            info = filesystem.info(info["name"])
        entries.append(info)
    filesystem.invalidate_cache(folder)  # Or a driver would keep an object for each key.
    return entries


def failure_of(error: Exception) -> Failure:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return Failure(
            "there is no such file",
            "Check the mount and any source=, or index again",
            MissingObjectError,
            tries=1,
        )
    if isinstance(error, PermissionError):
        return Failure(
            f"access was denied ({_words_of(error)})", "Check your rights to it", AccessError, tries=1
        )
    return Failure(_words_of(error), "Check the store or the mount, and its credentials", early_seconds=1)


def _leads_up(link: str) -> bool:
    target, above = os.path.realpath(link), link
    while above != (above := os.path.dirname(above)):
        if os.path.realpath(above) == target:
            return True
    return False


def _words_of(error: Exception) -> str:
    """Without the signature or the password that a URL in them may hold."""
    words = re.sub(r"\?\S+", "?...", re.sub(r"//[^/\s]*@", "//...@", str(error)))
    return printable(f"{type(error).__name__}: {words[:300]}".rstrip(":. "))
