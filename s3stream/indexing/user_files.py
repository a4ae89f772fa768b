"""Getting a file that the user names, such as a label file: from a path, a URL, or inside an archive."""

import contextlib
import os
import re
import shutil
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from s3stream.errors import AccessError, BadIndexError, MissingObjectError, printable
from s3stream.index.files.remote import Location, local_or_downloaded, read_errors
from s3stream.index.files.unpacked_size import MAX_FILE_BYTES
from s3stream.index.members import clean_name
from s3stream.indexing.archives.zip_entries import name_of
from s3stream.reading.ranged_file import RangedFile
from s3stream.store import StoreFactory

_ARCHIVE_AND_MEMBER = re.compile(r"(?is)(.*?[^/]\.(?:zip|tar))/(.+)")
TEXT_ENCODING = "utf-8-sig"  # This is UTF-8, with or without the mark that Windows puts first.
_READ_AHEAD_BYTES = 16 << 20


@contextlib.contextmanager
def local_file(location: Location, stores: StoreFactory, subject: str) -> Iterator[Path]:
    """Yield a file's local path. A URL or an archive's member is copied first. Messages call it `subject`."""
    with read_errors(subject), contextlib.ExitStack() as cleanup:
        try:
            path = local_or_downloaded(location, stores, subject, cleanup)
        except (FileNotFoundError, NotADirectoryError, MissingObjectError, AccessError):
            # A bucket that may not be listed denies access to a key that does not exist.
            if not (match := _ARCHIVE_AND_MEMBER.fullmatch(os.fspath(location))):
                raise
            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "member")
            _extract_member(match[1], match[2], stores, path)
        yield path


@contextlib.contextmanager
def text_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        advice = "Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        raise BadIndexError(f"{subject} is not UTF-8 text. {advice}") from None


def decode_text(data: bytes, subject: str) -> str:
    with text_errors(subject):
        return data.decode(TEXT_ENCODING)


def home_of(location: Location, stores: StoreFactory) -> str:
    """Return the folder of a file, in the form that an index's source has."""
    url = stores.source(location)
    return url[: url.rfind("/", 0, -1) + 1]


def _extract_member(archive: str, name: str, stores: StoreFactory, destination: Path) -> None:
    """Copy the member `name` of a tar or zip file. Raise if there is none."""
    url = stores.source(archive).removesuffix("/")
    with (
        stores.file(url) as (store, key),
        RangedFile(store, store.stat(key), url, _READ_AHEAD_BYTES, threading.Event()) as file,
    ):
        try:
            member, size = (_zip_member if url.lower().endswith(".zip") else _tar_member)(file, name)
            if size > MAX_FILE_BYTES:
                raise BadIndexError(printable(f"{url}/{name} has {size:,} bytes, but the limit is 32 GiB."))
            with member, destination.open("wb") as copy:
                shutil.copyfileobj(member, copy)
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
            message = f"The archive {url} does not give {name} ({error}). Extract the file yourself."
            raise BadIndexError(printable(message)) from None


def _zip_member(file: RangedFile, name: str) -> tuple[IO[bytes], int]:
    archive = zipfile.ZipFile(file)
    for entry in reversed(archive.infolist()):
        if name_of(entry) == name:
            return archive.open(entry), entry.file_size
    raise FileNotFoundError(name)


def _tar_member(file: RangedFile, name: str) -> tuple[IO[bytes], int]:
    archive = tarfile.TarFile(fileobj=file)
    for entry in reversed(archive.getmembers()):
        if entry.isfile() and clean_name(entry.name) == name and (member := archive.extractfile(entry)):
            return member, entry.size
    raise FileNotFoundError(name)
