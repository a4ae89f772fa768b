"""Files that may lie in a store: indexes, label files and inventories."""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import xxhash
from filelock import FileLock

from s3stream.errors import (
    AccessError,
    BadIndexError,
    MissingObjectError,
    S3StreamError,
    S3StreamWarning,
    UnreachableError,
    UsageError,
    printable,
)
from s3stream.index import mapped
from s3stream.store import Store, StoreFactory, as_folder, scheme_of

Location = str | os.PathLike[str]

MAX_FILE_BYTES = 32 << 30


def is_url(location: object) -> bool:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Expected a file's path or URL, not a {type(location).__name__}.")
    return bool(scheme_of(os.fspath(location)))


def shown(location: Location) -> str:
    """For messages. A URL that holds a secret is refused."""
    if is_url(location):
        as_folder(os.fspath(location))
    return printable(os.fspath(location))


@contextlib.contextmanager
def borrowed(location: Location, access: StoreFactory, name: str) -> Iterator[Path]:
    """The file itself, or a download that lasts for the block. `name` is how messages call it."""
    try:
        if is_url(location):
            with tempfile.TemporaryDirectory() as scratch, access.file(os.fspath(location)) as (store, key):
                _check_size(store.stat(key).size, name)
                store.download(key, Path(scratch, "download"))
                yield Path(scratch, "download")
        else:
            _check_size(Path(location).expanduser().stat().st_size, name)
            yield Path(location).expanduser()
    except (FileNotFoundError, MissingObjectError):
        raise BadIndexError(f"{name} does not exist. Check its name.") from None
    except OSError as error:
        raise BadIndexError(
            f"{name} cannot be read: {error.strerror}. Give a file that you may read."
        ) from None


@contextlib.contextmanager
def kept(url: str, access: StoreFactory) -> Iterator[Path]:
    """This machine's download of an index, made anew when that has changed. It holds for the block."""
    name = f"The index {shown(url)}"
    with access.file(url) as (store, key), contextlib.ExitStack() as stack:
        stem = xxhash.xxh3_128_hexdigest((store.address + key).encode())
        try:
            mapped.home().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(mapped.home() / f"{stem}.lock")
            lock.acquire()
            lock.release()
        except OSError:
            yield stack.enter_context(borrowed(url, access, name))
            return
        try:
            version = _version(store, key, name)  # Not under the lock, or ranks would time out in turn.
        except MissingObjectError:
            raise BadIndexError(f"{name} does not exist. Check its name; a prefix ends in a slash.") from None
        except (AccessError, UnreachableError) as error:
            with lock:
                if not (earlier := next(mapped.home().glob(f"{stem}-*.parquet"), None)):
                    raise
                message = f"{error} This machine's earlier download of the index is used."
                warnings.warn(message, S3StreamWarning, stacklevel=4)
                yield earlier
            return
        with lock:
            path = _download(store, key, stem, version, name)
            try:
                yield path
            except BadIndexError:
                path.unlink()  # The damage may be ours alone.
                raise


@contextlib.contextmanager
def uploading(url: str, access: StoreFactory) -> Iterator[Path]:
    """A path to write to. If the upload then fails, the file stays, as it may have taken long to make."""
    with access.file(url) as (store, key):
        handle, name = tempfile.mkstemp(".parquet", "s3stream-index-")
        os.close(handle)
        with contextlib.ExitStack() as clean_up:
            clean_up.callback(os.unlink, name)
            yield Path(name)
            try:
                store.upload(Path(name), key)
            except S3StreamError as error:
                clean_up.pop_all()
                cause = "The folder does not exist." if isinstance(error, MissingObjectError) else error
                raise BadIndexError(f"{cause} The index for {shown(url)} is kept in {name}.") from None


def _version(store: Store, key: str, name: str) -> str:
    """Empty where the store tells none."""
    ref = store.stat(key)
    _check_size(ref.size, name)
    return xxhash.xxh3_64_hexdigest(f"{ref.size} {ref.etag}".encode()) if ref.etag else ""


def _download(store: Store, key: str, stem: str, version: str, name: str) -> Path:
    path = mapped.home() / f"{stem}-{version}.parquet"
    if version and path.exists():
        path.touch()
        return path
    draft = mapped.home() / f".{stem}.draft"
    try:
        for _ in range(3):
            store.download(key, draft)
            before, version = version, _version(store, key, name)
            if version == before:
                for older in mapped.home().glob(f"{stem}-*.parquet"):
                    older.unlink()
                return draft.replace(mapped.home() / f"{stem}-{version}.parquet")
    except OSError as error:
        raise BadIndexError(
            f"{name} cannot be kept in {mapped.home()}: {error.strerror}. Make room there."
        ) from None
    finally:
        draft.unlink(missing_ok=True)
    raise BadIndexError(f"{name} keeps changing while it is downloaded. Try again once it is written.")


def _check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise BadIndexError(
            f"{name} has {size:,} bytes, and the limit is 32 GiB. Check that it is the right file."
        )
