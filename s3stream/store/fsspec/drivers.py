"""Finding an fsspec driver, calling it, and interpreting its answers and errors."""

import hashlib
import os
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.registry import known_implementations

from s3stream import internals
from s3stream.errors import AccessError, CredentialsError, MissingObjectError, UsageError, printable
from s3stream.store.checks import check_complete, check_size, check_size_limit, check_version, range_ignored
from s3stream.store.etags import clean_etag, split_version
from s3stream.store.failure import AttemptFailure
from s3stream.store.protocol import ObjectRef
from s3stream.store.urls import scheme_of

USE_SPAWN = 'Give the DataLoader multiprocessing_context="spawn"'
_ETAG_FIELDS = ("ETag", "etag", "sha256", "blob_id")
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "Last-Modified", "modify", "created")
_HASH = re.compile("[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}")
_HASH_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256"}


def filesystem_for(url: str) -> Any:
    scheme = scheme_of(url) or "file"
    try:
        driver = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UsageError(f"No store is known as {printable(scheme)}://. Check its spelling.") from None
    except ImportError as error:
        package = getattr(error.__cause__, "name", None) or known_implementations[scheme]["class"]
        package = package.partition(".")[0]
        raise UsageError(f"{scheme}:// needs a driver. Run: pip install {package}") from None
    try:
        return driver(**internals.filesystem_options(driver, url))
    except Exception as error:
        raise UsageError(
            f"The driver for {scheme}:// cannot start ({describe(error)}). Set it up as its documentation "
            "says, or make the filesystem yourself and pass it as filesystem=."
        ) from None


def version_of(info: Mapping[str, Any]) -> str:
    """Return the file's ETag, or else its modification time as `field:value`, which serves as one."""
    if etag := next(filter(None, map(info.get, _ETAG_FIELDS)), None):
        return clean_etag(str(etag))
    for name in filter(info.get, _TIME_FIELDS):
        return f"{name}:{info[name].timestamp() if isinstance(info[name], datetime) else info[name]}"
    return ""


def is_modification_time(version: str) -> bool:
    return _field_of(version) in _TIME_FIELDS


def fresh_info(filesystem: Any, path: str) -> Mapping[str, Any]:
    _forget_listings(filesystem, path, path.rpartition("/")[0])  # Drivers look a file up in its folder's.
    info: Mapping[str, Any] = filesystem.info(path)
    return info


def read_checked(filesystem: Any, path: str, ref: ObjectRef) -> bytes:
    """Read an object through fsspec, and raise if it is incomplete or has changed since it was indexed."""
    check_size_limit(ref)
    ref = ref._replace(etag=split_version(ref.etag)[0])  # A driver reads only the current version.
    may_be_hash = not ref.byte_range and _HASH.fullmatch(ref.etag)
    bounds = {}
    if ref.byte_range:
        bounds = {"start": ref.byte_range[0], "end": sum(ref.byte_range)}
    elif ref.etag and ref.size and not is_modification_time(ref.etag):
        # Without bounds, s3fs first asks for the size. The extra byte shows whether the file has grown.
        bounds = {"start": 0, "end": ref.size + 1}
    try:
        body: bytes = filesystem.cat_file(path, **bounds)
    except Exception as error:
        if bounds and failure_for(error).max_attempts > 1:  # A file that has shrunk has no such range.
            _check_version(filesystem, path, ref)
        raise
    if may_be_hash and len(body) == ref.size and _hash_like(ref.etag, body) == ref.etag:
        return body
    if ref.etag or ref.byte_range or len(body) != ref.size:
        _check_version(filesystem, path, ref)  # After the read, so that a change during it is noticed too.
    if ref.length < len(body) == ref.size:
        raise range_ignored()
    check_complete(ref, body, "Check the store")
    return body


def list_folder(filesystem: Any, folder: str) -> list[Mapping[str, Any]]:
    """Return a folder's entries. Like ImageFolder, follow links, unless they are broken or circular."""
    _forget_listings(filesystem, folder)
    entries = []
    for info in filesystem.ls(folder, detail=True):
        if info.get("islink") and isinstance(filesystem, LocalFileSystem):
            if not os.path.exists(info["name"]) or _points_to_ancestor(info["name"]):
                continue
            info = filesystem.info(info["name"])
        entries.append(info)
    _forget_listings(filesystem, folder)  # Otherwise the driver would keep a Python object for each key.
    return entries


def failure_for(error: Exception) -> AttemptFailure:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        remedy = "Check the mount and any source=, or index again"
        return AttemptFailure("there is no such file", remedy, MissingObjectError, max_attempts=1)
    text, status = describe(error), _http_status(error)
    if isinstance(error, RuntimeError) and "fork-safe" in text:  # fsspec has no class for this error.
        return AttemptFailure("its driver cannot be used after a fork", USE_SPAWN, UsageError, max_attempts=1)
    if isinstance(error, PermissionError) or status == 403:
        return AttemptFailure(
            f"access was denied ({text})", "Check your rights to it", AccessError, max_attempts=1
        )
    if status == 401:  # This is retried, in case the driver is just renewing its token.
        cause = f"the credentials were rejected ({type(error).__name__})"
        return AttemptFailure(cause, "Sign in again", CredentialsError, max_attempts=5)
    return AttemptFailure(text, "Check the store or the mount, and its credentials", first_contact_seconds=1)


def _http_status(error: Exception) -> object:
    """Return the HTTP status from an error of aiohttp, requests, Azure or Google, or else None."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs gives nothing else.
        return 403
    holders = error, getattr(error, "response", None)
    values = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int)), None)


def _check_version(filesystem: Any, path: str, ref: ObjectRef) -> None:
    info = fresh_info(filesystem, path)
    version = version_of(info)
    check_size(ref, info["size"])
    # A driver's listing and its `info` may report other fields.
    if _field_of(version) == _field_of(ref.etag):
        check_version(clean_etag(ref.etag), version)


def _hash_like(version: str, body: bytes) -> str:
    """Return the body's MD5, git blob id or SHA-256, whichever is as long as `version`."""
    name = _HASH_BY_LENGTH[len(version)]
    header = b"blob %d\0" % len(body) if name == "sha1" else b""
    return hashlib.new(name, header + body, usedforsecurity=False).hexdigest()


def _forget_listings(filesystem: Any, *paths: str) -> None:
    # Some drivers, such as adlfs, forget a folder only if it is spelled as they spell it.
    for path in {*paths, *(path.rstrip("/") for path in paths)}:
        filesystem.invalidate_cache(path)


def _field_of(version: str) -> str:
    return version.partition(":")[0] if ":" in version else ""


def _points_to_ancestor(link: str) -> bool:
    target, ancestor = os.path.realpath(link), link
    while ancestor != (ancestor := os.path.dirname(ancestor)):
        if os.path.realpath(ancestor) == target:
            return True
    return False


def describe(error: Exception) -> str:
    """Return the error's type and text, without any signature or password in a URL."""
    text = re.sub(r"\?\S+", "?...", re.sub(r"//[^/\s]*@", "//...@", str(error)))
    return printable(f"{type(error).__name__}: {text[:300]}".rstrip(":. "))
